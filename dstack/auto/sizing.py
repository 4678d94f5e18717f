"""Estimate what the portfolio's fits take on a table, and size samples by that.

The estimates are rough, and are for one core of a recent machine. Under a budget they are corrected
as fits end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dstack.auto.configurations import LEADING_TRAITS, Configuration

_BOOSTERS = ("lightgbm", "catboost", "xgboost", "histogram", "distributed")
_MOST_ROWS = {"extra": 200_000, "forest": 200_000, "kernel": 100_000, "network": 500_000}
_FEWEST_ROWS = 2_048
_BYTES_PER_CELL = 80  # the rows, their encoding and a model's copies, in half of the memory
_UNKNOWN_MEMORY = 4_000_000_000
_TOPIC_SECONDS, _WORD_SECONDS = 2e-7, 2.5e-7  # for each character of a text
_SCREEN_SECONDS = 3e-7  # for each cell
_CHARACTERS_PER_CELL = 20
_CELLS_PER_SECOND = 200_000  # of the budget: the most that are typed and checked


class Shape(NamedTuple):
    """The size of a table, as the models see it."""

    rows: int
    codes: int
    one_hots: int
    numbers: int
    classes: int
    characters: float = 0
    """Of a row's texts, as far as they are read."""


def width(configuration: Configuration, shape: Shape) -> int:
    """Return about how many columns a configuration's model is given."""
    settings = configuration.settings
    numbers = min(shape.numbers, settings.get("screen", shape.numbers))
    numbers += settings.get("crosses", 0) + 2 * settings.get("aggregates", 0)
    numbers += min(settings.get("arithmetic", 0), 2 * shape.numbers * (shape.numbers - 1))
    if configuration.family in _BOOSTERS:
        return shape.codes + numbers
    bins = settings.get("bins", 5 if configuration.family == "linear" else 0)
    return shape.one_hots + numbers + min(600, bins * numbers)


def fit_seconds(configuration: Configuration, shape: Shape) -> float:
    """Return the seconds that one fit on the table's rows is expected to take."""
    screen = "screen" in configuration.settings
    seconds = screen * shape.rows * shape.numbers * _SCREEN_SECONDS
    return seconds + configuration.seconds * _growth(configuration, shape)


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
    if family == "words":
        return shape.rows * (shape.characters + 50) * _WORD_SECONDS * outputs**0.7
    if family == "linear":
        return rows * columns**1.2 * outputs**0.7
    fixed = 0.4 if family == "kernel" else 0.1
    return (fixed + (1 - fixed) * rows) * (0.93 + 0.07 * columns) * outputs**0.1


def ordered(configurations: Sequence[Configuration], shape: Shape) -> list[Configuration]:
    """Move back the models that this table makes expensive, such as boosters for many classes."""
    growth = [_growth(configuration, shape) for configuration in configurations]
    # A model for this kind of table is the obvious one, so it keeps its place.
    keys = [
        0 if c.needs in LEADING_TRAITS else (place + 1) * math.sqrt(each)
        for place, (c, each) in enumerate(zip(configurations, growth, strict=True))
    ]
    return [configurations[place] for place in sorted(range(len(keys)), key=keys.__getitem__)]


def level2_seconds(shape: Shape, models: int) -> float:
    """Return the seconds to keep for what follows the last fit of a base model."""
    if not shape.classes:
        return 0.3 + min(shape.rows, 12_500) * 1e-4 + shape.rows * models * 4e-7
    return 0.3 + shape.rows * models * shape.classes * 4e-7


def rows_to_type(budget: float, columns: int, characters: float) -> int:
    """Return the most rows of a raw table that there is time to read. `characters` are a row's."""
    cells = max(columns, 10) + characters / _CHARACTERS_PER_CELL
    return _round_down(budget * _CELLS_PER_SECOND / cells)


def stack_seconds(
    configurations: Sequence[Configuration], shape: Shape, fits: int, slots: int, held: float = 1
) -> float:
    """Return what a stack of these models takes: the texts' topics, `fits` fits each, level 2.

    `held` is the share of the rows that the folds hold out.
    """
    each = [fit_seconds(configuration, shape) for configuration in configurations]
    topics = shape.rows * shape.characters * _TOPIC_SECONDS
    level2 = level2_seconds(shape._replace(rows=round(held * shape.rows)), len(each))
    return topics + max([sum(each) * fits / slots, *each]) + level2


def rows_in_time(
    configurations: Sequence[Configuration],
    shape: Shape,
    seconds: float,
    fits: int,
    slots: int,
    held: float = 1,
) -> int:
    """Return the most rows on which a stack of these models takes no longer than `seconds`."""
    rows = shape.rows
    while configurations and rows > _FEWEST_ROWS:
        if stack_seconds(configurations, shape._replace(rows=rows), fits, slots, held) <= seconds:
            break
        rows = _round_down(rows - 1)
    return rows


def rows_of_one_fit(configuration: Configuration, shape: Shape, seconds: float) -> int:
    """Return the most rows on which one fit takes no longer than `seconds`."""
    rows = shape.rows
    while rows > _FEWEST_ROWS and fit_seconds(configuration, shape._replace(rows=rows)) > seconds:
        rows = _round_down(rows - 1)
    return rows


def rows_in_memory(configuration: Configuration, shape: Shape, memory: float | None = None) -> int:
    """Return the most rows that a model learns from, given the bytes that one fit may use."""
    fitting = (memory or _UNKNOWN_MEMORY) / _BYTES_PER_CELL / (width(configuration, shape) + 4)
    return min(_round_down(fitting), _MOST_ROWS.get(configuration.family, 2**62))


def _round_down(rows: float) -> int:
    """Keep to a few sizes, so that runs with a little more time or memory share their fits."""
    return int(2 ** (math.floor(2 * math.log2(max(rows, _FEWEST_ROWS))) / 2))
