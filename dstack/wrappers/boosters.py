"""Fit each library's booster with a validation set, or for a number of rounds."""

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
from sklearn.utils.class_weight import compute_sample_weight

# The names under which a library takes one parameter.
_LIGHTGBM_UNBALANCED = ("is_unbalance", "unbalance", "unbalanced_sets")
_LIGHTGBM_ROUNDS = {
    *("n_estimators", "num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees"),
    *("num_round", "num_rounds", "nrounds", "num_boost_round", "max_iter"),
}
_LIGHTGBM_PATIENCE = {
    *("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change"),
}
_CATBOOST_ROUNDS = {"iterations", "n_estimators", "num_boost_round", "num_trees"}


class Part(NamedTuple):
    """The rows to learn from, or those to stop on."""

    X: Any
    y: np.ndarray
    weight: np.ndarray | None


class Library(NamedTuple):
    """What differs between the libraries."""

    stop: Callable[[Any, Part, Part, int, dict[str, Any]], int]
    """Fits (booster, train, valid, patience, keywords) in place, and returns its best round."""
    fixed: Callable[[Any, int], dict[str, Any]]
    """From a stopped booster, the parameters for that many rounds with no validation set."""
    keeps_best: bool = True
    """Whether a stopped booster predicts with its best round, and not its last."""


def library_of(booster: Any) -> Library:
    """Recognise a booster, by its `fit` where its library may not be installed."""
    if isinstance(booster, HistGradientBoostingClassifier | HistGradientBoostingRegressor):
        return Library(_histogram, _histogram_fixed, keeps_best=False)
    for keyword, library in [
        ("eval_sample_weight", Library(_lightgbm, _lightgbm_fixed)),
        ("sample_weight_eval_set", Library(_xgboost, _xgboost_fixed)),
        ("use_best_model", Library(_catboost, _catboost_fixed)),
    ]:
        if _takes(booster, keyword):
            return library
    raise TypeError(
        f"EarlyStopping cannot stop {type(booster).__name__}. Give it a booster from LightGBM, "
        "XGBoost or CatBoost, a HistGradientBoosting model, or a pipeline that ends in one."
    )


def class_factors(booster: Any, y: np.ndarray) -> np.ndarray | None:
    """Return the weight that a classifier's own parameters give to each row, if they give any.

    If the validation loss ignored these weights, a booster that learns with them would seem to get
    worse with every round. CatBoost applies its own to the validation rows, and needs none.
    """
    parameters, factors = booster.get_params(), None
    if (by_class := parameters.get("class_weight")) is not None:
        factors = compute_sample_weight(by_class, y)
    if y.ndim > 1 or y.max() != 1 or _takes(booster, "use_best_model"):
        return factors
    scale = parameters.get("scale_pos_weight")
    if any(parameters.get(name) in (True, "true", "+") for name in _LIGHTGBM_UNBALANCED):
        scale = np.sum(y == 0) / np.sum(y == 1)
    if scale is None or scale == 1:
        return factors
    return np.where(y == 1, float(scale), 1.0) * (1.0 if factors is None else factors)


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


def _lightgbm_fixed(stopped: Any, rounds: int) -> dict[str, Any]:
    names = stopped.get_params().keys()
    no_stopping = dict.fromkeys(names & _LIGHTGBM_PATIENCE, 0)
    return dict.fromkeys(names & _LIGHTGBM_ROUNDS, rounds) | no_stopping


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


def _xgboost_fixed(stopped: Any, rounds: int) -> dict[str, Any]:
    return {"n_estimators": rounds, "early_stopping_rounds": None}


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


def _catboost_fixed(stopped: Any, rounds: int) -> dict[str, Any]:
    given, used = stopped.get_params(), stopped.get_all_params()
    # Left unset, CatBoost would choose these anew to suit the smaller number of rounds.
    chosen = {"learning_rate", "leaf_estimation_iterations", "l2_leaf_reg"} & used.keys()
    chosen -= {"learning_rate"} if "eta" in given else set()
    chosen -= {"l2_leaf_reg"} if "reg_lambda" in given else set()
    fixed = dict.fromkeys(given.keys() & _CATBOOST_ROUNDS or ["iterations"], rounds)
    return fixed | {name: used[name] for name in chosen - given.keys()} | {"use_best_model": False}


def _histogram(booster: Any, train: Part, valid: Part, patience: int, given: dict[str, Any]) -> int:
    if _takes(booster, "X_val"):
        booster.set_params(early_stopping=True, n_iter_no_change=patience)
        rows = {"X_val": valid.X, "y_val": valid.y, "sample_weight_val": valid.weight}
        booster.fit(*train, **rows, **given)
        return int(np.argmax(booster.validation_score_[1:])) + 1
    return _grow_in_steps(booster, train, valid, patience)


def _histogram_fixed(stopped: Any, rounds: int) -> dict[str, Any]:
    return {"early_stopping": False, "warm_start": False, "max_iter": rounds}


def _grow_in_steps(booster: Any, train: Part, valid: Part, patience: int) -> int:
    """Before scikit-learn 1.7 `fit` takes no validation set, so score it between warm starts."""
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
