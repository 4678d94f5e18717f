"""Change process-wide state from calls that overlap on several threads, as in a server.

If each call saved and restored the state, the second would save the first one's change, and
restore it for good.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

Context = Callable[[], AbstractContextManager[Any]]


def shared_by_threads(context: Context) -> Context:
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
