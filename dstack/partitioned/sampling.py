"""Draw samples of rows that keep every class, from one table or from many partitions."""

from __future__ import annotations

import numpy as np

_TOLERANCE = 0.05
"""A sample needs no weights if each class's share is this close, relatively, to its true one."""


def shares(counts: np.ndarray, size: int, least: int = 1) -> np.ndarray:
    """Divide `size` rows among strata of these sizes, in proportion.

    Each stratum gets `least` rows, or all it has. Where `size` does not allow for that each gets
    fewer, but never none, even if the total is then more than `size`.
    """
    if counts.sum() <= size:
        return counts.copy()
    floor = np.minimum(counts, max(1, min(least, size // int(np.count_nonzero(counts)))))
    return floor + _apportion(counts - floor, max(0, size - int(floor.sum())), 0.5)


def class_weights(counts: np.ndarray, drawn: np.ndarray) -> np.ndarray | None:
    """Return the weights that give a sample's classes their true shares; None if they have them.

    A class that gets more rows than its share would otherwise look more likely than it is.
    """
    weights = (counts / counts.sum()) / (np.maximum(drawn, 1) / drawn.sum())
    return weights if (np.abs(weights[drawn > 0] - 1) > _TOLERANCE).any() else None


def quotas(counts: np.ndarray, size: int, rng: np.random.Generator, least: int = 1) -> np.ndarray:
    """Say how many rows to draw from each cell of `counts`, a table of partitions by strata."""
    totals = shares(counts.sum(axis=0), size, least)
    columns = [_apportion(c, n, rng.random()) for c, n in zip(counts.T, totals, strict=True)]
    return np.column_stack(columns)


def first_of_each(strata: np.ndarray, order: np.ndarray, quota: np.ndarray) -> np.ndarray:
    """Return, in ascending order, the first `quota[s]` rows in `order` of each stratum `s`."""
    of_rows = strata[order]
    return np.sort(order[ranks(of_rows) < quota[of_rows]])


def sample_rows(
    strata: np.ndarray, size: int, rng: np.random.Generator, least: int = 1
) -> np.ndarray:
    """Return the positions, ascending, of a stratified sample."""
    quota = shares(np.bincount(strata), size, least)
    return first_of_each(strata, rng.permutation(len(strata)), quota)


def ranks(strata: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of earlier rows in its stratum."""
    counts = np.bincount(strata)
    # NumPy sorts 16-bit integers by radix, several times as fast.
    order = np.argsort(strata.astype(np.min_scalar_type(len(counts))), kind="stable")
    found = np.empty(len(strata), dtype=np.intp)
    found[order] = np.arange(len(strata)) - np.repeat(np.cumsum(counts) - counts, counts)
    return found


def _apportion(counts: np.ndarray, size: int, phase: float) -> np.ndarray:
    """Divide `size` among cells in proportion to their `counts`, by systematic sampling.

    `phase`, from 0 to 1, decides which cells are rounded up.
    """
    total = max(1, int(counts.sum()))
    # Python's integers, since rows times rows can pass 2**63.
    totals = (np.cumsum(counts).astype(object) * int(size) + int(phase * total)) // total
    return np.diff(totals.astype(np.int64), prepend=0)
