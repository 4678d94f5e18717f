"""Drive one fit of a distributed booster from the client, and never wait for it without bound."""

from __future__ import annotations

import contextvars
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from concurrent.futures import Future as ThreadFuture
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.utils import parse_timedelta
from distributed import Client, Future, Lock
from distributed.comm import get_address_host
from sklearn.pipeline import Pipeline

from dstack.engine import warnings as job_warnings
from dstack.engine.attempt import cancellation
from dstack.engine.run import connected
from dstack.partitioned.bodies import ByFold, Timed, Trainer
from dstack.partitioned.boosters import estimators, libraries, rows, workers
from dstack.partitioned.callers_code import Steps
from dstack.partitioned.layout import FoldId, Partitioned
from dstack.partitioned.piecewise import leading_steps
from dstack.partitioned.sources import Reads
from dstack.plan.probe import Probe

ATTEMPTS = 3
"""How often a fit is started before the loss of a worker ends it."""

_TICK_SECONDS, _POLL_SECONDS = 0.01, 0.5
# How long a fit waits for workers that are busy or restarting, once it has enough of them.
_GRACE_SECONDS = 5.0
# How long a worker gets to answer, and the library to end once its tasks are cancelled.
_ANSWER_SECONDS = 5.0
# LightGBM finds a column's bins from one worker's rows, so a few rows go to fewer workers.
_LEAST_ROWS_PER_WORKER = 100


class _WorkerLost(Exception):
    """A worker of the fit has left the cluster."""


class _OrderedClient(Client):
    """LightGBM ranks its workers in the order of `who_has`, and the ranks decide the bins."""

    def who_has(self, futures: Any = None, **options: Any) -> Any:
        found = super().who_has(futures, **options)
        return found if futures is None else {each.key: found[each.key] for each in futures}


def fit_on_cluster(
    trainer: Trainer,
    fold: FoldId,
    X: Partitioned,
    reads: Reads,
    constants: Mapping[str, Any],
    *begun: ByFold,
) -> ByFold:
    """Return one split's local model.

    `constants` is the metadata that is not per row. `begun` has the model's pipeline, if steps
    before the booster have been fitted.
    """
    timed = replace(begun[0][fold]) if begun else Timed(None)
    with connected(X.scan.settings) as connection:
        assert connection.client is not None
        address, security = connection.client.scheduler.address, connection.client.security
    expected = 1
    for _ in range(ATTEMPTS):
        model = trainer.unfitted(fold)
        if begun:
            model.steps[:-1] = begun[0][fold].value.steps[:-1]
        # With a client of its own, all that the library has submitted can be cancelled.
        with _OrderedClient(address, security=security, set_as_default=False) as client:
            fit = _Fit(client, trainer, fold, X, timed.probe)
            try:
                with trainer.timing(timed, fold), fit.holding_workers(expected):
                    local = fit.run(model, reads, constants)
            except _WorkerLost as error:
                lost, expected = error.args[0], len(fit.threads)
                continue
        if isinstance(model, Pipeline):
            model.steps[-1] = model.steps[-1][0], local
        timed.value = model if isinstance(model, Pipeline) else local
        return {fold: timed}
    raise RuntimeError(
        f"The distributed fit lost a worker {ATTEMPTS} times, most recently {lost}. The workers' "
        "logs give the cause; often they have too little memory."
    )


class _Fit:
    """One attempt at a fit."""

    def __init__(
        self, client: Client, trainer: Trainer, fold: FoldId, X: Partitioned, probe: Probe | None
    ) -> None:
        self._checks = trainer.model.own_code, probe
        self._client, self._trainer, self._fold, self._X = client, trainer, fold, X
        self._token, self._cancelled = f"dstack-{uuid.uuid4().hex}", cancellation()
        self._timeout = parse_timedelta(dask.config.get("dstack.booster-timeout", "10m"))
        self._counts = X.training(fold).sum(axis=0)
        self.threads: dict[str, int] = {}
        """The fit's workers, with the threads of each."""
        self._limits: list[int | None] = []

    @contextmanager
    def holding_workers(self, expected: int) -> Iterator[None]:
        """Lock the cluster, since two fits at once can deadlock, and choose the workers."""
        with self._client.as_current():
            lock = Lock("dstack-booster")
            while not lock.acquire(timeout=_POLL_SECONDS):
                self._check_wanted()
            try:
                self._choose_workers(expected)
                yield
            finally:
                self._ask(workers.end, among=None)
                lock.release()

    def run(self, model: Any, reads: Reads, constants: Mapping[str, Any]) -> Any:
        """Load the rows, fit the model's booster, and return its local twin."""
        booster, classes = estimators.booster_of(model), self._trainer.model.kind != "value"
        counts = self._counts[self._counts > 0] if classes else None
        lightgbm = estimators.is_lightgbm(booster)
        pad = len(counts) if counts is not None and lightgbm else 0
        data = self._load(model, reads, constants, pad)
        callback = partial(workers.count_round, self._token)
        # Tasks that the library does not place itself must not move to other workers.
        executor = self._token if lightgbm else "default"
        with dask.annotate(workers=list(self.threads), executor=executor):
            fit = _in_thread(partial(libraries.fit_booster, booster, data, counts, callback))
        try:
            self._wait(fit.done)
            return fit.result()
        except CancelledError:
            self._stop(fit, lightgbm=lightgbm)
            raise
        except BaseException:
            self._abort(fit, lightgbm=lightgbm)
            # The library's error can come before the scheduler has missed the worker.
            self._check_workers()
            raise

    def _choose_workers(self, expected: int) -> None:
        """Find the workers that have a free thread, waiting briefly for those that have not."""
        begun: dict[str, Future] = {}
        began = time.monotonic()
        size = self._X.scan.n_bytes * self._counts.sum() / self._X.scan.n_rows
        while True:
            self._check_wanted()
            present, waited = sorted(self._client.nthreads()), time.monotonic() - began
            for address in set(present) - begun.keys():
                there: Any = {"workers": [address], "pure": False}
                begun[address] = self._client.submit(
                    partial(workers.begin, self._token, *self._checks), **there
                )
            free = {a: begun[a].result(self._timeout) for a in present if begun[a].done()}
            limits = [limit for _, limit in free.values()]
            total = sum(limits) if all(limits) else None
            if len(free) >= max(expected, len(present)) or (free and waited > _GRACE_SECONDS):
                try:
                    estimators.check_memory([self._trainer.model.name], size, total)
                    break
                except MemoryError:
                    if waited > min(self._timeout, 12 * _GRACE_SECONDS):
                        raise
            if waited > self._timeout:
                raise self._stalled("No worker has had a free thread")
            time.sleep(_TICK_SECONDS if waited < 1 else _POLL_SECONDS)
        chosen = list(free)[: max(1, int(self._counts.sum()) // _LEAST_ROWS_PER_WORKER)]
        self.threads = {address: free[address][0] for address in chosen}
        self._limits = [free[address][1] for address in chosen]

    def _load(
        self, model: Any, reads: Reads, constants: Mapping[str, Any], pad: int
    ) -> dict[str, Any]:
        """Return the arguments of the booster's `fit`, once the rows are on the workers."""
        X, trainer = self._X, self._trainer
        route = trainer.model.route
        keywords = libraries.booster_keywords(model, route)
        per_row = {k: v for k, v in keywords.items() if route[v] not in constants}
        used = np.any(X.training(self._fold), axis=1).tolist()
        steps = leading_steps(model)
        if steps or not rows.has_categories(X.scan.header):
            # Otherwise a partition with only test rows is read too, for the categories it names.
            reads = {i: read for (i, read), use in zip(reads.items(), used, strict=True) if use}
        sizes = np.array(self._limits if all(self._limits) else [1] * len(self._limits), float)
        on_read = partial(workers.count_read, self._token)
        dealer = rows.Dealer(
            trainer, self._fold, Steps(steps), per_row, sizes / sizes.sum(), on_read
        )
        names = {"X", "y", *per_row, *(["sample_weight"] if pad else [])}
        shares = rows.load(self._client, self.threads, X.scan.sources, reads, dealer, pad)
        held = [
            rows.columns_of(self._client, worker, share, sorted(names))
            for worker, share in zip(self.threads, shares, strict=True)
        ]
        del shares
        futures = [future for columns in held for future in columns.values()]
        self._wait(
            lambda: all(f.done() for f in futures) or any(f.status == "error" for f in futures)
        )
        for failed in (future for future in futures if future.status == "error"):
            self._check_workers()
            failed.result()
        others = {k: constants[route[keywords[k]]] for k in keywords.keys() - per_row}
        return rows.collections(held) | others

    def _wait(self, done: Callable[[], bool], *, cancellable: bool = True) -> None:
        """Wait while the fit is wanted, has all its workers, and advances."""
        polled = advanced = time.monotonic()
        progress = 0
        while not done():
            if cancellable:
                self._check_wanted()
            time.sleep(_TICK_SECONDS)
            if (now := time.monotonic()) > polled + _POLL_SECONDS:
                polled, count = now, self._check_workers()
                if count > progress:
                    advanced, progress = now, count
                elif now > advanced + self._timeout:
                    raise self._stalled("No partition has been read and no round has ended")

    def _check_wanted(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def _check_workers(self) -> int:
        """Raise if a worker has been lost. Return a count that grows while the fit advances."""
        counts = self._ask(workers.progress, among=self._present())
        restarted = {address for address, count in counts.items() if count is None}
        if lost := restarted | (self.threads.keys() - set(self._present())):
            raise _WorkerLost(min(lost))
        return sum(counts.values())

    def _present(self) -> list[str]:
        return list(self.threads.keys() & self._client.nthreads())

    def _stop(self, fit: ThreadFuture[Any], *, lightgbm: bool) -> None:
        """End a healthy fit at its next round, which leaves every worker as it was."""
        rounds = self._ask(workers.pause, among=self._present())
        self._ask(workers.stop_at, max(rounds.values(), default=0) + 1, among=self._present())
        try:
            self._wait(fit.done, cancellable=False)
        except (_WorkerLost, TimeoutError):
            self._abort(fit, lightgbm=lightgbm)

    def _abort(self, fit: ThreadFuture[Any], *, lightgbm: bool) -> None:
        """Free the workers of a fit that cannot go on."""
        client = self._client
        client.cancel([Future(key, client) for key in list(client.futures)])
        if lightgbm:
            hosts = {socket.gethostbyname(get_address_host(address)) for address in self.threads}
            self._ask(workers.disconnect, hosts, among=self._present())
        # XGBoost locks the workers, and unlocks them only if its client is still open.
        with suppress(TimeoutError, CancelledError):
            fit.exception(_ANSWER_SECONDS)

    def _ask(self, function: Any, *arguments: Any, among: Sequence[str] | None) -> dict[str, Any]:
        """Return the answers of the workers that give one in time, busy or not."""
        with suppress(TimeoutError):
            return self._client.run(
                *(function, self._token, *arguments),
                workers=among,  # type: ignore[arg-type]
                on_error="ignore",
                callback_timeout=_ANSWER_SECONDS,
            )
        return {}

    def _stalled(self, what: str) -> TimeoutError:
        return TimeoutError(
            f"{what} for {self._timeout:g} s, so the distributed fit was stopped. The workers may "
            "be short of memory, or unable to reach each other's ports. To wait longer, use "
            "dask.config.set({'dstack.booster-timeout': '1h'})."
        )


def _in_thread(function: Callable[[], Any]) -> ThreadFuture[Any]:
    """Call on a thread that has this one's Dask client, annotations and warnings."""
    return workers.ThreadPerTask().submit(
        contextvars.copy_context().run, job_warnings.carried(function)
    )
