"""The bodies of jobs: one model, or the steps that several share, on one split.

Nothing here knows of Dask. Every body copies what it hands to a model, so a model that writes
into its input harms no other.
"""

from __future__ import annotations

import copy
import uuid
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, TypedDict

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dstack.cache.own_code import PROCESS, OwnCode
from dstack.data.labels import Classes
from dstack.data.rows import n_rows, take, take_metadata
from dstack.models.columns import Kind, Seen, align, kind_of, to_columns
from dstack.models.metadata import Route, consumed, is_frozen, routing_enabled
from dstack.models.parts import fresh
from dstack.models.relabel import recode
from dstack.models.threads import capped
from dstack.plan import out_of_bag
from dstack.plan.folds import Split
from dstack.plan.probe import Probe, answer, probe_rows


@dataclass(frozen=True, eq=False)
class Model:
    """A base model, ready to be cloned and fitted: seeded, and naming classes by their codes."""

    name: str
    estimator: Any
    method: str
    route: Route = field(default_factory=dict)
    finite: bool = True
    """Whether a prediction of NaN or infinity is a failure."""
    predict_route: Route = field(default_factory=dict)
    """The metadata that `method` is given, for the rows that it predicts."""
    width: int | None = None
    """The number of columns that level 2 needs from the model, if it needs a certain number."""
    out_of_bag: bool = False
    """Whether one fit on all the rows also predicts them, in place of the folds."""
    cross_fitted: bool = False
    """Whether its one result was put together, outside the plan, from fits within the folds."""
    own_code: OwnCode | None = None
    """The user's own code in the model, if its fits have to be checked against the caller."""
    resources: Mapping[str, float] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        """What the model's columns hold."""
        return kind_of(self.estimator, self.method)

    @property
    def one_result(self) -> bool:
        """Whether the result for all the rows holds every fold's predictions too."""
        return self.out_of_bag or self.cross_fitted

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
    coded: bool = True
    """Whether y holds positions in `classes`. The textbook's functions pass the labels instead."""

    def routed(self, route: Route, rows: Any) -> dict[str, Any]:
        """Return the keywords for a call on `rows`."""
        wanted = {name: self.metadata[name] for name in route.values()}
        values = take_metadata(wanted, rows, len(self.y))
        return {keyword: values[name] for keyword, name in route.items()}

    def take(self, rows: np.ndarray) -> Target:
        """Return the target of some of the rows."""
        return replace(
            self, y=self.y[rows], metadata=take_metadata(self.metadata, rows, len(self.y))
        )


@dataclass(frozen=True, eq=False)
class Transformed:
    """A split's rows after some shared steps."""

    sides: dict[str, Any]
    """The rows by their use: "train", and perhaps "test" and "probe"."""
    steps: list[tuple[str, Any]]
    """Each step, with a token unique to its fit. The step is None if nothing will need it."""
    raw_probe: Any
    """The probe's rows before any step."""


class Result(TypedDict):
    """What a fit gives. Plain data, because the cache stores it."""

    columns: np.ndarray | None
    estimator: Any
    seen: Seen
    tokens: list[str]
    """The tokens of the estimator's leading steps, where those were shared."""
    seconds: NotRequired[float]
    """What the fit took in earlier jobs, where it was done in several."""
    out_of_bag: NotRequired[np.ndarray]
    """The columns of the training rows, which stand for the results of all the folds."""
    probe: NotRequired[Probe]


class OnlyClass(ClassifierMixin, BaseEstimator):
    """Replaces a model whose training rows are all of one class, which most models refuse."""

    def fit(self, X: Any, y: Any, **metadata: Any) -> OnlyClass:
        """Learn nothing."""
        self.classes_ = np.zeros(1, dtype=int)
        return self

    def predict_proba(self, X: Any, **metadata: Any) -> np.ndarray:
        """Give the class a probability of 1."""
        return np.ones((n_rows(X), 1))

    decision_function = predict_proba

    def predict(self, X: Any, **metadata: Any) -> np.ndarray:
        """Give the class."""
        return np.zeros(n_rows(X), dtype=int)


def fit_steps(
    model: Model, start: int, stop: int, probed: bool, source: Any, target: Target, split: Split
) -> Transformed:
    """Fit steps `start` to `stop` of a pipeline, as the pipeline would, and apply them."""
    positions = _positions(split, target, probed=probed)
    with config_context(**target.config):
        own = fresh(model.estimator.steps[start:stop])
        part = _with_steps(model.estimator, [*own, (model.estimator.steps[-1][0], "passthrough")])
        part.memory = None  # One pipeline's cache must not answer for the others.
        y, keywords, seen = _fit_arguments(model, part, route_of(part, model.route), target, split)
        if _is_one_class(seen):
            part, keywords = part[-1:], {}  # `OnlyClass` will replace all the steps.
        with capped(part):
            X = _rows(model, source, positions, "train")
            sides = {"train": part.fit_transform(X, y, **keywords)}
            fitted = [step for _, step in part.steps[:-1]]
            for side in list(positions)[1:]:
                sides[side] = _rows(model, source, positions, side)
                for step in fitted:
                    sides[side] = apply_step(step, sides[side])
    steps = [(uuid.uuid4().hex, step if split.keep or probed else None) for step in fitted]
    raw_probe = _raw_probe(model, source, positions) if probed else None
    return Transformed(sides, [*_steps_of(source), *steps], raw_probe)


def fit_model(model: Model, source: Any, target: Target, split: Split) -> Result:
    """Fit a model on a split and predict its test rows.

    `source` is X, or the `Transformed` rows if the pipeline's first steps are fitted already.
    """
    shared, whole, code = _steps_of(source), model.estimator, model.own_code
    # A probe shows whether two processes predict alike. A second process is involved if this one
    # is a worker, if a worker may have fitted the shared steps, or if the model is kept for later.
    probed = code is not None and (code.process != PROCESS or bool(shared) or split.keep)
    positions = _positions(split, target, probed=probed)
    with config_context(**target.config):
        rest = fresh(_with_steps(whole, whole.steps[len(shared) :]) if shared else whole)
        route = route_of(rest, model.route) if shared else model.route
        y, keywords, seen = _fit_arguments(model, rest, route, target, split)
        rest = OnlyClass() if _is_one_class(seen) else rest
        result = Result(columns=None, estimator=None, seen=seen, tokens=[t for t, _ in shared])

        def columns_of(output: Any, n: int) -> np.ndarray:
            output = align(output, model.method, seen, target.classes)
            return to_columns(output, model.method, target.classes, n)

        def arguments(side: str) -> tuple[Any, dict[str, Any]]:
            X = _rows(model, source, positions, side)
            return X, target.routed(model.predict_route, positions[side])

        bagged = model.out_of_bag and not _is_one_class(seen)
        recording: Any = out_of_bag.recording(rest) if bagged else nullcontext([])
        with capped(rest):
            with recording as bags:
                rest.fit(_rows(model, source, positions, "train"), y, **keywords)
            if split.test is not None:
                X, keywords = arguments("test")
                columns = columns_of(
                    getattr(rest, model.method)(X, **keywords), len(target.y[split.test])
                )
                result["columns"] = checked(model, columns)
            if probed:
                X, keywords = arguments("probe")
                there = answer(rest, model.method, X, keywords)
        if model.out_of_bag:
            columns = columns_of(bags[0] if bagged else np.ones((len(y), 1)), len(y))
            result["out_of_bag"] = _without_gaps(model, columns, source, target, split)
    estimator = rest
    if shared and (split.keep or probed) and not _is_one_class(seen):
        first = [(name, step) for (name, _), (_, step) in zip(whole.steps, shared, strict=False)]
        estimator = _with_steps(whole, [*first, *rest.steps])
    if split.keep:
        result["estimator"] = estimator
    if probed and not _is_one_class(seen):
        X = _raw_probe(model, source, positions)
        result["probe"] = Probe(
            estimator=estimator, method=model.method, X=X, keywords=keywords, columns=there
        )
    return result


def fault_in(model: Model, columns: np.ndarray | None) -> str | None:
    """Say why level 2 could not learn from a model's predictions; None if it could."""
    if columns is None:
        return None
    if model.finite and not np.isfinite(columns).all():
        return f"{model.method} returned NaN or infinity, which level 2 cannot use."
    if not columns.shape[1]:
        return f"{model.method} returned no column for level 2."
    if model.width not in (None, columns.shape[1]):
        return (
            f"{model.method} returned {columns.shape[1]} columns, and a named combiner weighs "
            f"{model.width} from each model. Use an estimator as final_estimator, or make a model "
            "of each column."
        )
    return None


def checked(model: Model, columns: np.ndarray) -> np.ndarray:
    """Return the predictions, or raise if level 2 could not learn from them."""
    if (fault := fault_in(model, columns)) is not None:
        raise ValueError(fault)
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


def _fit_arguments(
    model: Model, estimator: Any, route: Route, target: Target, split: Split
) -> tuple[np.ndarray, dict[str, Any], Seen]:
    """Return the y and keywords of a fit, and the classes that it sees; relabel `estimator`."""
    y, keywords = take(target.y, split.train), target.routed(route, split.train)
    if not (target.coded and model.learns_classes):
        return y, keywords, None
    return recode(estimator, y, keywords, target.classes)


def _without_gaps(
    model: Model, columns: np.ndarray, source: Any, target: Target, split: Split
) -> np.ndarray:
    """Complete a forest's out-of-bag columns, by further fits that hold the missing rows out."""
    train = np.arange(len(target.y))[split.train]
    plain = replace(model, out_of_bag=False, own_code=None)

    def hold_out(others: np.ndarray, rows: np.ndarray) -> Any:
        inner = source
        if isinstance(source, Transformed):
            X = source.sides["train"]
            inner = replace(source, sides={"train": take(X, others), "test": take(X, rows)})
        return fit_model(plain, inner, target, Split(None, train[others], train[rows]))["columns"]

    return checked(model, out_of_bag.fill_gaps(columns, hold_out))


def _is_one_class(seen: Seen) -> bool:
    return isinstance(seen, np.ndarray) and len(seen) == 1


def _steps_of(source: Any) -> list[tuple[str, Any]]:
    return source.steps if isinstance(source, Transformed) else []


def _positions(split: Split, target: Target, *, probed: bool) -> dict[str, Any]:
    """Return the rows of each side of the split that a job uses, the training side first."""
    probe = probe_rows(split.train, len(target.y)) if probed else None
    sides = {"train": split.train, "test": split.test, "probe": probe}
    return {side: rows for side, rows in sides.items() if rows is not None}


def _rows(model: Model, source: Any, positions: dict[str, Any], side: str) -> Any:
    if isinstance(source, Transformed):
        return copy.deepcopy(source.sides[side])
    rows = take(source, positions[side])
    # The columns of a precomputed kernel are training rows too.
    return rows[:, positions["train"]] if get_tags(model.estimator).input_tags.pairwise else rows


def _raw_probe(model: Model, source: Any, positions: dict[str, Any]) -> Any:
    shared = isinstance(source, Transformed)
    return source.raw_probe if shared else _rows(model, source, positions, "probe")


def _with_steps(template: Pipeline, steps: list[tuple[str, Any]]) -> Pipeline:
    """Return a pipeline with other steps. Unlike a slice, it keeps every setting."""
    pipeline = copy.copy(template)
    pipeline.steps = steps
    return pipeline
