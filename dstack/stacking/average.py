"""The mean of a model's fold fits, for `refit=False`. Pickled stacks name this class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from dstack.data.labels import Classes
from dstack.models.average import mean_output, predict_average
from dstack.models.columns import Seen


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
