"""Change process-wide state from calls that overlap on several threads, as in a server.

If each call saved and restored the state, the second would save the first one's change, and
restore it for good. `threads.limit_blas` solves the same problem for BLAS.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_Context = Callable[[], AbstractContextManager[Any]]
_SWITCH_SECONDS = 2e-4


def _shared_by_threads(context: _Context) -> _Context:
    """Return a version of `context` that the first caller enters and the last one leaves."""
    lock, entered, callers = threading.Lock(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal callers
        with lock:
            if not callers:
                entered.enter_context(context())
            callers += 1
        try:
            yield
        finally:
            with lock:
                callers -= 1
                if not callers:
                    entered.close()

    return shared


restoring_filters = _shared_by_threads(warnings.catch_warnings)
"""Undoes jobs' edits of the warning filters, which scikit-learn on two threads can leave behind."""


@_shared_by_threads
@contextmanager
def switching_often() -> Iterator[None]:
    """Make threads hand over the GIL more often.

    Otherwise a fit in the calling process delays, by 5 ms each, the steps that feed a worker.
    """
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
