"""Stacking as a textbook writes it: five functions over lists of (name, model) pairs.

They follow section 3.3 of Kunapuli, *Ensemble Methods for Machine Learning* (Manning, 2023), and
run their fits on the engine. Unlike the estimators, they give models the labels themselves, not
codes, so each level-1 model can be used on its own.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold

from dstack.data.rows import indexable, take
from dstack.models.columns import to_columns
from dstack.models.parts import fresh
from dstack.models.seeds import seed
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split, Training
from dstack.stacking.classifier import StackingClassifier
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fit.input_checks import check_lengths
from dstack.stacking.fit.level1 import fit_level1
from dstack.stacking.fit.outcome import report
from dstack.stacking.fit.policy import Policy
from dstack.stacking.fit.problem import Problem, prepare, settings_of, with_own_code
from dstack.stacking.fit.results import Results
from dstack.stacking.parameters import choose_method, is_dropped
from dstack.stacking.train import on_all_rows, train

__all__ = [
    "fit",
    "fit_stacking",
    "fit_stacking_with_CV",
    "predict_individual",
    "predict_stacking",
]

Pairs = Sequence[tuple[str, Any]]


@with_shared_text
def fit(estimators: Pairs, X: Any, y: Any) -> Pairs:
    """Fit each model from scratch on all rows, in parallel and in place.

    Parameters
    ----------
    estimators : list of (str, estimator)
        The models. If one of them fails, none is changed.
    X : array-like, sparse matrix or data frame
        The training rows.
    y : array-like of shape (n_samples,)
        The target.

    Returns
    -------
    list of (str, estimator)
        `estimators` itself, now fitted.

    Examples
    --------
    $textbook_models
    >>> models = functional.fit(models, X, y)
    >>> {name: model.score(X, y) for name, model in models}
    {'3-NN': 0.955, 'bayes': 0.83}
    """
    parameters = StackingClassifier(list(estimators))._parameters()
    X, y = indexable(X), np.asarray(y)
    check_lengths(X, y=y)
    models = [
        with_own_code(Model(n, fresh(m), "predict"), parameters) for n, m in parameters.models
    ]
    target, settings = Target(y, None, coded=False), settings_of(parameters)
    problem = Problem.of_level1(parameters, X, target, models, settings)
    whole = Split(None, slice(None), None, keep=True)
    policy, results = Policy(models, [Training(len(y), [], [], whole, refit=True)]), Results()
    fit_level1(problem, policy, results)
    report(policy, results)
    for (_, model), (_, fitted) in zip(
        parameters.models, _fitted(results, models, whole), strict=True
    ):
        model.__dict__ = vars(fitted)
    return estimators


@with_shared_text
def predict_individual(X: Any, estimators: Pairs, proba: bool = False) -> np.ndarray:
    """Return each fitted model's predictions, side by side.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame
        The rows to predict.
    estimators : list of (str, estimator)
        The fitted models.
    proba : bool, default=False
        Whether to return probabilities instead of labels.

    Returns
    -------
    ndarray of shape (n_samples, n_columns)
        A column for each model, with its labels or its probability of the second class.
        With more than two classes, probabilities take a column for each model and class.

    Examples
    --------
    $textbook_models
    >>> models = [(name, model.fit(X, y)) for name, model in models]
    >>> functional.predict_individual(X[:2], models, proba=True).round(2)
    array([[0.  , 0.38],
           [1.  , 1.  ]])
    """
    outputs = _outputs(X, estimators, proba)
    return np.column_stack([out[:, 1] if proba and out.shape[1] == 2 else out for out in outputs])


@with_shared_text
def fit_stacking(
    level1_estimators: Pairs,
    level2_estimator: Any,
    X: Any,
    y: Any,
    use_probabilities: bool = False,
    *,
    random_state: int | None = None,
    n_jobs: int | None = -1,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Fit a simple stack, which learns from predictions for the training rows.

    Such a stack favours the base models that overfit most. `fit_stacking_with_CV` avoids
    that. `StackingClassifier(models, cv="in-sample")` is the same method as an estimator.

    Parameters
    ----------
    $textbook_data
    $textbook_options

    Returns
    -------
    $textbook_result

    Examples
    --------
    $textbook_models
    >>> from sklearn.linear_model import LogisticRegression
    >>> stacked = functional.fit_stacking(models, LogisticRegression(), X, y, n_jobs=1)
    >>> stacked["level-2"].coef_.round(1)  # 3-NN fits the training rows more closely
    array([[4.2, 0.8]])
    """
    where: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "scheduler": scheduler}
    stack = StackingClassifier(list(level1_estimators), level2_estimator, cv="in-sample", **where)
    return _fit_stack(stack, X, y, use_probabilities)


@with_shared_text
def fit_stacking_with_CV(
    level1_estimators: Pairs,
    level2_estimator: Any,
    X: Any,
    y: Any,
    n_folds: int = 5,
    use_probabilities: bool = False,
    *,
    random_state: int | None = None,
    n_jobs: int | None = -1,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Fit a stack that learns from out-of-fold predictions.

    The base models are then fitted once more, on all rows.

    Parameters
    ----------
    $textbook_data
    n_folds : int, default=5
        The number of folds, which are shuffled and stratified. `random_state` seeds them.
    $textbook_options

    Returns
    -------
    $textbook_result

    Examples
    --------
    $textbook_models
    >>> from sklearn.linear_model import LogisticRegression
    >>> final = LogisticRegression()
    >>> stacked = functional.fit_stacking_with_CV(models, final, X, y, random_state=0, n_jobs=1)
    >>> list(stacked)
    ['level-1', 'level-2', 'use-proba']
    """
    cv = StratifiedKFold(n_folds, shuffle=True, random_state=random_state)
    where: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "scheduler": scheduler}
    stack = StackingClassifier(list(level1_estimators), level2_estimator, cv=cv, **where)
    return _fit_stack(stack, X, y, use_probabilities)


@with_shared_text
def predict_stacking(X: Any, stacked_model: dict[str, Any]) -> np.ndarray:
    """Predict the class of each row with a fitted stack.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame
        The rows to predict.
    stacked_model : dict
        The result of `fit_stacking` or `fit_stacking_with_CV`.

    Returns
    -------
    ndarray of shape (n_samples,)
        The predicted labels.

    Examples
    --------
    $textbook_models
    >>> from sklearn.linear_model import LogisticRegression
    >>> stacked = functional.fit_stacking(models, LogisticRegression(), X, y, n_jobs=1)
    >>> functional.predict_stacking([[0, 1], [1, -0.5]], stacked)
    array([0, 1])
    """
    level2, proba = stacked_model["level-2"], stacked_model["use-proba"]
    outputs = _outputs(X, stacked_model["level-1"], proba)
    return level2.predict(
        np.hstack([to_columns(out, _method(proba), level2.classes_) for out in outputs])
    )


def _fit_stack(stack: StackingClassifier, X: Any, y: Any, proba: bool) -> dict[str, Any]:
    if isinstance(stack.final_estimator, str):
        raise ValueError(
            f"level2_estimator must be a classifier, got {stack.final_estimator!r}. To use a named "
            "combiner, use StackingClassifier."
        )
    parameters = stack.set_params(stack_method=_method(proba))._parameters()
    problem = prepare(parameters, settings_of(parameters), X, y, {})
    classes = problem.target.classes
    if not isinstance(classes, np.ndarray):
        raise ValueError(
            "y must hold one label per row. For a multilabel y, use StackingClassifier."
        )
    if problem.folds and (lone := classes[np.bincount(problem.target.y) == 1]).size:
        raise ValueError(
            f"The classes {lone.tolist()} have one row each, so some fold cannot learn them. "
            "Remove those rows, or use StackingClassifier, which can handle such classes."
        )

    def seeded(name: str, template: Any) -> Any:
        seed(estimator := fresh(template), problem.random_state, name)
        return estimator

    given = dict(parameters.models)
    problem = replace(
        problem,
        target=Target(classes[problem.target.y], classes, coded=False),
        models=[
            replace(m, estimator=seeded(m.name, given[m.name]), route={}) for m in problem.models
        ],
        final=seeded("final_estimator", stack._final_template()),
        final_route={},
    )
    training = on_all_rows(problem)
    outcome = train(problem, [training])
    return {
        "level-1": _fitted(outcome.results, problem.models, training.whole),
        "level-2": outcome.ensembles[0].level2.final,
        "use-proba": bool(proba),
    }


def _fitted(results: Results, models: Sequence[Model], split: Split) -> list[tuple[str, Any]]:
    """Return copies, so that refitting one pipeline leaves the steps of the others alone."""
    return [(model.name, copy.deepcopy(results[model, split]["estimator"])) for model in models]


def _outputs(X: Any, estimators: Pairs, proba: bool) -> list[np.ndarray]:
    X = indexable(X)
    return [
        np.asarray(getattr(model, choose_method(name, model, _method(proba)))(take(X)))
        for name, model in estimators
        if not is_dropped(model)
    ]


def _method(proba: bool) -> str:
    return "predict_proba" if proba else "predict"
