"""How good predictions are, and which columns they depend on: the figures of a report."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GroupKFold, KFold

from dstack.auto.configurations import NAMES
from dstack.cli.console import Mistake
from dstack.cli.show import shares_of
from dstack.cli.training import Training
from dstack.partitioned.time_folds import TimeFolds
from dstack.scoring.metric import Metric, scorer_name
from dstack.scoring.scorer import check_scoring_suits
from dstack.storage import Manifest

IMPORTANCE_ROWS = 2_000
MAX_IMPORTANCE_COLUMNS = 300
_LEADING_MODELS = 3
_MAX_REFIT_ROWS = 50_000


@dataclass(frozen=True)
class Predictions:
    """A model's answers for rows that it did not learn from. Classes are known by their codes."""

    metric: Metric
    y: np.ndarray
    predicted: np.ndarray
    proba: np.ndarray | None = None
    weight: np.ndarray | None = None

    def score(self) -> float:
        """Return the metric's value."""
        if (classes := self.metric.classes) is None:
            return self._score(self.predicted)
        if self.proba is None or self.metric.of_labels:
            return self._score(np.eye(len(classes))[self.predicted])
        return self._score(self.proba)

    def baseline(self) -> float:
        """Return the score of the best answer that is the same for every row."""
        if self.metric.classes is None:
            constants = [np.average(self.y, weights=self.weight), np.median(self.y)]
            if self.y.min() >= 0:
                constants.append(np.expm1(np.log1p(self.y).mean()))
        else:
            shares = np.bincount(self.y, self.weight, len(self.metric.classes))
            # A metric of labels, such as F1, may favour the rarer of two classes.
            either = self.metric.of_labels and len(shares) == 2
            constants = list(np.eye(2)) if either else [shares / shares.sum()]
        return max(self._score(np.repeat([each], len(self.y), axis=0)) for each in constants)

    def _score(self, output: np.ndarray) -> float:
        return -self.metric.loss_of(output, self.y, self.weight)


def check_metric(name: str | None, y: np.ndarray | None = None, classes: Any = None) -> None:
    """Refuse a metric that is unknown or, given some of the target, does not suit it."""
    try:
        if name is not None and scorer_name(name) and y is not None:
            y = y if classes is None else np.arange(len(classes)).repeat(2)
            check_scoring_suits(name, y, classes, None)
    except ValueError as error:
        said = str(error).replace("scoring=", "--metric ").replace("scoring value", "--metric")
        raise Mistake(re.sub(r"\by\b", "the target", said)) from error


def of_held_out_rows(stack: Any) -> Predictions:
    """Return a fitted AutoStack's held-out predictions of its training rows."""
    # Folds in time order never hold out the first rows.
    rows = np.isfinite(stack._cross_fitted).all(axis=1)
    metric, output, held = stack._metric(None), stack._cross_fitted[rows], stack._held_out
    weight = None if held["sample_weight"] is None else held["sample_weight"][rows]
    if metric.classes is None:
        return Predictions(metric, held["y"][rows].ravel(), output.ravel(), None, weight)
    predicted = class_codes(stack._labels(output), metric.classes)
    return Predictions(metric, held["y"][rows], predicted, output, weight)


def held_out_importances(
    stack: Any, manifest: Manifest, data: Training, metric: Metric
) -> pd.DataFrame:
    """Return the columns' importances for the stack's leading models, on rows set aside from them.

    The stack itself has learnt from every row, and would seem to need a column that it memorised.
    """
    shares, groups = shares_of(manifest), data.sample.metadata.get("groups")
    names = [row["model"] for row in manifest["leaderboard"] if row["model"] in NAMES]
    leading = sorted(names, key=lambda name: -shares.get(name, 0))[:_LEADING_MODELS]
    in_time = isinstance(stack.cv, TimeFolds)
    if in_time:
        splitter = TimeFolds(4)
    elif groups is not None:
        splitter = GroupKFold(4, shuffle=True, random_state=0)
    else:
        splitter = KFold(4, shuffle=True, random_state=0)
    *_, split = splitter.split(data.sample.X, groups=groups)
    rng = np.random.default_rng(0)
    train, test = (
        data.sample.take(np.sort(rng.permutation(rows)[:most]))
        for rows, most in zip(split, (_MAX_REFIT_ROWS, IMPORTANCE_ROWS), strict=True)
    )
    model = clone(stack).set_params(
        budget=None, models=leading, cv=TimeFolds(2) if in_time else 2, refit=True
    )
    with warnings.catch_warnings(action="ignore"):  # The fit itself has given them.
        table = replace(data.table, X=train.X, sample=train.X, rows=len(train.y))
        model.fit(table, train.y, **train.metadata)
    y = test.y if metric.classes is None else class_codes(test.y, metric.classes)
    return column_importances(model, test.X, y, test.metadata.get("sample_weight"), metric)


def class_codes(labels: Any, classes: Any) -> np.ndarray:
    """Return the position of each label among the classes."""
    return pd.Index(classes).get_indexer(np.ravel(labels))


def column_importances(
    model: Any,
    X: pd.DataFrame,
    y: np.ndarray,
    weight: np.ndarray | None,
    metric: Metric,
    prepare: Callable[[pd.DataFrame], Any] = lambda X: X,
) -> pd.DataFrame:
    """Return how much the score falls when each column is shuffled, the greatest `mean` first.

    y holds values or class codes. The model is given what `prepare` makes of X.
    """

    def score(model: Any, X: pd.DataFrame, y: np.ndarray) -> float:
        if metric.classes is None:
            output = np.ravel(model.predict(prepare(X)))
        elif metric.of_labels or not hasattr(model, "predict_proba"):
            codes = class_codes(model.predict(prepare(X)), metric.classes)
            output = np.eye(len(metric.classes))[codes]
        else:
            # A model that was fitted on some of the rows may lack a rare class.
            output = np.zeros((len(X), len(metric.classes)))
            output[:, class_codes(model.classes_, metric.classes)] = model.predict_proba(prepare(X))
        return -metric.loss_of(output, y, weight)

    repeats = int(np.clip(100 // X.shape[1], 2, 5))
    with np.errstate(invalid="ignore"):
        found = permutation_importance(
            model, X, y, scoring=score, n_repeats=repeats, random_state=0
        )
    table = pd.DataFrame({"mean": found.importances_mean, "std": found.importances_std}, X.columns)
    return table.sort_values("mean", ascending=False, kind="stable")
