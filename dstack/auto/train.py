"""Train AutoStack's stacks: a fixed portfolio as any stack's, and a long one within a budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dstack.auto import sizing
from dstack.auto.budget import Budget
from dstack.auto.encoders import share_table_encoder
from dstack.auto.new_values import SHARE_OF_BUDGET, note_new_values
from dstack.auto.own_time import OwnModel, OwnTime
from dstack.auto.problem import AutoProblem, scorer_of
from dstack.auto.second_layer import PARTS, fit_second_layer, kinds_for, library_works
from dstack.auto.variants import variants
from dstack.evaluation.nested import mean_score
from dstack.models.metadata import last_step
from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training, held_out
from dstack.scoring.losses import Loss
from dstack.scoring.scorer import race_loss
from dstack.stacking.fit.level1 import fit_level1
from dstack.stacking.fit.outcome import Ensemble, FitOutcome, report
from dstack.stacking.fit.policy import Policy, Retired, Standing
from dstack.stacking.fit.progress import Progress
from dstack.stacking.fit.race import Race
from dstack.stacking.fit.results import Results, pairs_of
from dstack.stacking.fitted.assemble import assemble
from dstack.stacking.fitted.stack import FittedStack
from dstack.stacking.train import combine, on_all_rows, train

_SECOND_LAYERS_SHARE = 0.1  # of the budget: the most that is kept back for it
_MOST_ROUNDS_OF_VARIANTS = 8
_SHARE_FOR_A_ROUND = 0.08  # of the budget: with less left, no round of variants begins


def fit_portfolio(problem: AutoProblem) -> FittedStack:
    """Fit one stack. It lists the models that were tried, and reads the user's own table."""
    outcome = train_portfolio(problem, [on_all_rows(problem)], ())
    tried = {model for model, _ in outcome.pairs}
    models = [m for m in problem.models if m in tried or m.name in outcome.errors]
    models += dict.fromkeys(m for m, _ in outcome.pairs if m not in problem.models)
    parameters = replace(problem.parameters, estimators=[(m.name, m.estimator) for m in models])
    fitted = assemble(replace(problem, models=models, parameters=parameters), outcome)
    share_table_encoder(fitted.predictor.estimators)
    schema, held = problem.table.schema, fitted.rows("A fit")
    predictor = replace(
        fitted.predictor,
        schema=schema,
        n_features=len(schema.inputs),
        feature_names=np.asarray(schema.inputs, dtype=object) if schema.named else None,
    )
    if (positions := problem.sample) is not None:
        held = replace(held, positions=positions, sampled=positions.max() >= len(positions))
    log = replace(fitted.log, rows_learnt=_rows_learnt(problem, outcome))
    return replace(fitted, predictor=predictor, held_out=held, log=log)


def train_portfolio(
    problem: AutoProblem, trainings: Sequence[Training], also: Sequence[Pair]
) -> FitOutcome:
    """Train a stack for each of `trainings`. Each has the whole budget, one after another.

    Under a budget, only those fits in `also` are made whose model is in some stack.
    """
    # The stacks of an evaluation each have test rows, and get no notes.
    recurring = problem.recurring is not None and trainings[0].whole.test is None
    if problem.budget is None:
        bar = partial(_Bar, problem, trainings[0])
        outcome = train(problem, trainings, also, make_progress=bar)
    else:
        budget = problem.budget * (1 - SHARE_OF_BUDGET * recurring)
        outcome = _train_in_turn(problem, budget, trainings, also)
    if recurring:
        note_new_values(problem, outcome)
    for ensemble in outcome.ensembles if problem.target.classes is None else ():
        final, lowest = ensemble.level2.final, problem.target.y[ensemble.training.whole.train].min()
        if lowest >= 0 and final.floor_ is None:
            final.floor_ = 0.0
    return outcome


def _train_in_turn(
    problem: AutoProblem, budget: float, trainings: Sequence[Training], also: Sequence[Pair]
) -> FitOutcome:
    results, ensembles, began = Results(), [], problem.began
    pairs: list[Pair] = []
    errors: dict[str, BaseException] = {}
    for training in trainings:
        ensemble, needed, failed = _train_within_budget(problem, training, results, began + budget)
        ensembles.append(ensemble)
        pairs, errors, began = pairs + needed, errors | failed, time.monotonic()
    used = {model for ensemble in ensembles for model in ensemble.models}
    if also := [pair for pair in also if pair[0] in used]:
        models = list(dict.fromkeys(model for model, _ in also))
        rest = Policy(models, [], also=also, deadline=problem.settings.deadline, drop_failed=True)
        fit_level1(problem, rest, results)
        pairs, errors = pairs + rest.needed, errors | report(rest, results)
    return FitOutcome(ensembles, results, list(dict.fromkeys(pairs)), errors)


def _train_within_budget(
    problem: AutoProblem, training: Training, results: Results, end: float
) -> tuple[Ensemble, list[Pair], dict[str, BaseException]]:
    """Train one stack by the time `end`. Return it, the fits that it rests on, and the errors."""
    loss = race_loss(problem.parameters.scoring, problem.target.classes)
    level2, settings = _level2_seconds(problem, training), problem.settings
    second = _second_layer_seconds(problem, training) if loss in ("log", "squared") else {}
    planned = _affordable(second, _SECOND_LAYERS_SHARE * (end - time.monotonic()))
    standing, needed, errors = _race(problem, training, results, end - sum(planned.values()), loss)

    end = min(end - level2(len(standing.models)), settings.deadline or end)
    added = []
    if kinds := list(_affordable(second, 1.25 * (end - time.monotonic()))):
        settings = replace(settings, deadline=end + 1) if settings.isolate else settings
        added = fit_second_layer(problem, training, standing.models, results, kinds, settings)
    ensemble = combine(problem, training, [*standing.models, *added], results)
    ensemble = replace(ensemble, retired=standing.retired)
    return ensemble, [*needed, *((model, training.whole) for model in added)], errors


def _race(
    problem: AutoProblem, training: Training, results: Results, end: float, loss: Loss
) -> tuple[Standing, list[Pair], dict[str, BaseException]]:
    """Race the list of models and then, while there is time and gain, variants of the winners."""
    race = Race(problem.target, loss, pooled=True)
    level2 = _level2_seconds(problem, training)
    models, estimates, began = problem.models, dict(problem.estimates), time.monotonic()
    rows, metadata, seed = (
        _rows_of_a_fit(problem, training),
        problem.target.metadata,
        problem.random_state,
    )
    users = [OwnModel.of(m, rows, metadata, seed) for m in models if m.name not in estimates]
    own = OwnTime(users, len(pairs_of(models[0], training)))
    models = own.with_copies(models)
    needed: list[Pair] = []
    errors: dict[str, BaseException] = {}
    retired: dict[Model, Retired] = {}
    fruitless = 0
    for number in range(2, 3 + _MOST_ROUNDS_OF_VARIANTS):
        policy = Policy(
            models,
            [training],
            selector=Budget(models, training, race.useful, end=end, level2=level2, own=own),
            deadline=problem.settings.deadline,
            drop_failed=True,
            estimates=estimates,
        )
        within = replace(problem, models=models)
        fit_level1(within, policy, results, _Bar(within, training, results, (began, end)))
        errors |= report(policy, results)
        standing = policy.standings[training]
        needed, retired = needed + policy.needed, retired | standing.retired
        added = number == 2 or any(m.name.endswith(f"-{number - 1}") for m in standing.models)
        fruitless = 0 if added else fruitless + 1
        left = min(end - level2(len(standing.models)), problem.settings.deadline or end)
        left -= time.monotonic()
        if problem.members is None or fruitless == 2 or left < _SHARE_FOR_A_ROUND * (end - began):
            break
        pooled = replace(problem, parameters=replace(problem.parameters, final_estimator="pool"))
        weights = combine(pooled, training, standing.models, results).level2.weights or {}
        if not (more := variants(problem, weights, number)):
            break
        estimates |= {model.name: estimate for model, estimate in more.items()}
        models = [*standing.models, *more]
    own.report({model.name for model, _ in needed} | errors.keys())
    return replace(standing, retired=retired), needed, errors


def _level2_seconds(problem: AutoProblem, training: Training) -> Callable[[int], float]:
    """Return level 2's seconds by the number of models. It learns from the held-out rows only."""
    rows = len(held_out([test for _, test in training.folds], training.n_rows))
    return partial(sizing.level2_seconds, problem.recipes.shape._replace(rows=rows))


def _second_layer_seconds(problem: AutoProblem, training: Training) -> dict[str, float]:
    """Return how long each kind of second-layer model would take, where there can be one."""
    held = np.concatenate([test for _, test in training.folds])
    once_each = len(held) == len(np.unique(held)) == training.n_rows
    if problem.rows.positions is not None or not once_each:
        return {}
    kinds = kinds_for(problem.recipes.shape._replace(rows=training.n_rows))
    folds = len(training.folds)
    return {kind: 0.3 + seconds / min(folds, problem.slots) for kind, seconds in kinds.items()}


def _affordable(costs: dict[str, float], seconds: float) -> dict[str, float]:
    """Return the kinds of second-layer model, cheapest first, that can be fitted in `seconds`."""
    chosen: dict[str, float] = {}
    for kind, cost in costs.items():
        if sum(chosen.values()) + cost <= seconds and library_works(kind):
            chosen[kind] = cost
    return chosen


def _rows_of_a_fit(problem: AutoProblem, training: Training) -> int:
    """Return the most rows that a fit learns from, if it takes no sample."""
    rows = training.n_rows if training.refit else max(len(rows) for rows, _ in training.folds)
    return round(rows / len(problem.target.y) * problem.table.rows)


def _rows_learnt(problem: AutoProblem, outcome: FitOutcome) -> dict[str, int]:
    """Return, for each model of a fit's stack, the most rows that one of its fits learnt from."""
    (ensemble,) = outcome.ensembles
    training = ensemble.training
    unsampled = _rows_of_a_fit(problem, training)
    kept = [training.whole] if training.refit else training.splits
    within_fold = max(len(rows) for _, rows in training.folds) * (PARTS - 1) // PARTS
    return {
        model.name: within_fold
        if model.cross_fitted
        else max(
            getattr(last_step(outcome.results[model, split]["estimator"]), "n_samples_", unsampled)
            for split in kept
        )
        for model in ensemble.models
    }


class _Bar(Progress):
    """Also shows the best model so far and, under a budget, goes by the clock."""

    def __init__(
        self,
        problem: AutoProblem,
        training: Training,
        results: Results,
        span: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(bool(problem.parameters.verbose))
        self._problem, self._training, self._results = problem, training, results
        self._span = span
        self._scores: dict[Model, float] = {}
        self._scorer = scorer_of(problem)

    def _text(self) -> str:
        for model in self._problem.models:
            done = (pair in self._results.done for pair in pairs_of(model, self._training))
            if model not in self._scores and all(done):
                self._scores[model] = mean_score(
                    self._problem, self._scorer, self._results, model, self._training
                )
        if not self._scores:
            return super()._text()
        best = max(self._scores, key=self._scores.__getitem__)
        return f"{super()._text()}; best {self._scorer.name} {self._scores[best]:.4g} ({best.name})"

    def _share_done(self) -> float:
        if self._span is None or not self._open:
            return super()._share_done()
        began, end = self._span
        return min(1.0, (time.monotonic() - began) / max(end - began, 1e-9))
