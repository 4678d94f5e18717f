"""Choose the training rows that tell a booster when to stop."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np


def validation_splits(
    counted: np.ndarray,
    n_splits: int,
    fraction: float,
    rng: np.random.RandomState,
    *,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    time_ordered: bool = False,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows to learn from and to stop on, for up to `n_splits` disjoint validation sets.

    Only rows that are `counted` are stopped on. In time order, each set comes before the last,
    and none is followed by its own training rows. The sets end when no row can be spared.
    """
    left, total = np.flatnonzero(counted), counted.sum()
    usable = np.ones(len(counted), dtype=bool)
    for _ in range(n_splits):
        if len(left) < 2:
            return
        held = validation_mask(
            len(left),
            fraction * (total / len(left)),
            rng,
            labels=_codes(labels, left),
            groups=_codes(groups, left),
            time_ordered=time_ordered,
        )
        if not held.any():
            return
        valid, left = left[held], left[~held]
        train = usable.copy()
        train[valid] = False
        yield np.flatnonzero(train), valid
        usable = train if time_ordered else usable


def _codes(values: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if values is None else np.unique(values[rows], return_inverse=True)[1]


def validation_mask(
    n: int,
    fraction: float,
    rng: np.random.RandomState,
    *,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    time_ordered: bool = False,
) -> np.ndarray:
    """Mark about `fraction` of `n` rows, leaving some of every class to learn from.

    `labels` and `groups` are codes from 0. The mask is empty where no row can be spared.
    """
    wanted = min(max(round(fraction * n), 1), n - 1)
    if time_ordered:
        held = np.arange(n) >= _cut(n, n - wanted, groups)
    elif groups is not None:
        held = _whole_groups(groups, wanted, rng)
    else:
        order = rng.permutation(n)
        if labels is not None:
            # Even steps through rows sorted by class take each class in proportion.
            order = order[np.argsort(labels[order], kind="stable")]
        held = np.zeros(n, dtype=bool)
        held[order[((np.arange(wanted) + 0.5) * n / max(wanted, 1)).astype(int)]] = True
    if labels is not None:
        for label in np.setdiff1d(labels, labels[~held]):
            first = np.argmax(labels == label)
            held[first if groups is None else groups == groups[first]] = False
    return held


def _cut(n: int, ideal: int, groups: np.ndarray | None) -> int:
    """Return the first of the latest rows, moved to a boundary between groups if one is near.

    Groups that span the whole period have no such boundary. Time order then takes priority, as it
    does in the folds themselves.
    """
    if groups is None:
        return ideal
    ends = np.zeros(groups.max() + 1, dtype=np.intp)
    np.maximum.at(ends, groups, np.arange(n))
    boundaries = np.flatnonzero(np.maximum.accumulate(ends[groups]) == np.arange(n))[:-1] + 1
    boundaries = boundaries[boundaries >= ideal / 2]
    return int(boundaries[np.abs(boundaries - ideal).argmin()]) if boundaries.size else ideal


def _whole_groups(groups: np.ndarray, wanted: int, rng: np.random.RandomState) -> np.ndarray:
    sizes = np.bincount(groups)
    order = rng.permutation(len(sizes))
    # Groups far larger than the share wanted go last, smallest first: they are for learning.
    order = order[np.argsort(np.maximum(sizes[order], 2 * wanted), kind="stable")][:-1]
    count = np.abs(np.cumsum(sizes[order]) - wanted).argmin() + 1 if order.size else 0
    return np.isin(groups, order[:count])
