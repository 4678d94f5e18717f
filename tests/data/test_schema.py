import datetime
import io
import json
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstack.data.convert import Converter
from dstack.data.notation import Notation
from dstack.data.schema import schema_of


def every_type():
    days = pd.to_datetime(["2024-01-31", "2024-02-01", None, "2024-07-01"])
    return pd.DataFrame(
        {
            "whole": [1, 2, 3, 2**60 + 1],
            "small": np.array([0.1, np.nan, 2, 3], "float32"),
            "nullable": pd.array([1, None, 3, 4], "Int64"),
            "on": [True, False, True, True],
            "maybe": [True, np.nan, False, True],
            "code": ["007", " a  B", np.nan, "NA"],
            "string": pd.array(["x", None, "y", "x"], "string"),
            "size": pd.Categorical(["S", "L", None, "S"], ["S", "M", "L"], ordered=True),
            "floor": pd.Categorical([3, 1, 3, None]),
            "band": pd.cut([1, 5, 9, 2], [0, 4, 10]),
            "day": days,
            "local": days.tz_localize("Europe/Oslo"),
            "born": [datetime.date(1990, 1, n) for n in (1, 2, 3, 4)],
        }
    )


def test_the_training_rows_and_any_of_them_are_left_alone():
    X = every_type().assign(tags=[["a"], [], ["b"], []], mixed=[1, "a", None, np.nan])
    X = X.assign(gaps=["a", None, np.nan, "b"], nones=["a", None, None, "b"])
    schema = pickle.loads(pickle.dumps(schema_of(X)))
    for rows in (X, X.iloc[[1]], X.iloc[[2]], X.iloc[:0], X.iloc[:, ::-1], X[["on"]]):
        assert schema.conform(rows) is rows


@pytest.mark.parametrize("row", range(4))
def test_a_row_from_json_gets_the_training_types(row):
    X = every_type().drop(columns="band")
    record = json.loads(X.to_json(orient="records", date_format="iso"))[row]
    given = pd.DataFrame([record], index=[row])
    before = given.copy()
    pd.testing.assert_frame_equal(schema_of(X).conform(given), X.iloc[[row]], check_dtype=False)
    found = schema_of(X).conform(given).dtypes.drop("small")
    assert found.tolist() == X.dtypes.drop("small").tolist()
    pd.testing.assert_frame_equal(given, before)


def test_a_csv_file_of_the_training_rows_gives_them_back():
    X = every_type()
    cells = pd.read_csv(
        io.StringIO(X.to_csv(index=False)), dtype="string[pyarrow]", na_filter=False
    )
    found = Converter(schema_of(X).columns, Notation(","), from_file=True)(cells)
    pd.testing.assert_frame_equal(found, X, check_exact=True)


def test_no_value_is_lost_to_a_type():
    X = pd.DataFrame({"n": [1, 2], "c": pd.Categorical(["b", "a"]), "id": [1, 2]})
    given = pd.DataFrame({"n": [1.5, None], "c": ["new", "b"], "id": ["x1", "x2"]})
    found = schema_of(X).conform(given)
    pd.testing.assert_frame_equal(found.astype({"c": object}), given.astype({"c": object}))
    assert found["c"].cat.codes.tolist() == [2, 1]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-300, 300) | st.floats(width=32) | st.none(), min_size=1, max_size=3),
    st.sampled_from(["int8", "uint8", "int64", "Int64", "float32", "Float64", "double[pyarrow]"]),
)
def test_numbers_keep_their_values_whatever_the_training_dtype(values, dtype):
    given = pd.DataFrame({"x": values})
    found = schema_of(pd.DataFrame({"x": [1, 2]}, dtype=dtype)).conform(given)
    np.testing.assert_array_equal(
        found["x"].to_numpy(float, na_value=np.nan), np.array(values, float)
    )


def test_a_polars_row_from_json_gets_the_training_types():
    pl = pytest.importorskip("polars")
    X = pl.DataFrame(
        {"n": [1.5, None], "size": ["S", "L"], "day": [datetime.date(2024, 1, 31)] * 2},
        schema_overrides={"size": pl.Enum(["S", "M", "L"])},
    )
    schema = pickle.loads(pickle.dumps(schema_of(X)))
    assert schema.conform(X) is X
    found = schema.conform(pl.DataFrame([{"n": None, "size": "L", "day": "2024-01-31"}]))
    assert found.schema == X.schema
    assert found.equals(X[1:])


def test_a_dask_header_leaves_its_partitions_and_their_source_alone():
    X = every_type()[["whole", "code", "size", "maybe"]]
    lazy = dd.from_pandas(X.drop(columns="maybe"), 2)
    lazy["size"] = lazy["size"].cat.as_unknown()
    schema = schema_of(lazy._meta)
    for rows in (lazy.partitions[0].compute(), X):
        assert schema.conform(rows) is rows


def test_only_frames_have_a_schema_and_it_does_not_grow_with_the_rows():
    assert schema_of(np.ones((2, 2))) is schema_of(["a"]) is None
    X = pd.DataFrame({"x": np.arange(50_000) / 7, "name": np.arange(50_000).astype(str)})
    assert len(pickle.dumps(schema_of(X))) < 2_000
