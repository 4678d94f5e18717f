"""Numbers that are written with a unit or a currency code, such as 12 kg and USD 12.50.

A column has one unit, which is settled in training. No unit is converted to another, so a later
value in another unit is refused like any other text among numbers.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.data.cells import TEXT, as_text, is_text, matches, tidy
from dstack.data.numbers import read_numbers

# Other letters before a number make a code, as in SKU 123 and E11.9.
_CURRENCY = (
    r"USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|HKD|SGD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|BRL|MXN|"
    r"ZAR|KRW|IDR|AED|Rs\.?|Rp\.?|kr\.?|[A-Z]{1,2}\$"
)
_AMOUNT = r"[-+\x{2212}]?(?:\d[\d.,' ]*\d|\d)"
_UNIT = r"[\pL°][\pL°²³/.]{0,11}"
_WITH_UNIT = rf"(?P<before>{_CURRENCY}) ?{_AMOUNT}|{_AMOUNT} ?(?P<after>{_UNIT})"
_LOOK_AT = 50
_FEW = 10  # a column with so few values, such as "36 months" and "60 months", works as labels


def unit_of(cells: pd.Series, missing: tuple[str, ...], declared: bool) -> str | None:
    """Return a column's unit, if it has only one and all else is numbers.

    The column may be `declared` to hold numbers. `missing` are further marks of a missing value.
    """
    if not is_text(cells):
        return None
    some = as_text(cells.iloc[:: max(1, len(cells) // _LOOK_AT)])
    if not matches(_spaced(some), _WITH_UNIT).any():
        return None
    text = _spaced(as_text(cells).drop_duplicates())
    text = text[tidy(text, missing).notna().to_numpy()]
    parts = pc.extract_regex(pa.array(text.tolist(), pa.string()), f"^(?:{_WITH_UNIT})$")
    found = [part["before"] or part["after"] for part in parts.to_pylist() if part]
    units = {re.sub(r"(?<=\w\w)s$", "", unit) for unit in found}
    if len(units) != 1 or not (declared or len(found) > max(_FEW, len(text) / 2)):
        return None
    values = tidy(_without(text, unit := units.pop()))
    numbers = any(read_numbers(values, mark).notna().all() for mark in ".,")
    return unit if numbers and not matches(values, r"0\d.*").any() else None


def without_units(cells: pd.DataFrame, units: Mapping[str, str]) -> pd.DataFrame:
    """Return a table in which these columns have lost their units, or the plurals of those."""
    if not (written := [name for name in units if is_text(cells[name])]):
        return cells
    cells = cells.copy(deep=False)
    for name in written:
        cells[name] = _without(cells[name], units[name])
    return cells


def _without(cells: pd.Series, unit: str) -> pd.Series:
    spelled = re.escape(unit) + "s?" * (len(unit) > 1)
    pattern = f"^(?:{spelled} ?({_AMOUNT})|({_AMOUNT}) ?{spelled})$"
    text = _spaced(as_text(cells))
    bare = pd.array(pc.replace_substring_regex(pa.array(text), pattern, r"\1\2"), TEXT)
    # A cell that already holds a number is never parsed again.
    return pd.Series(bare, cells.index, name=cells.name, dtype=object).where(
        matches(text, pattern).to_numpy(), cells.astype(object)
    )


def _spaced(text: pd.Series) -> pd.Series:
    """Return text with plain single spaces, and none around it."""
    single = pc.replace_substring_regex(pa.array(text), r"[\s\pZ]+", " ")
    return pd.Series(pd.array(pc.utf8_trim(single, " "), TEXT), text.index, name=text.name)
