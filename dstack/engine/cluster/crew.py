"""Keep track of the cluster's workers: which are there, which may be used, and which are free.

A worker gets jobs only after a small task has shown that it has the packages they need. That
task needs a thread like any other, so a worker that is busy for someone else is not waited on.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.metadata
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import sklearn
from distributed import Future, KilledWorker

from dstack.engine import parcel
from dstack.engine.cluster.link import Link, call, timeout
from dstack.engine.job import Plan

_POLL_SECONDS = 0.1
# How long the first jobs wait for the checks of the other workers, once one has passed.
_GRACE_SECONDS = 2.0
# Pickles of these are valid only in the release that made them.
_SAME_VERSION = ("dstack", sklearn.__name__)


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
    proven: bool = False
    """Whether it has ended a job of this run, and so has the inputs."""
    holds: set[str] = field(default_factory=set)
    """The jobs whose values it has."""

    @property
    def free(self) -> int:
        """The threads that can take a job now."""
        return 0 if self.check or self.problem else self.threads - self.busy


class Crew:
    """The workers of one run."""

    def __init__(self, link: Link, plan: Plan, on_loss: Callable[[Worker], None]) -> None:
        self.workers: dict[str, Worker] = {}
        self._link, self._on_loss = link, on_loss
        self._samples = []
        for job in {job.group: job for job in plan.jobs}.values():
            with suppress(parcel.Unportable):
                self._samples.append(parcel.pack(job, whole=True).data)
        self._opens_at: float | None = None
        self._open = False
        self._next_poll = 0.0
        self._deserted_since = time.monotonic()

    @property
    def threads(self) -> int:
        """The number of jobs that can run at once."""
        return sum(worker.threads for worker in self.workers.values() if not worker.problem)

    def free(self) -> list[Worker]:
        """Return the workers that can take a job now."""
        if not self._open and self._opens_at is not None:
            checked = not any(worker.check for worker in self.workers.values())
            self._open = checked or time.monotonic() >= self._opens_at
        return [worker for worker in self.workers.values() if worker.free and self._open]

    def poll(self) -> None:
        """Ask who is there, if that is due. The answer is also the scheduler's sign of life."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = float("inf")
            seconds = timeout("scheduler-timeout")
            self._link.ask(lambda client: asyncio.wait_for(client.nthreads(), seconds), self._count)

    def deserted(self) -> TimeoutError | None:
        """Return an error if there has been no usable worker for too long."""
        if self.threads:
            self._deserted_since = time.monotonic()
        seconds = timeout("worker-timeout")
        if time.monotonic() - self._deserted_since <= seconds:
            return None
        error = TimeoutError(
            f"The Dask scheduler at {self._link.address} has had no usable worker for"
            f" {seconds:g} s. Start some with `dask worker {self._link.address}`, or wait longer"
            " with dask.config.set({'dstack.worker-timeout': '1h'})."
        )
        for worker in self.workers.values():
            error.add_note(str(worker.problem))
        return error

    def check(self, worker: Worker) -> None:
        """Give the worker no more jobs until it has run the check."""
        task = (call, "survey", _SAME_VERSION, self._samples)
        worker.check = self._link.submit(("check", "packages"), task, workers=[worker.address])
        self._link.fetch(worker.check, functools.partial(self._judge, worker))

    def lose(self, worker: Worker) -> None:
        """Forget a worker. If its address is still in use, that is by a new one."""
        if self.workers.get(worker.address) is worker:
            del self.workers[worker.address]
            if worker.check:
                self._link.release(worker.check)
            self._on_loss(worker)

    def _count(self, answer: dict[str, int] | BaseException) -> None:
        if isinstance(answer, TimeoutError):
            seconds = timeout("scheduler-timeout")
            raise self._link.lost(f"it has not answered for {seconds:g} s")
        if isinstance(answer, BaseException):
            raise self._link.lost("the connection was closed") from answer
        self._next_poll = time.monotonic() + _POLL_SECONDS
        for address in self.workers.keys() - answer.keys():
            self.lose(self.workers[address])
        for address, threads in answer.items():
            if address not in self.workers:
                self.workers[address] = Worker(address, threads)
                self.check(self.workers[address])

    def _judge(self, worker: Worker, answer: Any) -> None:
        if isinstance(answer, KilledWorker):
            self.lose(worker)
            return
        assert worker.check is not None
        self._link.release(worker.check)
        worker.check = None
        worker.problem = _problem(worker.address, answer)
        if worker.problem is None:
            self._opens_at = self._opens_at or time.monotonic() + _GRACE_SECONDS
        elif self._open:
            # Hours of work are not thrown away for a latecomer.
            warnings.warn(f"{worker.problem} It gets no fits.", RuntimeWarning, stacklevel=2)
        else:
            raise ImportError(worker.problem)


def _problem(address: str, answer: dict[str, str | None] | BaseException) -> str | None:
    remedy = "Install the same packages on the client and on every worker."
    if isinstance(answer, ModuleNotFoundError) and answer.name:
        answer = {answer.name.partition(".")[0]: None}
    if isinstance(answer, BaseException):
        return f"The worker at {address} cannot import dstack: {answer!r}. {remedy}"
    for module, theirs in answer.items():
        ours = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "it")
        if theirs != ours:
            name = _distribution(module)
            state = f"lacks {name}" if theirs is None else f"has {name} {theirs}"
            return f"The worker at {address} {state}; this client has {ours}. {remedy}"
    return None


def _distribution(module: str) -> str:
    """Return the name under which a module is installed."""
    if module == "dstack":
        # An editable install does not list its modules, and "dstack" is another project's name.
        return "dask-stacking"
    return importlib.metadata.packages_distributions().get(module, [module])[0]
