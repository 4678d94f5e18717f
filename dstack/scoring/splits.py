"""Splits for cross-validating level 2, made from level 1's so that groups and time order hold."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

Splits = list[tuple[np.ndarray, np.ndarray]]

MAX_SPLITS = 20
"""More splits than this, as in leave-one-out, cost more fits and add no information."""
_MERGED, _DEALT = 10, 5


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


def forward_order(folds: Splits) -> list[int] | None:
    """Return the folds' numbers from the earliest to the latest; None unless they go forward.

    They do if each learns only from rows before its own or, where the rows are not sorted by time,
    from none that the next fold holds out.
    """
    numbers = [i for i, (_, test) in enumerate(folds) if len(test)]
    if numbers and all(folds[i][0].max(initial=-1) < folds[i][1].min() for i in numbers):
        return sorted(numbers, key=lambda i: folds[i][1].min())
    pairs = list(itertools.pairwise(numbers))
    looks_ahead = any(np.isin(folds[later][1], folds[i][0]).any() for i, later in pairs)
    return numbers if pairs and not looks_ahead else None


def cross_fit_splits(
    tests: Sequence[np.ndarray],
    rows: np.ndarray,
    groups: np.ndarray | None = None,
    forward: Sequence[int] | None = None,
) -> Splits:
    """Return splits that predict each of the held-out `rows` once, as positions among them.

    A row belongs to the first fold that holds it out. With one fold or none, the rows are divided
    into five parts, by whole `groups` (a code for each of `rows`). Given the folds'
    `forward_order`, each learns from the earlier ones only, and the first is not predicted.
    """
    tests = [test for test in ([tests[i] for i in forward] if forward else tests) if len(test)]
    if len(tests) < 2:
        fold_of = _dealt(np.arange(len(rows)) if groups is None else groups, bool(forward))
    else:
        first = np.zeros(rows.max() + 1, dtype=np.intp)
        for fold in reversed(range(len(tests))):
            first[tests[fold]] = fold
        fold_of = np.unique(first[rows], return_inverse=True)[1]
    if (count := fold_of.max() + 1) > MAX_SPLITS:
        fold_of = fold_of * _MERGED // count
    splits = [
        (np.flatnonzero(fold_of < k if forward else fold_of != k), np.flatnonzero(fold_of == k))
        for k in range(fold_of.max() + 1)
    ]
    return [(train, test) for train, test in splits if len(train) and len(test)]


def _dealt(groups: np.ndarray, in_order: bool) -> np.ndarray:
    """Return each row's part, which is that of its group: at random, or by the group's start."""
    _, starts, codes = np.unique(groups, return_index=True, return_inverse=True)
    if in_order:
        return starts[codes] * _DEALT // len(groups)
    return np.random.default_rng(0).permutation(len(starts))[codes] % _DEALT
