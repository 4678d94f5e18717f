"""Summarize a training column in a few statistics, and check new rows against them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dstack.data.columns import Column
from dstack.data.messages import DataWarning, Finding, count, quoted, report, some, warn

_SAMPLE = 5_000
_COMMON = 10
_LEAST_SHIFT = 0.1
"""The share of the rows that must have moved, however many rows there are."""
_LEAST_FACTOR = 1.3
_ERRORS = 4.2
"""Standard errors beyond chance. A table has many columns, and each is tested many times."""
_OTHER_UNIT = 100
"""A time that is this many times the training times is in another unit, such as milliseconds."""


def summarize(column: Column, values: pd.Series) -> dict[str, Any]:
    """Return the statistics that a manifest keeps of a column's training values.

    They are the share that is `missing`, the `range` and, of a sample of `filled` rows:
    the deciles as `cuts`, or the `common` labels, with the `shares` that `_counts` finds for them;
    and `log_size`, the number, mean and variance of log|x| without the zeros.
    """
    if not len(values) or column.type is None:
        return {}
    filled = _filled(column, values)
    summary: dict[str, Any] = {"missing": 1 - len(filled) / len(values)}
    if len(filled) and column.type in ("number", "date"):
        ends = [float(filled.min()), float(filled.max())]
        summary["range"] = ends if column.type == "number" else [_day(end) for end in ends]
    filled = filled.take(sample_rows(len(filled)))
    summary["filled"] = len(filled)
    if not len(filled):
        return summary
    if column.type in ("number", "date"):
        filled = np.sort(filled)
        summary["cuts"] = np.unique(filled[np.arange(1, 10) * len(filled) // 10]).tolist()
        if column.type == "number" and len(sizes := _log_sizes(filled)):
            summary["log_size"] = [len(sizes), float(sizes.mean()), float(sizes.var())]
    elif column.type != "text" or column.dtype is not None:
        common = filled.value_counts().iloc[:_COMMON]
        # Rare values, such as names, are not kept.
        rare = max(5, len(filled) / 100)
        summary["common"] = [str(label) for label, n in common.items() if n >= rare]
    return summary | {"shares": (_counts(summary, filled) / len(filled)).round(4).tolist()}


def sample_rows(n: int) -> np.ndarray:
    """Return the positions, among `n` rows, of those that are enough for a summary."""
    if n <= _SAMPLE:
        return np.arange(n)
    return np.sort(np.random.default_rng(0).choice(n, _SAMPLE, replace=False))


def _filled(column: Column, values: pd.Series) -> Any:
    """Return the values that are not missing: finite floats for numbers and dates, or a Series."""
    if column.type == "number":
        if values.dtype.kind == "m":
            values = values.astype("timedelta64[us]").dt.total_seconds()
        numbers = values.to_numpy(float, na_value=np.nan)
        return numbers[np.isfinite(numbers)]
    if column.type == "date":
        times = pd.to_datetime(values, utc=True, errors="coerce", cache=False).dropna()
        return times.to_numpy("datetime64[us]").astype("int64") / 1e6
    values = values.dropna()
    return values[values != ""] if column.type == "text" else values


def _counts(summary: dict[str, Any], filled: Any) -> np.ndarray:
    """Count the values below each cut and then up to each, or those with each common label."""
    if "cuts" in summary:
        ordered = np.sort(filled)
        return np.concatenate([ordered.searchsorted(summary["cuts"], s) for s in ("left", "right")])
    if not summary.get("common"):
        return np.zeros(0)
    counts = {str(label): n for label, n in filled.value_counts().items()}
    return np.array([counts.get(label, 0) for label in summary["common"]])


def _log_sizes(numbers: np.ndarray) -> np.ndarray:
    return np.log(np.abs(numbers[numbers != 0]))


def _day(seconds: float) -> str:
    return str(np.datetime64(math.floor(seconds), "s").astype("datetime64[D]"))


class ColumnTally:
    """Counts of one column's new values, gathered batch by batch.

    New rows are nearly always later than the training rows. So in a column that `is_time`, later
    values are expected, and only earlier values, missing values and another unit are reported.
    """

    def __init__(self, column: Column, is_time: bool) -> None:
        self.column, self._then, self._is_time = column, column.summary, is_time
        self.rows = self.filled = self.far = 0
        self._counts = np.zeros(len(self._then.get("shares", ())))
        self._moments = np.zeros(3)

    def add(self, values: pd.Series) -> None:
        """Count a batch of converted values."""
        filled = _filled(self.column, values)
        self.rows += len(values)
        self.filled += len(filled)
        self._counts += _counts(self._then, filled)
        if self.column.type == "number":
            sizes = _log_sizes(filled)
            self._moments += len(sizes), sizes.sum(), sizes @ sizes
            low, high = self._then.get("range", (-np.inf, np.inf))
            width = high - low
            highest = _OTHER_UNIT * max(abs(high), width) if self._is_time else high + width
            self.far += int(((filled < low - width) | (filled > highest)).sum())

    def far_outside(self) -> Finding:
        """Say how many values lie far outside the training range."""
        low, high = self._then["range"]
        text = (
            f"Column {quoted(self.column.name)} ranged from {low:,.7g} to {high:,.7g} in training, "
            f"and is far outside that range in {count(self.far, 'row')}. Check its unit."
        )
        return Finding("far", self.column.name, DataWarning(text))

    def drift(self) -> str | None:
        """Say how the values differ from the training values; None if chance could explain it."""
        if "filled" not in self._then or not self.rows:
            return None
        missing, then = 1 - self.filled / self.rows, self._then["missing"]
        rows_then = self._then["filled"] / (1 - then) if then < 1 else self.rows
        if _shifted(missing - then, self.rows, rows_then):
            return f"it is missing in {missing:.0%} of the rows, against {then:.0%} in training"
        return self._scale() or self._shift() if self.filled else None

    def _scale(self) -> str | None:
        n, total, squares = self._moments
        if "log_size" not in self._then or n < 5 or self._then["log_size"][0] < 5:
            return None
        n_then, mean_then, variance_then = self._then["log_size"]
        variance = max(variance_then, squares / n - (total / n) ** 2)
        change, error = total / n - mean_then, math.sqrt(variance * (1 / n + 1 / n_then))
        least = _OTHER_UNIT if self._is_time else _LEAST_FACTOR
        if abs(change) < max(math.log(least), _ERRORS * error):
            return None
        factor = float(f"{math.exp(change):.2g}")
        return f"its values are about {factor:g} times their size in training"

    def _shift(self) -> str | None:
        if not len(self._counts):
            return None
        now, then = self._counts / self.filled, np.array(self._then["shares"])
        # Later times only lower the share of the rows that are below a cut.
        moved = np.maximum(now - then, 0) if self._is_time else np.abs(now - then)
        i = int(moved.argmax())
        if not _shifted(moved[i], self.filled, self._then["filled"]):
            return None
        if cuts := self._then.get("cuts"):
            cut = cuts[i % len(cuts)]
            shown = _day(cut) if self.column.type == "date" else f"{cut:,.4g}"
            which = f"{'below' if i < len(cuts) else 'at most'} {shown}"
        else:
            which = quoted(self._then["common"][i])
        return f"{now[i]:.0%} of its values are {which}, against {then[i]:.0%} in training"


def _shifted(difference: float, n: float, n_then: float) -> bool:
    """Whether two shares differ by much, and by more than chance would make them."""
    return abs(difference) > max(_LEAST_SHIFT, _ERRORS * 0.5 * math.sqrt(1 / n + 1 / n_then))


class RowChecks:
    """Checks the rows given for prediction, batch by batch, and warns once at the end.

    `times` names the columns of numbers that are times. Every column of dates is one too.
    """

    def __init__(self, columns: Sequence[Column], times: Collection[str] = ()) -> None:
        self._tallies = [ColumnTally(c, c.type == "date" or c.name in times) for c in columns]
        self._blank: Counter[str] = Counter()

    def add(self, X: pd.DataFrame) -> None:
        """Count a batch of converted rows. The index's name is their unit, such as "line"."""
        blank = np.ones(len(X), bool)
        for tally in self._tallies:
            tally.add(values := X[tally.column.name])
            if blank.any():
                absent = values.isna().to_numpy()
                blank &= absent | values.isin([""]).to_numpy() if values.dtype == object else absent
        if blank.any():
            first = next(iter(self._blank), f"{X.index.name} {X.index[blank][0]}")
            self._blank[first] += int(blank.sum())

    def warn(self) -> None:
        """Warn of empty columns, of empty rows, and of numbers far outside the training range."""
        if empty := [t.column.name for t in self._tallies if t.rows and not t.filled]:
            warn(f"No row has a value that the model can use in {some(empty)}.")
        report(tally.far_outside() for tally in self._tallies if tally.far > tally.filled / 2)
        for first, n in self._blank.items():
            warn(
                f"There is nothing to predict from in {count(n, 'row')}, the first in {first}. "
                "Such rows all get the same prediction."
            )

    def drifted(self) -> dict[str, str]:
        """Return each column that has drifted from the training table, and how."""
        return {t.column.name: how for t in self._tallies if (how := t.drift())}
