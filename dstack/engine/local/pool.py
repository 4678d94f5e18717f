"""Run jobs on this machine's cores. Each slot has a thread, which takes the next job itself.

By default the slots are worker processes, which no GIL holds back and which can be ended. Until the
first of them has done its imports, the calling thread runs jobs too, so that small work is over
before they are needed. Ctrl-C reaches a job there as it would without dstack.

A job on any other thread of this process cannot be stopped, so the end of the run waits for it.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from dstack.engine.base import Run
from dstack.engine.job import Event, Job, Plan, Settings, Started
from dstack.engine.local import machine, process
from dstack.engine.local.dask_tasks import DaskTasks
from dstack.engine.local.machine import CARDS_VARIABLE, Resources, Unit
from dstack.engine.local.shared_memory import Folder, Shared
from dstack.engine.local.slot import Assignment, ProcessSlot, ThreadSlot
from dstack.engine.order import Order, Room
from dstack.engine.serialize import Samples
from dstack.engine.threads import limit_blas
from dstack.engine.warnings import restoring_filters

Slot = ThreadSlot | ProcessSlot

# How often memory is measured, and an order that would rather wait is asked again.
_WATCH_SECONDS = 0.1
# The share of the machine's available memory that jobs may fill.
_MEMORY_SHARE = 0.85
# Jobs that have taken fewer bytes than this are not worth reading the machine's figures for.
_LITTLE_MEMORY = 50e6
_WAITING = "dstack is waiting for the fits that run on threads, since those cannot be stopped."


class PoolRun(Run):
    """A run on `cores` cores. It has as many slots as it has had open jobs, up to that number."""

    restart_seconds = process.RESTART_SECONDS

    def __init__(self, settings: Settings, order: Order, cores: int) -> None:
        super().__init__(settings, order)
        self._cores = self._free_cores = cores
        self._memory = math.inf
        self._on_threads = settings.scheduler == "threads"
        apart = settings.scheduler is not None or settings.isolate or settings.deadline is not None
        self._fallback = None if apart else ThreadSlot("caller", blas=False)
        self._caller_helps = not (apart or process.start_quickly())
        self._n_slots = 0
        self._card_slots: dict[str, ProcessSlot] = {}
        self._folder: Folder | None = None
        self._samples, self._sampled = Samples(), set[str]()
        """A job of each cost class, by which a new process learns what to import."""
        self._tasks = DaskTasks(self._cleanup)
        self._resources = Resources(processes=not self._on_threads)
        self._values: dict[str, Shared] = {}
        self._busy: dict[Assignment, list[Unit]] = {}
        """The jobs that hold cores, oldest first, with the resources that they hold."""
        self._running: dict[str, Assignment] = {}
        """Those of them whose outcomes are still wanted."""
        self._work_changed = threading.Condition(self._lock)
        self._has_events = threading.Condition(self._lock)
        self._error: BaseException | None = None
        self._closed = threading.Event()
        self._callers_job: Assignment | None = None
        self._passing_events = threading.Lock()

    def __exit__(self, *error: Any) -> None:
        try:
            with self._lock:
                self._closed.set()
                self._work_changed.notify_all()
                # Ctrl-C may have come between the caller's taking a job and its starting it.
                self._busy = {r: u for r, u in self._busy.items() if r is not self._callers_job}
                for running in self._busy:
                    running.abandon(stop=True)
                if error[0] is KeyboardInterrupt and not all(r.in_process for r in self._busy):
                    print(_WAITING, file=sys.stderr)
                while self._busy:
                    self._has_events.wait(_WATCH_SECONDS)
        finally:
            super().__exit__(*error)
            self._values.clear()

    @property
    def slots(self) -> int:
        return self._cores

    def add(self, plan: Plan) -> None:
        with self._lock:
            super().add(plan)
            self._work_changed.notify_all()

    def cancel(self, keys: Iterable[str], stop: bool = True) -> None:
        with self._lock:
            super().cancel(keys, stop)
            self._work_changed.notify_all()

    def interrupt(self, keys: Iterable[str]) -> None:
        with self._lock:
            super().interrupt(keys)
            self._work_changed.notify_all()

    def _prepare(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._resources.check(job)
        if not self._n_slots:
            self._cleanup.enter_context(restoring_filters())
            self._start_thread(self._watch)
        if not self._on_threads:
            new = {job.cost_class: job for job in jobs if not job.in_caller}
            self._samples.add(job for name, job in new.items() if name not in self._sampled)
            self._sampled.update(new)
        count = min(self._cores, len(self._queue) + len(jobs))
        if count > self._n_slots:
            self._cleanup.enter_context(limit_blas(self._cores // count))
            for slot in self._new_slots(range(self._n_slots, count)):
                self._start_thread(partial(self._serve, slot))
            self._n_slots = count
        self._tasks.add(jobs)

    def _new_slots(self, numbers: range) -> list[Slot]:
        if self._on_threads:
            return [ThreadSlot(f"thread-{i}", blas=False) for i in numbers]
        processes = process.borrow(len(numbers))
        self._cleanup.callback(process.give_back, processes)
        return [self._process_slot(each, self._fallback) for each in processes]

    def _process_slot(self, worker: process.Process, fallback: ThreadSlot | None) -> ProcessSlot:
        if self._folder is None:
            self._folder = Folder()
            self._cleanup.callback(self._folder.remove)
        slot = ProcessSlot(worker, self._folder, self._samples, fallback)
        self._cleanup.callback(slot.close)
        return slot

    def _start_thread(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                with self._lock:
                    self._error = error
                    self._has_events.notify()

        # A program need not wait for a process that is still starting. It must wait for a fit
        # that a second Ctrl-C has left on a thread: Python crashes if it shuts down under one.
        daemon = None if self._on_threads else True
        threading.Thread(target=guarded, name="dstack", daemon=daemon).start()

    def _advance(self, seconds: float) -> None:
        with self._lock:
            running = None
            if self._queue and not (self._events or self._error):
                running = self._take(by_caller=True) if self._caller_helps else None
                if running is None:
                    self._has_events.wait(seconds)
            if self._error is not None:
                raise self._error
        if running is not None:
            self._help(running)

    def _help(self, running: Assignment) -> None:
        """Run a job in the calling thread."""
        try:
            with running.measured(os.getpid()):
                self._perform(ThreadSlot("caller", blas=True), running)
        finally:
            with self._passing_events:
                self._callers_job = None

    def _can_stop(self, key: str) -> bool:
        return key in self._running and self._running[key].in_process

    def _abandon(self, key: str, *, stop: bool) -> None:
        self._tasks.drop(key)
        if (running := self._running.pop(key, None)) is not None:
            running.abandon(stop=stop)

    def _release(self, key: str) -> None:
        del self._values[key]

    def _serve(self, slot: Slot) -> None:
        while not self._closed.is_set():
            # A process that was ended starts again here, so that no job's time includes that.
            slot.start()
            with self._lock:
                self._caller_helps = False
                while (running := self._take()) is None:
                    if self._closed.is_set():
                        return
                    self._work_changed.wait()
                self._work_changed.notify()
            self._perform(slot, running)

    def _take(self, *, by_caller: bool = False) -> Assignment | None:
        """Give the next job its cores and resources, if it can start now."""
        # While the caller helps, one core is taken by the workers' imports.
        free = self._free_cores - by_caller
        if self._closed.is_set() or free < 1 or not self._queue.has_ready:
            return None
        taken = self._queue.take(
            Room(self._cores, {"": free}, self._cores, self._memory),
            time.monotonic(),
            can_start=_needs_no_resource if by_caller else self._resources.are_free,
            idle=not self._busy,
            lowest=0 if by_caller else -math.inf,
        )
        if taken is None:
            return None
        job = taken.job
        running = Assignment(job, [self._shared(key) for key in job.needs], taken.threads)
        running.in_process = not (by_caller or job.in_caller or self._on_threads)
        if by_caller:
            self._callers_job = running
        self._free_cores -= running.threads
        self._busy[running], self._running[job.key] = self._resources.acquire(job), running
        self._events.append(Started(job.key, taken.since))
        self._has_events.notify()
        return running

    def _perform(self, slot: Slot, running: Assignment) -> None:
        """Run a job that has been taken, and record its outcome."""
        key, result = running.job.key, None
        try:
            result = self._tasks.execute(
                key, partial(self._slot_for(running, slot).perform, running)
            )
        finally:
            running.needs.clear()
            with self._lock:
                self._free_cores += running.threads
                self._resources.release(self._busy.pop(running))
                if result is not None and not running.abandoned:
                    outcome, value = result
                    del self._running[key]
                    if value is not None:
                        self._values[key] = value
                    self._settle(outcome)
                self._has_events.notify()
                self._work_changed.notify()

    def _slot_for(self, running: Assignment, free: Slot) -> Slot:
        """Return the slot that runs the job on the core of the slot `free`."""
        if isinstance(free, ThreadSlot):
            return free
        if running.job.in_caller:
            return ThreadSlot("caller", blas=False)
        with self._lock:
            if (cards := self._resources.visible_cards(self._busy[running])) is None:
                return free
            # CUDA reads the variable once, so a process cannot change its cards.
            if cards not in self._card_slots:
                worker = process.Process({CARDS_VARIABLE: cards})
                self._cleanup.callback(worker.kill)
                self._card_slots[cards] = self._process_slot(worker, None)
            return self._card_slots[cards]

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            self._keep_within_memory()
            with self._lock:
                self._work_changed.notify()
            with self._passing_events:
                if self._callers_job is not None and self.meanwhile is not None:
                    self._pass_events(self.meanwhile)

    def _pass_events(self, receive: Callable[[Event], None]) -> None:
        with self._lock:
            events, self._events = self._events, []
        for event in events:
            receive(event)

    def _keep_within_memory(self) -> None:
        """Measure the running jobs. If they are filling the memory, stop and requeue the newest."""
        with self._lock:
            jobs = list(self._busy)
        used = {running: running.memory() for running in jobs}
        if (total := sum(used.values())) < _LITTLE_MEMORY:
            return
        limit = _MEMORY_SHARE * (machine.available_memory() + total)
        with self._lock:
            self._memory = limit
            for running, size in used.items():
                self._queue.note_memory(running.job, size)
            # The oldest job is never stopped, so the run always makes progress.
            newer = [r for r in jobs[1:] if r.in_process and used[r] and r in self._busy]
            if total > limit and newer and not any(running.abandoned for running in jobs):
                self._abandon(newer[-1].job.key, stop=True)
                self._queue.put_back(newer[-1].job.key)

    def _shared(self, key: str) -> Shared:
        if key not in self._values:
            self._values[key] = Shared(self._inputs[key], is_input=True)
        return self._values[key]


def _needs_no_resource(job: Job) -> bool:
    return not job.resources
