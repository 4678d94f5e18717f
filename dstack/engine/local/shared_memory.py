"""Share values between this machine's processes through memory-mapped files.

A value is written once. Each process maps it copy-on-write, so its arrays take memory once
however many processes read them, and no process can change what another sees.
"""

from __future__ import annotations

import functools
import glob
import mmap
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from dstack.engine import serialize

_RAM_DISK = "/dev/shm"
_PREFIX = "dstack-shared-"
_ALIGNMENT = 64
_NEW_SECONDS = 60
_NOT_LOADED = object()


class Folder:
    """Room for one run's files, which only this user can read: in RAM, and on disk for the rest."""

    def __init__(self) -> None:
        roots = [_RAM_DISK] if os.access(_RAM_DISK, os.W_OK) else []
        self.places: list[str] = []
        cleanup = ExitStack()
        self.remove = weakref.finalize(self, _in_process, os.getpid(), cleanup.close)
        """Deletes the files. It is also called when the folder is no longer referred to."""
        for root in dict.fromkeys([*roots, tempfile.gettempdir()]):
            _remove_orphans(root)
            self.places.append(place := tempfile.mkdtemp(prefix=_PREFIX, dir=root))
            cleanup.callback(shutil.rmtree, place, ignore_errors=True)
            _lock(place, cleanup)


def _in_process(pid: int, function: Any, *arguments: Any) -> None:
    """Clean up, unless this is a forked copy of the owner."""
    if os.getpid() == pid:
        with suppress(OSError):
            function(*arguments)


def _lock(place: str, cleanup: ExitStack) -> bool:
    """Lock a folder until `cleanup`, or until this process ends; return whether that was done."""
    try:
        if sys.platform == "win32":
            # Windows refuses to delete a file that any process has open.
            with suppress(FileNotFoundError):
                os.remove(os.path.join(place, "lock"))
            descriptor = os.open(os.path.join(place, "lock"), os.O_CREAT | os.O_EXCL | os.O_WRONLY)
            cleanup.callback(os.close, descriptor)
        else:
            import fcntl

            descriptor = os.open(place, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@functools.cache
def _remove_orphans(root: str) -> None:
    """Delete this user's folders whose owners were killed together with all their workers."""
    for place in glob.glob(os.path.join(glob.escape(root), f"{_PREFIX}*")):
        with suppress(OSError):
            if _is_orphan(place):
                shutil.rmtree(place)


def _is_orphan(place: str) -> bool:
    status = os.stat(place)
    # On Windows, each user has a temporary directory of their own.
    if sys.platform != "win32" and status.st_uid != os.getuid():
        return False
    # An empty folder may be so new that its owner has not locked it yet.
    was_locked = bool(os.listdir(place)) or status.st_mtime < time.time() - _NEW_SECONDS
    with ExitStack() as cleanup:
        return was_locked and _lock(place, cleanup)


def write(value: Any, places: Sequence[str]) -> str:
    """Store a value, or a `Serialized` one, in the first place that has room; return its path."""
    packed = value if isinstance(value, serialize.Serialized) else serialize.pack(value)
    sizes = [memoryview(buffer).nbytes for buffer in packed.buffers]
    for place in places:
        path = os.path.join(place, uuid.uuid4().hex)
        try:
            # A RAM disk is shared with other programs, so half of its room is left to them.
            needed = 2 * (len(packed.data) + sum(sizes))
            if place != places[-1] and needed > shutil.disk_usage(place).free:
                continue
            with open(path, "wb") as file:
                pickle.dump((bytes(packed.data), sizes), file)
                for buffer in packed.buffers:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    file.write(buffer)
            return path
        except OSError as error:
            cause = error
            with suppress(OSError):
                os.remove(path)
    raise serialize.Unportable(f"Its data cannot be shared between processes: {cause}") from cause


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
    """A value that is in this process or in a file, and gets to the other place when asked.

    The file is deleted with the last reference to this object.
    """

    def __init__(self, value: Any, *, is_input: bool = False) -> None:
        self.is_input = is_input
        """Whether it is an input of the plan, which a worker keeps loaded between jobs."""
        self._value = value
        self._path: str | None = None
        self._folder: Folder | None = None
        self._lock = threading.Lock()

    @classmethod
    def stored_at(cls, path: str) -> Shared:
        """Take charge of a file that another process wrote."""
        shared = cls(_NOT_LOADED)
        shared._own(path)
        return shared

    def value(self) -> Any:
        """Return the value, for a job in this process."""
        if self._value is _NOT_LOADED:
            assert self._path is not None
            return read(self._path)
        return self._value

    def path(self, folder: Folder) -> str:
        """Return the value's file, writing it to `folder` if it has none yet."""
        with self._lock:
            if self._path is not None:
                return self._path
            # A folder that nothing refers to deletes itself.
            self._folder = folder
            return self._own(write(self._value, folder.places))

    def _own(self, path: str) -> str:
        self._path = path
        weakref.finalize(self, _in_process, os.getpid(), os.remove, path)
        return path
