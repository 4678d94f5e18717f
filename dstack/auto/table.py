"""From a raw training table to typed columns, with the data checks on the way."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets

from dstack.auto import table_checks as checks
from dstack.data.columns import Column, as_category, infer
from dstack.data.convert import Converter
from dstack.data.messages import DataError, count, note, place, quoted, warn
from dstack.data.notation import Notation
from dstack.data.partitions import is_lazy
from dstack.data.rows import column_names
from dstack.data.schema import Schema, as_pandas, inferred_schema

SAMPLE_CELLS = 4_000_000
SAMPLE_PARTITIONS = 32
REMEDIES = (
    'The dtype "category" has the column read as labels.',
    "--category COL reads the column as labels, and --drop COL leaves it out.",
)


@dataclass(frozen=True)
class TypedTable:
    """A training table whose columns have been typed, checked and converted.

    Numbers are floats, dates are datetimes, categories are pandas' with the commonest first, and
    text is lower-case, with "" for a gap.
    """

    X: Any
    """A pandas or Dask DataFrame."""
    schema: Schema
    rows: int
    sample: pd.DataFrame
    """X, or some of its rows."""

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.schema.columns

    @property
    def in_memory(self) -> bool:
        return isinstance(self.X, pd.DataFrame)


def typed_table(X: Any, y: Any, *, classify: bool) -> TypedTable:
    """Type and check a frame, an array or a Dask collection. A `TypedTable` passes unchanged."""
    if isinstance(X, TypedTable):
        return X
    if y is None:
        raise DataError("AutoStack requires y to be passed, but the target y is None.")
    if is_lazy(X):
        return _typed_lazily(X, y, classify)
    cells = as_pandas(X)
    cells = cells.set_axis(pd.RangeIndex(len(cells), name="row"))
    if len(cells) < 2:
        raise DataError(f"X has {count(len(cells), 'sample')}, which is too few to learn from.")
    target = None if is_lazy(y) else _checked_target(y, len(cells), classify)
    table = _typed(cells, target, classify)
    return replace(table, schema=replace(table.schema, named=column_names(X) is not None))


def type_columns(
    cells: pd.DataFrame, features: Sequence[str], notation: Notation, labels: Collection[str] = ()
) -> TypedTable:
    """Type and convert the features, leaving out the useless. Those in `labels` are categories."""
    columns = [
        as_category(cells[name], notation) if name in labels else infer(cells[name], notation)
        for name in features
    ]
    checks.warn_of_summaries(cells, columns)
    columns = [c for c in columns if not checks.is_useless(c, cells[c.name], notation)]
    if not columns:
        raise DataError(
            f"No column is left to predict from: all {len(features)} feature(s) are constant or "
            "ids. Add some."
        )
    for column in columns:
        if column.type in ("category", "text") and column.name not in labels:
            checks.warn_if_misread(cells[column.name], notation)
        if column.type == "category":
            checks.note_respellings(cells[column.name], notation)
    converter = Converter(columns, notation, REMEDIES)
    X = converter(cells).reset_index(drop=True)
    converter.warn()
    return TypedTable(X, inferred_schema(columns, X, notation, features), len(X), X)


def sampled_partitions(n: int) -> list[int]:
    """Return which of `n` partitions a sample is taken from: some from all over the table."""
    return np.unique(np.linspace(0, n - 1, SAMPLE_PARTITIONS).astype(int)).tolist()


def _typed(cells: pd.DataFrame, y: pd.Series | None, classify: bool) -> TypedTable:
    labels = [name for name, dtype in cells.dtypes.items() if dtype == "category"]
    notation = Notation()
    notation.settle_decimal(cells.drop(columns=labels))
    table = type_columns(cells, list(cells.columns), notation, labels)
    checks.warn_of_ids_and_leaks(table.X, y, table.columns, classify=classify)
    return table


def _checked_target(y: Any, rows: int, classify: bool) -> pd.Series | None:
    """Refuse a target that cannot be learnt, and return it; None if its shape is for the stack."""
    values = np.asarray(y, dtype=object if isinstance(y, list) else None)
    if values.shape not in ((rows,), (rows, 1)):
        return None
    name = str(getattr(y, "name", None) or "y")
    target = pd.Series(values.ravel(), name=name).infer_objects()
    if (gaps := target.isna() | target.isin([np.inf, -np.inf])).any():
        raise DataError(
            f"{place(target[gaps])}. A target must be finite, and y contains NaN or infinity in "
            f"{count(gaps.sum(), 'row')}. Leave such rows out."
        )
    if classify:
        if target.dtype.kind == "f":
            check_classification_targets(target)
        sizes = target.value_counts().to_dict()
        checks.check_classes(name, sizes)
        if message := checks.rare_classes(sizes, target):
            warn(*message)
        return target
    if target.dtype.kind in "mM":
        raise DataError(
            f"The target {quoted(name)} holds dates. Give it as a number, such as days."
        )
    numbers = pd.to_numeric(target, errors="coerce")
    if numbers.isna().any():
        raise DataError(
            f"{place(target[numbers.isna()])}, and a target for regression must be a number. "
            "If the values are classes, use AutoStackClassifier."
        )
    if numbers.nunique() == 1:
        warn(f"{place(target)} and in every other: there is nothing to predict.")
    return numbers


def _typed_lazily(X: Any, y: Any, classify: bool) -> TypedTable:
    """Type a Dask collection by a sample. The stack checks its target as it reads the rest."""
    import dask
    import dask.dataframe as dd

    named = hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)
    frame = X if hasattr(X, "columns") else dd.from_dask_array(X.rechunk({1: -1}))
    chosen = sampled_partitions(frame.npartitions)
    each = max(1, SAMPLE_CELLS // len(frame.columns) // len(chosen))
    paired = isinstance(y, dd.Series) and y.npartitions == frame.npartitions
    samples = [
        rows.partitions[chosen].map_partitions(_some_rows, each)
        for rows in ([frame, y] if paired else [frame])
    ]
    rows, cells, *targets = dask.compute(frame.shape[0], *samples)
    target = next((t for t in targets if t.index.equals(cells.index) and t.notna().all()), None)
    if len(cells) < rows:
        note(
            f"X has {count(rows, 'row')}. Types and categories come from a sample of "
            f"{len(cells):,}; a category that is not in it counts as missing."
        )
    table = _typed(as_pandas(cells).reset_index(drop=True), target, classify)
    schema = replace(table.schema, named=named)
    meta = table.X.iloc[:0].set_axis(cells.index[:0])
    converted = frame.map_partitions(_Conversion(schema), meta=meta, enforce_metadata=False)
    return TypedTable(converted, schema, int(rows), table.X)


def _some_rows(part: Any, most: int) -> Any:
    chosen = np.random.default_rng(0).choice(len(part), min(most, len(part)), replace=False)
    return part.iloc[np.sort(chosen)]


@dataclass(frozen=True)
class _Conversion:
    """Converts a partition, with no warning: each would repeat what the sample has shown."""

    schema: Schema

    def __call__(self, part: pd.DataFrame) -> pd.DataFrame:
        converter = Converter(self.schema.columns, self.schema.notation(), REMEDIES)
        return converter(part.set_axis(self.schema.inputs, axis=1))
