"""Find the date column that a table's rows are in order of."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dstack.auto.identifiers import is_dated
from dstack.auto.table import TypedTable

_LEAST_DATED = 0.8  # the share of the rows that must have a date
_LEAST_STEPS = 20  # with fewer changes of date, only a perfect order counts
_ONE_WAY = 0.9  # the share of the changes that must go the same way; late entries are common
_ROWS_FOR_KEYS = 20_000


def time_column(table: TypedTable) -> str | None:
    """Return the date column that the rows follow, forward or back, if there is one.

    The order may hold only within the values of another column, such as a shop. Of several such
    date columns the best ordered is chosen, and then the one with the most dates. Unix times and
    an index of dates count as date columns.
    """
    rows, found = table.sample, {}
    for name in date_columns(table):
        values = table.times(name)
        dated = values.notna().to_numpy()
        if dated.mean() < _LEAST_DATED or (dates := values.nunique()) < 3:
            continue
        times = as_numbers(values[dated]).reset_index(drop=True)
        sorted_ = times.is_monotonic_increasing or times.is_monotonic_decreasing
        if order := float(sorted_ and len(times) >= _LEAST_STEPS) or _order(times.diff()):
            found[name] = True, order, dates
        elif order := _order_within_keys(times[:_ROWS_FOR_KEYS], rows[dated][:_ROWS_FOR_KEYS]):
            found[name] = False, order, dates
    return max(found, key=found.__getitem__, default=None)


def date_columns(table: TypedTable) -> list[str]:
    """Return the names of the columns of dates or of Unix times."""
    return [column.name for column in table.all_columns if is_dated(column)]


def as_numbers(times: pd.Series) -> pd.Series:
    """Return a column of numbers as it is, and one of dates as seconds."""
    if times.dtype.kind != "M":
        return times
    return (times - pd.Timestamp(0, unit="us", tz=times.dt.tz)).dt.total_seconds()


def key_codes(rows: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the columns that could name shops or patients: labels or whole numbers, which recur.

    Each comes as codes in the order of its values, with -1 for a missing value.
    """
    for name, values in rows.items():
        if values.dtype == "category" or (values.dtype.kind == "f" and not (values % 1 > 0).any()):
            codes = pd.factorize(values, sort=True)[0]
            if 0 < codes.max() < len(codes) / 2:
                yield str(name), codes


def _order_within_keys(times: pd.Series, rows: pd.DataFrame) -> float:
    keys = [codes for _, codes in key_codes(rows)]
    # A series may belong to several keys together, as one of an item in a shop does.
    changes = [change for codes in keys if (change := np.diff(codes, prepend=0) != 0).mean() <= 0.5]
    keys += [np.any(changes, axis=0).cumsum()] if len(changes) > 1 else []
    return max((_order(times.groupby(codes).diff()) for codes in keys), default=0)


def _order(steps: pd.Series) -> float:
    """Return the share of the steps that go the commoner way, or 0 if chance could explain it."""
    forward, back = int((steps > 0).sum()), int((steps < 0).sum())
    share = max(forward, back) / max(1, forward + back)
    return share if share >= _ONE_WAY and forward + back >= _LEAST_STEPS else 0.0
