"""Refuse bad parameters and bad input, before any work."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import check_array, get_tags

from dstack.combine import COMBINERS
from dstack.data.rows import is_frame, n_columns, n_rows
from dstack.data.sklearn_private import HasMethods, Interval, StrOptions
from dstack.engine.run import ADDRESS_SCHEMES, LOCAL_SCHEDULERS
from dstack.plan.fit import Model
from dstack.plan.folds import NO_FOLDS, has_folds
from dstack.stacking.composition import is_dropped

if TYPE_CHECKING:
    from dstack.stacking.base import BaseStacking

METHODS = ("predict_proba", "decision_function", "predict")

CONSTRAINTS: dict[str, list[Any]] = {
    "estimators": [list],
    "final_estimator": [None, HasMethods("fit"), StrOptions(set(COMBINERS))],
    "cv": ["cv_object", StrOptions(set(NO_FOLDS))],
    "stack_method": [StrOptions({"auto", *METHODS})],
    "n_jobs": [None, Integral],
    "passthrough": ["boolean"],
    "verbose": ["verbose"],
    "refit": ["boolean"],
    "on_error": [StrOptions({"raise", "drop"})],
    "time_limit": [None, Interval(Real, 0, None, closed="neither")],
    "max_meta_rows": [Interval(Integral, 1, None, closed="left")],
    "random_state": ["random_state"],
}


def check_parameters(stack: BaseStacking) -> None:
    """Check each parameter on its own."""
    stack._validate_params()
    if stack.n_jobs == 0:
        raise ValueError("n_jobs == 0 has no meaning. Use -1 for all cores, or 1 for this thread.")
    scheduler = stack.scheduler
    address = isinstance(scheduler, str) and scheduler.startswith(ADDRESS_SCHEMES)
    if not (address or scheduler is None or scheduler in LOCAL_SCHEDULERS):
        raise ValueError(
            "scheduler must be None, 'threads', 'processes' or an address such as "
            f"'tcp://127.0.0.1:8786', got {scheduler!r}. A Client is used without being passed."
        )
    _check_estimators(stack)
    role = "classifier" if is_classifier(stack) else "regressor"
    final = stack.final_estimator
    if not (final is None or isinstance(final, str) or get_tags(final).estimator_type == role):
        raise ValueError(f"'final_estimator' parameter should be a {role}. Got {final}")


def _check_estimators(stack: BaseStacking) -> None:
    entries = stack.estimators
    if not entries or not all(
        isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], str)
        for entry in entries
    ):
        raise ValueError(
            "Invalid 'estimators' attribute, 'estimators' should be a non-empty list of "
            "(string, estimator) tuples."
        )
    names = [name for name, _ in entries]
    if len(set(names)) < len(names):
        raise ValueError(f"Names provided are not unique: {names!r}")
    if taken := sorted(set(names) & stack.get_params(deep=False).keys()):
        raise ValueError(f"Estimator names conflict with constructor arguments: {taken!r}")
    if nested := [name for name in names if "__" in name]:
        raise ValueError(f"Estimator names must not contain __: got {nested!r}")
    models = [(name, model) for name, model in entries if not is_dropped(model)]
    if not models:
        raise ValueError("All estimators are dropped. At least one is required to be an estimator.")
    for name, model in models:
        if isinstance(model, type) or not hasattr(model, "fit"):
            raise TypeError(
                f"The base model {name!r} must be an estimator instance, got {model!r}."
            )
        if is_regressor(stack) and not is_regressor(model):
            raise ValueError(f"The estimator {type(model).__name__} should be a regressor.")


def choose_method(name: str, estimator: Any, stack_method: str) -> str:
    """Return the method whose output a model contributes."""
    wanted = list(METHODS) if stack_method == "auto" else [stack_method]
    for method in wanted:
        if hasattr(estimator, method):
            return method
    shown = wanted if stack_method == "auto" else stack_method
    raise ValueError(f"Underlying estimator {name} does not implement the method {shown}.")


def check_lengths(X: Any, **vectors: Any) -> None:
    """Check that X has rows, and that each vector has one entry for each."""
    for name, vector in vectors.items():
        if vector is not None and len(vector) != n_rows(X):
            raise ValueError(
                "Found input variables with inconsistent numbers of samples: "
                f"[{n_rows(X)}, {len(vector)}]. {name} needs one entry for each row of X."
            )
    if not n_rows(X):
        raise ValueError("Found array with 0 sample(s): X has no rows to learn from.")


def check_weights(sample_weight: Any, n: int) -> np.ndarray | None:
    """Return the weights as a vector of finite numbers."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        return np.full(n, float(sample_weight))
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be a vector, got the shape {weights.shape}.")
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def check_groups(groups: Any) -> np.ndarray | None:
    """Return the groups as a vector with no gaps."""
    if groups is None:
        return None
    import pandas as pd

    groups = np.asarray(groups)
    if groups.ndim == 2 and groups.shape[1] == 1:
        groups = groups[:, 0]
    if groups.ndim != 1:
        raise ValueError(f"groups must have one label per row, got the shape {groups.shape}.")
    if (missing := pd.isna(groups)).any():
        raise ValueError(
            f"groups is missing in {missing.sum()} rows, the first being row {missing.argmax()}. "
            "Give each of them a group of its own, or leave them out."
        )
    return groups


def check_combination(stack: BaseStacking, models: Sequence[Model], X: Any, y: np.ndarray) -> None:
    """Refuse parameters that are valid alone but have no meaning together."""
    by_kind = {model.kind: model.name for model in models}
    if isinstance(stack.final_estimator, str):
        rule = f"final_estimator={stack.final_estimator!r} weighs the models' predictions"
        remedy = "Use an estimator as final_estimator instead."
        if stack.passthrough:
            raise ValueError(f"{rule}, so it cannot use passthrough=True. {remedy}")
        if y.ndim > 1:
            raise ValueError(f"{rule} of one target, but y has {y.shape[1]}. {remedy}")
        for kind in by_kind.keys() - {"probability"} if is_classifier(stack) else ():
            raise ValueError(
                f"{rule} as probabilities, but {by_kind[kind]!r} gives {kind}s. Wrap it in "
                "CalibratedClassifierCV, or use an estimator as final_estimator."
            )
    if not stack.refit and not has_folds(stack.cv):
        raise ValueError(
            f"refit=False predicts with fold models, and cv={stack.cv!r} has no folds."
        )
    if not stack.refit and "label" in by_kind:
        raise ValueError(
            f"refit=False averages the fold models, but {by_kind['label']!r} gives labels, which "
            "have no mean. Use probabilities or margins, or refit=True."
        )
    if stack.passthrough and n_columns(X) is None:
        raise ValueError(
            "passthrough=True needs a two-dimensional X. Put texts in a data frame's column, and "
            "give the final estimator a step that encodes it."
        )
    for model in models:
        if get_tags(model.estimator).input_tags.pairwise and stack.cv != "prefit":
            _check_kernel(model.name, X, refit=stack.refit)


def _check_kernel(name: str, X: Any, *, refit: bool) -> None:
    if is_frame(X) or not hasattr(X, "shape") or n_columns(X) != n_rows(X):
        raise ValueError(f"X should be a square kernel matrix, as an array, for {name!r}.")
    if not refit:
        raise ValueError(f"{name!r} takes a precomputed kernel, which needs refit=True.")
