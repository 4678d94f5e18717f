"""Recognize the distributed estimators, and refuse them where they cannot be fitted.

Every fit of a stack asks whether it has one, so this imports neither library, nor Dask.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline

from dstack.engine.warnings import warn
from dstack.models.parts import parts
from dstack.partitioned.piecewise import leading_steps

# A worker holds its rows, the library's joined copy of them, and then that as one array of numbers.
_COPIES = 3
# Subclasses come first. Each has a local twin, whose name lacks the "Dask".
_CLASSES = {
    "lightgbm.dask": ("DaskLGBMClassifier", "DaskLGBMRegressor"),
    "xgboost.dask": (
        *("DaskXGBRFClassifier", "DaskXGBRFRegressor"),
        *("DaskXGBClassifier", "DaskXGBRegressor"),
    ),
}


def local_class(estimator: Any) -> type | None:
    """Return the class that a distributed estimator has on one machine; None for any other."""
    for module, names in _CLASSES.items():
        for name in names if module in sys.modules else ():
            if isinstance(estimator, getattr(sys.modules[module], name)):
                return getattr(sys.modules[module.partition(".")[0]], name.removeprefix("Dask"))
    return None


def booster_of(estimator: Any) -> Any:
    """Return a pipeline's last step, or any other estimator itself."""
    return estimator.steps[-1][1] if isinstance(estimator, Pipeline) else estimator


def spans_cluster(estimator: Any) -> bool:
    """Whether this is a distributed booster, or a pipeline that ends in one."""
    return local_class(booster_of(estimator)) is not None


def is_lightgbm(booster: Any) -> bool:
    """Whether a distributed booster is LightGBM's, and not XGBoost's."""
    return "lightgbm" in sys.modules and isinstance(booster, sys.modules["lightgbm"].LGBMModel)


def has_distributed(models: Sequence[tuple[str, Any]], final: Any) -> bool:
    """Whether any base model spans the cluster. Refuse a booster that a stack cannot drive."""
    if not any(module in sys.modules for module in _CLASSES):
        return False
    _check_placement("the final estimator", final, allowed=False)
    for name, estimator in models:
        _check_placement(f"the base model {name!r}", estimator, allowed=True)
    return any(spans_cluster(estimator) for _, estimator in models)


def _check_placement(label: str, estimator: Any, *, allowed: bool) -> None:
    for _, part, parameters in parts(estimator):
        if (local := local_class(part)) is None:
            continue
        name = type(part).__name__
        if not allowed or part is not booster_of(estimator):
            raise ValueError(
                f"{name} can only be a base model, or the last step of its pipeline. In {label}, "
                f"use {local.__name__}."
            )
        if parameters.get("client") is not None:
            raise ValueError(
                f"Leave client= unset on the {name} of {label}: a Client cannot be copied. The "
                "stack uses its own scheduler=, or the active Client."
            )
        try:
            clone(part)
        except RuntimeError as error:
            raise ValueError(
                f"The {name} of {label} cannot be cloned, as happens when one of its parameters is "
                "a dict or an object. Use sample_weight or 'balanced' for class_weight, a number "
                "for random_state, and a function for objective."
            ) from error
        for step in leading_steps(estimator):
            if not hasattr(step, "transform"):
                raise ValueError(
                    f"In {label}, {type(step).__name__} has no transform, and the steps before "
                    f"{name} are applied to one partition at a time."
                )


def check_categories(models: Sequence[tuple[str, Any]], X: Any) -> None:
    """Warn where an XGBoost before 3.1 would misread the categories of a Dask DataFrame.

    It knows a category only by its code, and each partition numbers its own categories unless Dask
    knows them all.
    """
    xgboost = sys.modules.get("xgboost")
    if xgboost is None or tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 1):
        return
    names = [
        name
        for name, model in models
        for _, part, _ in parts(model)
        if isinstance(part, xgboost.XGBModel) and part.enable_categorical
    ]
    categorical = X.select_dtypes("category").columns if hasattr(X, "select_dtypes") else []
    if names and (unknown := [column for column in categorical if not X[column].cat.known]):
        warn(
            f"The base models {names} will be wrong if the categories of {unknown} differ between "
            f"partitions, which XGBoost {xgboost.__version__} does not notice. Pass "
            "X.categorize(), or install XGBoost 3.1 or later."
        )


def check_memory(names: list[str], size: float, total: int | None) -> None:
    """Refuse training rows of `size` bytes that workers with `total` bytes in all cannot hold."""
    from dask.utils import format_bytes

    if names and total is not None and _COPIES * size > total:
        raise MemoryError(
            f"The base models {names} need their training rows in the cluster's memory. Those take "
            f"{format_bytes(int(size))}, and a fit needs {format_bytes(int(_COPIES * size))} for "
            f"them and the booster's copies, but the workers have {format_bytes(total)} in all. "
            "Add workers, use fewer columns or float32, or fit the local booster in "
            "dstack.Subsample."
        )
