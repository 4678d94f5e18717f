"""A linear combiner with a cautious non-linear correction: one of the candidates of "auto".

Linear weights cannot trust one model for large values and another for small ones. The correction
learns the linear combiner's residuals from its own prediction and from each model's distance to
it. It is the mean of a smooth and a rough learner, both shrunk towards no correction at all.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV

from dstack.combine.base import ValueCombiner, chunks, sample_rows

_MAX_ROWS = 10_000  # for the correction, which bounds its time
_MAX_LEAVES = 48  # so that the combiner does not grow with the rows


class CorrectedRegressor(ValueCombiner):
    """Predict by ridge regression, plus a learnt correction."""

    def __init__(self, n_models: int, random_state: int = 0) -> None:
        self.n_models = n_models
        self.random_state = random_state

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the linear combiner, then the correction to its residuals."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        # scikit-learn's default penalties, but in the target's unit and for weights of mean 1.
        scale = (y.var() or 1.0) * (1.0 if weight is None else weight.mean())
        self.linear_ = RidgeCV(scale * np.array([0.1, 1, 10])).fit(Z, y, weight)

        rows = sample_rows(len(y), weight, _MAX_ROWS, self.random_state)
        weight = None if weight is None else weight[rows] / weight[rows].mean()
        first = self.linear_.predict(Z[rows])
        views = _views(Z[rows], first)
        self.centre_, spread = views.mean(axis=0), views.std(axis=0)
        # If a model equals the prediction, the two differ only by rounding, which is not a signal.
        self.spread_ = np.maximum(spread, 1e-6 * spread.max() or 1.0)
        views = (views - self.centre_) / self.spread_

        # Trees stop splitting below an absolute variance, so the target's unit is taken out.
        self.unit_ = float(np.std(y[rows] - first)) or 1.0
        residuals = (y[rows] - first) / self.unit_
        self.smooth_ = RidgeCV(np.logspace(1, 5, 9)).fit(_curves(views), residuals, weight)
        self.rough_ = ExtraTreesRegressor(
            30,
            min_samples_leaf=5,
            max_features=0.5,
            max_leaf_nodes=_MAX_LEAVES,
            random_state=self.random_state,
        ).fit(views, residuals, weight)
        return self

    def predict(self, Z: Any) -> np.ndarray:
        """Return the corrected prediction."""
        Z = self._check_predict(Z)
        return np.concatenate([self._predict(Z[rows]) for rows in chunks(Z, cells=2**20)])

    def _predict(self, Z: np.ndarray) -> np.ndarray:
        first = self.linear_.predict(Z)
        views = (_views(Z, first) - self.centre_) / self.spread_
        # For a few rows, the forest's `predict` is ten times slower than calling its trees
        # directly.
        cells, trees = np.ascontiguousarray(views, np.float32), self.rough_.estimators_
        rough = sum(tree.tree_.predict(cells).ravel() for tree in trees) / len(trees)
        correction = (self.smooth_.predict(_curves(views)) + rough) / 2
        return first + self.unit_ * correction


def _views(Z: np.ndarray, first: np.ndarray) -> np.ndarray:
    return np.column_stack([first, Z - first[:, None]])


def _curves(views: np.ndarray) -> np.ndarray:
    """Let each model's weight vary with the prediction's size and the models' disagreement."""
    bent = np.tanh(views)
    size = bent[:, :1]
    disagreement = np.tanh(np.abs(views[:, 1:]).mean(axis=1, keepdims=True) - 0.8)  # E|N(0, 1)|
    return np.hstack([views, bent, size * views, size * bent, disagreement * bent])
