"""How one table writes numbers, dates and missing values.

A table has one decimal mark and one order of day and month. Each is given, or else comes from the
values that can be read in only one way, or else from the training table. Where none of these
decides, reading stops with an error.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from dstack.data.cells import (
    MISSING,
    TEXT,
    as_text,
    contains,
    distinct_cells,
    held_as_numbers,
    is_text,
    key,
    label,
    map_distinct,
    plain,
    strict_cast,
    tidy,
)
from dstack.data.dates import (
    ORDERS,
    WITH_OFFSET,
    date_order,
    on_clock,
    read_dates,
    zone_of_dtype,
    zone_with,
)
from dstack.data.durations import read_seconds
from dstack.data.messages import DataError, note
from dstack.data.numbers import decimal_mark, plain_numbers, read_numbers

_TRUTHS = {"true": 1.0, "false": 0.0}
_NUMERIC_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")


@dataclass
class Notation:
    """What is known so far of a table's notation."""

    sep: str | None = None
    decimal: str | None = None
    dates: str | None = None
    usual_dates: str | None = None
    """The order in the training table, for a table that does not show its own."""
    usual_decimal: str | None = None
    """The decimal mark in the training table, used in the same way."""
    missing: tuple[str, ...] = ()
    """Markers that mean a missing value in any column, in addition to the common ones."""
    not_missing: tuple[str, ...] = ()
    """Common markers of a missing value that are real labels in this table."""

    @property
    def mark(self) -> str:
        """The decimal mark that numbers are read with."""
        return self.decimal or self.usual_decimal or "."

    @cached_property
    def marks(self) -> frozenset[str]:
        """The keys of the labels that mean a missing value."""
        return (MISSING | self._added_marks) - {key(mark) for mark in self.not_missing}

    @cached_property
    def _added_marks(self) -> frozenset[str]:
        added = frozenset(key(label(mark)) for mark in self.missing)
        return added - {key(mark) for mark in self.not_missing}

    def is_added_mark(self, text: str) -> bool:
        """Whether the user has said that a text means a missing value."""
        return bool(self.missing) and key(label(text)) in self._added_marks

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The added marks that are numbers, which match however they are spelled."""
        if not self.missing:
            return []
        marks = pd.Series([mark.replace(",", ".") for mark in self.missing], dtype=TEXT)
        return read_numbers(tidy(marks), ".").dropna().tolist()

    def settle_decimal(self, cells: pd.DataFrame) -> None:
        """Choose the decimal mark from columns that may hold numbers."""
        if self.decimal is None:
            text = [name for name, column in cells.items() if not _holds_numbers(column)]
            self.decimal = decimal_mark(cells[text], self.sep, self.usual_decimal)
            if self.decimal not in (None, self.usual_decimal or "."):
                name = "comma" if self.decimal == "," else "point"
                note(f"Reading numbers with a decimal {name}{_unlike(self.usual_decimal)}.")

    def settle_dates(self, columns: Iterable[pd.Series]) -> None:
        """Choose the order of day and month from whichever of the columns shows it."""
        for cells in columns:
            if self.dates is None and is_text(cells) and self._iso_times(cells) is None:
                # A column that shows no order is refused when it is read, unless another does.
                with suppress(DataError):
                    self._settle_order(self._tidy(cells)[0])

    def numbers(
        self, cells: pd.Series, clock: str | None = None, *, truths: bool = False
    ) -> tuple[pd.Series, pd.Series]:
        """Return the cells as floats, and those cells which hold something else.

        With a `clock`, text such as 1:04:35 is seconds. With `truths`, True is 1 and False is 0.
        """
        cells = plain(cells)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = cells.astype(object)
        if cells.dtype.kind == "m":  # files differ in the unit that they store
            cells = cells.astype("timedelta64[us]").dt.total_seconds()
        stray = np.zeros(len(cells), bool)
        if _holds_numbers(cells):
            values = cells.to_numpy(dtype=float, na_value=np.nan)
        elif (held := held_as_numbers(cells)).any():
            values = np.empty(len(cells))
            values[held] = cells[held].to_numpy(float)
            values[~held], stray[~held] = self._read(cells[~held], clock, truths)
        else:
            values, stray = self._read(cells, clock, truths)
        if self.missing_numbers:
            values = np.where(np.isin(values, self.missing_numbers), np.nan, values)
        others = cells[stray] if stray.any() else cells.iloc[:0]
        return pd.Series(values, index=cells.index, name=cells.name), others

    def _read(self, cells: pd.Series, clock: str | None, truths: bool) -> tuple[Any, np.ndarray]:
        """Return the numbers that text spells, and which cells spell something else."""
        if (values := plain_numbers(cells, self.mark)) is not None:
            return values, np.zeros(len(cells), bool)
        text, codes = self._tidy(cells)
        filled = text.notna().to_numpy()
        values = np.full(len(text), np.nan) if clock is None else read_seconds(text, clock)
        left = filled & np.isnan(values)
        values[left] = read_numbers(text[left], self.mark).to_numpy()
        if truths and (left := filled & np.isnan(values)).any():
            values[left] = [_TRUTHS.get(each, np.nan) for each in text[left].tolist()]
        return values[codes], (filled & np.isnan(values))[codes]

    def datetimes(self, cells: pd.Series, zone: str | None = "UTC") -> tuple[pd.Series, pd.Series]:
        """Return the cells as local times in a zone, and the cells that are not dates.

        A time without an offset is already local. Without a zone, each cell keeps its own local
        time.
        """
        times, offsets, others = self.moments(cells)
        return pd.Series(on_clock(times, offsets, zone), cells.index, name=cells.name), others

    def moments(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray, pd.Series]:
        """Return the times as written, their offsets from UTC or NaT, and the other cells."""
        cells = plain(cells)
        offsets = np.full(len(cells), np.timedelta64("NaT", "us"))
        if cells.dtype.kind == "M":
            times = np.array(pc.cast(pa.array(cells), pa.timestamp("us"), safe=False))
            if (zone := zone_of_dtype(cells.dtype)) is None:
                return times, offsets, cells.iloc[:0]
            local = on_clock(times, np.zeros_like(offsets), zone)
            return local, local - times, cells.iloc[:0]
        if (quick := self._iso_times(cells)) is not None:
            return np.array(quick), offsets, cells.iloc[:0]
        text, codes = self._tidy(cells)
        self._settle_order(text)
        times, offsets = read_dates(text, self.dates or self.usual_dates)
        stray = np.isnat(times) & text.notna().to_numpy()
        return times[codes], offsets[codes], cells[stray[codes]]

    def zone_of(self, cells: pd.Series) -> str | None:
        """Return the time zone of a column of dates; None if it has none, or many."""
        if cells.dtype.kind == "M":
            return zone_of_dtype(cells.dtype)
        if not is_text(cells) or self._iso_times(cells) is not None:
            return None
        zoned = contains(as_text(cells), WITH_OFFSET).any()
        return zone_with(*self.moments(cells)[:2]) if zoned else None

    def _iso_times(self, cells: pd.Series) -> pa.Array | None:
        """Read text that holds only ISO dates with no offset, quickly; None for any other."""
        return None if self.missing else strict_cast(pa.array(as_text(cells)), pa.timestamp("us"))

    def _settle_order(self, text: pd.Series) -> None:
        if self.dates is None and (order := date_order(text, self.usual_dates)):
            self.dates = order
            if order != self.usual_dates:
                note(
                    f"Reading dates as {', '.join(ORDERS[order])}{_unlike(self.usual_dates)}.",
                    "",
                    "--dates gives another order.",
                )

    def labels(self, cells: pd.Series) -> pd.Series:
        """Return the cells as text, without stray spaces; NaN where there is none."""
        values = map_distinct(cells, lambda t: np.nan if self.key(t) is None else label(t))
        return pd.Series(values, index=cells.index, name=cells.name, dtype=object)

    def keys(self, cells: pd.Series) -> pd.Series:
        """Return the cells in the form in which labels are compared; NaN where there is none."""
        values = map_distinct(cells, lambda t: np.nan if (k := self.key(t)) is None else k)
        return pd.Series(values, index=cells.index, name=cells.name, dtype=object)

    def key(self, text: str) -> Any:
        """Return the form in which a cell is compared with labels; None if it is missing."""
        return None if (found := key(label(text))) in self.marks else found

    def _tidy(self, cells: pd.Series) -> tuple[pd.Series, np.ndarray]:
        """Return the distinct cells as tidy text, and each cell's position among them."""
        text, codes = distinct_cells(cells)
        return tidy(text, self.missing), codes


def _unlike(usual: str | None) -> str:
    return "" if usual is None else ", unlike in the training table"


def _holds_numbers(cells: pd.Series) -> bool:
    if cells.dtype == object:
        return types.infer_dtype(cells) in _NUMERIC_OBJECTS
    return types.is_numeric_dtype(plain(cells)) and cells.dtype.kind not in "bc"
