"""Stand-in estimators that give a scorer existing predictions, with the user's labels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags, Tags

from dstack.data.labels import Classes, codes_of, decode_labels
from dstack.models.columns import Kind, per_label
from dstack.models.metadata import is_frozen

Method = Callable[[Any], Any]


class Precomputed(BaseEstimator):
    """Looks like a fitted estimator with exactly the given methods; `predict` gives codes."""

    def __init__(self, methods: dict[str, Method], classes: Classes) -> None:
        self.methods, self.classes = methods, classes
        for name, method in methods.items():
            setattr(self, name, _named(name, method))
        if classes is not None:
            self.classes_ = classes
            self.predict = _named(
                "predict", lambda X: decode_labels(methods["predict"](X), classes)
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.classes is None:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        else:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags


def _named(name: str, method: Method) -> Method:
    """Return the method under this name, by which scorers tell what its output means."""

    def call(X: Any) -> Any:
        return method(X)

    call.__name__ = name
    return call


def for_model(kind: Kind, classes: Classes) -> Precomputed:
    """Return an estimator that repeats a base model's output. Its X is that model's columns."""
    if classes is None:
        return Precomputed({"predict": _squeezed}, None)
    methods: dict[str, Method] = {"predict": partial(_codes, kind, classes)}
    if kind == "probability":
        methods["predict_proba"] = partial(_probabilities, classes)
    elif kind == "margin":
        methods["decision_function"] = _squeezed
    elif kind == "value" and not _is_multiclass(classes):
        methods["decision_function"] = lambda columns: _squeezed(columns) - 0.5
    return Precomputed(methods, classes)


def for_output(classes: Classes) -> Precomputed:
    """Return an estimator that returns its X: values, or a probability for each class."""
    if classes is None:
        return Precomputed({"predict": np.asarray}, None)
    return Precomputed(
        {"predict": partial(np.argmax, axis=1), "predict_proba": np.asarray}, classes
    )


def for_stack(method: str, width: int, classes: Classes) -> Precomputed:
    """Return an estimator whose X is `width` columns from `scores_of`, then any predicted codes."""
    if classes is None:
        return Precomputed({"predict": _squeezed}, None)
    by_class = method == "predict_proba" and not isinstance(classes, list)
    finish = _summing_to_one if by_class else _squeezed
    methods = {
        method: lambda X: finish(X[:, :width]),
        "predict": lambda X: _squeezed(X[:, width:]),
    }
    return Precomputed(methods, classes)


def score_method(estimator: Any) -> str:
    """Return the name of the estimator's most informative method."""
    names = ("predict_proba", "decision_function")
    return next((name for name in names if hasattr(estimator, name)), "predict")


def in_codes(estimator: Any, kind: Kind, columns: np.ndarray, classes: Classes) -> np.ndarray:
    """Return a model's columns with labels as codes. A frozen model's numbers are the user's."""
    numbered = isinstance(classes, np.ndarray) and classes.dtype.kind in "iuf"
    if not (kind == "label" and numbered and is_frozen(estimator)):
        return columns
    codes, known = columns.astype(float), ~np.isnan(columns)
    codes[known] = codes_of(columns[known], np.asarray(classes))
    return codes


def perfect_columns(kind: Kind, y: np.ndarray, classes: Classes) -> np.ndarray:
    """Return the columns of a model of this kind that is always right."""
    by_class = kind in ("probability", "margin") and _is_multiclass(classes)
    columns = np.eye(len(classes))[y] if by_class else y.reshape(len(y), -1).astype(float)  # type: ignore[arg-type]
    return columns - 0.5 if kind == "margin" else columns


def errors(kind: Kind, columns: np.ndarray, y: np.ndarray, classes: Classes) -> np.ndarray:
    """Return predictions less the truth; for classes, on the scale of probabilities."""
    if classes is not None and kind != "probability":
        columns = perfect_columns("probability", _codes(kind, classes, columns), classes)
    elif isinstance(classes, list):
        columns = _probabilities(classes, columns)
    return columns - perfect_columns("probability", y, classes)


def _is_multiclass(classes: Classes) -> bool:
    return isinstance(classes, np.ndarray) and len(classes) > 2


def _squeezed(columns: np.ndarray) -> np.ndarray:
    return columns[:, 0] if columns.shape[1] == 1 else columns


def _probabilities(classes: Classes, columns: np.ndarray) -> np.ndarray:
    """Return a column per class or, for a multilabel target, per label."""
    if isinstance(classes, list):
        return per_label(columns, classes)
    columns = columns.astype(np.float64)
    if _is_multiclass(classes):
        return _summing_to_one(columns)
    return np.hstack([1 - columns, columns])


def _summing_to_one(columns: np.ndarray) -> np.ndarray:
    """Normalise probabilities: metrics warn if single-precision ones do not sum to exactly 1."""
    return columns / columns.sum(axis=1, keepdims=True)


def _codes(kind: Kind, classes: Any, columns: np.ndarray) -> np.ndarray:
    if _is_multiclass(classes) and kind in ("probability", "margin"):
        if columns.shape[1] != len(classes):
            raise ValueError(
                f"The model returned {columns.shape[1]} margins per row, but y has {len(classes)} "
                "classes. Set the model to return one column per class."
            )
        return columns.argmax(axis=1)
    multilabel = isinstance(classes, list)
    if multilabel and kind == "probability":
        columns = _probabilities(classes, columns)
    codes = columns > 0 if kind == "margin" else np.rint(columns)
    last = [len(labels) - 1 for labels in classes] if multilabel else len(classes) - 1
    return _squeezed(np.clip(codes.astype(np.intp), 0, last))
