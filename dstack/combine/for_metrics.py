"""The candidates of "auto" for regression metrics other than squared error."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from sklearn.base import clone

from dstack.combine.base import ValueCombiner, sample_rows, shares
from dstack.combine.corrected import CorrectedRegressor
from dstack.combine.pool import PoolRegressor
from dstack.scoring.losses import inverse_sizes
from dstack.scoring.metric import Metric

_REWEIGHTINGS = 12
_MAX_TUNING_ROWS, _MAX_SCORER_CALLS = 20_000, 60


class MedianRegressor(PoolRegressor):
    """The pool, fitted by absolute error or, if `relative`, by absolute percentage error."""

    def __init__(self, n_models: int, relative: bool = False) -> None:
        self.n_models = n_models
        self.relative = relative

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Repeat least squares, weighting each row by one over its last error."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        weight = own = _row_weights(y, weight, self.relative)
        for _ in range(_REWEIGHTINGS):
            super().fit(Z, y, own)
            errors = y - self.predict(Z)
            own = weight * inverse_sizes(errors, least=0.05)
        self.intercept_ += _median(errors, weight)
        return self


class CorrectedMedianRegressor(CorrectedRegressor):
    """The corrected combiner, by absolute error or, if `relative`, by absolute percentage error."""

    def __init__(self, n_models: int, random_state: int = 0, relative: bool = False) -> None:
        self.n_models = n_models
        self.random_state = random_state
        self.relative = relative

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit with less weight on the rows with large errors, then move to the median error."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        errors = y - MedianRegressor(self.n_models, self.relative).fit(Z, y, weight).predict(Z)
        weight = _row_weights(y, weight, self.relative)
        super().fit(Z, y, weight * inverse_sizes(errors, least=1))
        self.shift_ = _median(y - super().predict(Z), weight)
        return self

    def predict(self, Z: Any) -> np.ndarray:
        """Return the corrected median."""
        return super().predict(Z) + self.shift_


class LogRegressor(ValueCombiner):
    """Another combiner, fitted on log(1 + value). Predictions are raised to the smallest target."""

    def __init__(self, n_models: int, combiner: ValueCombiner) -> None:
        self.n_models = n_models
        self.combiner = combiner

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the squared logarithmic error."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        self.least_ = float(y.min())
        self.combiner_ = clone(self.combiner).fit(self._logs(Z), np.log1p(y), weight)
        return self

    @property
    def weights_(self) -> np.ndarray:
        return self.combiner_.weights_

    def predict(self, Z: Any) -> np.ndarray:
        """Return the prediction, on the target's own scale."""
        return np.expm1(self.combiner_.predict(self._logs(self._check_predict(Z))))

    def _logs(self, Z: np.ndarray) -> np.ndarray:
        return np.log1p(np.maximum(Z, self.least_))


class TunedRegressor(PoolRegressor):
    """The pool, scaled and shifted to the best score: for a quantile, say, or a one-sided cost."""

    def __init__(self, n_models: int, metric: Metric | None = None) -> None:
        self.n_models = n_models
        self.metric = metric

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit by squared error, then search the two numbers by the metric."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        super().fit(Z, y, weight)
        rows, metric = sample_rows(len(y), weight, _MAX_TUNING_ROWS, seed=0), self.metric
        assert metric is not None
        first, y, weight = self.predict(Z[rows]), y[rows], None if weight is None else weight[rows]
        centre, unit = first.mean(), np.std(y - first)

        def loss(point: np.ndarray) -> float:
            moved = centre + np.exp(point[0]) * (first - centre) + unit * point[1]
            return min(metric.loss_of(moved, y, weight), 1e300)

        options = {"maxfev": _MAX_SCORER_CALLS, "initial_simplex": [[0, 0], [0.1, 0], [0, 0.5]]}
        log_scale, shift = minimize(loss, [0, 0], method="Nelder-Mead", options=options).x
        self.weights_ = np.exp(log_scale) * self.weights_
        self.intercept_ = centre + np.exp(log_scale) * (self.intercept_ - centre) + unit * shift
        self.metric = None
        return self


def _row_weights(y: np.ndarray, weight: np.ndarray | None, relative: bool) -> np.ndarray:
    return shares(weight, len(y)) * (inverse_sizes(y) if relative else 1)


def _median(values: np.ndarray, weight: np.ndarray) -> float:
    order = np.argsort(values)
    below = np.cumsum(weight[order])
    return float(values[order[np.searchsorted(below, below[-1] / 2)]])
