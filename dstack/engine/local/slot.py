"""One core of a local run: it runs jobs on its own thread, or has a worker process run them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dstack.engine import serialize
from dstack.engine.attempt import attempt
from dstack.engine.job import MAX_ATTEMPTS, Done, Failed, Job
from dstack.engine.local.machine import private_memory
from dstack.engine.local.process import Process, ProcessLost
from dstack.engine.local.shared_memory import Folder, Shared

Result = tuple[Done | Failed, Shared | None]
"""A job's outcome, and its value if that stays with the workers."""


class Assignment:
    """A job that has been given to a slot. Any thread may abandon it."""

    def __init__(self, job: Job, needs: list[Shared], threads: int) -> None:
        self.job, self.needs, self.threads = job, needs, threads
        self.in_process = False
        """Whether it runs in a worker process, which can be ended."""
        self.abandoned = False
        self._lock = threading.Lock()
        self._process: Process | None = None
        self._measured: tuple[int, int] | None = None

    def abandon(self, *, stop: bool) -> None:
        """Do not start the job again. With `stop`, end its process if it is in one."""
        with self._lock:
            self.abandoned = True
            if stop and self._process is not None:
                self._process.kill()

    def memory(self) -> int:
        """Return the bytes that the job has taken; zero unless it is being `measured`."""
        pid, before = self._measured or (0, 0)
        return max(0, private_memory(pid) - before) if pid else 0

    @contextmanager
    def measured(self, pid: int | None) -> Iterator[None]:
        """Mark the time during which whatever memory this process takes is the job's."""
        self._measured = (pid, private_memory(pid)) if pid else None
        try:
            yield
        finally:
            self._measured = None

    @contextmanager
    def inside(self, process: Process) -> Iterator[None]:
        """Mark the time during which stopping the job means ending `process`."""
        with self._lock:
            if self.abandoned:
                raise ProcessLost("the job was cancelled")
            self._process = process
        try:
            with self.measured(process.pid):
                yield
        finally:
            with self._lock:
                self._process = None


class ThreadSlot:
    """Runs jobs in the calling process."""

    def __init__(self, name: str, *, blas: bool) -> None:
        self._name, self._blas = name, blas

    def start(self) -> None:
        """Wait until the slot can run jobs."""

    def perform(self, running: Assignment) -> Result:
        """Run a job."""
        job, values = running.job, [need.value() for need in running.needs]
        outcome = attempt(job, values, self._name, running.threads, blas=self._blas)
        if isinstance(outcome, Done) and not job.gather:
            return outcome.without_value(), Shared(outcome.value)
        return outcome, None


class ProcessSlot:
    """Runs jobs in a worker process, which first imports what the pickled `samples` need.

    With a `fallback`, a job that cannot get to the process, or back, runs there instead. An unused
    process ends after `idle_seconds`, and gives its memory back.
    """

    def __init__(
        self,
        process: Process,
        folder: Folder,
        samples: serialize.Samples,
        fallback: ThreadSlot | None = None,
        *,
        idle_seconds: float = 300.0,
    ) -> None:
        self._process, self._folder, self._samples = process, folder, samples
        self._fallback, self._idle_seconds = fallback, idle_seconds
        self._closed = self._prepared = False
        self._running: Assignment | None = None

    def start(self) -> None:
        """Wait until the slot can run jobs. If that fails, the next job reports the error."""
        with suppress(ProcessLost):
            self._prepare()

    def perform(self, running: Assignment) -> Result:
        """Run a job, and start it again if the process dies."""
        self._running = running
        try:
            return self._send(running)
        except serialize.Unportable as error:
            if self._fallback is not None and not (self._closed or running.abandoned):
                running.in_process = False
                return self._fallback.perform(running)
            error.add_note(serialize.PICKLING_ADVICE)
            return Failed(running.job.key, error), None
        finally:
            self._running = None

    def close(self) -> None:
        """End the running job, or else have the process let go of the run's data."""
        self._closed = True
        if (running := self._running) is not None:
            running.abandon(stop=True)
        if self._prepared and self._process.warm:
            with suppress(ProcessLost):
                self._process.ask("forget")

    def _prepare(self) -> None:
        if self._prepared and self._process.warm:
            return
        # An earlier run may have left the process starting; by then this run may be over too.
        with self._process.lock:
            if not self._closed:
                self._prepared = False
                self._process.prepare(self._folder.places, self._samples, self._idle_seconds)
                self._prepared = True

    def _send(self, running: Assignment) -> Result:
        job = running.job
        packed = serialize.pack(job, whole=True).data
        stored = [(need.path(self._folder), need.is_input) for need in running.needs]
        cause = "the job was cancelled"
        for _ in range(MAX_ATTEMPTS):
            if self._closed or running.abandoned:
                break
            try:
                self._prepare()
                with self._process.lock, running.inside(self._process):
                    outcome, path = self._process.ask("perform", packed, stored, running.threads)
                return outcome, None if path is None else Shared.stored_at(path)
            except ProcessLost as error:
                cause = str(error)
        message = f"The job lost its worker {MAX_ATTEMPTS} times. The last time, {cause}."
        return Failed(job.key, RuntimeError(message)), None
