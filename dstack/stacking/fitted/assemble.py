"""Build a `FittedStack` from the outcome of a fit."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dstack.data.labels import Classes
from dstack.data.rows import column_names, indexable, is_per_row, n_columns, take
from dstack.data.schema import schema_of
from dstack.engine.warnings import collecting
from dstack.plan.fit import Model
from dstack.plan.folds import held_out
from dstack.scoring.metric import rarer_class
from dstack.scoring.predictions import in_codes
from dstack.scoring.splits import forward_order
from dstack.stacking.fit.level2 import has_own_folds
from dstack.stacking.fit.outcome import Ensemble, FitOutcome
from dstack.stacking.fit.problem import Problem
from dstack.stacking.fit.results import Results
from dstack.stacking.fitted.held_out import MOST_CELLS_KEPT, ByFold, HeldOut, group_codes
from dstack.stacking.fitted.predictor import Predictor
from dstack.stacking.fitted.stack import FitLog, FittedStack

_CONTRIBUTION_ROWS_IN_FIT = 200


def assemble(problem: Problem, outcome: FitOutcome) -> FittedStack:
    """Return what is kept of a fit."""
    (ensemble,), target, parameters = outcome.ensembles, problem.target, problem.parameters
    X = problem.rows.X
    predictor = Predictor(
        owner=parameters.owner,
        names=list(ensemble.oof),
        estimators=outcome.results.fitted(ensemble.models, ensemble.training, target.classes),
        methods=[model.method for model in ensemble.models],
        routes={m.name: m.predict_route for m in ensemble.models if m.predict_route},
        listed=[name for name, _ in parameters.estimators],
        level2=ensemble.level2,
        level2_widths={name: block.shape[1] for name, block in ensemble.oof.items()},
        passthrough=parameters.passthrough,
        prefit=parameters.prefit,
        one_thread=problem.settings.one_thread,
        scoring=parameters.scoring,
        target_shape=target.y.shape[1:],
        rarer=rarer_class(target.y, target.classes),
        schema=schema_of(X),
        n_features=n_columns(X),
        feature_names=column_names(X),
    )
    fits = [] if parameters.prefit else outcome.records(problem.models)
    log = FitLog(fits, outcome.errors, _shortcuts(ensemble, problem.models))
    held, findings = _held_out(problem, outcome), {}
    if parameters.passthrough:  # These need X, which the stack cannot always keep.
        X = indexable(X)
        # Level 2 may predict anything, and that must not make a finished fit fail.
        with suppress(Exception), collecting():
            findings["contributions"] = held.contributions(predictor, _CONTRIBUTION_ROWS_IN_FIT, X)
        cells = getattr(X, "nnz", len(target.y) * (n_columns(X) or 1))
        if cells <= MOST_CELLS_KEPT and not has_own_folds(ensemble.level2.final):
            held.passed = take(X, held.rows)
    return FittedStack(predictor, held, log, findings)


def _held_out(problem: Problem, outcome: FitOutcome) -> HeldOut:
    (ensemble,), target = outcome.ensembles, problem.target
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
        oof=np.hstack(list(ensemble.oof.values())),
        by_fold=_beyond_oof(ensemble, outcome.results, target.classes),
        # Others, such as callbacks or a validation set, may be large or may not pickle.
        keywords={
            name: value
            for name, value in target.routed(problem.final_route, rows).items()
            if np.isscalar(value) or is_per_row(name, value, len(rows))
        },
        positions=problem.rows.positions,
        sampled=problem.rows.positions is not None,
    )


def _shortcuts(ensemble: Ensemble, models: Sequence[Model]) -> dict[str, str]:
    """Return, by name and in the order of `models`, what the shortcuts did to each."""
    found: dict[str, str] = {}
    for model in models:
        bagged = model.out_of_bag and (model in ensemble.models or model in ensemble.retired)
        words = ["out of bag"] if bagged else []
        words += [ensemble.retired[model].reason] if model in ensemble.retired else []
        found |= {model.name: ", ".join(words)} if words else {}
    return found


def _beyond_oof(ensemble: Ensemble, results: Results, classes: Classes) -> ByFold:
    """Return, by model and fold, the held-out predictions that the OOF matrix does not show.

    It has no columns for retired models. Where folds overlap it has only the mean of a row's
    predictions, so then every model's are returned.
    """
    training = ensemble.training
    tests = [test for _, test in training.folds]
    overlap = bool(tests) and np.bincount(np.concatenate(tests)).max() > 1
    run = {model: tuple(range(len(tests))) for model in ensemble.models if overlap}
    run |= {model: retired.folds for model, retired in ensemble.retired.items()}

    def columns(model: Model, fold: int) -> np.ndarray:
        found = results.fold_columns(model, training, fold)
        return in_codes(model.estimator, model.kind, found, classes)

    return {m.name: (m.kind, {f: columns(m, f) for f in sorted(run[m])}) for m in run}
