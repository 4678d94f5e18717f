"""One pass over the partitions: each is read once, for all the jobs that use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from dstack.engine.job import Job

Read = Callable[..., list[Job]]
"""Given a key, a partition's place, `group=` and `after=`, returns the jobs that read it."""


class Pass:
    """Partitions in some order, of which at most `window` are in memory at a time."""

    def __init__(self, name: str, read: Read, order: Iterable[int], window: int):
        self.order = list(order)
        self.after: list[str] = []
        """The jobs without which no partition could be used."""
        self.window = window
        self._name, self._read = name, read
        self._users: dict[int, list[Job]] = {}

    def key(self, step: int) -> str:
        """Return the key of the partition that is read at this step, and see that it is read."""
        self._users.setdefault(step, [])
        return f"__{self._name}-{step}"

    def feed(self, step: int, key: str, body: Any, group: str, *needs: str, **options: Any) -> str:
        """Add a job that is given the partition and then its other `needs`; return its key."""
        job = Job(key, body, (self.key(step), *needs), group, gather=False, **options)
        self._users[step].append(job)
        return key

    def jobs(self) -> list[Job]:
        """Return the reads, each followed by its users. A read waits for an earlier one's."""
        jobs: list[Job] = []
        steps = sorted(self._users)
        for i, step in enumerate(steps):
            after = self.after
            if i >= self.window:
                spent = steps[i - self.window]
                after = [self.key(spent), *(job.key for job in self._users[spent])]
            read = self._read(
                self.key(step), self.order[step], group=f"__{self._name}", after=tuple(after)
            )
            jobs += [*read, *self._users[step]]
        return jobs
