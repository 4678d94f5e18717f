"""Translate the parameters that name classes, since models see codes and not the user's labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sklearn
from sklearn import ensemble, multiclass
from sklearn.base import ClassifierMixin, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegressionCV, RidgeClassifierCV

from dstack.data.labels import Classes, codes_of
from dstack.models.callables import WithLabels, relabel_scoring
from dstack.models.columns import Seen, seen_in
from dstack.models.parts import SEARCH_SPACES, parts

_WEIGHTS = ("class_weight", "class_weights")
_PER_CLASS = {"class_weights", "priors", "class_prior"}
_ONE_LABEL = ("pos_label", "outlier_label")

# These give the models inside them 0 and 1, or their own codes, whatever the labels are.
_BINARIZERS = (
    multiclass.OneVsRestClassifier,
    multiclass.OneVsOneClassifier,
    multiclass.OutputCodeClassifier,
)
_ENCODERS = (
    *_BINARIZERS,
    ensemble.BaggingClassifier,
    ensemble.GradientBoostingClassifier,
    ensemble.StackingClassifier,
    ensemble.VotingClassifier,
)
_VERSION = tuple(map(int, sklearn.__version__.split(".")[:2]))


def relabel(estimator: Any, classes: np.ndarray) -> None:
    """Rewrite, in place, class-keyed parameters for a target coded by position in `classes`."""
    for _, owner, parameters, encoded in parts_with_labels(estimator):
        _Translator(classes, prefer_codes=encoded).apply(owner, parameters)


def recode(
    estimator: Any, y: np.ndarray, keywords: dict[str, Any], classes: Classes
) -> tuple[np.ndarray, dict[str, Any], Seen]:
    """Return the codes and keywords for a fit on rows that may lack a class, and those seen.

    Some models need consecutive codes from 0. So where a class is missing, the others are
    numbered again, and `estimator` is narrowed to them in place.
    """
    seen = seen_in(y, classes)
    if isinstance(seen, np.ndarray):
        narrow(estimator, seen, np.arange(len(classes)))  # type: ignore[arg-type]
        y, keywords = renumber(y, keywords, seen)
    return y, keywords, seen


def renumber(
    y: np.ndarray, keywords: Mapping[str, Any], seen: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return codes, and those of validation sets among `keywords`, as positions in `seen`."""
    return np.searchsorted(seen, y), relabel_metadata(keywords, seen)


def narrow(estimator: Any, seen: np.ndarray, classes: np.ndarray) -> None:
    """Rewrite, in place, the parameters of a model for `classes` that is to learn only some.

    `seen` are the positions of those in `classes`.
    """
    translator = _Translator(classes[seen], narrowing=True)
    for _, owner, parameters, binarized in parts_with_labels(estimator, _BINARIZERS):
        if binarized:
            continue
        translator.apply(owner, parameters)
        if len(seen) == len(classes):
            continue
        for name in parameters.keys() & _PER_CLASS:
            if np.shape(parameters[name]) == classes.shape:
                kept = np.asarray(parameters[name], dtype=float)[seen]
                kept /= 1 if name in _WEIGHTS else kept.sum()
                owner.set_params(**{name: kept.tolist()})
        # Boosters that are told that there are many classes must be told how many.
        if str(parameters.get("objective")).startswith("multi"):
            owner.set_params(num_class=len(seen))


def parts_with_labels(
    estimator: Any, encoders: tuple[type, ...] = _ENCODERS
) -> Iterator[tuple[str, Any, dict[str, Any], bool]]:
    """Yield what `parts` does, and whether the part is inside one that codes the labels itself."""
    prefixes: tuple[str, ...] = ()
    for path, owner, parameters in list(parts(estimator)):
        yield path, owner, parameters, path.startswith(prefixes)
        if isinstance(owner, encoders):
            prefixes += (path,)


def translated(owner: Any) -> set[str]:
    """Return the names of the parameters of `owner` that `relabel` knows to hold classes."""
    names = {*_WEIGHTS, *SEARCH_SPACES, "sampling_strategy", "class_names"}
    # A transformer's `pos_label` is what it writes, not a class.
    names.update(_ONE_LABEL if isinstance(owner, ClassifierMixin) else ())
    names.update(["constant"] if isinstance(owner, DummyClassifier) else [])
    return names | {"scoring"} if _scores_labels(owner) else names


def _scores_labels(owner: Any) -> bool:
    """Whether, outside a stack, a scorer given to `owner` would see the labels of y."""
    if isinstance(owner, RidgeClassifierCV):
        return owner.cv is not None
    if isinstance(owner, LogisticRegressionCV):
        return (1, 8) <= _VERSION < (1, 10)
    return hasattr(owner, "scoring") and any(
        hasattr(model, "__sklearn_tags__") and is_classifier(model)
        for model in (owner, getattr(owner, "estimator", None))
    )


@dataclass(frozen=True)
class _Translator:
    """Turns the labels in parameters into their positions in `classes`."""

    classes: np.ndarray
    narrowing: bool = False
    """Whether a label that is not in `classes` is that of a class which this fit lacks."""
    prefer_codes: bool = False
    """Whether values that can be read as codes are treated as codes."""

    @cached_property
    def _position(self) -> dict[Any, int]:
        return {label: code for code, label in enumerate(self.classes.tolist())}

    def apply(self, owner: Any, parameters: dict[str, Any]) -> None:
        if "class_names" in parameters:
            self._class_names(owner, parameters)
        for name in parameters.keys() & translated(owner):
            if (value := self._value(name, parameters[name])) is not parameters[name]:
                owner.set_params(**{name: value})

    def _value(self, name: str, value: Any) -> Any:
        name = name.rpartition("__")[2]
        if isinstance(value, list) and name in (*_WEIGHTS, *_ONE_LABEL, *SEARCH_SPACES):
            return [self._value(name, item) for item in value]
        if isinstance(value, Mapping) and name in SEARCH_SPACES:
            return {key: self._options(key, options) for key, options in value.items()}
        if isinstance(value, Mapping) and name in (*_WEIGHTS, "sampling_strategy"):
            if self._are_codes(name, list(value)):
                return value
            return {self._position[k]: v for k, v in value.items() if k in self._position}
        if isinstance(value, list) and name == "sampling_strategy":
            coded = self._are_codes(name, value)
            return value if coded else [self._position[k] for k in value if k in self._position]
        if np.isscalar(value) and name in (*_ONE_LABEL, "constant"):
            coded = self.prefer_codes and value in range(len(self.classes))
            return value if coded else self._position.get(value, value)
        if self.prefer_codes or list(self._position) == list(range(len(self.classes))):
            return value
        if callable(value) and name == "sampling_strategy":
            return WithLabels(value, self.classes, "sampling strategy")
        if name == "scoring":
            return relabel_scoring(value, self.classes, maybe_coded=not self.narrowing)
        return value

    def _options(self, name: str, options: Any) -> Any:
        """Translate the values that a search tries for one parameter."""
        if not isinstance(options, list | tuple | np.ndarray):
            return options
        given = list(options)
        found = [self._value(name, option) for option in given]
        return options if all(a is b for a, b in zip(found, given, strict=True)) else found

    def _are_codes(self, name: str, keys: list[Any]) -> bool:
        """Whether these are already codes, as scikit-learn's stack needs. Refuse unknown keys."""
        unknown = [key for key in keys if key not in self._position]
        if self.narrowing or not (unknown or self.prefer_codes):
            return False
        if all(key in range(len(self.classes)) for key in keys):
            return True
        # As scikit-learn does, accept weights for other classes too if every class has one.
        if unknown and (name not in _WEIGHTS or not self._position.keys() <= set(keys)):
            raise ValueError(
                f"{name} has the keys {unknown}, which are not among the classes of y, "
                f"{list(self._position)}."
            )
        return False

    def _class_names(self, owner: Any, parameters: dict[str, Any]) -> None:
        """CatBoost orders its weights and its probabilities by `class_names`."""
        names, weights = parameters["class_names"], parameters.get("class_weights")
        if not isinstance(names, list | tuple) or not self._position.keys() <= set(names):
            return
        owner.set_params(class_names=list(range(len(self.classes))))
        if isinstance(weights, list | tuple) and not self.narrowing:
            parameters["class_weights"] = [weights[names.index(k)] for k in self._position]
            owner.set_params(class_weights=parameters["class_weights"])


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
