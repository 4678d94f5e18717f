"""What runs on a cluster's workers."""

from __future__ import annotations

import dataclasses
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from distributed import get_worker

from dstack.engine import serialize
from dstack.engine.attempt import attempt, portable
from dstack.engine.cluster import quarantine
from dstack.engine.job import Done, Failed
from dstack.engine.run import worker_threads


class Packed:
    """A value on a cluster. It moves as the bytes that it came in, so moving it cannot fail."""

    def __init__(self, data: Any, buffers: Sequence[Any], outcome: bytes = b"") -> None:
        self.outcome = outcome
        """For the value of a job that is not gathered, the job's pickled outcome."""
        self.parcel = serialize.Serialized(data, list(buffers))
        self._lock = threading.Lock()
        self._values: list[Any] = []

    def value(self) -> Any:
        """Return the value, which is rebuilt once in each process, around the same buffers."""
        with self._lock:
            if not self._values:
                self._values.append(serialize.unpack(self.parcel))
        return self._values[0]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        wrap = pickle.PickleBuffer if protocol >= 5 else bytearray
        data, buffers = self.parcel
        return Packed, (wrap(data), [wrap(buffer) for buffer in buffers], self.outcome)

    def __sizeof__(self) -> int:
        data, buffers = self.parcel
        return sum(memoryview(part).nbytes for part in (data, *buffers))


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
    """Run a job: in this process if it is the worker `trusted_at`, else in quarantine.

    The result is the job's outcome, unless the job is not gathered and succeeds. Then it is the
    job's value, with the outcome attached.
    """
    try:
        outcome, gather = _attempt(packed_job, key, threads, trusted_at, needs)
        if isinstance(outcome, Done) and not gather:
            report = serialize.pack(outcome.without_value(), whole=True).data
            return Packed(*serialize.pack(outcome.value), report)
        return Packed(*serialize.pack(portable(outcome)))
    except serialize.Unportable as error:
        return Packed(*serialize.pack(portable(Failed(key, error))))


def report(result: Packed) -> Packed:
    """Return the outcome alone of a job that is not gathered."""
    return Packed(result.outcome, []) if result.outcome else result


def _attempt(
    packed_job: bytes, key: str, threads: int, trusted_at: str, needs: Sequence[Any]
) -> tuple[Done | Failed, bool]:
    job = serialize.unpack(serialize.Serialized(packed_job, []))
    values = [need.value() if isinstance(need, Packed) else need for need in needs]
    for value in values:
        # A value was lost, and Dask's attempt to make it again failed.
        if isinstance(value, Failed):
            return Failed(key, value.error), job.gather
    worker = get_worker()
    if alone := worker.state.nthreads == 1:
        threads *= worker_threads() or 1
    if worker.address == trusted_at:
        return attempt(job, values, str(worker.name), threads, blas=alone), job.gather
    outcome = quarantine.attempt(job, values, threads, worker.memory_manager.memory_limit)
    if isinstance(outcome, Done):
        outcome = dataclasses.replace(outcome, worker=str(worker.name))
    return outcome, job.gather
