"""Keep finished fits in a folder.

An entry is one file: a pickle, then a checksum of the entry's name and that pickle. It is written
under a name of its own and renamed, so processes can share a folder with no lock. Nothing is
synced: an entry damaged by a power cut fails its checksum, and is fitted again.

The user's classes and functions are stored as references into the unfitted model, so a restored
fit is an instance of the live class. Unpickling them by value would overwrite the live class's
methods with copies that no longer see their module's globals.
"""

from __future__ import annotations

import io
import os
import pickle
import platform
import time
import uuid
from collections import Counter
from contextlib import suppress
from errno import EDQUOT, ENOSPC
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle
import joblib
import numpy
import scipy
import sklearn
import xxhash

from dstack.cache.definitions import name_of
from dstack.cache.fingerprint import fingerprint, own_definitions
from dstack.engine.warnings import warn

FORMAT = 1
_JOB_REVISION = "0.1.0"
"""Part of every entry's name. It changes only if the same model would give another result."""
_CHECKSUM_BYTES = 16
_ABANDONED_SECONDS = 3600


def open_cache(memory: Any) -> Cache | None:
    """Return the cache that a stack's `memory` parameter asks for, if it asks for one."""
    if memory is None or (isinstance(memory, joblib.Memory) and memory.location is None):
        return None
    return Cache(memory)


class Cache:
    """Values by key. A read that goes wrong is a miss, and a write a warning.

    Parameters
    ----------
    memory : str, path or joblib.Memory
        The folder, which is created if need be.
    """

    def __init__(self, memory: str | os.PathLike[str] | joblib.Memory) -> None:
        location = memory.location if isinstance(memory, joblib.Memory) else memory
        if not isinstance(location, str | os.PathLike) or location == "":
            raise ValueError(
                f"memory={memory!r} names no folder. Give a path, a joblib.Memory or None."
            )
        self.folder = Path(location).expanduser().absolute() / f"dstack-v{FORMAT}"
        self._drafts = self.folder / "drafts"
        self._warned: set[type] = set()
        libraries = (library.__version__ for library in (numpy, scipy, sklearn))
        self._versions = (FORMAT, platform.python_version(), _JOB_REVISION, *libraries)
        try:
            self._drafts.mkdir(parents=True, exist_ok=True)
            # On Windows, `tempfile` would try billions of names in a folder that is read-only.
            (probe := self._drafts / uuid.uuid4().hex).touch()
            probe.unlink()
        except OSError as error:
            # A full disk can still be read, and `put` will warn.
            if error.errno not in (ENOSPC, EDQUOT):
                raise ValueError(
                    f"memory={str(location)!r} cannot hold a cache ({error.strerror}). "
                    "Give a folder that you can write to."
                ) from error
        self._sweep()

    def get(self, key: str, model: Any) -> Any | None:
        """Return the value stored under `key`, or None. `model` is the unfitted estimator."""
        path = self._path(key)
        try:
            entry = path.read_bytes()
            checksum = xxhash.xxh3_128(path.name.encode())
            checksum.update(memoryview(entry)[:-_CHECKSUM_BYTES])
            if checksum.digest() != entry[-_CHECKSUM_BYTES:]:
                return None
            return _Unpickler(io.BytesIO(entry), _Definitions(model)).load()
        except Exception:
            return None

    def put(self, key: str, value: Any, model: Any) -> None:
        """Store `value` under `key`. `model` is the unfitted estimator."""
        path, draft = self._path(key), self._drafts / uuid.uuid4().hex
        try:
            self._drafts.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                writer = _SummingWriter(file, path.name)
                _Pickler(writer, _Definitions(model)).dump(value)
                file.write(writer.checksum.digest())
            try:
                draft.replace(path)
            except PermissionError:
                # Windows refuses while another process reads the entry, which is the same fit.
                if not path.exists():
                    raise
        except OSError as error:
            self._warn(OSError, error.strerror or str(error))
        except Exception as error:
            self._warn(type(model), f"{type(model).__name__} cannot be pickled: {error}")
        finally:
            with suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{fingerprint(key, self._versions)}.fit"

    def _sweep(self) -> None:
        """Remove what killed writers left. A younger draft may be another process's work."""
        for draft in self._drafts.glob("*"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()

    def _warn(self, cause: type, reason: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn(
                f"A fit could not be stored in {self.folder.parent} ({reason}). The stack is "
                "not affected, but fits that are not stored will be repeated next time."
            )


class _Definitions:
    """The user's classes and functions that a model reaches, under names that outlive a process."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @cached_property
    def labelled(self) -> list[tuple[str, Any]]:
        found = own_definitions(self.model)
        uses = Counter(item.__qualname__ for item in found)
        # A name is preferred, as a fingerprint changes when a fit writes to a global.
        return [
            (item.__qualname__ if uses[item.__qualname__] == 1 else fingerprint(item), item)
            for item in found
        ]

    def label(self, definition: Any) -> str | None:
        return next((label for label, item in self.labelled if item is definition), None)

    def find(self, label: str) -> Any:
        return dict(self.labelled)[label]


def _live(label: str) -> Any:
    """Stand in an entry for `_Definitions.find`, which `_Unpickler` puts in its place."""
    raise pickle.UnpicklingError(f"{label} is defined by the model: read this with Cache.get")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, definitions: _Definitions) -> None:
        super().__init__(file, protocol=5)
        self.definitions = definitions

    def reducer_override(self, obj: Any) -> Any:
        is_own = isinstance(obj, type | FunctionType) and name_of(obj) is None
        if is_own and (label := self.definitions.label(obj)):
            return _live, (label,)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], definitions: _Definitions) -> None:
        super().__init__(file)
        self.definitions = definitions

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _live.__name__):
            return self.definitions.find
        return super().find_class(module, name)


class _SummingWriter:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.file = file
        self.checksum = xxhash.xxh3_128(name.encode())

    def write(self, data: Any) -> int:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.checksum.update(data)
        return self.file.write(data)
