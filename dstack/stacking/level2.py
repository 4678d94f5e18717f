"""Fit the final estimator on the out-of-fold predictions, on the client."""

from __future__ import annotations

from typing import Any

import numpy as np

from dstack.combine import make_combiner
from dstack.engine import budget
from dstack.engine.run import worker_threads
from dstack.plan.cloning import fresh
from dstack.plan.columns import Seen, seen_in
from dstack.plan.folds import Fold
from dstack.plan.relabel import relabel
from dstack.stacking.problem import Problem


def fit_level2(
    problem: Problem, combiner: str | None, features: Any, rows: np.ndarray, n_models: int
) -> tuple[Any, Seen]:
    """Fit level 2 on the `features` of `rows`; return it, with the classes that it has seen."""
    target, final = problem.target, fresh(problem.final)
    y, seen = target.y[rows], None
    if combiner is not None:
        final = make_combiner(
            combiner,
            classifier=target.classes is not None,
            n_models=n_models,
            default=final,
            splits=within(problem.folds, rows, len(target.y)) or None,
            random_state=problem.random_state,
        )
    elif isinstance(seen := seen_in(y, target.classes), np.ndarray):
        # Under ordered folds, a class can occur only among the rows that are never held out.
        y = np.searchsorted(seen, y)
        relabel(final, seen, codes_only=True)
    with budget.limit(worker_threads(), blas=False), budget.capped(final):
        final.fit(features, y, **target.routed(problem.final_route, rows))
    return final, seen


def within(folds: list[Fold], rows: np.ndarray, n: int) -> list[Fold]:
    """Return the folds as positions among `rows`."""
    if len(rows) == n:
        return folds
    position = np.full(n, -1)
    position[rows] = np.arange(len(rows))
    moved = [(position[train], position[test]) for train, test in folds]
    return [(train[train >= 0], test[test >= 0]) for train, test in moved]
