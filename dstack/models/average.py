"""Average the predictions of fitted models, each of which may have seen only some classes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from dstack.data.labels import Classes
from dstack.data.rows import indexable, n_rows, take
from dstack.models.columns import Seen, align
from dstack.models.threads import within_limit


def _members_have(method: str) -> Callable[[FoldAverage], bool]:
    return lambda self: all(hasattr(member, method) for member in self.estimators_)


class FoldAverage(BaseEstimator):
    """Predicts with the mean of the models that were fitted on the folds, for `refit=False`.

    Attributes
    ----------
    estimators_ : list
        The fitted model of each fold.
    classes_ : ndarray
        The class codes; absent where the models do not classify.
    """

    estimators_: list[Any]
    _seen: list[Seen]
    _classes: Classes

    @classmethod
    def of(cls, estimators: Sequence[Any], seen: Sequence[Seen], classes: Classes) -> FoldAverage:
        """Average fitted models, each of which has seen the given codes of `classes`."""
        average = cls()
        average.estimators_, average._seen, average._classes = list(estimators), list(seen), classes
        if isinstance(classes, list):
            average.classes_ = [np.arange(len(labels)) for labels in classes]
        elif classes is not None:
            average.classes_ = np.arange(len(classes))
        return average

    def fit(self, X: Any, y: Any) -> FoldAverage:
        """Raise an error: only a stack's fit can make the fold models."""
        raise TypeError("A FoldAverage is fitted by a stack with refit=False, not on its own.")

    def mean(self, method: str, respond: Callable[[Any], Any]) -> Any:
        """Average `respond(model)`, the output of `method`, over the fold models."""
        return mean_output(map(respond, self.estimators_), self._seen, self._classes, method)

    def _respond(self, method: str, X: Any) -> Any:
        return predict_average(self.estimators_, self._seen, self._classes, method, X)

    @available_if(_members_have("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Return the mean probabilities."""
        return self._respond("predict_proba", X)

    @available_if(_members_have("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return the mean margins."""
        return self._respond("decision_function", X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean value, or the code of the class with the best mean score."""
        return self._respond("predict", X)

    def __sklearn_tags__(self) -> Tags:
        members = getattr(self, "estimators_", None)
        return get_tags(members[0]) if members else super().__sklearn_tags__()


def separate(estimators: Sequence[Any]) -> None:
    """Give each fitted pipeline, in place, its own copy of the steps that it shares with another.

    Fitting a pipeline again changes its steps, and so it would change the other pipeline too.
    """
    held: set[int] = set()
    for estimator in estimators:
        for member in estimator.estimators_ if type(estimator) is FoldAverage else [estimator]:
            if type(member) is Pipeline:
                shared = [i for i, (_, step) in enumerate(member.steps) if id(step) in held]
                held.update(id(step) for _, step in member.steps if _can_change(step))
                for i in shared:
                    member.steps[i] = copy.deepcopy(member.steps[i])


def _can_change(step: Any) -> bool:
    return hasattr(step, "fit") and not isinstance(step, FrozenEstimator)


def predict_average(
    members: Sequence[Any],
    seen: Sequence[Seen],
    classes: Classes,
    method: str,
    X: Any,
    weights: Sequence[float] | np.ndarray | None = None,
) -> Any:
    """Return the members' mean output of `method`.

    For classifiers, "predict" gives the code of the class with the best mean probability, or
    else the best mean margin, or else the most votes.
    """
    X, labels = indexable(X), method == "predict" and classes is not None
    # A member that saw one class is a placeholder, and does not say what methods the model has.
    models = [member for member, codes in zip(members, seen, strict=True) if not _one(codes)]
    if labels:
        methods = ("predict_proba", "decision_function", "predict")
        method = next(name for name in methods if hasattr((models or members)[0], name))
    outputs = (
        np.ones((n_rows(X), 1))
        if _one(codes) and method == "decision_function"
        else getattr(within_limit(member), method)(take(X))
        for member, codes in zip(members, seen, strict=True)
    )
    mean = mean_output(outputs, seen, classes, method, weights)
    return _best_codes(mean, method, classes) if labels else mean


def mean_output(
    outputs: Iterable[Any],
    seen: Sequence[Seen],
    classes: Classes,
    method: str,
    weights: Sequence[float] | np.ndarray | None = None,
) -> Any:
    """Return the mean of outputs of `method`. That of labels is each class's share of the votes.

    Only a running sum is kept, so there may be any number of outputs.
    """
    weights = [1] * len(seen) if weights is None else weights
    totals: list[Any] = []
    for output, codes, weight in zip(outputs, seen, weights, strict=True):
        output = align(output, method, codes, classes)
        if method == "predict" and isinstance(classes, np.ndarray):
            output = np.reshape(output, (-1, 1)) == np.arange(len(classes))
        per_label = isinstance(output, list) and isinstance(classes, list)
        terms = [weight * np.asarray(each) for each in (output if per_label else [output])]
        totals = list(map(np.add, totals, terms)) if totals else terms
    means = [total / sum(weights) for total in totals]
    return means if per_label else means[0]


def _one(seen: Seen) -> bool:
    return isinstance(seen, np.ndarray) and len(seen) == 1


def _best_codes(scores: Any, method: str, classes: Any) -> np.ndarray:
    if isinstance(scores, list):
        return np.column_stack([label.argmax(axis=1) for label in scores])
    cut = 0 if method == "decision_function" else 0.5
    if isinstance(classes, list):
        return (scores > cut).astype(int)
    if len(classes) == 2 and scores.size == len(scores):
        return (scores.ravel() > cut).astype(int)
    return scores.argmax(axis=1)
