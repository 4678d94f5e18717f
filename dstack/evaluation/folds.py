"""Lay out nested cross-validation as splits of the whole data, so that it is one plan."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from sklearn.model_selection import PredefinedSplit

from dstack.data.rows import take
from dstack.engine.warnings import warn
from dstack.plan.folds import Fold, Split, Training, draw_folds, is_count, within
from dstack.stacking.fit.problem import Problem


def nested_trainings(problem: Problem) -> list[Training]:
    """Return the training of a stack on each outer fold that has inner folds.

    Its `whole` split is the outer fold. Without a refit, its other splits predict that fold too.
    """
    cv, refit = problem.parameters.cv, problem.parameters.refit
    n, folds = len(problem.target.y), problem.folds
    if _is_partition(folds, n):
        return _paired(folds, n, refit=refit)
    trainings = []
    for i, (train, test) in enumerate(folds):
        inner = _redrawn(problem, cv, i) if can_redraw(cv) else _restricted(folds, train, n)
        splits = [
            Split((i, j), train[a], train[b] if refit else np.r_[train[b], test])
            for j, (a, b) in enumerate(inner)
        ]
        if inner:
            trainings.append(Training(len(train), inner, splits, Split(i, train, test), refit))
    if lost := sorted(set(range(len(folds))) - {each.whole.fold for each in trainings}):
        message = (
            f"No other split of cv lies within the training rows of folds {lost}, so a stack "
            "cannot be fitted on them. To use every fold, pass a splitter such as TimeSeriesSplit "
            "as cv."
        )
        if not trainings:
            raise ValueError(message)
        warn(f"{message} Those folds are left out.")
    return trainings


def _is_partition(folds: list[Fold], n: int) -> bool:
    """Whether three or more folds hold each row out once, and learn from all the others."""

    def once_each(*parts: np.ndarray) -> bool:
        return bool((np.bincount(np.concatenate(parts), minlength=n) == 1).all())

    tests = [test for _, test in folds]
    return len(folds) > 2 and once_each(*tests) and all(once_each(*fold) for fold in folds)


def _paired(folds: list[Fold], n: int, *, refit: bool) -> list[Training]:
    """The model fitted without folds i and j serves the stacks of both."""
    fold_of = np.empty(n, dtype=np.intp)
    for i, (_, test) in enumerate(folds):
        fold_of[test] = i
    shared = {}
    for i, j in itertools.combinations(range(len(folds)), 2):
        out = (fold_of == i) | (fold_of == j)
        shared[i, j] = shared[j, i] = Split((i, j), np.flatnonzero(~out), np.flatnonzero(out))
    trainings = []
    for i, (train, test) in enumerate(folds):
        others, own = [j for j in range(len(folds)) if j != i], fold_of[train]
        inner = [(np.flatnonzero(own != j), np.flatnonzero(own == j)) for j in others]
        splits = [shared[i, j] for j in others]
        trainings.append(Training(len(train), inner, splits, Split(i, train, test), refit))
    return trainings


def can_redraw(cv: Any) -> bool:
    """Whether `cv` can split other rows than those that it was made for."""
    if is_count(cv):
        return True
    return hasattr(cv, "split") and not isinstance(cv, PredefinedSplit)


def _redrawn(problem: Problem, cv: Any, fold: int) -> list[Fold]:
    train, target = problem.folds[fold][0], problem.target
    groups = target.metadata.get("groups")
    try:
        return draw_folds(
            cv,
            take(problem.X, train),
            target.y[train],
            None if groups is None else groups[train],
            classifier=target.classes is not None,
            random_state=problem.random_state,
        )
    except ValueError as error:
        error.add_note(f"Raised by cv on the {len(train)} training rows of outer fold {fold}.")
        raise


def _restricted(folds: list[Fold], rows: np.ndarray, n: int) -> list[Fold]:
    """Fixed splits cannot be drawn again, so use the parts of them that lie within `rows`."""
    return [(a, b) for a, b in within(folds, rows, n) if len(a) and len(b)]
