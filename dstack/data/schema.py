"""The columns that a model was fitted on, and how to make other rows look like them.

A stack of the user's own models remembers each column's dtype, and restores it where no value
changes by that. AutoStack chose the types itself, so its schema also reads numbers and dates from
text, merges the spellings of a category, and picks its columns from any table.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from dstack.data.cells import MISSING, key
from dstack.data.columns import Column
from dstack.data.convert import MISSING_MARKERS, Converter
from dstack.data.drift import sample_rows, summarize
from dstack.data.durations import HOURS_FIRST
from dstack.data.frames import are_positions, as_pandas, from_records, records
from dstack.data.messages import DataError, count, some
from dstack.data.notation import Notation
from dstack.data.rows import column_names, is_frame

_TYPE_OF_KIND = {**dict.fromkeys("iufm", "number"), "b": "boolean", "M": "date"}
_TYPE_OF_OBJECTS = {
    "string": "text",
    "boolean": "boolean",
    "date": "date",
    **dict.fromkeys(["integer", "floating", "mixed-integer-float"], "number"),
}
_UNKNOWN_CATEGORIES = ["__UNKNOWN_CATEGORIES__"]  # in the header of a Dask DataFrame
_SPELLED_MARKS = {"NaN", "NaT", *(case(m) for m in MISSING for case in (str, str.upper, str.title))}


@dataclass(frozen=True)
class Schema:
    """A model's input columns."""

    columns: tuple[Column, ...]
    inputs: tuple[str, ...] = ()
    """The names of all the training table's columns, with those that were left out."""
    named: bool = True
    """False if the training table was an array, or had column names that are not all text."""
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    source: dict[str, Any] = field(default_factory=dict, repr=False)
    """What `dstack fit` knew of its table and task, which every manifest of the model repeats."""
    library: Any = "pandas"
    """The name by which narwhals knows the training frame's library."""
    arrow_schema: bytes = b""
    """The exact types of a frame that was not pandas'."""

    @property
    def inferred(self) -> bool:
        """Whether dstack chose the types, rather than record a frame's dtypes."""
        return self.columns[0].dtype is None

    def conform(self, X: Any, owner: str = "the model") -> Any:
        """Return in-memory rows with the types of the training table. X itself is not changed.

        Errors call the estimator `owner`.
        """
        if self.inferred:
            converter = Converter(self.columns, self.notation())
            converted = converter(self.select(X, owner))
            converter.warn()
            return converted
        X = self._from_records(X) if self.named else X
        if isinstance(X, pd.DataFrame):
            return self._restore_dtypes(X) if self.named else self._restore_order(X)
        return self._restore_arrow_types(X) if self.arrow_schema and is_frame(X) else X

    def notation(
        self,
        sep: str | None = None,
        decimal: str | None = None,
        dates: str | None = None,
        missing: Sequence[str] = (),
        not_missing: Sequence[str] = (),
    ) -> Notation:
        """Return the training table's notation for new rows, with the user's overrides."""
        return Notation(
            sep,
            decimal,
            dates,
            usual_dates=self.dates,
            usual_decimal=self.decimal,
            missing=(*self.missing, *missing),
            not_missing=(*self.not_missing, *not_missing),
        )

    def in_library(self, X: pd.DataFrame) -> Any:
        """Return a pandas frame as a frame of the library that the model was fitted with."""
        if not self.arrow_schema:
            return X
        fields = pa.ipc.read_schema(pa.py_buffer(self.arrow_schema))
        arrays, kept = [], []
        for name, values in X.items():
            array, then = pa.array(values), fields.field(name)
            with suppress(pa.ArrowException):
                array = array.cast(then.type)
            arrays.append(array)
            kept.append(then if then.type == array.type else pa.field(name, array.type))
        return nw.from_arrow(pa.table(arrays, pa.schema(kept)), backend=self.library).to_native()

    def to_manifest(self) -> dict[str, Any]:
        """Return what a manifest says of the schema."""
        return {
            **self.source,
            "columns": [_entry(c) for c in self.columns if self.named or self.inferred],
            "dates": self.dates,
            "missing": list(self.missing),
            "not_missing": list(self.not_missing),
        }

    def _from_records(self, X: Any) -> Any:
        if (rows := records(X)) is None:
            return X
        known = [*self.inputs, *filter(None, [self.source.get("target")])]
        needed = [column.name for column in self.columns]
        return from_records(rows, needed, known, key if self.inferred else str)

    def select(self, X: Any, owner: str = "the model") -> pd.DataFrame:
        """Return a pandas frame that has the model's columns under the model's names."""
        X = self._from_records(X)
        frame, labelled = as_pandas(X), is_frame(X)
        if labelled and all(column.name in frame.columns for column in self.columns):
            return frame
        numbered = column_names(X) is None and are_positions(frame.columns)
        if numbered or (not self.named and are_positions(self.inputs)):
            if frame.shape[1] != len(self.inputs):
                raise DataError(
                    f"X has {frame.shape[1]} features, but {owner} is expecting "
                    f"{len(self.inputs)} features as input: {some(self.inputs)}."
                )
            return frame.set_axis(self.inputs, axis=1)
        by_key = {key(name): name for name in frame.columns} | {n: n for n in frame.columns}
        found = {c.name: by_key.get(c.name, by_key.get(key(c.name))) for c in self.columns}
        if absent := [name for name, given in found.items() if given is None]:
            raise DataError(
                f"X has no column {some(absent)}, which the model needs. It has "
                f"{count(frame.shape[1], 'column')}: {some(frame.columns, 20)}."
            )
        return frame[list(found.values())].set_axis(list(found), axis=1)

    def _restore_order(self, X: pd.DataFrame) -> pd.DataFrame:
        """Put columns whose names are not text in order. scikit-learn takes them by position."""
        names = tuple(map(str, X.columns.tolist()))
        if names == self.inputs or sorted(names) != sorted(self.inputs):
            return X
        return X.iloc[:, pd.Index(names).get_indexer(self.inputs)]

    def _restore_dtypes(self, X: pd.DataFrame) -> pd.DataFrame:
        dtypes = dict(zip(X.columns.tolist(), X.dtypes.tolist(), strict=True))
        changed = [c for c in self.columns if c.name in dtypes and _differs(c, dtypes[c.name], X)]
        if not changed or len(dtypes) < X.shape[1]:
            return X
        X, converter = X.copy(deep=False), Converter(changed, Notation(decimal="."))
        for column in changed:
            # A column that cannot be converted is passed on as it is: the models may not use it.
            with suppress(DataError):
                X[column.name] = converter.convert(
                    column, X[column.name].reset_index(drop=True)
                ).array
        return X

    def _restore_arrow_types(self, X: Any) -> Any:
        frame = nw.from_native(X, eager_only=True)
        if frame.implementation.value != self.library:
            return X
        then, now = pa.ipc.read_schema(pa.py_buffer(self.arrow_schema)), _arrow_schema(frame)
        if now.equals(then):
            return X
        changed = [
            f.name for f in now if f.name in then.names and f.type != then.field(f.name).type
        ]
        if not changed:
            return X
        restored = self.in_library(self._restore_dtypes(frame.select(changed).to_pandas()))
        return frame.with_columns(*nw.from_native(restored).iter_columns()).to_native()


def schema_of(X: Any) -> Schema | None:
    """Return the schema of a frame, which may have no rows; None for other containers."""
    names = column_names(X)
    if names is None and isinstance(X, pd.DataFrame) and X.shape[1] and X.columns.is_unique:
        labels = tuple(map(str, X.columns.tolist()))
        return Schema(tuple(Column(n, None, dtype="object") for n in labels), labels, named=False)
    if names is None or len(set(names)) < len(names):
        return None
    rows = sample_rows(len(X))
    if isinstance(X, pd.DataFrame):
        return Schema(tuple(_recorded(values, rows) for _, values in X.items()), tuple(names))
    frame = nw.from_native(X, eager_only=True)
    try:
        sample, fields = frame[rows].to_pandas(), _arrow_schema(frame)
    except (pa.ArrowException, TypeError, ValueError):  # columns of Python objects
        return None
    return Schema(
        tuple(_recorded(values, slice(None)) for _, values in sample.items()),
        tuple(names),
        library=frame.implementation.value,
        arrow_schema=fields.serialize().to_pybytes(),
    )


def inferred_schema(
    columns: Sequence[Column], X: pd.DataFrame, notation: Notation, inputs: Sequence[str]
) -> Schema:
    """Return the schema of columns that dstack typed, given their converted values."""
    return Schema(
        tuple(replace(column, summary=summarize(column, X[column.name])) for column in columns),
        tuple(inputs),
        decimal=notation.decimal,
        dates=notation.dates,
        missing=notation.missing,
        not_missing=notation.not_missing,
    )


def _recorded(values: pd.Series, rows: Any) -> Column:
    """Describe a column as it is. Its summary comes from the given rows."""
    name, dtype = values.name, values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dtype.categories.tolist()
        column = Column(
            name,
            None if categories == _UNKNOWN_CATEGORIES else "category",
            categories,
            dtype="ordered category" if dtype.ordered else "category",
            literal_marks=tuple(c for c in categories if isinstance(c, str) and key(c) in MISSING),
        )
    elif types.is_object_dtype(dtype) or types.is_string_dtype(dtype):
        column = _recorded_objects(values)
    else:
        plain = not isinstance(dtype, pd.SparseDtype) and _can_name(dtype)
        kind = _TYPE_OF_KIND.get(dtype.kind) if plain else None
        clock = HOURS_FIRST if kind and dtype.kind == "m" else None
        column = Column(name, kind, dtype=str(dtype), clock=clock, zone=None)
    return replace(column, summary=summarize(column, values.iloc[rows]))


def _recorded_objects(values: pd.Series) -> Column:
    # A Dask header does not tell how the partitions hold text and missing values.
    if not len(values):
        return Column(values.name, None if values.dtype == object else "text", dtype="object")
    kind = _TYPE_OF_OBJECTS.get(types.infer_dtype(values))
    markers = {str(cell) for cell in values[values.isna()].tolist()} or {"nan"}
    marks = values[values.isin(_SPELLED_MARKS)].unique() if kind == "text" else ()
    return Column(
        values.name,
        kind,
        dtype=str(values.dtype) if _can_name(values.dtype) else "object",
        gap=markers.pop() if len(markers) == 1 and markers <= MISSING_MARKERS.keys() else None,
        literal_marks=tuple(sorted(marks)),
    )


def _can_name(dtype: Any) -> bool:
    """Whether a dtype can be rebuilt from its name, which is all that a schema keeps."""
    try:
        return bool(types.pandas_dtype(str(dtype)) is not None)
    except (TypeError, NotImplementedError):
        return False


def _differs(column: Column, dtype: Any, X: pd.DataFrame) -> bool:
    """Whether a column of X, which has this dtype, is stored differently than in training."""
    if column.type is None:
        return column.has_unknown_categories and not isinstance(dtype, pd.CategoricalDtype)
    if column.type == "category":
        known = column.categorical.categories
        return not (isinstance(dtype, pd.CategoricalDtype) and dtype.categories.equals(known))
    if column.dtype != "object":
        return not (
            dtype == column.dtype if isinstance(dtype, np.dtype) else str(dtype) == column.dtype
        )
    if not types.is_object_dtype(dtype):
        return column.gap is not None or not types.is_string_dtype(dtype)
    cells = X[column.name].to_numpy()
    if _TYPE_OF_OBJECTS.get(types.infer_dtype(cells), column.type) != column.type:
        return True
    return column.gap is not None and any(str(cell) != column.gap for cell in cells[pd.isna(cells)])


def _arrow_schema(frame: Any) -> pa.Schema:
    return frame.head(0).to_arrow().schema


def _entry(column: Column) -> dict[str, Any]:
    """Return a column as an entry of a manifest."""
    entry = {"name": column.name, "type": column.type, **column.summary}
    if column.type == "category":
        entry["categories"] = [str(category) for category in column.categories]
    if column.clock is not None:
        entry["unit"] = "seconds"
    return entry if column.dtype is None else entry | {"dtype": column.dtype}
