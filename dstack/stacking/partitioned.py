"""Pose the problem for Dask input: that of a sample of the rows, with a `Partitioned` for its X."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.utils import format_bytes
from sklearn.base import is_classifier
from sklearn.model_selection import KFold

from dstack.data.partitions import header, is_lazy
from dstack.data.rows import take_metadata
from dstack.engine.capacity import capacity
from dstack.models.seeds import as_seed, derive
from dstack.partitioned.layout import Partitioned, by_list, by_rule
from dstack.partitioned.piecewise import Piecewise
from dstack.partitioned.sources import open_sources
from dstack.partitioned.survey import Labels, Survey
from dstack.plan.folds import has_folds
from dstack.stacking import checks, input_checks
from dstack.stacking.composition import is_dropped
from dstack.stacking.level1 import Options
from dstack.stacking.problem import Problem, pose

if TYPE_CHECKING:
    from dstack.stacking.base import BaseStacking


@contextmanager
def posed(
    stack: BaseStacking, X: Any, y: Any, metadata: Mapping[str, Any], began: float
) -> Iterator[Problem]:
    """Like `pose`, for any input. Partitions can be read until the context is left."""
    given = {name: value for name, value in {"y": y, **metadata}.items() if value is not None}
    lazy = {name: value for name, value in given.items() if is_lazy(value)}
    if y is None or not is_lazy(X):
        given |= {name: value.compute() for name, value in lazy.items()}
        yield pose(stack, X, given.pop("y", None), given)
        return
    checks.check_parameters(stack)
    plain = _check_models(stack)
    settings = Options.of(stack, began).settings
    with ExitStack() as cleanup:
        survey = Survey(
            open_sources({"X": X, **lazy}, settings, cleanup),
            settings,
            classifier=is_classifier(stack),
            keep=stack.max_meta_rows,
            digest=stack.memory is not None,
        )
        slots, memory = capacity(settings)
        _check_room(plain, survey.n_bytes, memory)
        others = {name: value for name, value in given.items() if name not in lazy}
        if "sample_weight" in others:
            others["sample_weight"] = input_checks.check_weights(
                others["sample_weight"], survey.n_rows
            )
        problem, spread = _lay_out(stack, survey, survey.share_out(others), gather=bool(plain))
        spread = replace(spread, slots=slots, prefit=stack.cv == "prefit", header=header(X))
        yield replace(problem, X=spread, folds=spread.folds)


def _lay_out(
    stack: BaseStacking, survey: Survey, constants: dict[str, Any], *, gather: bool
) -> tuple[Problem, Partitioned]:
    """Draw the folds on the client where that needs every row's labels, or they are few."""

    def pose_on(labels: Labels, **options: Any) -> Problem:
        y = labels.pop("y")
        return pose(stack, np.empty((len(y), 0)), y, {**constants, **labels}, **options)

    size, seed = stack.max_meta_rows, derive(as_seed(stack.random_state) or 0, "max_meta_rows")
    counted = stack.cv is None or isinstance(stack.cv, numbers.Integral)
    if survey.n_rows > size and not gather and (counted or not has_folds(stack.cv)):
        n_folds = KFold(5 if stack.cv is None else stack.cv).n_splits if counted else 0
        spread, labels = by_rule(survey, n_folds, size, seed)
        return pose_on(labels, folds=spread.folds), spread
    whole = pose_on(survey.labels())
    spread = by_list(survey, whole.target, whole.folds, size, seed)
    target, rows = whole.target, spread.indices
    metadata = take_metadata(target.metadata, rows, survey.n_rows)
    return replace(whole, target=replace(target, y=target.y[rows], metadata=metadata)), spread


def _check_models(stack: BaseStacking) -> list[str]:
    """Refuse what can be refused before any data is read. Return the names of the plain models."""
    if stack.passthrough:
        raise ValueError(
            "passthrough=True would bring X to the client, where level 2 is fitted, so it cannot "
            "be used with a Dask collection. Leave it off, or compute X first."
        )
    plain = []
    for name, estimator in stack.estimators:
        if is_dropped(estimator) or stack.cv == "prefit":
            continue
        if isinstance(estimator, Piecewise):
            estimator._reading()
        else:
            plain.append(name)
    return plain


def _check_room(plain: list[str], size: int, limit: int | None) -> None:
    if plain and limit is not None and 2 * size > limit:
        raise MemoryError(
            f"The base models {plain} need their training rows on one worker. X takes "
            f"{format_bytes(size)}, and a fit needs {format_bytes(2 * size)} for X and a copy of "
            f"its fold, but no worker has more than {format_bytes(limit)}. Wrap each model, with "
            "any pipeline inside the wrapper, in dstack.Subsample, dstack.Blockwise or "
            "dstack.Incremental; or use larger workers."
        )
