"""Give weights to a model that takes none, by drawing its training rows."""

from __future__ import annotations

import inspect
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import check_random_state

from dstack.auto.learner import fit_copy
from dstack.data.rows import take
from dstack.models.metadata import last_step
from dstack.wrappers.base import PiecewiseWrapper
from dstack.wrappers.wrapper import Wrapper


def takes_weights(model: Any) -> bool:
    """Whether `sample_weight` reaches the estimator that makes a model's predictions."""
    model = last_step(model)
    parameters = inspect.signature(model.fit).parameters
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    inner = getattr(model, "estimator", getattr(model, "regressor", None))
    if inner is not None and (open_ended or isinstance(model, PiecewiseWrapper)):
        return takes_weights(inner)
    return open_ended or "sample_weight" in parameters


def resampled(model: Any) -> Any:
    """Return the model in `Resampled`, inside any wrapper that reads partitions."""
    if isinstance(model, PiecewiseWrapper):
        return clone(model).set_params(estimator=resampled(model.estimator))
    return Resampled(model)


class Resampled(Wrapper):
    """Fit a model on rows that each occur in proportion to their weight.

    The sample is systematic: a row of twice the mean weight occurs exactly twice, so equal weights
    change nothing.
    """

    def __init__(self, estimator: Any, random_state: Any = None) -> None:
        self.estimator = estimator
        self.random_state = random_state

    def fit(self, X: Any, y: np.ndarray, sample_weight: Any = None, groups: Any = None) -> Self:
        """Draw the rows, and fit a copy of `estimator` on them."""
        y = np.asarray(y)
        weight = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        ends = np.cumsum(weight / weight.mean()) + check_random_state(self.random_state).random()
        times = np.diff(np.floor(ends), prepend=0).astype(np.intp)
        if is_classifier(self):
            self.classes_, first = np.unique(y, return_index=True)
            # The probabilities must have a column for every class.
            times[first] += ~np.isin(self.classes_, y[times > 0])
        rows = np.repeat(np.arange(len(y)), times)
        given = {} if groups is None else {"groups": groups[rows]}
        self.estimator_ = fit_copy(self.estimator, take(X, rows), y[rows], given)
        return self

    def _respond(self, method: str, X: Any) -> Any:
        return getattr(self.estimator_, method)(X)
