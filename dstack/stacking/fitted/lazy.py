"""Apply a fitted stack to a Dask collection, partition by partition."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dstack.data.lazy import gather_labels, layout_of
from dstack.data.partitions import is_lazy
from dstack.partitioned.callers_code import respond_checked
from dstack.stacking.fitted.predictor import split_columns
from dstack.stacking.fitted.stack import FittedStack


def lazy_on_dask(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a stack's method return a lazy Dask collection when it is given one."""

    @functools.wraps(method)
    def respond(stack: Any, X: Any, **params: Any) -> Any:
        if not is_lazy(X):
            return method(stack, X, **params)
        check_is_fitted(stack)
        name, predictor = method.__name__, stack.fitted_.predictor
        if params:
            raise TypeError(
                f"{name} takes no further arguments with a Dask collection, got "
                f"{sorted(params)}. Call it on each partition, with map_partitions."
            )
        layout = layout_of(name, predictor.classes, predictor.target_shape)
        if name == "transform":
            layout = None if predictor.passthrough else float, list(stack.get_feature_names_out())
        # A light copy, which a later fit does not change. The partitions are what runs in parallel.
        twin = copy.copy(stack)
        twin.fitted_, twin.n_jobs, twin.cv, twin.memory = stack.fitted_.for_workers(), 1, None, None
        return respond_checked(twin, name, X, *layout)

    return respond


def predictions(fitted: FittedStack, X: Any) -> Any:
    """Return each base model's predictions, and then the stack's."""
    names = fitted.predictor.shown_names(fitted.predictor.output_widths)
    return respond_checked(_OnPartition(fitted), "shown", X, float, names)


def leaderboard(fitted: FittedStack, X: Any, y: Any, scoring: Any, weight: Any) -> pd.DataFrame:
    """Predict the partitions where they are, and score the predictions here."""
    widths = fitted.predictor.output_widths
    names = [str(i) for i in range(sum(widths.values()))]
    outputs = respond_checked(_OnPartition(fitted), "outputs", X, float, names)
    given = gather_labels(None, {"X": outputs, "y": y, "sample_weight": weight})
    blocks = split_columns(np.asarray(given["X"]), widths)
    return fitted.score_outputs(blocks, given["y"], scoring, given["sample_weight"])


def interval(fitted: FittedStack, X: Any, level: float) -> Any:
    """Return a lower and an upper bound for each row."""
    return respond_checked(_OnPartition(fitted, level), "interval", X, float, ["low", "high"])


class _OnPartition:
    def __init__(self, fitted: FittedStack, level: float = 0.0) -> None:
        self.fitted, self.level = fitted.for_workers(), level

    def shown(self, X: Any) -> np.ndarray:
        return self.fitted.predictor.shown(self.fitted.outputs(X, n_jobs=1))

    def outputs(self, X: Any) -> np.ndarray:
        return np.hstack(list(self.fitted.outputs(X, n_jobs=1).values()))

    def interval(self, X: Any) -> np.ndarray:
        return self.fitted.interval(X, self.level, n_jobs=1)
