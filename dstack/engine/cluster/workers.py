"""Keep track of the cluster's workers: which are there, which may be used, and which are free.

A worker gets jobs only after a small task has shown that it has the packages they need. That
task needs a thread like any other, so a worker that is busy for someone else is not waited on.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distributed import Future, KilledWorker

from dstack.engine import serialize
from dstack.engine.cluster import packages, tasks, workarounds
from dstack.engine.cluster.connection import Connection, timeout
from dstack.engine.job import MAX_ATTEMPTS, Job
from dstack.engine.warnings import warn

# The scheduler's answer grows with the cluster, so a large one is asked less often.
_POLL_SECONDS, _POLL_SECONDS_PER_WORKER = 0.1, 0.01
# How long the first jobs wait for the checks of the other workers, once one has passed.
_GRACE_SECONDS = 2.0
# The longest time between a worker's heartbeats, and so the age of what is known of it.
_HEARTBEAT_SECONDS = 5.0

Resources = Mapping[str, float]


@dataclass(eq=False)
class Worker:
    """One worker process."""

    address: str
    threads: int
    resources: Resources
    busy: int = 0
    """The threads that this run's jobs hold."""
    held: list[Resources] = field(default_factory=list)
    needs_check: bool = True
    check: Future | None = None
    """The check that it has yet to answer."""
    passed: bool = False
    """Whether it has passed a check."""
    problem: str | None = None
    """What is wrong with its packages."""
    stalled_since: float | None = None
    freed_at: float = -math.inf
    """When it was last freed from a deadlock."""
    has_inputs: bool = False
    """Whether it has ended a job of this run, and so has the inputs."""
    holds: set[str] = field(default_factory=set)
    """The jobs whose values it has."""

    @property
    def unusable(self) -> str | None:
        """Why the worker cannot be used now; None if it can."""
        worker = f"The worker at {self.address}"
        if self.stalled_since is not None:
            return f"{worker} is paused, as happens when its memory is nearly full."
        if (self.check or self.needs_check) and not self.busy:
            return f"{worker} is busy with other tasks, or with fits that were abandoned."
        return self.problem

    @property
    def free(self) -> int:
        """The threads that can take a job now."""
        return 0 if self.check or self.needs_check or self.unusable else self.threads - self.busy

    def declares(self, wanted: Resources) -> bool:
        """Whether the worker has these resources, free or not."""
        return all(self.resources.get(name, 0) >= amount for name, amount in wanted.items())

    def has_free(self, wanted: Resources) -> bool:
        """Whether the worker has these resources beside those that the run's jobs hold."""
        return not wanted or self.declares(
            {name: math.fsum(each.get(name, 0) for each in (wanted, *self.held)) for name in wanted}
        )

    def occupy(self, threads: int, resources: Resources) -> None:
        """Note what a job holds."""
        self.busy += threads
        self.held.append(resources)

    def vacate(self, threads: int, resources: Resources) -> None:
        """Note that a job no longer holds it."""
        self.busy -= threads
        self.held.remove(resources)


class Workers:
    """The workers of one run. With `children`, their checks also start child processes."""

    def __init__(
        self, connection: Connection, on_loss: Callable[[Worker], None], *, children: bool
    ) -> None:
        self._workers: dict[str, Worker] = {}
        self._connection, self._on_loss, self._children = connection, on_loss, children
        self._versions: packages.Versions = {}
        self._samples = serialize.Samples()
        self._sampled: set[str | type] = set()
        """The cost classes, and the types of input, that have a sample."""
        self._warned: set[str] = set()
        self._wanted: dict[str, Job] = {}
        """The open jobs that name resources."""
        self._declared_at: dict[frozenset[tuple[str, float]], float] = {}
        """When some worker last had each combination of them."""
        self._start_by: float | None = None
        """When jobs may start at the latest; None until a worker has passed its check."""
        self._may_start = False
        self._next_poll = 0.0
        self._usable_at = math.inf
        """When a worker was last usable; at the earliest, when the scheduler first answered."""
        self._most_workers = self._losses = 0

    @property
    def all(self) -> Collection[Worker]:
        """The workers that the scheduler has, whether usable or not."""
        return self._workers.values()

    @property
    def threads(self) -> int:
        """The number of jobs that can run at once. A worker that is checked again still counts."""
        return sum(w.threads for w in self.all if not w.unusable or (w.passed and w.check))

    def expect(self, jobs: Collection[Job], inputs: Iterable[Any]) -> None:
        """Note what new jobs need. If that includes new libraries, check the workers again."""
        self._wanted |= {job.key: job for job in jobs if job.resources}
        kinds: dict[Any, Any] = {job.cost_class: job for job in jobs}
        kinds |= {type(value): type(value) for value in inputs if not isinstance(value, Future)}
        self._samples.add(sample for kind, sample in kinds.items() if kind not in self._sampled)
        self._sampled.update(kinds)
        used = packages.libraries_of(self._samples.modules)
        if libraries := [name for name in used if name not in self._versions]:
            self._versions = self._versions | {name: packages.version(name) for name in libraries}
            for worker in self.all:
                worker.needs_check = worker.problem is None

    def forget(self, key: str) -> None:
        """Note that a job has ended."""
        self._wanted.pop(key, None)

    def free(self) -> list[Worker]:
        """Return the workers that can take a job now."""
        if not self._may_start and self._start_by is not None:
            checked = not any(worker.check for worker in self.all)
            self._may_start = checked or time.monotonic() >= self._start_by
        return [worker for worker in self.all if worker.free and self._may_start]

    def poll(self, unstarted: int) -> None:
        """Start the checks that are due, and refresh the list of workers if that is due.

        The answer also shows that the scheduler is alive.
        """
        for worker in self.all:
            if worker.needs_check and not worker.check:
                self._check(worker, min(unstarted, worker.threads - worker.busy) * self._children)
        if time.monotonic() >= self._next_poll:
            self._next_poll = math.inf
            self._connection.describe(self._update)

    def timeout_error(self, *, waiting: bool) -> TimeoutError | None:
        """Return an error if jobs have been `waiting` too long with no usable worker."""
        if not waiting or any(not worker.unusable for worker in self.all):
            self._usable_at = time.monotonic()
            return None
        seconds, address = timeout("worker-timeout"), self._connection.address
        if time.monotonic() - self._usable_at <= seconds:
            return None
        error = TimeoutError(
            f"The Dask scheduler at {address} has had no usable worker for {seconds:g} s. Start"
            f" some with `dask worker {address}`, or wait longer with"
            " dask.config.set({'dstack.worker-timeout': '1h'})."
        )
        for worker in self.all:
            error.add_note(str(worker.unusable))
        return error

    def locate(self, futures: Mapping[str, Future]) -> None:
        """Learn which workers hold these values. That only guides placement, so it may fail."""

        def note(answer: Any) -> None:
            for key, future in () if isinstance(answer, BaseException) else futures.items():
                for address in self._workers.keys() & set(answer.get(future.key, ())):
                    self._workers[address].holds.add(key)

        self._connection.ask(lambda client: client.who_has(list(futures.values())), note)

    def lose(self, worker: Worker) -> None:
        """Forget a worker. If its address is still in use, that is by a new one."""
        if self._workers.get(worker.address) is not worker:
            return
        del self._workers[worker.address]
        if worker.check:
            self._connection.release(worker.check)
        self._on_loss(worker)
        self._losses += 1
        # Nannies would restart for ever the workers that the check itself kills.
        if self._start_by is None and self._losses >= MAX_ATTEMPTS * self._most_workers:
            raise RuntimeError(
                f"{self._losses} workers were lost, last {worker.address}, before any had finished"
                " importing the models. Their logs give the cause; often they have too little"
                " memory."
            )

    def _update(self, description: dict[str, Any]) -> None:
        now, present = time.monotonic(), description["workers"]
        self._usable_at = min(self._usable_at, now)
        self._next_poll = now + max(_POLL_SECONDS, _POLL_SECONDS_PER_WORKER * len(present))
        self._most_workers = max(self._most_workers, len(present))
        # Whatever waits on a worker that stays paused has to go to the others.
        long_ago = now - timeout("worker-timeout") if self.threads else -math.inf
        for worker in list(self.all):
            if worker.address not in present or (worker.stalled_since or now) < long_ago:
                self.lose(worker)
        for address, facts in present.items():
            if address not in self._workers:
                resources = facts.get("resources") or {}
                self._workers[address] = Worker(address, facts["nthreads"], resources)
            worker = self._workers[address]
            stalled = workarounds.is_stalled(facts)
            worker.stalled_since = (worker.stalled_since or now) if stalled else None
            if workarounds.is_deadlocked(facts) and now > worker.freed_at + _HEARTBEAT_SECONDS:
                worker.freed_at = now
                free = functools.partial(workarounds.end_deadlock, address, self._connection.run)
                self._connection.ask(free, lambda _: None)
        if present:
            self._check_resources(now)

    def _check_resources(self, now: float) -> None:
        """Refuse a job whose resources no worker has. A worker that had them may come back."""
        names = {frozenset(job.resources.items()): job.cost_class for job in self._wanted.values()}
        for wanted, name in names.items():
            if any(worker.declares(dict(wanted)) and not worker.problem for worker in self.all):
                self._declared_at[wanted] = now
            elif now - self._declared_at.get(wanted, -math.inf) > timeout("worker-timeout"):
                flags = ",".join(f"{what}={amount:g}" for what, amount in sorted(wanted))
                raise ValueError(
                    f"{name!r} needs the resources {flags}, which no worker has. Start one with"
                    f" `dask worker {self._connection.address} --resources {flags}`."
                )

    def _check(self, worker: Worker, children: int) -> None:
        call = (tasks.check, self._versions, self._samples.pickles, self._samples.modules, children)
        worker.needs_check = False
        worker.check = self._connection.submit(("check", "packages"), call, worker.address)
        self._connection.fetch(worker.check, functools.partial(self._end_check, worker))

    def _end_check(self, worker: Worker, answer: Any) -> None:
        if isinstance(answer, KilledWorker):
            self.lose(worker)
            return
        assert worker.check is not None
        self._connection.release(worker.check)
        worker.check = None
        worker.problem = packages.problem(worker.address, answer)
        if worker.problem is None:
            worker.passed = True
            self._start_by = self._start_by or time.monotonic() + _GRACE_SECONDS
            for message in set(packages.version_warnings(answer)) - self._warned:
                self._warned.add(message)
                warn(message, RuntimeWarning)
        elif self._may_start and not worker.passed:
            # A worker that joins late must not make a long fit fail.
            warn(f"{worker.problem} It gets no fits.", RuntimeWarning)
        else:
            raise ImportError(worker.problem)
