"""Fit each library's booster with a validation set, and keep its best round."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor


class Part(NamedTuple):
    """The rows to learn from, or those to stop on."""

    X: Any
    y: np.ndarray
    weight: np.ndarray | None


Stopper = Callable[[Any, Part, Part, int, dict[str, Any]], int]
"""Fits (booster, train, valid, patience, keywords) in place; returns the rounds that it kept."""


def stopper_for(booster: Any) -> Stopper:
    """Recognise a booster, by its `fit` where its library may not be installed."""
    if isinstance(booster, HistGradientBoostingClassifier | HistGradientBoostingRegressor):
        return _histogram
    for keyword, stopper in [
        ("eval_sample_weight", _lightgbm),
        ("sample_weight_eval_set", _xgboost),
        ("use_best_model", _catboost),
    ]:
        if _takes(booster, keyword):
            return stopper
    raise TypeError(
        f"EarlyStopping cannot stop {type(booster).__name__}. Give it a booster from LightGBM, "
        "XGBoost or CatBoost, a HistGradientBoosting model, or a pipeline that ends in one."
    )


def _takes(booster: Any, keyword: str) -> bool:
    return hasattr(booster, "fit") and keyword in inspect.signature(booster.fit).parameters


def _lightgbm(booster: Any, train: Part, valid: Part, patience: int, given: dict[str, Any]) -> int:
    import lightgbm

    callbacks = [*(given.get("callbacks") or ()), lightgbm.early_stopping(patience, verbose=False)]
    rows: dict[str, Any] = {"eval_set": [(valid.X, valid.y)]}
    if _takes(booster, "eval_X"):  # LightGBM 4.7 deprecates eval_set
        rows = {"eval_X": (valid.X,), "eval_y": (valid.y,)}
    if valid.weight is not None:
        rows["eval_sample_weight"] = [valid.weight]
    keywords = {**given, "callbacks": callbacks}
    booster.fit(train.X, train.y, sample_weight=train.weight, **rows, **keywords)
    return booster.n_estimators_


def _xgboost(booster: Any, train: Part, valid: Part, patience: int, given: dict[str, Any]) -> int:
    booster.set_params(early_stopping_rounds=patience)
    booster.fit(
        train.X,
        train.y,
        sample_weight=train.weight,
        eval_set=[(valid.X, valid.y)],
        sample_weight_eval_set=None if valid.weight is None else [valid.weight],
        **{"verbose": False, **given},
    )
    return booster.best_iteration + 1


def _catboost(booster: Any, train: Part, valid: Part, patience: int, given: dict[str, Any]) -> int:
    import catboost

    # Only a Pool carries weights, and it has to be told the columns' kinds again.
    known = {**booster.get_params(), **given}
    kinds = {
        name: known.get(name) for name in ("cat_features", "text_features", "embedding_features")
    }
    booster.fit(
        train.X,
        train.y,
        sample_weight=train.weight,
        eval_set=catboost.Pool(valid.X, valid.y, weight=valid.weight, **kinds),
        early_stopping_rounds=patience,
        use_best_model=True,
        **given,
    )
    return booster.tree_count_


def _histogram(booster: Any, train: Part, valid: Part, patience: int, given: dict[str, Any]) -> int:
    if _takes(booster, "X_val"):
        booster.set_params(early_stopping=True, n_iter_no_change=patience)
        rows = {"X_val": valid.X, "y_val": valid.y, "sample_weight_val": valid.weight}
        booster.fit(*train, **rows, **given)
        best = int(np.argmax(booster.validation_score_[1:])) + 1
    else:
        best = _grow_in_steps(booster, train, valid, patience)
    if best < booster.n_iter_:
        # scikit-learn keeps the rounds after the best one, and has no public way to drop them.
        booster.set_params(early_stopping=False, warm_start=False, max_iter=best)
        booster.fit(*train, **given)
    return best


def _grow_in_steps(booster: Any, train: Part, valid: Part, patience: int) -> int:
    """Before scikit-learn 1.7 `fit` takes no validation set, so look at it between warm starts."""
    if is_classifier(booster):
        if len(labels := np.unique(train.y)) == 1:
            raise ValueError("The booster's training rows are all of one class.")
        stages, loss = booster.staged_predict_proba, partial(metrics.log_loss, labels=labels)
    else:
        stages = booster.staged_predict
        loss = {
            "absolute_error": metrics.mean_absolute_error,
            "quantile": partial(metrics.mean_pinball_loss, alpha=booster.quantile),
            "poisson": metrics.mean_poisson_deviance,
            "gamma": metrics.mean_gamma_deviance,
        }.get(booster.loss, metrics.mean_squared_error)
    most, best = booster.max_iter, 1
    losses: list[float] = []
    while len(losses) < (rounds := min(best + patience, most)):
        booster.set_params(early_stopping=False, warm_start=True, max_iter=rounds).fit(*train)
        new = itertools.islice(stages(valid.X), len(losses), None)
        losses += [loss(valid.y, stage, sample_weight=valid.weight) for stage in new]
        best = int(np.argmin(losses)) + 1
    return best
