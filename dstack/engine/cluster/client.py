"""Connect to a scheduler by its address.

A blocking `Client(address)` waits for ever on a scheduler that accepts and says nothing, so the
client is an asynchronous one, on an event loop of its own.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from distributed import Client

_CLOSE_SECONDS = 1.0
_LOG = logging.getLogger("distributed.client")
_TLS_ADVICE = (
    " For TLS, set ca-file, client.cert and client.key under distributed.comm.tls in Dask's"
    " configuration, with a certificate that the scheduler's authority signed."
)


@contextmanager
def open_client(
    address: str,
    seconds: float,
    on_client: Callable[[Client], None],
    on_error: Callable[[ConnectionError], None],
) -> Iterator[None]:
    """Hold a connection. One of the callbacks is called within `seconds`, on another thread."""
    loop, over = asyncio.new_event_loop(), asyncio.Event()

    async def hold() -> None:
        client = None
        try:
            client = Client(address, asynchronous=True, set_as_default=False, timeout=seconds)
            on_client(await asyncio.wait_for(client, seconds))
            await asyncio.Event().wait()
        except Exception as error:
            on_error(_unreachable(address, seconds, error))
        finally:
            if client is not None:
                with suppress(Exception):
                    await asyncio.wait_for(client.close(), _CLOSE_SECONDS)

    async def main() -> None:
        holding = asyncio.create_task(hold())
        await over.wait()
        holding.cancel()
        await asyncio.wait([holding])

    def is_wanted(record: logging.LogRecord) -> bool:
        # A client that is closed while it seeks a dead scheduler logs pages of tracebacks.
        return not (over.is_set() and record.thread == thread.ident)

    def serve() -> None:
        _LOG.addFilter(is_wanted)
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                asyncio.set_event_loop(loop)
                runner.run(main())
        finally:
            _LOG.removeFilter(is_wanted)

    thread = threading.Thread(target=serve, name="dstack-client", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(over.set)
        thread.join(_CLOSE_SECONDS)


def _unreachable(address: str, seconds: float, cause: Exception) -> ConnectionError:
    why = str(cause) or f"no answer in {seconds:g} s"
    error = ConnectionError(
        f"Cannot reach a Dask scheduler at {address}: {why}."
        " Check the address, and that `dask scheduler` runs there."
        + (_TLS_ADVICE if address.startswith("tls://") else "")
    )
    error.__cause__ = cause
    return error
