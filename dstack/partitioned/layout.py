"""Work out, for each partition, its rows in each fold and in the sample that level 2 learns from.

The stack sees an ordinary problem whose rows are those of the sample: y, the metadata and the
folds are in memory. A `Partitioned` knows of all the other rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dstack.data.labels import Classes, codes_of, encode_labels
from dstack.partitioned import cuts
from dstack.partitioned.sampling import class_weights, first_of_each, quotas, sample_rows
from dstack.partitioned.scan import Labels, Partition, Scan, join_labels
from dstack.plan.fit import Target, strata_of
from dstack.plan.folds import Fold, held_out, within
from dstack.plan.row_order import class_shares_differ

FoldId = Any
"""A split's `fold`: a number, a tuple for an inner fold of `evaluate`, or None for the refit."""

# A rare class gets this many rows of the sample, so that it is in the folds of level 2 as well.
_LEAST_OF_A_CLASS = 10


class Sampling(NamedTuple):
    """How to draw the rows that level 2 learns from."""

    size: int
    seed: int
    weighted: bool = False
    """Whether level 2 can weigh rows. Only then may a rare class get more than its share."""

    @property
    def least(self) -> int:
        """The fewest rows of a class."""
        return _LEAST_OF_A_CLASS if self.weighted else 1

    def class_weights(self, counts: np.ndarray, drawn: np.ndarray) -> np.ndarray | None:
        """Return the weight of each class in the sample, if any is needed."""
        return class_weights(counts, drawn) if self.weighted else None


@dataclass(frozen=True, eq=False)
class Layout:
    """A partition, with its share of the folds and of the sample."""

    partition: Partition
    cut: cuts.Cut
    sampled: np.ndarray
    """Positions in the partition, ascending."""
    counts: np.ndarray
    """Splits by classes: the training rows here of each fold and, last, of the refit."""


@dataclass(frozen=True, eq=False)
class Gathered:
    """The target and the folds of all the rows, for when the client has them."""

    target: Target
    folds: list[Fold]
    trains: Mapping[FoldId, np.ndarray]


@dataclass(frozen=True, eq=False)
class Partitioned:
    """Partitioned rows, ready to be planned for."""

    scan: Scan
    sampling: Sampling
    layouts: list[Layout]
    folds: list[Fold]
    """As positions in the sample, with the test side ascending."""
    fold_ids: Sequence[FoldId]
    """The splits that the cuts and the counts are for, in their order."""
    definition: Any = field(repr=False)
    """What decides the folds, for the cache's keys."""
    gathered: Gathered | None = None
    class_weights: np.ndarray | None = None
    """What a sampled row of each class counts for, if rare classes have more than their share."""

    @cached_property
    def indices(self) -> np.ndarray:
        """The positions of the sample's rows among all the rows."""
        return np.concatenate([each.partition.start + each.sampled for each in self.layouts])

    @cached_property
    def is_sorted(self) -> bool:
        """Whether the partitions hold different kinds of row, so none can stand for the whole."""
        return self.scan.columns_differ() or class_shares_differ(self.training(None))

    def training(self, fold: FoldId) -> np.ndarray:
        """Return the counts of a split's training rows: partitions by classes."""
        return self._counts[:, -1 if fold is None else self.fold_ids.index(fold)]

    def weighted(self, target: Target) -> Target:
        """Return the sample's target, with any weights that restore the classes' shares.

        These are for level 2 and the scores. A base model gets its weights from the partitions.
        """
        if self.class_weights is None:
            return target
        weights = self.class_weights[target.y] * target.metadata.get("sample_weight", 1)
        return replace(target, metadata=target.metadata | {"sample_weight": weights})

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.array([each.counts for each in self.layouts])


def by_list(
    scan: Scan, target: Target, folds: list[Fold], sampling: Sampling, *, nested: bool = False
) -> Partitioned:
    """Lay out folds that were drawn on the client, from the target of all the rows.

    The sample is of the rows that are held out or, for `nested` folds, of any rows.
    """
    strata, n, size = target.strata, scan.n_rows, sampling.size
    sample, weights = np.arange(n), None
    if n > size:
        sample = sample if nested else held_out([test for _, test in folds], n)
        counts, rng = np.bincount(strata[sample]), np.random.default_rng(sampling.seed)
        sample = sample[sample_rows(strata[sample], size, rng, sampling.least)]
        weights = sampling.class_weights(counts, np.bincount(strata[sample]))
    shares = np.split(sample, np.searchsorted(sample, _bounds(scan)[1:-1]))
    sampled = [rows - each.start for each, rows in zip(scan.partitions, shares, strict=True)]
    everything = Gathered(target, folds, {i: train for i, (train, _) in enumerate(folds)})
    own = [(train, np.sort(test)) for train, test in within(folds, sample, n)]
    layouts = _listed(scan, everything, sampled)
    return Partitioned(
        scan,
        sampling,
        layouts,
        check_sampled(own, size),
        range(len(folds)),
        folds,
        everything,
        weights,
    )


def by_rule(scan: Scan, n_folds: int, sampling: Sampling) -> tuple[Partitioned, Labels]:
    """Lay out folds that the partitions work out for themselves; return the sample's labels too."""
    (classes, counts, first), (size, seed, _) = _class_table(scan), sampling
    rules: Sequence[cuts.Rule] = cuts.by_rank(counts, first, n_folds)
    if n_folds and scan.buckets.any():
        rules = [cuts.by_group(scan.buckets, n_folds)] * len(counts)
    shares = quotas(counts, size, np.random.default_rng(seed), sampling.least)
    functions = {
        each: partial(_sample, rule, classes, quota, (seed, each.start))
        for each, rule, quota in zip(scan.partitions, rules, shares, strict=True)
    }
    found = dict(scan.map_labels(functions))
    rows, tables, folds, labels = zip(*(found[each] for each in scan.partitions), strict=True)
    layouts = [Layout(*each) for each in zip(scan.partitions, rules, rows, tables, strict=True)]
    fold = np.concatenate(folds)
    own = [(np.flatnonzero(fold != i), np.flatnonzero(fold == i)) for i in range(n_folds)]
    X = Partitioned(scan, sampling, layouts, check_sampled(own, size), range(n_folds), list(rules))
    weights = sampling.class_weights(counts.sum(axis=0), shares.sum(axis=0))
    return replace(X, class_weights=weights), join_labels(list(labels))


def by_time(X: Partitioned, target: Target, tests: Mapping[FoldId, np.ndarray]) -> Partitioned:
    """Return X with splits that each learn from all the rows before its test rows in the sample."""
    times = target.metadata["groups"]
    cut = cuts.Before(np.array([times[test].min() for test in tests.values()]))
    return _recut(X, [cut] * len(X.layouts), list(tests), target.classes)


def by_pairs(X: Partitioned, classes: Classes, fold_ids: Sequence[FoldId]) -> Partitioned:
    """Return X, laid out by rule, with splits that each leave out the folds that its id names."""
    left_out = [tuple(np.atleast_1d(fold)) for fold in fold_ids]
    pairs = [cuts.Without(each.cut, left_out) for each in X.layouts]  # type: ignore[arg-type]
    return _recut(X, pairs, fold_ids, classes)


def by_trains(X: Partitioned, trains: Mapping[FoldId, np.ndarray]) -> Partitioned:
    """Return X, laid out by list, with splits that learn from these positions among all rows."""
    assert X.gathered is not None
    everything = replace(X.gathered, trains=trains)
    layouts = _listed(X.scan, everything, [each.sampled for each in X.layouts])
    return replace(X, layouts=layouts, fold_ids=list(trains), gathered=everything)


def _bounds(scan: Scan) -> np.ndarray:
    return np.array([*(each.start for each in scan.partitions), scan.n_rows])


def _listed(scan: Scan, everything: Gathered, sampled: list[np.ndarray]) -> list[Layout]:
    strata = everything.target.strata
    listed = cuts.listed(list(everything.trains.values()), _bounds(scan))
    layouts, width = [], int(strata.max()) + 1
    for each, cut, rows in zip(scan.partitions, listed, sampled, strict=True):
        own = strata[each.start : each.start + each.length]
        layouts.append(Layout(each, cut, rows, _counts(own, cut.rows, width)))
    return layouts


def _recut(
    X: Partitioned, new: Sequence[cuts.Cut], fold_ids: Sequence[FoldId], classes: Classes
) -> Partitioned:
    """Give the partitions other cuts, and read their labels to count the new training rows."""
    pairs = list(zip(X.layouts, new, strict=True))
    count = {each.partition: partial(_count_training, cut, classes) for each, cut in pairs}
    found = dict(X.scan.map_labels(count))
    layouts = [replace(each, cut=cut, counts=found[each.partition]) for each, cut in pairs]
    return replace(X, layouts=layouts, fold_ids=fold_ids)


def _class_table(scan: Scan) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """Return the classes, their counts in each partition, and where each first occurs."""
    found = scan.class_counts()
    # Twice over, or scikit-learn warns that labels which are all different may be a regression.
    codes, classes = encode_labels(np.concatenate([each.classes for each in found] * 2))
    assert isinstance(classes, np.ndarray)
    counts = np.zeros((len(found), len(classes)), dtype=np.int64)
    first = np.full(len(classes), scan.n_rows)
    for row, partition, each in zip(counts, scan.partitions, found, strict=True):
        own, codes = codes[: len(each.classes)], codes[len(each.classes) :]
        row[own] = each.counts
        first[own] = np.minimum(first[own], partition.start + each.first)
    return classes if scan.classifier else None, counts, first


def _strata(labels: Labels, classes: Classes) -> np.ndarray:
    y = labels["y"]
    return strata_of(codes_of(y, classes) if isinstance(classes, np.ndarray) else y, classes)


def _sample(
    rule: cuts.Rule, classes: Classes, quota: np.ndarray, seed: tuple[int, int], labels: Labels
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Labels]:
    """Return a partition's sampled rows, its training counts, and those rows' folds and labels."""
    strata = _strata(labels, classes)
    rows = first_of_each(strata, np.random.default_rng(seed).permutation(len(strata)), quota)
    fold = rule.fold_of(strata, labels.get("groups"))
    counts = _counts(strata, [fold != i for i in range(rule.n_folds)], len(quota))
    return rows, counts, fold[rows], {name: column[rows] for name, column in labels.items()}


def _count_training(cut: cuts.Cut, classes: Classes, labels: Labels) -> np.ndarray:
    strata, width = _strata(labels, classes), 1 if classes is None else len(classes)
    return _counts(strata, cut.trains(strata, labels.get("groups")), width)


def _counts(strata: np.ndarray, trains: Sequence[np.ndarray], width: int) -> np.ndarray:
    sides = [*(strata[rows] for rows in trains), strata]
    return np.array([np.bincount(side, minlength=width) for side in sides])


def check_sampled(folds: list[Fold], size: int) -> list[Fold]:
    """Return folds of the sample, if each of them has a row to test."""
    for i, (_, test) in enumerate(folds):
        if not len(test):
            raise ValueError(
                f"No row of fold {i} is in the sample of max_meta_rows={size} rows that the "
                "final estimator learns from. Raise max_meta_rows, or use fewer folds."
            )
    return folds
