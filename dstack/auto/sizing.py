"""Estimate what the portfolio's fits take on a table, and size samples by that.

The estimates are rough, and are for one core of a recent machine. Under a budget they are corrected
as fits end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dstack.auto.configurations import Configuration

_BOOSTERS = ("lightgbm", "catboost", "xgboost", "histogram", "distributed")
_MOST_ROWS = {"extra": 200_000, "forest": 200_000, "kernel": 100_000, "network": 500_000}
_FEWEST_ROWS = 2_048
_LEADING_MODELS, _LEADING_SHARE = 3, 0.5
_BYTES_PER_CELL = 80  # the rows, their encoding and a model's copies, in half of the memory
_UNKNOWN_MEMORY = 4_000_000_000
_SECONDS_PER_TEXT = 1e-4
_CELLS_PER_SECOND = 200_000  # of the budget: the most that are typed and checked


class Shape(NamedTuple):
    """The size of a table, as the models see it."""

    rows: int
    codes: int
    one_hots: int
    numbers: int
    classes: int
    texts: int = 0


def width(configuration: Configuration, shape: Shape) -> int:
    """Return about how many columns a configuration's model is given."""
    settings = configuration.settings
    numbers = shape.numbers + settings.get("crosses", 0)
    numbers += min(settings.get("arithmetic", 0), 2 * shape.numbers * (shape.numbers - 1))
    if configuration.family in _BOOSTERS:
        return shape.codes + numbers
    bins = 5 if configuration.family == "linear" else settings.get("bins", 0)
    return shape.one_hots + numbers + min(600, bins * numbers)


def fit_seconds(configuration: Configuration, shape: Shape) -> float:
    """Return the seconds that one fit on the table's rows is expected to take."""
    return configuration.seconds * _growth(configuration, shape)


def _growth(configuration: Configuration, shape: Shape) -> float:
    """Return a fit's time as a multiple of that on the table of `Configuration.seconds`."""
    family, usual = configuration.family, Shape(10_000, 0, 0, 20, 2)
    rows = shape.rows / usual.rows
    columns = width(configuration, shape) / width(configuration, usual)
    outputs = shape.classes if shape.classes > 2 else 1
    if family in _BOOSTERS:
        return (0.15 + 0.85 * rows) * (0.6 + 0.4 * columns) * outputs**0.8
    if family in ("extra", "forest"):
        return rows**1.1 * (0.2 + 0.8 * columns) * outputs**0.2
    if family == "linear":
        return rows * columns**1.2 * outputs**0.7
    fixed = 0.4 if family == "kernel" else 0.1
    return (fixed + (1 - fixed) * rows) * (0.93 + 0.07 * columns) * outputs**0.1


def ordered(configurations: Sequence[Configuration], shape: Shape) -> list[Configuration]:
    """Move back the models that this table makes dear, such as boosters for many classes."""
    growth = [_growth(configuration, shape) for configuration in configurations]
    keys = [(place + 1) * math.sqrt(each) for place, each in enumerate(growth)]
    return [configurations[place] for place in sorted(range(len(keys)), key=keys.__getitem__)]


def within_reach(
    configurations: Sequence[Configuration], shape: Shape, budget: float, fits: int, slots: int
) -> list[Configuration]:
    """Leave out the models that could not be complete in time even on a much faster machine."""
    rounds = math.ceil(fits / slots)
    return [
        each
        for place, each in enumerate(configurations)
        if not place or fit_seconds(each, shape) * rounds <= 3 * budget
    ]


def level2_seconds(shape: Shape, models: int) -> float:
    """Return the seconds to keep for what follows the last fit of a base model."""
    if not shape.classes:
        return 0.3 + min(shape.rows, 12_500) * 1e-4 + shape.rows * models * 4e-7
    return 0.3 + shape.rows * models * shape.classes * 4e-7


def rows_to_type(budget: float, columns: int) -> int:
    """Return the most rows of a raw table that a budget has the time to read."""
    return _round_down(budget * _CELLS_PER_SECOND / max(columns, 10))


def rows_in_time(
    configurations: Sequence[Configuration], shape: Shape, budget: float, fits: int, slots: int
) -> int:
    """Return the most rows on which the first models, of `fits` fits each, leave time for more."""
    leading = configurations[:_LEADING_MODELS]

    def seconds(rows: int) -> float:
        each = [fit_seconds(c, shape._replace(rows=rows)) for c in leading]
        rest = level2_seconds(shape._replace(rows=rows), len(leading))
        return max(sum(each) * fits / slots, *each) + rest + rows * shape.texts * _SECONDS_PER_TEXT

    rows = shape.rows
    while leading and rows > _FEWEST_ROWS and seconds(rows) > _LEADING_SHARE * budget:
        rows = _round_down(rows - 1)
    return rows


def rows_in_memory(configuration: Configuration, shape: Shape, memory: float | None = None) -> int:
    """Return the most rows that a model learns from, given the bytes that one fit may use."""
    fitting = (memory or _UNKNOWN_MEMORY) / _BYTES_PER_CELL / (width(configuration, shape) + 4)
    return min(_round_down(fitting), _MOST_ROWS.get(configuration.family, 2**62))


def _round_down(rows: float) -> int:
    """Keep to a few sizes, so that runs with a little more time or memory share their fits."""
    return int(2 ** (math.floor(2 * math.log2(max(rows, _FEWEST_ROWS))) / 2))
