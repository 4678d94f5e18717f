"""A stack's parameters as a plain value, and the checks that need no data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from sklearn.base import is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dstack.combine import COMBINERS
from dstack.data.sklearn_private import HasMethods, Interval, StrOptions
from dstack.engine.run import ADDRESS_SCHEMES, LOCAL_SCHEDULERS
from dstack.models.columns import kind_of
from dstack.plan.folds import NO_FOLDS, has_folds

METHODS = ("predict_proba", "decision_function", "predict")
SHORTCUTS = ("race", "oob")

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
    "scoring": [None, str, callable],
    "shortcuts": ["boolean", str, list, tuple, set, frozenset],
    "resources": [None, Mapping],
}


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """What a stack was asked to do. `StackingClassifier` describes the fields that it shares."""

    owner: str
    """The name of the stack's class, for messages and the names of meta-features."""
    classifier: bool
    default_final: Callable[[], Any]
    estimators: list[tuple[str, Any]]
    final_estimator: Any = None
    cv: Any = None
    stack_method: str = "predict"
    n_jobs: int | None = -1
    passthrough: bool = False
    verbose: int = 0
    scheduler: str | None = None
    refit: bool = True
    memory: Any = None
    on_error: str = "raise"
    time_limit: float | None = None
    max_meta_rows: int = 2_000_000
    random_state: Any = None
    scoring: Any = None
    shortcuts: Any = False
    resources: Mapping[str, Mapping[str, float]] | None = None

    @property
    def models(self) -> list[tuple[str, Any]]:
        """The named base models, without the dropped ones."""
        return [(name, model) for name, model in self.estimators if not is_dropped(model)]

    @property
    def combiner(self) -> str | None:
        """The name of the combiner, if level 2 is one."""
        return self.final_estimator if isinstance(self.final_estimator, str) else None

    @property
    def prefit(self) -> bool:
        """Whether the base models are fitted already."""
        return isinstance(self.cv, str) and self.cv == "prefit"

    @property
    def shortcut_names(self) -> list[Any]:
        """The shortcuts that were asked for."""
        if isinstance(self.shortcuts, list | tuple | set | frozenset):
            return list(self.shortcuts)
        if isinstance(self.shortcuts, str):
            return [self.shortcuts]
        return list(SHORTCUTS) if self.shortcuts else []


def is_dropped(estimator: Any) -> bool:
    """Whether an entry of `estimators` is "drop"."""
    return isinstance(estimator, str) and estimator == "drop"


def choose_method(name: str, estimator: Any, stack_method: str) -> str:
    """Return the method whose output a model contributes."""
    wanted = list(METHODS) if stack_method == "auto" else [stack_method]
    for method in wanted:
        if hasattr(estimator, method):
            return method
    shown = wanted if stack_method == "auto" else stack_method
    raise ValueError(f"Underlying estimator {name} does not implement the method {shown}.")


def check_parameters(given: Parameters, own_names: set[str]) -> None:
    """Refuse what `CONSTRAINTS` cannot express. `own_names` are the constructor's parameters."""
    if given.n_jobs == 0:
        raise ValueError("n_jobs == 0 has no meaning. Use -1 for all cores, or 1 for this thread.")
    scheduler = given.scheduler
    address = isinstance(scheduler, str) and scheduler.startswith(ADDRESS_SCHEMES)
    if not (address or scheduler is None or scheduler in LOCAL_SCHEDULERS):
        raise ValueError(
            "scheduler must be None, 'threads', 'processes' or an address such as "
            f"'tcp://127.0.0.1:8786', got {scheduler!r}. Do not pass a Client: the active one is "
            "used automatically."
        )
    if unknown := [name for name in given.shortcut_names if name not in SHORTCUTS]:
        raise ValueError(
            f"shortcuts has {unknown[0]!r}, which is not a known shortcut. Give True, False, or "
            f"some of {list(SHORTCUTS)}."
        )
    _check_estimators(given, own_names)
    _check_resources(given)
    role, final = "classifier" if given.classifier else "regressor", given.final_estimator
    if not (final is None or given.combiner or get_tags(final).estimator_type == role):
        raise ValueError(f"'final_estimator' parameter should be a {role}. Got {final}")
    _check_combination(given)
    _check_final(final)


def _check_estimators(given: Parameters, reserved: set[str]) -> None:
    entries = given.estimators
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
    if taken := sorted(set(names) & reserved):
        raise ValueError(f"Estimator names conflict with constructor arguments: {taken!r}")
    if nested := [name for name in names if "__" in name]:
        raise ValueError(f"Estimator names must not contain __: got {nested!r}")
    if not given.models:
        raise ValueError("All estimators are dropped. At least one is required to be an estimator.")
    for name, model in given.models:
        if isinstance(model, type) or not hasattr(model, "fit"):
            raise TypeError(
                f"The base model {name!r} must be an estimator instance, got {model!r}."
            )
        if not given.classifier and not is_regressor(model):
            raise ValueError(f"The estimator {type(model).__name__} should be a regressor.")


def _check_resources(given: Parameters) -> None:
    names = [name for name, _ in given.estimators]
    for name, held in (given.resources or {}).items():
        if name not in names:
            raise ValueError(
                f"resources names {name!r}, which is not among the base models, {names}. Write it "
                f"like {{{names[0]!r}: {{'GPU': 1}}}}."
            )
        if not isinstance(held, Mapping) or not all(
            isinstance(what, str) and isinstance(amount, Real) and 0 < float(amount) < float("inf")
            for what, amount in held.items()
        ):
            raise ValueError(
                f"resources[{name!r}] must give a positive amount for each resource, like "
                f"{{'GPU': 1}}, got {held!r}."
            )


def _check_combination(given: Parameters) -> None:
    """Refuse parameters that are valid alone but have no meaning together."""
    kinds = {
        name: kind_of(model, choose_method(name, model, given.stack_method))
        for name, model in given.models
    }
    if given.combiner:
        rule = f"final_estimator={given.combiner!r} combines the models' predictions"
        if given.passthrough:
            raise ValueError(
                f"{rule}, so it cannot use passthrough=True. Use an estimator as final_estimator "
                "instead."
            )
        for name, kind in kinds.items():
            if given.classifier and kind != "probability":
                raise ValueError(
                    f"{rule} as probabilities, but {name!r} gives {kind}s. Wrap it in "
                    "CalibratedClassifierCV, or use an estimator as final_estimator."
                )
    if given.refit:
        return
    if not has_folds(given.cv):
        raise ValueError(
            f"refit=False predicts with the fold models, but cv={given.cv!r} has no folds. Use "
            "refit=True, or a number or a splitter as cv."
        )
    for name, kind in kinds.items():
        if kind == "label":
            raise ValueError(
                f"refit=False averages the fold models, but {name!r} gives labels, which cannot be "
                "averaged. Use probabilities or margins, or refit=True."
            )


def _check_final(final: Any) -> None:
    """Check level 2's own parameters, whose mistakes would otherwise show after the last fit."""
    if is_stack(final):
        final._parameters()
    elif isinstance(final, Pipeline):
        for _, step in final.steps:
            _check_final(step)
    # Another library's subclass inherits constraints that it need not observe.
    elif type(final).__module__.startswith("sklearn.") and hasattr(final, "_parameter_constraints"):
        final._validate_params()


def is_stack(estimator: Any) -> bool:
    """Whether an estimator is one of dstack's stacks."""
    return hasattr(estimator, "_default_final")
