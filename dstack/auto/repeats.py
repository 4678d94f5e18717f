"""Find rows that are copies of each other, and make folds that keep them together.

A copy in the training rows gives a held-out row's target away. But rows of a few categories are
equal by chance, and new rows will equal them too. Keeping those together would hide each
combination from the fold that must predict it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator

_MOST_OF_TABLE = 0.1  # a row that is more of the table than this is an ordinary kind of row
_MANY = 10  # equal rows
_LEAST_AGREEMENT = 0.7
_LEAST_NEAR_COPIES = 0.01  # of the rows


def equal_by_chance(X: pd.DataFrame, y: np.ndarray | None) -> np.ndarray | None:
    """Return None if a table has no copies; else the hashes of equal rows that are not copies.

    Equal rows are copies if there are over twice as many as the columns' own frequencies give,
    and they have the same target or the same values in two measured columns.
    """
    kind, hashes = pd.factorize(_hashes(X))
    sizes = np.bincount(kind)
    typical = np.median(sizes)
    if sizes.max() == 1 or typical >= max(_MANY, np.sqrt(len(sizes))):
        return None
    distinct = X.iloc[np.unique(kind, return_index=True)[1]]
    expected = _expected_equals(distinct, sizes)
    unlikely = (expected < 1) & ((sizes <= _MOST_OF_TABLE * len(X)) | (sizes < _MANY))
    if (sizes * (sizes - 1 - 2 * expected))[unlikely].sum() <= 0:
        return None
    if y is not None:
        codes = pd.factorize(np.ravel(y))[0]
        agree = _have_one_target(kind, codes)
        unlikely &= agree | (sizes < _MANY)
        repeated = unlikely & (sizes > 1)
        if not repeated.any():
            return None
        agreement = _beyond_chance(agree[repeated], sizes[repeated], np.bincount(codes) / len(X))
        if agreement < _LEAST_AGREEMENT and _measured_columns(distinct[repeated], distinct) < 2:
            return None
    # Where most rows are copies, those with common values are copies too.
    copies = unlikely | (sizes < _MANY)
    return np.asarray(hashes[~copies])


def differing_column(X: pd.DataFrame, y: np.ndarray | None) -> str | None:
    """Return a column in which copies of a row differ, such as the time of an export, if any.

    Rows that are not quite equal need stronger proof: both the same target and the same values in
    two measured columns.
    """
    if y is None or X.shape[1] < 3:
        return None
    # Two rows that differ in one column are equal in the odd columns, or in the even ones.
    near = np.any([pd.Index(_hashes(X.iloc[:, i::2])).duplicated(False) for i in (0, 1)], axis=0)
    if not near.any() or (X.select_dtypes("number").nunique() > _MANY).sum() < 2:
        return None
    rows, codes = X[near], pd.factorize(np.ravel(y))[0]
    # With a hash that is a sum over the columns, leaving one out is a subtraction.
    factors = np.random.default_rng(0).integers(2**63, size=X.shape[1], dtype=np.uint64) | 1
    terms = {name: _hashes(rows[[name]]) * f for name, f in zip(rows, factors, strict=True)}
    total: Any = sum(terms.values())
    kinds = {name: len(pd.unique(total - term)) for name, term in terms.items()}
    name = min(kinds, key=kinds.__getitem__)
    if len(pd.unique(total)) - kinds[name] < _LEAST_NEAR_COPIES * len(X):
        return None
    rest = X.drop(columns=name)
    kind = pd.factorize(_hashes(rest))[0]
    sizes, distinct = np.bincount(kind), rest.iloc[np.unique(kind, return_index=True)[1]]
    agree, repeated = _have_one_target(kind, codes), sizes > 1
    agreement = _beyond_chance(agree[repeated], sizes[repeated], np.bincount(codes) / len(X))
    proven = agreement >= _LEAST_AGREEMENT and _measured_columns(distinct[repeated], distinct) >= 2
    return str(name) if proven else None


def copy_groups(X: pd.DataFrame, apart: np.ndarray, partition_info: Any = None) -> pd.Series:
    """Label the rows so that equal ones share a label, unless their hash is in `apart`."""
    hashes = _hashes(X)
    return row_groups(X, partition_info).where(np.isin(hashes, apart), hashes.view("int64"))


def row_groups(X: pd.DataFrame, partition_info: Any = None) -> pd.Series:
    """Give each row of a table, or of a partition, a random label of its own."""
    part = 0 if partition_info is None else partition_info["number"]
    places = pd.DataFrame({"row": np.arange(len(X)), "part": part})
    return pd.Series(_hashes(places).view("int64"), X.index)


class CopyFolds(BaseCrossValidator):
    """Shuffled folds that keep each group whole, for many small groups of one class each.

    scikit-learn's `StratifiedGroupKFold` loops over the groups, which here are most of the rows.
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, n_splits: int, stratify: bool, random_state: int) -> None:
        self.n_splits = n_splits
        self.stratify = stratify
        self.random_state = random_state

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """Yield the positions of each fold's training rows and test rows."""
        group = pd.factorize(np.asarray(groups))[0]
        first, sizes = np.unique(group, return_index=True, return_counts=True)[1:]
        labels = np.asarray(y)[first] if self.stratify else np.zeros(len(first))
        shuffled = np.random.default_rng(self.random_state).permutation(len(first))
        # The groups are dealt to the folds in turn, by class and then by size.
        fold = (np.lexsort((shuffled, sizes, labels)).argsort() % self.n_splits)[group]
        for i in range(self.n_splits):
            yield np.flatnonzero(fold != i), np.flatnonzero(fold == i)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits


def _hashes(X: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(X, index=False).to_numpy()


def _have_one_target(kind: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return pd.Series(codes).groupby(kind).nunique().to_numpy() == 1


def _expected_equals(distinct: pd.DataFrame, sizes: np.ndarray) -> np.ndarray:
    """Return how many other rows would equal each distinct row if the columns were independent."""
    others = sizes.sum() - sizes
    expected = others.astype(float)
    for _, values in distinct.items():
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        expected *= (np.bincount(codes, sizes)[codes] - sizes) / others
    return expected


def _beyond_chance(agree: np.ndarray, sizes: np.ndarray, shares: np.ndarray) -> float:
    """Return 1 if every set of equal rows has one target, and about 0 if chance decides that."""
    each, counts = np.unique(sizes, return_counts=True)
    chance = np.average([(shares**size).sum() for size in each], weights=counts)
    return float((agree.mean() - chance) / max(1 - chance, 1e-9))


def _measured_columns(repeated: pd.DataFrame, distinct: pd.DataFrame) -> int:
    """Count the columns of numbers that are so fine that most repeated rows have their own."""
    numbers = distinct.select_dtypes("number")
    own = (repeated[name].map(numbers[name].value_counts()) == 1 for name in numbers)
    return sum(each.mean() > 0.5 for each in own)
