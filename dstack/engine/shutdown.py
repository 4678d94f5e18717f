"""When the program ends, wait for the jobs that are still running on this process's threads.

A run abandons such jobs. Their threads are daemons, so Python would shut down under them, and one
that is inside C++ code, such as SciPy's or CatBoost's, then crashes a script that has succeeded.

They cannot be stopped sooner. An exception raised in them from outside also crashes: LightGBM can
free its memory twice, and XGBoost goes on after a callback that did not run.
"""

from __future__ import annotations

import atexit
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STEP_SECONDS = 0.5
_SILENT_SECONDS = 2.0
_WAIT_SECONDS = 60.0
# A process that uses less CPU time than this in a step is only sleeping or blocked.
_IDLE_CPU_SECONDS = _STEP_SECONDS / 100

_working: set[threading.Thread] = set()


@contextmanager
def awaited_at_exit() -> Iterator[None]:
    """If the program ends during the block, have it wait for this thread."""
    thread = threading.current_thread()
    _working.add(thread)
    try:
        yield
    finally:
        _working.discard(thread)


def forget_running_jobs() -> None:
    """Let the program end without waiting for the jobs that are running now."""
    _working.clear()


@atexit.register
def _await_jobs() -> None:
    threads = list(_working)
    # Python sets this when an exception ends the program, which then has no success to protect.
    failed = hasattr(sys, "last_value")
    with suppress(KeyboardInterrupt):
        if _wait(threads, _SILENT_SECONDS) or failed:
            return
        print(
            f"dstack is waiting up to {_WAIT_SECONDS:g} s for an abandoned fit to end."
            " Ctrl-C exits now.",
            file=sys.stderr,
        )
        _wait(threads, _WAIT_SECONDS)


def _wait(threads: list[threading.Thread], seconds: float) -> bool:
    """Wait about `seconds` for the threads to end. Return False if they are still computing."""
    end = time.monotonic() + seconds
    for thread in threads:
        while thread.is_alive():
            if time.monotonic() >= end:
                return False
            used = time.process_time()
            thread.join(_STEP_SECONDS)
            if thread.is_alive() and time.process_time() - used < _IDLE_CPU_SECONDS:
                return True
    return True
