"""Check targets, and turn the user's labels into the codes 0, 1, ... that models are given."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target

Classes = np.ndarray | list[np.ndarray] | None
"""The sorted labels; one array per column for multilabel targets; None for regression."""


def encode_labels(y: Any) -> tuple[np.ndarray, Classes]:
    """Return the codes of a classification target, and its classes."""
    y = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if y.dtype == object:
        y = _check_objects(y)
    check_classification_targets(y)
    if type_of_target(y) == "multilabel-indicator":
        columns = [np.unique(column, return_inverse=True) for column in y.T]
        return np.column_stack([codes for _, codes in columns]), [labels for labels, _ in columns]
    y = column_or_1d(y, warn=True)
    classes = np.array(sorted(set(y)), dtype=object) if y.dtype == object else np.unique(y)
    return codes_of(y, classes), classes


def _check_objects(y: np.ndarray) -> np.ndarray:
    """Refuse missing labels and mixed types, and convert booleans held as objects to bool."""
    import pandas as pd

    if (missing := pd.isna(y)).any():
        raise ValueError(
            f"Input y contains NaN: {missing.sum()} labels are missing, the first in row "
            f"{np.argwhere(missing)[0, 0]}. Remove those rows."
        )
    kind = pd.api.types.infer_dtype(y.ravel())
    if kind == "mixed-integer" and any(isinstance(label, str) for label in y.flat):
        raise ValueError(
            "Unknown label type: y mixes text with numbers. If -1 marks unlabelled rows, remove "
            "them: a stack needs a label for every row."
        )
    return y.astype(bool) if kind == "boolean" else y


def declared_order(y: Any) -> list[Any] | None:
    """Return the labels from lowest to highest, if y is an ordered Categorical or an Enum."""
    dtype = getattr(y, "dtype", None)
    if dtype is None and len(getattr(y, "dtypes", ())) == 1:
        (dtype,) = y.dtypes
    # Only pandas says `ordered`. The categories of a polars Enum always are.
    if not getattr(dtype, "ordered", True):
        return None
    categories: Any = getattr(dtype, "categories", None)
    return categories.to_list() if hasattr(categories, "to_list") else None


def check_values(y: Any, strict: bool = True) -> np.ndarray:
    """Return a regression target as a vector, or a column per target.

    It must be finite numbers if `strict`. Otherwise missing values, records, dates and texts are
    left for the models to take or refuse.
    """
    try:
        y = check_array(
            y, ensure_2d=False, ensure_min_samples=0, ensure_all_finite=strict, input_name="y"
        )
    except (TypeError, ValueError):
        if strict or not np.ndim(y):
            raise
        y = np.asarray(y)
    return y if y.ndim == 2 and y.shape[1] > 1 else column_or_1d(y, warn=True)


def codes_of(labels: Any, classes: np.ndarray) -> np.ndarray:
    """Return each label's position in `classes`."""
    labels = np.asarray(labels)
    if labels.dtype == object or classes.dtype == object:
        position = {label: code for code, label in enumerate(classes.tolist())}
        found = [position.get(label, -1) for label in labels.ravel().tolist()]
        codes = np.array(found, dtype=np.intp).reshape(labels.shape)
    else:
        codes = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
        codes[classes[codes] != labels] = -1
    if (codes < 0).any():
        raise ValueError(
            f"The label {labels[codes < 0].tolist()[0]!r} is not among the classes of y, "
            f"{classes.tolist()}."
        )
    return codes


def decode_labels(codes: Any, classes: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """Return the user's labels for predicted codes."""
    codes = np.asarray(codes).astype(np.intp, copy=False)
    if isinstance(classes, list):
        return np.column_stack([c[column] for c, column in zip(classes, codes.T, strict=True)])
    return classes[codes.ravel()]
