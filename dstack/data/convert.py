"""Turn cells into the values that a model takes, by the types of its columns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from dstack.data.cells import DASHES, MISSING, as_text, is_text, key, map_distinct, matches, plain
from dstack.data.columns import MISSING_CODE, UNKNOWN_CODE, Column
from dstack.data.dates import on_clock, zone_of_dtype
from dstack.data.durations import as_durations
from dstack.data.messages import DataError, DataWarning, Finding, count, place, quoted, report, some
from dstack.data.notation import Notation
from dstack.data.units import without_units

MISSING_MARKERS = {"nan": np.nan, "None": None, "<NA>": pd.NA}
_LARGEST = float(np.finfo(np.float32).max)  # the forests work in single precision
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Converter:
    """Converts batches of cells, and counts the values that it had to treat as missing.

    `remedies` end the error for an invalid value, in Python and on the command line; COL stands for
    the column. Cells `from_file` are text in which marks such as "NA" have yet to be recognised.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        notation: Notation,
        remedies: tuple[str, str] = ("", ""),
        *,
        from_file: bool = False,
    ) -> None:
        self.columns, self.notation = columns, notation
        self._remedies, self._from_file = remedies, from_file
        self._infinite: Counter[str] = Counter()
        self._dashes: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def __call__(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Convert a batch that has the columns under the model's names for them."""
        cells = without_units(cells, {c.name: c.unit for c in self.columns if c.unit})
        ready = self._plain_numbers(cells)
        given = [(c, cells[c.name]) for c in self.columns if c.name not in ready]
        if spelled := [c.name for c, values in given if c.type == "number" and is_text(values)]:
            self.notation.settle_decimal(cells[spelled])
        if len(dates := [values for c, values in given if c.type == "date"]) > 1:
            self.notation.settle_dates(dates)
        ready |= {column.name: self.convert(column, values) for column, values in given}
        return pd.DataFrame({c.name: ready[c.name] for c in self.columns}, cells.index)

    def _plain_numbers(self, cells: pd.DataFrame) -> dict[str, Any]:
        """Return the columns that need only be cast. For one row, pandas is slow to take each."""
        dtypes = dict(zip(cells.columns.tolist(), cells.dtypes.tolist(), strict=True))
        numbers = (c.name for c in self.columns if c.type == "number" and c.dtype is None)
        names = [name for name in numbers if self._is_plain(dtypes[name])]
        values = cells[names].to_numpy(float).T
        finite = ~(np.abs(values) > _LARGEST).any(axis=1)
        return {name: values[i] for i, name in enumerate(names) if finite[i]}

    def _is_plain(self, dtype: Any) -> bool:
        return isinstance(dtype, np.dtype) and dtype.kind in "fiu" and not self.notation.missing

    def convert(self, column: Column, cells: pd.Series) -> Any:
        """Return one column's values, as an array or a Series."""
        cells = plain(cells)
        if column.dtype is not None:
            return self._as_fitted(column, cells)
        if column.type == "number":
            return self._finite(cells, column.clock)
        if column.type == "date":
            return self._datetimes(cells, column.zone)
        if column.type == "text" and self._from_file:  # The model converts these rows again.
            return text_as_written(cells, self.notation)
        if column.type == "text":
            return map_distinct(cells, lambda text: self.notation.key(text) or "", "")
        return self._categories(column, cells)

    def warn(self) -> None:
        """Warn of the values that were treated as missing."""
        report(self.findings())

    def findings(self) -> Iterator[Finding]:
        """Yield the findings about the values that were treated as missing."""
        for name, n in (+self._infinite).items():
            text = f"Column {quoted(name)} is infinite in {count(n, 'row')}; treated as missing."
            yield Finding("infinite", name, DataWarning(text))
        for name, n in (+self._dashes).items():
            text = (
                f"Column {quoted(name)} has a dash in {count(n, 'row')}; treated as missing. "
                "If it stands for zero, as in a spreadsheet's accounting format, write 0."
            )
            yield Finding("dash", name, DataWarning(text))
        for name, n in (+self._unseen).items():
            text = (
                f"Column {quoted(name)} has a category that the model does not know in "
                f"{count(n, 'row')}, such as {some(self._examples[name])}; treated as missing."
            )
            yield Finding("unknown", name, DataWarning(text))

    def _finite(self, cells: pd.Series, clock: str | None) -> np.ndarray:
        values = self._numbers(cells, clock)
        if (infinite := np.abs(values) > _LARGEST).any():
            self._infinite[cells.name] += int(infinite.sum())
            return np.where(infinite, np.nan, values)
        return values

    def _numbers(self, cells: pd.Series, clock: str | None = None) -> np.ndarray:
        if self._is_plain(cells.dtype):
            return cells.to_numpy().astype(float, copy=False)
        values, others = self.notation.numbers(cells, clock, truths=True)
        numbers = f"numbers, with the decimal mark {self.notation.mark!r}"
        self._refuse(others, "durations or times of day, such as 1:04:35" if clock else numbers)
        if is_text(cells) and (absent := values.isna().to_numpy()).any():
            self._dashes[cells.name] += int(as_text(cells[absent]).str.strip().isin(DASHES).sum())
        return values.to_numpy()

    def _datetimes(self, cells: pd.Series, zone: str | None) -> np.ndarray:
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind == "M":
            return cells.to_numpy().astype("datetime64[us]", copy=False)
        return on_clock(*self._moments(cells), zone)

    def _moments(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        times, offsets, others = self.notation.moments(cells)
        order = f" (in the order {self.notation.dates})" if self.notation.dates else ""
        self._refuse(others, f"dates{order}, such as 2024-01-31")
        return times, offsets

    def _categories(self, column: Column, cells: pd.Series) -> Any:
        if cells.dtype is column.categorical:
            return cells.array
        codes = column.codes_of(cells, self.notation)
        if (unseen := codes == UNKNOWN_CODE).any():
            codes[unseen] = MISSING_CODE
            self._unseen[column.name] += int(unseen.sum())
            examples = self._examples[column.name]
            examples[:] = list(dict.fromkeys([*examples, *cells[unseen].unique()[:3]]))[:3]
        return pd.Categorical.from_codes(codes, dtype=column.categorical, validate=False)

    def _as_fitted(self, column: Column, cells: pd.Series) -> pd.Series:
        """Give cells the dtype that the user's own models were fitted on. Text is not respelled."""
        if column.type == "category":
            return self._in_categories(column, cells)
        if column.has_unknown_categories:
            return cells.astype("category")
        if column.clock is not None:
            return self._as_fitted_durations(column, cells)
        if column.type == "number":
            return _cast(self._exact_numbers(cells), column, spelled=is_text(cells))
        if column.type == "boolean":
            return _cast(self._booleans(cells), column)
        if column.type == "date":
            return self._as_fitted_dates(column, cells)
        return _cast(self._texts(column, cells), column) if column.type == "text" else cells

    def _exact_numbers(self, cells: pd.Series) -> pd.Series:
        """Return numbers, whole ones as integers, since floats round long ids."""
        if types.is_numeric_dtype(cells):
            return cells
        values = pd.Series(self._numbers(cells), cells.index, name=cells.name)
        if (values.abs() > 2**53).any():
            text = as_text(cells).mask(values.isna())
            if matches(text.dropna(), r"-?\d+").all():
                with suppress(ValueError):  # beyond 64 bits
                    return text.astype("int64[pyarrow]")
        return values

    def _booleans(self, cells: pd.Series) -> pd.Series:
        keys = self.notation.keys(cells)
        self._refuse(cells[keys.notna() & ~keys.isin(_TRUTHS)], "True or False")
        return keys.map(_TRUTHS).astype("boolean")

    def _as_fitted_durations(self, column: Column, cells: pd.Series) -> pd.Series:
        if cells.dtype.kind != "m":
            if not is_text(cells):  # JSON holds a duration in whatever unit its writer chose
                self._refuse(cells.dropna(), "durations, such as 1:04:35")
            seconds = self._numbers(cells, column.clock)
            cells = pd.Series(as_durations(seconds), cells.index)
        return _cast(cells, column)

    def _as_fitted_dates(self, column: Column, cells: pd.Series) -> pd.Series:
        zone = zone_of_dtype(types.pandas_dtype(column.dtype))
        typed = cells.dtype.kind == "M" and not isinstance(cells.dtype, pd.ArrowDtype)
        if typed and column.dtype != "object" and bool(zone) == bool(zone_of_dtype(cells.dtype)):
            return _cast(cells, column)
        written, offsets = self._moments(cells)
        times = pd.Series(on_clock(written, offsets, column.zone), cells.index, name=cells.name)
        if column.dtype == "object":
            return _cast(times.dt.date if (times.dropna().dt.normalize() == times.dropna()).all()
                         else times, column)  # fmt: skip
        if zone is not None:
            # A time with no offset is in the zone of the training column.
            local = times.dt.tz_localize(zone, np.ones(len(times), bool), "shift_forward")
            exact = pd.Series(written - offsets, cells.index).dt.tz_localize("UTC")
            times = local.where(np.isnat(offsets), exact.dt.tz_convert(zone))
        return _cast(times, column)

    def _texts(self, column: Column, cells: pd.Series) -> pd.Series:
        if types.is_bool_dtype(cells):
            return cells.astype(object).map(str, na_action="ignore")
        if not self._from_file:
            return cells if is_text(cells) else as_text(cells)
        added = self.notation.marks - MISSING

        def value(text: str) -> Any:
            mark = key(text) in self.notation.marks and text not in column.literal_marks
            return np.nan if mark or (added and self.notation.key(text) in added) else text

        return pd.Series(map_distinct(cells, value), cells.index, name=cells.name, dtype=object)

    def _in_categories(self, column: Column, cells: pd.Series) -> pd.Series:
        """Put unknown values after the known categories, whose codes must not move."""
        known = column.categorical.categories
        if len(known) and not isinstance(cells.dtype, pd.CategoricalDtype):
            if types.is_bool_dtype(known):
                cells = self._booleans(cells)
            elif types.is_numeric_dtype(known):
                cells = self._exact_numbers(cells)
            elif known.dtype.kind == "M":
                cells = self._as_fitted_dates(Column("", "date", dtype=str(known.dtype)), cells)
            elif self._from_file or not is_text(cells):
                by_text = {str(category): category for category in known}
                cells = self._texts(column, cells).map(lambda text: by_text.get(text, text))
        values = cells.astype(object).where(cells.notna(), np.nan)
        new = values[values.notna() & (known.get_indexer(values.tolist()) < 0)].unique().tolist()
        dtype = pd.CategoricalDtype([*known, *new], column.categorical.ordered)
        dtype = dtype if new else column.categorical
        codes = dtype.categories.get_indexer(values.tolist())
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype), cells.index)

    def _refuse(self, others: pd.Series, rule: str) -> None:
        if len(others):
            more = f" (and {count(len(others) - 1, 'more such value')})" if len(others) > 1 else ""
            raise DataError(
                f"{place(others)}{more}, but it holds {rule}. Correct the value or leave it empty, "
                f"or delete the {others.index.name or 'row'} if it is not data.",
                *(remedy.replace("COL", quoted(others.name)) for remedy in self._remedies),
            )


def text_as_written(cells: pd.Series, notation: Notation) -> np.ndarray:
    """Return each cell's own text, and "" for a missing value."""
    return map_distinct(cells, lambda text: text if notation.key(text) else "", "")


def _cast(values: pd.Series, column: Column, *, spelled: bool = False) -> pd.Series:
    """Return the values in the column's dtype if that is lossless, or else in NumPy's nearest.

    Floats keep their own precision, unless they were `spelled` as text.
    """
    # Before pandas 3, the dtype "str" would turn a missing value into the text "nan".
    dtype = types.pandas_dtype(column.dtype)
    if dtype.kind == "U" or (column.dtype == "object" and column.type != "number"):
        marker = MISSING_MARKERS.get(str(column.gap), np.nan)
        return values.astype(object).where(values.notna(), marker)
    in_numpy = isinstance(values.dtype, np.dtype)
    if values.dtype.kind == dtype.kind == "f" and isinstance(dtype, np.dtype):
        return values.astype(dtype) if spelled else values if in_numpy else _floats(values)
    absent = values.isna()
    if not (isinstance(dtype, np.dtype) and dtype.kind in "iub" and absent.any()):
        try:
            with np.errstate(invalid="ignore"):
                cast = values.astype(dtype)
            if (spelled and dtype.kind == "f") or (cast[~absent] == values[~absent]).all():
                return cast
        except (TypeError, ValueError, OverflowError):
            pass
    if in_numpy or column.type not in ("number", "boolean"):
        return values
    # This is what pandas.read_csv gives for such a column.
    return (
        values.astype(object).mask(absent, np.nan) if column.type == "boolean" else _floats(values)
    )


def _floats(values: pd.Series) -> pd.Series:
    return pd.Series(values.to_numpy(float, na_value=np.nan), values.index, name=values.name)
