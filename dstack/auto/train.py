"""Train AutoStack's stacks: a fixed portfolio as any stack's, and a long one within a budget."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from dstack.auto import sizing
from dstack.auto.budget import BudgetPolicy
from dstack.auto.prepare import AutoProblem
from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.scoring import predictions
from dstack.scoring.scorer import Scorer, mean_and_std, race_loss
from dstack.stacking.level1 import fit_level1
from dstack.stacking.level2 import fit_level2
from dstack.stacking.policy import Policy
from dstack.stacking.progress import Progress
from dstack.stacking.race import Race
from dstack.stacking.results import Results, pairs_of
from dstack.stacking.train import Stack, Trained, report, train


def train_portfolio(
    problem: AutoProblem, trainings: Sequence[Training], also: Sequence[Pair]
) -> Trained:
    """Train a stack for each of `trainings`. Each has the whole budget, one after another.

    Under a budget, only those fits in `also` are made whose model is in some stack.
    """
    if problem.budget is None:
        bar = partial(_Bar, problem, trainings[0])
        trained = train(problem, trainings, also, make_progress=bar)
    else:
        trained = _train_in_turn(problem, problem.budget, trainings, also)
    for stack in trained.stacks if problem.target.classes is None else ():
        final, lowest = stack.level2.final, problem.target.y[stack.training.whole.train].min()
        if lowest >= 0 and final.floor_ is None:
            final.floor_ = 0.0
    return trained


def _train_in_turn(
    problem: AutoProblem, budget: float, trainings: Sequence[Training], also: Sequence[Pair]
) -> Trained:
    results, stacks, pairs, errors = Results(), [], [], {}
    began = problem.began
    for training in trainings:
        stack, policy = _spend(problem, training, results, began + budget)
        stacks.append(stack)
        pairs += policy.needed
        errors |= report(policy, results)
        began = time.monotonic()
    used = {model for stack in stacks for model in stack.models}
    if also := [pair for pair in also if pair[0] in used]:
        rest = Policy([model for model, _ in also], [], also=also, drop_failed=True)
        fit_level1(problem, rest, results)
        pairs, errors = pairs + rest.needed, errors | report(rest, results)
    return Trained(stacks, results, list(dict.fromkeys(pairs)), errors)


def _spend(
    problem: AutoProblem, training: Training, results: Results, end: float
) -> tuple[Stack, BudgetPolicy]:
    """Train one stack by the time `end`."""
    loss = race_loss(problem.parameters.scoring, problem.target.classes)
    policy = BudgetPolicy(
        problem.models,
        training,
        problem.estimates,
        Race(problem.target, loss, lambda *_: {}).useful,
        end=end,
        level2=partial(sizing.level2_seconds, problem.shape._replace(rows=training.n_rows)),
        deadline=problem.settings.deadline,
    )
    fit_level1(problem, policy, results, _Bar(problem, training, results, end))
    standing = policy.standings[training]
    if not standing.models:
        report(policy, results)
    oof = {model.name: results.oof(model, training) for model in standing.models}
    level2 = fit_level2(problem, training, oof)
    return Stack(training, standing.models, oof, level2, standing.retired), policy


def rows_learnt(problem: AutoProblem, trained: Trained) -> dict[str, int]:
    """Return, for each model of a fit's stack, the most rows that one of its fits learnt from."""
    (stack,) = trained.stacks
    training = stack.training
    share = 1 if training.refit else max(len(rows) for rows, _ in training.folds) / training.n_rows
    unsampled = round(share * problem.n_rows)
    kept = [training.whole] if training.refit else training.splits
    return {
        model.name: max(
            getattr(trained.results[model, split]["estimator"], "n_samples_", unsampled)
            for split in kept
        )
        for model in stack.models
    }


class _Bar(Progress):
    """Also shows the best model so far and, under a budget, goes by the clock."""

    def __init__(
        self, problem: AutoProblem, training: Training, results: Results, end: float | None = None
    ) -> None:
        super().__init__(bool(problem.parameters.verbose))
        self._problem, self._training, self._results = problem, training, results
        self._began, self._end = time.monotonic(), end
        self._scores: dict[Model, float] = {}
        target = problem.target
        weight = target.metadata.get("sample_weight")
        self._scorer = Scorer.of(
            problem.parameters.scoring, target.y, target.classes, weight, probabilities=True
        )

    def _text(self) -> str:
        for model in self._problem.models:
            done = (pair in self._results.done for pair in pairs_of(model, self._training))
            if model not in self._scores and all(done):
                self._scores[model] = np.nan_to_num(self._score(model), nan=-np.inf)
        if not self._scores:
            return super()._text()
        best = max(self._scores, key=self._scores.__getitem__)
        return f"{super()._text()}; best {self._scorer.name} {self._scores[best]:.4g} ({best.name})"

    def _share_done(self) -> float:
        if self._end is None or not self._open:
            return super()._share_done()
        return min(1.0, (time.monotonic() - self._began) / max(self._end - self._began, 1e-9))

    def _score(self, model: Model) -> float:
        training = self._training
        answers = predictions.for_model(model.kind, self._problem.target.classes)
        scores = [
            self._scorer.score(
                repr(model.name),
                answers,
                self._results.fold_columns(model, training, fold),
                training.among_all(test),
            )
            for fold, (_, test) in enumerate(training.folds)
        ]
        return mean_and_std(scores)[0]
