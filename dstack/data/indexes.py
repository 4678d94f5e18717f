"""Refuse rows that their index would pair differently than their positions do.

Rows are paired by position, as in scikit-learn. But Dask reorders rows where pandas does not:
`from_pandas` sorts by the index. Whether the index or the position is then meant cannot be known,
since either side may have had its index reset, so such input is refused and not aligned.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

_MODULUS = 2**64


class IndexDigest(NamedTuple):
    """Sums of the hashes of an index's labels, which can be taken a partition at a time."""

    length: int
    labels: int
    """The plain sum, which is the same in any order."""
    order: int
    """The sum with each hash multiplied by its position."""


def digest_index(value: Any) -> IndexDigest | None:
    """Return the digest of a pandas object's index, and None for any other value."""
    if not hasattr(value, "iloc"):
        return None
    import pandas as pd

    index = value.index
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        index = index.as_unit("ns")  # Parquet changes the unit, and the hashes depend on it.
    hashes = pd.util.hash_pandas_object(index).to_numpy()
    positions = np.arange(len(hashes), dtype=np.uint64)
    return IndexDigest(len(hashes), int(hashes.sum()), int((hashes * positions).sum()))


def join_digests(pieces: Iterable[IndexDigest | None]) -> IndexDigest | None:
    """Return the digest of the index that these pieces make, end to end."""
    length = labels = order = 0
    for piece in pieces:
        if piece is None:
            return None
        labels, order = labels + piece.labels, order + piece.order + length * piece.labels
        length += piece.length
    return IndexDigest(length, labels % _MODULUS, order % _MODULUS)


def check_order(digests: Mapping[str, IndexDigest | None], lazy: Collection[str]) -> None:
    """Raise if a `lazy` input has the index labels of another input in a different order."""
    indexed = {name: digest for name, digest in digests.items() if digest is not None}
    for (a, first), (b, second) in itertools.combinations(indexed.items(), 2):
        if (a in lazy or b in lazy) and first[:2] == second[:2] and first != second:
            raise ValueError(
                f"{a} and {b} have the same index in different orders, and rows are paired by "
                "position. dd.from_pandas sorts by the index: give it sort=False, or take X, y, "
                "groups and weights as columns of one Dask DataFrame. If the positions are right "
                f"as they are, pass {b} as an array, which has no index."
            )
