"""Run jobs one by one in the calling thread, where a debugger can follow."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from dstack.engine.attempt import attempt
from dstack.engine.base import Run
from dstack.engine.job import Done, Job, Settings, Started
from dstack.engine.local.dask_tasks import DaskTasks
from dstack.engine.order import Order, Room
from dstack.engine.threads import limit_blas, worker_threads
from dstack.engine.warnings import restoring_filters


class CallerRun(Run):
    """A run in which each call of `wait` runs one job, whatever its timeout."""

    def __init__(self, settings: Settings, order: Order, *, one_thread: bool) -> None:
        super().__init__(settings, order)
        self._one_thread = one_thread
        self._tasks = DaskTasks(self._cleanup)
        self._values: dict[str, Any] = {}

    @property
    def slots(self) -> int:
        return 1

    def _prepare(self, jobs: list[Job]) -> None:
        self._tasks.add(jobs)

    def _advance(self, seconds: float) -> None:
        if (running := self._queue.take(Room(1, {"": 1}, 1), time.monotonic())) is None:
            return
        job, threads = running.job, 1 if self._one_thread else worker_threads()
        self._events.append(Started(job.key, running.since))
        values = [(self._values if key in self._values else self._inputs)[key] for key in job.needs]
        call = partial(attempt, job, values, "caller", threads, blas=self._one_thread)
        with restoring_filters(), limit_blas(None):
            outcome = self._tasks.execute(job.key, call)
        if isinstance(outcome, Done) and not job.gather:
            self._values[job.key], outcome = outcome.value, outcome.without_value()
        self._settle(outcome)

    def _can_stop(self, key: str) -> bool:
        return False

    def _abandon(self, key: str, *, stop: bool) -> None:
        self._tasks.drop(key)

    def _release(self, key: str) -> None:
        del self._values[key]
