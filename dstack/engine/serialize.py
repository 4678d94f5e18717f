"""Pickle values for other processes.

Large buffers stay outside the pickle, so they can be shared or sent without a copy.

Classes and functions that cannot be imported (those of a script or a notebook) travel by value,
with a token. When one is sent back, the token is resolved to the live object.
Plain cloudpickle would overwrite the live class's methods with copies that no longer see the
module's globals.
"""

from __future__ import annotations

import io
import pickle
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

_LARGE = 1 << 16
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_defined_here: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Unportable(pickle.PickleError):
    """A value cannot be pickled here, or unpickled there."""


PICKLING_ADVICE = "Only scheduler='threads' and n_jobs=1 work without pickling."


class Serialized(NamedTuple):
    """A pickle and its large buffers."""

    data: bytes
    buffers: list[Any]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not isinstance(obj, type | FunctionType):
            return reduced
        if obj not in _tokens:
            token = uuid.uuid4().hex
            _defined_here[token] = obj
            _tokens[obj] = token
        return _define, (_tokens[obj], cloudpickle.dumps(obj))


def _define(token: str, definition: bytes) -> Any:
    if (live := _defined_here.get(token)) is not None:
        return live
    obj = pickle.loads(definition)
    _tokens.setdefault(obj, token)
    return obj


def pack(value: Any, *, whole: bool = False) -> Serialized:
    """Pickle `value`. With `whole`, the buffers go into the pickle too."""
    buffers: list[Any] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if whole or buffer.raw().nbytes < _LARGE:
            return True
        buffers.append(buffer.raw())
        return False

    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5, buffer_callback=keep_inside).dump(value)
    except Exception as error:
        raise Unportable(f"It cannot be pickled: {error!r}") from error
    return Serialized(stream.getvalue(), buffers)


def unpack(packed: Serialized) -> Any:
    """Rebuild a value; its large arrays are views of the buffers."""
    try:
        return pickle.loads(packed.data, buffers=packed.buffers)
    except Exception as error:
        raise Unportable(f"It cannot be unpickled in another process: {error!r}") from error


class _ModuleFinder(cloudpickle.Pickler):
    """Notes the modules that a pickle refers to by name."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: dict[str, None] = {}

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.modules[obj.__name__] = None
        elif reduced is NotImplemented and isinstance(obj, type | FunctionType):
            self.modules[str(obj.__module__)] = None
        return reduced


class Samples:
    """Values by which another process learns what to import, before any job is timed."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self.pickles: list[bytes] = []
        self.modules: list[str] = []
        """Those that loading the pickles imports."""
        self.add(values)

    def add(self, values: Iterable[Any]) -> None:
        """Add values. A value that cannot be pickled is skipped; its job reports the error."""
        finder, pickles = _ModuleFinder(), []
        for value in values:
            with suppress(Exception):
                finder.dump(value)
                pickles.append(pack(value, whole=True).data)
        # New lists, as other threads may be sending the old ones.
        self.pickles = [*self.pickles, *pickles]
        self.modules = list(dict.fromkeys([*self.modules, *finder.modules]))


def load_samples(pickles: Iterable[bytes]) -> list[str]:
    """Import what the samples need, and return the modules that are missing.

    Any other fault is reported by the job that it concerns, when that runs.
    """
    missing = []
    for data in pickles:
        try:
            unpack(Serialized(data, []))
        except Unportable as error:
            if isinstance(cause := error.__cause__, ModuleNotFoundError) and cause.name:
                missing.append(cause.name)
    return missing
