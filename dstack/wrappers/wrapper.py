"""What every wrapper has: the methods, and the tags, of the estimator inside it."""

from __future__ import annotations

import copy
from typing import Any

from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from dstack import legacy
from dstack.data.lazy import score_model


def _inner_has(method: str) -> Any:
    return available_if(lambda self: hasattr(getattr(self, "estimator_", self.estimator), method))


class Wrapper(MetaEstimatorMixin, BaseEstimator):
    """A classifier or a regressor, whichever `estimator` is."""

    estimator: Any
    estimator_: Any

    def _respond(self, method: str, X: Any) -> Any:
        raise NotImplementedError

    def predict(self, X: Any) -> Any:
        """Predict the class or the value of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, with the same columns as in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        return self._respond("predict", X)

    @_inner_has("predict_proba")
    def predict_proba(self, X: Any) -> Any:
        """Predict the probability of each class, if `estimator` has probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, with the same columns as in `fit`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return self._respond("predict_proba", X)

    @_inner_has("decision_function")
    def decision_function(self, X: Any) -> Any:
        """Return the margins of each row, if `estimator` has margins.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, with the same columns as in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, the margin of the second class. Otherwise, one column per class.
        """
        return self._respond("decision_function", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, with the same columns as in `fit`.
        y : array-like
            The true target of each row.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        float
            The score. Greater is better.
        """
        return score_model(self, X, y, sample_weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy.upgraded(type(self), state))

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), copy.deepcopy(get_tags(self.estimator))
        tags.estimator_type, tags.input_tags = inner.estimator_type, inner.input_tags
        tags.classifier_tags, tags.regressor_tags = inner.classifier_tags, inner.regressor_tags
        tags.target_tags.required = True
        return tags
