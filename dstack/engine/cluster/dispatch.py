"""Keep one job in flight per worker thread, and start jobs again when their workers are lost.

Nobody knows why a worker died, so every job that was on it becomes a suspect, and runs again in
quarantine, as do the other jobs of its group until it is cleared. Where crashes are expected
(`Settings.isolate`), a group also stays in quarantine until one of its jobs has ended.
"""

from __future__ import annotations

import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from distributed import Future, KilledWorker

from dstack.engine import serialize
from dstack.engine.agenda import Agenda
from dstack.engine.cluster.backlog import Backlog
from dstack.engine.cluster.crew import Crew, Worker
from dstack.engine.cluster.flight import Flight
from dstack.engine.cluster.inputs import Inputs
from dstack.engine.cluster.link import Link
from dstack.engine.job import MAX_ATTEMPTS, Done, Failed, Job, Outcome, Plan, Settings

_TICK_SECONDS = 0.05
# A job that has not started this long after it was sent is waiting behind someone else's task.
_STUCK_SECONDS = 2.0


class Dispatch:
    """One run of a plan on a cluster."""

    def __init__(self, link: Link, plan: Plan, settings: Settings) -> None:
        self._link = link
        self._deadline = math.inf if settings.deadline is None else settings.deadline
        self._agenda = Agenda(plan, settings.deadline)
        self._crew = Crew(link, plan, self._recall)
        self._inputs = Inputs(link, plan.inputs)
        self._backlog = Backlog(link)
        self._flights: dict[str, Flight] = {}
        self._kept: dict[str, Future] = {}
        self._untried = {job.cost_class for job in plan.jobs} if settings.isolate else set()
        self._suspects: dict[str, str] = {}
        """The group of each open job that has lost a worker."""
        self._losses: Counter[str] = Counter()
        self._news: list[Outcome] = []

    def outcomes(self) -> Iterator[Outcome]:
        """Yield outcomes until the agenda is finished or the deadline comes."""
        while not self._agenda.finished:
            if time.monotonic() >= self._deadline:
                self._land()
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
        self._land()
        if (error := crew.deserted()) is not None:
            if self._suspects:
                error.add_note(f"Workers were lost while running {', '.join(self._suspects)}.")
            raise error
        if not self._inputs.sent and (free := crew.free()):
            self._inputs.send(free[0].address)
            if self._inputs.sent:
                self._backlog.keep(self._inputs.futures.values(), workers=len(crew.workers))
                if borrowed := list(self._inputs.borrowed.values()):
                    self._link.ask(lambda client: client.who_has(borrowed), self._note_holders)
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
            except serialize.Unportable as error:
                error.add_note("Only scheduler='threads' and n_jobs=1 work without pickling.")
                self._settle(Failed(job.key, error))

    def _start(self, job: Job, worker: Worker, threads: int) -> None:
        needs = [self._kept.get(key) or self._inputs.future(key) for key in job.needs]
        quarantined = job.cost_class in self._untried or job.cost_class in self._suspects.values()
        flight = Flight(self._link, job, needs, worker, threads, quarantined=quarantined)
        self._flights[job.key] = flight
        worker.holds.update(key for key in job.needs if key in self._kept)
        self._link.fetch(flight.report, functools.partial(self._receive, flight))

    def _receive(self, flight: Flight, answer: Any) -> None:
        if isinstance(answer, KilledWorker) and answer.task in (flight.task.key, flight.report.key):
            self._crew.lose(flight.worker)
        elif isinstance(answer, BaseException):
            # A job's own failure comes as a value. No job may be blamed for this one.
            answer.add_note(f"Raised on the Dask cluster, by {flight.job.key} or a task before it.")
            raise answer
        else:
            flight.receive(answer)

    def _land(self) -> None:
        for flight in list(self._flights.values()):
            if (outcome := flight.advance()) is None:
                continue
            job = self._flights.pop(flight.job.key).job
            if isinstance(outcome, Done) and not job.gather and self._agenda.is_open(job.key):
                self._kept[job.key] = flight.keep()
            else:
                flight.end()
            flight.worker.proven = True
            self._untried.discard(job.cost_class)
            self._settle(outcome)

    def _settle(self, outcome: Done | Failed) -> None:
        self._suspects.pop(outcome.key, None)
        self._news += self._agenda.settle(outcome)
        for key in self._agenda.spent():
            self._link.release(self._kept.pop(key))
            for worker in self._crew.workers.values():
                worker.holds.discard(key)

    def _note_holders(self, answer: Any) -> None:
        """Learn where the borrowed inputs are. This only guides placement, so it may fail."""
        if not isinstance(answer, BaseException):
            for key, future in self._inputs.borrowed.items():
                for address in self._crew.workers.keys() & set(answer.get(future.key, ())):
                    self._crew.workers[address].holds.add(key)

    def _recall(self, worker: Worker) -> None:
        """Take back the jobs of a lost worker."""
        self._inputs.recall(worker.address)
        flights = [flight for flight in self._flights.values() if flight.worker is worker]
        for flight in flights:
            job = flight.job
            self._flights.pop(job.key).end()
            self._suspects[job.key] = job.cost_class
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
            due = not flight.looked_at and now >= flight.sent_at + _STUCK_SECONDS
            if due and any(w.proven and w is not flight.worker for w in free):
                flight.looked_at = True
                self._link.ask(
                    functools.partial(_call_stack, flight.task),
                    functools.partial(self._move_if_stuck, flight),
                )

    def _move_if_stuck(self, flight: Flight, stacks: Any) -> None:
        if stacks or self._flights.get(flight.job.key) is not flight or flight.task.done():
            return
        self._flights.pop(flight.job.key).end()
        self._agenda.put_back(flight.job)
        if not flight.worker.check:
            self._crew.check(flight.worker)


def _call_stack(task: Future, client: Any) -> Any:
    return client.call_stack(keys=[task.key])
