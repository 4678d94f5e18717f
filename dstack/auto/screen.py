"""Keep the few columns of a very wide table that matter, as found on a fold's training rows."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state

from dstack.engine.threads import current

_SHORTLIST = 120
_MOST_CELLS = 20_000_000
KEPT = 40


class Screen(TransformerMixin, BaseEstimator):
    """Keep the codes, and then the `KEPT` numbers that a quick LightGBM gains most by, in order.

    A first booster makes a shortlist. A second has fewer columns to be misled by, and also finds
    those that matter through interactions.
    """

    def __init__(self, n_codes: int, classify: bool, random_state: Any = None) -> None:
        self.n_codes = n_codes
        self.classify = classify
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Choose the columns."""
        rng = check_random_state(self.random_state)
        rows = rng.permutation(len(X))[: max(1_000, _MOST_CELLS // X.shape[1])]
        numbers, y = X[rows, self.n_codes :], np.asarray(y)[rows]
        if self.classify:
            commonest = np.argsort(-np.bincount(y := np.unique(y, return_inverse=True)[1]))
            targets = [y == label for label in commonest[: 1 if len(commonest) <= 2 else 5]]
        else:
            targets = [(y - y.mean()) / (y.std() or 1.0)]
        first = _gains(numbers, targets, rng, max_bin=7, feature_fraction=0.3, num_leaves=8)
        shortlist = np.argsort(-first, kind="stable")[:_SHORTLIST]
        gains = _gains(numbers[:, shortlist], targets, rng, max_bin=31, feature_fraction=0.7)
        kept = shortlist[np.argsort(-gains, kind="stable")[:KEPT]]
        self.columns_ = np.r_[np.arange(self.n_codes), self.n_codes + kept]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return the chosen columns."""
        return X[:, self.columns_]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def first_columns(X: np.ndarray, n: int) -> np.ndarray:
    """Return the first `n` columns."""
    return X[:, :n]


def _gains(
    X: np.ndarray, targets: list[np.ndarray], rng: np.random.RandomState, **settings: Any
) -> np.ndarray:
    """Return each column's total gain in a short boosting of each target."""
    import lightgbm

    settings = {
        "learning_rate": 0.1, "num_leaves": 16, "min_data_in_leaf": 10, "force_col_wise": True,
        "seed": rng.randint(2**31), "verbose": -1, "num_threads": current() or 0,
        "bin_construct_sample_cnt": 1_000,
    } | settings  # fmt: skip
    boosters = (
        lightgbm.train(settings, lightgbm.Dataset(X, y.astype(float)), 60 // len(targets) + 10)
        for y in targets
    )
    return np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)
