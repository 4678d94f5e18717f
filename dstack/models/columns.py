"""Turn what a model predicts into meta-feature columns that mean the same in every fold."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier

from dstack.data.labels import Classes, codes_of

Kind = Literal["probability", "margin", "label", "value"]

Seen = np.ndarray | list[np.ndarray] | None
"""The codes in a model's training rows (per column, if multilabel); None if none is missing."""


def kind_of(estimator: Any, method: str) -> Kind:
    """Say what a method's output is. A regressor in a classifier's stack gives values."""
    if method == "predict":
        return "label" if is_classifier(estimator) else "value"
    return "probability" if method == "predict_proba" else "margin"


def seen_in(y: np.ndarray, classes: Classes) -> Seen:
    """Return the codes in `y`, if it lacks any of the classes."""
    if classes is None:
        return None
    if isinstance(classes, list):
        seen = [np.unique(column) for column in y.T]
        return seen if any(len(s) < len(c) for s, c in zip(seen, classes, strict=True)) else None
    codes = np.flatnonzero(np.bincount(y, minlength=len(classes)))
    return codes if len(codes) < len(classes) else None


def align(output: Any, method: str, seen: Seen, classes: Classes) -> Any:
    """Return the output of a model that saw only some classes as if it had seen them all."""
    if (
        seen is None
        or classes is None
        or (isinstance(seen, np.ndarray) and len(seen) == len(classes))
    ):
        return output
    if isinstance(seen, list):
        if not isinstance(output, list):
            return output
        return [
            align(*each) for each in zip(output, [method] * len(seen), seen, classes, strict=True)
        ]
    output = np.asarray(output)
    if method == "predict":
        return seen[output.astype(np.intp)]
    if len(seen) == 2 and output.size == len(output):
        # A single score for two classes is the score of the second class.
        second = output.ravel()
        output = np.column_stack([1 - second if method == "predict_proba" else -second, second])
    if output.shape[1:] != seen.shape:
        raise ValueError(
            f"{method} gave the shape {output.shape} for {len(seen)} classes, so the classes "
            "missing from this fold cannot be filled in. Set the model to return one column per "
            "class."
        )
    if method == "decision_function":
        return _align_margins(output, seen, len(classes))
    full = np.zeros((len(output), len(classes)), dtype=output.dtype)
    full[:, seen] = output
    return full


def _align_margins(margins: np.ndarray, seen: np.ndarray, n_classes: int) -> np.ndarray:
    # A missing class gets one unit, the usual margin, less than the least likely known class.
    full = np.repeat(np.minimum(margins.min(axis=1, keepdims=True), 0) - 1, n_classes, axis=1)
    full[:, seen] = margins
    return full[:, 1] if n_classes == 2 else full


def to_columns(output: Any, method: str, classes: Classes, n_rows: int | None = None) -> np.ndarray:
    """Return a matrix, without the first of two probabilities, which the second implies.

    Refuses an output that is not a vector or a matrix, or that does not have `n_rows` rows.
    """
    if isinstance(output, list) and isinstance(classes, list):
        output = np.hstack([np.asarray(label)[:, 1:] for label in output])
    else:
        output = output.toarray() if sparse.issparse(output) else np.asarray(output)
        if output.ndim not in (1, 2) or 0 in output.shape[1:]:
            raise ValueError(
                f"{method} returned the shape {output.shape}. A stack needs one value, or one row "
                "of values, for each row of X."
            )
    if n_rows is not None and len(output) != n_rows:
        raise ValueError(
            f"{method} returned the shape {output.shape} for {n_rows} rows. A stack needs one "
            "value, or one row of values, for each row of X."
        )
    if output.dtype.kind in "OUS":
        # Only a model fitted outside the stack answers with the user's labels.
        labelled = method == "predict" and isinstance(classes, np.ndarray)
        output = codes_of(output, np.asarray(classes)) if labelled else output.astype(float)
    if output.ndim == 1:
        return output.reshape(-1, 1)
    binary = isinstance(classes, np.ndarray) and len(classes) == 2
    return output[:, 1:] if binary and method == "predict_proba" and output.shape[1] > 1 else output


def per_label(output: Any, classes: list[np.ndarray]) -> np.ndarray:
    """Return, from a multilabel `predict_proba`, the probability that each label is present."""
    present = np.column_stack([p[:, -1] for p in output]) if isinstance(output, list) else output
    varies = np.array([len(labels) > 1 for labels in classes])
    if varies.all():
        return present
    # A label that never varied in training has the code 0, whichever its value was.
    full = np.tile([float(labels[-1] > 0) for labels in classes], (len(present), 1))
    full[:, varies] = present[:, varies] if present.shape[1] == len(classes) else present
    return full
