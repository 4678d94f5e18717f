"""From a raw table to the problem of a stack: types, a sample, folds and models."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import TimeSeriesSplit

from dstack.auto import sizing
from dstack.auto.allocation import Allocation, allocate, cheap_first
from dstack.auto.configurations import BY_NAME
from dstack.auto.folds import check_time, choose_folds, followed_time, time_name
from dstack.auto.members import Members, named, suited
from dstack.auto.own_models import own_models
from dstack.auto.portfolio import Recipes
from dstack.auto.recurring import recurring_key
from dstack.auto.sample import Sample
from dstack.auto.table import TypedTable, typed_table
from dstack.combine import POOL_WITH_PRIOR
from dstack.data.frames import as_pandas
from dstack.data.messages import count, note
from dstack.data.partitions import is_lazy
from dstack.data.rows import n_columns, take
from dstack.engine.job import Settings
from dstack.engine.run import Capacity, capacity, count_cores, runs_on_cluster, worker_threads
from dstack.models.seeds import as_seed
from dstack.partitioned.time_folds import TimeFolds
from dstack.plan.folds import DEFAULT_FOLDS, is_count, is_time_ordered
from dstack.scoring.scorer import Scorer
from dstack.stacking.base import prepared
from dstack.stacking.fit.costs import Estimate
from dstack.stacking.fit.problem import Problem, settings_of
from dstack.stacking.parameters import Parameters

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
    members: Members | None
    """Builds further models, unless the user has named the models."""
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
    replaced = {name for name, _ in parameters.estimators}
    chosen = None if choices.models is None else named(choices.models, replaced)
    check_time(choices.time, parameters.cv, metadata.get("groups"))
    rows = Sample(X, {"y": y, **metadata}, parameters.cv, seed, classify)
    if budget is not None and not isinstance(X, TypedTable):
        rows.limit(sizing.rows_to_type(budget, n_columns(X) or 1, _characters_per_row(X)))
    given, time_column = rows.given.get("y"), time_name(choices.time)
    rows.X = typed_table(rows.X, given, classify=classify, types=choices.types, time=time_column)
    recipes = Recipes.of(rows.X, rows.given["y"], classify, parameters.scoring)
    followed = followed_time(rows, choices.time)
    # A time in the index orders the folds, but the models do not see it.
    recipes = replace(recipes, time=followed if followed in rows.X.schema.inputs else None)
    if chosen is None:
        chosen = suited(recipes.traits, replaced, everything=budget is not None)
        chosen = chosen if budget is None else sizing.ordered(chosen, recipes.shape)

    room, allowed = _room(settings, rows.X), Allocation(rows.X.rows)
    if budget is not None:
        fits = _fixed_fits(rows, choices.refit, timed=followed is not None)
        allowed = allocate(chosen, recipes.shape, budget, room.slots, fits)
        rows.limit(allowed.rows)
    if rows.total:
        note(
            f"{budget:g} seconds are enough to learn from {rows.X.rows:,} of the "
            f"{count(rows.total, 'row')}.",
            "A larger budget, or more workers, would use more.",
        )
    folds = choose_folds(rows, choices.time, parameters.max_meta_rows, allowed.parts, allowed.folds)
    size = rows.X.rows if rows.X.in_memory else None
    recipes = replace(
        recipes, rows=size or allowed.rows, time=recipes.time if folds == "time" else None
    )

    members = Members(recipes, size, room.thread_memory, allowed.fit_seconds)
    estimates = {each.name: members.estimate(each) for each in chosen}
    if budget is not None and choices.models is None:
        seconds = {name: estimate.seconds for name, estimate in estimates.items()}
        order = cheap_first(seconds, fits or allowed.folds or DEFAULT_FOLDS, budget, room.slots)
        chosen = [BY_NAME[name] for name in order]
    portfolio = [(each.name, members.build(each)) for each in chosen]
    own, table = own_models(parameters.estimators, recipes, rows, X)
    parameters = replace(
        parameters,
        # The user's models come early, but not before one that is known to be quick.
        estimators=[*portfolio[:1], *own, *portfolio[1:]] if budget else [*portfolio, *own],
        final_estimator=combiner_for(recipes.classes),
        cv=rows.cv,
        max_meta_rows=min(parameters.max_meta_rows, allowed.rows if size is None else size),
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
            members=members if choices.models is None else None,
            budget=budget,
            began=began,
            slots=room.slots,
        )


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


def _room(settings: Settings, table: TypedTable) -> Capacity:
    small = table.in_memory and table.X.size <= _SMALL_CELLS
    if small and not runs_on_cluster(settings):
        return Capacity(count_cores(settings.n_jobs), None)
    return capacity(settings)


def _characters_per_row(X: Any) -> float:
    """Return about how many characters of text a row of a raw frame has."""
    if is_lazy(X) or not hasattr(X, "columns"):
        return 0.0
    some = as_pandas(take(X, np.arange(0, len(X), 1 + len(X) // 200))).select_dtypes(
        exclude="number"
    )
    return sum(len(cell) for cell in some.to_numpy().flat if isinstance(cell, str)) / max(
        1, len(some)
    )


def _fixed_fits(rows: Sample, refit: bool | None, *, timed: bool) -> int | None:
    """Return the number of each model's fits, or None if the budget may choose the folds."""
    cv = rows.cv
    timed = timed or isinstance(cv, TimeSeriesSplit | TimeFolds)
    if cv is None and not (timed or refit) and rows.X.in_memory:
        return None
    if is_count(cv):
        folds = cv or DEFAULT_FOLDS
    else:
        folds = len(cv) if isinstance(cv, Sequence) else getattr(cv, "n_splits", DEFAULT_FOLDS)
    return folds + (timed if refit is None else refit)


def _where(settings: Settings, budget: float | None, *, own: bool) -> Settings:
    """Under a budget, run the fits in processes of their own, which can be ended in time."""
    settings = replace(settings, one_thread=True)
    if budget is None or not (own or budget >= _SECONDS_FOR_PROCESSES):
        return replace(settings, isolate=False)
    in_caller = (settings.scheduler, settings.n_jobs, worker_threads()) == (None, 1, None)
    return replace(settings, scheduler="processes") if in_caller else settings
