"""From a raw training table to typed columns, with the data checks on the way."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dstack.auto import table_checks as checks
from dstack.auto.dask_sample import counts_of_labels, labelled_sample
from dstack.auto.dask_sample import sample_of as sample_of
from dstack.auto.identifiers import Identifiers
from dstack.data.cells import plain
from dstack.data.columns import TYPES, Column, infer
from dstack.data.convert import Converter
from dstack.data.frames import array_names, as_pandas, records
from dstack.data.messages import (
    DataError,
    Finding,
    count,
    place,
    quoted,
    record,
    report,
    some,
)
from dstack.data.notation import Notation
from dstack.data.partitions import is_lazy
from dstack.data.rows import column_names
from dstack.data.schema import Schema, inferred_schema

REMEDIES = (
    "types={COL: 'category'} reads the column as labels.",
    "--category COL reads the column as labels, and --drop COL leaves it out.",
)


@dataclass(frozen=True)
class TypedTable:
    """A training table whose columns have been typed, checked and converted.

    Numbers are floats, dates are datetimes, categories are pandas', and text is lower-case, with ""
    for a missing value.
    """

    X: Any
    """A pandas or Dask DataFrame."""
    schema: Schema
    rows: int
    sample: pd.DataFrame
    """X, or some of its rows, in their order."""
    sample_y: np.ndarray | None = None
    """The target of the sample's rows, if it could be had."""

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.schema.columns

    @property
    def in_memory(self) -> bool:
        return isinstance(self.X, pd.DataFrame)


def typed_table(
    X: Any,
    y: Any,
    *,
    classify: bool,
    types: Mapping[Any, str] | None = None,
    time: Any = None,
) -> TypedTable:
    """Type and check a frame, an array or a Dask collection. A `TypedTable` passes unchanged.

    `types` and `time` are as for `type_columns`.
    """
    if isinstance(X, TypedTable):
        return X
    if y is None:
        raise DataError("AutoStack requires y to be passed, but the target y is None.")
    checks.check_target_type(y, classify)
    if is_lazy(X):
        return _typed_lazily(X, y, classify, types, time)
    cells = as_pandas(X)
    cells = cells.set_axis(pd.RangeIndex(len(cells), name="row"))
    if len(cells) < 2:
        raise DataError(f"X has {count(len(cells), 'sample')}, which is too few to learn from.")
    target = None if is_lazy(y) else checks.checked_target(y, len(cells), classify)
    table = type_columns(
        cells, list(cells.columns), Notation(), types, y=target, classify=classify, time=time
    )
    named = column_names(X) is not None or records(X) is not None
    return replace(table, schema=replace(table.schema, named=named))


def type_columns(
    cells: pd.DataFrame,
    features: Sequence[str],
    notation: Notation,
    types: Mapping[Any, str] | None = None,
    *,
    y: Any = None,
    classify: bool = False,
    time: Any = None,
    whole: Any = None,
) -> TypedTable:
    """Type, convert and check the features, and leave out constants and identifiers.

    Parameters
    ----------
    cells : DataFrame
        The training rows. Messages take their places from its index.
    features : list of str
    notation : Notation
        What is known of the table's notation. The rest is settled here.
    types : dict, optional
        The types of some columns, which overrule every guess. These columns are never left out.
    y : array-like, optional
        The target of the same rows, for finding identifiers and leaks.
    classify : bool
        Whether y holds classes.
    time : str, optional
        A column of numbers or dates that orders the rows. It is never left out, nor called a leak.
    whole : Dask DataFrame, optional
        All the rows, if `cells` is a sample. The labels of the categories then come from these.
    """
    types = _checked_types(types, features)
    time = None if time is None else _feature(time, list(cells.columns), "The time is given as")
    cells = pd.DataFrame({name: plain(column) for name, column in cells.items()}, copy=False)
    declared = {name for name in features if cells[name].dtype == "category"}
    guessed = [name for name in features if name not in declared and name not in types]
    notation.settle_decimal(cells[[*guessed, *(n for n in types if types[n] == "number")]])
    columns = [infer(cells[name], notation, types.get(name)) for name in features]
    if any(c.name == time and c.type not in ("number", "date") for c in columns):
        raise DataError(
            f"{place(cells[time].dropna())}, and the time must be a date or a number. Write dates "
            "like 2024-01-31."
        )
    if whole is not None:
        counts = counts_of_labels(whole, [c.name for c in columns if c.type == "category"])
        columns = [
            infer(cells[c.name], notation, types.get(c.name), counts[c.name])
            if c.name in counts
            else c
            for c in columns
        ]
    checks.warn_of_summaries(cells, columns)
    converter = Converter(columns, notation, REMEDIES)
    X = converter(cells).reset_index(drop=True)
    left_out = _useless(columns, cells[list(features)], X, y, notation, {*types, time})
    findings = [*left_out.values(), *(f for f in converter.findings() if f.column not in left_out)]
    columns = [column for column in columns if column.name not in left_out]
    if not columns:
        report(findings)
        raise DataError(
            f"No column is left to predict from: all {len(features)} feature(s) are constant or "
            "ids. Add some."
        )
    X = X.drop(columns=list(left_out)) if left_out else X
    for column in columns:
        if column.type in ("category", "text") and column.name in guessed:
            findings += checks.misread(column, cells[column.name], notation)
        if column.type == "category" and column.name not in declared:
            findings += checks.respellings(column, cells[column.name], notation)
    findings += checks.leaks(X, y, [c for c in columns if c.name != time], classify=classify)
    report(findings)
    schema = inferred_schema(columns, X, notation, features)
    return TypedTable(X, schema, len(X), X, None if y is None else np.asarray(y))


def _checked_types(types: Mapping[Any, str] | None, features: Sequence[str]) -> dict[str, str]:
    """Return the types by the names that the features have here."""
    if not isinstance(types := {} if types is None else types, Mapping):
        raise DataError(f"types must be a dict such as {{'zip': 'category'}}, got {types!r}.")
    checked = {}
    for given, kind in types.items():
        name = _feature(given, features, "A type is given for")
        if kind not in TYPES:
            raise DataError(
                f"The type of {quoted(given)} is given as {quoted(kind)}. Choose from "
                f"{some(TYPES)}. A duration or a time of day is a number."
            )
        checked[name] = kind
    return checked


def _feature(given: Any, features: Sequence[str], subject: str) -> str:
    """Return a column's name. Those of an array are x0, x1..., and may be given by position."""
    name = str(given) if isinstance(given, str) or str(given) in features else f"x{given}"
    if name not in features:
        raise DataError(
            f"{subject} {quoted(given)}, which is not among the features: {some(features, 20)}."
        )
    return name


def _useless(
    columns: Sequence[Column],
    cells: pd.DataFrame,
    X: pd.DataFrame,
    y: Any,
    notation: Notation,
    kept: Collection[str | None],
) -> dict[str, Finding]:
    """Return the constants and the identifiers, each with what to say of it."""
    identifiers = Identifiers(cells, y, notation)
    doubted = [column for column in columns if column.name not in kept]
    found = {c.name: checks.constant(c) for c in doubted if checks.is_constant(c, X[c.name])}
    ids = [c for c in doubted if c.name not in found and identifiers.includes(c, X[c.name])]
    if len(found) + len(ids) == len(columns):
        # A count that is all there is to predict from is meant as a measurement.
        ids = [column for column in ids if column.type != "number"]
    return found | {column.name: checks.identifier(column) for column in ids}


def _typed_lazily(
    X: Any, y: Any, classify: bool, types: Mapping[Any, str] | None, time: Any
) -> TypedTable:
    """Type a Dask collection by a sample. The stack checks its target as it reads the rest."""
    import dask.dataframe as dd

    named = hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)
    frame = X
    if not hasattr(X, "columns"):
        frame = dd.from_dask_array(X.rechunk({1: -1}), array_names(X.shape[1]))
    cells, target, rows = labelled_sample(frame, y)
    sample = as_pandas(cells).set_axis(pd.RangeIndex(len(cells), name="row"))
    whole = None
    if len(cells) < rows:
        record(f"X has {count(rows, 'row')}. The types come from a sample of {len(cells):,}.")
        whole = frame.rename(columns=dict(zip(frame.columns, sample.columns, strict=True)))
    table = type_columns(
        sample, list(sample.columns), Notation(), types,
        y=target, classify=classify, time=time, whole=whole,
    )  # fmt: skip
    schema = replace(table.schema, named=named)
    meta = table.X.iloc[:0].set_axis(cells.index[:0])
    converted = frame.map_partitions(_Conversion(schema), meta=meta, enforce_metadata=False)
    return TypedTable(converted, schema, int(rows), table.X, table.sample_y)


@dataclass(frozen=True)
class _Conversion:
    """Converts a partition, with no warning: each would repeat what the sample has shown."""

    schema: Schema

    def __call__(self, part: pd.DataFrame) -> pd.DataFrame:
        # Every partition must be read alike, whatever its own rows suggest.
        notation = self.schema.notation(decimal=self.schema.decimal, dates=self.schema.dates)
        converter = Converter(self.schema.columns, notation, REMEDIES)
        return converter(part.set_axis(self.schema.inputs, axis=1))
