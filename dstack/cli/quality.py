"""How good predictions are: the figures that `score` prints and the report draws."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dstack.cli.console import Mistake
from dstack.data.labels import codes_of
from dstack.scoring.leaderboard import constant_score
from dstack.scoring.metric import Metric, scorer_name
from dstack.scoring.scorer import Scorer, check_scoring_suits


@dataclass(frozen=True)
class Predictions:
    """A model's answers for rows that it did not learn from. Classes are known by their codes."""

    metric: Metric
    y: np.ndarray
    predicted: np.ndarray
    proba: np.ndarray | None = None
    weight: np.ndarray | None = None
    times: pd.Series | None = None
    """Each row's time, if the folds ran in time order."""

    def score(self) -> float:
        """Return the metric's value."""
        output = self.predicted
        if (classes := self.metric.classes) is not None:
            by_label = self.proba is None or self.metric.of_labels
            output = np.eye(len(classes))[self.predicted] if by_label else np.asarray(self.proba)
        return -self.metric.loss_of(output, self.y, self.weight)

    def constant_score(self) -> float:
        """Return the score of the best answer that is the same for every row."""
        return constant_score(Scorer(self.metric, self.y, self.weight))

    def constant(self) -> Any:
        """Return the one answer with the least `errors`: the median, or the commonest class."""
        if self.metric.classes is not None:
            return np.bincount(self.y, self.weight).argmax()
        order = np.argsort(self.y)
        mass = np.cumsum(np.ones(len(order)) if self.weight is None else self.weight[order])
        return self.y[order[mass.searchsorted(mass[-1] / 2)]]

    def errors(self, answers: Any) -> np.ndarray:
        """Return how far each answer is from the truth; for classes, 1 where it is wrong."""
        return (
            np.abs(answers - self.y) if self.metric.classes is None else 1.0 * (answers != self.y)
        )

    def mean(self, values: np.ndarray, rows: Any = slice(None)) -> float:
        """Return the weighted mean of some rows' values; NaN if they have no weight."""
        weight = np.ones(len(values)) if self.weight is None else self.weight
        return (
            float(np.average(values[rows], weights=weight[rows])) if weight[rows].any() else np.nan
        )

    @property
    def positive(self) -> int:
        """The code of the class that counts, of two: the metric's, or else 1, or else the rarer."""
        labels = np.asarray(self.metric.classes).tolist()
        if self.metric.positive is not None:
            return labels.index(self.metric.positive)
        if named := [i for i, label in enumerate(labels) if str(label).lower() in _POSITIVE]:
            return named[-1]
        return int(2 * np.count_nonzero(self.y) <= len(self.y))


_POSITIVE = ("1", "1.0", "true", "yes")


def check_metric(name: str | None, y: np.ndarray | None = None, classes: Any = None) -> None:
    """Refuse a metric that is unknown or, given some of the target, does not suit it."""
    try:
        if name is not None and scorer_name(name) and y is not None:
            y = y if classes is None else np.arange(len(classes)).repeat(2)
            check_scoring_suits(name, y, classes, None)
    except ValueError as error:
        said = str(error).replace("scoring=", "--metric ").replace("scoring value", "--metric")
        raise Mistake(re.sub(r"\by\b", "the target", said)) from error


def of_held_out_rows(stack: Any, times: pd.Series | None = None) -> Predictions:
    """Return the predictions that `cv_score_` scores. `times` are those of the training table."""
    fitted = stack.fitted_
    held, metric, output = fitted.held_out, fitted.metric(), fitted.cross_fitted()
    rows = np.flatnonzero(np.isfinite(output).all(axis=1))  # Time order never holds out the first.
    y, output = held.y[rows].ravel(), output[rows]
    weight = None if held.weight is None else held.weight[rows]
    if times is not None:
        times = times.iloc[rows if held.positions is None else held.positions[rows]]
    if metric.classes is None:
        return Predictions(metric, y, output.ravel(), None, weight, times)
    predicted = codes_of(fitted.labels(output), metric.classes)
    return Predictions(metric, y, predicted, output, weight, times)
