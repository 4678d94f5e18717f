"""Start, reuse and end local worker processes.

Each has its own pair of pipes, unlike the members of a pool, so one can be ended or can crash
without harm to the others, and the job that it was running is known. On Linux they are forks of a
`fork_server`. Elsewhere each is a new interpreter, which takes a second or two to do its imports.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from dstack.engine import serialize
from dstack.engine.local.fork_server import Fork, ForkServer

FORKS = sys.platform == "linux"
RESTART_SECONDS = 0.2 if FORKS else 3.0
"""About what it takes to replace a worker, with the imports of the user's own modules."""
# Imports make no garbage, and looking for some takes a tenth of the start-up.
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; "
    "from dstack.engine.local import fork_server, worker; {}worker.main()"
)
GREETING = b"dstack worker\n"
"""What a worker writes before its first reply. Whatever precedes it was printed at start-up."""
IDLE_FOLDER = os.path.abspath(os.sep)
"""A worker's directory between runs. Windows cannot delete or rename a folder that it is in."""
_KILL_SECONDS = 2.0

_idle: list[Process] = []
_idle_lock = threading.Lock()
_servers: dict[object, ForkServer] = {}
"""At most one, by the `_environment` in which it was started."""

Child = subprocess.Popen[bytes] | Fork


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
        self.pid: int | None = None
        """The id that the worker reports. In a virtual environment on Windows, the child process
        is only a launcher, which starts the worker."""
        self._child: Child | None = None
        self._started_in: object = None

    def prepare(self, folders: list[str], samples: serialize.Samples, idle_seconds: float) -> None:
        """Get the process ready for a run, replacing it if it has ended or is out of date."""
        environment, environ = _environment(), {**os.environ, **self._variables}
        path = [*map(str, sys.path)]
        arguments = (folders, path, os.getcwd(), environ, samples.pickles, idle_seconds)
        with self.lock:
            with suppress(ProcessLost):
                is_current = self.warm and self._started_in == environment
                if is_current and self.ask("prepare", *arguments):
                    return
            self.end()
            try:
                forked = FORKS and not self._variables
                child = _fork(samples.modules, idle_seconds) if forked else _spawn(environ)
            except OSError as error:
                raise ProcessLost(f"a worker process could not be started ({error})") from error
            self._child, self._started_in = child, environment
            threading.Thread(target=self._await_end, args=[child], daemon=True).start()
            assert child.stdout is not None
            for line in child.stdout:
                if line.endswith(GREETING):
                    break
            self.pid = self.ask("pid")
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
                raise ProcessLost(_describe_end(child.wait())) from None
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
        child, self._child, self.pid = self._child, None, None
        if child is not None:
            for pipe in filter(None, (child.stdin, child.stdout)):
                with suppress(OSError):
                    pipe.close()
            child.wait()

    def _await_end(self, child: Child) -> None:
        """When the worker ends, end what it started. A model's forks would hold its pipes open."""
        child.wait()
        _kill_group(child)
        if self._child is child:
            self.warm = False


def _environment() -> object:
    """Return what a process inherits, and what libraries such as CUDA then read only once."""
    # pytest rewrites this variable for every test, and only pytest reads it.
    variables = frozenset(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")
    if sys.platform == "linux":
        return variables, frozenset(os.sched_getaffinity(0))
    return variables


def _command(before: str = "") -> list[str]:
    return [sys.executable, "-c", _PROGRAM.format(before), *map(os.path.abspath, sys.path)]


def _spawn(environ: dict[str, str]) -> Child:
    # In a group of its own, so that Ctrl-C reaches the caller alone, which then ends the fits.
    group: dict[str, Any]
    if sys.platform == "win32":
        group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        group = {"start_new_session": True}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        _command(), env=environ, cwd=IDLE_FOLDER, stdin=pipe, stdout=pipe, **group
    )


def _fork(modules: Iterable[str], idle_seconds: float) -> Child:
    with _idle_lock:
        server = _servers.get(environment := _environment())
        if server is None or not server.is_running:
            while _servers:
                _servers.popitem()[1].close()
            server = ForkServer(_command("fork_server.serve(); "), dict(os.environ))
            _servers[environment] = server
    return server.fork(modules, idle_seconds)


def _kill_group(child: Child) -> None:
    if sys.platform == "win32":
        _kill_tree(child)
    else:
        # macOS raises PermissionError for a group whose members have all ended.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def _kill_tree(child: Child) -> None:
    """Kill a process and its descendants, and wait until they have closed their files."""
    if child.returncode is not None:
        return
    with suppress(psutil.Error):
        root = psutil.Process(child.pid)
        members = [*root.children(recursive=True), root]
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        psutil.wait_procs(members, _KILL_SECONDS)


def _describe_end(code: int) -> str:
    if sys.platform != "win32" and code < 0:
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return f"its process was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
    # Windows documents the statuses of crashes in hexadecimal, such as 0xc0000005.
    return f"its process exited with status {code if code < 256 else hex(code)}"


def start_quickly() -> bool:
    """Whether workers would be ready in milliseconds, because the libraries are imported."""
    environment = _environment()
    with _idle_lock:
        if (server := _servers.get(environment)) is not None:
            return server.is_running and server.has_forked
        return any(process.warm and process._started_in == environment for process in _idle)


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
    for server in _servers.values():
        server.kill()


def _forget_all() -> None:
    """In a forked copy of the caller, let go of the original's pipes."""
    global _idle_lock
    _idle_lock = threading.Lock()
    _idle.clear()
    while _servers:
        _servers.popitem()[1].close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_all)
