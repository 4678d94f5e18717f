"""Rows in partitions, behind the interface that rows in memory have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dstack.cache.fingerprint import Unfingerprintable
from dstack.engine.job import Done, Plan
from dstack.engine.run import runs_on_cluster
from dstack.partitioned import cuts
from dstack.partitioned.build import plan_partitioned
from dstack.partitioned.layout import (
    Partitioned,
    by_list,
    by_pairs,
    by_time,
    by_trains,
    check_sampled,
)
from dstack.plan.build import Pair
from dstack.plan.fit import Target
from dstack.plan.folds import Fold, Split, Training, within
from dstack.plan.rows import DrawTrainings, Nested


@dataclass(frozen=True, eq=False)
class InPartitions:
    """The `Rows` of Dask collections."""

    layout: Partitioned
    prefit: bool = False
    """Whether the models are fitted already, and only predict."""

    @property
    def X(self) -> Any:
        return self.layout.scan.header

    @property
    def positions(self) -> np.ndarray:
        return self.layout.indices

    @property
    def reach_caller(self) -> bool:
        return not runs_on_cluster(self.layout.scan.settings)

    def ready(self, pairs: Iterable[Pair], target: Target) -> dict[Pair, Done | Exception]:
        return {}

    def plan(self, pairs: Mapping[Pair, int], target: Target) -> Plan:
        return plan_partitioned(pairs, self.layout, target, prefit=self.prefit)

    def content(self) -> Any:
        digests = self.layout.scan.digests
        for digest in digests:
            if isinstance(digest, Unfingerprintable):
                raise digest
        return digests, self.layout.definition, self.positions

    def sides(self, split: Split) -> tuple[Any, ...]:
        # Two folds can have the same rows within the sample, and different ones outside it.
        return split.train, split.test, split.fold

    def nested(self, target: Target, folds: list[Fold], draw: DrawTrainings) -> Nested:
        X, timed = self.layout, isinstance(self.layout.definition, cuts.Before)
        if (whole := X.gathered) is not None:
            trainings = draw(no_columns(whole.target.y), whole.target, whole.folds)
            X = by_list(X.scan, whole.target, whole.folds, X.sampling, nested=True)
            target, folds = X.weighted(whole.target.take(X.indices)), X.folds
            X = by_trains(X, {split.fold: np.asarray(split.train) for split in _splits(trainings)})
            trainings = _in_sample(trainings, X.indices, X.scan.n_rows)
        elif timed or len(folds) > 2:
            trainings = draw(no_columns(target.y), target, folds)
            tests = {split.fold: np.asarray(split.test) for split in _splits(trainings)}
            X = by_time(X, target, tests) if timed else by_pairs(X, target.classes, list(tests))
        else:
            raise ValueError(
                "On more than max_meta_rows rows, evaluate needs cv=3 or more, because each outer "
                "fold uses the other folds as its inner folds. For two folds, pass a splitter "
                "such as KFold(2)."
            )
        for each in trainings:
            check_sampled(each.folds, X.sampling.size)
        return Nested(replace(self, layout=X), target, folds, trainings)


def no_columns(y: np.ndarray) -> np.ndarray:
    """Return what a splitter is given in place of partitioned rows."""
    return np.empty((len(y), 0))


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
