"""The state of a distributed fit on one worker, by which the client watches it and stops it.

Dask cannot cancel a task that is running, and a booster's workers wait for each other on sockets
of their own. Left alone, a fit that is no longer wanted, or that has lost a worker, would hold a
thread of every other worker, perhaps for ever.
"""

from __future__ import annotations

import gc
import math
import os
import socket
import stat
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
from distributed import get_worker

from dstack.cache.own_code import OwnCode
from dstack.partitioned.callers_code import verify
from dstack.plan.probe import Probe

# If the client is lost between `pause` and `stop_at`, the fit goes on after this long.
_PAUSE_SECONDS = 30


@dataclass
class _Fit:
    older_sockets: set[tuple[int, int]]
    reads: int = 0
    rounds: int = 0
    last_round: float = math.inf
    paused: bool = False
    changed: threading.Condition = field(default_factory=threading.Condition)


_fits: dict[str, _Fit] = {}


class ThreadPerTask(Executor):
    """LightGBM keeps its connections per thread, and after an error does not let go of them.

    Peers would go on waiting for that thread, and a later plain fit on it would look for them.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def call() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=call, name="dstack-booster", daemon=True).start()
        return future


def begin(token: str, code: OwnCode | None, probe: Probe | None) -> tuple[int, int | None]:
    """Check the user's code, and set up a fit and an executor named `token`.

    Return the worker's threads and its memory limit.
    """
    if code is not None:
        code.check()
        verify(probe)
    _disarm_old_boosters()
    worker = get_worker()
    worker.executors[token] = ThreadPerTask()
    _fits[token] = _Fit(_connections())
    return worker.state.nthreads, worker.memory_manager.memory_limit


def _disarm_old_boosters() -> None:
    """Make the LightGBM boosters that failed fits have left behind forget their connections.

    When such a booster is collected, it closes the connections of whichever thread collects it.
    That would be the next fit's. This thread has none to lose.
    """
    if (booster := getattr(sys.modules.get("lightgbm"), "Booster", None)) is not None:
        for each in gc.get_objects():
            if type(each) is booster:
                each.free_network()


def end(token: str, dask_worker: Any) -> None:
    """Forget a fit."""
    dask_worker.executors.pop(token, None)
    _fits.pop(token, None)


def count_read(token: str) -> None:
    """Note that a partition has been read. Raise if the fit is no longer wanted."""
    _fits[token].reads += 1


def count_round(token: str) -> bool:
    """Note that a round of boosting has ended. Return whether it is to be the last."""
    if (fit := _fits.get(token)) is None:
        return True
    with fit.changed:
        fit.changed.wait_for(lambda: not fit.paused, _PAUSE_SECONDS)
        fit.paused, fit.rounds = False, fit.rounds + 1
        return fit.rounds >= fit.last_round


def progress(token: str) -> int | None:
    """Return a count that grows while the fit advances; None if this process never began it."""
    return fit.reads + fit.rounds if (fit := _fits.get(token)) else None


def pause(token: str) -> int:
    """Let no further round be counted until `stop_at`. Return the rounds so far.

    All the workers have to stop after the same round, or some would wait for the others.
    """
    with (fit := _fits[token]).changed:
        fit.paused = True
        return fit.rounds


def stop_at(token: str, last_round: int) -> None:
    """End the fit after this round."""
    with (fit := _fits[token]).changed:
        fit.last_round, fit.paused = last_round, False
        fit.changed.notify_all()


def disconnect(token: str, hosts: Collection[str]) -> None:
    """Make LightGBM's reads from its peers fail.

    It takes the end of a connection for a read of no bytes, and reads again, for ever. It does
    not tell its sockets, so they are found as those that native code has connected, since the fit
    began, to one of `hosts` or to a peer that is gone.

    No supported way frees the thread. LightGBM's `time_out` ends only a read that blocks,
    `free_network` closes only the calling thread's connections, and callbacks run only between
    rounds. Dask can restart a worker only under a nanny, and that loses the user's data on it.
    """
    candidates = _connections() - _fits[token].older_sockets
    pythons = {each.fileno() for each in gc.get_objects() if issubclass(type(each), socket.socket)}
    for descriptor in {descriptor for descriptor, _ in candidates} - pythons:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
            peer = None
            with suppress(OSError):
                peer = link.getpeername()[0]
            if peer is None or peer in hosts:
                # The number stays in use, as LightGBM will close it.
                with socket.socket() as unconnected:
                    os.dup2(unconnected.fileno(), descriptor)
                link.shutdown(socket.SHUT_RDWR)


def _connections() -> set[tuple[int, int]]:
    """Return the descriptor and the inode of each TCP socket that is not listening.

    Unlike psutil, this finds those that have been reset. It finds none on Windows.
    """
    found = set()
    # macOS does not answer SO_ACCEPTCONN, so psutil is asked which sockets listen.
    known = psutil.Process().net_connections("tcp4")
    listening = {each.fd for each in known if each.status == psutil.CONN_LISTEN}
    for name in os.listdir("/dev/fd") if os.name == "posix" else ():
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                with socket.socket(fileno=os.dup(int(name))) as each:
                    tcp = (each.family, each.type) == (socket.AF_INET, socket.SOCK_STREAM)
                    if tcp and int(name) not in listening:
                        found.add((int(name), status.st_ino))
    return found
