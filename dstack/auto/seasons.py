"""Hide the seasons that a fold's training rows have not seen come round again."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

# The parts of a date that repeat, by their place after its count of days, with their periods.
_PERIODS = {1: 365, 2: 365, 3: 31}
_LEAST_PERIODS = 1.25


class Seasons(TransformerMixin, BaseEstimator):
    """Set the day of the year, the month and its day to 0, until the rows span over their period.

    Before that they only mirror the time. A model would learn the drift from them, and then jump
    when they start again.
    """

    def __init__(self, days: int) -> None:
        self.days = days

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        """Measure the span of the column `days`."""
        known = X[~np.isnan(X[:, self.days]), self.days]
        span = np.ptp(known) if len(known) else 0
        self.hidden_ = [
            self.days + i for i, days in _PERIODS.items() if span < _LEAST_PERIODS * days
        ]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return a copy of X without the unseen seasons."""
        X = X.copy()
        X[:, self.hidden_] = 0
        return X
