"""From a raw training table to typed columns, with the data checks on the way."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dstack.auto import table_checks as checks
from dstack.auto.dask_sample import counts_of_labels, labelled_sample
from dstack.auto.identifiers import Identifiers
from dstack.data.cells import as_text, is_text, plain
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
from dstack.data.units import unit_of, without_units

REMEDIES = (
    "types={COL: 'category'} reads the column as labels.",
    "--category COL reads the column as labels, and --drop COL leaves it out.",
)
_TIME_IS = "The time is given as"
_LONG_TEXT = 200  # characters


class OutsideTime(NamedTuple):
    """Times that may order a table's rows, and are no feature: an index, or a dropped column."""

    column: Column
    sample: pd.Series
    """Those of the table's sample, which can be looked up by its index."""
    whole: Any = None
    """Those of a Dask table."""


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
    outside_time: OutsideTime | None = None

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.schema.columns

    @property
    def in_memory(self) -> bool:
        return isinstance(self.X, pd.DataFrame)

    @property
    def all_columns(self) -> tuple[Column, ...]:
        """The features, and any time that is not one."""
        return self.columns + (() if self.outside_time is None else (self.outside_time.column,))

    def time_named(self, time: Any) -> str:
        """Return the name here of the column that the user has given as the time."""
        names = [*self.schema.inputs, *(column.name for column in self.all_columns)]
        return _feature(time, list(dict.fromkeys(names)), _TIME_IS)

    def times(self, name: str, *, whole: bool = False) -> Any:
        """Return the numbers or dates of a column, for the sample or for the `whole` table."""
        if (outside := self.outside_time) is None or name != outside.column.name:
            return (self.X if whole else self.sample)[name]
        lazy = whole and not self.in_memory
        return outside.whole if lazy else outside.sample.loc[self.sample.index]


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
    features, level = list(cells.columns), _time_level(cells, time)
    cells = _numbered(cells, level)
    if len(cells) < 2:
        raise DataError(f"X has {count(len(cells), 'sample')}, which is too few to learn from.")
    target = None if is_lazy(y) else checks.checked_target(y, len(cells), classify)
    time = time if level is None else level.name
    table = type_columns(cells, features, Notation(), types, y=target, classify=classify, time=time)
    named = column_names(X) is not None or records(X) is not None
    return replace(table, schema=replace(table.schema, named=named))


class _Level(NamedTuple):
    """A level of a frame's index."""

    position: int
    name: str

    def of(self, frame: pd.DataFrame) -> pd.Series:
        values = frame.index.get_level_values(self.position)
        return pd.Series(values.array, frame.index, name=self.name)


def _time_level(frame: pd.DataFrame, time: Any) -> _Level | None:
    """Return the level of the index that `time` names or, if it is None, the first with dates."""
    for position, given in enumerate(frame.index.names):
        level = _Level(position, "index" if given is None else str(given))
        dated = plain(level.of(frame.iloc[:0])).dtype.kind == "M"
        if level.name not in frame.columns and (dated if time is None else level.name == str(time)):
            return level
    return None


def _numbered(cells: pd.DataFrame, level: _Level | None) -> pd.DataFrame:
    """Return the cells indexed by position, with a level of their own index as one more column."""
    cells = cells if level is None else cells.assign(**{level.name: level.of(cells).array})
    return cells.set_axis(pd.RangeIndex(len(cells), name="row"))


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
        It need not be one of the features.
    whole : Dask DataFrame, optional
        All the rows, if `cells` is a sample. The labels of the categories then come from these.
    """
    types = _checked_types(types, features)
    time = None if time is None else _feature(time, list(cells.columns), _TIME_IS)
    cells = pd.DataFrame({name: plain(column) for name, column in cells.items()}, copy=False)
    declared = {name for name in features if cells[name].dtype == "category"}
    guessed = [name for name in features if name not in declared and name not in types]
    # Guesses and checks read only the start of a long text. It is converted whole.
    in_full, cells = cells, cells.copy(deep=False)
    for name in (*guessed, *(name for name in types if types[name] == "text")):
        if (starts := _starts_of_long_texts(cells[name], notation)) is not None:
            cells[name] = starts
    numeric = [*guessed, *(name for name in types if types[name] == "number")]
    found = {name: unit_of(cells[name], notation.missing, name in types) for name in numeric}
    cells = without_units(cells, units := {name: unit for name, unit in found.items() if unit})
    notation.settle_decimal(cells[numeric])
    columns = [
        Column(name, "number", unit=units[name])
        if name in units
        else infer(cells[name], notation, types.get(name))
        for name in features
    ]
    outside = [] if time is None or time in features else [infer(cells[time], notation)]
    if any(c.name == time and c.type not in ("number", "date") for c in columns + outside):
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
    X = converter(in_full).reset_index(drop=True)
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
        if column.unit is not None:
            record(f"Column {quoted(column.name)} is read as numbers, in {quoted(column.unit)}.")
        if column.type in ("category", "text") and column.name in guessed:
            findings += checks.misread(column, cells[column.name], notation)
        if column.type == "category" and column.name not in declared:
            findings += checks.respellings(column, cells[column.name], notation)
    findings += checks.leaks(X, y, [c for c in columns if c.name != time], classify=classify)
    report(findings)
    times = None
    for column in outside:
        values = Converter(outside, notation)(cells)[column.name]
        times = OutsideTime(column, values.reset_index(drop=True))
    schema = inferred_schema(columns, X, notation, features)
    return TypedTable(X, schema, len(X), X, None if y is None else np.asarray(y), times)


def _starts_of_long_texts(cells: pd.Series, notation: Notation) -> pd.Series | None:
    """Return the cells cut short, if most are long and their starts alone are text."""
    if not is_text(cells):
        return None
    lengths = as_text(cells.iloc[:: max(1, len(cells) // 50)]).str.len().dropna()
    if lengths.empty or lengths.median() <= _LONG_TEXT:
        return None
    starts = as_text(cells).str.slice(0, _LONG_TEXT)
    return starts if infer(starts, notation).type == "text" else None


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
    sample = as_pandas(cells)
    features, level, whole = list(sample.columns), _time_level(sample, time), None
    if len(cells) < rows:
        record(f"X has {count(rows, 'row')}. The types come from a sample of {len(cells):,}.")
        whole = frame.rename(columns=dict(zip(frame.columns, features, strict=True)))
    table = type_columns(
        _numbered(sample, level), features, Notation(), types,
        y=target, classify=classify, time=time if level is None else level.name, whole=whole,
    )  # fmt: skip
    schema = replace(table.schema, named=named)
    meta = table.X.iloc[:0].set_axis(cells.index[:0])
    converted = frame.map_partitions(_Conversion(schema), meta=meta, enforce_metadata=False)
    if level is not None and (outside := table.outside_time) is not None:
        of_times = _Conversion(replace(schema, columns=(outside.column,), inputs=(level.name,)))
        labels = frame.map_partitions(level.of, meta=level.of(cells.iloc[:0])).to_frame()
        meta = outside.sample.iloc[:0].set_axis(cells.index[:0]).to_frame()
        times = labels.map_partitions(of_times, meta=meta, enforce_metadata=False)[level.name]
        table = replace(table, outside_time=outside._replace(whole=times))
    return replace(table, X=converted, schema=schema, rows=int(rows))


@dataclass(frozen=True)
class _Conversion:
    """Converts a partition, with no warning: each would repeat what the sample has shown."""

    schema: Schema

    def __call__(self, part: pd.DataFrame) -> pd.DataFrame:
        # Every partition must be read alike, whatever its own rows suggest.
        notation = self.schema.notation(decimal=self.schema.decimal, dates=self.schema.dates)
        converter = Converter(self.schema.columns, notation, REMEDIES)
        return converter(part.set_axis(self.schema.inputs, axis=1))
