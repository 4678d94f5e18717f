"""The "greedy" combiner: forward selection with replacement (Caruana et al., 2004)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from dstack.combine.base import ClassCombiner, ValueCombiner, chunks, shares

ROUNDS = 25
_TINY = 1e-15  # stands in for a probability of 0, whose loss could not be compared


class GreedyClassifier(ClassCombiner):
    """Average the probabilities of the models that were picked, each as often as it was.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
    """

    def __init__(self, n_models: int) -> None:
        self.n_models = n_models

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Pick by log loss."""
        Z, y, sample_weight = self._check_fit(Z, y, sample_weight)
        share = shares(sample_weight, len(y))

        def losses(counts: np.ndarray) -> np.ndarray:
            total = np.zeros(self.n_models)
            for rows in chunks(Z):
                sums = self._of_true_class(Z[rows], y[rows])
                sums += (sums @ counts)[:, None]
                np.maximum(sums, _TINY * (counts.sum() + 1), out=sums)
                total -= share[rows] @ np.log(sums, out=sums)
            return total + np.log(counts.sum() + 1)

        self.weights_ = _select(losses, self.n_models)
        return self

    def predict_proba(self, Z: Any) -> np.ndarray:
        """Return the weighted mean of the probabilities."""
        Z = self._check_predict(Z)
        means = np.hstack([self._by_model(Z[rows]) @ self.weights_ for rows in chunks(Z)])
        # Single-precision probabilities do not quite sum to 1, and metrics complain of that.
        return (means / means.sum(axis=0)).T.clip(0, 1)

    def _of_true_class(self, Z: np.ndarray, y: np.ndarray) -> np.ndarray:
        if len(self.classes_) == 2:
            distance = Z - (1.0 - y)[:, None]
            return np.abs(distance, out=distance)
        return self._by_model(Z)[y, np.arange(len(y))]


class GreedyRegressor(ValueCombiner):
    """Average the predictions of the models that were picked, each as often as it was.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
    """

    def __init__(self, n_models: int) -> None:
        self.n_models = n_models

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Pick by squared error."""
        Z, y, sample_weight = self._check_fit(Z, y, sample_weight)
        share = shares(sample_weight, len(y))
        # The error of any average follows from the products of the models' errors.
        gram = np.zeros((self.n_models, self.n_models))
        for rows in chunks(Z):
            errors = Z[rows] - y[rows, None]
            gram += (errors * share[rows, None]).T @ errors

        def losses(counts: np.ndarray) -> np.ndarray:
            summed = counts @ gram @ counts + 2 * gram @ counts + gram.diagonal()
            return summed / (counts.sum() + 1) ** 2

        self.weights_ = _select(losses, self.n_models)
        return self

    def predict(self, Z: Any) -> np.ndarray:
        """Return the weighted mean."""
        return self._check_predict(Z) @ self.weights_


def _select(losses: Callable[[np.ndarray], np.ndarray], n_models: int) -> np.ndarray:
    """Return the weights of the best round; `losses` scores one more pick of each model."""
    counts = np.zeros(n_models)
    best, least = counts, np.inf
    for _ in range(ROUNDS):
        loss = losses(counts)
        # Ties within rounding go to the first model, so that a twin is never run as well.
        slack = 1e-12 * abs(loss.min())
        pick = np.argmax(loss <= loss.min() + slack)
        counts[pick] += 1
        if loss[pick] < least - slack:
            best, least = counts / counts.sum(), loss[pick]
    return best
