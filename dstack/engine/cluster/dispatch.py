"""Keep one job in flight per worker thread, and start jobs again when their workers are lost.

A job is tied to its worker, so Dask never reruns it: a job that crashed one worker would crash
the next. Nobody knows why a worker died, so every job that was on it becomes a suspect, and runs
again in quarantine, as do the other jobs of its group until it is cleared.

A job that is not gathered is the exception, since Dask has to make its value again if that is
lost. It is free to move, and quarantines itself wherever it was not sent.
"""

from __future__ import annotations

import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from distributed import Future, KilledWorker

from dstack.engine import parcel
from dstack.engine.agenda import Agenda
from dstack.engine.cluster.backlog import Backlog
from dstack.engine.cluster.crew import Crew, Worker
from dstack.engine.cluster.inputs import Inputs
from dstack.engine.cluster.link import Link, call
from dstack.engine.job import MAX_ATTEMPTS, Done, Failed, Job, Outcome, Plan, Settings

_TICK_SECONDS = 0.05
# A job that has not started this long after it was sent is waiting behind someone else's task.
_STUCK_SECONDS = 2.0


@dataclass(eq=False)
class _Flight:
    """A job that has been submitted."""

    job: Job
    worker: Worker
    threads: int
    quarantined: bool
    task: Future
    report: Future
    """The future of the outcome: the task itself, if the job is gathered."""
    look_at: float = field(default_factory=lambda: time.monotonic() + _STUCK_SECONDS)


class Dispatch:
    """One run of a plan on a cluster."""

    def __init__(self, link: Link, plan: Plan, settings: Settings) -> None:
        self._link = link
        self._deadline = math.inf if settings.deadline is None else settings.deadline
        self._agenda = Agenda(plan, settings.deadline)
        self._crew = Crew(link, plan, self._recall)
        self._inputs = Inputs(link, plan.inputs)
        self._backlog = Backlog(link)
        self._flights: dict[str, _Flight] = {}
        self._kept: dict[str, Future] = {}
        self._untried = {job.group for job in plan.jobs} if settings.isolate else set()
        self._suspects: dict[str, str] = {}
        """The group of each open job that has lost a worker."""
        self._losses: Counter[str] = Counter()
        self._news: list[Outcome] = []

    def outcomes(self) -> Iterator[Outcome]:
        """Yield outcomes until the agenda is finished or the deadline comes."""
        while not self._agenda.finished:
            if time.monotonic() >= self._deadline:
                self._news += self._agenda.expire()
                break
            if self._link.client is not None:
                self._steer()
            # Jobs are started before outcomes are yielded, as the caller may be slow over them.
            yield from self._take_news()
            if not self._agenda.finished:
                self._link.wait(_TICK_SECONDS)
        yield from self._take_news()

    def _take_news(self) -> list[Outcome]:
        news, self._news = self._news, []
        return news

    def _steer(self) -> None:
        crew = self._crew
        crew.poll()
        if (error := crew.deserted()) is not None:
            if self._suspects:
                error.add_note(f"Workers were lost while running {', '.join(self._suspects)}.")
            raise error
        if not self._inputs.sent and (free := crew.free()):
            self._inputs.send(free[0].address)
            if self._inputs.sent:
                self._backlog.keep(self._inputs.futures.values(), workers=len(crew.workers))
        if self._inputs.sent:
            self._fill()
        if self._inputs.sent or not crew.workers:
            waiting = self._agenda.unstarted
            self._backlog.show(waiting, workers=len(crew.workers), threads=crew.threads)

    def _fill(self) -> None:
        while free := self._crew.free():
            waiting = self._agenda.unstarted
            job = self._agenda.take(self._crew.threads, near=set().union(*(w.holds for w in free)))
            if job is None:
                self._look_for_stuck_jobs(free)
                return
            worker = max(free, key=lambda w: (len(w.holds.intersection(job.needs)), w.free))
            share = sum(w.free for w in free) // waiting
            try:
                self._start(job, worker, max(1, min(share, worker.free)))
            except parcel.Unportable as error:
                error.add_note("Only scheduler='threads' and n_jobs=1 work without pickling.")
                self._settle(Failed(job.key, error))

    def _start(self, job: Job, worker: Worker, threads: int) -> None:
        for key in self._inputs.unportable.keys() & set(job.needs):
            raise parcel.Unportable(
                f"The input {key!r} cannot be sent. {self._inputs.unportable[key]}"
            )
        needs = [self._kept.get(key) or self._inputs.futures[key] for key in job.needs]
        quarantined = job.group in self._untried or job.group in self._suspects.values()
        packed = parcel.pack(job, whole=True).data
        trusted_at = "" if quarantined else worker.address
        place = {"workers": [worker.address], "allow_other_workers": not job.gather}
        body = (call, "perform", packed, job.key, threads, trusted_at, *needs)
        task = report = self._link.submit((job.group, job.key), body, **place)
        if not job.gather:
            report = self._link.submit(("report", job.key), (call, "report", task), **place)
        flight = self._flights[job.key] = _Flight(job, worker, threads, quarantined, task, report)
        worker.busy += threads
        worker.holds |= self._kept.keys() & set(job.needs)
        self._link.fetch(report, functools.partial(self._land, flight))

    def _land(self, flight: _Flight, answer: Any) -> None:
        job = flight.job
        if isinstance(answer, KilledWorker) and answer.task == flight.task.key:
            self._crew.lose(flight.worker)
            return
        try:
            outcome = (
                Failed(job.key, answer) if isinstance(answer, BaseException) else answer.value()
            )
        except parcel.Unportable as error:
            outcome = Failed(job.key, error)
        keep = isinstance(outcome, Done) and not job.gather and self._agenda.is_open(job.key)
        if keep:
            self._kept[job.key] = flight.task
            self._link.untie(flight.task)
            flight.worker.holds.add(job.key)
        self._end(flight, keep=keep)
        flight.worker.proven = True
        self._untried.discard(job.group)
        self._settle(outcome)

    def _end(self, flight: _Flight, *, keep: bool = False) -> None:
        del self._flights[flight.job.key]
        flight.worker.busy -= flight.threads
        self._link.release(flight.report, *([] if keep else [flight.task]))

    def _settle(self, outcome: Done | Failed) -> None:
        self._suspects.pop(outcome.key, None)
        self._news += self._agenda.settle(outcome)
        for key in self._agenda.spent():
            self._link.release(self._kept.pop(key))

    def _recall(self, worker: Worker) -> None:
        """Take back the jobs of a lost worker."""
        self._inputs.recall(worker.address)
        flights = [flight for flight in self._flights.values() if flight.worker is worker]
        for flight in flights:
            job = flight.job
            self._end(flight)
            self._suspects[job.key] = job.group
            # A job never pays for a neighbour that may have been the cause.
            if all(other.quarantined for other in flights if other is not flight):
                self._losses[job.key] += 1
            if self._losses[job.key] < MAX_ATTEMPTS:
                self._agenda.put_back(job)
                continue
            message = (
                f"The job lost its worker {MAX_ATTEMPTS} times, last {worker.address}."
                " The workers' logs tell why; often they have too little memory."
            )
            self._settle(Failed(job.key, RuntimeError(message)))

    def _look_for_stuck_jobs(self, free: list[Worker]) -> None:
        """With threads to spare, see whether the jobs in flight are really running."""
        now = time.monotonic()
        for flight in self._flights.values():
            if now >= flight.look_at and any(w.proven and w is not flight.worker for w in free):
                flight.look_at = math.inf
                self._link.ask(
                    functools.partial(_call_stack, flight.task),
                    functools.partial(self._move_if_stuck, flight),
                )

    def _move_if_stuck(self, flight: _Flight, stacks: Any) -> None:
        if stacks or self._flights.get(flight.job.key) is not flight or flight.task.done():
            return
        self._end(flight)
        self._agenda.put_back(flight.job)
        if not flight.worker.check:
            self._crew.check(flight.worker)


def _call_stack(task: Future, client: Any) -> Any:
    return client.call_stack(keys=[task.key])
