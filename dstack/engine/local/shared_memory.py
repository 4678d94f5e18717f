"""Share values between this machine's processes through memory-mapped files.

A value is written once. Each process maps it copy-on-write, so its arrays take memory once
however many processes read them, and no process can change what another sees.
"""

from __future__ import annotations

import mmap
import os
import pickle
import shutil
import tempfile
import threading
from contextlib import suppress
from typing import Any

from dstack.engine import serialize

_RAM_DISK = "/dev/shm"
# Containers often mount a RAM disk of 64 MB, which would fill at once.
_LEAST_FREE_BYTES = 2 << 30
_ALIGNMENT = 64
_NOT_LOADED = object()


def make_folder() -> str:
    """Create a folder that only this user can read, in RAM where there is room."""
    roomy = os.access(_RAM_DISK, os.W_OK) and shutil.disk_usage(_RAM_DISK).free > _LEAST_FREE_BYTES
    return tempfile.mkdtemp(prefix="dstack-", dir=_RAM_DISK if roomy else None)


def write(value: Any, path: str) -> None:
    """Store a value."""
    packed = serialize.pack(value)
    try:
        with open(path, "wb") as file:
            pickle.dump((packed.data, [buffer.nbytes for buffer in packed.buffers]), file)
            for buffer in packed.buffers:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(buffer)
    except OSError as error:
        raise serialize.Unportable(
            f"Its data cannot be shared between processes: {error}"
        ) from error


def read(path: str) -> Any:
    """Return a stored value, whose large arrays are views of the file."""
    with open(path, "rb") as file:
        data, sizes = pickle.load(file)
        end = file.tell()
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    buffers = []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        buffers.append(view[start:end])
    return serialize.unpack(serialize.Serialized(data, buffers))


class Shared:
    """A value that is in this process or in a file, and gets to the other place when asked."""

    def __init__(self, value: Any = _NOT_LOADED, path: str | None = None) -> None:
        self._value, self._path = value, path
        self._lock = threading.Lock()

    def value(self) -> Any:
        """Return the value, for a job in this process."""
        if self._value is _NOT_LOADED:
            assert self._path is not None
            return read(self._path)
        return self._value

    def path(self, new_path: str) -> str:
        """Return the value's file, writing it to `new_path` if it has none yet."""
        with self._lock:
            if self._path is None:
                write(self._value, new_path)
                self._path = new_path
            return self._path

    def release(self) -> None:
        """Free the memory and the file."""
        self._value = _NOT_LOADED
        if self._path is not None:
            with suppress(OSError):
                os.remove(self._path)
