"""Fit the final estimator on the out-of-fold predictions, on the client."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from dstack.combine import make_combiner
from dstack.engine import threads as thread_limits
from dstack.engine.run import worker_threads
from dstack.models.cloning import fresh
from dstack.models.columns import Seen, seen_in
from dstack.models.relabel import narrow
from dstack.models.threads import capped
from dstack.plan.folds import within
from dstack.stacking.problem import Problem


def fit_level2(problem: Problem, features: Any, rows: np.ndarray) -> tuple[Any, Seen]:
    """Fit level 2 on the `features` of `rows`; return it, with the classes that it has seen."""
    target, final = problem.target, fresh(problem.final)
    y, seen = target.y[rows], None
    if problem.combiner is not None:
        final = make_combiner(
            problem.combiner,
            classifier=target.classes is not None,
            n_models=len(problem.models),
            default=final,
            splits=within(problem.folds, rows, len(target.y)) or None,
            random_state=problem.random_state,
        )
    elif isinstance(seen := seen_in(y, target.classes), np.ndarray):
        # Under ordered folds, a class can occur only among the rows that are never held out.
        y = np.searchsorted(seen, y)
        narrow(final, seen, target.codes)
    with thread_limits.limit(worker_threads(), blas=False), capped(final), _blas(problem):
        try:
            final.fit(features, y, **target.routed(problem.final_route, rows))
        except Exception as error:
            error.add_note(f"Raised by the final estimator, on {len(rows)} rows of predictions.")
            raise
    return final, seen


def _blas(problem: Problem) -> AbstractContextManager[Any]:
    """On so few columns, logistic regression is up to ten times slower with BLAS threads.

    NumPy and SciPy each bring a pool, and the solver's small steps go from one to the other.
    The limit is the whole process's, so a worker, which may have other jobs, sets none.
    """
    slowed = isinstance(problem.final, LogisticRegression) and worker_threads() is None
    return thread_limits.limit_native(1, "blas") if slowed else nullcontext()
