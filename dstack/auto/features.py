"""Steps that add columns to the matrix of a `TableEncoder`."""

from __future__ import annotations

import itertools
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state

MAX_ENCODED_CLASSES = 6
_PRIOR_ROWS = 10  # a mean is drawn towards the overall one as if by this many rows
_FOLDS, _PERIODS = 10, 20
_MAX_CROSSED_VALUES = 32  # a number with no more values than this is crossed like a category
_LARGEST = 1e30  # within single precision, which trees work in


class TargetMeans(TransformerMixin, BaseEstimator):
    """Add the target's mean for each value of some categories, and of random crosses of them.

    In `fit_transform` a row's means come from other rows alone: those of other groups, or in time
    order the earlier ones. A model would otherwise learn to read the row's own target out of them.

    Parameters
    ----------
    n_codes : int
        How many of the first columns are codes.
    columns : tuple of int
        The columns that are encoded alone.
    classify : bool
        If so, the means are the shares of the commonest classes.
    crosses : int, default=0
        How many pairs and triples are encoded, of categories and of numbers with few values.
    random_state : int, RandomState or None, default=None
    """

    __metadata_request__fit: ClassVar = {"groups": True, "time_ordered": True}

    def __init__(
        self,
        n_codes: int,
        columns: tuple[int, ...],
        classify: bool,
        crosses: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_codes = n_codes
        self.columns = columns
        self.classify = classify
        self.crosses = crosses
        self.random_state = random_state

    def fit(
        self, X: np.ndarray, y: np.ndarray, groups: Any = None, time_ordered: bool = False
    ) -> Self:
        """Learn the means."""
        self.fit_transform(X, y, groups, time_ordered)
        return self

    def fit_transform(
        self, X: np.ndarray, y: Any = None, groups: Any = None, time_ordered: bool = False
    ) -> np.ndarray:
        """Learn the means, and return X with those that each row's fold had no part in."""
        rng = check_random_state(self.random_state)
        targets = _indicators(y) if self.classify else np.asarray(y, dtype=float)[:, None]
        targets = targets - targets.mean(axis=0)
        folds = _periods(len(X), groups) if time_ordered else _folds(len(X), groups, rng)
        # The first column counts the rows.
        values = np.column_stack([np.ones(len(X)), targets])
        _, seen = _sums(np.zeros(len(X), int), folds, values, time_ordered)
        priors = seen[:, 1:] / np.maximum(1, seen[:, :1])
        self.groups_ = [[j] for j in self.columns] + self._draw_crosses(X, rng)
        self.tables_, blocks = [], [X]
        for group in self.groups_:
            keys, places = np.unique(_keys(X, group), return_inverse=True)
            total, seen = _sums(places, folds, values, time_ordered)
            means = total[:, 1:] / (total[:, :1] + _PRIOR_ROWS)
            self.tables_.append((keys, means.astype(np.float32)))
            blocks.append((seen[:, 1:] - seen[:, :1] * priors) / (seen[:, :1] + _PRIOR_ROWS))
        return np.hstack(blocks)

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return X with the means, less the overall mean. An unknown value gets 0."""
        blocks = [X]
        for group, (keys, means) in zip(self.groups_, self.tables_, strict=True):
            given = _keys(X, group)
            places = np.minimum(np.searchsorted(keys, given), len(keys) - 1)
            blocks.append(means[places] * (keys[places] == given)[:, None])
        return np.hstack(blocks)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _draw_crosses(self, X: np.ndarray, rng: np.random.RandomState) -> list[list[int]]:
        if not self.crosses:
            return []
        sizes = [len(np.unique(column)) for column in X.T]
        usable = [
            j
            for j, size in enumerate(sizes)
            if size > 1 and (j < self.n_codes or size <= _MAX_CROSSED_VALUES)
        ]
        if len(usable) < 2:
            return []
        # Trees find the crosses of columns with two values by themselves.
        chance = np.log([sizes[j] for j in usable])
        widths = np.minimum(rng.choice([2, 2, 3], 3 * self.crosses), len(usable))
        drawn = (rng.choice(usable, n, replace=False, p=chance / chance.sum()) for n in widths)
        return list(map(list, dict.fromkeys(tuple(sorted(d)) for d in drawn)))[: self.crosses]


def _folds(n: int, groups: Any, rng: np.random.RandomState) -> np.ndarray:
    """Deal the rows, or their whole groups, to random folds."""
    if groups is None:
        return rng.permutation(n) % _FOLDS
    codes, distinct = pd.factorize(np.ravel(groups), use_na_sentinel=False)
    return rng.permutation(len(distinct))[codes] % _FOLDS


def _periods(n: int, groups: Any) -> np.ndarray:
    """Cut rows in time order into periods, and never between neighbours of one group."""
    starts = np.arange(n)
    if groups is not None:
        codes = pd.factorize(np.ravel(groups), use_na_sentinel=False)[0]
        starts = np.maximum.accumulate(starts * (np.diff(codes, prepend=-1) != 0))
    return starts * _PERIODS // n


def _sums(
    places: np.ndarray, folds: np.ndarray, values: np.ndarray, in_time: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the values of each place: over all rows, and for each row over the folds it may see."""
    width, size = folds.max() + 1, places.max() + 1
    cells = places * width + folds
    sums = np.column_stack([np.bincount(cells, column, size * width) for column in values.T])
    sums = sums.reshape(size, width, -1)
    total = sums.sum(axis=1)
    upto = sums.cumsum(axis=1)[places, folds] if in_time else total[places]
    return total, upto - sums[places, folds]


def _indicators(y: np.ndarray) -> np.ndarray:
    classes, counts = np.unique(y, return_counts=True)
    common = np.argsort(-counts, kind="stable")[: 1 if len(classes) == 2 else MAX_ENCODED_CLASSES]
    return (np.asarray(y)[:, None] == classes[common]).astype(float)


def _keys(X: np.ndarray, group: list[int]) -> np.ndarray:
    """Return a number per row that tells the combinations of the group's values apart."""
    keys = np.zeros(len(X))
    for j in group:
        # With irrational factors, two combinations of ordinary values do not give one sum.
        keys = keys * np.pi + np.where(np.isnan(X[:, j]), -np.e, X[:, j])
    return keys


class Arithmetic(TransformerMixin, BaseEstimator):
    """Add sums, differences, products and ratios of random pairs of numbers.

    A tree needs many splits to follow a boundary that is slanted or curved in two columns.

    Parameters
    ----------
    n_codes : int
        How many of the first columns are codes, and so take no part.
    size : int
        The most columns to add.
    random_state : int, RandomState or None, default=None
    """

    def __init__(self, n_codes: int, size: int, random_state: Any = None) -> None:
        self.n_codes = n_codes
        self.size = size
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        """Draw the pairs, each with an operation."""
        rng = check_random_state(self.random_state)
        spreads = {}
        for j in range(self.n_codes, X.shape[1]):
            if len(np.unique(known := X[~np.isnan(X[:, j]), j])) > 2:
                spreads[j] = known.std() or 1.0
        usable = rng.permutation(list(spreads))[: self.size]
        choices = list(itertools.product(itertools.combinations(usable, 2), range(4)))
        drawn = [choices[i] for i in rng.permutation(len(choices))[: self.size]]
        self.left_, self.right_ = np.reshape([pair for pair, _ in drawn], (-1, 2)).astype(int).T
        self.operations_ = np.array([operation for _, operation in drawn], dtype=int)
        ratio = np.array([spreads[a] / spreads[b] for (a, b), _ in drawn])
        # Columns of like spread may well share a unit, and then their plain sum means something.
        self.factors_ = np.where((ratio > 1 / 3) & (ratio < 3), 1, ratio)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return X with the new columns. What cannot be computed is missing."""
        added = np.empty((len(X), len(self.operations_)))
        with np.errstate(all="ignore"):
            for i, operation in enumerate([np.add, np.subtract, np.multiply, np.divide]):
                at = self.operations_ == i
                right = X[:, self.right_[at]] * self.factors_[at]
                added[:, at] = operation(X[:, self.left_[at]], right)
        added[np.abs(added) > _LARGEST] = np.nan
        return np.hstack([X, added])
