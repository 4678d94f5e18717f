"""The connection to a scheduler.

Any call to a cluster can hang: a scheduler freezes, a worker drops off the network. So questions
are put on the client's event loop, and their answers come back through a queue that the caller
reads with a timeout. All other state is touched by the caller's thread alone.
"""

from __future__ import annotations

import asyncio
import functools
import queue
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, default_client

_TIMEOUTS = {"scheduler-timeout": "25s", "worker-timeout": "5m"}
_CLOSE_SECONDS = 1.0
_TLS_ADVICE = (
    " For TLS, set ca-file, client.cert and client.key under distributed.comm.tls in Dask's"
    " configuration, with a certificate that the scheduler's authority signed."
)


def timeout(name: str) -> float:
    """Return the seconds that Dask's configuration gives for `dstack.<name>`."""
    return parse_timedelta(dask.config.get(f"dstack.{name}", _TIMEOUTS[name]))


def _by_name() -> Callable[..., Any]:
    # A nested function is pickled by value, so the scheduler, which unpickles every task,
    # needs neither dstack nor the time and memory that importing scikit-learn takes.
    def call(name, *arguments):  # type: ignore[no-untyped-def]
        import importlib

        return getattr(importlib.import_module("dstack.engine.cluster.tasks"), name)(*arguments)

    return call


call = _by_name()
"""As a task, `call(name, *arguments)` runs the function of that name in `tasks`."""


class Link:
    """One run's use of a client."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.client: Client | None = None
        self.loop: asyncio.AbstractEventLoop
        self._run = uuid.uuid4().hex[:8]
        self._submitted = 0
        self._futures: dict[Any, Future] = {}
        self._answers: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def attach(self, client: Client) -> None:
        """Start to use a connected client."""
        self.loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self.client = client

    def submit(self, name: tuple[str, str], task: Sequence[Any], **options: Any) -> Future:
        """Submit `(function, *arguments)`. A dashboard groups tasks by `name[0]`."""
        assert self.client is not None
        self._check()
        self._submitted += 1
        key = (*name, f"{self._run}.{self._submitted}")
        future = self.client.submit(*task, key=key, **options)
        self._futures[key] = future
        return future

    def ask(self, question: Callable[[Client], Awaitable[Any]], then: Callable[..., None]) -> None:
        """Have a later `wait` pass the answer to `then`, or the exception in its place."""
        # The coroutine is never cancelled, as Dask shares one request among several futures.
        # Releasing a future is what ends the wait for it.
        client, answers = self.client, self._answers
        assert client is not None

        async def answer() -> None:
            try:
                value = await question(client)
            except (Exception, asyncio.CancelledError) as error:
                value = error
            answers.put(functools.partial(then, value))

        self._check()
        asyncio.run_coroutine_threadsafe(answer(), self.loop)

    def fetch(self, future: Future, then: Callable[[Any], None]) -> None:
        """Have a later `wait` pass the future's value or exception to `then`."""
        self._watch(future, lambda client: client.gather(future), then)

    def await_end(self, future: Future, then: Callable[[Any], None]) -> None:
        """Like `fetch`, but the value stays on the cluster and `then` gets None for it."""
        self._watch(future, lambda _: future.exception(), then)

    def untie(self, *futures: Future) -> None:
        """Let any worker make these values again.

        `allow_other_workers` is not enough: once such a task has found no worker running, Dask
        offers it only to the workers that it names. `Client` has no method for this request.
        """
        untied = {future.key: None for future in futures}
        self.ask(lambda client: client.scheduler.set_restrictions(worker=untied), lambda _: None)

    def wait(self, seconds: float) -> None:
        """Hand out the answers that have come, waiting this long for the first."""
        with suppress(queue.Empty):
            deliver = self._answers.get(timeout=seconds)
            while True:
                self._check()
                deliver()
                deliver = self._answers.get_nowait()
        self._check()
        # A restart cancels every future, perhaps while none is being watched.
        if (oldest := next(iter(self._futures.values()), None)) is not None:
            self._check_wanted(oldest)

    def lost(self, why: str) -> ConnectionError:
        """Return the error for a scheduler that is gone."""
        return ConnectionError(
            f"Lost the Dask scheduler at {self.address}: {why}. Fit again once a scheduler is up;"
            " with memory= set, finished fits are not repeated."
        )

    def fail(self, error: BaseException) -> None:
        """Make `wait` raise. Any thread may call this."""

        def raise_it() -> None:
            raise error

        self._answers.put(raise_it)

    def release(self, *futures: Future) -> None:
        """Cancel tasks or free their values. No answer about them is handed out any more."""
        for future in futures:
            self._futures.pop(future.key, None)
            future.release()

    def release_all(self) -> None:
        """Leave nothing of this run on the cluster."""
        self.release(*self._futures.values())

    def _watch(
        self, future: Future, question: Callable[[Client], Any], then: Callable[[Any], None]
    ) -> None:
        def deliver(answer: Any) -> None:
            if future.key in self._futures:
                self._check_wanted(future)
                then(answer)

        self.ask(question, deliver)

    def _check_wanted(self, future: Future) -> None:
        if future.cancelled():
            raise RuntimeError(
                f"The tasks of this fit were cancelled on the Dask cluster at {self.address},"
                " as happens when it is restarted, or loses data that was scattered to it."
            )

    def _check(self) -> None:
        if self.client is not None and self.client.status != "running":
            raise self.lost("the connection was closed")


@contextmanager
def open_link(address: str | None) -> Iterator[Link]:
    """Borrow the active client, or start to connect to `address`; see `Link.client`."""
    with _borrowed() if address is None else _dialled(address) as link:
        try:
            yield link
        finally:
            link.release_all()


@contextmanager
def _borrowed() -> Iterator[Link]:
    client = default_client()
    if client.asynchronous:
        raise RuntimeError(
            "fit would block the event loop of the active, asynchronous Client. Call it on"
            " another thread, as with `await asyncio.to_thread(stack.fit, X, y)`."
        )
    link = Link(client.scheduler.address)
    link.attach(client)
    yield link


@contextmanager
def _dialled(address: str) -> Iterator[Link]:
    """A blocking `Client(address)` waits for ever on a scheduler that accepts and says nothing."""
    link, runner, over = Link(address), asyncio.new_event_loop(), asyncio.Event()
    seconds = timeout("scheduler-timeout")

    async def hold() -> None:
        client = None
        try:
            client = Client(address, asynchronous=True, set_as_default=False, timeout=seconds)
            link.attach(await asyncio.wait_for(client, seconds))
            # Wakes the caller.
            link.ask(lambda _: asyncio.sleep(0), lambda _: None)
            await asyncio.Event().wait()
        except Exception as error:
            link.fail(_unreachable(address, seconds, error))
        finally:
            if client is not None:
                with suppress(Exception):
                    await asyncio.wait_for(client.close(), _CLOSE_SECONDS)

    async def main() -> None:
        holding = asyncio.create_task(hold())
        await over.wait()
        holding.cancel()
        await asyncio.wait([holding])

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: runner) as running:
            asyncio.set_event_loop(runner)
            running.run(main())

    thread = threading.Thread(target=serve, name="dstack-link", daemon=True)
    thread.start()
    try:
        yield link
    finally:
        runner.call_soon_threadsafe(over.set)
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
