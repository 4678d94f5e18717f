"""Check that the user's own modules hold, in another process, what they hold in the caller's.

A class or function that can be imported travels by name, and a worker takes whatever its own copy
of the module has under that name. That copy lacks what the script has assigned since the import,
and may be older or newer than the caller's. So the caller digests each such name that a model can
reach, and the worker compares before it fits.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from dstack.cache import definitions
from dstack.cache.fingerprint import explore
from dstack.cache.library_versions import only_own, release

Name = tuple[str, str]
"""A module, and a dotted name in it; "" for the whole module."""

PROCESS = uuid.uuid4().hex
"""Tells this process from any other, on any machine."""

_comparing = threading.Lock()


class CodeDiffers(RuntimeError):
    """A worker's copy of some modules, which `args` names, is not the caller's."""


@dataclass(frozen=True)
class OwnCode:
    """What one model uses of the user's own code, as the caller has it now."""

    digests: tuple[tuple[Name, str], ...]
    modules: frozenset[str]
    """The user's modules that the model reaches, `__main__` included."""
    process: str = field(default_factory=lambda: PROCESS)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def check(self) -> None:
        """Raise `CodeDiffers` unless this process has the same."""
        if self.process != PROCESS:
            with _comparing:
                differing = _differing(self)
            if differing:
                raise CodeDiffers(*differing)


def has_own_code(model: Any) -> bool:
    """Whether a model can reach any of the user's own code."""
    return any(map(_is_own, explore(model)[1]))


def own_code(model: Any) -> OwnCode | None:
    """Describe the user's code that a model can reach; None if it is made of libraries alone."""
    own = [item for item in explore(model)[1] if _is_own(item)]
    if not own:
        return None
    modules = frozenset(filter(None, map(_module_of, own)))
    names = sorted({name for item in own for name in _names(item) if _goes_by_name(name[0])})
    modules |= {module for module, _ in names if release(module) is None}
    # The user's modules come first, as importing one may add an accessor to a library's class.
    names = sorted(names, key=lambda name: name[0] not in modules)
    digests = [(name, _digest(name, modules)) for name in names]
    return OwnCode(tuple((name, digest) for name, digest in digests if digest), modules)


# Once for each fit of a stack: the model's first job here may fill a module's own caches.
@functools.lru_cache(maxsize=1024)
def _differing(code: OwnCode) -> list[str]:
    found = [name[0] for name, digest in code.digests if _digest(name, code.modules) != digest]
    own = [module for module in dict.fromkeys(found) if module in code.modules]
    return own or (sorted(code.modules) if found else [])


def _digest(name: Name, modules: frozenset[str]) -> str | None:
    """Return the digest of what a name stands for; None if it is missing or cannot be compared."""
    try:
        value: Any = importlib.import_module(name[0])
        for attribute in filter(None, name[1].split(".")):
            value = getattr(value, attribute)
    except Exception:
        return None
    with only_own(modules):
        digest, reached = explore(value)
    return None if any(map(_is_rewritten, reached)) else digest


def _is_rewritten(item: Any) -> bool:
    """Whether an import hook, such as pytest's, has changed a function from what its file says."""
    return isinstance(item, FunctionType) and not all(map(str.isidentifier, item.__code__.co_names))


def _is_own(item: Any) -> bool:
    if isinstance(item, FunctionType):
        return definitions.home_of(item) is None and release(item.__module__) is None
    return isinstance(item, type | ModuleType) and release(_module_of(item)) is None


def _module_of(item: Any) -> str | None:
    return item.__name__ if isinstance(item, ModuleType) else item.__module__


def _names(item: Any) -> Iterator[Name]:
    """Yield the names by which another process would look up the item, or what it reads."""
    if isinstance(item, ModuleType):
        yield item.__name__, ""
        return
    module, name = item.__module__, item.__qualname__
    if "." not in name and item is getattr(sys.modules.get(module), name, None):
        yield module, name
    if isinstance(item, FunctionType):
        yield from definitions.module_reads(item)


def _goes_by_name(module: str) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    registered = any(f"{module}.".startswith(f"{package}.") for package in by_value)
    return module != "__main__" and module in sys.modules and not registered
