"""The program of a local worker process: answer requests from standard input, one at a time.

It never imports the caller's script, so that needs no `__main__` guard, and it opens no port.
"""

from __future__ import annotations

import gc
import os
import pickle
import queue
import shutil
import signal
import sys
import sysconfig
import threading
import time
from typing import IO, Any

from dstack.engine import serialize
from dstack.engine.attempt import attempt, portable
from dstack.engine.job import Done, Failed
from dstack.engine.local import shared_memory
from dstack.engine.local.process import GREETING, IDLE_FOLDER

# How long a worker that is told to terminate waits to see whether its caller goes too.
_TERMINATE_SECONDS = 1.0
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Worker:
    def __init__(self) -> None:
        self.folders: list[str] = []
        self.idle_seconds: float | None = None
        self._inputs: dict[str, Any] = {}
        self._sources: dict[str, int | None] = {}

    def pid(self) -> int:
        """Return this process's id."""
        return os.getpid()

    def prepare(
        self,
        folders: list[str],
        path: list[str],
        cwd: str,
        environ: dict[str, str],
        jobs: list[bytes],
        idle_seconds: float,
    ) -> bool:
        """Take on the caller's path, directory and environment, and import what the jobs need.

        Return False if a module has been edited since this process imported it.
        """
        if any(_modified(file) != when for file, when in self._sources.items()):
            return False
        self.folders, self.idle_seconds = folders, idle_seconds
        self._inputs = {}
        sys.path[:] = path
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environ)
        serialize.load_samples(jobs)
        self._note_sources()
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        return True

    def perform(
        self, packed: bytes, needs: list[tuple[str, bool]], threads: int
    ) -> tuple[Done | Failed, str | None]:
        """Run a job on stored values, each given as (path, whether it is an input of the plan).

        Return its outcome and, if it is not gathered, the path of its value.
        """
        job = serialize.unpack(serialize.Serialized(packed, []))
        for path, is_input in needs:
            if is_input and path not in self._inputs:
                self._inputs[path] = shared_memory.read(path)
        values = [
            self._inputs[path] if is_input else shared_memory.read(path) for path, is_input in needs
        ]
        outcome = attempt(job, values, f"process-{os.getpid()}", threads, blas=True)
        if isinstance(outcome, Done) and not job.gather:
            return outcome.without_value(), shared_memory.write(outcome.value, self.folders)
        return portable(outcome), None

    def forget(self) -> None:
        """Release a finished run's data and its directory."""
        if sys.platform == "win32":
            # The caller deletes the files next, which Windows refuses while they are mapped.
            self._inputs.clear()
            gc.collect()
        else:
            # Freeing a large file takes a while, which the caller need not wait for.
            threading.Thread(target=self._inputs.clear, daemon=True).start()
            self._inputs = {}
        self._note_sources()
        os.chdir(IDLE_FOLDER)

    def _note_sources(self) -> None:
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file not in self._sources and _is_editable(file):
                self._sources[file] = _modified(file)


def _is_editable(file: str) -> bool:
    return "site-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


def _modified(file: str) -> int | None:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else None


def _listen(requests: IO[bytes], inbox: queue.SimpleQueue[Any], worker: _Worker) -> None:
    """Pass requests on, and end the process, even in mid-fit, once the caller is gone."""
    try:
        while True:
            inbox.put(pickle.load(requests))
    finally:
        for folder in worker.folders:
            shutil.rmtree(folder, ignore_errors=True)
        if sys.platform != "win32":
            # The worker leads a process group, in which are the processes that models started.
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _terminate_late(number: int, frame: Any) -> None:
    """Give `_listen` time to delete the files, in case the caller got the same signal."""
    time.sleep(_TERMINATE_SECONDS)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def main() -> None:
    """Serve until the caller goes or has asked nothing for a long time."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What models read or print must stay out of the two pipes.
    # On Windows, importing SciPy also hangs while a thread reads the real standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Unlike standard output, this never fails on a character that the encoding lacks.
    sys.stdout = sys.stderr
    replies.write(GREETING)
    replies.flush()
    if sys.platform != "win32":
        signal.signal(signal.SIGTERM, _terminate_late)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    worker = _Worker()
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox, worker), daemon=True).start()
    while True:
        try:
            method, arguments = inbox.get(timeout=worker.idle_seconds)
        except queue.Empty:
            os._exit(0)
        try:
            reply = serialize.pack(getattr(worker, method)(*arguments), whole=True)
        except serialize.Unportable as error:
            reply = serialize.pack(error)
        sys.stdout.flush()
        pickle.dump(reply.data, replies, protocol=5)
        replies.flush()
        del reply
