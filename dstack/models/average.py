"""Average the predictions of fitted models, each of which may have seen only some classes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dstack.data.labels import Classes
from dstack.data.rows import indexable, n_rows, take
from dstack.models.columns import Seen, align
from dstack.models.threads import within_limit


def predict_average(
    members: Sequence[Any],
    seen: Sequence[Seen],
    classes: Classes,
    method: str,
    X: Any,
    weights: Sequence[float] | np.ndarray | None = None,
) -> Any:
    """Return the members' mean output of `method`.

    For classifiers, "predict" gives the code of the class with the best mean probability, or
    else the best mean margin, or else the most votes.
    """
    X, labels = indexable(X), method == "predict" and classes is not None
    # A member that saw one class is a placeholder, and does not say what methods the model has.
    models = [member for member, codes in zip(members, seen, strict=True) if not _one(codes)]
    if labels:
        methods = ("predict_proba", "decision_function", "predict")
        method = next(name for name in methods if hasattr((models or members)[0], name))
    outputs = (
        np.ones((n_rows(X), 1))
        if _one(codes) and method == "decision_function"
        else getattr(within_limit(member), method)(take(X))
        for member, codes in zip(members, seen, strict=True)
    )
    mean = mean_output(outputs, seen, classes, method, weights)
    return _best_codes(mean, method, classes) if labels else mean


def mean_output(
    outputs: Iterable[Any],
    seen: Sequence[Seen],
    classes: Classes,
    method: str,
    weights: Sequence[float] | np.ndarray | None = None,
) -> Any:
    """Return the mean of outputs of `method`. That of labels is each class's share of the votes.

    Only a running sum is kept, so there may be any number of outputs.
    """
    weights = [1] * len(seen) if weights is None else weights
    totals: list[Any] = []
    for output, codes, weight in zip(outputs, seen, weights, strict=True):
        output = align(output, method, codes, classes)
        if method == "predict" and isinstance(classes, np.ndarray):
            output = np.reshape(output, (-1, 1)) == np.arange(len(classes))
        per_label = isinstance(output, list) and isinstance(classes, list)
        terms = [weight * np.asarray(each) for each in (output if per_label else [output])]
        totals = list(map(np.add, totals, terms)) if totals else terms
    means = [total / sum(weights) for total in totals]
    return means if per_label else means[0]


def _one(seen: Seen) -> bool:
    return isinstance(seen, np.ndarray) and len(seen) == 1


def _best_codes(scores: Any, method: str, classes: Any) -> np.ndarray:
    if isinstance(scores, list):
        return np.column_stack([label.argmax(axis=1) for label in scores])
    cut = 0 if method == "decision_function" else 0.5
    if isinstance(classes, list):
        return (scores > cut).astype(int)
    if len(classes) == 2 and scores.size == len(scores):
        return (scores.ravel() > cut).astype(int)
    return scores.argmax(axis=1)
