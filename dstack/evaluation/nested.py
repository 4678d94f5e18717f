"""Nested cross-validation of a stack: one plan for level 1, then a level 2 per outer fold."""

from __future__ import annotations

import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dstack.data.partitions import is_lazy
from dstack.data.rows import take_metadata
from dstack.evaluation.folds import Nest, nest
from dstack.evaluation.verdict import Evaluation
from dstack.models.columns import Kind
from dstack.plan.fit import Model
from dstack.plan.folds import Split, held_out
from dstack.scoring import predictions
from dstack.scoring.scorer import Scorer, mean_and_std
from dstack.stacking import oof
from dstack.stacking.base import BaseStacking
from dstack.stacking.features import join
from dstack.stacking.level1 import Level1, Options, fit_level1
from dstack.stacking.level2 import fit_level2
from dstack.stacking.problem import Problem, pose


def evaluate(
    stack: BaseStacking,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    scoring: Any = None,
) -> Evaluation:
    """Find out whether a stack beats the best of its own base models.

    The stack's `cv` gives the outer folds, and a whole stack is fitted on the training rows of
    each. Where K >= 3 folds partition the rows, the other K - 1 are the inner folds, which takes
    K + K(K-1)/2 fits per model. With `memory`, K of those are shared with `fit`.

    Parameters
    ----------
    stack : StackingClassifier or StackingRegressor
        Fitted or not; it is left as it is. All its parameters apply.
    X, y, groups, sample_weight
        As for `fit`, in memory. The weights apply to the scores too.
    scoring : str or scorer, optional
        As for `leaderboard`. A scorer is given held-out predictions in place of X.

    Returns
    -------
    Evaluation
        `scores`, `gain` and `interval`. It prints as a verdict.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> from dstack import StackingRegressor, evaluate
    >>> stack = StackingRegressor([("ridge", Ridge()), ("knn", KNeighborsRegressor())])
    >>> list(evaluate(stack, *load_diabetes(return_X_y=True)).scores)
    ['ridge', 'knn', 'stack']
    """
    began = time.monotonic()
    problem = _pose(stack, X, y, {"groups": groups, "sample_weight": sample_weight})
    judge = _judge(problem, scoring)
    nests = nest(problem, stack.cv, refit=stack.refit)

    outer = [Split(each.fold, each.train, each.test) for each in nests]
    inner = dict.fromkeys(split for each in nests for split in each.splits)
    options = Options.of(stack, began)
    level1 = fit_level1(problem.models, [*outer, *inner], problem.X, problem.target, options)
    problem = replace(problem, models=level1.survivors(problem.models))

    scores, picks = {}, {}
    for each, split in zip(nests, outer, strict=True):
        blocks = [_inner_oof(level1, model, each) for model in problem.models]
        alone = [_predictions(level1, model, split, each.test) for model in problem.models]
        given = alone if stack.refit else [_fold_mean(level1, m, each) for m in problem.models]
        picks[each.fold] = _pick(problem, judge, each, blocks)
        scores[each.fold] = {
            model.name: _score_model(problem, judge, model, columns, each.test)
            for model, columns in zip(problem.models, alone, strict=True)
        } | {"stack": _score_stack(stack, problem, judge, each, blocks, given)}
    table = pd.DataFrame.from_dict(scores, orient="index").rename_axis("fold")
    overlap = sum(len(each.test) for each in nests) / sum(len(each.train) for each in nests)
    return Evaluation(table, pd.Series(picks), overlap, judge.name)


def _pose(stack: Any, X: Any, y: Any, metadata: dict[str, Any]) -> Problem:
    if not isinstance(stack, BaseStacking):
        kind = f"{type(stack).__module__}.{type(stack).__name__}"
        raise TypeError(
            f"evaluate takes dstack's StackingClassifier or StackingRegressor, got {kind}. Steps "
            "that come before the stack belong in its base models' pipelines."
        )
    if any(is_lazy(value) for value in (X, y, *metadata.values())):
        raise TypeError(
            "evaluate takes data that is in memory, got a Dask collection. Compute a sample of "
            "its rows, and evaluate on that."
        )
    problem = pose(stack, X, y, metadata)
    if not problem.folds:
        raise ValueError(
            f"evaluate needs held-out rows, and cv={stack.cv!r} has no folds. Use a number or a "
            "splitter as cv."
        )
    if any(model.name == "stack" for model in problem.models):
        raise ValueError("'stack' names the stack's own scores. Give that base model another name.")
    return problem


def _judge(problem: Problem, scoring: Any) -> Scorer:
    """Choose the scorer, and try it on perfect answers, so that a mistake costs no fit."""
    target, rows = problem.target, problem.folds[0][1]
    kinds = {model.kind: repr(model.name) for model in problem.models}
    has = partial(hasattr, problem.final)
    top: Kind = (
        "probability" if has("predict_proba") else "margin" if has("decision_function") else "label"
    )
    kinds.setdefault(top, "the stack")
    judge = Scorer.of(
        scoring,
        target.y,
        target.classes,
        target.metadata.get("sample_weight"),
        probabilities=set(kinds) == {"probability"},
    )
    with warnings.catch_warnings(action="ignore"), suppress(ArithmeticError):
        for kind, who in kinds.items():
            columns = predictions.perfect_columns(kind, target.y[rows], target.classes)
            judge.score(who, predictions.for_model(kind, target.classes), columns, rows)
    return judge


def _predictions(level1: Level1, model: Model, split: Split, rows: np.ndarray) -> np.ndarray:
    """Return the model's columns for some of the rows that a split predicts."""
    tested, columns = np.asarray(split.test), np.asarray(level1.results[model, split]["columns"])
    order = np.argsort(tested, kind="stable")
    return columns[order[np.searchsorted(tested[order], rows)]]


def _inner_oof(level1: Level1, model: Model, each: Nest) -> np.ndarray:
    tests = [test for _, test in each.inner]
    parts = [
        _predictions(level1, model, split, each.train[test])
        for split, test in zip(each.splits, tests, strict=True)
    ]
    return oof.gather(tests, parts, model.kind, len(each.train))


def _fold_mean(level1: Level1, model: Model, each: Nest) -> np.ndarray:
    return np.mean([_predictions(level1, model, s, each.test) for s in each.splits], axis=0)


def _score_model(
    problem: Problem, judge: Scorer, model: Model, columns: np.ndarray, rows: np.ndarray
) -> float:
    classes = problem.target.classes
    columns = predictions.in_codes(model.estimator, model.kind, columns, classes)
    return judge.score(repr(model.name), predictions.for_model(model.kind, classes), columns, rows)


def _pick(problem: Problem, judge: Scorer, each: Nest, blocks: list[np.ndarray]) -> str:
    """Return the model that would head the leaderboard of this fold's stack."""
    means = [
        mean_and_std(
            [_score_model(problem, judge, model, block[t], each.train[t]) for _, t in each.inner]
        )[0]
        for model, block in zip(problem.models, blocks, strict=True)
    ]
    return problem.models[np.nan_to_num(means, nan=-np.inf).argmax()].name


def _score_stack(
    stack: BaseStacking,
    problem: Problem,
    judge: Scorer,
    each: Nest,
    blocks: list[np.ndarray],
    given: list[np.ndarray],
) -> float:
    """Fit level 2 on the inner `blocks`, and score what it makes of the test rows' columns."""
    target, names = problem.target, [model.name for model in problem.models]
    metadata = take_metadata(target.metadata, each.train, len(target.y))
    own = replace(target, y=target.y[each.train], metadata=metadata)
    held = held_out([test for _, test in each.inner], len(each.train))
    inner = {name: block[held] for name, block in zip(names, blocks, strict=True)}
    features = join(stack, inner, problem.X, each.train[held])
    try:
        final, seen = fit_level2(replace(problem, target=own, folds=each.inner), features, held)
    except Exception as error:
        error.add_note(f"In outer fold {each.fold}.")
        raise
    stand_in = predictions.for_level2(final, seen, target.classes)
    features = join(stack, dict(zip(names, given, strict=True)), problem.X, each.test)
    return judge.score("the stack", stand_in, features, each.test)
