"""Put a plan's inputs on the cluster.

Scattered data dies with the worker that holds it. So each input is the value of a task instead,
which the scheduler can run again: that costs it one copy. The bytes travel as the arguments of
small tasks, a few at a time, so that no message is large and no process stalls on one. They are
joined on one worker, and the others fetch the input from there when they first need it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from distributed import Future

from dstack.engine import serialize
from dstack.engine.cluster import tasks
from dstack.engine.cluster.connection import Connection
from dstack.engine.job import MAX_ATTEMPTS

# Just under the size at which Dask warns of a large graph.
_PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 8


class Inputs:
    """Values on their way to a cluster. A value may be serialized already, or be a future."""

    def __init__(self, connection: Connection, values: Mapping[str, Any]) -> None:
        self.futures: dict[str, Future] = {}
        self.borrowed = {key: value for key, value in values.items() if isinstance(value, Future)}
        self._unportable: dict[str, serialize.Unportable] = {}
        self.sent = False
        self._connection, self._values = connection, values
        self._address: str | None = None
        self._attempts = 0
        self._steps: Iterator[Future] = iter(())
        self._tasks: list[Future] = []
        self._in_flight: set[Any] = set()

    def send(self, address: str) -> None:
        """Send some more; to this worker, unless another has the first part. See `sent`."""
        if self._address is None:
            self._address, self._steps = address, self._send_all()
            self._attempts += 1
        while len(self._in_flight) < _PIECES_IN_FLIGHT:
            if next(self._steps, None) is None:
                break
        if not self._in_flight:
            self.sent = True
            # The pieces leave the worker, but the scheduler keeps them for as long as the input.
            self._connection.release(*set(self._tasks) - set(self.futures.values()))

    def future(self, key: str) -> Future:
        """Return the future of an input that has been sent."""
        if key in self._unportable:
            raise serialize.Unportable(f"The input {key!r} cannot be sent. {self._unportable[key]}")
        return self.borrowed.get(key) or self.futures[key]

    def restart_if_sent_to(self, address: str) -> None:
        """Start again, if this lost worker was being sent the inputs."""
        if self.sent or address != self._address:
            return
        if self._attempts == MAX_ATTEMPTS:
            raise RuntimeError(
                f"{MAX_ATTEMPTS} workers died while receiving the data, most recently {address}."
                " A worker needs memory for twice the data's size. Use larger workers, or a Dask"
                " collection."
            )
        self.cancel()

    def cancel(self) -> None:
        """Take back all that has been sent."""
        self._connection.release(*self._tasks)
        self._address, self._tasks, self._in_flight = None, [], set()

    def _send_all(self) -> Iterator[Future]:
        for key, value in self._values.items():
            if key in self.borrowed:
                continue
            try:
                packed = value if isinstance(value, serialize.Serialized) else serialize.pack(value)
            except serialize.Unportable as error:
                self._unportable[key] = error
                continue
            parts = [np.frombuffer(part, np.uint8) for part in (packed.data, *packed.buffers)]
            sizes = [len(part) for part in parts]
            pieces: list[Any] = parts
            if sum(sizes) > _PIECE_BYTES:
                pieces = []
                for part in parts:
                    for start in range(0, len(part), _PIECE_BYTES):
                        # Each piece needs the last, so after a loss all go to one worker again.
                        data = part[start:][:_PIECE_BYTES]
                        pieces.append(self._submit(key, tasks.piece, data, *pieces[-1:]))
                        yield pieces[-1]
            self.futures[key] = self._submit(key, tasks.join, sizes, *pieces)
            yield self.futures[key]

    def _submit(self, key: str, *call: Any) -> Future:
        assert self._address is not None
        future = self._connection.submit(("input", key), call, self._address, tied=False)
        self._tasks.append(future)
        self._in_flight.add(future.key)
        self._connection.await_end(future, functools.partial(self._arrived, future))
        return future

    def _arrived(self, future: Future, error: BaseException | None) -> None:
        self._in_flight.remove(future.key)
        if error is not None:
            error.add_note(f"Raised while the data was put on the worker at {self._address}.")
            raise error
