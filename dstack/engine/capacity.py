"""What can be known of the place where plans will run, before they do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from dstack.engine.job import Settings
from dstack.engine.run import count_cores, runs_on_cluster

if TYPE_CHECKING:
    from dstack.engine.cluster.link import Link


class Capacity(NamedTuple):
    """The size of a cluster, or of this machine."""

    slots: int
    """The number of jobs that can run at once."""
    memory: int | None
    """The bytes that the largest worker may use; None if it has no limit."""


def capacity(settings: Settings) -> Capacity:
    """Ask the cluster, or this machine, for its size."""
    if not runs_on_cluster(settings):
        # Unlike psutil, this knows of a container's limit.
        from distributed.system import MEMORY_LIMIT

        return Capacity(count_cores(settings.n_jobs), MEMORY_LIMIT)
    with connected(settings) as link:
        workers = identity(link)["workers"].values()
    limits = [worker["memory_limit"] for worker in workers]
    slots = max(1, sum(worker["nthreads"] for worker in workers))
    return Capacity(slots, max(limits) if limits and all(limits) else None)


@contextmanager
def connected(settings: Settings) -> Iterator[Link]:
    """Yield a link whose client is ready."""
    from dstack.engine.cluster.link import open_link

    with open_link(settings.scheduler) as link:
        while link.client is None:
            link.wait(0.05)
        yield link


def identity(link: Link) -> dict[str, Any]:
    """Return the scheduler's description of itself and of all its workers."""
    answers: list[dict[str, Any]] = []
    link.describe(answers.append)
    while not answers:
        link.wait(0.05)
    return answers[0]
