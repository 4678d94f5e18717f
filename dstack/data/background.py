"""Make up rows that resemble the training table, from the statistics in its schema.

Each column takes values that are evenly spread over its distribution. The statistics do not say how
columns relate, so the values are paired to make the columns as uncorrelated as so few rows allow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dstack.data.columns import Column
from dstack.data.dates import zone_of_dtype
from dstack.data.durations import as_durations

_TAIL = 2.2  # A normal tail beyond the last decile acts as if it ended this many steps further.


def has_figures(column: Column) -> bool:
    """Whether a column's summary is enough to make up its values."""
    summary = column.summary
    if column.type == "text" and column.dtype is not None and summary.get("filled"):
        # The user's own encoder may treat the text as labels, and refuse one that it has not seen.
        return sum(summary["shares"]) > 0.5
    return "filled" in summary


def typical_rows(columns: Sequence[Column], n: int) -> pd.DataFrame:
    """Return `n` made-up rows, which are the same at every call."""
    noise = np.random.default_rng(0).normal(size=(n, len(columns)))
    left, _, right = np.linalg.svd(noise - noise.mean(axis=0), full_matrices=False)
    levels = ((left[:, : n - 1] @ right[: n - 1]).argsort(axis=0).argsort(axis=0) + 0.5) / n
    return pd.DataFrame({c.name: _values(c, levels[:, j]) for j, c in enumerate(columns)})


def _values(column: Column, levels: np.ndarray) -> Any:
    """Return the values at some levels of a column's distribution, the missing ones last."""
    filled = levels < 1 - column.summary["missing"]
    levels = levels[filled] / (1 - column.summary["missing"])
    if column.type not in ("number", "date"):
        labels = np.full(len(filled), None, object)
        labels[filled] = _labels(column, levels)
        return labels
    numbers = np.full(len(filled), np.nan)
    if filled.any():
        numbers[filled] = _quantiles(column, levels)
    if column.type == "number":
        return as_durations(numbers) if column.clock else numbers
    times = pd.Series(np.datetime64(0, "us") + as_durations(numbers))
    zoned = column.dtype is not None and zone_of_dtype(pd.api.types.pandas_dtype(column.dtype))
    return times.dt.tz_localize("UTC") if zoned else times


def _quantiles(column: Column, levels: np.ndarray) -> np.ndarray:
    """Interpolate between the deciles. Dates are seconds since 1970."""
    cuts, (low, high) = np.array(column.summary["cuts"]), column.summary["range"]
    if column.type == "date":
        low, high = (np.datetime64(day, "s").astype(float) for day in (low, high))
    if len(cuts) > 1:
        low = max(low, cuts[0] - _TAIL * (cuts[1] - cuts[0]))
        high = min(high, cuts[-1] + _TAIL * (cuts[-1] - cuts[-2]))
    shares = np.reshape(column.summary["shares"], (2, -1)).T.ravel()
    points = np.array([low, *cuts.repeat(2), max(high, cuts[-1])])
    values = np.interp(levels, [0, *shares, 1], points)
    # Counts stay whole numbers, and days have no time of day.
    unit = 86_400 if column.type == "date" else 1
    return values if (cuts % unit).any() else np.floor(values / unit + 0.5) * unit


def _labels(column: Column, levels: np.ndarray) -> list[Any]:
    """Give the common labels their shares, and spread the rest over the other categories."""
    named = {str(label): label for label in column.categories}
    common = [named.pop(text, text) for text in column.summary.get("common", ())]
    if not common and not named:  # The background value of free text is the empty text.
        return [None] * len(levels)
    shares = column.summary["shares"]
    rest = max(0, 1 - sum(shares)) / max(1, len(named))
    ends = np.cumsum([*shares, *[rest] * len(named)])
    labels = [*common, *named.values()]
    return [labels[i] for i in ends.searchsorted(levels * ends[-1])]
