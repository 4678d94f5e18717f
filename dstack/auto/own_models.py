"""Make the user's own `estimators` ready for AutoStack's typed table and its weights."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state

from dstack.auto.as_written import (
    AsWritten,
    LowerCase,
    WithoutTopics,
    asks_as_written,
    with_text_as_written,
)
from dstack.auto.encoders import DenseEncoder
from dstack.auto.learner import StandardTarget, fit_copy
from dstack.auto.portfolio import Recipes
from dstack.auto.sample import Sample
from dstack.auto.table import TypedTable
from dstack.auto.text import with_topics
from dstack.data.messages import quoted, record
from dstack.data.rows import take
from dstack.models.metadata import takes_weights
from dstack.models.parts import parts
from dstack.plan.prefixes import is_plain_pipeline
from dstack.stacking.parameters import is_dropped
from dstack.wrappers.base import PiecewiseWrapper
from dstack.wrappers.wrapper import Wrapper

_TEXT_STEP = "dstack-text"


def own_models(
    estimators: Sequence[tuple[str, Any]], recipes: Recipes, rows: Sample, X: Any
) -> tuple[list[tuple[str, Any]], TypedTable]:
    """Return the user's `estimators` as the stack is to fit them, and the table for all models.

    `rows` were typed, and perhaps sampled, from X.
    """
    table, written = with_topics(rows.X), any(asks_as_written(model) for _, model in estimators)
    own = [
        (name, model if is_dropped(model) else _own_model(name, model, recipes, rows, written))
        for name, model in estimators
    ]
    return own, with_text_as_written(table, X, rows.positions) if written else table


def _own_model(name: str, model: Any, recipes: Recipes, rows: Sample, written: bool) -> Any:
    asks, model = asks_as_written(model), _inside(model, _unwrapped)
    if "sample_weight" in rows.given and not takes_weights(model):
        record(
            f"The model {quoted(name)} takes no sample_weight, so it learns from rows that are "
            "drawn in proportion to their weights."
        )
        model = _inside(model, Resampled)
    if not (asks or any(isinstance(part, Pipeline) for _, part, _ in parts(model))):
        return _inside(model, partial(_encoded, recipes))
    texts = tuple(column.name for column in recipes.columns if column.type == "text")
    if not (written and texts):
        return model
    return _inside(model, partial(_after, WithoutTopics(texts) if asks else LowerCase(texts)))


def _inside(model: Any, change: Callable[[Any], Any]) -> Any:
    """Return the model as changed, inside any wrapper that reads partitions."""
    if isinstance(model, PiecewiseWrapper):
        return clone(model).set_params(estimator=_inside(model.estimator, change))
    return change(model)


def _unwrapped(model: Any) -> Any:
    return model.estimator if isinstance(model, AsWritten) else model


def _encoded(recipes: Recipes, model: Any) -> Pipeline:
    """Return the model behind AutoStack's encoders."""
    # The matrix is in single precision, and some models then convert y to match.
    model = StandardTarget(model) if recipes.badly_scaled else model
    encoders = [("table", recipes.table_encoder()), ("encode", DenseEncoder(recipes.n_codes))]
    return Pipeline([*encoders, ("model", model)])


def _after(step: Any, model: Any) -> Pipeline:
    """Return the model behind a step. A pipeline stays flat, so that its steps can be shared."""
    if not is_plain_pipeline(model):
        return Pipeline([(_TEXT_STEP, step), ("model", model)])
    return copy.copy(model).set_params(steps=[(_TEXT_STEP, step), *model.steps])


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
