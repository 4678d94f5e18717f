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

from dstack.engine import parcel
from dstack.engine.cluster.link import Link, call

# Just under the size at which Dask warns of a large graph.
_PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 8


class Inputs:
    """The inputs of one run."""

    def __init__(self, link: Link, values: Mapping[str, Any]) -> None:
        self.futures: dict[str, Future] = {}
        self.unportable: dict[str, parcel.Unportable] = {}
        self.sent = False
        self._link = link
        self._steps = self._send_all(values)
        self._in_flight: set[Any] = set()
        self._address = ""

    def send(self, address: str) -> None:
        """Send some more, to this worker. `sent` tells when all have arrived."""
        self._address = address
        while len(self._in_flight) < _PIECES_IN_FLIGHT:
            if next(self._steps, None) is None:
                self.sent = not self._in_flight
                return

    def _send_all(self, values: Mapping[str, Any]) -> Iterator[Future]:
        for key, value in values.items():
            try:
                packed = parcel.pack(value)
            except parcel.Unportable as error:
                self.unportable[key] = error
                continue
            parts = [np.frombuffer(part, np.uint8) for part in (packed.data, *packed.buffers)]
            sizes = [len(part) for part in parts]
            if sum(sizes) <= _PIECE_BYTES:
                self.futures[key] = self._submit(key, "join", sizes, *parts)
            else:
                pieces = []
                for part in parts:
                    for start in range(0, len(part), _PIECE_BYTES):
                        pieces.append(self._submit(key, "piece", part[start:][:_PIECE_BYTES]))
                        yield pieces[-1]
                self.futures[key] = self._submit(key, "join", sizes, *pieces)
                # Once joined, the pieces leave the worker but stay known to the scheduler.
                self._link.release(*pieces)
                self._in_flight -= {piece.key for piece in pieces}
            yield self.futures[key]

    def _submit(self, key: str, *task: Any) -> Future:
        future = self._link.submit(
            ("input", key), (call, *task), workers=[self._address], allow_other_workers=True
        )
        self._in_flight.add(future.key)
        self._link.await_end(future, functools.partial(self._arrived, future))
        return future

    def _arrived(self, future: Future, error: BaseException | None) -> None:
        self._in_flight.remove(future.key)
        if error is not None:
            raise RuntimeError(
                f"The input {future.key[1]!r} could not be put on a worker, which needs memory for"
                " twice its size. Use larger workers, or pass a Dask collection."
            ) from error
