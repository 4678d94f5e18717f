"""Hold a job to its share of the cores: BLAS, OpenMP and joblib."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from joblib.parallel import ThreadingBackend, get_active_backend, parallel_config
from threadpoolctl import ThreadpoolController

from dstack.engine import warnings as job_warnings

_thread = threading.local()
_blas_lock = threading.Lock()
_blas_limits: dict[object, int | None] = {}
"""The limits in force, oldest first."""
_blas_defaults: dict[str, int] = {}
"""Each library's threads before the oldest limit."""


class _JobThreads(ThreadingBackend):
    """The threads that a model starts through joblib. Their warnings are the job's."""

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Any:
        return super().submit(job_warnings.carried(func), callback)


def current() -> int | None:
    """Return the threads that the running job may use; None if there is no limit."""
    return getattr(_thread, "threads", None)


def worker_threads() -> int | None:
    """Return the threads that the caller may use if it is itself a worker, else None."""
    if (threads := current()) is not None:
        return threads
    if get_active_backend()[0].nesting_level or _in_dask_worker():
        # joblib and Dask both tell a worker process its share through this variable.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return int(share) if share.isdigit() else 1
    return None


def _in_dask_worker() -> bool:
    # There is no worker unless distributed is imported, which is slow.
    if "distributed" in sys.modules:
        from distributed import get_worker

        with suppress(ValueError):
            return get_worker() is not None
    return False


@functools.lru_cache(maxsize=1)
def _libraries(n_modules: int) -> tuple[ThreadpoolController, list[Any]]:
    """Return the native libraries whose limits hold for one thread, and those for the process.

    Finding them takes milliseconds, and only an import can add one.
    """
    found = ThreadpoolController()
    per_thread = found.select(
        user_api="openmp", internal_api="mkl", filepath=_openblas_on_openmp(found)
    )
    rest = [each for each in found.lib_controllers if each not in per_thread.lib_controllers]
    return per_thread, rest


def _openblas_on_openmp(found: ThreadpoolController) -> list[str]:
    libraries = found.select(internal_api="openblas").lib_controllers
    return [each.filepath for each in libraries if each.threading_layer == "openmp"]


@contextmanager
def limit_blas(threads: int | None) -> Iterator[None]:
    """Limit BLAS in the whole process; with None, only undo what others do to it meanwhile.

    Calls may overlap in any order. The newest limit holds, and the last call to leave restores
    what the first one found.
    """
    token = object()
    try:
        with _blas_lock:
            _blas_limits[token] = threads
            _apply_blas_limit()
        with _libraries(len(sys.modules))[0].select(user_api="blas").limit(limits=threads):
            yield
    finally:
        with _blas_lock:
            del _blas_limits[token]
            _apply_blas_limit()
            if not _blas_limits:
                _blas_defaults.clear()


def _apply_blas_limit() -> None:
    newest = next(filter(None, reversed(_blas_limits.values())), None)
    for library in _libraries(len(sys.modules))[1]:
        found = library.num_threads
        default = _blas_defaults.setdefault(library.filepath, found)
        if found != (newest or default):
            library.set_num_threads(newest or default)
            if library.internal_api == "openblas":
                # threadpoolctl would from now on ignore all other threads, so none could undo this.
                library.clear_controlling_thread()


@contextmanager
def limit(threads: int | None, *, blas: bool) -> Iterator[None]:
    """Limit this thread's job. Ask for `blas` only where no other job runs in the process."""
    if threads is None:
        yield
        return
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "threads", current())
        _thread.threads = threads
        stack.enter_context(parallel_config(backend=_JobThreads(), n_jobs=threads))
        stack.enter_context(_libraries(len(sys.modules))[0].limit(limits=threads))
        if blas:
            stack.enter_context(limit_blas(threads))
        yield
