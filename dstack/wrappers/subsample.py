"""Fit on a sample of the training rows."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from dstack.models.metadata import takes_weights
from dstack.models.parts import fresh, parts
from dstack.models.seeds import as_seed
from dstack.partitioned.piecewise import Reading
from dstack.wrappers.base import PiecewiseWrapper


class Subsample(PiecewiseWrapper):
    """Fit a model on a random sample of the training rows.

    Use it for a model that is too slow, or needs too much memory, for all the rows. In a
    stack, each fold draws its own sample from its training rows in all the partitions. The
    rows keep their order. The wrapper also works outside a stack, where Dask input gives
    lazy predictions.

    A classifier's sample is stratified and contains every class, so a very rare class gets
    more than its share. To correct for that, its rows get a lower weight. If the model
    accepts no weights, the class's probabilities are scaled down instead.

    Parameters
    ----------
    estimator : estimator
        Any classifier or regressor. Put a whole pipeline inside the wrapper: all its steps
        are then fitted on the sample.
    max_samples : int or float
        The most rows to learn from. A float above 0 and up to 1.0 is a share of the rows.
    random_state : int, RandomState or None, default=None
        Seeds the sample.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`.
    n_samples_ : int
        The number of rows in the sample.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for a classifier.

    See Also
    --------
    Blockwise : Fits a copy of a model on each partition.
    Incremental : Fits one model on every partition in turn.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.svm import SVC
    >>> from dstack import Subsample
    >>> X, y = load_digits(return_X_y=True)
    >>> model = Subsample(SVC(), max_samples=500, random_state=0).fit(X, y)
    >>> len(X), model.n_samples_
    (1797, 500)
    """

    _prior_factors: np.ndarray | None

    def __init__(self, estimator: Any, max_samples: int | float, random_state: Any = None) -> None:
        self.estimator = estimator
        self.max_samples = max_samples
        self.random_state = random_state

    def _reading(self) -> Reading:
        size = self.max_samples
        count = isinstance(size, numbers.Integral) and size >= 1
        if isinstance(size, bool) or not (count or (isinstance(size, float) and 0 < size <= 1)):
            raise ValueError(
                "max_samples must be a whole number of rows, 1 or more, or a share above 0 and up "
                f"to 1.0, got {size!r}."
            )
        return Reading(sample=size, seed=as_seed(self.random_state))

    def _fit_sample(self, X: Any, y: np.ndarray, factors: Any, **metadata: Any) -> None:
        self._prior_factors = None
        # A model that balances the classes does not need their true shares.
        balances = any(
            isinstance(own.get("class_weight"), str) for *_, own in parts(self.estimator)
        )
        if factors is not None and not balances:
            if takes_weights(self.estimator):
                metadata["sample_weight"] = factors * metadata.get("sample_weight", 1)
            elif hasattr(self.estimator, "predict_proba"):
                self._prior_factors = factors[np.unique(y, return_index=True)[1]]
        self.estimator_ = self._fit_inner(fresh(self.estimator), X, y, metadata)
        self.n_samples_ = len(y)
        self._record_input(X, y, np.unique(y) if is_classifier(self) else None)

    def _output(self, method: str, X: Any) -> Any:
        if self._prior_factors is None or method == "decision_function":
            return super()._output(method, X)
        scaled = super()._output("predict_proba", X) * self._prior_factors
        if method == "predict":
            return self.classes_[scaled.argmax(axis=1)]
        return scaled / scaled.sum(axis=1, keepdims=True)
