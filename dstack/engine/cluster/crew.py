"""Keep track of the cluster's workers: which are there, which may be used, and which are free.

A worker gets jobs only after a small task has shown that it has the packages they need. That
task needs a thread like any other, so a worker that is busy for someone else is not waited on.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distributed import Future, KilledWorker

from dstack.engine.cluster import deadlock, packages
from dstack.engine.cluster.link import Link, timeout
from dstack.engine.job import MAX_ATTEMPTS, Plan
from dstack.engine.warnings import warn

# The scheduler's answer grows with the cluster, so a large one is asked less often.
_POLL_SECONDS, _POLL_SECONDS_PER_WORKER = 0.1, 0.01
# How long the first jobs wait for the checks of the other workers, once one has passed.
_GRACE_SECONDS = 2.0
# The longest time between a worker's heartbeats, and so the age of what is known of it.
_HEARTBEAT_SECONDS = 5.0


@dataclass(eq=False)
class Worker:
    """One worker process."""

    address: str
    threads: int
    busy: int = 0
    """The threads that this run's jobs hold."""
    check: Future | None = None
    """The check that it has yet to answer."""
    problem: str | None = None
    """What is wrong with its packages."""
    stalled_since: float | None = None
    """Since when Dask has had it paused, with no task running whose end could free its memory."""
    freed_at: float = -math.inf
    """When it was last freed from a deadlock."""
    proven: bool = False
    """Whether it has ended a job of this run, and so has the inputs."""
    holds: set[str] = field(default_factory=set)
    """The jobs whose values it has."""

    @property
    def excuse(self) -> str | None:
        """Why the worker is of no use just now; None if it is of use."""
        worker = f"The worker at {self.address}"
        if self.stalled_since is not None:
            return f"{worker} is paused, as happens when its memory is nearly full."
        if self.check and not self.busy:
            return f"{worker} is busy with other tasks, or with fits that were abandoned."
        return self.problem

    @property
    def free(self) -> int:
        """The threads that can take a job now."""
        return 0 if self.check or self.excuse else self.threads - self.busy


class Crew:
    """The workers of one run."""

    def __init__(self, link: Link, plan: Plan, on_loss: Callable[[Worker], None]) -> None:
        self.workers: dict[str, Worker] = {}
        self._link, self._on_loss = link, on_loss
        self._survey = (packages.survey, packages.versions(), packages.samples(plan))
        self._opens_at: float | None = None
        """When jobs may start at the latest; None until a worker has passed its check."""
        self._open = False
        self._next_poll = 0.0
        self._deserted_since = time.monotonic()
        self._most_workers = self._losses = 0

    @property
    def threads(self) -> int:
        """The number of jobs that can run at once."""
        return sum(worker.threads for worker in self.workers.values() if not worker.excuse)

    def free(self) -> list[Worker]:
        """Return the workers that can take a job now."""
        if not self._open and self._opens_at is not None:
            checked = not any(worker.check for worker in self.workers.values())
            self._open = checked or time.monotonic() >= self._opens_at
        return [worker for worker in self.workers.values() if worker.free and self._open]

    def poll(self) -> None:
        """Ask who is there, if that is due. The answer is also the scheduler's sign of life."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = math.inf
            self._link.describe(self._count)

    def deserted(self) -> TimeoutError | None:
        """Return an error if there has been no usable worker for too long."""
        if self.threads:
            self._deserted_since = time.monotonic()
            return None
        seconds = timeout("worker-timeout")
        if time.monotonic() - self._deserted_since <= seconds:
            return None
        error = TimeoutError(
            f"The Dask scheduler at {self._link.address} has had no usable worker for"
            f" {seconds:g} s. Start some with `dask worker {self._link.address}`, or wait longer"
            " with dask.config.set({'dstack.worker-timeout': '1h'})."
        )
        for worker in self.workers.values():
            error.add_note(str(worker.excuse))
        return error

    def check(self, worker: Worker) -> None:
        """Give the worker no more jobs until it has run the check."""
        worker.check = self._link.submit(("check", "packages"), self._survey, worker.address)
        self._link.fetch(worker.check, functools.partial(self._judge, worker))

    def lose(self, worker: Worker) -> None:
        """Forget a worker. If its address is still in use, that is by a new one."""
        if self.workers.get(worker.address) is not worker:
            return
        del self.workers[worker.address]
        if worker.check:
            self._link.release(worker.check)
        self._on_loss(worker)
        self._losses += 1
        # Nannies would restart for ever the workers that the check itself kills.
        if self._opens_at is None and self._losses >= MAX_ATTEMPTS * self._most_workers:
            raise RuntimeError(
                f"{self._losses} workers were lost, last {worker.address}, and none has got as far"
                " as importing the models. The workers' logs tell why; often they have too little"
                " memory."
            )

    def _count(self, identity: dict[str, Any]) -> None:
        now, present = time.monotonic(), identity["workers"]
        self._next_poll = now + max(_POLL_SECONDS, _POLL_SECONDS_PER_WORKER * len(present))
        self._most_workers = max(self._most_workers, len(present))
        # Whatever waits on a worker that stays paused has to go to the others.
        long_ago = now - timeout("worker-timeout") if self.threads else -math.inf
        for worker in list(self.workers.values()):
            if worker.address not in present or (worker.stalled_since or now) < long_ago:
                self.lose(worker)
        for address, facts in present.items():
            if address not in self.workers:
                self.workers[address] = Worker(address, facts["nthreads"])
                self.check(self.workers[address])
            worker = self.workers[address]
            worker.stalled_since = (worker.stalled_since or now) if _is_stalled(facts) else None
            if deadlock.is_deadlocked(facts) and now > worker.freed_at + _HEARTBEAT_SECONDS:
                worker.freed_at = now
                deadlock.free(self._link, address)

    def _judge(self, worker: Worker, answer: Any) -> None:
        if isinstance(answer, KilledWorker):
            self.lose(worker)
            return
        assert worker.check is not None
        self._link.release(worker.check)
        worker.check = None
        worker.problem = packages.problem(worker.address, answer)
        if worker.problem is None:
            self._opens_at = self._opens_at or time.monotonic() + _GRACE_SECONDS
        elif self._open:
            # Hours of work are not thrown away for a latecomer.
            warn(f"{worker.problem} It gets no fits.", RuntimeWarning)
        else:
            raise ImportError(worker.problem)


def _is_stalled(facts: dict[str, Any]) -> bool:
    tasks = facts["metrics"].get("task_counts", {})
    # A cancelled task has a state of its own, though it still runs.
    working = tasks.get("executing") or tasks.get("cancelled")
    return facts["status"] not in ("init", "running") and not working
