"""Find the columns that only identify a row: row numbers, codes and keys.

A model that learns from one scores better than it will predict, because files are often sorted by
their target. A measurement can differ in every row too, so being distinct is not enough.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2_contingency

from dstack.data.cells import tidy
from dstack.data.columns import Column
from dstack.data.notation import Notation

_ID_WORDS = frozenset({
    "id", "key", "index", "idx", "no", "nr", "number", "row", "rowid", "rownames", "rownum",
    "serial", "code",
})  # fmt: skip
# By their values alone, the days of a series or the doses of a trial are row numbers.
_MEASURE_WORDS = frozenset({
    "t", "ts", "time", "timestamp", "date", "datum", "year", "yr", "quarter", "month", "week",
    "day", "hour", "minute", "second", "period", "step", "epoch", "cycle", "age", "duration",
    "rank", "price", "amount", "cost", "income", "salary", "revenue", "sale", "population",
    "count", "score", "size", "area", "volume", "weight", "height", "length", "depth", "distance",
    "dist", "mileage", "speed", "dose", "temperature",
})  # fmt: skip
_MOST_TIES = 0.05  # of the distinct values
_LEAST_ROWS, _MANY = 10, 100
_MOST_COPIES = 20
_TIES_EXPECTED = 7  # chance gives none of this many once in a thousand tables
_KEY_DIGITS = 9
_BINS, _BY_CHANCE = 5, 0.001
_MOST_RUNS = 5  # of each class, in a file that was joined from sorted ones


class Identifiers:
    """Judges the columns of one training table. `y` is its target, if that is at hand."""

    def __init__(self, cells: pd.DataFrame, y: Any, notation: Notation) -> None:
        self._cells, self._notation = cells, notation
        self._y = None if y is None else np.asarray(y).ravel()

    def includes(self, column: Column, values: pd.Series) -> bool:
        """Whether a column, which has these converted values, only identifies a row."""
        if column.type == "number":
            return column.clock is None and self._is_serial(column.name, values.to_numpy())
        if column.type == "date":
            return False
        if column.type == "category" and len(column.categories) < min(
            len(values) / _MOST_COPIES, 1_000
        ):
            return False
        labels = tidy(self._cells[column.name], self._notation.missing)
        # "Order 00123" has two words, and is no text to learn from.
        some = labels.dropna().iloc[:1_000]
        shapes = {re.sub(r"\w*\d\w*", "0", text, flags=re.ASCII) for text in some}
        sentences = len(shapes) > 1 and max(len(shape.split()) for shape in shapes) > 2
        prose = column.type == "text" and (len(shapes) > 3 or sentences)
        if labels.count() < len(values) / 2 or prose:
            return False
        return self._ties(labels) < _MOST_TIES * labels.nunique()

    def _ties(self, values: pd.Series) -> float:
        """Return how many rows repeat an earlier row's value without being a copy of that row."""
        repeats = values[values.duplicated() & values.notna()]
        # With few columns or few values, rows are equal by chance.
        if repeats.empty or self._cells.shape[1] < 3 or values.nunique() < _LEAST_ROWS:
            return len(repeats)
        some = repeats.unique()[:100]
        among = values.isin(some).to_numpy()
        rows = self._cells[among].reset_index(drop=True)
        if self._y is not None:
            rows = pd.concat([rows, pd.Series(self._y[among])], axis=1, ignore_index=True)
        copies = rows.duplicated().sum() / (len(rows) - len(some))
        return float(len(repeats) * (1 - copies))

    def _is_serial(self, name: str, values: np.ndarray) -> bool:
        filled = ~np.isnan(values)
        numbers = values[filled]
        if len(numbers) < _LEAST_ROWS or (numbers[:100] % 1).any() or (numbers % 1).any():
            return False
        distinct = np.unique(numbers)
        if len(distinct) < max(_LEAST_ROWS, len(numbers) / _MOST_COPIES):
            return False
        if (ties := self._ties(pd.Series(values))) >= _MOST_TIES * len(distinct):
            return False
        words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
        if words[-1:] == ["id"]:
            return True
        if any(word in _MEASURE_WORDS or word[:-1] in _MEASURE_WORDS - {"t"} for word in words):
            return False
        # In a small table, a "number" of people or a price "index" can be distinct by chance.
        if words and (words[0] == "id" or (words[-1] in _ID_WORDS and len(distinct) >= _MANY)):
            return True
        y = None if self._y is None else self._y[filled]
        if y is not None and _numbers_a_sorted_file(numbers, y):
            return True
        if 1700 <= distinct[0] <= distinct[-1] <= 2100 or are_unix_times(*distinct[[0, -1]]):
            return False
        if _is_long_key(distinct):
            return True
        return _avoids_ties(distinct, ties) and (y is None or not _is_grid(numbers, distinct, y))


def _is_grid(numbers: np.ndarray, distinct: np.ndarray, y: np.ndarray) -> bool:
    """Whether numbers are settings of a measurement, such as 400, 405, 410, that y depends on.

    Row numbers go up in ones, and are not negative. Where they are not so, the target is either
    unrelated to them or comes in long runs along them.
    """
    if distinct[0] >= 0 and np.diff(distinct).min() == 1:
        return False
    target = pd.Series(y[np.argsort(numbers, kind="stable")])
    if target.is_monotonic_increasing or target.is_monotonic_decreasing:
        return False
    if (target != target.shift()).sum() <= _MOST_RUNS * target.nunique() <= len(target):
        return False
    if target.dtype.kind in "iuf" and target.nunique() > _BINS:
        target = (target.rank(pct=True) * _BINS).clip(upper=_BINS - 1).astype(int)
    table = pd.crosstab(np.arange(len(target)) * _BINS // len(target), target)
    return bool(chi2_contingency(table).pvalue < _BY_CHANCE)


def _avoids_ties(distinct: np.ndarray, ties: float) -> bool:
    """Whether whole numbers lie so close together that measurements would often be equal."""
    steps = np.diff(distinct)
    steps /= np.gcd.reduce(np.minimum(steps, 2**53).astype(np.int64))
    # Of values that are `step` apart on average, one in 2 x step equals its neighbour.
    expected = (0.5 / np.convolve(steps, np.full(8, 1 / 8), "same")).sum()
    return bool(expected >= _TIES_EXPECTED * (1 + ties))


def _numbers_a_sorted_file(numbers: np.ndarray, y: np.ndarray) -> bool:
    """Whether the rows are sorted by the target, and the numbers rise evenly along them."""
    if not (np.diff(numbers) >= 0).all():
        return False
    along = (numbers - numbers[0]) / (numbers[-1] - numbers[0])
    even = np.abs(along - np.linspace(0, 1, len(along))).max() < min(0.1, 2 / len(along) ** 0.5)
    target = pd.Series(y)
    in_blocks = (y[1:] != y[:-1]).sum() < target.nunique() <= len(y) / 2
    return bool(
        even and (in_blocks or target.is_monotonic_increasing or target.is_monotonic_decreasing)
    )


def are_unix_times(low: float, high: float) -> bool:
    """Whether a range is of seconds since 1970, or fractions of them, from 2004 to 2036."""
    return any(1.1e9 * unit <= low and high <= 2.1e9 * unit for unit in (1, 1e3, 1e6, 1e9))


def is_dated(column: Column) -> bool:
    """Whether a column holds dates, or numbers that are Unix times."""
    ends = column.summary.get("range") if column.type == "number" else None
    return column.type == "date" or (ends is not None and are_unix_times(*ends))


def _is_long_key(distinct: np.ndarray) -> bool:
    """Whether all have the same large number of digits, as account numbers do."""
    digits = np.floor(np.log10(np.maximum(distinct[[0, -1]], 1))) + 1
    return bool(digits[0] == digits[1] >= _KEY_DIGITS and len(distinct) >= _MANY)
