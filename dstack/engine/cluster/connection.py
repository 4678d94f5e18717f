"""One run's use of a scheduler.

Any call to a cluster can hang: a scheduler freezes, a worker drops off the network. So questions
are put on the client's event loop, and their answers come back through a queue that the caller
reads with a timeout. All other state is touched by the caller's thread alone.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import operator
import pkgutil
import queue
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from dask.task_spec import Task
from dask.utils import parse_timedelta
from distributed import Client, Future, default_client

from dstack.engine.cluster import workarounds

_TIMEOUTS = {"scheduler-timeout": "25s", "worker-timeout": "5m"}
_CLOSE_SECONDS = 1.0
_LOG = logging.getLogger("distributed.client")
_TLS_ADVICE = (
    " For TLS, set ca-file, client.cert and client.key under distributed.comm.tls in Dask's"
    " configuration, with a certificate that the scheduler's authority signed."
)


def timeout(name: str) -> float:
    """Return the seconds that Dask's configuration gives for `dstack.<name>`."""
    return parse_timedelta(dask.config.get(f"dstack.{name}", _TIMEOUTS[name]))


class Connection:
    """The tasks of one run, and the questions that it has asked."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.client: Client | None = None
        """None until the scheduler has answered."""
        self._loop: asyncio.AbstractEventLoop
        self.run = uuid.uuid4().hex[:8]
        """What the last part of every task's key begins with."""
        self._submitted = 0
        self._futures: dict[Any, Future] = {}
        self._answers: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def attach(self, client: Client) -> None:
        """Start to use a connected client. Any thread may call this."""
        self._loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self.client = client
        self.wake()

    def wake(self) -> None:
        """End a `wait`. Any thread may call this."""
        self._answers.put(lambda: None)

    def fail(self, error: BaseException) -> None:
        """Make `wait` raise. Any thread may call this."""

        def raise_it() -> None:
            raise error

        self._answers.put(raise_it)

    def submit(
        self,
        name: tuple[str, str],
        call: Sequence[Any],
        worker: str,
        *,
        tied: bool = True,
        resources: Mapping[str, float] | None = None,
    ) -> Future:
        """Have a worker run `(function, *arguments)`. A dashboard groups tasks by `name[0]`.

        Dask runs a task that is not `tied` elsewhere if the worker, or later the value, is lost.
        """
        assert self.client is not None
        self._check()
        self._submitted += 1
        key = (*name, f"{self.run}.{self._submitted}")
        function, *arguments = call
        # The function goes by its name. The scheduler, which unpickles every task, then need not
        # import dstack, and no worker is handed the bytecode of another Python.
        found = Task(None, pkgutil.resolve_name, f"{function.__module__}:{function.__name__}")
        future = self._futures[key] = self.client.submit(
            operator.call,
            found,
            *arguments,
            key=key,
            workers=worker,
            allow_other_workers=not tied,
            resources=dict(resources) if resources else None,
        )
        if not tied:
            self.ask(functools.partial(workarounds.lift_restriction, future), lambda _: None)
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
            except BaseException as error:
                value = error
            answers.put(functools.partial(then, value))

        self._check()
        asyncio.run_coroutine_threadsafe(answer(), self._loop)

    def describe(self, then: Callable[[dict[str, Any]], None]) -> None:
        """Have a later `wait` pass on the scheduler's description, or raise if it gives none."""
        seconds = timeout("scheduler-timeout")

        def deliver(answer: Any) -> None:
            if isinstance(answer, TimeoutError):
                raise self.lost(f"it has not answered for {seconds:g} s")
            if isinstance(answer, BaseException):
                raise self.lost() from answer
            then(answer)

        self.ask(lambda c: asyncio.wait_for(workarounds.describe(c), seconds), deliver)

    def fetch(self, future: Future, then: Callable[[Any], None]) -> None:
        """Have a later `wait` pass the task's value or exception to `then`."""
        self._watch(future, lambda client: client.gather(future), then)

    def await_end(self, future: Future, then: Callable[[Any], None]) -> None:
        """Like `fetch`, but the value stays on the cluster and `then` gets None for it."""
        self._watch(future, lambda _: future.exception(), then)

    def wait(self, seconds: float) -> None:
        """Deliver the answers that have arrived, waiting this long for the first."""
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

    def lost(self, why: str = "the connection was closed") -> ConnectionError:
        """Return the error for a scheduler that is gone."""
        return ConnectionError(
            f"Lost the Dask scheduler at {self.address}: {why}. Fit again once a scheduler is up;"
            " with memory= set, finished fits are not repeated."
        )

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
            if future.key not in self._futures:
                return
            self._check_wanted(future)
            # The task did not fail, so the request for its value did.
            if isinstance(answer, OSError) and future.status != "error":
                raise self.lost() from answer
            then(answer)

        self.ask(question, deliver)

    def _check_wanted(self, future: Future) -> None:
        if future.cancelled():
            self._check()
            raise RuntimeError(
                f"The tasks of this fit were cancelled on the Dask cluster at {self.address},"
                " as happens when it is restarted, or loses data that was scattered to it."
            )

    def _check(self) -> None:
        if self.client is not None and self.client.status != "running":
            raise self.lost()


@contextmanager
def connect(address: str | None) -> Iterator[Connection]:
    """Borrow the active client, or start to connect to `address`; see `Connection.client`."""
    with ExitStack() as cleanup:
        if address is None:
            client = _active_client()
            connection = Connection(client.scheduler.address)
            connection.attach(client)
        else:
            connection = Connection(address)
            seconds = timeout("scheduler-timeout")
            cleanup.enter_context(
                _open_client(address, seconds, connection.attach, connection.fail)
            )
        cleanup.callback(connection.release_all)
        yield connection


def _active_client() -> Any:
    client = default_client()
    if client.asynchronous:
        raise RuntimeError(
            "fit would block the event loop of the active, asynchronous Client. Call it on"
            " another thread, as with `await asyncio.to_thread(stack.fit, X, y)`."
        )
    return client


@contextmanager
def _open_client(
    address: str,
    seconds: float,
    on_client: Callable[[Client], None],
    on_error: Callable[[ConnectionError], None],
) -> Iterator[None]:
    """Hold a connection. One of the callbacks is called within `seconds`, on another thread.

    A blocking `Client(address)` waits for ever on a scheduler that accepts and says nothing, so the
    client is an asynchronous one, on an event loop of its own.
    """
    # Dask needs this kind of loop, which is not the default on Windows.
    loop, over = asyncio.SelectorEventLoop(), asyncio.Event()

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
