"""Passes over the partitions. In one pass each is read once, for all the jobs that use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dstack.engine.job import Job

Read = Callable[..., list[Job]]
"""Given a key, some partitions' numbers, `cost_class=` and `after=`, returns jobs to read them."""


class Pass:
    """Runs of partitions in some order, of which at most `window` are in memory at a time."""

    def __init__(self, name: str, read: Read, runs: list[list[int]], window: int):
        self.runs, self.window = runs, window
        self.after: list[str] = []
        """The jobs without which no partition could be used."""
        self._name, self._read = name, read
        self._wanted: set[int] = set()
        self._users: dict[int, list[Job]] = {}

    def read(self, step: int, numbers: Iterable[int]) -> str:
        """Have these partitions of a run read. Return the key of the job that reads the run."""
        self._wanted.update(numbers)
        self._users.setdefault(step, [])
        return self._key(step)

    def add_user(self, step: int, job: Job) -> None:
        """Add a job that needs a run. Later reads wait for it, so that runs do not pile up."""
        self._users[step].append(job)

    def jobs(self) -> list[Job]:
        """Return the reads, each followed by its users."""
        jobs: list[Job] = []
        steps = sorted(self._users)
        for i, step in enumerate(steps):
            after: Sequence[Any] = self.after
            if i >= self.window:
                earlier = steps[i - self.window]
                after = [self._key(earlier), *(job.key for job in self._users[earlier])]
            numbers = [number for number in self.runs[step] if number in self._wanted]
            place = {"cost_class": f"__{self._name}", "after": tuple(after)}
            jobs += [*self._read(self._key(step), numbers, **place), *self._users[step]]
        return jobs

    def _key(self, step: int) -> str:
        return f"__{self._name}_{step}"
