"""Score the best model on new values of a recurring column, such as new patients, for the notes."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from dstack.auto.problem import AutoProblem, scorer_of
from dstack.auto.text import TextSchema
from dstack.data.messages import quoted, warn
from dstack.evaluation.nested import mean_score
from dstack.partitioned.boosters.estimators import spans_cluster
from dstack.plan.fit import Model
from dstack.plan.folds import DEFAULT_FOLDS, Training
from dstack.stacking.fit.outcome import FitOutcome
from dstack.stacking.fit.problem import prepare
from dstack.stacking.train import train

SHARE_OF_BUDGET = 0.1
_ENOUGH_ROWS = 4_000  # more held-out rows than these would only cost time


def note_new_values(problem: AutoProblem, trained: FitOutcome) -> None:
    """Say how well a model of the stack does on known values of `recurring`, and on new ones."""
    (stack,) = trained.ensembles
    # A variant may have taken its parent's place, and is fitted again like any other model.
    models = [m for m in stack.models if not (m.cross_fitted or spans_cluster(m.estimator))]
    name, table = quoted(problem.recurring), problem.table
    values = table.sample[problem.recurring]
    said = f"Column {name} has {values.nunique():,} values that each recur in related rows."
    if models:
        scorer = scorer_of(problem)
        known = {m: mean_score(problem, scorer, trained.results, m, stack.training) for m in models}
        model, n_folds = _affordable(problem, trained, sorted(models, key=known.__getitem__)[::-1])
        if np.isfinite(new := _score_on_new(problem, model, values, n_folds)):
            sign, metric = (-1, scorer.name[4:]) if scorer.name[:4] == "neg_" else (1, scorer.name)
            said += (
                f" The {metric.replace('_', ' ')} of {quoted(model.name)} is "
                f"{sign * known[model]:.3g} on more rows of the same values, and {sign * new:.3g} "
                "on new values."
            )
    warn(
        f"{said} The model is chosen and scored for the same values. If new ones will come,",
        f"pass groups=X[{name}].",
        f"pass --group {name}.",
    )


def _affordable(
    problem: AutoProblem, trained: FitOutcome, ranked: list[Model]
) -> tuple[Model, int]:
    """Return the best model that there is time to fit again, and on how many folds."""
    wanted = int(np.ceil(DEFAULT_FOLDS * min(1, _ENOUGH_ROWS / len(problem.table.sample))))
    if problem.budget is None:
        return ranked[0], wanted
    fits = trained.results.records(trained.pairs)
    left = problem.began + problem.budget - time.monotonic()
    seconds = {m: max(fit.seconds for fit in fits if fit.model == m.name) for m in ranked}
    model = next((m for m in ranked if seconds[m] <= left), min(ranked, key=seconds.__getitem__))
    return model, int(np.clip(left / max(seconds[model], 1e-3), 1, wanted))


def _score_on_new(problem: AutoProblem, model: Model, values: pd.Series, n_folds: int) -> float:
    """Return the model's score on folds that keep each value whole; -inf if there is no time."""
    table, groups = problem.table, pd.factorize(values, use_na_sentinel=False)[0]
    splitter = GroupKFold(DEFAULT_FOLDS, shuffle=True, random_state=problem.random_state)
    given = dict(problem.parameters.estimators)
    parameters = replace(
        problem.parameters,
        estimators=[(model.name, given.get(model.name, model.estimator))],
        final_estimator="pool",
        cv=list(splitter.split(groups, groups=groups))[:n_folds],
    )
    weight = problem.target.metadata.get("sample_weight") if table.in_memory else None
    metadata = {"groups": groups, "sample_weight": weight}
    X = (
        table.schema.add_topics(table.sample)
        if isinstance(table.schema, TextSchema)
        else table.sample
    )
    grouped = prepare(parameters, problem.settings, X, table.sample_y, metadata)
    training = Training.of(grouped.folds, len(groups), refit=False)
    try:
        results = train(grouped, [training]).results
    except TimeoutError:
        return -np.inf
    return mean_score(grouped, scorer_of(grouped), results, grouped.models[0], training)
