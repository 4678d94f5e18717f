"""Call one job in this thread, and turn whatever happens into an outcome."""

from __future__ import annotations

import dataclasses
import threading
import time
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tblib import pickling_support

from dstack.engine import serialize
from dstack.engine import threads as thread_limits
from dstack.engine import warnings as job_warnings
from dstack.engine.job import Done, Failed, Job

CANCELLED: ContextVar[threading.Event] = ContextVar("cancelled")


def cancellation() -> threading.Event:
    """In an `in_caller` job of a cluster's run, return the event that its cancellation sets.

    Anywhere else the event is never set.
    """
    return CANCELLED.get(threading.Event())


def attempt(
    job: Job, values: Sequence[Any], worker: str, threads: int | None, *, blas: bool
) -> Done | Failed:
    """Call the job's body on `threads` threads. See `thread_limits.limit` for `blas`."""
    started, clock, cpu = time.time(), time.perf_counter(), time.process_time()
    try:
        with thread_limits.limit(threads, blas=blas), job_warnings.collecting() as raised:
            value = job.body(*values)
    except (Exception, SystemExit) as error:
        return Failed(job.key, error)
    seconds, cpu = time.perf_counter() - clock, time.process_time() - cpu if blas else 0.0
    return Done(job.key, value, started, seconds, worker, tuple(raised), cpu)


def portable(outcome: Done | Failed) -> Done | Failed:
    """Prepare an outcome for another process: a failure keeps its traceback and causes."""
    if isinstance(outcome, Done):
        return outcome
    error = outcome.error
    pickling_support.install(error)
    try:
        serialize.unpack(serialize.pack(error))
    except serialize.Unportable:
        # The exception holds something that cannot be pickled, so only its text is sent.
        as_text = RuntimeError("".join(traceback.format_exception(error)))
        return dataclasses.replace(outcome, error=as_text)
    return outcome
