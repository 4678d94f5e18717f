"""Fit the final estimator on the out-of-fold predictions, on the client."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from dstack.combine import make_combiner
from dstack.engine import threads as thread_limits
from dstack.engine.run import worker_threads
from dstack.models.columns import Seen
from dstack.models.parts import fresh, parts
from dstack.models.relabel import recode
from dstack.models.threads import capped
from dstack.plan.folds import Training, held_out, within
from dstack.stacking.features import join
from dstack.stacking.parameters import is_stack
from dstack.stacking.prepare import LAST_LAYERS_SHARE, Problem


@dataclass(frozen=True)
class Level2:
    """A fitted final estimator."""

    final: Any
    seen: Seen
    """The classes that it has learnt, if those are not all."""
    weights: dict[str, float]
    """Each model's weight; empty unless a named combiner has one for each."""


def fit_level2(problem: Problem, training: Training, oof: Mapping[str, np.ndarray]) -> Level2:
    """Fit level 2 on the rows of a stack's OOF matrix that have been held out."""
    target, final, combiner = problem.target, fresh(problem.final), problem.parameters.combiner
    held = held_out([test for _, test in training.folds], training.n_rows)
    rows = training.among_all(held)
    features = features_of(problem, {name: block[held] for name, block in oof.items()}, rows)
    y, keywords, seen = target.y[rows], target.routed(problem.final_route, rows), None
    if combiner is not None:
        final = make_combiner(
            combiner,
            classifier=target.classes is not None,
            n_models=len(oof),
            default=final,
            splits=within(training.folds, held, training.n_rows) or None,
            random_state=problem.random_state,
        )
    elif target.coded:
        # Under ordered folds, a class can occur only among the rows that are never held out.
        y, keywords, seen = recode(final, y, keywords, target.classes)
    limit = thread_limits.limit(worker_threads(), blas=False)
    with limit, capped(final), _blas(problem), _in_time(final, problem):
        try:
            final.fit(features, y, **keywords)
        except Exception as error:
            error.add_note(f"Raised by the final estimator, on {len(rows)} rows of predictions.")
            if isinstance(training.whole.fold, int):
                error.add_note(f"In outer fold {training.whole.fold}.")
            raise
    weights = getattr(final, "weights_", ()) if combiner is not None else ()
    return Level2(final, seen, dict(zip(oof, map(float, weights), strict=False)))


def features_of(problem: Problem, blocks: Mapping[str, np.ndarray], rows: np.ndarray) -> Any:
    """Return what level 2 is given for some of the problem's rows, from the models' columns."""
    parameters = problem.parameters
    return join(blocks, problem.X, rows, passthrough=parameters.passthrough, owner=parameters.owner)


@contextmanager
def _in_time(final: Any, problem: Problem) -> Iterator[None]:
    """Hold any stack inside level 2 to what is left of `time_limit`, for one fit."""
    deadline, limit = problem.settings.deadline, problem.parameters.time_limit
    layers = [(part, part.time_limit) for _, part, _ in parts(final) if is_stack(part)]
    if deadline is not None and limit is not None:
        left = max(0.0, deadline - time.monotonic()) + LAST_LAYERS_SHARE * limit
        for layer, own in layers:
            layer.time_limit = min(left, own or left)
    yield
    for layer, own in layers:
        layer.time_limit = own


def _blas(problem: Problem) -> AbstractContextManager[Any]:
    """Keep logistic regression to one BLAS thread: with more it is up to ten times slower.

    NumPy and SciPy each bring a pool, and the solver's small steps go from one to the other.
    The limit is the whole process's, so a worker, which may have other jobs, sets none.
    """
    slowed = isinstance(problem.final, LogisticRegression) and worker_threads() is None
    return thread_limits.limit_native(1, "blas") if slowed else nullcontext()
