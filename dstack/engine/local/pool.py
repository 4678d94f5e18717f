"""Run a plan on this machine's cores, with Dask's local scheduler.

Dask walks the graph and hands every ready task to a pool. Its own order is fixed at the start,
so `_Pool` holds the tasks, and whenever a slot comes free it lets the agenda choose among them.

By default the slots are worker processes, which no GIL holds back, except that the calling
process works too. It has done its imports already, so it fits from the first moment while the
others are starting, and small work is over before they are needed.
"""

from __future__ import annotations

import functools
import queue
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask.threaded
from dask.task_spec import DataNode, Task, TaskRef

from dstack.engine import threads as thread_limits
from dstack.engine.agenda import Agenda
from dstack.engine.job import Job, Outcome, Plan, Settings
from dstack.engine.local import process
from dstack.engine.local.shared_memory import Shared
from dstack.engine.local.slot import ProcessSlot, ThreadSlot, Workspace

Slot = ThreadSlot | ProcessSlot

# A fit in the calling process delays, by one such interval each, the steps that feed a worker.
_SWITCH_SECONDS = 2e-4
# Up to this many cores, one more start-up costs more than the caller's fits delay the workers.
_FEW_CORES = 2


def run_locally(plan: Plan, settings: Settings, cores: int) -> Generator[Outcome, None, None]:
    """Yield outcomes as jobs end. Closing the generator ends the jobs on processes."""
    agenda = Agenda(plan, settings.deadline)
    # scikit-learn edits the warning filters, from any thread, and two threads can leave them so.
    with warnings.catch_warnings(), _slots(plan, settings, cores) as slots:
        pool = _Pool(agenda, slots, cores)
        try:
            pool.start(plan)
            yield from pool.outcomes(settings.deadline)
        finally:
            pool.stop()


@contextmanager
def _slots(plan: Plan, settings: Settings, cores: int) -> Iterator[list[Slot]]:
    count = min(cores, len(plan.jobs))
    must_isolate = settings.scheduler == "processes" or (
        settings.scheduler is None and (settings.isolate or settings.deadline is not None)
    )
    with ExitStack() as cleanup:
        cleanup.enter_context(thread_limits.limit_native(cores // count, "blas"))
        if settings.scheduler == "threads" or (count == 1 and not must_isolate):
            yield [ThreadSlot(f"thread-{i}", blas=False) for i in range(count)]
            return
        caller = None if must_isolate else ThreadSlot("caller", blas=True)
        slots: list[Slot] = []
        if caller is not None:
            cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            slots += [caller] if count <= _FEW_CORES else []
        workspace = Workspace(plan)
        cleanup.callback(workspace.remove)
        processes = process.borrow(count - len(slots))
        cleanup.callback(process.give_back, processes)
        for each in processes:
            stand_in = caller is not None and not slots
            slots.append(ProcessSlot(each, workspace, caller, stand_in=stand_in))
            cleanup.callback(slots[-1].close)
        yield slots


class _Pool(Executor):
    """Runs Dask's tasks on the slots, in the agenda's order."""

    def __init__(self, agenda: Agenda, slots: list[Slot], cores: int) -> None:
        # Dask reads this to see how many tasks to hand over: all that are ready.
        self._max_workers = len(agenda.jobs)
        self._agenda, self._slots, self._free_cores = agenda, slots, cores
        self._changed = threading.Condition()
        self._announced: deque[str] = deque()
        self._offered: dict[str, tuple[Callable[[], Any], Future[Any]]] = {}
        self._kept: dict[str, Shared] = {}
        self._events: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()
        self._current = threading.local()
        self._stopped = False

    def start(self, plan: Plan) -> None:
        """Start Dask's scheduler and the slots, each on a thread."""
        graph: dict[str, Any] = {k: DataNode(k, Shared(v)) for k, v in plan.inputs.items()}
        for job in plan.jobs:
            body = functools.partial(self._perform, job)
            graph[job.key] = Task(job.key, body, *map(TaskRef, job.needs))
        self._spawn(self._schedule, graph)
        for slot in self._slots:
            self._spawn(self._serve, slot)

    def outcomes(self, deadline: float | None) -> Iterator[Outcome]:
        """Yield outcomes until the agenda is finished or the deadline comes."""
        while True:
            # Waiting in short steps lets Ctrl-C in on every platform.
            wait = 0.2 if deadline is None else min(0.2, max(0, deadline - time.monotonic()))
            try:
                event = self._events.get(timeout=wait)
            except queue.Empty:
                if not wait:
                    with self._changed:
                        self._publish(self._agenda.expire())
                continue
            if event is None:
                return
            if isinstance(event, BaseException):
                raise event
            yield event

    def stop(self) -> None:
        """Start nothing more, and let Dask's scheduler return."""
        with self._changed:
            self._stopped = True
            for _, future in self._offered.values():
                future.cancel()
            self._offered.clear()
            self._changed.notify_all()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Hold a ready task. Dask submits tasks in the order in which it has announced them."""
        future: Future[Any] = Future()
        with self._changed:
            if self._stopped:
                raise CancelledError
            self._offered[self._announced.popleft()] = functools.partial(fn, *args), future
            self._changed.notify_all()
        return future

    def _spawn(self, target: Callable[[Any], None], argument: Any) -> None:
        def guarded() -> None:
            try:
                target(argument)
            except BaseException as error:
                self._events.put(error)

        threading.Thread(target=guarded, name="dstack", daemon=True).start()

    def _schedule(self, graph: dict[str, Any]) -> None:
        # Dask's callbacks are (start, start_state, pretask, posttask, finish).
        announce = (None, None, lambda key, *_: self._announced.append(key), None, None)
        keys = list(self._agenda.jobs)
        with suppress(CancelledError):
            dask.threaded.get(graph, keys, pool=self, chunksize=1, callbacks=[announce])

    def _serve(self, slot: Slot) -> None:
        self._current.slot = slot
        slot.open()
        while (offer := self._next_task()) is not None:
            task, future = offer
            future.set_result(task())

    def _next_task(self) -> tuple[Callable[[], Any], Future[Any]] | None:
        with self._changed:
            while not self._stopped:
                waiting = self._agenda.unstarted
                job = self._agenda.take(len(self._slots)) if self._free_cores else None
                if job is not None:
                    self._current.threads = max(1, self._free_cores // waiting)
                    self._free_cores -= self._current.threads
                    key = job.key
                    self._changed.wait_for(lambda: self._stopped or key in self._offered)  # noqa: B023
                    return self._offered.pop(key, None)
                self._changed.wait()
        return None

    def _perform(self, job: Job, *needs: Shared) -> Shared:
        """The body of a Dask task."""
        outcome, kept = self._current.slot.perform(job, list(needs), self._current.threads)
        with self._changed:
            self._free_cores += self._current.threads
            if not job.gather:
                self._kept[job.key] = kept
            self._publish(self._agenda.settle(outcome))
        return kept

    def _publish(self, outcomes: list[Outcome]) -> None:
        for key in self._agenda.spent():
            self._kept.pop(key).release()
        for outcome in outcomes:
            self._events.put(outcome)
        if self._agenda.finished:
            self._events.put(None)
        self._changed.notify_all()
