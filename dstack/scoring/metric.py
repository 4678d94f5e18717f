"""Turn `scoring` into a metric: a named scikit-learn scorer, and what it needs of a model."""

from __future__ import annotations

import difflib
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn import metrics

from dstack.data.labels import Classes, decode_labels
from dstack.engine.warnings import collecting
from dstack.scoring.losses import Loss
from dstack.scoring.predictions import Precomputed, for_output

PLAIN_NAMES = {
    "auc": "roc_auc",
    "log_loss": "neg_log_loss",
    "logloss": "neg_log_loss",
    "brier": "neg_brier_score",
    "mae": "neg_mean_absolute_error",
    "mape": "neg_mean_absolute_percentage_error",
    "mse": "neg_mean_squared_error",
    "rmse": "neg_root_mean_squared_error",
    "msle": "neg_mean_squared_log_error",
    "rmsle": "neg_root_mean_squared_log_error",
}
"""Short names, and the scikit-learn scorers that they stand for."""

_LOSSES: dict[str, Loss] = {
    "neg_log_loss": "log",
    "d2_log_loss_score": "log",
    "r2": "squared",
    "neg_mean_squared_error": "squared",
    "neg_root_mean_squared_error": "squared",
    "neg_mean_absolute_error": "absolute",
    "d2_absolute_error_score": "absolute",
    "neg_mean_absolute_percentage_error": "percentage",
    "neg_mean_squared_log_error": "squared_log",
    "neg_root_mean_squared_log_error": "squared_log",
}
_WITH_POSITIVE_CLASS = {
    "f1": (metrics.f1_score, "predict"),
    "precision": (metrics.precision_score, "predict"),
    "recall": (metrics.recall_score, "predict"),
    "jaccard": (metrics.jaccard_score, "predict"),
    "average_precision": (metrics.average_precision_score, ("decision_function", "predict_proba")),
}
_LEAST_PREDICTION = {
    "neg_mean_squared_log_error": 0.0,
    "neg_root_mean_squared_log_error": 0.0,
    "neg_mean_poisson_deviance": 1e-9,
    "neg_mean_gamma_deviance": 1e-9,
}


class ScorerReadsX(ValueError):
    """Raised for a scorer that looks into X, which here holds predictions and not the rows."""


class _Unreadable:
    """A stand-in for X. A scorer may only pass it to the model and count its rows."""

    def __init__(self, n_rows: int) -> None:
        self.shape, self.was_read = (n_rows,), False

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        self.was_read = True
        raise AttributeError(f"X holds predictions, and has no {name}.")

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        self.was_read = True
        raise TypeError("X holds predictions, and not the rows.")

    __getitem__ = __array__ = __iter__ = _refuse


@dataclass(frozen=True, eq=False)
class Metric:
    """A scorer for one task. Greater is better."""

    name: str
    scorer: Any
    classes: Classes
    positive: Any = None
    """The label that counts as positive, where the name needs one; otherwise None."""
    loss: Loss | None = None
    """The loss of a row whose mean ranks models as the scorer does, if one is known."""
    floor: float | None = None
    """The lowest prediction that the metric is defined for. Lower ones are scored as this."""

    @classmethod
    def of(
        cls, scoring: Any, classes: Classes, rarer: int = 1, *, probabilities: bool = True
    ) -> Metric:
        """Resolve `scoring`, whose default depends on whether all models have `probabilities`.

        `rarer` is the code of the rarer of two classes.
        """
        if scoring is None and classes is None:
            scoring = "neg_root_mean_squared_error"
        elif scoring is None:
            scoring = "neg_log_loss" if probabilities else "accuracy"
        if callable(scoring):
            _check_is_scorer(scoring)
            return cls(_name_of(scoring), metrics.check_scoring(scoring=scoring), classes)
        if not isinstance(scoring, str):
            raise ValueError(f"scoring must be one scorer or one scorer's name, got {scoring!r}.")

        name, positive = scorer_name(scoring), None
        labels = classes.tolist() if isinstance(classes, np.ndarray) else []
        if scoring.lower() == "auc" and len(labels) > 2:
            name = "roc_auc_ovr"
        scorer = metrics.get_scorer(name)
        if name == "neg_log_loss" and classes is not None:
            scorer = _neg_log_loss
        elif name in _WITH_POSITIVE_CLASS and len(labels) == 2:
            function, method = _WITH_POSITIVE_CLASS[name]
            positive = labels[labels.index(1) if 1 in labels else rarer]
            scorer = metrics.make_scorer(function, response_method=method, pos_label=positive)
        elif name == "neg_brier_score" and len(labels) == 2:
            scorer = _neg_brier_score
        floor = _LEAST_PREDICTION.get(name) if classes is None else None
        return cls(name, scorer, classes, positive, _LOSSES.get(name), floor)

    @property
    def of_labels(self) -> bool:
        """Whether the scorer asks a classifier for its labels only."""
        return self._methods_asked == {"predict"}

    @property
    def of_probabilities(self) -> bool:
        """Whether the scorer can score a classifier by its probabilities."""
        return "predict_proba" in self._methods_asked

    @cached_property
    def _methods_asked(self) -> set[str]:
        """A scorer does not say which methods it calls, so it is tried on a few perfect rows."""
        if not isinstance(self.classes, np.ndarray):
            return set()
        codes, asked = np.arange(len(self.classes)).repeat(2), set()
        proba = np.eye(len(self.classes))[codes]
        methods = for_output(self.classes).methods

        def answer(method: str, X: Any) -> Any:
            asked.add(method)
            return methods[method](X)

        model = Precomputed({name: partial(answer, name) for name in methods}, self.classes)
        with collecting(), suppress(Exception):
            self.score(model, proba, codes)
        return asked

    def score(self, model: Precomputed, X: Any, y: np.ndarray, weight: Any = None) -> float:
        """Score a model's predictions for X against y, which holds values or class codes."""

        def answer(method: str, given: Any) -> Any:
            output = model.methods[method](X)
            return output if self.floor is None else np.maximum(output, self.floor)

        answers = Precomputed({name: partial(answer, name) for name in model.methods}, self.classes)
        truth = y if self.classes is None else decode_labels(y, self.classes)
        keywords, rows = {} if weight is None else {"sample_weight": weight}, _Unreadable(len(y))
        try:
            return float(self.scorer(answers, rows, truth, **keywords))
        except Exception as error:
            if not rows.was_read:
                raise
            raise ScorerReadsX(
                f"scoring={self.name!r} reads X, but a stack scores predictions that are already "
                "made, and has no X to give it. A scorer may only pass X to the estimator's "
                "methods. To make some rows count more, pass sample_weight to fit; or score a "
                "fitted stack on test rows yourself."
            ) from error

    def loss_of(self, output: np.ndarray, y: np.ndarray, weight: Any = None) -> float:
        """Return minus the score of values, or of a probability per class.

        It is infinite where the score is undefined, so that such an output is never chosen.
        """
        return self._loss(for_output(self.classes), output, y, weight)

    def loss_of_codes(self, codes: np.ndarray, y: np.ndarray, weight: Any = None) -> float:
        """Like `loss_of`, for a metric of labels and each row's predicted class."""
        return self._loss(Precomputed({"predict": np.asarray}, self.classes), codes, y, weight)

    def _loss(self, model: Precomputed, X: np.ndarray, y: np.ndarray, weight: Any) -> float:
        try:
            with collecting():  # A metric warns about the poor outputs that a search tries.
                score = self.score(model, X, y, weight)
        except ValueError:
            return np.inf
        return np.inf if np.isnan(score) else -score


def scoring_for_codes(scoring: Any, classes: Classes, rarer: int) -> Any:
    """Return the `scoring` for a stack inside another, which is given codes in place of `classes`.

    Otherwise "f1" would take the code 1 for the positive class, even where 0 is the rarer.
    """
    if not isinstance(scoring, str) or not isinstance(classes, np.ndarray):
        return scoring
    metric = Metric.of(scoring, classes, rarer)
    if metric.positive is None or metric.positive == classes[1]:
        return scoring
    function, method = _WITH_POSITIVE_CLASS[metric.name]
    return metrics.make_scorer(function, response_method=method, pos_label=0)


def scorer_name(name: str) -> str:
    """Return scikit-learn's name for a short or full metric name, and refuse any other."""
    known = [*PLAIN_NAMES, *metrics.get_scorer_names()]
    if name.lower() not in known:
        close = difflib.get_close_matches(name.lower(), known)
        hint = f"Did you mean {' or '.join(map(repr, close))}? " if close else ""
        raise ValueError(
            f"{name!r} is not a valid scoring value. {hint}Use one of {', '.join(PLAIN_NAMES)}, "
            "or a name from sklearn.metrics.get_scorer_names()."
        )
    return PLAIN_NAMES.get(name.lower(), name.lower())


def rarer_class(y: np.ndarray, classes: Classes) -> int:
    """Return the code of the rarer of two classes: 1 for a tie, and for any other target."""
    binary = isinstance(classes, np.ndarray) and len(classes) == 2
    return int(not binary or 2 * np.count_nonzero(y) <= len(y))


def _check_is_scorer(scoring: Any) -> None:
    """Refuse a function of (y_true, y_pred), which is easily given in place of a scorer."""
    if not inspect.isfunction(scoring):
        return
    try:
        inspect.signature(scoring).bind("estimator", "X", "y")
    except TypeError:
        name = _name_of(scoring)
        raise ValueError(
            f"scoring={name} does not take (estimator, X, y), so it is a metric and not a scorer. "
            f"Give a name such as 'f1' or 'mae', or sklearn.metrics.make_scorer({name}); for an "
            "error, add greater_is_better=False."
        ) from None


def _name_of(scorer: Any) -> str:
    """Return a function's name, or that of the function inside `make_scorer`."""
    if made := re.match(r"make_scorer\((\w+)(, greater_is_better=False)?[,)]", repr(scorer)):
        return f"neg_{made[1]}" if made[2] else made[1]
    return getattr(scorer, "__name__", "score")


def _neg_log_loss(model: Any, X: Any, y: np.ndarray, sample_weight: Any = None) -> float:
    """scikit-learn's scorer refuses a fold that lacks a class, and misreads multilabel targets."""
    proba, labels = model.predict_proba(X), model.classes_
    if y.ndim == 2:
        sample_weight = None if sample_weight is None else sample_weight.repeat(y.shape[1])
        y, proba, labels = y.ravel() > 0, proba.ravel(), [False, True]
    return -metrics.log_loss(y, proba, labels=labels, sample_weight=sample_weight)


def _neg_brier_score(model: Any, X: Any, y: np.ndarray, sample_weight: Any = None) -> float:
    """scikit-learn's scorer needs a positive class for text labels, though both score alike."""
    errors = model.predict_proba(X)[:, 1] - (y == model.classes_[1])
    return -np.average(errors**2, weights=sample_weight)
