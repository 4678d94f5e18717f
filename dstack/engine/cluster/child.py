"""Run a job in a child process of the worker.

There a crash harms nothing else and its cause is certain, and a cancelled job can be ended.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
from dask.utils import format_bytes

from dstack.engine.job import Done, Failed, Job
from dstack.engine.local import process
from dstack.engine.local.shared_memory import Folder, Shared
from dstack.engine.local.slot import Assignment, ProcessSlot
from dstack.engine.serialize import Samples

# An idle child lives this long, so that the next job need not wait for new imports.
_IDLE_SECONDS = 10.0
_WATCH_SECONDS = 0.05
_folders: weakref.WeakValueDictionary[None, Folder] = weakref.WeakValueDictionary()
"""The worker's one folder, for as long as a job or a stored value refers to it."""


@contextmanager
def starting(count: int, samples: Samples) -> Iterator[None]:
    """By the end of the block, have this many idle children that have loaded the samples."""
    with _children(count, samples) as children, ThreadPoolExecutor() as pool:
        for _, slot in children:
            pool.submit(slot.start)
        yield


def attempt(
    job: Job, needs: list[Shared], threads: int, limit: int | None, cancelled: Callable[[], bool]
) -> Done | Failed | None:
    """Return the job's outcome, with its value; or None, having ended it, once it is `cancelled`.

    The child may use `limit` bytes of memory. Dask enforces that on the worker's own process only.
    """
    running = Assignment(dataclasses.replace(job, gather=True), needs, threads)
    over, exhausted = threading.Event(), threading.Event()

    def watch(child: process.Process) -> None:
        while not over.wait(_WATCH_SECONDS):
            with suppress(psutil.Error):
                if limit and child.pid and psutil.Process(child.pid).memory_info().rss > limit:
                    exhausted.set()
            if exhausted.is_set() or cancelled():
                running.abandon(stop=True)
                return

    with _children(1, Samples([job])) as [(child, slot)]:
        slot.start()
        threading.Thread(target=watch, args=[child], daemon=True).start()
        try:
            outcome, _ = slot.perform(running)
        finally:
            over.set()
    if isinstance(outcome, Done) or not running.abandoned:
        return outcome
    if limit and exhausted.is_set():
        message = f"The job needs more than its worker's memory limit of {format_bytes(limit)}."
        return Failed(job.key, MemoryError(message))
    return None


@contextmanager
def _children(count: int, samples: Samples) -> Iterator[list[tuple[process.Process, ProcessSlot]]]:
    folder = _folders.get(None) or _folders.setdefault(None, Folder())
    with ExitStack() as cleanup:
        children = process.borrow(count)
        cleanup.callback(process.give_back, children)
        slots = [
            ProcessSlot(each, folder, samples, idle_seconds=_IDLE_SECONDS) for each in children
        ]
        yield [
            (each, cleanup.enter_context(closing(s)))
            for each, s in zip(children, slots, strict=True)
        ]
