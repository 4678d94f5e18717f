"""Start a run on the scheduler that the settings ask for."""

from __future__ import annotations

import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from joblib import cpu_count
from joblib.parallel import get_active_backend

from dstack.engine.base import Run
from dstack.engine.job import Done, Failed, Notice, Plan, Settings, Started
from dstack.engine.local.caller import CallerRun
from dstack.engine.local.machine import cpu_limit
from dstack.engine.local.pool import PoolRun
from dstack.engine.order import Order
from dstack.engine.threads import worker_threads
from dstack.engine.warnings import warn

LOCAL_SCHEDULERS = ("threads", "processes")
ADDRESS_SCHEMES = ("tcp://", "tls://")


def start(settings: Settings, order: Order | None = None) -> Run:
    """Return a run, for a `with` statement. Its workers start when it is first given jobs."""
    cores, order = count_cores(settings.n_jobs), order or Order()
    if runs_on_cluster(settings):
        from dstack.engine.cluster.dispatch import ClusterRun

        return ClusterRun(settings, order, cores)
    needs_pool = cores > 1 or settings.isolate or settings.deadline is not None
    if settings.scheduler is None and (_keeps_to_caller(settings) or not needs_pool):
        # As in scikit-learn, n_jobs=1 is one job at a time, on as many threads as it asks for.
        held = settings.one_thread if _configured(settings.n_jobs) == 1 else not worker_threads()
        return CallerRun(settings, order, one_thread=held)
    return PoolRun(settings, order, cores)


def run(plan: Plan, settings: Settings) -> Generator[Done | Failed, None, None]:
    """Yield a plan's outcomes as its jobs end; raise `TimeoutError` at the deadline.

    A failure ends the other jobs of its cost class. Closing the generator cancels what is left.
    """
    jobs = [replace(job, failure_group=job.failure_group or job.cost_class) for job in plan.jobs]
    with start(settings) as live:
        live.add(Plan(tuple(jobs), plan.inputs))
        while not live.finished:
            seconds = None if settings.deadline is None else settings.deadline - time.monotonic()
            if seconds is not None and seconds <= 0:
                kinds = ", ".join(dict.fromkeys(repr(job.cost_class) for job in jobs))
                raise TimeoutError(f"time_limit was reached before the jobs of {kinds} had ended.")
            yield from (event for event in live.wait(seconds) if not isinstance(event, Started))


def complete(plan: Plan, settings: Settings) -> list[Any]:
    """Return the gathered jobs' values in the plan's order. Pass on warnings, and any error."""
    values: dict[str, Any] = {}
    notices: dict[Notice, None] = {}
    with closing(run(plan, settings)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                raise outcome.error
            values[outcome.key] = outcome.value
            notices.update(dict.fromkeys(outcome.notices))
    for category, message in notices:
        warn(message, category)
    return [values[job.key] for job in plan.jobs if job.gather]


def runs_on_cluster(settings: Settings) -> bool:
    """Whether a run with these settings goes to a cluster."""
    if settings.scheduler is not None:
        return settings.scheduler not in LOCAL_SCHEDULERS
    return not _keeps_to_caller(settings) and _has_active_client()


def count_cores(n_jobs: int | None) -> int:
    """Read `n_jobs` as joblib does, but keep to the limit of a container or a Slurm job."""
    n_jobs, limit = _configured(n_jobs), cpu_limit()
    return max(1, min(cpu_count(), limit) + 1 + n_jobs) if n_jobs < 0 else min(n_jobs, limit)


def _configured(n_jobs: int | None) -> int:
    return (get_active_backend()[1] or 1) if n_jobs is None else n_jobs


def _keeps_to_caller(settings: Settings) -> bool:
    """Whether one job was asked for, or the caller is itself a worker. The CPU count is ignored."""
    return _configured(settings.n_jobs) == 1 or worker_threads() is not None


def _has_active_client() -> bool:
    # There is no client unless distributed is imported, which is slow.
    if "distributed" in sys.modules:
        from distributed import default_client

        with suppress(ValueError):
            return default_client() is not None
    return False


if TYPE_CHECKING:
    from dstack.engine.cluster.connection import Connection


class Capacity(NamedTuple):
    """The size of a cluster, or of this machine. Memory is in bytes; None means no limit."""

    slots: int
    """The number of jobs that can run at once."""
    memory: int | None
    """The limit of the largest worker."""
    total_memory: int | None = None
    """The sum of the workers' limits."""
    thread_memory: int | None = None
    """The least that any worker has for each of its threads."""


def capacity(settings: Settings) -> Capacity:
    """Ask the cluster, or this machine, for its size."""
    if not runs_on_cluster(settings):
        # Unlike psutil, this knows of a container's limit.
        from distributed.system import MEMORY_LIMIT

        cores = count_cores(settings.n_jobs)
        return Capacity(cores, MEMORY_LIMIT, MEMORY_LIMIT, MEMORY_LIMIT // cores)
    with connected(settings) as connection:
        workers = identity(connection)["workers"].values()
    limits = [worker.get("memory_limit") for worker in workers]
    slots = max(1, sum(worker["nthreads"] for worker in workers))
    if not (limits and all(limits)):
        return Capacity(slots, None)
    per_thread = min(worker["memory_limit"] // worker["nthreads"] for worker in workers)
    return Capacity(slots, max(limits), sum(limits), per_thread)


@contextmanager
def connected(settings: Settings) -> Iterator[Connection]:
    """Yield a connection whose client is ready."""
    from dstack.engine.cluster.connection import connect

    with connect(settings.scheduler) as connection:
        while connection.client is None:
            connection.wait(0.05)
        yield connection


def identity(connection: Connection) -> dict[str, Any]:
    """Return the scheduler's description of itself and of all its workers."""
    answers: list[dict[str, Any]] = []
    connection.describe(answers.append)
    while not answers:
        connection.wait(0.05)
    return answers[0]
