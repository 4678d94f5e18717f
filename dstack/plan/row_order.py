"""Tell whether the order of the rows carries information, as it does in a sorted table.

Folds, partitions and a forest's bags are interchangeable only if each is like a random sample of
the rows. These tests look for the opposite. A false alarm costs time, and never accuracy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from dstack.data.rows import n_rows, take

_CHANCE = 1e-4
"""How often shuffled rows may raise a false alarm."""
_EXPLAINED = 0.05
"""Blocks differ if they explain more than this share of a column's variance."""
_CORRELATION = 0.1
_REPEATED = 0.05
_BLOCK_ROWS, _PAIRS, _CHUNK_ROWS = 256, 4_000, 10_000
_MOST_COLUMNS, _SPARSE_COLUMNS = 512, 32


class Moments(NamedTuple):
    """For each column of a block of rows: its known values' count, mean and squared deviations."""

    known: np.ndarray
    mean: np.ndarray
    squares: np.ndarray


def moments(X: Any, rows: np.ndarray | None = None) -> Moments:
    """Describe X, or these rows of it, from a small sample."""
    n = n_rows(X) if rows is None else len(rows)
    chosen = np.random.default_rng(0).choice(n, min(n, _BLOCK_ROWS), replace=False)
    values = _as_numbers(take(X, np.sort(chosen if rows is None else rows[chosen])))
    known = np.isfinite(values).sum(axis=0)
    mean = np.nansum(values, axis=0) / np.maximum(known, 1)
    return Moments(known, mean, np.nansum((values - mean) ** 2, axis=0))


def blocks_differ(blocks: Sequence[Moments]) -> bool:
    """Whether some column differs between the blocks, by an analysis of variance."""
    known, means, squares = (np.array(each) for each in zip(*blocks, strict=True))
    total, k = np.maximum(known.sum(axis=0), 1), np.count_nonzero(known, axis=0)
    mean = (known * means).sum(axis=0) / total
    between, within = (known * (means - mean) ** 2).sum(axis=0), squares.sum(axis=0)
    # The means of a constant column differ by rounding alone.
    usable = (k > 1) & (total > k) & (between > total * (1e-13 * mean) ** 2)
    between, within, across, inside = (v[usable] for v in (between, within, k - 1, total - k))
    noise = within / inside
    chance = special.fdtrc(across, inside, between / across / np.maximum(noise, 1e-30 * between))
    explained = (between - across * noise) / (between + within + noise)
    return bool(((chance < _CHANCE / max(1, len(chance))) & (explained > _EXPLAINED)).any())


def class_shares_differ(counts: np.ndarray) -> bool:
    """Whether some class is spread unevenly, given a table of counts: blocks by classes."""
    totals, freedom = counts.sum(axis=0), len(counts) - 1
    expected = np.outer(counts.sum(axis=1) / totals.sum(), np.maximum(totals, 1))
    distance = ((counts - expected) ** 2 / expected).sum(axis=0)
    chance = special.chdtrc(max(1, freedom), distance)
    uneven = (chance < _CHANCE / len(totals)) & (distance - freedom > _EXPLAINED * totals)
    return bool((uneven & (totals > 1)).any())


def folds_differ(X: Any, y: np.ndarray, tests: Sequence[np.ndarray]) -> bool:
    """Whether the folds hold out different kinds of row, as unshuffled folds of sorted rows do."""
    return any(blocks_differ([moments(each, test) for test in tests]) for each in (y, X))


def neighbours_are_related(X: Any, y: np.ndarray, strata: np.ndarray) -> bool:
    """Whether a row is more like the next row of its class than like the others of its class."""
    order = np.argsort(strata, kind="stable")
    pairs = np.flatnonzero(np.diff(strata[order]) == 0)
    pairs = np.random.default_rng(0).choice(pairs, min(len(pairs), _PAIRS), replace=False)
    rows = np.r_[order[pairs], order[pairs + 1]]
    values = np.hstack([_as_numbers(take(each, rows)) for each in (X, y)])
    for stratum in np.unique(strata[rows]):
        own = values[strata[rows] == stratum]
        # Taking a known value off first leaves a constant column at exactly 0.
        own -= np.fmax.reduce(own, axis=0)
        mean = np.nansum(own, axis=0) / np.maximum(np.isfinite(own).sum(axis=0), 1)
        values[strata[rows] == stratum] = np.nan_to_num(own - mean)
    first, second = np.split(values, 2)
    products = first * second
    total, size = products.sum(axis=0), (values**2).sum(axis=0) / 2
    # The products' own spread allows for columns in which a few rows hold all the variance.
    errors = -special.ndtri(_CHANCE / values.shape[1]) * np.sqrt((products**2).sum(axis=0))
    return bool(((total > _CORRELATION * size) & (total > errors)).any())


def rows_repeat(X: Any, y: np.ndarray) -> bool:
    """Whether more than a few rows are copies of others, target included."""
    keys = []
    for start in range(0, len(y), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        values = np.hstack([_as_numbers(take(each, rows)) for each in (X, y)])
        factors = np.random.default_rng(0).normal(size=values.shape[1])
        keys.append((np.nan_to_num(values, nan=np.pi) * factors).sum(axis=1))
    return len(np.unique(np.concatenate(keys))) < (1 - _REPEATED) * len(y)


def _as_numbers(X: Any) -> np.ndarray:
    """Return any rows as a narrow matrix, with NaN for missing values.

    Text is hashed. Long tails are shortened, since they would hide the order of the other values.
    """
    if sparse.issparse(X):
        X, width = sparse.coo_array(X), _SPARSE_COLUMNS
        cells = X.row.astype(np.intp) * width + X.col % width
        values = np.bincount(cells, X.data * np.sin(X.col + 1), X.shape[0] * width)
        values = values.reshape(X.shape[0], width)
    else:
        if not hasattr(X, "iloc"):
            X = np.asarray(X, dtype=object if isinstance(X, list) else None)
            X = X.reshape(len(X), int(np.prod(X.shape[1:])))
        if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
            values = X[:, :: _stride(X)].astype(float)
        else:
            import pandas as pd

            frame = pd.DataFrame(X)
            frame = frame.iloc[:, :: _stride(frame)].infer_objects()
            columns = [_column_as_numbers(column) for _, column in frame.items()]
            values = np.array(columns, dtype=float).reshape(len(columns), len(frame)).T
    return np.arcsinh(np.where(np.isfinite(values), values, np.nan))


def _stride(X: Any) -> int:
    return max(1, -(-X.shape[1] // _MOST_COLUMNS))


def _column_as_numbers(column: Any) -> np.ndarray:
    import pandas as pd

    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind in "mM":
        # On this scale no date is in a long tail.
        return np.where(column.isna(), np.nan, pd.to_numeric(column).to_numpy(float) / 2.0**63)
    return pd.util.hash_pandas_object(column.astype(str), index=False).to_numpy() / 2.0**64
