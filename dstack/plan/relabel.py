"""Translate the parameters that name classes, since models see codes and not the user's labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.dummy import DummyClassifier

from dstack.data.labels import codes_of
from dstack.engine.parts import parts

_WEIGHTS = ("class_weight", "class_weights")
_LABELS = ("pos_label", "outlier_label")
_SEARCH_SPACES = ("param_grid", "param_distributions")


def relabel(estimator: Any, classes: np.ndarray, *, codes_only: bool = False) -> None:
    """Rewrite, in place, class-keyed parameters for a target coded by position in `classes`.

    With `codes_only` the keys are known to be of the same kind as `classes`, and those that are
    not among them belong to classes that this fit does not see.
    """
    position = {label: code for code, label in enumerate(classes.tolist())}

    def translate(name: str, value: Any) -> Any:
        name = name.rpartition("__")[2]
        if isinstance(value, list) and name in (*_WEIGHTS, *_LABELS, *_SEARCH_SPACES):
            return [translate(name, item) for item in value]
        if isinstance(value, Mapping) and name in _SEARCH_SPACES:
            return {key: translate(key, options) for key, options in value.items()}
        if isinstance(value, Mapping) and name in _WEIGHTS:
            return _weights(value, position, codes_only)
        return position.get(value, value) if name in _LABELS and np.isscalar(value) else value

    for _, owner, parameters in list(parts(estimator)):
        # A transformer's `pos_label` is what it writes, and no class.
        names = {
            *_WEIGHTS,
            *_SEARCH_SPACES,
            *(_LABELS if isinstance(owner, ClassifierMixin) else ()),
        }
        for name in parameters.keys() & names:
            if (translated := translate(name, parameters[name])) is not parameters[name]:
                owner.set_params(**{name: translated})
        if isinstance(owner, DummyClassifier) and np.ndim(owner.constant) == 0:
            owner.set_params(constant=position.get(owner.constant, owner.constant))


def _weights(weights: Mapping[Any, Any], position: dict[Any, int], codes_only: bool) -> Any:
    unknown = [label for label in weights if label not in position]
    if unknown and not codes_only:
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
