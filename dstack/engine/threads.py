"""Hold a job to its share of the cores: BLAS, OpenMP and joblib."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from joblib.parallel import ThreadingBackend, parallel_config
from threadpoolctl import ThreadpoolController

from dstack.engine import warnings as job_warnings

_thread = threading.local()


class _Helpers(ThreadingBackend):
    """The threads that a model starts through joblib. Their warnings are the job's."""

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Any:
        return super().submit(job_warnings.carried(func), callback)


def current() -> int | None:
    """Return the threads that the running job may use; None if there is no limit."""
    return getattr(_thread, "threads", None)


@functools.lru_cache(maxsize=1)
def _controller(n_modules: int) -> ThreadpoolController:
    """Finding the native libraries takes milliseconds, and only an import can add one."""
    return ThreadpoolController()


def limit_native(threads: int, api: str) -> Any:
    """Return a context that limits "blas" (in the whole process) or "openmp" (in this thread)."""
    return _controller(len(sys.modules)).select(user_api=api).limit(limits=threads)


@contextmanager
def limit(threads: int | None, *, blas: bool) -> Iterator[None]:
    """Limit this thread's job. Ask for `blas` only where no other job runs in the process."""
    if threads is None:
        yield
        return
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "threads", current())
        _thread.threads = threads
        stack.enter_context(parallel_config(backend=_Helpers(), n_jobs=threads))
        stack.enter_context(limit_native(threads, "openmp"))
        if blas:
            stack.enter_context(limit_native(threads, "blas"))
        yield
