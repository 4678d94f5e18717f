"""One job of a cluster's run, from its start until its outcome is safe."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from distributed import Future

from dstack.engine import serialize
from dstack.engine.attempt import CANCELLED, attempt
from dstack.engine.cluster import tasks
from dstack.engine.cluster.connection import Connection
from dstack.engine.cluster.inputs import Inputs
from dstack.engine.cluster.workers import Worker
from dstack.engine.job import Done, Failed, Job


class OnWorker:
    """A job that has been submitted, to run in the worker's process or, `in_child`, in a child.

    Its task is tied to the worker, so Dask never reruns it: a job that crashed one worker would
    crash the next. The exception is a task whose value stays on the cluster, since Dask has to
    make that again if it is lost. It is free to move, and runs in a child if it does.
    """

    def __init__(
        self,
        connection: Connection,
        job: Job,
        needs: Sequence[Future],
        worker: Worker,
        threads: int,
        *,
        in_child: bool,
    ) -> None:
        self.job, self.worker, self.threads, self.in_child = job, worker, threads, in_child
        self.sent_at = time.monotonic()
        self.stuck_checked = False
        """Whether the worker has been asked if the task is running."""
        self._connection = connection
        self._outcome: Done | Failed | None = None
        self._upload: Inputs | None = None
        stays = not (job.gather or job.durable)
        submit = functools.partial(connection.submit, worker=worker.address, tied=not stays)
        packed = serialize.pack(job, whole=True).data
        call = (tasks.perform, packed, job.key, threads, "" if in_child else worker.address, *needs)
        self.task = self.report = submit((job.cost_class, job.key), call, resources=job.resources)
        if stays:
            self.report = submit(("report", job.key), (tasks.report, self.task))
        worker.occupy(threads, job.resources)

    def receive(self, answer: tasks.Packed) -> None:
        """Take in the value of `report`."""
        try:
            if answer.outcome:
                # A durable value goes back as an input, which Dask can restore without any job.
                self._outcome = serialize.unpack(serialize.Serialized(answer.outcome, []))
                self._upload = Inputs(self._connection, {self.job.key: answer.serialized})
            else:
                self._outcome = answer.value()
        except serialize.Unportable as error:
            self._outcome = Failed(self.job.key, error)

    def advance(self) -> Done | Failed | None:
        """Return the outcome, once it and the value are where they belong."""
        if self._upload is not None:
            self._upload.send(self.worker.address)
            if not self._upload.sent:
                return None
        return self._outcome

    def end(self) -> None:
        """Free the worker's threads, and leave nothing on the cluster."""
        self.worker.vacate(self.threads, self.job.resources)
        self._connection.release(self.task, self.report)
        if self._upload is not None:
            self._upload.cancel()

    def keep(self) -> Future:
        """Like `end`, but leave the job's value on the cluster, and return its future."""
        self.worker.vacate(self.threads, self.job.resources)
        self.worker.holds.add(self.job.key)
        self._connection.release(self.report)
        return self.task if self._upload is None else self._upload.future(self.job.key)


class InCaller:
    """A job on a thread of the calling process. `remote` are those of its needs to be fetched."""

    def __init__(
        self, connection: Connection, job: Job, local: dict[str, Any], remote: dict[str, Future]
    ) -> None:
        self.job = job
        self.cancelled = threading.Event()
        self.outcome: Done | Failed | None = None
        self.thread = threading.Thread(target=self._run, name="dstack", daemon=True)
        self._connection, self._values, self._missing = connection, local, set(remote)
        for key, future in remote.items():
            connection.fetch(future, functools.partial(self._receive, key))
        if not remote:
            self.thread.start()

    def cancel(self) -> None:
        """Tell the body that it is no longer wanted, or see that it never starts."""
        self.cancelled.set()
        if self._missing:
            self.outcome = Failed(self.job.key, RuntimeError("The job was cancelled."))

    def _receive(self, key: str, answer: Any) -> None:
        if isinstance(answer, BaseException):
            answer.add_note(f"Raised on the Dask cluster, by a task before {self.job.key}.")
            raise answer
        try:
            value = self._values[key] = answer.value()
        except serialize.Unportable as error:
            value = Failed(key, error)
        if isinstance(value, Failed):
            self.outcome = Failed(self.job.key, value.error)
        self._missing.remove(key)
        if not self._missing and self.outcome is None:
            self.thread.start()

    def _run(self) -> None:
        CANCELLED.set(self.cancelled)
        values = [self._values[key] for key in self.job.needs]
        try:
            self.outcome = attempt(self.job, values, "caller", 1, blas=True)
        except BaseException as error:
            self._connection.fail(error)
        self._connection.wake()
