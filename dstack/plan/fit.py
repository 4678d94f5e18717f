"""The bodies of jobs: one model, or the steps that several share, on one split.

Nothing here knows of Dask. Every body copies what it hands to a model, so a model that writes
into its input harms no other.
"""

from __future__ import annotations

import copy
import uuid
from collections.abc import Mapping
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
from dstack.models.seeds import derive, drawing_from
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
    seed: int | None = None
    """Stands in for NumPy's global generator, if the model may use that. No cache key holds it."""

    def seed_for(self, *place: Any) -> int | None:
        """Return the seed of one fit, which does not depend on when or where that runs."""
        return None if self.seed is None else derive(self.seed, "/".join(map(str, place)))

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
    """scikit-learn's configuration is per thread, so the caller's must be sent along."""
    coded: bool = True
    """Whether y holds positions in `classes`. The textbook's functions pass the labels instead."""

    @property
    def strata(self) -> np.ndarray:
        """Each row's class code; zeros unless there is one class per row."""
        return strata_of(self.y, self.classes)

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


def strata_of(y: np.ndarray, classes: Classes) -> np.ndarray:
    """Return the codes of a target that has one class per row, and zeros for any other."""
    return y if isinstance(classes, np.ndarray) else np.zeros(len(y), dtype=np.intp)


@dataclass(frozen=True, eq=False)
class Transformed:
    """A split's rows after some shared steps."""

    sides: dict[str, Any]
    """The rows by their use: "train", and perhaps "test" and "probe"."""
    steps: list[tuple[str, Any]]
    """Each step, with a token unique to its fit. The step is None if nothing will need it."""
    raw_probe: Any
    """The probe's rows before any step."""


@dataclass(frozen=True, eq=False)
class AllRows:
    """All the rows after some fixed steps, which serve every split."""

    X: Any
    steps: list[tuple[str, Any]]
    """Each step, with a token that names it and those before it."""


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
    """A forest's out-of-bag predictions, which replace the results of all the folds."""
    held_out: NotRequired[np.ndarray]
    """A cross-fitted model's predictions for its training rows, from fits within the folds."""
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


def fit_model(model: Model, source: Any, target: Target, split: Split, X: Any = None) -> Result:
    """Fit a model on a split's training rows, and predict its test rows.

    `source` is X or, if the pipeline's first steps have run already, `Transformed` or `AllRows`.
    A probe of `AllRows` also needs `X`.
    If this raises, the engine hands the error on as a value, a `Failed`.
    """
    sides = _Sides(model, source, target, split, X, probed=_needs_probe(model, source, split))
    with config_context(**target.config):
        estimator, route = sides.unfitted_rest()
        y, keywords, seen = sides.fit_arguments(estimator, route)
        if _is_one_class(seen):
            return _only_class(sides, seen)
        result = Result(columns=None, estimator=None, seen=seen, tokens=sides.tokens)
        with capped(estimator), drawing_from(model.seed_for(model.name, split.name), estimator):
            with out_of_bag.recording(estimator, wanted=model.out_of_bag) as bags:
                estimator.fit(sides.rows("train"), y, **keywords)
            if model.out_of_bag:
                result["out_of_bag"] = sides.columns(bags[0], seen, "train")
            result["columns"] = sides.predict(estimator, seen)
            whole = sides.after_shared_steps(estimator)
            if sides.probed:
                result["probe"] = sides.probe(estimator, whole)
    result["estimator"] = whole if split.keep else None
    return result


def fit_steps(
    model: Model, stop: int, probed: bool, source: Any, target: Target, split: Split, X: Any = None
) -> Transformed:
    """Fit a pipeline's next steps, up to `stop`, as the pipeline would, and apply them."""
    sides = _Sides(model, source, target, split, X, probed=probed)
    start = len(sides.shared)
    with config_context(**target.config):
        own = fresh(model.estimator.steps[start:stop])
        part = _with_steps(model.estimator, [*own, (model.estimator.steps[-1][0], "passthrough")])
        # One pipeline's `memory` must not supply results to the other pipelines.
        part.memory = None
        y, keywords, seen = sides.fit_arguments(part, route_of(part, model.route))
        if _is_one_class(seen):
            part, keywords = part[-1:], {}  # `OnlyClass` will replace all the steps.
        with capped(part), drawing_from(model.seed_for(start, split.name), part):
            output = {"train": part.fit_transform(sides.rows("train"), y, **keywords)}
            fitted = [step for _, step in part.steps[:-1]]
            for side in list(sides.positions)[1:]:
                output[side] = sides.rows(side)
                for step in fitted:
                    output[side] = apply_step(step, output[side])
    steps = [(uuid.uuid4().hex, step if split.keep or probed else None) for step in fitted]
    return Transformed(output, [*sides.shared, *steps], sides.raw_probe() if probed else None)


class _Sides:
    """One job's view of a split: the rows to "train" on, and any to "test" and to "probe"."""

    def __init__(
        self, model: Model, source: Any, target: Target, split: Split, X: Any, *, probed: bool
    ) -> None:
        self.model, self.split, self.probed = model, split, probed
        self._source, self._target, self._X = source, target, X
        probe = probe_rows(split.train, len(target.y)) if probed else None
        sides = {"train": split.train, "test": split.test, "probe": probe}
        self.positions = {side: rows for side, rows in sides.items() if rows is not None}
        self.shared = _steps_run(source)
        self.tokens = [token for token, _ in self.shared]

    def rows(self, side: str) -> Any:
        """Return a copy of a side's rows, after any shared steps."""
        if isinstance(self._source, Transformed):
            return copy.deepcopy(self._source.sides[side])
        X = self._source.X if isinstance(self._source, AllRows) else self._source
        rows = take(X, self.positions[side])
        # The columns of a precomputed kernel are training rows too.
        pairwise = get_tags(self.model.estimator).input_tags.pairwise
        return rows[:, self.positions["train"]] if pairwise else rows

    def size(self, side: str) -> int:
        """Return the number of a side's rows."""
        return len(self._target.y[self.positions[side]])

    def raw_probe(self) -> Any:
        """Return the probe's rows before any step."""
        if isinstance(self._source, AllRows):
            return take(self._X, self.positions["probe"])
        shared = isinstance(self._source, Transformed)
        return self._source.raw_probe if shared else self.rows("probe")

    def unfitted_rest(self) -> tuple[Any, Route]:
        """Return a copy of the model without its shared steps, and the route to that."""
        whole = self.model.estimator
        if not self.shared:
            return fresh(whole), self.model.route
        rest = fresh(_with_steps(whole, whole.steps[len(self.shared) :]))
        return rest, route_of(rest, self.model.route)

    def after_shared_steps(self, rest: Any) -> Any:
        """Return the whole fitted model."""
        if not self.shared:
            return rest
        whole = self.model.estimator
        first = [(own[0], step) for own, (_, step) in zip(whole.steps, self.shared, strict=False)]
        return _with_steps(whole, [*first, *rest.steps])

    def fit_arguments(
        self, estimator: Any, route: Route
    ) -> tuple[np.ndarray, dict[str, Any], Seen]:
        """Return a fit's y and keywords, and the classes that it sees; relabel `estimator`."""
        target, train = self._target, self.split.train
        y, keywords = take(target.y, train), target.routed(route, train)
        if not (target.coded and self.model.learns_classes):
            return y, keywords, None
        return recode(estimator, y, keywords, target.classes)

    def predict(self, estimator: Any, seen: Seen) -> np.ndarray | None:
        """Return the columns of the test rows, if there are any."""
        if self.split.test is None:
            return None
        respond = getattr(estimator, self.model.method)
        return self.columns(respond(self.rows("test"), **self._keywords("test")), seen, "test")

    def columns(self, output: Any, seen: Seen, side: str) -> np.ndarray:
        """Return a model's output for a side as checked columns for level 2."""
        model, classes = self.model, self._target.classes
        output = align(output, model.method, seen, classes)
        return checked(model, to_columns(output, model.method, classes, self.size(side)))

    def probe(self, rest: Any, whole: Any) -> Probe:
        """Record the model's output here, for another process to compare."""
        method, keywords = self.model.method, self._keywords("probe")
        here = answer(rest, method, self.rows("probe"), keywords)
        X = self.raw_probe()
        return Probe(estimator=whole, method=method, X=X, keywords=keywords, columns=here)

    def _keywords(self, side: str) -> dict[str, Any]:
        return self._target.routed(self.model.predict_route, self.positions[side])


def _steps_run(source: Any) -> list[tuple[str, Any]]:
    return source.steps if isinstance(source, Transformed | AllRows) else []


def _needs_probe(model: Model, source: Any, split: Split) -> bool:
    """Whether another process will run the user's code: a worker, or one that loads the model."""
    code = model.own_code
    shared = bool(_steps_run(source))
    return code is not None and (code.process != PROCESS or shared or split.keep)


def _only_class(sides: _Sides, seen: Seen) -> Result:
    """Return the result for training rows that are all of one class."""
    estimator = OnlyClass().fit(None, None)
    result = Result(
        columns=sides.predict(estimator, seen),
        estimator=estimator if sides.split.keep else None,
        seen=seen,
        tokens=[],
    )
    if sides.model.out_of_bag:
        result["out_of_bag"] = sides.columns(np.ones((sides.size("train"), 1)), seen, "train")
    return result


def fault_in(model: Model, columns: np.ndarray | None) -> str | None:
    """Say why level 2 could not learn from a model's predictions; None if it could."""
    if columns is None:
        return None
    if model.finite and not np.isfinite(columns).all():
        return f"{model.method} returned NaN or infinity, which the final estimator cannot use."
    if not columns.shape[1]:
        return f"{model.method} returned no column for the final estimator."
    if model.width not in (None, columns.shape[1]):
        return (
            f"{model.method} returned {columns.shape[1]} columns, but a named combiner needs "
            f"{model.width} from each model. Use an estimator as final_estimator, or use a "
            "separate model for each column."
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


def _is_one_class(seen: Seen) -> bool:
    return isinstance(seen, np.ndarray) and len(seen) == 1


def _with_steps(template: Pipeline, steps: list[tuple[str, Any]]) -> Pipeline:
    """Return a pipeline with other steps. Unlike a slice, it keeps every setting."""
    pipeline = copy.copy(template)
    pipeline.steps = steps
    return pipeline
