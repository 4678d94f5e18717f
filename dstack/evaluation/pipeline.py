"""Evaluate a pipeline that ends in a stack. Its earlier steps learn within each outer fold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from dstack.data.rows import indexable, take, take_metadata
from dstack.models.parts import fresh
from dstack.plan.folds import Fold


def split_pipeline(model: Any) -> tuple[list[Any], Any]:
    """Return the steps before the last estimator, through any nested pipelines, and that one."""
    if not isinstance(model, Pipeline):
        return [], model
    *first, last = (step for _, step in model.steps)
    inner, last = split_pipeline(last)
    return [step for step in first if not (step is None or isinstance(step, str))] + inner, last


def transformed(steps: Sequence[Any], X: Any, y: Any) -> Any:
    """Return all the rows as the stack would see them, only to check them and to draw folds."""
    for step in steps:
        X = X if hasattr(step, "fit_resample") else _fit_transform(fresh(step), X, y)
    return X


def fit_on_fold(
    steps: Sequence[Any], stack: Any, X: Any, y: Any, metadata: Mapping[str, Any], fold: Fold
) -> dict[str, Any]:
    """Fit copies of the steps, then `stack`. Return the test rows as `leaderboard` takes them."""
    X, y, n = indexable(X), indexable(y), len(y)
    given = {name: np.asarray(value) for name, value in metadata.items() if np.ndim(value)}
    (X, new), (y, truth) = ([take(each, rows) for rows in fold] for each in (X, y))
    for step in map(fresh, steps):
        if hasattr(step, "fit_resample"):  # imbalanced-learn's samplers act only in training.
            X, y = step.fit_resample(X, y)
        else:
            X, new = _fit_transform(step, X, y), step.transform(new)
    stack.fit(X, y, **take_metadata(given, fold[0], n))
    weight = take_metadata(given, fold[1], n).get("sample_weight")
    return {"X": new, "y": truth, "sample_weight": weight}


def _fit_transform(step: Any, X: Any, y: Any) -> Any:
    X = take(indexable(X))  # A step may write into its input.
    return (
        step.fit_transform(X, y) if hasattr(step, "fit_transform") else step.fit(X, y).transform(X)
    )
