"""Digest values, so that equal digests mean equal fits.

Every value is described as a series of parts, and its digest is that of its parts' digests. So
it depends on content alone: not on identity, on the process or on the hash seed. A value with no
description of its own is described as pickle would rebuild it.

Where there is doubt, the digests differ or `Unfingerprintable` is raised: that costs a fit, while
a false match would be a wrong answer.
"""

from __future__ import annotations

import copyreg
import marshal
import sys
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cached_property, lru_cache
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

import numpy as np
import xxhash
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from dstack.cache import contents, definitions
from dstack.cache.contents import SLAB_ITEMS, Parts, Raw, Unfingerprintable

__all__ = ["Unfingerprintable", "explore", "fingerprint", "own_definitions"]

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Later versions of marshal's format record which equal objects are the same object.
_MARSHAL = 2


def fingerprint(*values: Any) -> str:
    """Return 32 hex digits that change with anything in `values` that could change a fit.

    A fitted estimator differs from its clone. What code reads from outside Python, such as files
    and environment variables, is not seen.

    Raises
    ------
    Unfingerprintable
        If a value cannot be inspected.
    """
    return _Walk().run(values).hex()


def own_definitions(value: Any) -> list[type | FunctionType]:
    """Return the classes and functions, other than a library's, that `value` can reach."""
    walk = _Walk()
    walk.run(value)
    found = (item for item, _ in walk.done.values() if isinstance(item, type | FunctionType))
    return [item for item in found if definitions.name_of(item) is None]


def explore(value: Any) -> tuple[str, list[Any]]:
    """Return a digest of all that can be seen of a value, and the code that it reaches."""
    walk = _PartialWalk()
    return walk.digest(value).hex(), walk.reached


class _Walk:
    def __init__(self) -> None:
        # Holding each value keeps its id from being given to another.
        self.done: dict[int, tuple[Any, bytes]] = {}
        self.depths: dict[int, int] = {}

    def run(self, value: Any) -> bytes:
        try:
            return self.digest(value)
        except Unfingerprintable:
            raise
        except Exception as error:
            raise Unfingerprintable(f"{type(error).__name__}: {error}") from error

    def digest(self, value: Any) -> bytes:
        cls: type = type(value)
        key = id(value)
        if cls in _ATOMS:
            return xxhash.xxh3_128_digest(marshal.dumps(value, _MARSHAL))
        if cls in (list, tuple) and _ATOMS.issuperset(map(type, value)):
            starts = range(0, len(value), SLAB_ITEMS)
            slabs = (Raw(marshal.dumps(value[at : at + SLAB_ITEMS], _MARSHAL)) for at in starts)
            return self.combine(f"flat {cls.__name__} {len(value)}", slabs)
        if key in self.done:
            return self.done[key][1]
        if key in self.depths:
            return self.combine("cycle", [len(self.depths) - self.depths[key]])
        self.depths[key] = len(self.depths)
        if cls in (set, frozenset):
            digest = self.combine(cls.__name__, sorted(map(self.digest, value)))
        else:
            describe = _describer(cls)
            digest = self.combine(describe.__name__, describe(value))
        del self.depths[key]
        # Most arrays are passing copies of a table's columns, which must not pile up.
        if cls is not np.ndarray:
            self.done[key] = value, digest
        return digest

    def combine(self, kind: str, parts: Iterable[Any]) -> bytes:
        hasher = xxhash.xxh3_128(kind.encode() + b"\0")
        for part in parts:
            if type(part) is Raw:
                hasher.update(part.buffer)
            elif type(part) in _ATOMS:
                hasher.update(marshal.dumps(part, _MARSHAL))
            else:
                hasher.update(b"#" + self.digest(part))
        return hasher.digest()


class _PartialWalk(_Walk):
    """Skips what cannot be inspected, whereas `_Walk` raises."""

    def __init__(self) -> None:
        super().__init__()
        self.reached: list[Any] = []

    def digest(self, value: Any) -> bytes:
        if isinstance(value, type | FunctionType | ModuleType) and id(value) not in self.done:
            self.reached.append(value)
        try:
            return super().digest(value)
        except Exception:
            self.depths.pop(id(value), None)
            self.done[id(value)] = value, b"unknown"
            return b"unknown"


@lru_cache(maxsize=1024)
def _describer(cls: type) -> Callable[[Any], Parts]:
    if cls in (list, tuple):
        return _sequence
    if cls in (dict, MappingProxyType):
        return _mapping
    for kinds, describe in _DESCRIBERS:
        if issubclass(cls, kinds):
            return describe
    return contents.describer(cls) or (_estimator if hasattr(cls, "get_params") else _reduced)


def _sequence(items: list | tuple) -> Parts:
    yield type(items).__name__
    yield from items


def _mapping(mapping: dict) -> Parts:
    yield from (list(mapping), list(mapping.values()))


def _estimator(estimator: Any) -> Parts:
    """Describe by whole state: that covers parameters, `set_output`, requests and any fit."""
    state = getattr(estimator, "__dict__", {})
    if isinstance(source := state.get("input"), str) and source in ("file", "filename"):
        raise Unfingerprintable(f"{type(estimator).__name__} reads files, which may have changed")
    cls: Any = type(estimator)
    if (
        cls.__getstate__ is BaseEstimator.__getstate__
        and not getattr(cls, "__slots__", None)
        and cls.__reduce__ is object.__reduce__
        and cls.__reduce_ex__ is object.__reduce_ex__
    ):
        yield from (cls, dict(sorted(state.items())))
    else:
        yield estimator.get_params(deep=False)
        yield from _reduced(estimator)


def _reduced(value: Any) -> Parts:
    reduce = copyreg.dispatch_table.get(type(value))
    recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        yield from _singleton(value, recipe)
        return
    padded: list[Any] = list(recipe) + [None] * 3
    build, arguments, state, items, pairs = padded[:5]
    yield from (type(value), build, arguments, state, list(items or ()), list(pairs or ()))


def _singleton(value: Any, name: str) -> Parts:
    """Describe what pickle would store as a bare name, which says nothing of the user's code."""
    homes = [getattr(value, "__module__", None), type(value).__module__]
    if isinstance(value, np.ufunc):
        homes.append("scipy.special")
    for module in homes:
        if module in sys.modules and (found := definitions.library_name(value, module, name)):
            yield found
            return
    if not hasattr(value, "__wrapped__"):
        raise Unfingerprintable(f"the code of {value!r} cannot be read")
    yield from (type(value), value.__wrapped__)


def _by_attributes(*names: str) -> Callable[[Any], Parts]:
    def attributes(value: Any) -> Parts:
        yield type(value)
        yield from (getattr(value, name) for name in names)

    return attributes


def _requests(requests: MetadataRequest) -> Parts:
    # Its state also holds the estimator that it was first made for, which may since be fitted.
    yield repr(requests)


_DESCRIBERS: tuple[tuple[Any, Callable[[Any], Parts]], ...] = (
    (type, definitions.describe_class),
    (FunctionType, definitions.describe_function),
    (CodeType, definitions.describe_code),
    (ModuleType, definitions.describe_module),
    (MetadataRequest, _requests),
    (MethodType, _by_attributes("__func__", "__self__")),
    ((staticmethod, classmethod), _by_attributes("__func__")),
    (property, _by_attributes("fget", "fset", "fdel")),
    (cached_property, _by_attributes("func")),
    (Enum, _by_attributes("name", "value")),
    ((GetSetDescriptorType, MemberDescriptorType), _by_attributes("__objclass__", "__name__")),
    ((TypeVar, ParamSpec, TypeVarTuple), _by_attributes("__name__")),
)
