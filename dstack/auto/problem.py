"""From a raw table to the problem of a stack: types, a sample, folds and models."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from dstack.auto import sizing
from dstack.auto.configurations import BY_NAME, DEFAULT, LIBRARIES, PORTFOLIO, Configuration
from dstack.auto.folds import check_time, choose_folds, followed_column, may_follow_time, time_name
from dstack.auto.portfolio import Recipes
from dstack.auto.recurring import recurring_key
from dstack.auto.resampling import resampled, takes_weights
from dstack.auto.sample import Sample
from dstack.auto.table import TypedTable, typed_table
from dstack.auto.text import with_topics
from dstack.combine import POOL_WITH_PRIOR
from dstack.data.messages import count, note, quoted, record
from dstack.data.rows import n_columns
from dstack.engine.job import Settings
from dstack.engine.run import Capacity, capacity, count_cores, runs_on_cluster, worker_threads
from dstack.models.seeds import as_seed
from dstack.plan.folds import DEFAULT_FOLDS, is_count, is_time_ordered
from dstack.scoring.scorer import Scorer
from dstack.stacking.base import prepared
from dstack.stacking.fit.costs import Estimate
from dstack.stacking.fit.problem import Problem, settings_of
from dstack.stacking.parameters import Parameters, is_dropped
from dstack.wrappers.subsample import Subsample

# Any machine holds these, so it is not asked for its memory, which is slow.
_SMALL_CELLS = 5_000_000
_SECONDS_FOR_PROCESSES = 10  # A smaller budget cannot wait for workers that could be stopped.


class Choices(NamedTuple):
    """The parameters that AutoStack has beside a stack's."""

    budget: float | None
    models: Sequence[str] | None
    time: Any = None
    types: Mapping[str, str] | None = None
    refit: bool | None = None


@dataclass(frozen=True, kw_only=True)
class AutoProblem(Problem):
    """A problem, with what AutoStack knows of its table and its time."""

    table: TypedTable
    recipes: Recipes
    sample: np.ndarray | None
    """Where each row was in the user's table, if the rows were sampled or sorted by time."""
    recurring: str | None
    """A column such as a patient's number, whose values each have several related rows."""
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
    check_time(choices.time, parameters.cv, metadata.get("groups"))
    rows = Sample(X, {"y": y, **metadata}, parameters.cv, seed, classify)
    if budget is not None and not isinstance(X, TypedTable):
        rows.limit(sizing.rows_to_type(budget, n_columns(X) or 1))
    rows.X = typed_table(
        rows.X,
        rows.given.get("y"),
        classify=classify,
        types=choices.types,
        time=time_name(choices.time),
    )
    recipes = Recipes.of(rows.X, rows.given["y"], classify, parameters.scoring)
    room, most = _room(settings, rows.X), rows.X.rows
    if budget is not None:
        refit = may_follow_time(rows, choices.time) if choices.refit is None else choices.refit
        shape, fits = recipes.shape, _n_folds(parameters.cv) + refit
        if choices.models is None:
            configurations = sizing.ordered(configurations, shape)
        most = sizing.rows_in_time(configurations, shape, budget, fits, room.slots)
        rows.limit(most)
        recipes = replace(recipes, rows=min(most, rows.X.rows))
        if choices.models is None:
            configurations = sizing.within_reach(
                configurations, recipes.shape, budget, fits, room.slots
            )
    if rows.total:
        note(
            f"{budget:g} seconds are enough to learn from {rows.X.rows:,} of the "
            f"{count(rows.total, 'row')}.",
            "A larger budget, or more workers, would use more.",
        )
    folds = choose_folds(rows, choices.time, parameters.max_meta_rows)
    if folds == "time":
        recipes = replace(recipes, time=followed_column(rows.X, choices.time))

    portfolio, estimates = _portfolio(configurations, recipes, rows.X, room, most)
    own = [(name, _own_model(name, model, recipes, rows)) for name, model in parameters.estimators]
    table = with_topics(rows.X)
    parameters = replace(
        parameters,
        # The user's models come early, but not before one that is known to be quick.
        estimators=[*portfolio[:1], *own, *portfolio[1:]] if budget else [*portfolio, *own],
        final_estimator=combiner_for(recipes.classes),
        cv=rows.cv,
        max_meta_rows=min(parameters.max_meta_rows, most),
        random_state=seed,
    )
    with prepared(parameters, table.X, rows.given["y"], rows.metadata()) as problem:
        # The mean of the fold models is as good as a refit, unless most lack the latest rows.
        in_time = folds == "time" or is_time_ordered(problem.folds)
        refit = in_time if choices.refit is None else choices.refit
        problem = replace(
            problem,
            parameters=replace(parameters, refit=refit),
            settings=_where(settings, budget, own=bool(own)),
        )
        yield AutoProblem(
            **vars(problem),
            table=table,
            recipes=recipes,
            sample=rows.positions,
            recurring=recurring_key(table, classify) if folds in ("shuffled", "copies") else None,
            estimates=estimates,
            budget=budget,
            began=began,
            slots=room.slots,
        )


def _own_model(name: str, model: Any, recipes: Recipes, rows: Sample) -> Any:
    """Return one of the user's `estimators`, ready for the typed table and its weights."""
    if is_dropped(model):
        return model
    if "sample_weight" in rows.given and not takes_weights(model):
        record(
            f"The model {quoted(name)} takes no sample_weight, so it learns from rows that are "
            "drawn in proportion to their weights."
        )
        model = resampled(model)
    return recipes.encoded(model)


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


def scorer_of(problem: Problem) -> Scorer:
    """Return the scorer by which AutoStack's models are ranked."""
    target = problem.target
    weight = target.metadata.get("sample_weight")
    return Scorer.of(
        problem.parameters.scoring, target.y, target.classes, weight, probabilities=True
    )


def combiner_for(classes: int) -> str:
    """Return the name of level 2. With many classes, "auto" would take longer than the models."""
    return POOL_WITH_PRIOR if classes > 5 else "auto"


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


def _where(settings: Settings, budget: float | None, *, own: bool) -> Settings:
    """Under a budget, run the fits in processes of their own, which can be ended in time."""
    settings = replace(settings, one_thread=True)
    if budget is None or not (own or budget >= _SECONDS_FOR_PROCESSES):
        return replace(settings, isolate=False)
    in_caller = (settings.scheduler, settings.n_jobs, worker_threads()) == (None, 1, None)
    return replace(settings, scheduler="processes") if in_caller else settings
