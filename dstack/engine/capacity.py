"""Find out the size of the place where plans will run, before they do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from dstack.engine.job import Settings
from dstack.engine.run import count_cores, runs_on_cluster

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
