"""Level 1, the OOF matrix, level 2: how a stack is trained."""

from __future__ import annotations

import copy
import functools
import pickle
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from dstack.data.labels import Classes
from dstack.data.rows import column_names, indexable, is_per_row, n_columns, take
from dstack.data.schema import schema_of
from dstack.engine import serialize
from dstack.engine.warnings import collecting, warn
from dstack.models.columns import Kind
from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training, held_out
from dstack.scoring.metric import rarer_class
from dstack.scoring.predictions import in_codes
from dstack.scoring.scorer import race_loss
from dstack.scoring.splits import forward_order
from dstack.stacking.fit.level2 import Level2, fit_level2, has_own_folds
from dstack.stacking.fitted.held_out import MOST_CELLS_KEPT, HeldOut, group_codes
from dstack.stacking.fitted.predictor import Predictor
from dstack.stacking.fitted.stack import FitLog, FittedStack
from dstack.stacking.level1 import fit_level1
from dstack.stacking.policy import Decider, Policy, Retired, keep_all
from dstack.stacking.prepare import Problem
from dstack.stacking.progress import Progress
from dstack.stacking.race import Race
from dstack.stacking.results import Fit, Results

_CONTRIBUTION_ROWS_IN_FIT = 200


@dataclass(frozen=True)
class Stack:
    """One trained stack."""

    training: Training
    models: list[Model]
    oof: dict[str, np.ndarray]
    """Each model's columns of the OOF matrix, by its name."""
    level2: Level2
    retired: dict[Model, Retired] = field(default_factory=dict)

    def shortcuts(self, models: Sequence[Model]) -> dict[str, str]:
        """Return, by name and in the order of `models`, what the shortcuts did to each."""
        found: dict[str, str] = {}
        for model in models:
            bagged = model.out_of_bag and (model in self.models or model in self.retired)
            words = ["out of bag"] if bagged else []
            words += [self.retired[model].reason] if model in self.retired else []
            found |= {model.name: ", ".join(words)} if words else {}
        return found

    def beyond_oof(
        self, results: Results, classes: Classes
    ) -> dict[str, tuple[Kind, dict[int, np.ndarray]]]:
        """Return, by model and fold, the held-out predictions that the OOF matrix does not show.

        It has no columns for retired models. Where folds overlap it has only the mean of a row's
        predictions, so then every model's are returned.
        """
        training = self.training
        tests = [test for _, test in training.folds]
        overlap = bool(tests) and np.bincount(np.concatenate(tests)).max() > 1
        run = {model: tuple(range(len(tests))) for model in self.models if overlap}
        run |= {model: retired.folds for model, retired in self.retired.items()}

        def columns(model: Model, fold: int) -> np.ndarray:
            found = results.fold_columns(model, training, fold)
            return in_codes(model.estimator, model.kind, found, classes)

        return {m.name: (m.kind, {f: columns(m, f) for f in sorted(run[m])}) for m in run}


@dataclass(frozen=True)
class Trained:
    """What training has given."""

    stacks: list[Stack]
    results: Results
    pairs: list[Pair]
    """The fits that the stacks depend on."""
    errors: dict[str, BaseException]
    """Why each model that failed or ran late was dropped."""

    def records(self, models: Sequence[Model]) -> list[Fit]:
        """Return the fits, in the order of `models`: each one's folds, then its refit."""
        place = {model.name: i for i, model in enumerate(models)}
        fits = self.results.records(self.pairs)
        return sorted(fits, key=lambda fit: (place[fit.model], fit.fold is None, fit.fold))


def train(
    problem: Problem,
    trainings: Sequence[Training],
    also: Sequence[Pair] = (),
    make_progress: Callable[[Results], Progress] | None = None,
) -> Trained:
    """Train a stack for each of `trainings`, in one run. The fits in `also` are made as well."""
    results, parameters = Results(), problem.parameters

    @functools.lru_cache(maxsize=len(trainings))
    def stack(training: Training, *models: Model) -> Stack:
        return stack_of(problem, training, models, results)

    def weights(training: Training, models: Sequence[Model]) -> dict[str, float]:
        return stack(training, *models).level2.weights or {}

    loss = race_loss(parameters.scoring, problem.target.classes)
    pooled = parameters.combiner is not None
    race = Race(problem.target, loss, pooled=pooled, weights=weights if pooled else None)
    policy = Policy(
        problem.models,
        trainings,
        selector=race if "race" in parameters.shortcut_names else keep_all,
        also=also,
        deadline=problem.settings.deadline,
        drop_failed=parameters.on_error == "drop",
    )
    fit_level1(problem, policy, results, make_progress(results) if make_progress else None)
    errors = report(policy, results)
    stacks = [
        replace(stack(training, *standing.models), retired=standing.retired)
        for training, standing in policy.standings.items()
    ]
    return Trained(stacks, results, policy.needed, errors)


def stack_of(
    problem: Problem, training: Training, models: Sequence[Model], results: Results
) -> Stack:
    """Gather the models' results into the OOF matrix, and fit level 2 on it."""
    oof = {model.name: results.oof(model, training) for model in models}
    return Stack(training, list(models), oof, fit_level2(problem, training, oof))


def fitted_stack(problem: Problem, trained: Trained) -> FittedStack:
    """Return what is kept of a fit."""
    (stack,), target, parameters = trained.stacks, problem.target, problem.parameters
    X = problem.rows.X
    predictor = Predictor(
        owner=parameters.owner,
        names=list(stack.oof),
        estimators=trained.results.fitted(stack.models, stack.training, target.classes),
        methods=[model.method for model in stack.models],
        routes={m.name: m.predict_route for m in stack.models if m.predict_route},
        listed=[name for name, _ in parameters.estimators],
        level2=stack.level2,
        level2_widths={name: block.shape[1] for name, block in stack.oof.items()},
        passthrough=parameters.passthrough,
        prefit=parameters.prefit,
        scoring=parameters.scoring,
        target_shape=target.y.shape[1:],
        rarer=rarer_class(target.y, target.classes),
        schema=schema_of(X),
        n_features=n_columns(X),
        feature_names=column_names(X),
    )
    fits = [] if parameters.prefit else trained.records(problem.models)
    log = FitLog(fits, trained.errors, stack.shortcuts(problem.models))
    held, findings = _held_out(problem, trained), {}
    if parameters.passthrough:  # These need X, which the stack cannot always keep.
        X = indexable(X)
        # What level 2 predicts is its own affair, and must not make a finished fit fail.
        with suppress(Exception), collecting():
            findings["contributions"] = held.contributions(predictor, _CONTRIBUTION_ROWS_IN_FIT, X)
        cells = getattr(X, "nnz", len(target.y) * (n_columns(X) or 1))
        if cells <= MOST_CELLS_KEPT and not has_own_folds(stack.level2.final):
            held.passed = take(X, held.rows)
    return FittedStack(predictor, held, log, findings)


def _held_out(problem: Problem, trained: Trained) -> HeldOut:
    (stack,), target = trained.stacks, problem.target
    tests, groups = [test for _, test in problem.folds], target.metadata.get("groups")
    if groups is not None:
        groups = group_codes(groups)
        target = replace(target, metadata=target.metadata | {"groups": groups})
    rows = held_out(tests, len(target.y))
    return HeldOut(
        y=target.y.copy(),
        weight=copy.copy(target.metadata.get("sample_weight")),
        groups=groups,
        tests=tests,
        forward=forward_order(problem.folds),
        oof=np.hstack(list(stack.oof.values())),
        by_fold=stack.beyond_oof(trained.results, target.classes),
        # Others, such as callbacks or a validation set, may be large or may not pickle.
        keywords={
            name: value
            for name, value in target.routed(problem.final_route, rows).items()
            if np.isscalar(value) or is_per_row(name, value, len(rows))
        },
        positions=problem.rows.positions,
        sampled=problem.rows.positions is not None,
    )


def report(policy: Decider, results: Results) -> dict[str, BaseException]:
    """Pass on the models' warnings, and warn of dropped models; raise if none is left."""
    notices = [(m.name, n) for m, split in policy.needed for n in results.done[m, split].notices]
    for name, (category, message) in dict.fromkeys(notices):
        warn(f"{message} [base model {name!r}]", category)
    errors = {name: _storable(error) for name, error in policy.errors.items()}
    if not all(standing.models for standing in policy.standings.values()):
        causes = "".join(f"\n  {name}: {error!r}" for name, error in errors.items())
        if policy.late:
            raise TimeoutError(f"No base model was complete within time_limit:{causes}")
        message = f"Every base model failed, so there is nothing to stack:{causes}"
        raise ValueError(message) from next(iter(errors.values()))
    for name, error in errors.items():
        warn(f"The base model {name!r} is left out of the stack: {error!r}")
    return errors


def _storable(error: BaseException) -> BaseException:
    """Return the error in a form that neither holds a fold's data alive nor fails to pickle."""
    traceback.clear_frames(error.__traceback__)
    try:
        serialize.unpack(serialize.pack(error))
    except pickle.PickleError:
        return RuntimeError("".join(traceback.format_exception(error)))
    return error
