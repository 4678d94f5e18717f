"""The mean of a model's fold fits, for `refit=False`. Pickled stacks name this class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from dstack.data.labels import Classes
from dstack.data.rows import indexable, take
from dstack.models.columns import Seen, align


def _members_have(method: str) -> Callable[[FoldAverage], bool]:
    return lambda self: all(hasattr(member, method) for member in self.estimators_)


class FoldAverage(BaseEstimator):
    """Predicts with the mean of the models that were fitted on the folds.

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
        """Refuse: the fold models come from a stack's fit."""
        raise TypeError("A FoldAverage is fitted by a stack with refit=False, not on its own.")

    def mean(self, method: str, respond: Callable[[Any], Any]) -> Any:
        """Average `respond(model)`, the output of `method`, over the fold models."""
        outputs = [
            align(respond(member), method, seen, self._classes)
            for member, seen in zip(self.estimators_, self._seen, strict=True)
        ]
        if isinstance(outputs[0], list):
            return [np.mean(label, axis=0) for label in zip(*outputs, strict=True)]
        return np.mean(outputs, axis=0)

    def _mean_of(self, method: str, X: Any) -> Any:
        return self.mean(method, lambda member: getattr(member, method)(take(indexable(X))))

    @available_if(_members_have("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Return the mean probabilities."""
        return self._mean_of("predict_proba", X)

    @available_if(_members_have("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return the mean margins."""
        return self._mean_of("decision_function", X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean value, or the code of the class with the best mean score."""
        if self._classes is None:
            return self._mean_of("predict", X)
        proba = hasattr(self, "predict_proba")
        scores = self.predict_proba(X) if proba else self.decision_function(X)
        if isinstance(scores, list):
            return np.column_stack([label.argmax(axis=1) for label in scores])
        if scores.ndim == 1 or isinstance(self._classes, list):
            return (scores > (0.5 if proba else 0)).astype(int)
        return scores.argmax(axis=1)

    def __sklearn_tags__(self) -> Tags:
        members = getattr(self, "estimators_", None)
        return get_tags(members[0]) if members else super().__sklearn_tags__()
