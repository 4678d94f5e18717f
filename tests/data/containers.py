"""Generated tables with every kind of column, and the containers that a table can travel in."""

import io
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

ZONES = ["Europe/Oslo", "America/New_York", "Asia/Kolkata", "UTC"]
WORDS = ["late", "fine", "broken", "kind", "slow", "cheap", "great", "again"]


def generated(seed, n=150):
    """Return a table with missing values, and the types to give. Its last row is all missing."""
    rng = np.random.default_rng(seed)

    def pick(values):
        return rng.choice(np.array(values, object), n)

    start = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 3e7, n), "s")
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n) * 10.0 ** rng.integers(-11, 9),
            "count": pd.array(rng.integers(0, 9, n), "Int64"),
            "flag": pd.array(rng.random(n) < 0.4, "boolean"),
            "ean": pd.array(pick(rng.integers(10**12, 10**13, 5)), "Int64"),
            "account": pd.array(pick(2**60 + np.arange(4)), "Int64"),
            "zip": pick(["00123", "04567", "89000"]),
            "genotype": pick(["AA", "Aa", "aa"]),
            "band": pick(["1", "1", "1", "2-10", "Over 100"]),
            "level": pd.Categorical(pick(["low", "mid", "high"]), ["low", "mid", "high"], True),
            "day": start.normalize(),
            "sent": start.tz_localize("UTC").tz_convert(ZONES[seed % len(ZONES)]),
            "took": pd.to_timedelta(rng.integers(0, 200_000, n), "s"),
            "opens": start.time,
            "remark": [" ".join(rng.choice(WORDS, 4)) for _ in range(n)],
        }
    )
    absent = rng.random(X.shape) < 0.05
    absent[-1] = True
    X = X.mask(absent)
    for name in X.select_dtypes(object):
        X[name] = X[name].where(X[name].notna(), None)
    return X, dict.fromkeys(["ean", "account", "zip"], "category")


def _arrow(X):
    return pa.Table.from_pandas(X, preserve_index=False).replace_schema_metadata()


def _views(X):
    table = _arrow(X)
    fields = [f.with_type(pa.string_view()) if f.type == pa.string() else f for f in table.schema]
    return table.cast(pa.schema(fields))


def _parquet(X):
    pq.write_table(_arrow(X), file := io.BytesIO())
    return pq.read_table(file).to_pandas(types_mapper=pd.ArrowDtype)


def _json(X):
    """Return dicts as a web client sends them: times as text, and no key for a null."""
    rows = json.loads(json.dumps(_arrow(X).to_pylist(), default=str))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def _csv(X):
    text = X.to_csv(index=False)
    return pd.read_csv(io.StringIO(text), dtype="string[pyarrow]", na_filter=False)


CONTAINERS = {
    "pandas": lambda X: X,
    "objects": lambda X: X.astype(object),
    "polars": lambda X: pl.from_arrow(_arrow(X)),
    "arrow": _views,
    "arrow in pandas": lambda X: _views(X).to_pandas(types_mapper=pd.ArrowDtype),
    "parquet": _parquet,
    "json": _json,
    "csv": _csv,
    "dask": lambda X: dd.from_pandas(_parquet(X).assign(level=X["level"]), 3),
}
