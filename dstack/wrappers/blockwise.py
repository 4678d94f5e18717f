"""Fit a copy on each partition."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.utils.validation import check_scalar

from dstack.data.labels import codes_of
from dstack.engine.warnings import warn
from dstack.models.average import predict_average
from dstack.models.parts import fresh
from dstack.models.relabel import recode, relabel
from dstack.partitioned.piecewise import Reading
from dstack.wrappers.base import PiecewiseWrapper


class Blockwise(PiecewiseWrapper):
    """Fit a copy of a model on each partition, and average the copies' predictions.

    Use it for a model that has no `partial_fit`, when the data is larger than memory. The
    wrapper's size and its time to predict grow with the number of copies. It also works
    outside a stack, where Dask input gives lazy predictions.

    If the partitions differ from each other, as in a sorted table, each copy learns from a
    random sample of the same size instead. A copy gives a probability of zero to the
    classes that are missing from its rows.

    Parameters
    ----------
    estimator : estimator
        Any classifier or regressor. Put a whole pipeline inside the wrapper: each copy then
        fits its own steps.
    max_estimators : int, default=None
        The most copies to fit. If there are more partitions, this many evenly spaced ones
        are used. None uses every partition.

    Attributes
    ----------
    estimators_ : list of estimator
        The fitted copies. Each knows a class by its position among the classes of its own
        partition.
    weights_ : ndarray of shape (n_estimators,)
        Each copy's weight in the average: its number of rows, or their total weight.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for a classifier.

    See Also
    --------
    Incremental : Fits one model on every partition in turn.
    Subsample : Fits one model on a sample of the rows.

    Examples
    --------
    >>> import dask.array as da
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from dstack import Blockwise
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = Blockwise(Ridge()).fit(da.from_array(X, chunks=(221, -1)), y)
    >>> model.weights_
    array([221., 221.])
    """

    estimators_: list[Any]

    def __init__(self, estimator: Any, max_estimators: int | None = None) -> None:
        self.estimator = estimator
        self.max_estimators = max_estimators

    def _reading(self) -> Reading:
        if self.max_estimators is None:
            return Reading(copies=math.inf)
        return Reading(
            copies=check_scalar(self.max_estimators, "max_estimators", Integral, min_val=1)
        )

    def _fit_partition(self, X: Any, y: np.ndarray, classes: Any, **metadata: Any) -> None:
        self._record_input(X, y, classes)
        weight = float(np.sum(metadata.get("sample_weight", len(y))))
        member, seen = fresh(self.estimator), None
        if classes is not None:
            relabel(member, classes)
            y, metadata, seen = recode(member, codes_of(y, classes), metadata, classes)
            # Most models refuse a single class.
            member = DummyClassifier() if seen is not None and len(seen) == 1 else member
        self.estimators_ = [self._fit_inner(member, X, y, metadata)] if weight else []
        self._seen: list[Any] = [seen] * len(self.estimators_)
        self.weights_ = np.full(len(self.estimators_), weight)

    def _merge(self, copies: Sequence[Blockwise]) -> Self:
        self.__dict__.update(vars(copies[0]))
        self.estimators_ = [member for each in copies for member in each.estimators_]
        self._seen = [seen for each in copies for seen in each._seen]
        self.weights_ = np.concatenate([each.weights_ for each in copies])
        lacking = [seen for seen in self._seen if seen is not None]
        if 2 * sum(len(seen) == 1 for seen in lacking) > len(self._seen):
            warn(
                "Most partitions have only one class, so Blockwise learns nothing from them but "
                "that class's share. Use larger partitions, or Subsample."
            )
        all_lack = self.max_estimators and lacking and len(lacking) == len(self._seen)
        if all_lack and len(np.unique(np.concatenate(lacking))) < len(self.classes_):
            warn(
                "Some classes are in none of the partitions that Blockwise learns from, so it "
                "never predicts them. Raise max_estimators, or use Subsample."
            )
        return self

    def _output(self, method: str, X: Any) -> Any:
        classes = getattr(self, "classes_", None)
        mean = predict_average(self.estimators_, self._seen, classes, method, X, self.weights_)
        return classes[mean] if classes is not None and method == "predict" else mean
