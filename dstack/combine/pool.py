"""The "pool" combiner: one weight per model, none negative.

Both problems are convex and have about as many unknowns as models, so each pass over the rows
gathers a small quadratic, which is then minimised exactly. Least squares takes one such step;
log loss takes a few, as Newton's method. A weight at its bound is exactly zero.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

from dstack.combine.base import ClassCombiner, ValueCombiner, chunks, sample_rows, shares
from dstack.engine.warnings import warn

FLOOR = 1e-4
"""A model's probabilities are raised to at least this."""
RIDGE = 1e-6
"""Keeps the weights finite with a perfect model or an absent class, and unique with duplicates."""
_MAX_STEPS, _MAX_HALVINGS, _TOLERANCE = 100, 40, 1e-12
_WARM_CELLS = 2_000_000

Quadratic = tuple[float, np.ndarray, np.ndarray]
"""A function's value, gradient and Hessian at a point."""


class PoolClassifier(ClassCombiner):
    """Predict softmax(sum of weight * log(probability) + a bias per class).

    With `prior`, each weight and bias is taken to be standard normal before any row is seen. Where
    classes are almost never confused, the few errors would otherwise drive the biases far apart.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
    intercept_ : ndarray of shape (n_classes,)
    """

    def __init__(self, n_models: int, prior: bool = False) -> None:
        self.n_models = n_models
        self.prior = prior

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the log loss."""
        Z, y, sample_weight = self._check_fit(Z, y, sample_weight)
        share, m = shares(sample_weight, len(y)), self.n_models
        start = np.r_[np.full(m, 1 / m), np.zeros(len(self.classes_))]
        ridge = max(RIDGE, 1 / np.count_nonzero(share)) if self.prior else RIDGE
        loss = partial(self._loss, ridge=ridge)
        if Z.size > 4 * _WARM_CELLS:  # Most steps can be taken on a sample.
            some = sample_rows(len(y), sample_weight, max(64, _WARM_CELLS // Z.shape[1]), seed=0)
            sample = {"Z": Z[some], "y": y[some], "share": share[some] / share[some].sum()}
            start = _newton(partial(loss, **sample), start, n_bounded=m)
        best = _newton(partial(loss, Z=Z, y=y, share=share), start, n_bounded=m)
        self.weights_, self.intercept_ = best[:m], best[m:]
        return self

    def predict_proba(self, Z: Any) -> np.ndarray:
        """Return the pooled probabilities."""
        Z = self._check_predict(Z)
        margins = np.hstack([self._logs(Z[rows]) @ self.weights_ for rows in chunks(Z)])
        return softmax(margins.T + self.intercept_, axis=1)

    def _logs(self, Z: np.ndarray) -> np.ndarray:
        logs = np.maximum(self._by_model(Z), FLOOR, order="C")
        return np.log(logs, out=logs)

    def _loss(
        self, point: np.ndarray, Z: np.ndarray, y: np.ndarray, share: Any, ridge: float
    ) -> Quadratic:
        m = self.n_models
        value, gradient = ridge / 2 * point @ point, ridge * point
        hessian = ridge * np.eye(len(point))
        for rows in chunks(Z):
            logs, s = self._logs(Z[rows]), share[rows]
            truth = y[rows], np.arange(len(s))
            margins = logs @ point[:m] + point[m:, None]
            margins -= margins.max(axis=0)
            p = np.exp(margins)
            total = p.sum(axis=0)
            p /= total
            value += s @ (np.log(total) - margins[truth])

            logs -= np.einsum("kn,knm->nm", p, logs)
            mass = p * s
            gradient[:m] -= s @ logs[truth]
            gradient[m:] += mass.sum(axis=1) - np.bincount(y[rows], s, len(p))
            weighted = logs * mass[:, :, None]
            hessian[:m, :m] += weighted.reshape(-1, m).T @ logs.reshape(-1, m)
            hessian[m:, :m] += (mass[:, None, :] @ logs)[:, 0]
            hessian[m:, m:] += np.diag(mass.sum(axis=1)) - mass @ p.T
        hessian[:m, m:] = hessian[m:, :m].T
        return value, gradient, hessian


class PoolRegressor(ValueCombiner):
    """Non-negative least squares with an intercept.

    Attributes
    ----------
    weights_ : ndarray of shape (n_models,)
    intercept_ : float
    """

    def __init__(self, n_models: int) -> None:
        self.n_models = n_models

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Minimise the squared error."""
        Z, y, sample_weight = self._check_fit(Z, y, sample_weight)
        share = shares(sample_weight, len(y))
        # Subtracting a row of non-zero weight makes a constant column exactly zero, not rounding
        # noise.
        origin = np.r_[Z[share.argmax()], y[share.argmax()]]

        def table(rows: slice) -> np.ndarray:
            return np.column_stack([Z[rows], y[rows]]) - origin

        mean = sum(share[rows] @ table(rows) for rows in chunks(Z))
        # A running QR factor, since the normal equations lose half the digits.
        factor = np.zeros((len(origin), len(origin)))
        for rows in chunks(Z):
            centred = (table(rows) - mean) * np.sqrt(share[rows])[:, None]
            factor = np.asarray(np.linalg.qr(np.vstack([factor, centred]), mode="r"))
        self.weights_ = _nonnegative(factor[:, :-1], factor[:, -1])
        centre = origin + mean
        self.intercept_ = float(centre[-1] - centre[:-1] @ self.weights_)
        return self

    def predict(self, Z: Any) -> np.ndarray:
        """Return the weighted sum."""
        return self._check_predict(Z) @ self.weights_ + self.intercept_


def _nonnegative(A: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Minimise |Ax - b| over x >= 0, whatever the columns' units."""
    norms = np.linalg.norm(A, axis=0)
    norms[norms == 0] = 1
    size = np.linalg.norm(b) or 1.0
    x = nnls(A / norms, b / size, maxiter=100 * len(norms))[0]
    # A weight that is only rounding noise would make the stack run its model for nothing.
    return np.where(x > 1e-12, x, 0) * size / norms


def _newton(loss: Callable[[np.ndarray], Quadratic], x: np.ndarray, n_bounded: int) -> np.ndarray:
    """Minimise a strictly convex loss, keeping the first `n_bounded` unknowns non-negative."""
    value, gradient, hessian = loss(x)
    for _ in range(_MAX_STEPS):
        goal = _quadratic_minimum(hessian, hessian @ x - gradient, n_bounded)
        step = goal - x
        if -gradient @ step < _TOLERANCE:
            return goal
        for _ in range(_MAX_HALVINGS):
            trial = loss(x + step)
            if trial[0] <= value + 1e-4 * (gradient @ step):
                break
            step /= 2
        else:
            return x  # what is left to gain is less than rounding
        x = x + step
        value, gradient, hessian = trial
    warn(f'The "pool" weights did not converge in {_MAX_STEPS} steps.', ConvergenceWarning)
    return x


def _quadratic_minimum(H: np.ndarray, c: np.ndarray, n_bounded: int) -> np.ndarray:
    """Minimise x'Hx / 2 - c'x with the first `n_bounded` unknowns non-negative."""
    # Reversed, the free unknowns come first, and their rows of the factor can be met exactly.
    R = cholesky(H[::-1, ::-1])
    b = solve_triangular(R, c[::-1], trans="T")
    f = len(c) - n_bounded
    bounded = _nonnegative(R[f:, f:], b[f:])
    free = solve_triangular(R[:f, :f], b[:f] - R[:f, f:] @ bounded)
    return np.r_[free, bounded][::-1].copy()
