"""A fitted stack's answers for a Dask collection."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from sklearn.utils.validation import check_is_fitted

from dstack.data.lazy import layout_of
from dstack.data.partitions import is_lazy
from dstack.partitioned.callers_code import respond_checked

PER_ROW_ATTRIBUTES = ("oof_", "oof_indices_", "_held_out", "_cross_fitted")
"""What a fitted stack holds for each of its training rows."""
# What describes the training run, and is of no use to a worker that predicts.
_TRAINING_ONLY = (*PER_ROW_ATTRIBUTES, "fits_", "errors_", "cv", "memory")


def lazy_on_dask(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method of a stack answer a Dask collection with one, partition by partition."""

    @functools.wraps(method)
    def respond(stack: Any, X: Any, **params: Any) -> Any:
        if not is_lazy(X):
            return method(stack, X, **params)
        check_is_fitted(stack)
        if params:
            raise TypeError(
                f"{method.__name__} takes no further arguments with a Dask collection, got "
                f"{sorted(params)}. Call it on each partition, with map_partitions."
            )
        return respond_checked(copy_for_workers(stack), method.__name__, X, *_layout(stack, method))

    return respond


def copy_for_workers(stack: Any) -> Any:
    """Return a light copy, which a later fit of the stack does not change."""
    twin = copy.copy(stack)
    twin.__dict__.update(dict.fromkeys(_TRAINING_ONLY))
    twin.n_jobs = 1  # The partitions are what runs in parallel.
    return twin


def _layout(stack: Any, method: Callable[..., Any]) -> tuple[Any, list[str] | str]:
    if method.__name__ == "transform":
        return None if stack.passthrough else float, stack.get_feature_names_out().tolist()
    return layout_of(method.__name__, stack._classes, stack._target_shape)
