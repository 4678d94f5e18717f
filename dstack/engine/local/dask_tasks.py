"""Run local jobs as Dask tasks, and show a run to `dask.diagnostics` as one computation.

Dask's local scheduler takes a fixed graph and fixes its order at the start, while a run is live.
So, as on a cluster, Dask is given each task when its turn has come. The active callbacks, such as
`ProgressBar` and `Profiler`, are started once per run and see all its tasks in one state.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

from dstack.engine.job import Job

T = TypeVar("T")
# The places in Dask's tuple of callbacks.
_START, _START_STATE, _PRETASK, _POSTTASK, _FINISH = range(5)


class DaskTasks:
    """The tasks of one local run.

    Dask is imported on first use, as programs that only predict import this module too.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._lock = threading.Lock()
        self._callbacks: list[Any] = []
        self._graph: dict[str, Any] = {}
        stages = ("ready", "waiting", "running", "finished", "released")
        self._state: dict[str, Any] = {stage: set() for stage in stages}
        self._state |= {"dependencies": {}, "cache": {}}
        self._begun = False

    def add(self, jobs: Iterable[Job]) -> None:
        """Announce jobs to the callbacks that were active when the first were added."""
        from dask.callbacks import Callback, local_callbacks
        from dask.task_spec import Task, TaskRef

        first, self._begun = not self._begun, True
        if first and Callback.active:
            # As in any Dask computation, those nested in its tasks do not see the callbacks.
            self._callbacks = list(self._cleanup.enter_context(local_callbacks()))
        if not self._callbacks:
            return
        with self._lock:
            for job in jobs:
                self._graph[job.key] = Task(job.key, job.body, *map(TaskRef, job.needs))
                self._state["dependencies"][job.key] = set(job.needs)
                self._move(job.key, "waiting")
            if first:
                # A copy, since a callback such as Dask's cache rewrites the graph that it is given.
                self._call(_START, dict(self._graph))
                self._cleanup.push(self._finish)
                self._call(_START_STATE, self._graph, self._state)

    def execute(self, key: str, call: Callable[[], T]) -> T:
        """Return `call()`, computed as the task `key` in this thread."""
        from dask.local import get_sync
        from dask.task_spec import Task

        # The result stays out of Dask's state, which only the garbage collector would free.
        results: list[T] = []
        graph = {key: Task(key, lambda: results.append(call()))}
        callbacks = [(None, None, self._pretask, self._posttask, None)] if self._callbacks else []
        get_sync(graph, key, cache={}, callbacks=callbacks, get_id=threading.get_ident)
        return results.pop()

    def drop(self, key: str) -> None:
        """Stop counting on a task that has not finished."""
        with self._lock:
            self._state["waiting"].discard(key)
            self._state["running"].discard(key)

    def _pretask(self, key: str, *_: Any) -> None:
        with self._lock:
            self._move(key, "running")
            self._call(_PRETASK, key, self._graph, self._state)

    def _posttask(self, key: str, value: None, _graph: Any, _state: Any, worker: int) -> None:
        with self._lock:
            if key in self._state["running"]:
                self._move(key, "finished")
                self._call(_POSTTASK, key, value, self._graph, self._state, worker)

    def _finish(self, error: type[BaseException] | None, *_: Any) -> None:
        with self._lock:
            self._call(_FINISH, self._graph, self._state, error is not None)
            self._callbacks = []

    def _move(self, key: str, to: str) -> None:
        self._state[to].add(key)
        for stage in {"waiting", "running", "finished"} - {to}:
            self._state[stage].discard(key)

    def _call(self, place: int, *arguments: Any) -> None:
        for callback in self._callbacks:
            if callback[place] is not None:
                callback[place](*arguments)
