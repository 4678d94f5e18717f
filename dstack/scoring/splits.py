"""Splits for cross-validating level 2, made from level 1's so that groups and time order hold."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

Splits = list[tuple[np.ndarray, np.ndarray]]

MAX_SPLITS = 20
"""More splits than these, as of leave-one-out, cost fits and tell no more."""
_MERGED = 10


def fewer_splits(splits: Splits, n: int) -> Splits:
    """Return at most `MAX_SPLITS` splits of `n` rows.

    Neighbouring splits are merged: the test rows of any, and the training rows of all. Where test
    rows overlap, that could leave nothing to learn from, so some of the splits are taken instead.
    """
    if len(splits) <= MAX_SPLITS:
        return splits
    if np.bincount(np.concatenate([test for _, test in splits])).max() > 1:
        return [splits[i] for i in np.linspace(0, len(splits) - 1, MAX_SPLITS).astype(int)]
    merged = []
    for run in np.array_split(np.arange(len(splits)), _MERGED):
        common = np.ones(n, dtype=bool)
        for i in run:
            common &= np.bincount(splits[i][0], minlength=n) > 0
        merged.append((np.flatnonzero(common), np.concatenate([splits[i][1] for i in run])))
    return merged


def cross_fit_splits(tests: Sequence[np.ndarray], rows: np.ndarray) -> Splits:
    """Return splits that predict each of the held-out `rows` once, as positions among them.

    A row belongs to the first fold that holds it out. If the folds run in time order, each learns
    from the earlier ones only, and the first is not predicted. With one fold or none, the rows are
    dealt into five.
    """
    tests = [test for test in tests if len(test)]
    if len(tests) < 2:
        fold_of = np.random.default_rng(0).permutation(len(rows)) % 5
    else:
        first = np.zeros(rows.max() + 1, dtype=np.intp)
        for fold in reversed(range(len(tests))):
            first[tests[fold]] = fold
        fold_of = np.unique(first[rows], return_inverse=True)[1]
    if (count := fold_of.max() + 1) > MAX_SPLITS:
        fold_of = fold_of * _MERGED // count
    # Folds in time order never hold out the first rows, and then go forward.
    forward = len(tests) > 1 and rows[0] > 0 and (np.diff(fold_of) >= 0).all()
    splits = [
        (np.flatnonzero(fold_of < k if forward else fold_of != k), np.flatnonzero(fold_of == k))
        for k in range(fold_of.max() + 1)
    ]
    return [(train, test) for train, test in splits if len(train)]
