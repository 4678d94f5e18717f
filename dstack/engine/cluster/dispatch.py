"""Keep one job submitted per worker thread, and start jobs again when their workers are lost.

Dask does not tell why a worker died. So every job that was on it runs again in a child process,
where a crash has one cause, and until it has ended so do the jobs that would crash with it (its
crash scope: in a stack, the fits of one model). Where crashes are expected (`Settings.isolate`),
each scope runs in children until one of its jobs has ended. Under a deadline every job does, so
that it can be ended.
"""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from distributed import Future, KilledWorker

from dstack.engine import serialize
from dstack.engine.base import Run
from dstack.engine.cluster.connection import Connection, connect
from dstack.engine.cluster.inputs import Inputs
from dstack.engine.cluster.running import InCaller, OnWorker
from dstack.engine.cluster.workarounds import Backlog
from dstack.engine.cluster.workers import Worker, Workers
from dstack.engine.job import MAX_ATTEMPTS, Done, Failed, Job, Settings, Started
from dstack.engine.local.process import RESTART_SECONDS
from dstack.engine.order import Order, Room, Running
from dstack.engine.warnings import restoring_filters

_TICK_SECONDS = 0.05
# A job that has not started this long after it was sent is waiting behind someone else's task.
_STUCK_SECONDS = 2.0
# How long a cancelled exclusive job has to stop what it started on the workers.
_STOP_SECONDS = 3.0


class ClusterRun(Run):
    """A run on a cluster. It submits tasks only while the caller is in `wait`."""

    restart_seconds = RESTART_SECONDS
    _connection: Connection
    _workers: Workers
    _backlog: Backlog

    def __init__(self, settings: Settings, order: Order, cores: int) -> None:
        """Up to `cores` jobs run in the calling process at once, if they ask to."""
        super().__init__(settings, order)
        self._cores = cores
        self._connected = self._changed = False
        self._on_workers: list[OnWorker] = []
        self._in_caller: list[InCaller] = []
        self._running: dict[str, OnWorker | InCaller] = {}
        """The jobs in the two lists above whose outcomes are still wanted."""
        self._remote_values: dict[str, Future] = {}
        self._local_values: dict[str, Any] = {}
        self._needed_remotely: set[str] = set()
        self._uploads: dict[str, Inputs] = {}
        self._unsent: list[Inputs] = []
        self._is_safe: dict[str, bool] = {}
        """By crash scope: False once a job has failed in a child, else True once one has ended."""
        self._suspects: dict[str, str] = {}
        """The crash scope of each open job that has lost a worker."""
        self._losses: Counter[str] = Counter()

    @property
    def slots(self) -> int:
        return max(1, self._workers.threads) if self._connected else 1

    def _prepare(self, jobs: list[Job]) -> None:
        if not self._connected:
            self._connection = self._cleanup.enter_context(connect(self._settings.scheduler))
            children = self._settings.deadline is not None
            self._workers = Workers(self._connection, self._requeue_jobs_of, children=children)
            self._backlog = Backlog(self._connection.submit, self._connection.release)
            self._cleanup.callback(self._cancel_caller_jobs)
            self._connected = True
        remote = [job for job in jobs if not job.in_caller]
        if len(remote) < len(jobs):
            self._cleanup.enter_context(restoring_filters())
        needs = dict.fromkeys(key for job in remote for key in job.needs)
        inputs = {key: self._inputs[key] for key in needs if key in self._inputs}
        self._needed_remotely.update(needs)
        self._workers.expect(remote, inputs.values())
        self._upload(inputs)
        for key in needs.keys() & self._local_values.keys():
            self._upload({key: self._local_values[key]})
        self._changed = True

    def _advance(self, seconds: float) -> None:
        if self._connected:
            urgent = self._changed or self._events or not self._queue
            self._connection.wait(0 if urgent else min(seconds, _TICK_SECONDS))
            if self._connection.client is not None:
                # Jobs start before events are returned, as the caller may handle them slowly.
                self._dispatch()
            self._changed = False

    def _can_stop(self, key: str) -> bool:
        running = self._running.get(key)
        if isinstance(running, InCaller):
            return running.job.exclusive  # Such a job stops when it is cancelled.
        return running is not None and running.in_child

    def _abandon(self, key: str, *, stop: bool) -> None:
        self._changed = True
        if key not in self._queue:
            self._suspects.pop(key, None)
            self._workers.forget(key)
        running = self._running.pop(key, None)
        if isinstance(running, InCaller):
            running.cancel()
        elif running is not None and stop and running.in_child:
            self._end(running)
            # The check starts a new child, so that no job's time includes that.
            running.worker.needs_check = True

    def _release(self, key: str) -> None:
        self._local_values.pop(key, None)
        if key in self._remote_values:
            self._connection.release(self._remote_values.pop(key))
        if (upload := self._uploads.pop(key, None)) is not None:
            upload.cancel()
            self._unsent = [other for other in self._unsent if other is not upload]
        for worker in self._workers.all:
            worker.holds.discard(key)

    def _cancel_caller_jobs(self) -> None:
        for running in self._in_caller:
            running.cancel()
        for running in self._in_caller:
            if running.thread.is_alive():
                running.thread.join(_STOP_SECONDS if running.job.exclusive else None)

    def _dispatch(self) -> None:
        """Take in the outcomes, look after the workers, and start what can be started."""
        workers = self._workers
        self._collect()
        workers.poll(self._queue.unstarted)
        error = workers.timeout_error(waiting=bool(self._queue) and not self._in_caller)
        if error is not None:
            if self._suspects:
                error.add_note(f"Workers were lost while running {', '.join(self._suspects)}.")
            raise error
        self._send_inputs()
        self._start_jobs()
        if not (self._unsent and workers.all):
            waiting = self._queue.unstarted
            self._backlog.show(waiting, workers=len(workers.all), threads=workers.threads)

    def _upload(self, values: dict[str, Any]) -> None:
        if new := {key: value for key, value in values.items() if key not in self._uploads}:
            self._unsent.append(Inputs(self._connection, new))
            self._uploads |= dict.fromkeys(new, self._unsent[-1])

    def _send_inputs(self) -> None:
        while self._unsent and (free := self._workers.free()):
            inputs = self._unsent[0]
            inputs.send(free[0].address)
            if not inputs.sent:
                return
            del self._unsent[0]
            if kept := [future for key, future in inputs.futures.items() if key in self._inputs]:
                self._backlog.keep(kept, workers=len(self._workers.all))
            if inputs.borrowed:
                self._workers.locate(inputs.borrowed)

    def _cluster_is_held(self) -> bool:
        """Whether a job that needs every worker is running."""
        sides = self._in_caller, self._on_workers
        return any(running.job.exclusive for side in sides for running in side)

    def _start_jobs(self) -> None:
        """Start jobs until no worker, or no job, is left."""
        while not self._cluster_is_held():
            free = [] if self._unsent else self._workers.free()
            largest = max([1, *(w.threads for w in self._workers.all if not w.unusable)])
            taken = self._queue.take(
                Room(self.slots, {worker.address: worker.free for worker in free}, largest),
                time.monotonic(),
                near=functools.partial(_is_near, free),
                can_start=functools.partial(self._can_start, free),
                idle=bool(free) and not (self._on_workers or self._in_caller),
            )
            if taken is None:
                self._look_for_stuck_jobs(free)
                return
            job = taken.job
            self._events.append(Started(job.key, taken.since))
            try:
                if job.in_caller:
                    taken.threads = 1
                    self._start_in_caller(job)
                else:
                    self._start_on_worker(taken, free)
            except serialize.Unportable as error:
                error.add_note(serialize.PICKLING_ADVICE)
                self._settle(Failed(job.key, error))

    def _can_start(self, free: list[Worker], job: Job) -> bool:
        if not job.in_caller:
            return any(worker.has_free(job.resources) for worker in free)
        # Nothing is known of the caller's resources, so the jobs that name one take turns.
        held = {name for running in self._in_caller for name in running.job.resources}
        return len(self._in_caller) < self._cores and held.isdisjoint(job.resources)

    def _start_in_caller(self, job: Job) -> None:
        remote = {key: self._remote_values[key] for key in job.needs if key in self._remote_values}
        local = {
            key: (self._local_values if key in self._local_values else self._inputs)[key]
            for key in job.needs
            if key not in remote
        }
        self._in_caller.append(InCaller(self._connection, job, local, remote))
        self._running[job.key] = self._in_caller[-1]

    def _start_on_worker(self, taken: Running, free: list[Worker]) -> None:
        job = taken.job

        def merit(worker: Worker) -> tuple[int, ...]:
            held = len(worker.holds.intersection(job.needs))
            # Other things being equal, a worker with resources is left to the jobs that need them.
            return min(worker.free, taken.threads), held, not worker.resources, worker.free

        worker = max((worker for worker in free if worker.has_free(job.resources)), key=merit)
        taken.worker, taken.threads = worker.address, min(taken.threads, worker.free)
        needs = [self._remote_values.get(k) or self._uploads[k].future(k) for k in job.needs]
        in_child = (
            self._settings.deadline is not None
            or not self._is_safe.get(_crash_scope(job), not self._settings.isolate)
            or _crash_scope(job) in self._suspects.values()
        )
        running = OnWorker(self._connection, job, needs, worker, taken.threads, in_child=in_child)
        self._on_workers.append(running)
        self._running[job.key] = running
        worker.holds.update(key for key in job.needs if key in self._remote_values)
        self._connection.fetch(running.report, functools.partial(self._receive, running))

    def _receive(self, running: OnWorker, answer: Any) -> None:
        own = (running.task.key, running.report.key)
        if isinstance(answer, KilledWorker) and answer.task in own:
            self._workers.lose(running.worker)
        elif isinstance(answer, BaseException):
            # A job's own failure comes as a value. No job may be blamed for this one.
            key = running.job.key
            answer.add_note(f"Raised on the Dask cluster, by {key} or a task before it.")
            raise answer
        else:
            running.receive(answer)

    def _collect(self) -> None:
        """Settle the jobs that have ended."""
        for running in list(self._on_workers):
            if (outcome := running.advance()) is None:
                continue
            job, wanted = running.job, self._pop_wanted(running)
            self._on_workers.remove(running)
            if wanted and isinstance(outcome, Done) and not job.gather:
                self._remote_values[job.key] = running.keep()
            else:
                running.end()
            running.worker.has_inputs = True
            if running.in_child and isinstance(outcome, Failed):
                # The next job is started before the caller hears of this failure.
                self._is_safe[_crash_scope(job)] = False
            self._is_safe.setdefault(_crash_scope(job), True)
            if wanted:
                self._suspects.pop(job.key, None)
                self._settle(outcome)
        for local in list(self._in_caller):
            if (outcome := local.outcome) is not None:
                self._in_caller.remove(local)
                if self._pop_wanted(local):
                    self._settle(self._keep_locally(local.job, outcome))

    def _keep_locally(self, job: Job, outcome: Done | Failed) -> Done | Failed:
        if job.gather or isinstance(outcome, Failed):
            return outcome
        self._local_values[job.key] = outcome.value
        if job.key in self._needed_remotely:
            self._upload({job.key: outcome.value})
        return outcome.without_value()

    def _pop_wanted(self, running: OnWorker | InCaller) -> bool:
        """Note that a job is no longer running, and return whether its outcome is wanted."""
        if wanted := self._running.get(running.job.key) is running:
            del self._running[running.job.key]
        return wanted

    def _end(self, running: OnWorker) -> None:
        self._on_workers.remove(running)
        running.end()

    def _requeue_jobs_of(self, worker: Worker) -> None:
        """Take back the jobs of a lost worker."""
        for inputs in self._unsent:
            inputs.restart_if_sent_to(worker.address)
        lost = [running for running in self._on_workers if running.worker is worker]
        for running in lost:
            job = running.job
            self._end(running)
            if not self._pop_wanted(running):
                continue
            self._suspects[job.key] = _crash_scope(job)
            # The loss counts against a job only if no other ran in the worker's own process.
            if all(other.in_child for other in lost if other is not running):
                self._losses[job.key] += 1
            if self._losses[job.key] < MAX_ATTEMPTS:
                self._queue.put_back(job.key)
                continue
            message = (
                f"The job lost its worker {MAX_ATTEMPTS} times, most recently {worker.address}."
                " The workers' logs give the cause; often they have too little memory."
            )
            self._settle(Failed(job.key, RuntimeError(message)))

    def _look_for_stuck_jobs(self, free: list[Worker]) -> None:
        """With threads to spare, see whether the submitted jobs are really running."""
        now = time.monotonic()
        for running in self._on_workers if free else ():
            due = not running.stuck_checked and now >= running.sent_at + _STUCK_SECONDS
            if due and any(w.has_inputs and w is not running.worker for w in free):
                running.stuck_checked = True
                self._connection.ask(
                    functools.partial(_call_stack, running.task),
                    functools.partial(self._move_if_stuck, running),
                )

    def _move_if_stuck(self, running: OnWorker, stacks: Any) -> None:
        if not (stacks or running.task.done()) and self._pop_wanted(running):
            self._end(running)
            self._queue.put_back(running.job.key)
            running.worker.needs_check = True


def _crash_scope(job: Job) -> str:
    """Name the jobs that are likely to crash if this one does."""
    return job.failure_group or job.cost_class


def _is_near(free: Iterable[Worker], job: Job) -> bool:
    return any(not worker.holds.isdisjoint(job.needs) for worker in free)


def _call_stack(task: Future, client: Any) -> Any:
    return client.call_stack(keys=[task.key])
