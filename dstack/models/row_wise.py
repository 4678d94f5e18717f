"""Tell which estimators treat each row alone, and which steps also learn nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import is_dataclass
from types import FunctionType, MethodType, NoneType
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import NMF, MiniBatchNMF
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

_PLAIN_DATA = (str, bytes, int, float, np.generic, NoneType, slice, range, set, frozenset)
_KNOWN_PACKAGES = {
    *("builtins", "numpy", "scipy", "pandas", "dstack"),
    *("sklearn", "lightgbm", "xgboost", "catboost"),
}


class FixedStep(TransformerMixin, BaseEstimator):
    """Base of dstack's own steps that learn nothing and treat each row alone."""


def is_fixed(step: Any) -> bool:
    """Whether a step learns nothing, and has no part that is known to read other rows.

    The tag `requires_fit` does not tell: a `FunctionTransformer` has it whatever its function does.
    """
    # Imported here, as programs that only predict import this module too.
    from sklearn.compose import ColumnTransformer, make_column_selector
    from sklearn.feature_extraction.text import HashingVectorizer

    if isinstance(step, FrozenEstimator):
        return hasattr(step, "transform") and not any(map(_reads_other_rows, _held(step)))
    if type(step) is ColumnTransformer:
        # Any other function that chooses columns may choose them by their values.
        if any(callable(c) and type(c) is not make_column_selector for *_, c in step.transformers):
            return False
        inner = [step.remainder, *(part for _, part, _ in step.transformers)]
    elif type(step) is FeatureUnion:
        inner = [part for _, part in step.transformer_list]
    elif type(step) is Pipeline:
        inner = [part for _, part in step.steps]
    else:
        return isinstance(step, FixedStep) or type(step) is HashingVectorizer
    working = [part for part in inner if not isinstance(part, str | NoneType)]
    return bool(working) and all(map(is_fixed, working))


def allows_chunks(estimator: Any) -> bool:
    """Whether a fitted model is known to predict each row independently, and is thread-safe.

    It is if everything that it holds, at any depth, comes from a library whose models do. Other
    code may read the neighbouring rows, as a lag column does, or keep state between calls.
    """
    return all(
        _package(part) in _KNOWN_PACKAGES and not _reads_other_rows(part)
        for part in _held(estimator)
    )


def _held(estimator: Any) -> Iterator[Any]:
    """Yield the estimator and the objects that it holds at any depth, except plain data."""
    pending, visited = [estimator], set()
    while pending:
        part = pending.pop()
        if id(part) in visited or isinstance(part, _PLAIN_DATA):
            continue
        visited.add(id(part))
        if isinstance(part, list | tuple | dict):
            pending.extend(part.values() if isinstance(part, dict) else part)
            continue
        yield part
        if isinstance(part, np.ndarray):
            pending.extend(part.flat if part.dtype == object else ())
        elif isinstance(part, BaseEstimator) or is_dataclass(part):
            pending.extend(getattr(part, "__dict__", {}).values())


def _reads_other_rows(part: Any) -> bool:
    """Whether the part is one of scikit-learn's whose output for a row may depend on the others."""
    if isinstance(part, FunctionTransformer):
        # A library's function too may work on whole columns, as `scale` does.
        return not (
            part.func in (None, np.asarray)
            or (isinstance(part.func, np.ufunc) and part.func.signature is None)
            or _package(part.func) == "dstack"
        )
    draws = getattr(part, "sample_posterior", None) is True or (
        isinstance(part, DummyClassifier) and part.strategy in ("stratified", "uniform")
    )
    # A factorisation stops when all its rows together have converged.
    return draws or isinstance(part, NMF | MiniBatchNMF)


def _package(part: Any) -> str:
    """Return the package that defines a function, a class, or an object's class."""
    defined = part if isinstance(part, type | FunctionType | MethodType) else type(part)
    return str(defined.__module__).partition(".")[0]
