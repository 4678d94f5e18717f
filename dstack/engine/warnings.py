"""Collect the warnings of one thread, and raise them for the user.

`warnings.catch_warnings` swaps process-wide state, so jobs on several threads would take each
other's warnings. Instead one filter and one hook serve all threads, and act only in those that
are collecting.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dstack.data.messages import warn_user
from dstack.engine.job import Notice

_thread = threading.local()
_restoring_lock, _restoring, _restorers = threading.Lock(), ExitStack(), set[object]()


class _MatchesWhileCollecting(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_thread, "notices", None) is not None


class _AnyInAJob(Warning, metaclass=_MatchesWhileCollecting):
    """As a filter's category, matches every warning of a collecting thread and no other."""


class _Hook:
    def __init__(self, show: Callable[..., None]) -> None:
        self.show = show

    def __call__(self, message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        notices = getattr(_thread, "notices", None)
        if notices is None:
            self.show(message, category, *where, **more)
        else:
            notices[category, str(message)] = None


@contextmanager
def collecting() -> Iterator[dict[Notice, None]]:
    """Gather this thread's distinct warnings, in order, instead of showing them."""
    if not isinstance(warnings.showwarning, _Hook):
        warnings.showwarning = _Hook(warnings.showwarning)
    warnings.simplefilter("always", _AnyInAJob)
    outer = getattr(_thread, "notices", None)
    _thread.notices = {}
    try:
        yield _thread.notices
    finally:
        _thread.notices = outer


@contextmanager
def restoring_filters() -> Iterator[None]:
    """Undo jobs' edits of the warning filters, which scikit-learn on two threads can leave behind.

    Calls may overlap, as in a server. If each saved and restored the filters, the second would
    restore the first one's edits for good. So the first call saves them and the last restores them.
    """
    with _restoring_lock:
        if not _restorers:
            _restoring.enter_context(warnings.catch_warnings())
        _restorers.add(token := object())
    try:
        yield
    finally:
        with _restoring_lock:
            _restorers.remove(token)
            if not _restorers:
                _restoring.close()


def carried(function: Callable[[], Any]) -> Callable[[], Any]:
    """Return a call that, on whatever thread, adds its warnings to those of this one."""
    notices = getattr(_thread, "notices", None)

    def call() -> Any:
        _thread.notices = notices
        return function()

    return call


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning of any category at the line that called dstack."""
    try:
        warning = category(message)
    except TypeError:  # Some categories' constructors want more than a message.
        warning = UserWarning(message)
    warn_user(warning)
