"""Add what each number is like within a category, as learnt on a fold's training rows."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

_MOST_ROWS_TO_CHOOSE = 5_000
_MOST_COLUMNS = 40


class Aggregates(TransformerMixin, BaseEstimator):
    """Add a number's mean within a category, and the number's distance from that mean.

    The `size` pairs are those where the category explains most of the number. The target has no
    part in them.
    """

    def __init__(self, n_codes: int, size: int) -> None:
        self.n_codes = n_codes
        self.size = size

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        """Choose the pairs, and learn the means."""
        some = X[:: 1 + len(X) // _MOST_ROWS_TO_CHOOSE]
        numbers = pd.DataFrame(some[:, self.n_codes :][:, :_MOST_COLUMNS])
        numbers = numbers.loc[:, numbers.nunique() > 4]
        explained: dict[tuple[int, int], float] = {}
        for i in range(min(self.n_codes, _MOST_COLUMNS)):
            values = len(np.unique(some[:, i]))
            means = numbers.groupby(some[:, i]).transform("mean")
            # Each value of a category explains a little by chance.
            shares = means.var() / numbers.var() - values / len(some)
            explained |= {(i, self.n_codes + j): s for j, s in shares.items() if 0.01 < s < 0.95}
        self.means_ = []
        for i, j in sorted(explained, key=explained.__getitem__, reverse=True)[: self.size]:
            means = pd.Series(X[:, j]).groupby(X[:, i]).mean()
            self.means_.append((i, j, means.index.to_numpy(), means.to_numpy()))
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return X with two columns for each pair. They are missing for an unknown category."""
        blocks = [X]
        for i, j, codes, means in self.means_:
            places = np.minimum(np.searchsorted(codes, X[:, i]), len(codes) - 1)
            mean = np.where(codes[places] == X[:, i], means[places], np.nan)
            blocks.append(np.column_stack([mean, X[:, j] - mean]))
        return np.hstack(blocks)
