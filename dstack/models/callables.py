"""Show the user's labels to scorers and sampling rules, inside a model that is given codes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer, get_scorer_names

from dstack.data.labels import codes_of, decode_labels
from dstack.data.sklearn_private import metric_of, with_metric
from dstack.engine.warnings import collecting

Role = Literal["metric of labels", "metric of scores", "scorer", "sampling strategy"]


class WithLabels:
    """Takes class codes, and calls `function` with the labels that they stand for."""

    def __init__(self, function: Callable[..., Any], classes: np.ndarray, role: Role) -> None:
        self.function, self.classes, self.role = function, classes, role
        self.__name__ = getattr(function, "__name__", repr(function))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        classes = self.classes
        if self.role == "sampling strategy":
            counts = self.function(decode_labels(args[0], classes), **keywords)
            return dict(zip(codes_of(list(counts), classes).tolist(), counts.values(), strict=True))
        if self.role == "scorer":
            model, X, y = args
            return self.function(_Decoded(model, classes), X, decode_labels(y, classes), **keywords)
        y, output = args
        for name in ("pos_label", "labels"):
            if keywords.get(name) is not None:
                codes = np.asarray(keywords[name], dtype=int)  # A model may hold them as floats.
                keywords[name] = np.asarray(classes[codes]).tolist()
        if self.role == "metric of labels":
            output = decode_labels(output, classes)
        return self.function(decode_labels(y, classes), output, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        """A scorer reads from this whether its metric takes weights, and its positive class."""
        signature = inspect.signature(self.function)
        return signature.replace(
            parameters=[
                p.replace(default=_code(p.default, self.classes)) if p.name == "pos_label" else p
                for p in signature.parameters.values()
            ]
        )


class _Decoded:
    """A view of a fitted classifier that predicts labels in place of codes."""

    def __init__(self, model: Any, classes: np.ndarray) -> None:
        self._model, self._classes = model, classes

    @property
    def classes_(self) -> np.ndarray:
        return decode_labels(self._model.classes_, self._classes)

    def predict(self, X: Any, **keywords: Any) -> np.ndarray:
        return decode_labels(self._model.predict(X, **keywords), self._classes)

    def score(self, X: Any, y: Any, *args: Any, **keywords: Any) -> float:
        return self._model.score(X, codes_of(y, self._classes), *args, **keywords)

    def __getitem__(self, step: Any) -> Any:
        part = self._model[step]
        return _Decoded(part, self._classes) if hasattr(part, "classes_") else part

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)


def relabel_scoring(scoring: Any, classes: np.ndarray, *, maybe_coded: bool) -> Any:
    """Return a scorer that scores codes as `scoring` scores labels, which may be `scoring` itself.

    With `maybe_coded`, a scorer that works only on codes is assumed to be written for them, as
    scikit-learn's stack requires.
    """
    if isinstance(scoring, Mapping | list | tuple | set):
        named = scoring if isinstance(scoring, Mapping) else {name: name for name in scoring}
        found = {
            name: relabel_scoring(scorer, classes, maybe_coded=maybe_coded)
            for name, scorer in named.items()
        }
        return scoring if all(found[name] is named[name] for name in named) else found
    if not (callable(scoring) or (isinstance(scoring, str) and scoring in get_scorer_names())):
        return scoring
    scorer = get_scorer(scoring)
    if _suits_codes(scorer, classes, maybe_coded):
        return scoring
    if (found_metric := metric_of(scorer)) is None:
        return WithLabels(scorer, classes, "scorer")
    metric, keywords, method = found_metric
    if "labels" in keywords:  # These need not all be classes of y, so they may have no codes.
        metric = partial(metric, labels=keywords.pop("labels"))
    if keywords.get("pos_label") is not None:
        if keywords["pos_label"] in classes.tolist():
            keywords["pos_label"] = _code(keywords["pos_label"], classes)
        else:
            metric = partial(metric, pos_label=keywords.pop("pos_label"))
    role: Role = "metric of labels" if method == "predict" else "metric of scores"
    return with_metric(scorer, WithLabels(metric, classes, role), keywords)


def _code(label: Any, classes: np.ndarray) -> Any:
    known = classes.tolist()
    return known.index(label) if label in known else label


def _suits_codes(scorer: Any, classes: np.ndarray, maybe_coded: bool) -> bool:
    """Find out, on made-up predictions, whether a scorer can be given codes as it is."""
    on_codes = _trial_scores(scorer, np.arange(len(classes)))
    if on_codes is None:
        return False
    on_labels = _trial_scores(scorer, classes)
    if on_labels is None or (on_labels == on_labels[0]).all():
        return maybe_coded
    return on_labels.shape == on_codes.shape and np.allclose(on_labels, on_codes, 1e-12, 0)


def _trial_scores(scorer: Any, classes: np.ndarray) -> np.ndarray | None:
    """Return the scores of a poor, a fair and a good classifier; None if the scorer fails."""
    rng, k = np.random.default_rng(0), len(classes)
    model, scores = _FromScores(), []
    model.classes_ = classes
    codes = np.r_[:k, rng.integers(k, size=min(200 * k, 500_000 // k))]
    with collecting(), suppress(Exception):
        for skill in (0.5, 1.5, 2.5):
            margins = rng.normal(size=(len(codes), k))
            margins[np.arange(len(codes)), codes] += skill * (1 + codes / k)
            score = scorer(model, margins, classes[codes])
            scores.append(list(score.values()) if isinstance(score, Mapping) else [score])
        found = np.array(scores, dtype=float)
        return None if np.isnan(found).all() else found
    return None


class _FromScores(ClassifierMixin, BaseEstimator):
    """A classifier whose X is its margins."""

    classes_: np.ndarray

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[X.argmax(axis=1)]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return softmax(X, axis=1)

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return X[:, 1] - X[:, 0] if X.shape[1] == 2 else X
