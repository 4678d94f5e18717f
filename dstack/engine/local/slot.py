"""One core of a local run: a thread that runs jobs itself or has a worker process run them."""

from __future__ import annotations

import itertools
import os
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress

from dstack.engine import serialize
from dstack.engine.attempt import attempt
from dstack.engine.job import MAX_ATTEMPTS, Done, Failed, Job, Plan
from dstack.engine.local import shared_memory
from dstack.engine.local.process import Process, ProcessLost
from dstack.engine.local.shared_memory import Shared


class Workspace:
    """What the processes of one run share: a folder of values, and the code to import."""

    def __init__(self, plan: Plan) -> None:
        self.inputs = plan.inputs.keys()
        self.samples = list(_packed({job.cost_class: job for job in plan.jobs}.values()))
        self.folder = shared_memory.make_folder()
        self._numbers = itertools.count()

    def new_path(self) -> str:
        """Return an unused name in the folder."""
        return os.path.join(self.folder, str(next(self._numbers)))

    def remove(self) -> None:
        """Delete the folder."""
        shutil.rmtree(self.folder, ignore_errors=True)


def _packed(jobs: Iterable[Job]) -> Iterable[bytes]:
    for job in jobs:
        with suppress(serialize.Unportable):
            yield serialize.pack(job, whole=True).data


class ThreadSlot:
    """Runs jobs in the calling process."""

    def __init__(self, name: str, *, blas: bool) -> None:
        self._name, self._blas = name, blas

    def open(self) -> None:
        """Wait until the slot can run jobs."""

    def perform(self, job: Job, needs: list[Shared], threads: int) -> tuple[Done | Failed, Shared]:
        """Return the job's outcome, and its value if that stays with the workers."""
        values = [need.value() for need in needs]
        outcome = attempt(job, values, self._name, threads, blas=self._blas)
        if isinstance(outcome, Done) and not job.gather:
            return outcome.without_value(), Shared(outcome.value)
        return outcome, Shared()

    def close(self) -> None:
        """End the running job, where that can be done."""


class ProcessSlot:
    """Runs jobs in a worker process.

    With a `fallback`, a job that cannot get to the process, or back, runs there instead. With
    `stand_in` the fallback also does the slot's work for as long as the process is starting.
    """

    def __init__(
        self, process: Process, workspace: Workspace, fallback: ThreadSlot | None, *, stand_in: bool
    ) -> None:
        self._process, self._workspace, self._fallback = process, workspace, fallback
        self._stand_in = stand_in and not process.warm
        self._state = threading.Lock()
        self._closed = self._busy = self._prepared = False
        self._starting = threading.Thread(target=self._prepare_early, daemon=True)

    def open(self) -> None:
        """Wait until the slot can run jobs."""
        self._starting.start()
        if not self._stand_in:
            self._starting.join()

    def perform(self, job: Job, needs: list[Shared], threads: int) -> tuple[Done | Failed, Shared]:
        """Return the job's outcome, and its value if that stays with the workers."""
        if self._fallback is not None and not self._prepared:
            return self._fallback.perform(job, needs, threads)
        path = self._workspace.new_path()
        try:
            return self._send(job, needs, threads, path), Shared(path=path)
        except serialize.Unportable as error:
            if self._fallback is not None and not self._closed:
                return self._fallback.perform(job, needs, threads)
            error.add_note("Only scheduler='threads' and n_jobs=1 work without pickling.")
            return Failed(job.key, error), Shared()

    def close(self) -> None:
        """End the running job, or else have the process let go of the run's data."""
        with self._state:
            self._closed = True
            if self._busy:
                self._process.kill()
            elif self._prepared:
                with suppress(ProcessLost):
                    self._process.ask("forget")

    def _prepare_early(self) -> None:
        with suppress(ProcessLost):
            self._prepare()

    def _prepare(self) -> None:
        # An earlier run may have left the process starting; by then this run may be over too.
        with self._process.lock:
            if not self._closed:
                self._process.prepare(self._workspace.folder, self._workspace.samples)
                self._prepared = True

    def _send(self, job: Job, needs: list[Shared], threads: int, keep_at: str) -> Done | Failed:
        packed = serialize.pack(job, whole=True).data
        stored = [
            (need.path(self._workspace.new_path()), key in self._workspace.inputs)
            for key, need in zip(job.needs, needs, strict=True)
        ]
        cause = "the run had ended"
        for _ in range(MAX_ATTEMPTS):
            with self._state:
                if self._closed:
                    break
                self._busy = True
            try:
                if not self._process.warm:
                    self._prepare()
                return self._process.ask("perform", packed, stored, threads, keep_at)
            except ProcessLost as error:
                cause = str(error)
            finally:
                self._busy = False
        message = f"The job lost its worker {MAX_ATTEMPTS} times. The last time, {cause}."
        return Failed(job.key, RuntimeError(message))
