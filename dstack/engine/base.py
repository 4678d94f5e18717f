"""The interface of a live run, and the part of it that all schedulers share."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from dstack.engine.job import Done, Event, Failed, Job, Plan, Settings
from dstack.engine.job_queue import JobQueue
from dstack.engine.order import Order

# Waiting in short steps lets Ctrl-C in on every platform.
_STEP_SECONDS = 0.2


class Run(ABC):
    """Jobs that can be added, cancelled and reordered while others run.

    Use it in a `with` statement, from one thread. Leaving the block cancels everything,
    and waits for the jobs on this process's threads, which cannot be stopped.
    """

    restart_seconds = 0.0
    """About what it takes to replace the process of a job that is stopped."""

    def __init__(self, settings: Settings, order: Order) -> None:
        self._settings = settings
        self._queue = JobQueue(order)
        self._inputs: dict[str, Any] = {}
        self._events: list[Event] = []
        self._lock = threading.RLock()
        """Guards the run's state, where other threads take jobs."""
        self._cleanup = ExitStack()
        self.meanwhile: Callable[[Event], None] | None = None
        """If set, another thread passes it the events while `wait` is itself running a job."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    @property
    def finished(self) -> bool:
        """Whether no job is open and `wait` has returned every event."""
        with self._lock:
            return not (self._queue or self._events)

    @property
    @abstractmethod
    def slots(self) -> int:
        """The number of jobs that can run at once, as far as is known; at least one."""

    def add(self, plan: Plan) -> None:
        """Add jobs and inputs. New jobs may need earlier inputs.

        An input with a known key is ignored, and so is a job with the key of one that is open or
        whose value is still held. Any other key may be used again.
        """
        with self._lock:
            inputs = {key: value for key, value in plan.inputs.items() if key not in self._inputs}
            jobs: dict[str, Job] = {}
            for job in plan.jobs:
                for key in job.needs:
                    if not any(key in known for known in (inputs, self._inputs, jobs, self._queue)):
                        raise ValueError(
                            f"The job {job.key!r} needs {key!r}, which is not an input or a job."
                        )
                if job.key not in self._queue:
                    jobs[job.key] = job
            self._inputs |= inputs
            if jobs:
                self._prepare(list(jobs.values()))
                self._queue.add(jobs.values())

    def cancel(self, keys: Iterable[str], stop: bool = True) -> None:
        """End jobs with no further event. Unknown keys are ignored.

        The jobs that need them go too, as do the producers that nothing else needs. With `stop`, a
        running job's process is ended, if it has its own. Otherwise the job finishes and its
        result is ignored, which saves starting a new process.
        """
        with self._lock:
            keys = set(keys)
            self._queue.cancel(keys)
            keys.update(self._drop_unwanted(stop=stop))
            self._events = [event for event in self._events if event.key not in keys]

    def prioritize(self, priorities: Mapping[str, float]) -> None:
        """Change the priorities of open jobs. A job that others need keeps the best of theirs."""
        with self._lock:
            self._queue.prioritize(priorities)

    def interrupt(self, keys: Iterable[str]) -> None:
        """End running jobs that have processes of their own, and make them ready again."""
        with self._lock:
            for key in keys:
                if self._can_stop(key):
                    self._abandon(key, stop=True)
                    self._queue.put_back(key, interrupted_at=time.monotonic())

    def wait(self, timeout: float | None = None) -> list[Event]:
        """Return the new events, waiting up to `timeout` seconds for one unless the run is over.

        Where the calling thread runs jobs, that takes as long as one job, whatever the timeout.
        """
        end = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            self._advance(min(_STEP_SECONDS, max(0.0, end - time.monotonic())))
            with self._lock:
                if self._events or not self._queue or time.monotonic() >= end:
                    events, self._events = self._events, []
                    return events

    def _settle(self, outcome: Done | Failed) -> None:
        """Record the outcome of a job that is no longer running."""
        self._events += self._queue.settle(outcome)
        self._drop_unwanted(stop=False)

    def _drop_unwanted(self, *, stop: bool) -> list[str]:
        """Let go of the jobs and values that are no longer wanted; return those jobs' keys."""
        closed = self._queue.closed()
        for key in closed:
            self._abandon(key, stop=stop)
        for key in self._queue.spent():
            self._release(key)
        return closed

    @abstractmethod
    def _prepare(self, jobs: list[Job]) -> None:
        """Start whatever these jobs, which are about to be queued, need to run."""

    @abstractmethod
    def _advance(self, seconds: float) -> None:
        """Make progress, or wait up to `seconds` for some. Return at once if there are events."""

    @abstractmethod
    def _can_stop(self, key: str) -> bool:
        """Whether the job is running, in a process that can be ended."""

    @abstractmethod
    def _abandon(self, key: str, *, stop: bool) -> None:
        """If the job is running, discard its outcome; with `stop`, end it if possible."""

    @abstractmethod
    def _release(self, key: str) -> None:
        """Free the value of a job that is not gathered."""
