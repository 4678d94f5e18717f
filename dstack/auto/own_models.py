"""Make the user's own `estimators` ready for AutoStack's typed table and its weights."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state

from dstack.auto.encoders import DenseEncoder
from dstack.auto.learner import StandardTarget, fit_copy
from dstack.auto.portfolio import Recipes
from dstack.auto.sample import Sample
from dstack.data.messages import quoted, record
from dstack.data.rows import take
from dstack.models.metadata import takes_weights
from dstack.models.parts import parts
from dstack.stacking.parameters import is_dropped
from dstack.wrappers.base import PiecewiseWrapper
from dstack.wrappers.wrapper import Wrapper


def own_model(name: str, model: Any, recipes: Recipes, rows: Sample) -> Any:
    """Return one of the user's `estimators` as the stack is to fit it."""
    if is_dropped(model):
        return model
    if "sample_weight" in rows.given and not takes_weights(model):
        record(
            f"The model {quoted(name)} takes no sample_weight, so it learns from rows that are "
            "drawn in proportion to their weights."
        )
        model = _resampled(model)
    return _encoded(model, recipes)


def _encoded(model: Any, recipes: Recipes) -> Any:
    """Return the model behind AutoStack's encoders, unless it has a pipeline of its own."""
    if any(isinstance(part, Pipeline) for _, part, _ in parts(model)):
        return model
    if isinstance(model, PiecewiseWrapper):
        return clone(model).set_params(estimator=_encoded(model.estimator, recipes))
    # The matrix is in single precision, and some models then convert y to match.
    model = StandardTarget(model) if recipes.badly_scaled else model
    encoders = [("table", recipes.table_encoder()), ("encode", DenseEncoder(recipes.n_codes))]
    return Pipeline([*encoders, ("model", model)])


def _resampled(model: Any) -> Any:
    """Return the model in `Resampled`, inside any wrapper that reads partitions."""
    if isinstance(model, PiecewiseWrapper):
        return clone(model).set_params(estimator=_resampled(model.estimator))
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
