"""Hold a job to its share of the cores: BLAS, OpenMP, joblib and models' own `n_jobs`."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from joblib.parallel import ThreadingBackend, parallel_config
from threadpoolctl import ThreadpoolController

from dstack.engine import notices
from dstack.engine.parts import declared, parts
from dstack.engine.turns import TURN, needs_turn

_thread = threading.local()
_THREAD_PARAMETERS = {"n_jobs", "thread_count"}


class _Helpers(ThreadingBackend):
    """The threads that a model starts through joblib. Their warnings are the job's."""

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Any:
        return super().submit(notices.carried(func), callback)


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


@contextmanager
def capped(estimator: Any) -> Iterator[None]:
    """Lower the thread parameters of `estimator` and its parts to the budget, for one fit."""
    threads = current()
    with ExitStack() as stack:
        if threads is not None and needs_turn(estimator):
            threads = 1
            stack.enter_context(TURN)
            stack.enter_context(parallel_config(n_jobs=threads))
        for owner, name, value in [] if threads is None else list(_excess(estimator, threads)):
            owner.set_params(**{name: threads})
            stack.callback(_restore, owner, name, value)
        yield


def _restore(owner: Any, name: str, value: Any) -> None:
    # CatBoost refuses any change once fitted; its predictions ignore this parameter.
    with suppress(Exception):
        owner.set_params(**{name: value})


def lean(fitted: Any) -> Any:
    """Return a fitted model, or a shallow copy whose `n_jobs` is within the budget.

    Several threads may be predicting with the model, so `capped`, which edits it, will not do.
    """
    threads, changes = current(), {}
    if threads is None:
        return fitted
    state = getattr(fitted, "__dict__", {})
    if "n_jobs" in state and _exceeds(fitted, state["n_jobs"], threads):
        changes["n_jobs"] = threads
    if "estimator_" in state and (inner := lean(state["estimator_"])) is not state["estimator_"]:
        changes["estimator_"] = inner
    if not changes:
        return fitted
    twin = object.__new__(type(fitted))
    vars(twin).update(state, **changes)
    return twin


def _excess(estimator: Any, threads: int) -> Iterator[tuple[Any, str, Any]]:
    for _, owner, parameters in parts(estimator):
        for name in _THREAD_PARAMETERS & declared(owner):
            if _exceeds(owner, parameters.get(name), threads):
                yield owner, name, parameters.get(name)


def _exceeds(owner: Any, value: Any, threads: int) -> bool:
    """Whether a thread parameter of `owner` with this value may use more than `threads`."""
    if value is None:
        # scikit-learn's None follows joblib's configuration; to the boosters it means all cores.
        return not type(owner).__init__.__module__.startswith("sklearn.")
    return not 1 <= value <= threads
