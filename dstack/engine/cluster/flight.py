"""One job on one worker, from its submission until its outcome is safe."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from distributed import Future

from dstack.engine import serialize
from dstack.engine.cluster import tasks
from dstack.engine.cluster.crew import Worker
from dstack.engine.cluster.inputs import Inputs
from dstack.engine.cluster.link import Link
from dstack.engine.job import Done, Failed, Job


class Flight:
    """A job that has been submitted.

    Its task is tied to the worker, so Dask never reruns it: a job that crashed one worker would
    crash the next. The exception is a task whose value stays on the cluster, since Dask has to
    make that again if it is lost. It is free to move, and quarantines itself if it does.
    """

    def __init__(
        self,
        link: Link,
        job: Job,
        needs: Sequence[Future],
        worker: Worker,
        threads: int,
        *,
        quarantined: bool,
    ) -> None:
        self.job, self.worker, self.threads, self.quarantined = job, worker, threads, quarantined
        self.sent_at = time.monotonic()
        self.looked_at = False
        """Whether the worker has been asked if the task is running."""
        self._link = link
        self._outcome: Done | Failed | None = None
        self._upload: Inputs | None = None
        stays = not (job.gather or job.durable)
        submit = functools.partial(link.submit, worker=worker.address, tied=not stays)
        packed = serialize.pack(job, whole=True).data
        call = (tasks.perform, packed, job.key, threads, "" if quarantined else worker.address)
        self.task = self.report = submit((job.cost_class, job.key), (*call, *needs))
        if stays:
            self.report = submit(("report", job.key), (tasks.report, self.task))
        worker.busy += threads

    def receive(self, answer: tasks.Packed) -> None:
        """Take in the value of `report`."""
        try:
            if answer.outcome:
                # A durable value goes back as an input, which Dask can restore without any job.
                self._outcome = serialize.unpack(serialize.Serialized(answer.outcome, []))
                self._upload = Inputs(self._link, {self.job.key: answer.parcel})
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
        self.worker.busy -= self.threads
        self._link.release(self.task, self.report)
        if self._upload is not None:
            self._upload.cancel()

    def keep(self) -> Future:
        """Like `end`, but leave the job's value on the cluster, and return its future."""
        self.worker.busy -= self.threads
        self.worker.holds.add(self.job.key)
        self._link.release(self.report)
        return self.task if self._upload is None else self._upload.future(self.job.key)
