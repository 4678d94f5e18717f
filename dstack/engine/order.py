"""What a run asks whenever cores come free: which of the ready jobs starts, on how many threads.

The run describes its jobs and its room. An `Order` answers, and may learn from the jobs that end.
The one here does not know how long jobs take; a stack's policy supplies its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dstack.engine.job import Done, Job


class Room(NamedTuple):
    """The cores and the memory of a run."""

    cores: int
    free: Mapping[str, int]
    """The free threads of each worker. This machine counts as one worker, named ""."""
    largest: int
    """The most threads that one job can have, once a worker is idle."""
    memory: float = math.inf
    """The bytes that the running jobs may use together."""

    @property
    def widest(self) -> int:
        """The most threads that a job can have now; at least one."""
        return max([1, *self.free.values()])


@dataclass(eq=False)
class Running:
    """A job that has been taken from the queue."""

    job: Job
    since: float
    threads: int
    worker: str = ""


@dataclass(eq=False)
class JobClass:
    """The open jobs that have one `cost_class`."""

    name: str
    open: int = 0
    unstarted_size: float = 0.0
    running: dict[str, Running] = field(default_factory=dict)
    complete: bool = False
    """Whether its last job has succeeded."""
    memory: float = 0.0
    """The most bytes that one of its jobs has been seen to use."""
    users: dict[JobClass, None] = field(default_factory=dict, repr=False)
    """The other classes that need this one's values."""
    producers: dict[JobClass, None] = field(default_factory=dict, repr=False)

    @property
    def unstarted(self) -> int:
        """The number of its jobs that have yet to start."""
        return self.open - len(self.running)


Ready = Mapping[JobClass, Job]
"""The classes to choose from, all of one priority, each with its largest ready job."""


class Order:
    """Starts jobs that consume values before jobs that produce more; otherwise keeps their order.

    A run calls it from any thread, but from one at a time.
    """

    spare_values = 0
    """How many values may wait for their users, beyond one for each core."""

    def choose(
        self, ready: Ready, classes: Collection[JobClass], room: Room, now: float
    ) -> tuple[JobClass, int] | None:
        """Return the class whose job starts now, and its threads. With None, the run asks again."""
        return min(ready, key=lambda each: bool(each.users)), spare_threads(classes, room)

    def learn(self, running: Running, done: Done) -> None:
        """Note that a job has succeeded."""

    def learn_interrupted(self, running: Running, now: float) -> None:
        """Note that a job has been interrupted, and will start again."""


def spare_threads(classes: Collection[JobClass], room: Room) -> int:
    """Return a job's threads, if the jobs that come last share out the cores that would be idle."""
    waiting = sum(min(each.unstarted, at_once(each, room)) for each in classes if each.open)
    return max(1, min(room.widest, sum(room.free.values()) // max(1, waiting)))


def at_once(jobs: JobClass, room: Room) -> int:
    """Return how many jobs of a class have the cores and the memory to run together."""
    return max(1, int(min(room.cores, room.memory / max(1.0, jobs.memory))))
