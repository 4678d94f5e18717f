"""Walk the estimators inside an estimator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from sklearn.frozen import FrozenEstimator


def parts(value: Any, path: str = "") -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield each estimator that a fit of `value` fits, with its path and its own parameters.

    A frozen estimator is left out: clones share it with the caller, so it must never be edited.
    """
    if isinstance(value, list | tuple):
        named = len(value) > 1 and isinstance(value[0], str)
        for i, item in enumerate(value):
            inner = f"{path}{value[0]}__" if named else path
            yield from parts(item, inner if named or isinstance(item, tuple) else f"{path}{i}__")
    elif hasattr(value, "get_params") and not isinstance(value, type | FrozenEstimator):
        parameters = value.get_params(deep=False)
        yield path, value, parameters
        for name, parameter in parameters.items():
            yield from parts(parameter, f"{path}{name}__")


def declared(estimator: object) -> frozenset[str]:
    """Return the names of an estimator's parameters, which `get_params` may omit while unset."""
    kind: type = type(estimator)
    return _declared(kind)


@functools.lru_cache(maxsize=256)
def _declared(kind: type) -> frozenset[str]:
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        names.update(parameters)
        # XGBoost declares most parameters in a base class, and takes them through **kwargs.
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            break
    return frozenset(names)
