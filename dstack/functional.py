"""Stacking as a textbook writes it: five functions over lists of (name, model) pairs.

They follow section 3.3 of Kunapuli, *Ensemble Methods for Machine Learning* (Manning, 2023), and
run their fits on the engine. Unlike the estimators, they give models the labels themselves, not
codes, so each level-1 model can be used on its own.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold

from dstack.data.rows import indexable, take
from dstack.models.cloning import fresh
from dstack.models.columns import Kind, to_columns
from dstack.models.seeds import seed
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split, splits_of
from dstack.stacking import checks, oof
from dstack.stacking.classifier import StackingClassifier
from dstack.stacking.composition import is_dropped
from dstack.stacking.input_checks import check_lengths
from dstack.stacking.level1 import Level1, Options, fit_level1
from dstack.stacking.problem import pose

__all__ = [
    "fit",
    "fit_stacking",
    "fit_stacking_with_CV",
    "predict_individual",
    "predict_stacking",
]

Pairs = Sequence[tuple[str, Any]]


def fit(estimators: Pairs, X: Any, y: Any) -> Pairs:
    """Fit each model from scratch on all rows, in parallel and in place.

    Parameters
    ----------
    estimators : list of (str, estimator)
        The models. If one raises, none is changed.
    X : array, sparse matrix, data frame or list
        The rows.
    y : array-like
        The target.

    Returns
    -------
    list of (str, estimator)
        `estimators` itself.
    """
    stack = StackingClassifier(list(estimators))
    checks.check_parameters(stack)
    X, y = indexable(X), np.asarray(y)
    check_lengths(X, y=y)
    models = [_Unencoded(name, fresh(model), "predict") for name, model in _active(estimators)]
    whole = Split(None, slice(None), None, keep=True)
    level1 = fit_level1(models, [whole], X, Target(y, None), Options.of(stack, time.monotonic()))
    for (_, model), (_, fitted) in zip(
        _active(estimators), _fitted(level1, models, whole), strict=True
    ):
        model.__dict__ = vars(fitted)
    return estimators


def predict_individual(X: Any, estimators: Pairs, proba: bool = False) -> np.ndarray:
    """Return each fitted model's predictions, side by side.

    Parameters
    ----------
    X : array, sparse matrix, data frame or list
        The rows.
    estimators : list of (str, estimator)
        The fitted models.
    proba : bool, default=False
        Whether to give probabilities instead of labels.

    Returns
    -------
    ndarray
        A column per model: its labels, or its probability of the second class. With more than
        two classes, probabilities take a column per model and class.
    """
    outputs = _outputs(X, estimators, proba)
    return np.column_stack([out[:, 1] if proba and out.shape[1] == 2 else out for out in outputs])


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
    """Fit a simple stack, whose level 2 learns from predictions on the training rows.

    That favours the models that overfit most; `fit_stacking_with_CV` does not.

    Parameters
    ----------
    level1_estimators : list of (str, estimator)
        The base models. Copies are fitted.
    level2_estimator : classifier
        Combines their predictions. A copy is fitted.
    X : array, sparse matrix, data frame or list
        The rows.
    y : array-like
        One label per row.
    use_probabilities : bool, default=False
        Whether level 2 learns from probabilities instead of labels.
    random_state, n_jobs, scheduler
        As for `StackingClassifier`.

    Returns
    -------
    dict
        `"level-1"` (the fitted pairs), `"level-2"` (the fitted model) and `"use-proba"`.
    """
    where: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "scheduler": scheduler}
    stack = StackingClassifier(list(level1_estimators), level2_estimator, cv="in-sample", **where)
    return _fit_stack(stack, X, y, use_probabilities)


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
    """Fit a stack whose level 2 learns from out-of-fold predictions, and refit level 1 on all rows.

    Parameters
    ----------
    level1_estimators, level2_estimator, X, y
        As for `fit_stacking`.
    n_folds : int, default=5
        The number of shuffled, stratified folds.
    use_probabilities, random_state, n_jobs, scheduler
        As for `fit_stacking`. `random_state` also seeds the folds.

    Returns
    -------
    dict
        As for `fit_stacking`.
    """
    cv = StratifiedKFold(n_folds, shuffle=True, random_state=random_state)
    where: dict[str, Any] = {"random_state": random_state, "n_jobs": n_jobs, "scheduler": scheduler}
    stack = StackingClassifier(list(level1_estimators), level2_estimator, cv=cv, **where)
    return _fit_stack(stack, X, y, use_probabilities)


def predict_stacking(X: Any, stacked_model: dict[str, Any]) -> np.ndarray:
    """Predict labels with a fitted stack.

    Parameters
    ----------
    X : array, sparse matrix, data frame or list
        The rows.
    stacked_model : dict
        What `fit_stacking` or `fit_stacking_with_CV` returned.

    Returns
    -------
    ndarray
        A label per row.
    """
    level2, proba = stacked_model["level-2"], stacked_model["use-proba"]
    outputs = _outputs(X, stacked_model["level-1"], proba)
    return level2.predict(
        np.hstack([to_columns(out, _method(proba), level2.classes_) for out in outputs])
    )


class _Unencoded(Model):
    """A model that is given the user's labels. Those of "value" models are never recoded."""

    @property
    def kind(self) -> Kind:
        return "value"


def _fit_stack(stack: StackingClassifier, X: Any, y: Any, proba: bool) -> dict[str, Any]:
    if isinstance(stack.final_estimator, str):
        raise ValueError(
            f"level2_estimator must be a classifier, got {stack.final_estimator!r}. "
            "StackingClassifier takes the names of combiners."
        )
    problem = pose(stack.set_params(stack_method=_method(proba)), X, y, {})
    classes = problem.target.classes
    if not isinstance(classes, np.ndarray):
        raise ValueError("y must hold one label per row. StackingClassifier takes multilabel y.")
    if problem.folds and (lone := classes[np.bincount(problem.target.y) == 1]).size:
        raise ValueError(
            f"The classes {lone.tolist()} have one row each, so some fold cannot learn them. "
            "Leave them out, or use StackingClassifier, which allows for that."
        )

    def seeded(name: str, template: Any) -> Any:
        seed(estimator := fresh(template), problem.random_state, name)
        return estimator

    pairs = _active(stack.estimators)
    models = [_Unencoded(name, seeded(name, model), _method(proba)) for name, model in pairs]
    splits = splits_of(problem.folds, refit=True)
    target = Target(classes[problem.target.y], classes)
    level1 = fit_level1(models, splits, problem.X, target, Options.of(stack, time.monotonic()))
    fitted = _fitted(level1, models, next(split for split in splits if split.keep))
    blocks, _ = oof.assemble(level1, models, splits, len(target.y))
    features = np.hstack(list(blocks.values()))
    level2 = seeded("final_estimator", stack._final_template()).fit(features, target.y)
    return {"level-1": fitted, "level-2": level2, "use-proba": bool(proba)}


def _fitted(level1: Level1, models: Sequence[Model], split: Split) -> list[tuple[str, Any]]:
    """Return copies, so that refitting one pipeline leaves the steps of the others alone."""
    return [
        (model.name, copy.deepcopy(level1.results[model, split]["estimator"]))
        for model in level1.survivors(models)
    ]


def _outputs(X: Any, estimators: Pairs, proba: bool) -> list[np.ndarray]:
    X = indexable(X)
    return [
        np.asarray(getattr(model, checks.choose_method(name, model, _method(proba)))(take(X)))
        for name, model in _active(estimators)
    ]


def _method(proba: bool) -> str:
    return "predict_proba" if proba else "predict"


def _active(estimators: Pairs) -> Pairs:
    return [(name, model) for name, model in estimators if not is_dropped(model)]
