"""Prediction intervals from held-out errors: normalised conformal prediction.

A small model says how large a row's error tends to be, from the prediction and from how far the
base models disagree. The held-out errors, divided by that size, give the quantile to multiply by.
"""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from sklearn.linear_model import GammaRegressor

_KNOTS = (0.02, 0.25, 0.5, 0.75, 0.98)  # quantiles of the prediction
_PENALTY = 3.0  # in rows: few rows give a nearly constant width
_LEVELS = 200  # the quantiles kept, however many rows there were


class Intervals:
    """The half-widths of intervals, learnt from a stack's held-out `predicted` values.

    `columns` has each base model's held-out predictions of the same rows.
    """

    def __init__(
        self, predicted: np.ndarray, columns: np.ndarray, y: np.ndarray, weight: np.ndarray | None
    ) -> None:
        weight = np.ones(len(y)) if weight is None else weight / weight.mean()
        errors = np.abs(y - predicted)
        self.n_rows = len(y)
        self.unit = float(np.average(errors, weights=weight))
        self.least = 0.0 if y.min() >= 0 else -np.inf
        self.knots = np.unique(np.quantile(predicted, _KNOTS))
        self.spreads = np.quantile(columns.std(axis=1), [0.02, 0.5]) + 1e-3 * self.unit
        self.coef, self.intercept = np.zeros(len(self.knots) + 1), 0.0
        if self.unit:
            model = GammaRegressor(alpha=_PENALTY / len(y), solver="newton-cholesky")
            model.fit(self._features(predicted, columns), errors / self.unit + 0.01, weight)
            self.coef, self.intercept = model.coef_, float(model.intercept_)

        scores = errors / self._sizes(predicted, columns)
        order = np.argsort(scores)
        # A new row is one more among these, so k of n errors cover k / (n + 1) of new rows.
        covered = np.cumsum(weight[order]) / (len(y) + 1)
        # Counted from the largest error, so that high levels are kept the most finely.
        kept = np.unique(len(y) - np.geomspace(1, len(y), _LEVELS).round().astype(int))
        self.levels, self.scores = covered[kept], scores[order][kept]

    def around(self, predicted: np.ndarray, columns: np.ndarray, level: float) -> np.ndarray:
        """Return a low and a high end for each prediction."""
        reach = np.interp(level, self.levels, self.scores) * self._sizes(predicted, columns)
        # A negative prediction means a row unlike the training rows, whose target may be negative.
        floor = np.where(predicted >= self.least, self.least, -np.inf)
        return np.column_stack([np.maximum(predicted - reach, floor), predicted + reach])

    def check_level(self, level: Any) -> None:
        """Refuse a level that is not between 0 and 1, or that needs more held-out errors."""
        if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
            raise ValueError(
                f"confidence_level must be a number between 0 and 1, such as 0.9; got {level!r}."
            )
        if float(level) > (most := self.n_rows / (self.n_rows + 1)):
            raise ValueError(
                f"confidence_level={level} needs more held-out rows. This stack has {self.n_rows}, "
                f"which allow a level of at most {np.floor(most * 1e6) / 1e6:g}."
            )

    def _sizes(self, predicted: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if not self.unit:
            return np.ones(len(predicted))
        return self.unit * np.exp(self._features(predicted, columns) @ self.coef + self.intercept)

    def _features(self, predicted: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return a piecewise linear basis of the prediction, and the log of the disagreement."""
        basis = [np.interp(predicted, self.knots, peak) for peak in np.eye(len(self.knots))]
        least, usual = self.spreads
        return np.column_stack([*basis, np.log(np.maximum(columns.std(axis=1), least) / usual)])
