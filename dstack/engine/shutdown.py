"""Stop the jobs that are still running on this process's threads when the program ends.

A run abandons such jobs, because nothing can end them safely while the program goes on. Their
threads are daemons, so Python shuts down without waiting for them. One that is then inside C++
code, such as SciPy's or CatBoost's, crashes the process, even after a script has succeeded.
"""

from __future__ import annotations

import atexit
import ctypes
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
def stopped_at_exit() -> Iterator[None]:
    """If the program ends during the block, raise `SystemExit` in it and wait for its thread."""
    thread = threading.current_thread()
    _working.add(thread)
    try:
        yield
    finally:
        _working.discard(thread)


@atexit.register
def _stop_jobs() -> None:
    threads = list(_working)
    # Python keeps the exception that ended the program here.
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    with suppress(KeyboardInterrupt):
        if _stop(threads, _STEP_SECONDS if interrupted else _SILENT_SECONDS) or interrupted:
            return
        print(
            f"dstack is waiting up to {_WAIT_SECONDS:g} s for an abandoned fit to stop."
            " Ctrl-C exits now.",
            file=sys.stderr,
        )
        _stop(threads, _WAIT_SECONDS)


def _stop(threads: list[threading.Thread], seconds: float) -> bool:
    """Try for about `seconds` to end the threads. Return False if they are still computing."""
    end = time.monotonic() + seconds
    while alive := [thread for thread in threads if thread.is_alive()]:
        if time.monotonic() >= end:
            return False
        used = time.process_time()
        # The exception is raised at the thread's next Python instruction, so compiled code first
        # returns. It is sent again at each step, in case a model catches it.
        for thread in alive:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            )
        alive[0].join(_STEP_SECONDS)
        if alive[0].is_alive() and time.process_time() - used < _IDLE_CPU_SECONDS:
            break
    return True
