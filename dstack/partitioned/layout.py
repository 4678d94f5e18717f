"""Lay the folds, and the sample that level 2 learns from, over the partitions.

The stack sees an ordinary problem whose rows are those of the sample: y, the metadata and the
folds are in memory. A `Partitioned` takes the place of its X, and knows of all the other rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dstack.cache.fingerprint import Unfingerprintable
from dstack.data.labels import Classes, codes_of, encode_labels
from dstack.partitioned import cuts
from dstack.partitioned.sampling import first_of_each, quotas, sample_rows
from dstack.partitioned.survey import Labels, Partition, Survey, join_labels
from dstack.plan.fit import Target
from dstack.plan.folds import Fold, held_out, within

# A rare class gets this many rows of the sample, so that it is in the folds of level 2 as well.
_LEAST_OF_A_CLASS = 10


@dataclass(frozen=True, eq=False)
class Part:
    """A partition, with its share of the folds and of the sample."""

    partition: Partition
    cut: cuts.Cut
    sampled: np.ndarray
    """Positions in the partition, ascending."""
    counts: np.ndarray
    """Splits by classes: the training rows here of each fold and, last, of the refit."""


@dataclass(frozen=True, eq=False)
class Partitioned:
    """Partitioned rows, ready to be planned for."""

    survey: Survey
    parts: list[Part]
    folds: list[Fold]
    """As positions in the sample, with the test side ascending."""
    whole: tuple[Target, list[Fold]] | None = None
    """The target and the folds of all the rows, where the client has them."""
    slots: int = 1
    prefit: bool = False
    header: Any = field(default=None, repr=False)
    """The columns of X, with no rows."""

    @property
    def indices(self) -> np.ndarray:
        """The positions of the sample's rows among all the rows."""
        return np.concatenate([part.partition.start + part.sampled for part in self.parts])

    def content(self) -> Any:
        """Return what decides a fit's result, besides the model and the sample's own target."""
        for digest in self.survey.digests:
            if isinstance(digest, Unfingerprintable):
                raise digest
        folds = [part.cut for part in self.parts] if self.whole is None else self.whole[1]
        return self.survey.digests, folds, self.indices


def strata_of(y: np.ndarray, classes: Classes) -> np.ndarray:
    """Return the codes of a target that has one class per row, and zeros for any other."""
    return y if isinstance(classes, np.ndarray) else np.zeros(len(y), dtype=np.intp)


def by_list(survey: Survey, target: Target, folds: list[Fold], size: int, seed: int) -> Partitioned:
    """Lay out folds that were drawn on the client, from the target of all the rows."""
    strata, n = strata_of(target.y, target.classes), survey.n_rows
    sample = np.arange(n)
    if n > size:
        sample, rng = held_out([test for _, test in folds], n), np.random.default_rng(seed)
        sample = sample[sample_rows(strata[sample], size, rng, _LEAST_OF_A_CLASS)]
    bounds = np.array([*(each.start for each in survey.partitions), n])
    shares = np.split(sample, np.searchsorted(sample, bounds[1:-1]))
    parts, width = [], int(strata.max()) + 1
    for each, cut, rows in zip(survey.partitions, cuts.listed(folds, bounds), shares, strict=True):
        own = strata[each.start : each.start + each.length]
        parts.append(Part(each, cut, rows - each.start, _counts(own, cut.rows, width)))
    sampled = [(train, np.sort(test)) for train, test in within(folds, sample, n)]
    return Partitioned(survey, parts, _checked(sampled, size), (target, folds))


def by_rule(survey: Survey, n_folds: int, size: int, seed: int) -> tuple[Partitioned, Labels]:
    """Lay out folds that the partitions work out for themselves; return the sample's labels too."""
    classes, counts, first = _census(survey)
    rules: Sequence[cuts.Rule] = cuts.by_rank(counts, first, n_folds)
    if n_folds and survey.buckets.any():
        rules = [cuts.by_group(survey.buckets, n_folds)] * len(counts)
    shares = quotas(counts, size, np.random.default_rng(seed), _LEAST_OF_A_CLASS)
    bodies = {
        each: partial(_pick, rule, classes, quota, (seed, each.start))
        for each, rule, quota in zip(survey.partitions, rules, shares, strict=True)
    }
    found = dict(survey.visit(bodies))
    rows, tables, folds, labels = zip(*(found[each] for each in survey.partitions), strict=True)
    parts = [Part(*each) for each in zip(survey.partitions, rules, rows, tables, strict=True)]
    fold = np.concatenate(folds)
    sampled = [(np.flatnonzero(fold != i), np.flatnonzero(fold == i)) for i in range(n_folds)]
    return Partitioned(survey, parts, _checked(sampled, size)), join_labels(list(labels))


def _census(survey: Survey) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """Return the classes, their counts in each partition, and where each first occurs."""
    tallies = survey.tallies()
    # Twice over, or scikit-learn warns that labels which are all different may be a regression.
    codes, classes = encode_labels(np.concatenate([tally.classes for tally in tallies] * 2))
    assert isinstance(classes, np.ndarray)
    counts = np.zeros((len(tallies), len(classes)), dtype=np.int64)
    first = np.full(len(classes), survey.n_rows)
    for row, each, tally in zip(counts, survey.partitions, tallies, strict=True):
        own, codes = codes[: len(tally.classes)], codes[len(tally.classes) :]
        row[own] = tally.counts
        first[own] = np.minimum(first[own], each.start + tally.first)
    return classes if survey.classifier else None, counts, first


def _pick(
    rule: cuts.Rule, classes: Classes, quota: np.ndarray, seed: tuple[int, int], labels: Labels
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Labels]:
    y = labels["y"]
    strata = strata_of(codes_of(y, classes) if isinstance(classes, np.ndarray) else y, classes)
    rows = first_of_each(strata, np.random.default_rng(seed).permutation(len(y)), quota)
    fold = rule.fold_of(strata, labels.get("groups"))
    counts = _counts(strata, [fold != i for i in range(rule.n_folds)], len(quota))
    return rows, counts, fold[rows], {name: column[rows] for name, column in labels.items()}


def _counts(strata: np.ndarray, trains: Sequence[np.ndarray], width: int) -> np.ndarray:
    sides = [*(strata[rows] for rows in trains), strata]
    return np.array([np.bincount(side, minlength=width) for side in sides])


def _checked(folds: list[Fold], size: int) -> list[Fold]:
    for i, (_, test) in enumerate(folds):
        if not len(test):
            raise ValueError(
                f"No row of fold {i} is in the sample of max_meta_rows={size} rows that level 2 "
                "learns from. Raise max_meta_rows, or use fewer folds."
            )
    return folds
