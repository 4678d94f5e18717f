"""Translate the parameters that name classes, since models see codes and not the user's labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.dummy import DummyClassifier

from dstack.data.labels import codes_of
from dstack.models.parts import parts

_WEIGHTS = ("class_weight", "class_weights")
_PER_CLASS = {"class_weights", "priors", "class_prior"}
_LABELS = ("pos_label", "outlier_label")
_SEARCH_SPACES = ("param_grid", "param_distributions")


def relabel(estimator: Any, classes: np.ndarray) -> None:
    """Rewrite, in place, class-keyed parameters for a target coded by position in `classes`."""
    _rekey(estimator, classes, some=False)


def narrow(estimator: Any, seen: np.ndarray, classes: np.ndarray) -> None:
    """Rewrite, in place, the parameters of a model for `classes` that is to learn only some.

    `seen` are the positions of those in `classes`.
    """
    _rekey(estimator, classes[seen], some=True)
    if len(seen) == len(classes):
        return
    for _, owner, parameters in list(parts(estimator)):
        for name in parameters.keys() & _PER_CLASS:
            if np.shape(parameters[name]) == classes.shape:
                kept = np.asarray(parameters[name], dtype=float)[seen]
                kept /= 1 if name in _WEIGHTS else kept.sum()
                owner.set_params(**{name: kept.tolist()})
        # Boosters that are told that there are many classes must be told how many.
        if str(parameters.get("objective")).startswith("multi"):
            owner.set_params(num_class=len(seen))


def _rekey(estimator: Any, classes: np.ndarray, *, some: bool) -> None:
    """With `some`, a key that is not in `classes` is that of a class which this fit lacks."""
    position = {label: code for code, label in enumerate(classes.tolist())}

    def translate(name: str, value: Any) -> Any:
        name = name.rpartition("__")[2]
        if isinstance(value, list) and name in (*_WEIGHTS, *_LABELS, *_SEARCH_SPACES):
            return [translate(name, item) for item in value]
        if isinstance(value, Mapping) and name in _SEARCH_SPACES:
            return {key: translate(key, options) for key, options in value.items()}
        if isinstance(value, Mapping) and name in _WEIGHTS:
            return _weights(value, position, some)
        return position.get(value, value) if name in _LABELS and np.isscalar(value) else value

    for _, owner, parameters in list(parts(estimator)):
        # A transformer's `pos_label` is what it writes, and no class.
        labels = _LABELS if isinstance(owner, ClassifierMixin) else ()
        for name in parameters.keys() & {*_WEIGHTS, *_SEARCH_SPACES, *labels}:
            if (translated := translate(name, parameters[name])) is not parameters[name]:
                owner.set_params(**{name: translated})
        if isinstance(owner, DummyClassifier) and np.ndim(owner.constant) == 0:
            owner.set_params(constant=position.get(owner.constant, owner.constant))


def _weights(weights: Mapping[Any, Any], position: dict[Any, int], some: bool) -> Any:
    unknown = [label for label in weights if label not in position]
    if unknown and not some:
        if all(key in range(len(position)) for key in weights):
            return weights  # Keyed by code already, as scikit-learn's stack demands.
        if any(label not in weights for label in position):
            raise ValueError(
                f"class_weight has the keys {unknown}, which are not among the classes of y, "
                f"{list(position)}."
            )
    return {position[label]: weight for label, weight in weights.items() if label in position}


def relabel_metadata(metadata: Mapping[str, Any], classes: np.ndarray) -> dict[str, Any]:
    """Code the labels of validation sets as those of y are coded."""
    coded = dict(metadata)
    for name, value in metadata.items():
        if name.endswith("eval_set") and isinstance(value, list):
            coded[name] = [(X, _coded(y, classes)) for X, y in value]
        elif name.endswith("eval_set") and isinstance(value, tuple):
            coded[name] = value[0], _coded(value[1], classes)
        elif name.endswith(("y_val", "eval_y")):
            several = isinstance(value, tuple)
            coded[name] = (
                tuple(_coded(y, classes) for y in value) if several else _coded(value, classes)
            )
    return coded


def _coded(y: Any, classes: np.ndarray) -> Any:
    try:
        return codes_of(y, classes)
    except (ValueError, TypeError):
        if np.isin(y, np.arange(len(classes))).all():
            return y  # Coded already, as scikit-learn's stack demands.
        raise
