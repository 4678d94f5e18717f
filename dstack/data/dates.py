"""The spellings of dates, and the order of day, month and year that they show.

Each is respelled with the year first before pandas parses it. Left to itself, a parser swaps day
and month to suit each value, and picks a century by today's date.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from dstack.data.cells import contains, distinct_cells, matches, tidy
from dstack.data.messages import DataError, place

ORDERS = {
    "dmy": ("day", "month", "year"),
    "mdy": ("month", "day", "year"),
    "ymd": ("year", "month", "day"),
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_CLOCK = (
    r"(?P<clock>(,? +|t)\d\d?:\d\d(:\d\d([.,]\d+)?)?"
    r" ?([ap]m)? ?(z|utc|gmt|[+-]\d\d(:?\d\d)?)?)?"
)
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(st|nd|rd|th|\.)?"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_YEAR, _FULL_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>\d{4})"

_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?" + _CLOCK + r"|(19|20)\d\d-(0[1-9]|1[0-2])"
# 1.2.10 is more often a version than a date.
_ANY_ORDER = r"(\d\d?[-/]\d\d?[-/](\d\d)?\d\d|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d)" + _CLOCK
_A_DAY, _A_MONTH = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])"
_POSSIBLE = rf"({_A_DAY}\D+{_A_MONTH}\D|{_A_MONTH}\D+{_A_DAY}\D|\d+\D+{_A_MONTH}\D+{_A_DAY}\b).*"
_DOTTED_TIME = r"([01]\d|2[0-4])\.[0-5]\d\.[0-5]\d"
_TO_DATETIME = "Convert the column with pandas.to_datetime, giving its format."
_COMPACT = r"(?P<year>(19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])(\.0)?"
_OWN_ORDER = (
    f"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}{_CLOCK}",
    f"{_WEEKDAY}{_MONTH}[-/ ]+{_DAY},?[-/ ]{_YEAR}{_CLOCK}",
    f"{_WEEKDAY}{_MONTH} +{_DAY}{_CLOCK} {_FULL_YEAR}",
    f"{_FULL_YEAR}[-/ ]{_MONTH}[-/ ]{_DAY}{_CLOCK}",
    f"{_MONTH}[- ]{_FULL_YEAR}",
    _COMPACT,
)


def share_of_dates(cells: pd.Series) -> float:
    """Return the share of the filled cells that are spelled like dates."""
    text, codes = distinct_cells(cells)
    text = tidy(text)
    rows = np.bincount(codes, minlength=len(text)) * text.notna().to_numpy()
    if not contains(text, r"\d\d").any():
        return 0
    # Times such as 18.00.00, and codes such as 40-47-84, have the shape of a date.
    possible = matches(text, _ANY_ORDER) & matches(text, _POSSIBLE)
    if np.average(possible, weights=rows) < 0.9 and matches(text.dropna(), _DOTTED_TIME).all():
        return 0
    others = [matches(text, each) for each in (_YEAR_FIRST, *_OWN_ORDER)]
    return float(np.average(np.any([possible, *others], axis=0), weights=rows))


def date_order(text: pd.Series, usual: str | None) -> str | None:
    """Return the order that tidy text shows, or else the `usual` one; None if none is needed."""
    text = text[matches(text, _ANY_ORDER)].drop_duplicates()
    if text.empty:
        return None
    fields = _fields(text)
    first, second, third = (fields[i].astype(int) for i in range(3))
    if second.max() <= 12 and third.between(1, 31).all():
        if usual == "ymd":
            return usual
        # A table has more different days than years.
        if first.max() > 31 or first.nunique() < third.nunique():
            raise DataError(
                f"{place(text)}, and the year could come first or last.",
                _TO_DATETIME,
                "Give the order, with --dates ymd, --dates dmy or --dates mdy.",
            )
    if first.max() > 12 or second.max() > 12:
        return "dmy" if first.max() > 12 else "mdy"
    if matches(text, r"\d+\..*").all():
        return "dmy"
    if usual not in ("dmy", "mdy"):
        raise DataError(
            f"{place(text)}, and no date shows whether the day or the month comes first.",
            _TO_DATETIME,
            "Say which, with --dates dmy or --dates mdy.",
        )
    return usual


def read_dates(text: pd.Series, order: str | None) -> pd.Series:
    """Read tidy text as times, in UTC if they have a zone, with NaT for what is no date."""
    distinct = text.dropna().drop_duplicates()
    distinct.index = pd.Index(distinct, dtype=object)
    spelled = [distinct[matches(distinct, _YEAR_FIRST)].astype(object)]
    for pattern in _OWN_ORDER:
        if len(found := distinct[matches(distinct, pattern)]):
            spelled.append(_year_first(found.astype(object).str.extract(f"^{pattern}$")))
    if order is not None and len(found := distinct[matches(distinct, _ANY_ORDER)]):
        spelled.append(_year_first(_fields(found).set_axis([*ORDERS[order], "clock"], axis=1)))
    known = _parse(pd.concat(spelled))
    known = known[~known.index.duplicated()]  # a text can fit two patterns
    return known.reindex(text.astype(object)).set_axis(text.index).rename(text.name)


def _fields(text: pd.Series) -> pd.DataFrame:
    return text.astype(object).str.extract(r"(\d+)\D+(\d+)\D+(\d+)(.*)")


def _year_first(parts: pd.DataFrame) -> pd.Series:
    parts = parts.reindex(columns=["year", "month", "day", "clock"]).astype(object)
    parts = parts.where(parts.notna(), "")
    numbered = {name: str(n) for n, name in enumerate(_MONTHS, start=1)}
    spelled = [
        f"{_century(year)}{year}-{numbered.get(month, month):0>2}-{day or 1:0>2}{clock}"
        for year, month, day, clock in parts.to_numpy()
    ]
    return pd.Series(spelled, parts.index, dtype=object)


def _century(year: str) -> str:
    return "" if len(year) != 2 else "20" if int(year) < 69 else "19"


def _parse(spelled: pd.Series) -> pd.Series:
    given = spelled.str.upper()
    moments = pd.to_datetime(given, format="ISO8601", errors="coerce", utc=True)
    # The slow parser knows 12-hour clocks. It must not be left to swap a day and a month.
    again = moments.isna() & given.str.match(r"\d{4}\D(0?[1-9]|1[0-2])\D").astype(bool)
    slow = pd.to_datetime(given[again], format="mixed", errors="coerce", utc=True)
    return moments.dt.as_unit("us").fillna(slow.dt.as_unit("us")).dt.tz_localize(None)
