"""What runs on a cluster's workers."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from distributed import Reschedule, get_worker

from dstack.engine import serialize
from dstack.engine.attempt import attempt, portable
from dstack.engine.cluster import child, packages, workarounds
from dstack.engine.job import Done, Failed, Job
from dstack.engine.local.shared_memory import Shared
from dstack.engine.threads import worker_threads


class Packed:
    """A value on a cluster. It moves as the bytes that it came in, so moving it cannot fail."""

    def __init__(
        self, data: Any, buffers: Sequence[Any], outcome: bytes = b"", failed: bool = False
    ) -> None:
        self.outcome = outcome
        """For the value of a job that is not gathered, the job's pickled outcome."""
        self.failed = failed
        """Whether the value is a `Failed`."""
        self.serialized = serialize.Serialized(data, list(buffers))
        self.shared = Shared(self.serialized)
        """The value for child processes, which is written once for all their jobs."""
        self._lock = threading.Lock()
        self._values: list[Any] = []

    def value(self) -> Any:
        """Return the value, which is rebuilt once in each process, around the same buffers."""
        with self._lock:
            if not self._values:
                self._values.append(serialize.unpack(self.serialized))
        return self._values[0]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        wrap = pickle.PickleBuffer if protocol >= 5 else bytearray
        data, buffers = self.serialized
        return Packed, (wrap(data), [wrap(buffer) for buffer in buffers], self.outcome, self.failed)

    def __sizeof__(self) -> int:
        data, buffers = self.serialized
        return sum(memoryview(part).nbytes for part in (data, *buffers))


def check(
    expected: packages.Versions, pickles: list[bytes], modules: list[str], children: int
) -> packages.Versions:
    """Return how this worker's packages differ from those expected, and start some children."""
    if not children or packages.version("Python") != expected["Python"]:
        return packages.differences(expected, pickles)
    samples = serialize.Samples()
    samples.pickles, samples.modules = pickles, modules
    with child.starting(children, samples):
        return packages.differences(expected, pickles)


def piece(data: np.ndarray, *_: np.ndarray) -> np.ndarray:
    """Hold a piece of an input."""
    return data


def join(sizes: Sequence[int], *pieces: np.ndarray) -> Packed:
    """Put an input's pickle and buffers together, from pieces that each lie within one."""
    parts, rest = [], iter(pieces)
    for size in sizes:
        parts.append(np.empty(size, np.uint8))
        filled = 0
        while filled < size:
            data = next(rest)
            parts[-1][filled : filled + len(data)] = data
            filled += len(data)
    return Packed(parts[0], parts[1:])


def perform(packed_job: bytes, key: str, threads: int, trusted_at: str, *needs: Any) -> Packed:
    """Run a job: in this process if it is the worker `trusted_at`, else in a child.

    The result is the job's outcome, unless the job is not gathered and succeeds. Then it is the
    job's value, with the outcome attached.
    """
    try:
        job = serialize.unpack(serialize.Serialized(packed_job, []))
        outcome = _attempt(job, threads, trusted_at, needs)
        if isinstance(outcome, Done) and not job.gather:
            report = serialize.pack(outcome.without_value(), whole=True).data
            return Packed(*serialize.pack(outcome.value), report)
        return Packed(*serialize.pack(portable(outcome)), failed=isinstance(outcome, Failed))
    except serialize.Unportable as error:
        return Packed(*serialize.pack(portable(Failed(key, error))), failed=True)


def report(result: Packed) -> Packed:
    """Return the outcome alone of a job that is not gathered."""
    return Packed(result.outcome, []) if result.outcome else result


def _attempt(job: Job, threads: int, trusted_at: str, needs: Sequence[Any]) -> Done | Failed:
    for need in needs:
        # A value was lost, and Dask's attempt to make it again failed.
        if isinstance(need, Packed) and need.failed:
            return Failed(job.key, need.value().error)
    worker = get_worker()
    if alone := worker.state.nthreads == 1:
        threads *= worker_threads() or 1
    if worker.address == trusted_at:
        values = [need.value() if isinstance(need, Packed) else need for need in needs]
        return attempt(job, values, str(worker.name), threads, blas=alone)
    stored = [need.shared if isinstance(need, Packed) else Shared(need) for need in needs]
    cancelled = functools.partial(workarounds.is_cancelled, worker, worker.get_current_task())
    outcome = child.attempt(job, stored, threads, worker.memory_manager.memory_limit, cancelled)
    if outcome is None:
        # Dask forgets the task, or runs it again if it has since been asked for anew.
        raise Reschedule
    if isinstance(outcome, Done):
        outcome = dataclasses.replace(outcome, worker=str(worker.name))
    return outcome
