"""Run jobs on this machine's cores. Each slot has a thread, which takes the next job itself.

By default the slots are worker processes, which no GIL holds back, except that the calling
process works too. It has done its imports already, so it fits from the first moment while the
others are starting, and small work is over before they are needed.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from functools import partial

from dstack.engine.base import Run
from dstack.engine.job import Done, Failed, Job, Plan, Settings, Started
from dstack.engine.local import process
from dstack.engine.local.dask_tasks import DaskTasks
from dstack.engine.local.resources import CARDS_VARIABLE, Resources, Unit
from dstack.engine.local.shared_memory import Folder, Shared
from dstack.engine.local.slot import ProcessSlot, RunningJob, ThreadSlot
from dstack.engine.overlap import restoring_filters, switching_often
from dstack.engine.serialize import Samples
from dstack.engine.shutdown import awaited_at_exit
from dstack.engine.threads import limit_blas

Slot = ThreadSlot | ProcessSlot

# Up to this many cores, one more start-up costs more than the caller's fits delay the workers.
_FEW_CORES = 2


class PoolRun(Run):
    """A run on `cores` cores. It has as many slots as it has had open jobs, up to that number."""

    def __init__(self, settings: Settings, cores: int) -> None:
        super().__init__(settings)
        self._cores = self._free_cores = cores
        self._on_threads = settings.scheduler == "threads"
        isolated = (
            settings.scheduler == "processes" or settings.isolate or settings.deadline is not None
        )
        self._caller = None if isolated or self._on_threads else ThreadSlot("caller", blas=True)
        self._slots: list[Slot] = []
        self._card_slots: dict[str, ProcessSlot] = {}
        self._folder: Folder | None = None
        self._samples, self._sampled = Samples(), set[str]()
        """A job of each cost class, by which a new process learns what to import."""
        self._tasks = DaskTasks(self._cleanup)
        self._resources = Resources(processes=not self._on_threads)
        self._values: dict[str, Shared] = {}
        self._running: dict[str, RunningJob] = {}
        self._work_changed = threading.Condition(self._lock)
        self._has_events = threading.Condition(self._lock)
        self._error: BaseException | None = None
        self._closed = False

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._closed = True
            self._work_changed.notify_all()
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
        if not self._slots:
            self._cleanup.enter_context(restoring_filters())
        if not self._on_threads:
            new = {job.cost_class: job for job in jobs if not job.in_caller}
            self._samples.add(job for name, job in new.items() if name not in self._sampled)
            self._sampled.update(new)
        count = min(self._cores, len(self._queue) + len(jobs))
        if count > len(self._slots):
            self._cleanup.enter_context(limit_blas(self._cores // count))
            for slot in self._new_slots(count):
                self._slots.append(slot)
                threading.Thread(
                    target=self._serve, args=[slot], name="dstack", daemon=True
                ).start()
        self._tasks.add(jobs)

    def _new_slots(self, count: int) -> list[Slot]:
        """Return the slots that bring the pool to `count`."""
        numbers = range(len(self._slots), count)
        if self._on_threads:
            return [ThreadSlot(f"thread-{i}", blas=False) for i in numbers]
        new: list[Slot] = []
        if self._caller is not None and count > 1:
            self._cleanup.enter_context(switching_often())
        if self._caller is not None and not self._slots and count <= _FEW_CORES:
            new.append(self._caller)
        processes = process.borrow(len(numbers) - len(new))
        self._cleanup.callback(process.give_back, processes)
        for each in processes:
            first = self._caller is not None and not (self._slots or new)
            new.append(self._process_slot(each, self._caller, start_on_fallback=first))
        return new

    def _process_slot(
        self,
        worker: process.Process,
        fallback: ThreadSlot | None,
        *,
        start_on_fallback: bool = False,
    ) -> ProcessSlot:
        if self._folder is None:
            self._folder = Folder()
            self._cleanup.callback(self._folder.remove)
        slot = ProcessSlot(
            worker,
            self._folder,
            self._samples,
            fallback,
            start_on_fallback=start_on_fallback,
        )
        self._cleanup.callback(slot.close)
        return slot

    def _advance(self, seconds: float) -> None:
        with self._lock:
            if self._queue and not (self._events or self._error):
                self._has_events.wait(seconds)
            if self._error is not None:
                raise self._error

    def _can_stop(self, key: str) -> bool:
        return key in self._running and self._running[key].in_process

    def _abandon(self, key: str, *, stop: bool) -> None:
        self._tasks.drop(key)
        if (running := self._running.pop(key, None)) is not None:
            running.abandon(stop=stop)

    def _release(self, key: str) -> None:
        del self._values[key]

    def _serve(self, slot: Slot) -> None:
        try:
            slot.start()
            while self._await_work():
                # A process that was ended starts again here, so that no job's time includes that.
                slot.start()
                with awaited_at_exit():
                    self._run_one(slot)
        except BaseException as error:
            with self._lock:
                self._error = error
                self._has_events.notify()

    def _await_work(self) -> bool:
        """Wait until a job is ready and a core is free; return False if the run is over."""
        with self._lock:
            while not (self._closed or (self._free_cores and self._queue.has_ready)):
                self._work_changed.wait()
            return not self._closed

    def _run_one(self, slot: Slot) -> None:
        with self._lock:
            if self._closed or not (self._free_cores and self._queue.has_ready):
                return
            waiting = self._queue.unstarted
            idle = self._free_cores == self._cores
            job = self._queue.take(len(self._slots), can_start=self._resources.are_free, idle=idle)
            if job is None:
                self._work_changed.wait()
                return
            # The jobs that come last share out the cores that would be idle.
            threads = self._cores if job.exclusive else max(1, self._free_cores // waiting)
            self._free_cores -= threads
            units = self._resources.acquire(job)
            slot = self._slot_for(job, slot, units)
            running = RunningJob(job, [self._shared(key) for key in job.needs], threads)
            running.in_process = isinstance(slot, ProcessSlot)
            self._running[job.key] = running
            self._events.append(Started(job.key, time.monotonic()))
            self._has_events.notify()
        outcome, value = self._tasks.execute(job.key, partial(slot.perform, running))
        running.needs.clear()
        with self._lock:
            self._free_cores += threads
            self._resources.release(units)
            self._end(running, outcome, value)
            self._work_changed.notify_all()

    def _end(self, running: RunningJob, outcome: Done | Failed, value: Shared | None) -> None:
        if not (running.abandoned or self._closed):
            del self._running[outcome.key]
            if value is not None:
                self._values[outcome.key] = value
            self._settle(outcome)
            self._has_events.notify()

    def _slot_for(self, job: Job, free: Slot, units: list[Unit]) -> Slot:
        """Return the slot that runs the job on the core of the slot `free`."""
        if (cards := self._resources.visible_cards(units)) is not None:
            # CUDA reads the variable once, so a process cannot change its cards.
            if cards not in self._card_slots:
                worker = process.Process({CARDS_VARIABLE: cards})
                self._cleanup.callback(worker.kill)
                self._card_slots[cards] = self._process_slot(worker, None)
            return self._card_slots[cards]
        if isinstance(free, ProcessSlot) and job.in_caller:
            return ThreadSlot("caller", blas=False)
        return free.current()

    def _shared(self, key: str) -> Shared:
        if key not in self._values:
            self._values[key] = Shared(self._inputs[key], is_input=True)
        return self._values[key]
