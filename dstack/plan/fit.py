"""The bodies of jobs: one model, or the steps that several share, on one split.

Nothing here knows of Dask. Every body copies what it hands to a model, so a model that writes
into its input harms no other.
"""

from __future__ import annotations

import copy
import uuid
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dstack.data.labels import Classes
from dstack.data.rows import n_rows, take, take_metadata
from dstack.models.cloning import fresh
from dstack.models.columns import Kind, Seen, align, kind_of, seen_in, to_columns
from dstack.models.metadata import Route, consumed, is_frozen, routing_enabled
from dstack.models.relabel import narrow, relabel_metadata
from dstack.models.threads import capped
from dstack.plan.folds import Split


@dataclass(frozen=True, eq=False)
class Model:
    """A base model, ready to be cloned and fitted: seeded, and speaking of classes by code."""

    name: str
    estimator: Any
    method: str
    route: Route = field(default_factory=dict)
    finite: bool = True
    """Whether a prediction of NaN or infinity is a failure."""

    @property
    def kind(self) -> Kind:
        """What the model's columns hold."""
        return kind_of(self.estimator, self.method)

    @property
    def learns_classes(self) -> bool:
        """Whether the model will know only those classes that its training rows have."""
        return self.kind != "value" and not is_frozen(self.estimator)


@dataclass(frozen=True, eq=False)
class Target:
    """All that a fit needs besides X and its rows."""

    y: np.ndarray
    classes: Classes
    metadata: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=get_config)
    """scikit-learn's configuration is per thread, so the caller's has to travel."""

    @property
    def codes(self) -> np.ndarray:
        """The codes of all the classes."""
        return np.arange(0 if self.classes is None else len(self.classes))

    def routed(self, route: Route, rows: Any) -> dict[str, Any]:
        """Return the keywords for a fit on `rows`."""
        wanted = {name: self.metadata[name] for name in route.values()}
        values = take_metadata(wanted, rows, len(self.y))
        return {keyword: values[name] for keyword, name in route.items()}


@dataclass(frozen=True, eq=False)
class Transformed:
    """A split's rows after some shared steps."""

    train: Any
    test: Any
    steps: list[tuple[str, Any]]
    """Each step, with a token unique to its fit. The step is None unless the split keeps it."""


class Result(TypedDict):
    """What a fit gives. Plain data, because the cache stores it."""

    columns: np.ndarray | None
    estimator: Any
    seen: Seen
    tokens: list[str]
    """The tokens of the estimator's leading steps, where those were shared."""
    seconds: NotRequired[float]
    """What the fit took in earlier jobs, where it was done in several."""


class OnlyClass(ClassifierMixin, BaseEstimator):
    """Stands in for a model whose training rows are all of one class, which most refuse."""

    def fit(self, X: Any, y: Any, **metadata: Any) -> OnlyClass:
        """Learn nothing."""
        self.classes_ = np.zeros(1, dtype=int)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Be certain."""
        return np.ones((n_rows(X), 1))

    decision_function = predict_proba

    def predict(self, X: Any) -> np.ndarray:
        """Give the class."""
        return np.zeros(len(self.predict_proba(X)), dtype=int)


def fit_steps(
    model: Model, start: int, stop: int, source: Any, target: Target, split: Split
) -> Transformed:
    """Fit steps `start` to `stop` of a pipeline, as the pipeline would, and apply them."""
    with config_context(**target.config):
        own = fresh(model.estimator.steps[start:stop])
        part = _with_steps(model.estimator, [*own, (model.estimator.steps[-1][0], "passthrough")])
        part.memory = None  # One pipeline's cache must not answer for the others.
        y, keywords, seen = _lesson(model, part, route_of(part, model.route), target, split)
        if _is_one_class(seen):
            part, keywords = part[-1:], {}  # `OnlyClass` will stand in for all the steps.
        with capped(part):
            train = part.fit_transform(_rows(model, source, split, "train"), y, **keywords)
            fitted = [step for _, step in part.steps[:-1]]
            test = None
            if split.test is not None:
                test = _rows(model, source, split, "test")
                for step in fitted:
                    test = apply_step(step, test)
    steps = [(uuid.uuid4().hex, step if split.keep else None) for step in fitted]
    return Transformed(train, test, [*_steps_of(source), *steps])


def fit_model(model: Model, source: Any, target: Target, split: Split) -> Result:
    """Fit a model on a split and predict its test rows.

    `source` is X, or the `Transformed` rows if the pipeline's first steps are fitted already.
    """
    shared = _steps_of(source)
    with config_context(**target.config):
        whole = model.estimator
        estimator = fresh(_with_steps(whole, whole.steps[len(shared) :]) if shared else whole)
        route = route_of(estimator, model.route) if shared else model.route
        y, keywords, seen = _lesson(model, estimator, route, target, split)
        if _is_one_class(seen):
            estimator = OnlyClass()
        columns = None
        with capped(estimator):
            estimator.fit(_rows(model, source, split, "train"), y, **keywords)
            if split.test is not None:
                output = getattr(estimator, model.method)(_rows(model, source, split, "test"))
                output = align(output, model.method, seen, target.classes)
                columns = check_finite(model, to_columns(output, model.method, target.classes))
    if split.keep and shared:
        first = [(name, step) for (name, _), (_, step) in zip(whole.steps, shared, strict=False)]
        estimator = _with_steps(whole, [*first, *estimator.steps])
    tokens = [token for token, _ in shared]
    kept = estimator if split.keep else None
    return Result(columns=columns, estimator=kept, seen=seen, tokens=tokens)


def is_acceptable(model: Model, columns: np.ndarray | None) -> bool:
    """Whether level 2 can learn from these predictions."""
    return columns is None or not model.finite or bool(np.isfinite(columns).all())


def check_finite(model: Model, columns: np.ndarray) -> np.ndarray:
    """Return the predictions, if they are acceptable."""
    if not is_acceptable(model, columns):
        raise ValueError(f"{model.method} returned NaN or infinity, which level 2 cannot use.")
    return columns


def apply_step(step: Any, X: Any) -> Any:
    """Transform by a pipeline's fitted step."""
    return X if step is None or isinstance(step, str) else step.transform(X)


def route_of(part: Pipeline, route: Route) -> Route:
    """Return the share of a pipeline's route that goes to some of its steps."""
    if routing_enabled():
        return {keyword: route[keyword] for keyword in consumed(part, list(route))}
    steps = {name for name, step in part.steps if not isinstance(step, str)}
    return {key: name for key, name in route.items() if key.partition("__")[0] in steps}


def _lesson(
    model: Model, estimator: Any, route: Route, target: Target, split: Split
) -> tuple[np.ndarray, dict[str, Any], Seen]:
    """Return the y and keywords of a fit, and the classes that it sees; relabel `estimator`."""
    y, keywords = take(target.y, split.train), target.routed(route, split.train)
    seen = seen_in(y, target.classes) if model.learns_classes else None
    if isinstance(seen, np.ndarray):
        # Some models demand the codes 0, 1, ... with no gap.
        y, keywords = np.searchsorted(seen, y), relabel_metadata(keywords, seen)
        narrow(estimator, seen, target.codes)
    return y, keywords, seen


def _is_one_class(seen: Seen) -> bool:
    return isinstance(seen, np.ndarray) and len(seen) == 1


def _steps_of(source: Any) -> list[tuple[str, Any]]:
    return source.steps if isinstance(source, Transformed) else []


def _rows(model: Model, source: Any, split: Split, side: str) -> Any:
    if isinstance(source, Transformed):
        return copy.deepcopy(getattr(source, side))
    rows = take(source, getattr(split, side))
    # The columns of a precomputed kernel are training rows too.
    return rows[:, split.train] if get_tags(model.estimator).input_tags.pairwise else rows


def _with_steps(template: Pipeline, steps: list[tuple[str, Any]]) -> Pipeline:
    """Unlike a slice, this keeps every setting of the pipeline."""
    pipeline = copy.copy(template)
    pipeline.steps = steps
    return pipeline
