"""One core of a local run: it runs jobs on its own thread, or has a worker process run them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dstack.engine import serialize
from dstack.engine.attempt import attempt
from dstack.engine.job import MAX_ATTEMPTS, Done, Failed, Job
from dstack.engine.local.process import Process, ProcessLost
from dstack.engine.local.shared_memory import Folder, Shared

Result = tuple[Done | Failed, Shared | None]
"""A job's outcome, and its value if that stays with the workers."""


class RunningJob:
    """A job that has been given to a slot. Any thread may abandon it."""

    def __init__(self, job: Job, needs: list[Shared], threads: int) -> None:
        self.job, self.needs, self.threads = job, needs, threads
        self.in_process = False
        """Whether it runs in a worker process, which can be ended."""
        self.abandoned = False
        self._lock = threading.Lock()
        self._kill: Callable[[], None] | None = None

    def abandon(self, *, stop: bool) -> None:
        """Do not start the job again. With `stop`, end its process if it is in one."""
        with self._lock:
            self.abandoned = True
            if stop and self._kill is not None:
                self._kill()

    @contextmanager
    def inside(self, process: Process) -> Iterator[None]:
        """Mark the time during which stopping the job means ending `process`."""
        with self._lock:
            if self.abandoned:
                raise ProcessLost("the job was cancelled")
            self._kill = process.kill
        try:
            yield
        finally:
            with self._lock:
                self._kill = None


class ThreadSlot:
    """Runs jobs in the calling process."""

    def __init__(self, name: str, *, blas: bool) -> None:
        self._name, self._blas = name, blas

    def start(self) -> None:
        """Wait until the slot can run jobs."""

    def current(self) -> ThreadSlot:
        """Return the slot that does this one's work just now."""
        return self

    def perform(self, running: RunningJob) -> Result:
        """Run a job."""
        job, values = running.job, [need.value() for need in running.needs]
        outcome = attempt(job, values, self._name, running.threads, blas=self._blas)
        if isinstance(outcome, Done) and not job.gather:
            return outcome.without_value(), Shared(outcome.value)
        return outcome, None


class ProcessSlot:
    """Runs jobs in a worker process, which first imports what the pickled `samples` need.

    With a `fallback`, a job that cannot get to the process, or back, runs there instead. With
    `start_on_fallback`, so do all the slot's jobs for as long as the process is starting.
    An unused process ends after `idle_seconds`, and gives its memory back.
    """

    def __init__(
        self,
        process: Process,
        folder: Folder,
        samples: serialize.Samples,
        fallback: ThreadSlot | None = None,
        *,
        start_on_fallback: bool = False,
        idle_seconds: float = 300.0,
    ) -> None:
        self._idle_seconds = idle_seconds
        self._process, self._folder, self._samples = process, folder, samples
        self._fallback = fallback
        self._on_fallback = start_on_fallback and not process.warm
        self._closed = self._prepared = False
        self._running: RunningJob | None = None
        self._starting: threading.Thread | None = None

    def start(self) -> None:
        """Wait until the slot can run jobs."""
        if self._on_fallback and self._starting is None:
            self._starting = threading.Thread(target=self._try_to_prepare, daemon=True)
            self._starting.start()
        if self.current() is self:
            self._try_to_prepare()

    def current(self) -> ProcessSlot | ThreadSlot:
        """Return the slot that does this one's work just now."""
        return self._fallback if self._fallback and self._on_fallback else self

    def perform(self, running: RunningJob) -> Result:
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

    def _try_to_prepare(self) -> None:
        # A failure is met again, and reported, by the next job.
        with suppress(ProcessLost):
            self._prepare()
            self._on_fallback = False

    def _prepare(self) -> None:
        if self._prepared and self._process.warm:
            return
        # An earlier run may have left the process starting; by then this run may be over too.
        with self._process.lock:
            if not self._closed:
                self._prepared = False
                self._process.prepare(self._folder.places, self._samples, self._idle_seconds)
                self._prepared = True

    def _send(self, running: RunningJob) -> Result:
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
