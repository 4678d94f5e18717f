"""The "greedy" combiner: forward selection with replacement (Caruana et al., 2004)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from dstack.combine.base import ClassCombiner, ValueCombiner, chunks, sample_rows, shares
from dstack.scoring.losses import Loss, row_losses
from dstack.scoring.metric import Metric

ROUNDS = 25
_TINY = 1e-15  # replaces a probability of 0, whose loss could not be compared
_MAX_SCORED_ROWS = 20_000  # a scorer is called for each model in each round

Losses = Callable[[np.ndarray], np.ndarray]
"""Given how often each model was picked, returns the loss after one more pick of each."""


class GreedyClassifier(ClassCombiner):
    """Average the probabilities of the models that were picked, each as often as it was.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
    """

    def __init__(self, n_models: int, metric: Metric | None = None) -> None:
        self.n_models = n_models
        self.metric = metric

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Pick by the metric, or by log loss."""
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

        def by_model(Z: np.ndarray) -> np.ndarray:
            proba = self._by_model(Z).T
            return proba / proba.sum(axis=2, keepdims=True).clip(_TINY)

        metric = self._own_metric()
        by = losses if metric is None else _by_scorer(metric, by_model, Z, y, sample_weight)
        self.weights_ = _select(by, self.n_models)
        self._release_metric()
        return self

    def predict_proba(self, Z: Any) -> np.ndarray:
        """Return the weighted mean of the probabilities."""
        Z = self._check_predict(Z)
        means = np.hstack([self._by_model(Z[rows]) @ self.weights_ for rows in chunks(Z)])
        # Single-precision probabilities do not sum to exactly 1, and metrics warn about that.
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

    def __init__(self, n_models: int, metric: Metric | None = None) -> None:
        self.n_models = n_models
        self.metric = metric

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Pick by the metric, or by squared error."""
        Z, y, sample_weight = self._check_fit(Z, y, sample_weight)
        share, metric = shares(sample_weight, len(y)), self._own_metric()
        if metric is None:
            losses = _by_squared_error(Z, y, share)
        elif metric.loss is not None:
            losses = _by_row_losses(metric.loss, Z, y, share)
        else:
            losses = _by_scorer(metric, np.transpose, Z, y, sample_weight)
        self.weights_ = _select(losses, self.n_models)
        self._release_metric()
        return self

    def predict(self, Z: Any) -> np.ndarray:
        """Return the weighted mean."""
        return self._floored(self._check_predict(Z) @ self.weights_)


def _by_squared_error(Z: np.ndarray, y: np.ndarray, share: np.ndarray) -> Losses:
    # The error of any average follows from the products of the models' errors.
    gram = np.zeros((Z.shape[1], Z.shape[1]))
    for rows in chunks(Z):
        errors = Z[rows] - y[rows, None]
        gram += (errors * share[rows, None]).T @ errors

    def losses(counts: np.ndarray) -> np.ndarray:
        summed = counts @ gram @ counts + 2 * gram @ counts + gram.diagonal()
        return summed / (counts.sum() + 1) ** 2

    return losses


def _by_row_losses(loss: Loss, Z: np.ndarray, y: np.ndarray, share: np.ndarray) -> Losses:
    def losses(counts: np.ndarray) -> np.ndarray:
        total = np.zeros(len(counts))
        for rows in chunks(Z):
            means = (Z[rows] + (Z[rows] @ counts)[:, None]) / (counts.sum() + 1)
            total += share[rows] @ row_losses(loss, means, y[rows, None])
        return total

    return losses


def _by_scorer(
    metric: Metric,
    by_model: Callable[[np.ndarray], np.ndarray],
    Z: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray | None,
) -> Losses:
    """Call the scorer itself, on a sample. `by_model` turns Z into one output per model."""
    rows = sample_rows(len(y), weight, _MAX_SCORED_ROWS, seed=0)
    outputs, y, weight = by_model(Z[rows]), y[rows], None if weight is None else weight[rows]

    def losses(counts: np.ndarray) -> np.ndarray:
        picked = np.tensordot(counts, outputs, 1)
        means = ((picked + output) / (counts.sum() + 1) for output in outputs)
        found = np.array([metric.loss_of(mean, y, weight) for mean in means])
        if np.isposinf(found).all():
            raise ValueError(
                f'"greedy" cannot select by scoring={metric.name!r}, which is undefined for every '
                f"model on the {len(y)} held-out rows."
            )
        return found

    return losses


def _select(losses: Losses, n_models: int) -> np.ndarray:
    """Return the weights of the best round."""
    counts = np.zeros(n_models)
    best, least = counts, np.inf
    for _ in range(ROUNDS):
        loss = losses(counts)
        # Ties within rounding go to the first model, so that a duplicate model is never run as
        # well.
        slack = 1e-12 * abs(loss.min())
        pick = np.argmax(loss <= loss.min() + slack)
        counts[pick] += 1
        if loss[pick] < least - slack:
            best, least = counts / counts.sum(), loss[pick]
    return best
