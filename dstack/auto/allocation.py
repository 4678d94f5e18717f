"""Share a budget among rows, folds and models, by the estimates of `sizing`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dstack.auto import sizing
from dstack.auto.configurations import Configuration
from dstack.auto.sizing import Shape
from dstack.plan.folds import DEFAULT_FOLDS

_LEADING_MODELS, _LEADING_SHARE = 3, 0.5  # so many models must fit in this share of the budget
_SHARE_OF_ONE = 0.3  # a model that needs more of the budget learns from a sample of its own
_MANY_FOLDS, _MODELS_FOR_MANY_FOLDS = 10, 20
_ROWS_FOR_FEWER_FOLDS = 5_000  # with fewer rows, one fold is too small to fit level 2 on
_ROWS_FOR_SMALLER_FOLDS = 50_000


class Allocation(NamedTuple):
    """What a budget has time for."""

    rows: int
    """Of the table."""
    parts: int | None = None
    """How many parts the rows are cut into; None leaves the folds as they are."""
    folds: int | None = None
    """How many of those parts are held out, each in turn."""
    fit_seconds: float = math.inf
    """The longest that one fit should take."""


def allocate(
    models: Sequence[Configuration], shape: Shape, budget: float, slots: int, fits: int | None
) -> Allocation:
    """Return the rows and the folds for models in this order. `fits` fixes each model's fits.

    A small table gets more folds, since each model then learns from more of its rows. A large table
    gets fewer folds before it gets fewer rows.
    """

    def rows_for(leading: int, fits: int, held: float = 1) -> int:
        seconds = _LEADING_SHARE * budget
        return sizing.rows_in_time(models[:leading], shape, seconds, fits, slots, held)

    if fits is not None:
        return Allocation(rows_for(_LEADING_MODELS, fits))
    many = sizing.stack_seconds(models[:_MODELS_FOR_MANY_FOLDS], shape, _MANY_FOLDS, slots)
    if many <= _LEADING_SHARE * budget:
        return Allocation(shape.rows, _MANY_FOLDS, _MANY_FOLDS)
    usual = rows_for(_LEADING_MODELS, DEFAULT_FOLDS)
    if usual == shape.rows or (rows := rows_for(1, 1, 1 / DEFAULT_FOLDS)) < _ROWS_FOR_FEWER_FOLDS:
        return Allocation(usual)
    parts = _MANY_FOLDS if rows >= _ROWS_FOR_SMALLER_FOLDS else DEFAULT_FOLDS
    folds = next((n for n in (3, 2) if rows_for(_LEADING_MODELS, n, n / parts) == shape.rows), 1)
    return Allocation(rows, parts, folds, _SHARE_OF_ONE * budget * min(1, slots / folds))


def cheap_first(seconds: Mapping[str, float], fits: int, budget: float, slots: int) -> list[str]:
    """Move each model that alone needs much of the workers' time behind all the others.

    `seconds` has the time of one fit, by model and in order. Such a model would leave no time for
    the others, and its time is lost if it ends late.
    """
    most = _LEADING_SHARE * budget * slots / fits
    return sorted(seconds, key=lambda name: seconds[name] > most)
