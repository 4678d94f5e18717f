"""Refuse data that is bad, or that these parameters cannot work with, before any fit."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array, get_tags

from dstack.combine.base import check_combiner_weights
from dstack.data.labels import Classes
from dstack.data.rows import indexable, is_frame, n_columns, n_rows, take
from dstack.models.metadata import is_frozen
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Fold, held_out
from dstack.stacking.parameters import Parameters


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
    """Return the groups as a vector with no missing values."""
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
            "Give each of them a group of its own, or remove them."
        )
    # Splitters sort the groups, and a mix of numbers and text cannot be sorted.
    mixed = groups.dtype == object and pd.api.types.infer_dtype(groups) == "mixed-integer"
    return pd.factorize(groups)[0] if mixed else groups


def check_shape(parameters: Parameters, models: Sequence[Model], X: Any) -> None:
    """Check that X has the shape that passthrough, or a precomputed kernel, needs."""
    if parameters.passthrough and (n_columns(X) is None or len(getattr(X, "shape", ())) > 2):
        raise ValueError(
            "passthrough=True needs a two-dimensional X. Put texts in a data frame's column, and "
            "give the final estimator a step that encodes it."
        )
    for model in models:
        if parameters.prefit or not get_tags(model.estimator).input_tags.pairwise:
            continue
        if is_frame(X) or not hasattr(X, "shape") or n_columns(X) != n_rows(X):
            raise ValueError(
                f"X should be a square kernel matrix, as an array, for {model.name!r}."
            )
        if not parameters.refit:
            raise ValueError(f"{model.name!r} takes a precomputed kernel, which needs refit=True.")


def check_level2(
    parameters: Parameters, models: Sequence[Model], X: Any, target: Target, folds: list[Fold]
) -> None:
    """Check that a combiner, or the default final estimator, will be able to learn.

    What another final estimator accepts is not known until it is fitted.
    """
    final, n = parameters.final_estimator, len(target.y)
    if not (final is None or isinstance(final, str)):
        return
    rows = held_out([test for _, test in folds], n)
    if final is not None:
        _check_for_combiner(final, target, rows)
        for model in models:
            if parameters.prefit or is_frozen(model.estimator):
                _check_known_classes(final, model, target.classes)
    elif isinstance(target.classes, list):
        raise ValueError(
            f"y has {len(target.classes)} labels per row, and the default final estimator can "
            "learn only one. Pass final_estimator=OneVsRestClassifier(LogisticRegression()), for "
            "example."
        )
    elif parameters.passthrough:
        _check_passed_through(X if len(rows) == n else take(indexable(X), rows))
    one_class = isinstance(target.classes, np.ndarray) and np.ptp(target.y[rows]) == 0
    if one_class and final in (None, "auto"):
        raise ValueError(
            f"The {len(rows)} rows that the final estimator would learn from are all of one class. "
            "Choose folds that hold out rows of at least two classes."
        )


def _check_for_combiner(name: str, target: Target, rows: np.ndarray) -> None:
    if target.y.ndim > 1:
        raise ValueError(
            f"final_estimator={name!r} combines the models' predictions of one target, but y has "
            f"{target.y.shape[1]}. Use an estimator as final_estimator instead."
        )
    if (weights := target.metadata.get("sample_weight")) is not None:
        check_combiner_weights(weights[rows])


def _check_known_classes(combiner: str, model: Model, classes: Classes) -> None:
    """Check a prefit model's classes, since a combiner matches columns to classes by position."""
    if not isinstance(classes, np.ndarray) or not hasattr(model.estimator, "classes_"):
        return
    known = np.asarray(model.estimator.classes_).tolist()
    if known not in (classes.tolist(), list(range(len(classes)))):
        raise ValueError(
            f"final_estimator={combiner!r} needs a probability for each class of y, "
            f"{classes.tolist()}, but {model.name!r} knows the classes {known}. Fit the stack on "
            "rows of those classes, or use an estimator as final_estimator."
        )


def _check_passed_through(X: Any) -> None:
    try:
        check_array(X, accept_sparse=True, dtype=(np.float64, np.float32), input_name="X")
    except (TypeError, ValueError) as error:
        error.add_note(
            "passthrough=True gives X to the default final estimator, which takes only finite "
            "numbers. Pass a final_estimator that imputes missing values and encodes text, or "
            "leave passthrough off."
        )
        raise
