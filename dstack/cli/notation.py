"""How one file writes numbers and dates.

A file has one decimal mark and one order of day and month. Each comes from an option, or else
from the first values that can be read in only one way. Where none can, we stop and ask.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from dstack.cli.console import note
from dstack.cli.dates import ORDERS, date_order, read_dates
from dstack.cli.numbers import decimal_mark, read_numbers
from dstack.cli.text import tidy


@dataclass
class Notation:
    """What is known so far of a file's notation."""

    sep: str | None = None
    decimal: str | None = None
    dates: str | None = None
    usual_dates: str | None = None
    """The order in the training table, for a file that does not show its own."""

    def settle_decimal(self, cells: pd.DataFrame) -> None:
        """Choose the decimal mark from columns that may hold numbers."""
        if self.decimal is None:
            self.decimal = decimal_mark(cells, self.sep)
            if self.decimal == ",":
                note("Reading numbers with a decimal comma.")

    def numbers(self, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Return the cells as floats, and those cells which hold something else."""
        if cells.dtype.kind == "m":  # files differ in the unit that they store
            cells = cells.astype("timedelta64[us]").dt.total_seconds()
        if types.is_numeric_dtype(cells) and not types.is_bool_dtype(cells):
            values = cells.to_numpy(dtype=float, na_value=np.nan)
            return pd.Series(values, index=cells.index, name=cells.name), cells.iloc[:0]
        text = tidy(cells)
        values = read_numbers(text, self.decimal or ".")
        return values, cells[values.isna() & text.notna()]

    def moments(self, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Return the cells as times, in UTC if they have a zone, and those which are no date."""
        if cells.dtype.kind == "M":
            moments = pc.cast(pa.array(cells), pa.timestamp("us"), safe=False).to_pandas()
            return moments.set_axis(cells.index).rename(cells.name), cells.iloc[:0]
        text = tidy(cells)
        if self.dates is None and (order := date_order(text, self.usual_dates)):
            self.dates = order
            note(f"Reading dates as {', '.join(ORDERS[order])}. --dates gives another order.")
        moments = read_dates(text, self.dates)
        return moments, cells[moments.isna() & text.notna()]
