"""Lay out nested cross-validation over partitions, whose problem is that of a sample."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dstack.evaluation.folds import nested_trainings
from dstack.partitioned.layout import by_pairs, by_time, by_trains, check_sampled
from dstack.partitioned.time_folds import TimeFolds
from dstack.plan.folds import Split, Training, within
from dstack.stacking.partitioned import sampled
from dstack.stacking.prepare import Problem


def nest_partitioned(problem: Problem) -> tuple[Problem, list[Training]]:
    """Return a problem whose partitions know the nested splits, and the trainings on its sample."""
    X, timed = problem.X, isinstance(problem.parameters.cv, TimeFolds)
    if X.all_rows is not None:
        whole = _without_rows(replace(problem, target=X.all_rows.target, folds=X.all_rows.folds))
        trainings, problem = nested_trainings(whole), sampled(whole, X.scan, nested=True)
        X = by_trains(problem.X, {s.fold: np.asarray(s.train) for s in _splits(trainings)})
        trainings = _in_sample(trainings, X.indices, X.scan.n_rows)
    elif timed or len(problem.folds) > 2:
        trainings = nested_trainings(_without_rows(problem))
        tests = {split.fold: np.asarray(split.test) for split in _splits(trainings)}
        target = problem.target
        X = by_time(X, target, tests) if timed else by_pairs(X, target.classes, list(tests))
    else:
        raise ValueError(
            "On more than max_meta_rows rows, evaluate needs cv=3 or more, since the other folds "
            "are each outer fold's inner folds. A splitter, such as KFold(2), is nested in full."
        )
    for each in trainings:
        check_sampled(each.folds, problem.parameters.max_meta_rows)
    return replace(problem, X=X), trainings


def _without_rows(problem: Problem) -> Problem:
    """Return the problem with an X that a splitter can take."""
    return replace(problem, X=np.empty((len(problem.target.y), 0)))


def _splits(trainings: list[Training]) -> list[Split]:
    return list(dict.fromkeys(split for each in trainings for split in (each.whole, *each.splits)))


def _in_sample(trainings: list[Training], sample: np.ndarray, n: int) -> list[Training]:
    """Turn trainings on all `n` rows into trainings on those of the sample."""
    splits = _splits(trainings)
    sides = within([(np.asarray(s.train), np.asarray(s.test)) for s in splits], sample, n)
    moved = {s: replace(s, train=a, test=b) for s, (a, b) in zip(splits, sides, strict=True)}
    found = []
    for each in trainings:
        rows = np.flatnonzero(np.isin(np.asarray(each.whole.train), sample))
        folds, own = within(each.folds, rows, each.n_rows), [moved[s] for s in each.splits]
        found.append(Training(len(rows), folds, own, moved[each.whole], each.refit))
    return found
