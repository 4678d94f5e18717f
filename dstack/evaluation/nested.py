"""Nested cross-validation of a stack: one plan for level 1, then a level 2 per outer fold."""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from dstack.data.lazy import gather_labels
from dstack.data.partitions import is_lazy
from dstack.data.rows import indexable
from dstack.evaluation import pipeline
from dstack.evaluation.folds import can_redraw, nested_trainings
from dstack.evaluation.verdict import Evaluation
from dstack.models.columns import Kind
from dstack.models.parts import fresh
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.scoring import predictions
from dstack.scoring.decision_rule import DecisionRule, tuned_rule
from dstack.scoring.scorer import Scorer, mean_and_std
from dstack.stacking.base import BaseStacking
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fit.input_checks import check_lengths
from dstack.stacking.fit.level2 import features_of, metric_of
from dstack.stacking.fit.outcome import Ensemble, FitOutcome
from dstack.stacking.fit.problem import Problem
from dstack.stacking.fit.results import Results


@with_shared_text
def evaluate(
    stack: BaseStacking | Pipeline,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    scoring: Any = None,
) -> Evaluation:
    """Test whether a stack beats its best base model, by nested cross-validation.

    The stack's `cv` gives the outer folds. A whole stack is fitted on the training rows of
    each fold, and scored on the rows that the fold holds out.

    Parameters
    ----------
    stack : estimator
        A stack, AutoStack or blend, or a `Pipeline` that ends in one. It may be fitted or
        not, and is not changed. All its parameters apply, and its `cv` must have folds.
        AutoStack gets its whole `budget` for each outer fold.
    X : array-like, sparse matrix, data frame or Dask collection
        The rows, as for the stack's `fit`. With Dask input, a sample of at most
        `max_meta_rows` rows is scored. A pipeline needs rows in memory.
    y : array-like or Dask collection
        The target.
    $groups
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row, in both the fits and the scores.
    scoring : str or callable, default=None
        The metric. None means the stack's own `scoring`. It changes how the stacks are
        scored, not how they are fitted. A scorer is given held-out predictions in place of
        X.

    Returns
    -------
    Evaluation
        The scores, the stack's gain, and an interval for the gain. Print it to read the
        verdict.

    See Also
    --------
    StackingClassifier.cv_scores : A quicker comparison, which is slightly optimistic.

    Notes
    -----
    The number of fits of each base model depends on `cv`:

    - K folds that hold out each row once, with K at least 3: the other K - 1 folds are the
      inner folds, which takes K + K(K - 1)/2 fits, or 15 for five folds.
    - Any other splitter with K splits: it is applied again to the training rows of each
      outer fold, which takes K + K² fits.
    - Any other list of K splits: the inner folds are the parts of the other splits that lie
      within the training rows, which takes at most K² fits.

    With `memory`, the K outer fits are shared with `fit`, and evaluating another final
    estimator fits no base model. With `refit=False`, each stack predicts with its fold
    models, but the single models are still fitted on all of an outer fold's training rows.

    A pipeline's earlier steps are fitted on each outer fold's training rows, without groups
    or weights. Its stacks then share no fits, so it takes K + K² of them.

    Examples
    --------
    $diabetes_stack
    >>> from dstack import evaluate
    >>> print(evaluate(stack, X, y))
    The verdict is inconclusive: the stack may be no better than one model.
    Mean neg_root_mean_squared_error over 5 outer fold(s); greater is better:
      stack         -54.638
      single model  -54.825  (picked: ridge in 5)
      gain          +0.187  (95% interval -0.613 to +0.986)
    """
    metadata = {"groups": groups, "sample_weight": sample_weight}
    steps, stack = pipeline.split_pipeline(stack)
    _check_stack(stack)
    scoring = stack.scoring if scoring is None else scoring
    if steps:
        return _evaluate_pipeline(steps, stack, X, y, metadata, scoring)
    with stack._prepared(X, y, metadata) as problem:
        _check_problem(problem)
        problem, trainings = problem.nested(nested_trainings)
        scorer = _scorer(problem, scoring)
        # Every base model is scored on the outer folds, even where a stack's race retires it.
        outer = [(model, each.whole) for model in problem.models for each in trainings]
        outcome = stack._train(problem, trainings, also=outer)

    # Under a budget, only some of the models are reached.
    needed = set(outcome.pairs)
    models = [m for m in problem.models if all((m, t.whole) in needed for t in trainings)]
    scores, picks = {}, {}
    for each in outcome.ensembles:
        split = each.training.whole
        test = np.asarray(split.test)
        rules = {m: _rule(problem, outcome, each, m) for m in models}
        picks[split.fold] = _pick(problem, scorer, outcome, each, rules)
        scores[split.fold] = {
            m.name: _score_model(
                problem, scorer, m, outcome.results.predictions(m, split, test), test, rules[m]
            )
            for m in models
        } | {"stack": _score_stack(problem, scorer, outcome.results, each)}
    return _verdict(scores, picks, trainings, scorer)


def _evaluate_pipeline(
    steps: list[Any], stack: BaseStacking, X: Any, y: Any, metadata: dict[str, Any], scoring: Any
) -> Evaluation:
    if is_lazy(X):
        raise TypeError(
            "evaluate takes a Pipeline only with rows in memory. For a Dask collection, put the "
            "earlier steps in the base models' pipelines."
        )
    metadata = gather_labels(X, {"y": y, **metadata})
    y = metadata.pop("y")
    check_lengths(indexable(X), y=y)
    with stack._prepared(pipeline.transformed(steps, X, y), y, metadata) as problem:
        _check_problem(problem)
        trainings = nested_trainings(problem)
        scorer = _scorer(problem, scoring)
    # AutoStack may have sorted the rows by time, or taken a sample.
    sample = getattr(problem, "sample", None)
    positions = np.arange(len(problem.target.y)) if sample is None else sample
    # Every fold is scored alike: by one default metric, with the positive class of all the rows.
    metric, scores, picks = scorer.metric, {}, {}
    scoring = metric.scorer if callable(scoring) or metric.positive is not None else metric.name
    for each in trainings:
        own, split = fresh(stack), each.whole
        train, test = positions[split.train], positions[split.test]
        if not can_redraw(stack.cv):
            own.set_params(cv=each.folds)
        fold = train if sample is None else np.sort(train), test
        new = pipeline.fit_on_fold(steps, own, X, y, metadata, fold)
        found = own.leaderboard(scoring, **new)["score"]
        scores[split.fold] = found[[*own.fitted_.predictor.names, "stack"]].to_dict()
        picks[split.fold] = own.leaderboard(scoring).index[0]
    return _verdict(scores, picks, trainings, scorer)


def _verdict(
    scores: dict[Any, dict[str, float]],
    picks: dict[Any, str],
    trainings: list[Training],
    scorer: Scorer,
) -> Evaluation:
    table = pd.DataFrame.from_dict(scores, orient="index").rename_axis("fold").sort_index()
    tested = sum(np.size(each.whole.test) for each in trainings)  # type: ignore[arg-type,misc]
    overlap = tested / sum(each.n_rows for each in trainings)
    table["stack"] = table.pop("stack")
    return Evaluation(table, pd.Series(picks), overlap, scorer.name)


def _check_stack(stack: Any) -> None:
    if not isinstance(stack, BaseStacking):
        kind = f"{type(stack).__module__}.{type(stack).__name__}"
        raise TypeError(
            "evaluate takes dstack's StackingClassifier or StackingRegressor, another of its "
            f"stacks, or a Pipeline that ends in one; got {kind}."
        )


def _check_problem(problem: Problem) -> None:
    if not problem.folds:
        raise ValueError(
            f"evaluate needs held-out rows, and cv={problem.parameters.cv!r} has no folds. Use a "
            "number or a splitter as cv."
        )
    if any(model.name == "stack" for model in problem.models):
        raise ValueError(
            "A base model is called 'stack', which is reserved for the stack's own scores. Give "
            "it another name."
        )


def _scorer(problem: Problem, scoring: Any) -> Scorer:
    """Choose the scorer, and try it on perfect answers, so that a mistake costs no fit."""
    target, rows = problem.target, problem.folds[0][1]
    kinds = {model.kind: repr(model.name) for model in problem.models}
    has = partial(hasattr, problem.final)
    top: Kind = (
        "probability" if has("predict_proba") else "margin" if has("decision_function") else "label"
    )
    kinds.setdefault(top, "the stack")
    scorer = Scorer.of(
        scoring,
        target.y,
        target.classes,
        target.metadata.get("sample_weight"),
        probabilities=set(kinds) == {"probability"},
    )
    with warnings.catch_warnings(action="ignore"), suppress(ArithmeticError):
        for kind, who in kinds.items():
            columns = predictions.perfect_columns(kind, target.y[rows], target.classes)
            scorer.score(who, predictions.for_model(kind, target.classes), columns, rows)
    return scorer


def _rule(problem: Problem, outcome: FitOutcome, ensemble: Ensemble, model: Model) -> DecisionRule:
    """Tune a base model's decisions on an outer fold's training rows, as the stack did."""
    training, metric, target = ensemble.training, metric_of(problem), problem.target
    # A model that a race has retired is tuned on the folds that it has run.
    done = [model.one_result or (model, split) in outcome.pairs for split in training.splits]
    if metric is None or not ensemble.level2.rule or not any(done):
        return DecisionRule()
    folds = np.flatnonzero(done).tolist()
    rows = training.among_all(np.concatenate([training.folds[i][1] for i in folds]))
    columns = np.concatenate([outcome.results.fold_columns(model, training, i) for i in folds])
    weight = target.metadata.get("sample_weight")
    weight = None if weight is None else weight[rows]
    return tuned_rule(metric, model.kind, columns, target.y[rows], weight)


def _score_model(
    problem: Problem,
    scorer: Scorer,
    model: Model,
    columns: np.ndarray,
    rows: np.ndarray,
    rule: DecisionRule | None,
) -> float:
    columns = predictions.in_codes(model.estimator, model.kind, columns, problem.target.classes)
    answers = (rule or DecisionRule()).for_model(model.kind, scorer.metric)
    return scorer.score(repr(model.name), answers, columns, rows)


def mean_score(
    problem: Problem,
    scorer: Scorer,
    results: Results,
    model: Model,
    training: Training,
    rule: DecisionRule | None = None,
) -> float:
    """Return a model's mean score on a stack's folds. One that has no score gets the lowest."""
    scores = []
    for fold, (_, test) in enumerate(training.folds):
        columns = results.fold_columns(model, training, fold)
        scores.append(_score_model(problem, scorer, model, columns, training.among_all(test), rule))
    return float(np.nan_to_num(mean_and_std(scores)[0], nan=-np.inf))


def _pick(
    problem: Problem,
    scorer: Scorer,
    outcome: FitOutcome,
    ensemble: Ensemble,
    rules: dict[Model, DecisionRule],
) -> str:
    """Return, of the models in `rules`, the one that would lead an outer fold's leaderboard."""
    if not (models := [model for model in ensemble.models if model in rules]):
        raise next(outcome.errors[m.name] for m in ensemble.models if m.name in outcome.errors)
    score = partial(mean_score, problem, scorer, outcome.results)
    return max(models, key=lambda model: score(model, ensemble.training, rules[model])).name


def _score_stack(problem: Problem, scorer: Scorer, results: Results, ensemble: Ensemble) -> float:
    """Score an outer fold's stack on that fold's test rows."""
    training, level2 = ensemble.training, ensemble.level2
    test = np.asarray(training.whole.test)
    blocks = {model.name: results.outer_columns(model, training) for model in ensemble.models}
    return scorer.score("the stack", level2.for_scorers(), features_of(problem, blocks, test), test)
