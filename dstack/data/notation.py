"""How one table writes numbers, dates and missing values.

A table has one decimal mark and one order of day and month. Each is given, or else comes from the
first values that can be read in only one way. Where none can, reading stops with an error.
"""

from __future__ import annotations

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
    distinct_cells,
    key,
    label,
    map_distinct,
    strict_cast,
    tidy,
)
from dstack.data.dates import ORDERS, date_order, read_dates
from dstack.data.messages import note
from dstack.data.numbers import decimal_mark, plain_numbers, read_numbers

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
    missing: tuple[str, ...] = ()
    """Marks that mean a missing value in any column, beside the common ones."""
    not_missing: tuple[str, ...] = ()
    """Common marks that are labels here."""

    @cached_property
    def marks(self) -> frozenset[str]:
        """The keys of the labels that mean a missing value."""
        added = {key(label(mark)) for mark in self.missing}
        return frozenset((MISSING | added) - {key(mark) for mark in self.not_missing})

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
            if self.decimal == "," != self.usual_decimal:
                note("Reading numbers with a decimal comma.")

    def numbers(self, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Return the cells as floats, and those cells which hold something else."""
        others = cells.iloc[:0]
        if cells.dtype.kind == "m":  # files differ in the unit that they store
            cells = cells.astype("timedelta64[us]").dt.total_seconds()
        if _holds_numbers(cells):
            values = cells.to_numpy(dtype=float, na_value=np.nan)
        elif (values := plain_numbers(cells, self.decimal or ".")) is None:
            text, codes = self._tidy(cells)
            values = read_numbers(text, self.decimal or ".").to_numpy()[codes]
            others = cells[np.isnan(values) & text.notna().to_numpy()[codes]]
        if self.missing_numbers:
            values = np.where(np.isin(values, self.missing_numbers), np.nan, values)
        return pd.Series(values, index=cells.index, name=cells.name), others

    def datetimes(self, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Return the cells as times, in UTC if they have a zone, and those which are no date."""
        if cells.dtype.kind == "M":
            times = pc.cast(pa.array(cells), pa.timestamp("us"), safe=False)
        else:
            times = (
                None if self.missing else strict_cast(pa.array(as_text(cells)), pa.timestamp("us"))
            )
        if times is not None:
            return pd.Series(np.array(times), index=cells.index, name=cells.name), cells.iloc[:0]
        text, codes = self._tidy(cells)
        if self.dates is None and (order := date_order(text, self.usual_dates)):
            self.dates = order
            note(
                f"Reading dates as {', '.join(ORDERS[order])}.", "", "--dates gives another order."
            )
        times = read_dates(text, self.dates).iloc[codes].set_axis(cells.index)
        return times, cells[times.isna().to_numpy() & text.notna().to_numpy()[codes]]

    def labels(self, cells: pd.Series) -> pd.Series:
        """Return the cells as text, without stray spaces; NaN where there is none."""
        values = map_distinct(cells, lambda t: np.nan if self.key(t) is None else label(t))
        return pd.Series(values, index=cells.index, name=cells.name, dtype=object)

    def keys(self, cells: pd.Series) -> pd.Series:
        """Return the cells in the form in which labels are compared; NaN where there is none."""
        values = map_distinct(cells, lambda t: np.nan if (k := self.key(t)) is None else k)
        return pd.Series(values, index=cells.index, name=cells.name, dtype=object)

    def key(self, text: str) -> Any:
        """Return the form in which a cell is compared with labels; None if it means no value."""
        return None if (found := key(label(text))) in self.marks else found

    def _tidy(self, cells: pd.Series) -> tuple[pd.Series, np.ndarray]:
        """Return the distinct cells as tidy text, and each cell's position among them."""
        text, codes = distinct_cells(cells)
        return tidy(text, self.missing), codes


def _holds_numbers(cells: pd.Series) -> bool:
    if cells.dtype == object:
        return types.infer_dtype(cells) in _NUMERIC_OBJECTS
    return types.is_numeric_dtype(cells) and cells.dtype.kind not in "bc"
