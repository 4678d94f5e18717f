"""Start, reuse and end local worker processes.

Each has its own pair of pipes, unlike the members of a pool, so one can be ended or can crash
without harm to the others, and the job that it was running is known.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from dstack.engine import serialize

# Imports make no garbage, and looking for some takes a tenth of the start-up.
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; "
    "from dstack.engine.local.worker import main; main()"
)
GREETING = b"dstack worker\n"
"""What a worker writes before its first reply. Whatever precedes it was printed at start-up."""

_idle: list[Process] = []
_idle_lock = threading.Lock()


class ProcessLost(RuntimeError):
    """A worker process ended while it owed an answer."""


class Process:
    """One worker process. It is started by the first request, and again after a loss."""

    def __init__(self, variables: dict[str, str] | None = None) -> None:
        """The process has the caller's environment, but for `variables`."""
        self._variables = variables or {}
        self.warm = False
        """Whether the process is running and has done its imports."""
        self.lock = threading.RLock()
        """Held for a request and its answer."""
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        """The process's id, once it has been started."""
        child = self._child
        return None if child is None else child.pid

    def prepare(self, folders: list[str], jobs: list[bytes], idle_seconds: float) -> None:
        """Get the process ready for a run, replacing it if it has ended or its code is stale."""
        path, environ = [*map(str, sys.path)], {**os.environ, **self._variables}
        arguments = (folders, path, os.getcwd(), environ, jobs, idle_seconds)
        with self.lock:
            with suppress(ProcessLost):
                if self.warm and self.ask("prepare", *arguments):
                    return
            self.end()
            try:
                child = self._child = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *path],
                    env=environ,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    # Ctrl-C reaches the caller alone, which then ends the fits.
                    start_new_session=True,
                )
            except OSError as error:
                raise ProcessLost(f"a worker process could not be started ({error})") from error
            threading.Thread(target=_kill_leftovers, args=[child], daemon=True).start()
            assert child.stdout is not None
            for line in child.stdout:
                if line.endswith(GREETING):
                    break
            self.ask("prepare", *arguments)
            self.warm = True

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker and wait for its answer."""
        with self.lock:
            child = self._child
            if child is None or child.stdin is None or child.stdout is None:
                raise ProcessLost("its process had ended")
            try:
                pickle.dump((method, arguments), child.stdin, protocol=5)
                child.stdin.flush()
                reply = pickle.load(child.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                self.end()
                raise ProcessLost(_describe_end(child.returncode)) from None
        answer = serialize.unpack(serialize.Serialized(reply, []))
        if isinstance(answer, serialize.Unportable):
            raise answer
        return answer

    def kill(self) -> None:
        """End the process, and whatever it started, at once. Any thread may call this."""
        self.warm = False
        child = self._child
        if child is not None and child.returncode is None:
            _kill_group(child)

    def end(self) -> None:
        """Kill the process and wait for it. No request may be under way on another thread."""
        self.kill()
        child, self._child = self._child, None
        if child is not None:
            with suppress(OSError), child:
                pass


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL) if os.name == "posix" else child.kill()


def _kill_leftovers(child: subprocess.Popen[bytes]) -> None:
    """When the worker ends, end what it started. A model's forks would hold its pipes open."""
    child.wait()
    _kill_group(child)


def _describe_end(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"its process was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def borrow(count: int) -> list[Process]:
    """Take processes for a run: the warm ones first, then new ones."""
    with _idle_lock:
        _idle.sort(key=lambda process: not process.warm)
        taken, _idle[:] = _idle[:count], _idle[count:]
    return taken + [Process() for _ in range(count - len(taken))]


def give_back(processes: list[Process]) -> None:
    """Keep processes for the next run."""
    with _idle_lock:
        _idle[:0] = processes


@atexit.register
def _kill_idle() -> None:
    for process in _idle:
        process.kill()


if os.name == "posix":
    # A forked copy of the caller must not write into the original's pipes.
    os.register_at_fork(after_in_child=_idle.clear)
