"""From probabilities to a class, for a scorer of labels: a threshold, or a factor per class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import softmax

from dstack.models.columns import Kind
from dstack.scoring.metric import Metric
from dstack.scoring.predictions import Precomputed, for_model

_TRIED = 101
_SMOOTHING = 4  # in thresholds tried
# The exponents of one over a class's share that are tried. 1 suits balanced accuracy.
_POWERS = np.linspace(0, 1.2, 13)
_STEPS = np.exp(np.linspace(-2.4, 2.4, 13))  # by which one class's factor may then be multiplied
_MOST_CLASSES_ONE_BY_ONE = 12
_BLOCKS, _STANDARD_ERRORS = 10, 2.5
_TRIAL_ROWS = 2_000


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """How a classifier's scores become class codes. With neither field, the model decides."""

    threshold: float | None = None
    """With two classes: the lowest probability, or margin, at which the second is predicted."""
    factors: np.ndarray | None = None
    """With more: the class with the greatest probability times factor is predicted."""

    def __bool__(self) -> bool:
        return self.threshold is not None or self.factors is not None

    def codes(self, scores: np.ndarray) -> np.ndarray:
        """Return each row's class, given a column per class or only that of the second of two."""
        scores = np.reshape(scores, (len(scores), -1))
        if self.threshold is not None:
            return (scores[:, -1] >= self.threshold).astype(np.intp)
        return (scores if self.factors is None else scores * self.factors).argmax(axis=1)

    def for_model(self, kind: Kind, metric: Metric) -> Precomputed:
        """Return `for_model`'s estimator, which predicts by this rule."""
        model = for_model(kind, metric.classes)
        if not self:
            return model
        methods = {**model.methods, "predict": lambda X: self.codes(_comparable(kind, X))}
        return Precomputed(methods, metric.classes)


def needs_rule(metric: Metric | None) -> bool:
    """Whether a metric judges one label per row, so that a decision rule can improve it."""
    return metric is not None and metric.of_labels


def tuned_rule(
    metric: Metric, kind: Kind, scores: np.ndarray, y: np.ndarray, weight: np.ndarray | None
) -> DecisionRule:
    """Return the rule that scores best on a model's held-out columns. NaN marks a row with none.

    A stack and its base models all get their rules here, so that they are compared fairly.
    """
    n_classes = len(np.asarray(metric.classes))
    if kind == "label" or (n_classes > 2 and scores.shape[1] != n_classes):
        return DecisionRule()
    known = np.isfinite(scores).all(axis=1) & (True if weight is None else weight > 0)
    scores, y = _comparable(kind, scores[known]), y[known]
    weight = None if weight is None else weight[known]
    if n_classes > 2:
        return DecisionRule(factors=best_factors(metric, scores, y, weight))
    usual = 0.0 if kind == "margin" else 0.5
    return DecisionRule(best_threshold(metric, scores[:, -1], y, weight, usual))


def _comparable(kind: Kind, columns: np.ndarray) -> np.ndarray:
    """Turn many classes' margins into probabilities: a factor cannot scale a negative margin."""
    return softmax(columns, axis=1) if kind == "margin" and columns.shape[1] > 2 else columns


def best_threshold(
    metric: Metric, scores: np.ndarray, y: np.ndarray, weight: np.ndarray | None, usual: float
) -> float:
    """Return the threshold on the second class's held-out `scores` for predicting that class.

    The best single threshold is partly luck. So among those that are within noise of it, the one
    whose neighbours do best is taken, unless the `usual` one does as well.
    """
    if len(np.unique(y)) < 2:
        return usual
    tried, loss = _thresholds(scores, y), _loss_function(metric, y, weight)
    losses = np.array([loss(scores >= threshold) for threshold in tried])
    tried, losses = tried[np.isfinite(losses)], losses[np.isfinite(losses)]
    if not len(tried):
        return usual
    smooth = gaussian_filter1d(losses, _SMOOTHING, mode="nearest")
    near = np.flatnonzero(losses <= losses.min() + 3 * np.median(np.abs(losses - smooth)))
    best = near[smooth[near].argmin()]
    return float(tried[best]) if losses[best] < loss(scores >= usual) else usual


def _thresholds(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return points between the scores, spread evenly over the rows of each class."""
    values, which = np.unique(scores, return_inverse=True)
    below = np.cumsum(np.bincount(which, 0.5 / np.bincount(y)[y]))
    at = np.unique(np.searchsorted(below, np.linspace(0, 1, _TRIED) - 1e-9))
    at = at[at < len(values) - 1]
    return np.r_[values[0], (values[at] + values[at + 1]) / 2]


def best_factors(
    metric: Metric, proba: np.ndarray, y: np.ndarray, weight: np.ndarray | None
) -> np.ndarray:
    """Return a factor for each class's probability.

    One number, how much to favour the rare classes, is found first. A factor of its own for each
    class could fit the noise in a few rows, so it is taken only where the gain is clear.
    """
    n_classes = proba.shape[1]
    if len(np.unique(y)) < 2:
        return np.ones(n_classes)
    loss, mass = _loss_function(metric, y, weight), np.bincount(y, weight, n_classes)
    rarity = mass.max() / np.where(mass > 0, mass, mass.max())

    def codes(factors: np.ndarray) -> np.ndarray:
        return DecisionRule(factors=factors).codes(proba)

    def best_of(tried: np.ndarray, usual: np.ndarray) -> np.ndarray:
        losses = np.array([loss(codes(factors)) for factors in tried])
        tried, losses = tried[np.isfinite(losses)], losses[np.isfinite(losses)]
        if not len(tried):
            return usual
        best = gaussian_filter1d(losses, 1, mode="nearest").argmin()
        return tried[best] if losses[best] < loss(codes(usual)) else usual

    factors = best_of(rarity ** _POWERS[:, None], np.ones(n_classes))
    for code in np.flatnonzero(mass) if n_classes <= _MOST_CLASSES_ONE_BY_ONE else ():
        found = best_of(factors * _STEPS[:, None] ** (np.arange(n_classes) == code), factors)
        if found is not factors and _gains(metric, codes(factors), codes(found), y, weight):
            factors = found
    return factors


def _gains(
    metric: Metric, before: np.ndarray, after: np.ndarray, y: np.ndarray, weight: np.ndarray | None
) -> bool:
    """Whether the codes `after` score better than chance explains, over blocks of the rows."""
    by_class, gains = np.argsort(y, kind="stable"), []
    for rows in (by_class[i::_BLOCKS] for i in range(min(_BLOCKS, len(y)))):
        given = y[rows], None if weight is None else weight[rows]
        gains.append(metric.loss_of_codes(before[rows], *given))
        gains[-1] -= metric.loss_of_codes(after[rows], *given)
    if not np.isfinite(gains).all():
        return False
    return bool(np.mean(gains) > _STANDARD_ERRORS * np.std(gains, ddof=1) / np.sqrt(len(gains)))


def _loss_function(
    metric: Metric, y: np.ndarray, weight: np.ndarray | None
) -> Callable[[np.ndarray], float]:
    """Return the loss of predicting a code for each row.

    Most scorers depend only on the confusion matrix, and so give the same for its cells as
    weighted rows. That is tried on some rows, and then saves reading all of them each time.
    """
    k = len(np.asarray(metric.classes))

    def on_rows(codes: np.ndarray, rows: Any = slice(None)) -> float:
        own = None if weight is None else weight[rows]
        return metric.loss_of_codes(codes.astype(np.intp), y[rows], own)

    def on_cells(codes: np.ndarray, rows: Any = slice(None)) -> float:
        mass = np.bincount(k * y[rows] + codes, None if weight is None else weight[rows])
        cells = np.flatnonzero(mass)
        return metric.loss_of_codes(cells % k, cells // k, mass[cells])

    some = np.union1d(np.arange(min(len(y), _TRIAL_ROWS)), np.unique(y, return_index=True)[1])
    trials = (k * np.random.default_rng(0).random((2, len(some))) ** [[0.5], [2]]).astype(np.intp)
    try:
        found = np.array([[on_cells(trial, some), on_rows(trial, some)] for trial in trials])
    except Exception:  # The scorer takes no weights, or knows its rows by their position.
        return on_rows
    same = np.isfinite(found).all() and np.allclose(found[:, 0], found[:, 1], 1e-9, 0)
    return on_cells if same else on_rows
