"""Refuse bad parameters, before any work."""

from __future__ import annotations

from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, cast

from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dstack.combine import COMBINERS
from dstack.data.sklearn_private import HasMethods, Interval, StrOptions
from dstack.engine.run import ADDRESS_SCHEMES, LOCAL_SCHEDULERS
from dstack.models.columns import kind_of
from dstack.plan.folds import NO_FOLDS, has_folds
from dstack.stacking.composition import Composition, is_dropped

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
    """Check all that can be checked without the data."""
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
    _check_combination(stack)
    _check_final(final)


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


def _check_combination(stack: BaseStacking) -> None:
    """Refuse parameters that are valid alone but have no meaning together."""
    if isinstance(stack.final_estimator, str):
        rule = f"final_estimator={stack.final_estimator!r} weighs the models' predictions"
        if stack.passthrough:
            raise ValueError(
                f"{rule}, so it cannot use passthrough=True. Use an estimator as final_estimator "
                "instead."
            )
        for name, kind in _kinds(stack):
            if is_classifier(stack) and kind != "probability":
                raise ValueError(
                    f"{rule} as probabilities, but {name!r} gives {kind}s. Wrap it in "
                    "CalibratedClassifierCV, or use an estimator as final_estimator."
                )
    if stack.refit:
        return
    if not has_folds(stack.cv):
        raise ValueError(
            f"refit=False predicts with fold models, and cv={stack.cv!r} has no folds."
        )
    for name, kind in _kinds(stack):
        if kind == "label":
            raise ValueError(
                f"refit=False averages the fold models, but {name!r} gives labels, which have no "
                "mean. Use probabilities or margins, or refit=True."
            )


def _kinds(stack: BaseStacking) -> list[tuple[str, str]]:
    wanted = getattr(stack, "stack_method", "predict")
    return [
        (name, kind_of(model, choose_method(name, model, wanted)))
        for name, model in stack.estimators
        if not is_dropped(model)
    ]


def _check_final(final: Any) -> None:
    """A base model's mistakes show in its first job; those of level 2 would wait for the last."""
    if isinstance(final, Composition):
        check_parameters(cast("BaseStacking", final))
    elif isinstance(final, Pipeline):
        for _, step in final.steps:
            _check_final(step)
    # Another library's subclass inherits constraints that it need not observe.
    elif type(final).__module__.startswith("sklearn.") and hasattr(final, "_parameter_constraints"):
        final._validate_params()
