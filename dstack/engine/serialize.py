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
from types import FunctionType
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


def samples(values: Iterable[Any]) -> list[bytes]:
    """Pickle those of `values` that can be pickled. Loading them imports what they need."""
    pickles = []
    for value in values:
        with suppress(Unportable):
            pickles.append(pack(value, whole=True).data)
    return pickles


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
