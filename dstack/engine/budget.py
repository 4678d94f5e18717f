"""Hold a job to its share of the cores: BLAS, OpenMP, joblib and models' own `n_jobs`."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from joblib import parallel_config
from threadpoolctl import ThreadpoolController

_thread = threading.local()
_THREAD_PARAMETERS = ("n_jobs", "thread_count")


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
        stack.enter_context(parallel_config(backend="threading", n_jobs=threads))
        stack.enter_context(limit_native(threads, "openmp"))
        if blas:
            stack.enter_context(limit_native(threads, "blas"))
        yield


@contextmanager
def capped(estimator: Any) -> Iterator[None]:
    """Lower the thread parameters of `estimator` and its parts to the budget for a while."""
    threads = current()
    changed = [] if threads is None else list(_excess(estimator, threads))
    for owner, name, _ in changed:
        owner.set_params(**{name: threads})
    try:
        yield
    finally:
        for owner, name, value in changed:
            # CatBoost refuses any change once fitted; its predictions ignore this parameter.
            with suppress(Exception):
                owner.set_params(**{name: value})


def _excess(estimator: Any, threads: int) -> Iterator[tuple[Any, str, Any]]:
    parts = [estimator, *estimator.get_params(deep=True).values()]
    owners = {id(p): p for p in parts if hasattr(p, "get_params") and not isinstance(p, type)}
    for owner in owners.values():
        for name in _thread_parameters(type(owner)):
            value = owner.get_params(deep=False).get(name)
            if exceeds(owner, value, threads):
                yield owner, name, value


def exceeds(owner: Any, value: Any, threads: int) -> bool:
    """Whether a thread parameter of `owner` with this value may use more than `threads`."""
    if value is None:
        # scikit-learn's None follows joblib's configuration; to the boosters it means all cores.
        return not _follows_joblib(type(owner))
    return not 1 <= value <= threads


@functools.lru_cache(maxsize=256)
def _follows_joblib(kind: type) -> bool:
    return kind.__init__.__module__.startswith("sklearn.")  # type: ignore[misc]


@functools.lru_cache(maxsize=256)
def _thread_parameters(kind: type) -> tuple[str, ...]:
    """XGBoost's estimators declare `n_jobs` in a base class and take it through **kwargs."""
    declared: set[str] = set()
    for base in kind.__mro__[:-1]:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        declared.update(parameters)
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            break
    return tuple(name for name in _THREAD_PARAMETERS if name in declared)
