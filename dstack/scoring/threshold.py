"""Find where to cut between two classes, for a scorer of labels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.ndimage import gaussian_filter1d

from dstack.scoring.metric import Metric

_TRIED = 101
_SMOOTHING = 4  # in thresholds tried


def best_threshold(
    metric: Metric, scores: np.ndarray, y: np.ndarray, weight: np.ndarray | None, usual: float
) -> float:
    """Return the least of the second class's held-out `scores` at which to predict that class.

    The best single threshold is partly luck. So among those that are within noise of it, the one
    whose neighbours do best is taken, unless the `usual` one does as well.
    """
    known = np.isfinite(scores) & (True if weight is None else weight > 0)
    scores, y, weight = scores[known], y[known], None if weight is None else weight[known]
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


def _loss_function(
    metric: Metric, y: np.ndarray, weight: np.ndarray | None
) -> Callable[[np.ndarray], float]:
    """Return the loss of predicting the second class for the marked rows.

    Most scorers depend only on the confusion matrix, and so give the same for its four cells as
    weighted rows. That is tried on two sets of rows, and then saves reading all of them each time.
    """

    def on_rows(marked: np.ndarray) -> float:
        return metric.loss_of(np.column_stack([~marked, marked]), y, weight)

    def on_cells(marked: np.ndarray) -> float:
        cells = np.bincount(2 * y + marked, weight, minlength=4)
        return metric.loss_of(np.eye(2)[[0, 1, 0, 1]], np.array([0, 0, 1, 1]), cells)

    trials = np.random.default_rng(0).random((2, len(y))) < [[0.3], [0.7]]
    try:
        same = all(np.isclose(on_cells(trial), on_rows(trial), 1e-9, 0) for trial in trials)
    except Exception:  # The scorer takes no weights, or knows its rows by their position.
        same = False
    return on_cells if same else on_rows
