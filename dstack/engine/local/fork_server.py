"""On Linux, import the libraries once, in a server, and fork each worker from it.

A worker then starts in milliseconds, and shares the memory of the libraries with the others. The
caller itself cannot be forked: once OpenMP has run, a fork has the state of its threads without the
threads, and hangs. So the server runs no model, unpickles none, and imports no code of the user's.

The caller sends one message for each worker, with the worker's ends of three pipes: requests,
replies and status. On the last, the server writes the worker's id, and later its exit status.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress

# Importing these starts nothing that a fork would break. Any other is imported by each worker.
_FORK_SAFE = {"catboost", "dstack", "lightgbm", "numpy", "pandas", "scipy", "sklearn", "xgboost"}
_MESSAGE_BYTES = 1 << 17


class Fork:
    """A worker that the server has forked, with as much of `subprocess.Popen` as is needed."""

    def __init__(self, requests: int, replies: int, status: int) -> None:
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self.returncode: int | None = None
        self._status, self._lock = os.fdopen(status, "rb"), threading.Lock()
        self.pid = int(self._status.readline() or 0)
        """Zero if the server ended before it had forked."""

    def wait(self) -> int:
        """Return the exit status. A worker whose server is gone counts as hung up on."""
        with self._lock:
            if self.returncode is None:
                with self._status:
                    self.returncode = int(self._status.readline() or -signal.SIGHUP)
            return self.returncode


class ForkServer:
    """The caller's end of a server, which `command` starts."""

    def __init__(self, command: list[str], environ: dict[str, str]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                command,
                # Or OpenBLAS would start a thread per core in every worker. A job sets its own.
                env={**environ, "OPENBLAS_NUM_THREADS": "1"},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, daemon=True).start()
        self.has_forked = False

    @property
    def is_running(self) -> bool:
        """Whether the server has not ended."""
        return self._process.returncode is None

    def fork(self, modules: Iterable[str], idle_seconds: float) -> Fork:
        """Return a new worker, which has those of `modules` that the server may import."""
        safe = [name for name in modules if name.partition(".")[0] in _FORK_SAFE]
        message = json.dumps([[*map(str, sys.path)], safe, idle_seconds]).encode()
        requests, replies, status = os.pipe(), os.pipe(), os.pipe()
        theirs = [requests[0], replies[1], status[1]]
        # If the server has ended, the status pipe says so.
        with suppress(OSError):
            socket.send_fds(self._socket, [message], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        fork = Fork(requests[1], replies[0], status[0])
        if not fork.pid:
            with fork.stdin, fork.stdout:
                fork.wait()
            raise OSError(f"the process that forks them exited with status {self._process.wait()}")
        self.has_forked = True
        return fork

    def close(self) -> None:
        """Have the server end when its workers have."""
        self._socket.close()

    def kill(self) -> None:
        """End the server at once."""
        self.close()
        self._process.kill()


def serve() -> None:
    """Fork a worker for each message on standard input. This returns only in a worker."""
    with ExitStack() as cleanup:
        control = cleanup.enter_context(socket.socket(fileno=os.dup(0)))
        woken, wake = map(cleanup.enter_context, socket.socketpair())
        wake.setblocking(False)
        cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake.fileno()))
        cleanup.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, _ignore))
        statuses: dict[int, int] = {}
        sources, idle_seconds = [control, woken], None
        while statuses or control in sources:
            ready = select.select(sources, [], [], None if statuses else idle_seconds)[0]
            if woken in ready:
                woken.recv(_MESSAGE_BYTES)
                # A worker exits with status 0 when it has been idle for long. So has the server.
                if 0 in _report_ends(statuses) and not statuses:
                    break
            elif not ready:
                break
            elif not (request := socket.recv_fds(control, _MESSAGE_BYTES, 3))[0]:
                sources.remove(control)
            else:
                sys.path[:], modules, idle_seconds = json.loads(request[0])
                if _fork(modules, request[1], statuses):
                    return
    os._exit(0)


def _ignore(*_: object) -> None:
    """Do nothing. Only a signal that has a handler ends a `select`."""


def _fork(modules: list[str], pipes: list[int], statuses: dict[int, int]) -> bool:
    """Fork a worker that has the first two pipes as standard input and output. True in it."""
    import numpy as np

    for name in modules:
        # The job that needs the module reports the fault.
        with suppress(Exception):
            importlib.import_module(name)
    # Collecting garbage writes to every object, which would give each worker a copy of it.
    gc.freeze()
    pid = os.fork()
    # Both sides put the worker in a process group of its own, as either may run first.
    with suppress(ProcessLookupError):
        os.setpgid(pid, pid)
    requests, replies, status = pipes
    if pid:
        statuses[pid] = status
        _tell(status, pid)
    else:
        os.dup2(requests, 0)
        os.dup2(replies, 1)
        # Unseeded models would otherwise draw the same numbers in every worker.
        np.random.seed()
    for descriptor in (requests, replies) if pid else (*pipes, *statuses.values()):
        os.close(descriptor)
    return not pid


def _report_ends(statuses: dict[int, int]) -> list[int]:
    """Tell the caller of the workers that have ended, and return their exit statuses."""
    codes = []
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            codes.append(os.waitstatus_to_exitcode(status))
            _tell(statuses[pid], codes[-1])
            os.close(statuses.pop(pid))
    return codes


def _tell(pipe: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(pipe, b"%d\n" % number)
