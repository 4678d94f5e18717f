"""From a raw table to the problem of a stack: types, a sample, folds and models."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import model_selection

from dstack.auto import sizing
from dstack.auto.budget import Estimate
from dstack.auto.configurations import BY_NAME, DEFAULT, LIBRARIES, PORTFOLIO, Configuration
from dstack.auto.portfolio import Recipes
from dstack.auto.table import TypedTable, typed_table
from dstack.auto.text import with_topics
from dstack.combine import POOL_WITH_PRIOR
from dstack.data.lazy import gather_labels
from dstack.data.messages import count, note
from dstack.data.partitions import is_lazy
from dstack.data.rows import indexable, n_columns, n_rows, take
from dstack.data.schema import Schema
from dstack.engine.capacity import Capacity, capacity
from dstack.engine.job import Settings
from dstack.engine.run import count_cores, runs_on_cluster, worker_threads
from dstack.models.seeds import as_seed
from dstack.plan.folds import DEFAULT_FOLDS, is_count, within
from dstack.stacking import input_checks
from dstack.stacking.base import prepared
from dstack.stacking.parameters import Parameters, is_dropped
from dstack.stacking.prepare import Problem, settings_of
from dstack.stacking.usefulness import LEAST_OF_A_CLASS
from dstack.wrappers.subsample import Subsample

# Any machine holds these, so it is not asked for its memory, which is slow.
_SMALL_CELLS = 5_000_000
_SECONDS_FOR_PROCESSES = 10  # A smaller budget cannot wait for workers that could be stopped.


class Choices(NamedTuple):
    """The parameters that AutoStack has beside a stack's."""

    budget: float | None
    models: Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class AutoProblem(Problem):
    """A problem, with what AutoStack knows of its table and its time."""

    schema: Schema
    recipes: Recipes
    shape: sizing.Shape
    n_rows: int
    """Of X. For Dask input the target has only a sample's."""
    sample: np.ndarray | None
    """The positions of the rows in use, if the budget has no time for all."""
    estimates: dict[str, Estimate]
    budget: float | None
    began: float
    """A reading of `time.monotonic`."""
    slots: int


@contextmanager
def prepared_table(
    parameters: Parameters, choices: Choices, X: Any, y: Any, metadata: Mapping[str, Any]
) -> Iterator[AutoProblem]:
    """Yield the problem. `parameters.estimators` are the user's own models."""
    began, settings, budget = time.monotonic(), settings_of(parameters), choices.budget
    seed, classify = as_seed(parameters.random_state) or 0, parameters.classifier
    configurations = _configurations(choices, {name for name, _ in parameters.estimators})
    rows = _Rows(X, {"y": y, **metadata}, parameters.cv, seed, classify)
    if budget is not None and not isinstance(X, TypedTable):
        rows.limit(sizing.rows_to_type(budget, n_columns(X) or 1))
    rows.X = table = typed_table(rows.X, rows.given.get("y"), classify=classify)
    recipes = Recipes.of(table, rows.given["y"], classify, parameters.scoring)

    shape, fits = recipes.shape, _n_folds(parameters.cv) + parameters.refit
    room, most = _room(settings, table), table.rows
    if budget is not None:
        if choices.models is None:
            configurations = sizing.ordered(configurations, shape)
        most = sizing.rows_in_time(configurations, shape, budget, fits, room.slots)
        rows.limit(most)
        table = rows.X
        recipes = replace(recipes, rows=min(most, table.rows))
        shape = recipes.shape
        if choices.models is None:
            configurations = sizing.within_reach(configurations, shape, budget, fits, room.slots)
    if rows.positions is not None:
        note(
            f"{budget:g} seconds are enough to learn from {len(rows.positions):,} of the "
            f"{count(rows.total, 'row')}.",
            "A larger budget, or more workers, would use more.",
        )

    portfolio, estimates = _portfolio(configurations, recipes, table, room, most)
    own = [(n, m if is_dropped(m) else recipes.encoded(m)) for n, m in parameters.estimators]

    table = with_topics(table)
    parameters = replace(
        parameters,
        # The user's models come early, but not before one that is known to be quick.
        estimators=[*portfolio[:1], *own, *portfolio[1:]] if budget else [*portfolio, *own],
        final_estimator=combiner_for(recipes.classes),
        cv=_splitter(rows, table, parameters.max_meta_rows),
        max_meta_rows=min(parameters.max_meta_rows, most),
        random_state=seed,
    )
    with prepared(parameters, table.X, rows.given.pop("y"), rows.metadata()) as problem:
        yield AutoProblem(
            **vars(replace(problem, settings=_where(settings, budget, own=bool(own)))),
            schema=table.schema,
            recipes=recipes,
            shape=shape,
            n_rows=table.rows,
            sample=rows.positions,
            estimates=estimates,
            budget=budget,
            began=began,
            slots=room.slots,
        )


def _portfolio(
    configurations: Sequence[Configuration],
    recipes: Recipes,
    table: TypedTable,
    room: Capacity,
    most_rows: int,
) -> tuple[list[tuple[str, Any]], dict[str, Estimate]]:
    """Return the named models, each on a sample if it must be, and what a fit of each will take."""
    models, estimates, shape = [], {}, recipes.shape
    for each in configurations:
        limit = sizing.rows_in_memory(each, shape, room.thread_memory)
        model = replace(recipes, rows=min(limit, recipes.rows)).build(each)
        whole = each.family == "distributed" or (table.in_memory and table.rows <= limit)
        models.append((each.name, model if whole else Subsample(model, min(limit, most_rows))))
        seconds = sizing.fit_seconds(each, shape._replace(rows=min(limit, shape.rows)))
        estimates[each.name] = Estimate(seconds, each.family)
    return models, estimates


def combiner_for(classes: int) -> str:
    """Return the name of level 2. With many classes, "auto" would take longer than the models."""
    return POOL_WITH_PRIOR if classes > 5 else "auto"


class _Rows:
    """A table with its target, metadata and folds, which can be narrowed to a sample together."""

    def __init__(self, X: Any, given: dict[str, Any], cv: Any, seed: int, classify: bool) -> None:
        self.X, self.cv, self.seed, self.classify = X, cv, seed, classify
        self.given = {name: value for name, value in given.items() if value is not None}
        self.positions: np.ndarray | None = None
        self.total = 0
        if not is_lazy(self._frame):
            self.given = gather_labels(self._frame, self.given)

    @property
    def _frame(self) -> Any:
        return self.X.X if isinstance(self.X, TypedTable) else self.X

    def limit(self, most: int) -> None:
        """Keep about `most` random rows in their order, with some of every class."""
        if is_lazy(self._frame) or "y" not in self.given:
            return
        if (n := n_rows(frame := indexable(self._frame))) <= most:
            return
        if np.ndim(self.given.get("sample_weight", [])) == 0:
            del self.given["sample_weight"]
        input_checks.check_lengths(frame, **self.given)
        chance = np.full(n, most / n)
        if self.classify:
            codes = pd.factorize(np.ravel(self.given["y"]), use_na_sentinel=False)[0]
            chance = np.maximum(chance, 2 * LEAST_OF_A_CLASS / np.bincount(codes)[codes])
        kept = np.flatnonzero(np.random.default_rng(self.seed).random(n) < chance)
        if isinstance(self.cv, model_selection.PredefinedSplit):
            self.cv = self.cv.split()
        if not (is_count(self.cv) or hasattr(self.cv, "split")):
            self.cv = within([(np.arange(n)[a], np.arange(n)[b]) for a, b in self.cv], kept, n)
        frame = take(frame, kept)
        typed = isinstance(self.X, TypedTable)
        self.X = replace(self.X, X=frame, rows=len(kept), sample=frame) if typed else frame
        self.given = {name: take(indexable(value), kept) for name, value in self.given.items()}
        self.positions = kept if self.positions is None else self.positions[kept]
        self.total = self.total or n

    def metadata(self) -> dict[str, Any]:
        """Return the metadata, with weights of mean 1, which the models' penalties are set for."""
        if (weight := self.given.get("sample_weight")) is None:
            return self.given
        if is_lazy(weight):
            return self.given | {"sample_weight": weight / float(weight.mean().compute())}
        weight = input_checks.check_weights(weight, self.X.rows)
        assert weight is not None
        return self.given | {"sample_weight": weight / (weight.mean() or 1.0)}


def _configurations(choices: Choices, replaced: set[str]) -> list[Configuration]:
    """Return the models to choose from, without those whose library is not installed."""
    names = choices.models
    if names is None:
        names = DEFAULT if choices.budget is None else [each.name for each in PORTFOLIO]
    wanted = [BY_NAME[name] for name in dict.fromkeys(names) if name not in replaced]
    needs = {each.name: LIBRARIES.get(each.family) for each in wanted}
    missing = sorted(name for name in set(needs.values()) if name and find_spec(name) is None)
    found = [each for each in wanted if needs[each.name] not in missing]
    if missing:
        remedy = f"pip install {' '.join(missing)}"
        if choices.models is not None:
            raise ImportError(f"Some of the models that were named need this first: {remedy}")
        note(f"Skipped {count(len(wanted) - len(found), 'model')}. To have them: {remedy}")
    if "lightgbm" in missing and choices.budget is None and "histogram" not in replaced:
        found.insert(0, BY_NAME["histogram"])
    return found


def _room(settings: Settings, table: TypedTable) -> Capacity:
    small = table.in_memory and table.X.size <= _SMALL_CELLS
    if small and not runs_on_cluster(settings):
        return Capacity(count_cores(settings.n_jobs), None)
    return capacity(settings)


def _n_folds(cv: Any) -> int:
    """Return the number of folds, as far as that is known before they are drawn."""
    if is_count(cv):
        return cv or DEFAULT_FOLDS
    return len(cv) if isinstance(cv, Sequence) else getattr(cv, "n_splits", DEFAULT_FOLDS)


def _splitter(rows: _Rows, table: TypedTable, most_on_client: int) -> Any:
    """Turn a number of folds into shuffled folds, unless the rows are too many to draw them."""
    if not is_count(rows.cv) or not (table.in_memory or table.rows <= most_on_client):
        return rows.cv
    kind = "Stratified" * rows.classify + "Group" * ("groups" in rows.given) + "KFold"
    n_splits = DEFAULT_FOLDS if rows.cv is None else rows.cv
    return getattr(model_selection, kind)(n_splits, shuffle=True, random_state=rows.seed)


def _where(settings: Settings, budget: float | None, *, own: bool) -> Settings:
    """Under a budget, run the fits in processes of their own, which can be ended in time."""
    if budget is None or not (own or budget >= _SECONDS_FOR_PROCESSES):
        return replace(settings, isolate=False)
    in_caller = (settings.scheduler, settings.n_jobs, worker_threads()) == (None, 1, None)
    return replace(settings, scheduler="processes") if in_caller else settings
