"""Copy an estimator, and walk the estimators inside it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

SEARCH_SPACES = ("param_grid", "param_distributions", "search_spaces")
"""The parameters in which a search lists the values to try, which may be estimators."""


def fresh(estimator: Any) -> Any:
    """Clone, also where a constructor keeps an equal copy of a parameter and not the object.

    CatBoost does that with lists and dicts, such as `cat_features`, and `clone` refuses it.
    """
    if type(estimator) is dict:
        return {key: fresh(value) for key, value in estimator.items()}
    try:
        return clone(estimator, safe=False)
    except RuntimeError:
        if isinstance(estimator, list | tuple):
            return type(estimator)(map(fresh, estimator))
        parameters = fresh(estimator.get_params(deep=False))
        twin = type(estimator)(**parameters)
        if repr(sorted(twin.get_params(deep=False).items())) != repr(sorted(parameters.items())):
            raise
        return twin


def parts(
    value: Any, path: str = "", *, in_search: bool = False
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield each estimator that a fit of `value` may fit, with its path and its own parameters.

    An estimator comes before those inside it, whose paths begin with its own. A frozen estimator
    is left out: clones share it with the caller, so it must never be edited.
    """
    if isinstance(value, list | tuple):
        named = len(value) > 1 and isinstance(value[0], str)
        for i, item in enumerate(value):
            inner = f"{path}{value[0]}__" if named else path
            inner = inner if named or isinstance(item, tuple) else f"{path}{i}__"
            yield from parts(item, inner, in_search=in_search)
    elif in_search and type(value) is dict:
        for name, options in value.items():
            yield from parts(options, f"{path}{name}__")
    elif hasattr(value, "get_params") and not isinstance(value, type | FrozenEstimator):
        parameters = value.get_params(deep=False)
        yield path, value, parameters
        for name, parameter in parameters.items():
            yield from parts(parameter, f"{path}{name}__", in_search=name in SEARCH_SPACES)


def is_sklearns(estimator: object) -> bool:
    """Whether the estimator's constructor, and so its parameters, are scikit-learn's."""
    return getattr(type(estimator).__init__, "__module__", "").startswith("sklearn.")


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
