"""Run a job in a child of the worker, where a crash harms nothing else and its cause is certain."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import psutil
from dask.utils import format_bytes

from dstack.engine.job import Done, Failed, Job, Plan
from dstack.engine.local.process import Process
from dstack.engine.local.shared_memory import Shared
from dstack.engine.local.slot import ProcessSlot, Workspace

# Long enough to catch the next job, which then need not wait for a child's imports.
_LINGER_SECONDS = 1.0
_WATCH_SECONDS = 0.05
_lingering: list[Process] = []


def attempt(job: Job, values: Sequence[Any], threads: int, limit: int | None) -> Done | Failed:
    """Return the job's outcome, with its value. The child may use `limit` bytes of memory."""
    job = dataclasses.replace(job, gather=True)
    try:
        child = _lingering.pop()
    except IndexError:
        child = Process()
    workspace = Workspace(Plan((job,), {}))
    over, exhausted = threading.Event(), threading.Event()
    try:
        with closing(ProcessSlot(child, workspace, None, stand_in=False)) as slot:
            slot.open()
            if limit:
                watched = (child, slot, limit, over, exhausted)
                threading.Thread(target=_watch, args=watched, daemon=True).start()
            outcome, _ = slot.perform(job, [Shared(value) for value in values], threads)
    finally:
        over.set()
        workspace.remove()
        _lingering.append(child)
        timer = threading.Timer(_LINGER_SECONDS, _dismiss, [child])
        timer.daemon = True
        timer.start()
    if limit and exhausted.is_set() and isinstance(outcome, Failed):
        message = f"The job needs more than its worker's memory limit of {format_bytes(limit)}."
        return Failed(job.key, MemoryError(message))
    return outcome


def _watch(
    child: Process, slot: ProcessSlot, limit: int, over: threading.Event, exhausted: threading.Event
) -> None:
    """Dask enforces a worker's memory limit on the worker's own process only."""
    while not over.wait(_WATCH_SECONDS):
        with suppress(psutil.Error):
            if child.pid and psutil.Process(child.pid).memory_info().rss > limit:
                exhausted.set()
                slot.close()
                return


def _dismiss(child: Process) -> None:
    with suppress(ValueError):
        _lingering.remove(child)
        child.end()
