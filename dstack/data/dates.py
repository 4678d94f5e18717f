"""Parse dates, and detect their order of day, month and year.

Each date is rewritten with the year first before pandas parses it. Otherwise the parser would swap
day and month to suit each value, and pick a century by today's date.
"""

from __future__ import annotations

import zoneinfo
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.data.cells import contains, distinct_cells, matches, tidy
from dstack.data.durations import as_durations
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
WITH_OFFSET = r"(?i)\d:\d\d.*(z|utc|gmt|[+-]\d\d(:?\d\d)?)( \d{4})?\s*$"
_OFFSET = r"^(?P<time>.*:[^+-]*?) ?(?:z|utc|gmt|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d*))$"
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
    f"{_FULL_YEAR}[-/ ]?(?P<month>q[1-4])",
    f"(?P<month>q[1-4])[-/ ]?{_FULL_YEAR}",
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
    if usual is not None:
        day, month = (fields[ORDERS[usual].index(name)] for name in ("day", "month"))
        if day.astype(int).max() <= 31 and month.astype(int).max() <= 12:
            return usual
    # A table has more different days than years.
    like_years = first.max() > 31 or first.nunique() < third.nunique()
    if like_years and second.max() <= 12 and third.between(1, 31).all():
        raise DataError(
            f"{place(text)}, and the year could come first or last.",
            _TO_DATETIME,
            "Give the order, with --dates ymd, --dates dmy or --dates mdy.",
        )
    if first.max() > 12 or second.max() > 12:
        return "dmy" if first.max() > 12 else "mdy"
    if matches(text, r"\d+\..*").all():
        return "dmy"
    raise DataError(
        f"{place(text)}, and no date shows whether the day or the month comes first.",
        _TO_DATETIME,
        "Give the order, with --dates dmy or --dates mdy.",
    )


def read_dates(text: pd.Series, order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the times that tidy text shows, and their offsets from UTC; NaT where it has none."""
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
    found = known.reindex(text.astype(object))
    return found["time"].to_numpy("datetime64[us]"), found["offset"].to_numpy("timedelta64[us]")


def on_clock(times: np.ndarray, offsets: np.ndarray, zone: str | None) -> np.ndarray:
    """Convert the times that have an offset to a zone's local time. The others already are."""
    if zone is None or not (zoned := ~np.isnat(offsets)).any():
        return times
    moved = pd.DatetimeIndex(times - offsets, tz="UTC").tz_convert(zone).tz_localize(None)
    return np.where(zoned, moved.to_numpy("datetime64[us]"), times)


def zone_of_dtype(dtype: Any) -> str | None:
    """Return the name of a dtype's time zone, if it has one."""
    if isinstance(dtype, pd.DatetimeTZDtype):
        return str(pa.timestamp("us", dtype.tz).tz)
    return getattr(getattr(dtype, "pyarrow_dtype", None), "tz", None)


def zone_with(times: np.ndarray, offsets: np.ndarray) -> str | None:
    """Return a time zone in which the times have these offsets; None if no one zone fits."""
    zoned = ~np.isnat(offsets) & ~np.isnat(times)
    times, offsets = times[zoned], offsets[zoned]
    distinct, first = np.unique(offsets, return_index=True)
    if len(distinct) == 1:
        minutes = int(distinct[0] / np.timedelta64(1, "m"))
        hours = f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
        return hours if minutes else "UTC"
    if len(distinct) != 2:  # A zone has one offset for winter, and one for summer.
        return None
    examples = list(zip(times[first].tolist(), distinct.tolist(), strict=True))
    for name in sorted(name for name in zoneinfo.available_timezones() if "/" in name):
        zone = zoneinfo.ZoneInfo(name)
        if all(offset in _offsets_at(time, zone) for time, offset in examples):
            with suppress(KeyError):  # pandas may have an older list of zones
                if (on_clock(times, offsets, name) == times).all():
                    return name
    return None


def _offsets_at(time: datetime, zone: zoneinfo.ZoneInfo) -> list[timedelta | None]:
    """Return the offsets that a local time can have: two, in the hour that repeats in autumn."""
    return [time.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1)]


def _fields(text: pd.Series) -> pd.DataFrame:
    return text.astype(object).str.extract(r"(\d+)\D+(\d+)\D+(\d+)(.*)")


def _year_first(parts: pd.DataFrame) -> pd.Series:
    parts = parts.reindex(columns=["year", "month", "day", "clock"]).astype(object)
    parts = parts.where(parts.notna(), "")
    numbered = {name: str(n) for n, name in enumerate(_MONTHS, start=1)}
    numbered |= {f"q{n + 1}": str(3 * n + 1) for n in range(4)}
    spelled = [
        f"{_century(year)}{year}-{numbered.get(month, month):0>2}-{day or 1:0>2}{clock}"
        for year, month, day, clock in parts.to_numpy()
    ]
    return pd.Series(spelled, parts.index, dtype=object)


def _century(year: str) -> str:
    return "" if len(year) != 2 else "20" if int(year) < 69 else "19"


def _parse(spelled: pd.Series) -> pd.DataFrame:
    """Return the `time` and the `offset` of dates that have the year first."""
    text = pa.array(spelled, pa.string())
    time, sign, hours, minutes = pc.extract_regex(text, _OFFSET).flatten()
    hours, minutes = (np.array(pc.utf8_lpad(x, 1, "0").cast("double")) for x in (hours, minutes))
    signs = np.where(pc.equal(sign, "-").fill_null(False), -1, 1)
    offsets = as_durations(60 * signs * (60 * hours + minutes))
    given = pd.Series(np.array(pc.utf8_upper(pc.coalesce(time, text))), spelled.index, object)
    moments = pd.to_datetime(given, format="ISO8601", errors="coerce", utc=True)
    # The slow parser knows 12-hour clocks. It must not be left to swap a day and a month.
    again = moments.isna() & given.str.match(r"\d{4}\D(0?[1-9]|1[0-2])\D").astype(bool)
    slow = pd.to_datetime(given[again], format="mixed", errors="coerce", utc=True)
    times = moments.dt.as_unit("us").fillna(slow.dt.as_unit("us")).dt.tz_localize(None)
    return pd.DataFrame({"time": times.to_numpy(), "offset": offsets}, spelled.index)
