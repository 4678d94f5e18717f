"""Say which rows of a partition each fold learns from, with no need of the other partitions.

Cache keys hold `ByRank` and `ByGroup` by name and fields, so a change to those costs users a refit.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dstack.partitioned.sampling import ranks

N_BUCKETS = 1 << 14
"""Groups are hashed into this many buckets, so that their number costs the client nothing."""


@dataclass(frozen=True, eq=False)
class Listed:
    """The training rows of each fold, as a splitter gave them."""

    rows: list[np.ndarray]

    def trains(self, strata: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
        """Return the positions of each fold's training rows."""
        return self.rows


@dataclass(frozen=True, eq=False)
class Rule:
    """Holds each row out in one fold, and lets the other folds learn from it."""

    n_folds: int

    def fold_of(self, strata: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Return the fold that holds each row out."""
        raise NotImplementedError

    def trains(self, strata: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
        """Return the positions of each fold's training rows."""
        fold = self.fold_of(strata, groups)
        return [np.flatnonzero(fold != i) for i in range(self.n_folds)]


@dataclass(frozen=True, eq=False)
class ByRank(Rule):
    """Each fold holds out a run of the rows of each class."""

    ends: np.ndarray
    """Folds by classes: how many rows of the class, in this partition, precede the run's end."""

    def fold_of(self, strata: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        rank, fold = ranks(strata), np.zeros(len(strata), dtype=np.intp)
        for end in self.ends[:-1]:
            fold += rank >= end[strata]
        return fold


@dataclass(frozen=True, eq=False)
class ByGroup(Rule):
    """Each fold holds out the groups of some buckets."""

    of_bucket: np.ndarray

    def fold_of(self, strata: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        assert groups is not None
        return self.of_bucket[buckets_of(groups)]


@dataclass(frozen=True, eq=False)
class Without:
    """Each split learns from the rows that a rule puts in none of some folds."""

    rule: Rule
    left_out: list[tuple[int, ...]]

    def trains(self, strata: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
        """Return the positions of each split's training rows."""
        fold = self.rule.fold_of(strata, groups)
        return [np.flatnonzero(~np.isin(fold, folds)) for folds in self.left_out]


@dataclass(frozen=True, eq=False)
class Before:
    """Each split learns from the rows before some time. `groups` holds the times."""

    times: np.ndarray

    def trains(self, strata: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
        """Return the positions of each split's training rows."""
        return [np.flatnonzero(groups < time) for time in self.times]


Cut = Listed | Rule | Without | Before


def listed(trains: Sequence[np.ndarray], bounds: np.ndarray) -> list[Listed]:
    """Divide each split's training rows among the partitions that lie between these `bounds`."""
    cuts = [Listed([]) for _ in bounds[1:]]
    for train in trains:
        rows = np.sort(train)
        pieces = np.split(rows, np.searchsorted(rows, bounds[1:-1]))
        for cut, piece, start in zip(cuts, pieces, bounds, strict=False):
            cut.rows.append((piece - start).astype(np.uint32))
    return cuts


def by_rank(counts: np.ndarray, first: np.ndarray, n_folds: int) -> list[ByRank]:
    """Return the folds of `StratifiedKFold` or, for one class, of `KFold`.

    `counts` is partitions by classes, and `first` tells where each class first occurs.
    """
    totals, order = counts.sum(axis=0), np.argsort(first)
    # scikit-learn sorts the rows by class, in the order of the classes' first appearance, and gives
    # each fold as many rows of a class as it would get by taking every `n_folds`-th of those.
    stop = np.empty_like(totals)
    stop[order] = np.cumsum(totals[order])
    fold = np.arange(n_folds)[:, None]
    dealt = (stop - 1 - fold) // n_folds - (stop - totals - 1 - fold) // n_folds
    ends = np.cumsum(dealt, axis=0)
    return [ByRank(n_folds, ends - before) for before in np.cumsum(counts, axis=0) - counts]


def by_group(sizes: np.ndarray, n_folds: int) -> ByGroup:
    """Give each bucket, the largest first, to the fold that has the fewest rows so far."""
    if (used := np.count_nonzero(sizes)) < n_folds:
        raise ValueError(
            f"Cannot have number of splits n_splits={n_folds} greater than the number of groups: "
            f"{used}."
        )
    of_bucket = np.zeros(N_BUCKETS, dtype=np.min_scalar_type(n_folds))
    loads = [(0, fold) for fold in range(n_folds)]
    for bucket in np.argsort(-sizes, kind="stable")[:used]:
        load, of_bucket[bucket] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[bucket]), loads[0][1]))
    return ByGroup(n_folds, of_bucket)


def buckets_of(groups: np.ndarray) -> np.ndarray:
    """Hash groups alike in every process, whatever type of number a partition holds them as."""
    import pandas as pd

    codes, names = pd.factorize(groups)
    if names.dtype.kind == "O":
        names = np.asarray(pd.Series(names, dtype=object).infer_objects())
    if names.dtype.kind in "mM":
        names = names.astype(f"{names.dtype.kind}8[us]").view(np.int64)
    elif names.dtype.kind == "f":
        whole = (names == np.floor(names)) & (np.abs(names) < 2.0**63)
        as_integers = np.where(whole, names, 0).astype(np.int64)
        names = np.where(whole, as_integers, names.astype(float).view(np.int64))
    numeric = names.dtype.kind in "biu"
    names = names.astype(np.int64) if numeric else names.astype(str).astype(object)
    return (pd.util.hash_array(names) % N_BUCKETS).astype(np.intp)[codes]
