"""Fit a copy on each partition. Pickled stacks name this class, so it stays here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier

from dstack.data.labels import codes_of
from dstack.data.rows import indexable, n_rows, take
from dstack.engine.warnings import warn
from dstack.models.cloning import fresh
from dstack.models.columns import align
from dstack.models.relabel import narrow
from dstack.models.threads import within_limit
from dstack.partitioned.piecewise import Reading
from dstack.wrappers.base import PiecewiseWrapper


class Blockwise(PiecewiseWrapper):
    """Fit one copy of a model on each partition, and average the copies' predictions.

    Each partition should look like the whole: shuffle data that is sorted by the target. A copy
    gives no probability to the classes that its partition lacks. Predicting takes time in
    proportion to the number of partitions.

    Parameters
    ----------
    estimator : estimator
        Any classifier or regressor. Each copy of a pipeline fits its own steps.

    Attributes
    ----------
    estimators_ : list
        The fitted copies. Each knows a class by its position among those of its own partition.
    weights_ : ndarray
        What each copy counts for in the average: its number of rows, or their total weight.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from dstack import Blockwise
    >>> len(Blockwise(Ridge()).fit(*load_diabetes(return_X_y=True)).estimators_)
    1
    """

    estimators_: list[Any]

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def _reading(self) -> Reading:
        return Reading(apart=True)

    def _fit_part(self, X: Any, y: np.ndarray, classes: Any, **metadata: Any) -> None:
        self._note(X, y, classes)
        weight = float(np.sum(metadata.get("sample_weight", len(y))))
        member, seen = fresh(self.estimator), None
        if classes is not None:
            # Some models demand the codes 0, 1, ... with no gap, and most refuse a single class.
            seen, y = np.unique(codes_of(y, classes), return_inverse=True)
            narrow(member, seen, classes)
            member = DummyClassifier() if len(seen) == 1 < len(classes) else member
        self.estimators_ = [self._fit_inner(member, X, y, metadata)] if weight else []
        self._seen: list[Any] = [seen] * len(self.estimators_)
        self.weights_ = np.full(len(self.estimators_), weight)

    def _merge(self, copies: Sequence[Blockwise]) -> Self:
        self.__dict__.update(vars(copies[0]))
        self.estimators_ = [member for each in copies for member in each.estimators_]
        self._seen = [seen for each in copies for seen in each._seen]
        self.weights_ = np.concatenate([each.weights_ for each in copies])
        if is_classifier(self) and any(len(seen) == 1 for seen in self._seen):
            warn(
                "Some partitions have only one class, so Blockwise learns nothing from them but "
                "that class's share. Shuffle the rows across the partitions, or use Subsample.",
                UserWarning,
            )
        return self

    def _output(self, method: str, X: Any) -> Any:
        X = indexable(X)
        if method != "predict" or not is_classifier(self):
            return self._mean(method, X)
        by = next(m for m in ("predict_proba", "decision_function", "predict") if hasattr(self, m))
        scores = self._mean(by, X)
        return self.classes_[
            (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        ]

    def _mean(self, method: str, X: Any) -> np.ndarray:
        shares = self.weights_ / self.weights_.sum()
        total: Any = 0.0
        for member, seen, share in zip(self.estimators_, self._seen, shares, strict=True):
            total += share * self._member_output(member, seen, method, X)
        return total

    def _member_output(self, member: Any, seen: Any, method: str, X: Any) -> np.ndarray:
        """Return one copy's output in terms of all the classes; for labels, as a vote."""
        if seen is None:
            return np.asarray(within_limit(member).predict(take(X)), dtype=float)
        if len(seen) == 1 and method == "decision_function":
            output = np.ones((n_rows(X), 1))
        else:
            output = np.asarray(getattr(within_limit(member), method)(take(X)))
        lacking = len(seen) < len(self.classes_)
        output = align(output, method, seen if lacking else None, self.classes_)
        if method == "predict":
            return output.reshape(-1, 1) == np.arange(len(self.classes_))
        return output.astype(float, copy=False)
