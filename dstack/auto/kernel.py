"""Kernel ridge regression that learns its own distance.

The distance is that of a recursive feature machine (Radhakrishnan and others, 2024): fit on a
sample, stretch the space along the directions in which the fit changes most, and repeat.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg
from scipy.special import softmax

from dstack.auto.learner import Learner
from dstack.combine.pool import PoolClassifier

_PENALTIES = (0.001, 0.01, 0.1, 1.0, 10.0)
_SAMPLE_ROWS = 1_200  # from which the distance is learnt
_CHUNK_ROWS = 2_048


class Kernel(Learner):
    """Ridge regression on each row's likeness to some landmark rows.

    A classifier regresses on each class. Validation rows choose the penalty and turn the outputs
    into probabilities, and are then learnt from too.

    Parameters
    ----------
    classify : bool
    landmarks : int
        The most rows to compare with. Time grows with its square.
    rounds : int
        How often the distance is learnt anew. 0 leaves it Euclidean.
    bandwidth : float
        The kernel's reach, in typical distances between rows.
    smooth : bool
        True takes the Matérn kernel of order 3/2, and False the Laplace kernel.
    random_state : int, RandomState or None, default=None
    """

    def __init__(
        self,
        classify: bool,
        landmarks: int = 1000,
        rounds: int = 2,
        bandwidth: float = 2.0,
        smooth: bool = False,
        random_state: Any = None,
    ) -> None:
        self.classify = classify
        self.landmarks = landmarks
        self.rounds = rounds
        self.bandwidth = bandwidth
        self.smooth = smooth
        self.random_state = random_state

    def _fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        held: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        targets = self._targets(y)
        self.origin_, self.intercept_ = X.mean(axis=0), weight @ targets / len(y)
        X, targets = X - self.origin_, targets - self.intercept_
        train = np.flatnonzero(~held)
        self.stretch_ = self._learn_distance(X, targets, train, rng) / np.float32(self.bandwidth)
        X = X @ self.stretch_
        self.landmarks_ = X[rng.permutation(train)[: self.landmarks]]

        # In this basis the penalty is a plain ridge, and single precision is enough.
        own = self._likeness(self.landmarks_)
        factor = linalg.cholesky(_ridged(own, 1e-6 * len(own)), lower=True, check_finite=False)

        def features(rows: np.ndarray) -> np.ndarray:
            likeness = self._likeness(X[rows]).T
            return linalg.solve_triangular(factor, likeness, lower=True, check_finite=False).T

        def moments(rows: np.ndarray) -> tuple[Any, Any]:
            gram, cross = np.zeros_like(own), np.zeros((len(own), targets.shape[1]), np.float32)
            for start in range(0, len(rows), _CHUNK_ROWS):
                some = rows[start : start + _CHUNK_ROWS]
                root = np.sqrt(weight[some])[:, None]
                block = features(some) * root
                gram += block.T @ block
                cross += block.T @ (targets[some] * root)
            return gram, cross

        gram, cross = moments(train)
        valid = np.flatnonzero(held) if held.any() else train
        least = 1e-7 * float(np.trace(gram))  # rounding can outweigh a smaller penalty
        penalties, block = [max(least, penalty) for penalty in _PENALTIES], features(valid)
        outputs = [block @ _ridge(gram, cross, penalty) for penalty in penalties]
        best = np.argmin([weight[valid] @ ((o - targets[valid]) ** 2).sum(axis=1) for o in outputs])
        if self.classify:
            self._calibrate(outputs[best], y[valid], weight[valid])
        more_gram, more_cross = moments(np.flatnonzero(held))
        solution = _ridge(gram + more_gram, cross + more_cross, penalties[best])
        self.coef_ = linalg.solve_triangular(factor, solution, lower=True, trans="T")

    def _learn_distance(
        self, X: np.ndarray, targets: np.ndarray, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a linear map after which two rows are typically a distance of 1 apart."""

        def normalised(stretch: np.ndarray) -> np.ndarray:
            spread = np.sqrt(2 * (X[rows[:: 1 + len(rows) // 2000]] @ stretch).var(axis=0).sum())
            return (stretch / (spread if spread > 1e-6 else 1)).astype(np.float32)

        stretch = normalised(np.eye(X.shape[1]))
        for _ in range(self.rounds):
            some = rng.permutation(rows)[: min(_SAMPLE_ROWS, 2 * self.landmarks)]
            points = X[some] @ stretch
            distances = _distances(points, points)
            likeness = np.exp(-distances / 2)
            # A few random mixtures of many classes change in the same directions as they all do.
            width = targets.shape[1]
            mix = np.eye(width) if width <= 8 else rng.normal(size=(width, 8))
            coef = _ridge(likeness, (targets[some] @ mix).astype(np.float32), 0.05)
            pull = np.where(distances > 0.01, likeness / np.maximum(distances, 0.01), 0)
            products = np.zeros((X.shape[1], X.shape[1]))
            for column in coef.T[:, :, None]:
                slopes = (pull @ (column * points) - (pull @ column) * points) @ stretch.T
                products += slopes.T @ slopes
            sizes, directions = np.linalg.eigh(products)
            if sizes[-1] > 0:
                stretch = normalised(directions * np.maximum(sizes / sizes[-1], 0) ** 0.35)
        return stretch

    def _likeness(self, points: np.ndarray) -> np.ndarray:
        distances = _distances(points, self.landmarks_)
        likeness = np.exp(-distances)
        return likeness * (1 + distances) if self.smooth else likeness

    def _shares(self, outputs: np.ndarray) -> np.ndarray:
        """Return rough probabilities, as the columns that a combiner takes."""
        shares = softmax(5 * (outputs + self.intercept_).astype(float), axis=1)
        return shares[:, 1:] if shares.shape[1] == 2 else shares

    def _calibrate(self, outputs: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        # A row per class that looks like no class keeps the answer finite where no row is wrong.
        classes = np.arange(len(self.classes_))
        outputs = np.vstack([outputs, np.zeros((len(classes), len(classes)))])
        self.calibration_ = PoolClassifier(1).fit(
            self._shares(outputs), np.r_[y, classes], np.r_[weight, np.full(len(classes), 0.5)]
        )

    def _output(self, X: np.ndarray) -> np.ndarray:
        outputs = self._likeness((X - self.origin_) @ self.stretch_) @ self.coef_
        if self.classify:
            return self.calibration_.predict_proba(self._shares(outputs))
        return self.centre_ + self.spread_ * (outputs + self.intercept_).astype(float)


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # In single precision, the root of a difference that should be 0 is far from it.
    a, b = a.astype(float), b.astype(float)
    left = np.column_stack([a, (a * a).sum(axis=1), np.ones(len(a))])
    right = np.column_stack([-2 * b, np.ones(len(b)), (b * b).sum(axis=1)])
    squares = (left @ right.T).astype(np.float32)
    return np.sqrt(np.abs(squares, out=squares), out=squares)


def _ridged(matrix: np.ndarray, penalty: float) -> np.ndarray:
    matrix = matrix.copy()
    matrix.flat[:: len(matrix) + 1] += penalty
    return matrix


def _ridge(gram: np.ndarray, cross: np.ndarray, penalty: float) -> np.ndarray:
    factor = linalg.cho_factor(_ridged(gram, penalty).T, overwrite_a=True, check_finite=False)
    return linalg.cho_solve(factor, cross, check_finite=False)
