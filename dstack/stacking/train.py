"""The stacking algorithm.

    Problem -> run(policy) -> Results -> OOF matrix -> level 2 -> FittedStack

1. Fit every base model on every fold's training rows, and let it predict that fold's test rows.
2. Put those out-of-fold (OOF) predictions side by side, in the order of the rows.
3. Fit level 2, the final estimator, on that matrix and the target.
4. Keep level 2 and, for new rows, each base model as it was fitted on all the rows.

The fits of steps 1 and 4 do not depend on each other, so they are one parallel run. A policy says
which of them are still wanted as the results come in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.scoring.scorer import race_loss
from dstack.stacking.fit.level1 import fit_level1
from dstack.stacking.fit.level2 import fit_level2
from dstack.stacking.fit.outcome import Ensemble, FitOutcome, report
from dstack.stacking.fit.policy import Policy, keep_all
from dstack.stacking.fit.problem import Problem
from dstack.stacking.fit.progress import Progress
from dstack.stacking.fit.race import Race
from dstack.stacking.fit.results import Results
from dstack.stacking.fitted.assemble import assemble
from dstack.stacking.fitted.stack import FittedStack


def fit_stack(problem: Problem) -> FittedStack:
    """Fit one stack on all the problem's rows."""
    return assemble(problem, train(problem, [on_all_rows(problem)]))


def on_all_rows(problem: Problem) -> Training:
    """Return the splits of a fit: each fold and, unless `refit` is off, all the rows."""
    return Training.of(problem.folds, len(problem.target.y), refit=problem.parameters.refit)


def train(
    problem: Problem,
    trainings: Sequence[Training],
    also: Sequence[Pair] = (),
    make_progress: Callable[[Results], Progress] | None = None,
) -> FitOutcome:
    """Train a stack for each of `trainings`, in one run. The fits in `also` are made as well."""
    results = Results()

    @functools.lru_cache(maxsize=len(trainings))  # A race may ask for level 2 before the end.
    def combined(training: Training, *models: Model) -> Ensemble:
        return combine(problem, training, models, results)

    policy = _policy(problem, trainings, also, combined)
    fit_level1(problem, policy, results, make_progress(results) if make_progress else None)
    errors = report(policy, results)
    ensembles = [
        replace(combined(training, *standing.models), retired=standing.retired)
        for training, standing in policy.standings.items()
    ]
    return FitOutcome(ensembles, results, policy.needed, errors)


def combine(
    problem: Problem, training: Training, models: Sequence[Model], results: Results
) -> Ensemble:
    """Gather the models' results into the OOF matrix, and fit level 2 on it."""
    oof = {model.name: results.oof(model, training) for model in models}
    return Ensemble(training, list(models), oof, fit_level2(problem, training, oof))


def _policy(
    problem: Problem,
    trainings: Sequence[Training],
    also: Sequence[Pair],
    combined: Callable[..., Ensemble],
) -> Policy:
    """Return the policy that the stack's parameters ask for."""
    parameters = problem.parameters

    def weights(training: Training, models: Sequence[Model]) -> dict[str, float]:
        return combined(training, *models).level2.weights or {}

    loss = race_loss(parameters.scoring, problem.target.classes)
    pooled = parameters.combiner is not None
    race = Race(problem.target, loss, pooled=pooled, weights=weights if pooled else None)
    return Policy(
        problem.models,
        trainings,
        selector=race if "race" in parameters.shortcut_names else keep_all,
        also=also,
        deadline=problem.settings.deadline,
        drop_failed=parameters.on_error == "drop",
    )
