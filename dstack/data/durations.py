"""Parse durations and times of day. Both become seconds."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.data.cells import matches

HOURS_FIRST, MINUTES_FIRST = "h:mm", "m:ss"
"""The two things that 4:35 can mean."""

_CLOCK = (
    r"^(?:(?P<days>-?\d+) days?,? ?)?(?:(?P<sign>[+-]?)(?P<first>\d+):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d))?(?:[.,](?P<fraction>\d+))? ?(?:(?P<half>[ap])\.?m\.?)?)?$"
)
_ISO = (
    r"^(?P<sign>-?)p(?:(?P<days>-?\d+)d)?t(?:(?P<hours>\d+)h)?(?:(?P<minutes>\d+)m)?"
    r"(?:(?P<seconds>\d+(?:\.\d+)?)s)?$"
)
_DAY = 86_400


def clock_of(text: pd.Series) -> str:
    """Return what the values of two parts, such as 4:35, mean in a column of tidy text."""
    short = matches(text, r"\d+:\d\d([.,]\d+)?")
    no_hour = matches(text[short], r"(2[5-9]|[3-9]\d|\d{3,}):.*|.*[.,]\d+").any()
    # Next to 1:04:35, 4:35 is a duration without hours. Next to 18:04:35, it is a time of day
    # without seconds.
    long = text[matches(text, r"\d+:\d\d:\d\d([.,]\d+)?")]
    stopwatch = short.any() and len(long) and matches(long, r"\d:.*").all()
    return MINUTES_FIRST if no_hour or stopwatch else HOURS_FIRST


def read_seconds(text: pd.Series, clock: str) -> np.ndarray:
    """Read tidy text as seconds, with NaN for what is neither a duration nor a time of day."""
    parts = pc.extract_regex(pa.array(text), _CLOCK)
    first, second, third = (_number(parts, name) for name in ("first", "second", "third"))
    am, pm = _is(parts, "half", "a"), _is(parts, "half", "p")
    first = np.where(am | pm, first % 12 + 12 * pm, first)
    minutes_first = _is(parts, "third", "") & ~(am | pm) & (clock == MINUTES_FIRST)
    seconds = np.where(minutes_first, 60 * first + second, 3600 * first + 60 * second + third)
    seconds += _number(parts, "fraction", "0.")
    seconds = _DAY * _number(parts, "days") + np.where(_is(parts, "sign", "-"), -seconds, seconds)

    parts = pc.extract_regex(pa.array(text), _ISO)
    units = {"days": _DAY, "hours": 3600, "minutes": 60, "seconds": 1}
    iso = sum(size * _number(parts, name) for name, size in units.items())
    iso = np.where(_is(parts, "sign", "-"), -iso, iso)
    return np.where(np.isnan(seconds), iso, seconds).round(6)


def as_durations(seconds: np.ndarray) -> np.ndarray:
    """Return seconds as NumPy's durations, with NaT for NaN."""
    return (seconds * 1e6).round().astype("timedelta64[us]")


def _number(parts: pa.Array, name: str, prefix: str = "") -> np.ndarray:
    """Return a group of a pattern: 0 where it is empty, and NaN where the pattern did not match."""
    text = pc.struct_field(parts, name)
    text = pc.if_else(pc.equal(text, ""), "0", text)
    return np.array(pc.cast(pc.utf8_replace_slice(text, 0, 0, prefix), pa.float64()))


def _is(parts: pa.Array, name: str, value: str) -> np.ndarray:
    return np.array(pc.equal(pc.struct_field(parts, name), value).fill_null(False))
