"""Decide which job starts next. Every scheduler asks an agenda, so all order work alike.

Nothing is known of a job's cost until another of its group has run. So one job of each group
goes first, and after that the longest, which leaves the short ones to fill the gaps at the end.
Under a deadline the order is the reverse: the group that can be completed soonest goes first.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field

from dstack.engine.job import Done, Expired, Failed, Job, Outcome, Plan


@dataclass
class _Group:
    size_left: float = 0.0
    ready: deque[Job] = field(default_factory=deque)
    running: dict[str, float] = field(default_factory=dict)
    """When each running job started."""
    seconds: float = 0.0
    size_done: float = 0.0
    feeds: set[str] = field(default_factory=set)
    """The other groups that need this one's values."""

    def rate(self, now: float) -> float:
        """Seconds per unit of size: measured, or guessed from how long a job has been running."""
        if self.size_done:
            return self.seconds / self.size_done
        # A job that has run for some time is expected to run as long again.
        return 2 * (now - min(self.running.values())) if self.running else math.inf


class Agenda:
    """The state of one run: what is waiting, ready, running and no longer needed."""

    def __init__(self, plan: Plan, *, hurry: bool = False) -> None:
        self.jobs = {job.key: job for job in plan.jobs}
        self._hurry = hurry
        self._open = dict(self.jobs)
        self._waits = {job.key: set(job.needs) & self.jobs.keys() for job in plan.jobs}
        self._users: dict[str, set[str]] = {job.key: set() for job in plan.jobs}
        self._groups = {job.group: _Group() for job in plan.jobs}
        self._held: set[str] = set()
        self._spent: list[str] = []
        for job in plan.jobs:
            self._groups[job.group].size_left += job.size
            for need in self._waits[job.key]:
                self._users[need].add(job.key)
                self._groups[self.jobs[need].group].feeds |= {job.group} - {self.jobs[need].group}
            if not self._waits[job.key]:
                self._groups[job.group].ready.append(job)

    @property
    def finished(self) -> bool:
        """Whether no job is left to wait for."""
        return not self._open

    @property
    def unstarted(self) -> int:
        """The number of jobs that have yet to start."""
        return len(self._open) - sum(len(group.running) for group in self._groups.values())

    def is_open(self, key: str) -> bool:
        """Whether the job's outcome is still wanted."""
        return key in self._open

    def take(self, slots: int, near: Set[str] = frozenset()) -> Job | None:
        """Start the best ready job, given that `slots` jobs can run at once.

        Among equals, a job goes first that needs one of the values `near`.
        """
        now = time.monotonic()
        groups = [g for g in self._groups.values() if g.ready and self._may_start(g, slots)]
        if len(self._held) > slots:
            # Use up the values that wait on the workers before making more of them.
            groups = [g for g in groups if self._held.intersection(g.ready[0].needs)] or groups
        if not groups:
            return None
        group = max(groups, key=lambda g: self._urgency(g, now))
        job = max(group.ready, key=lambda j: (j.size, not near.isdisjoint(j.needs)))
        group.ready.remove(job)
        group.running[job.key] = now
        return job

    def put_back(self, job: Job) -> None:
        """Make a started job ready again, as when its worker is lost."""
        group = self._groups[job.group]
        if group.running.pop(job.key, None) is not None:
            group.ready.appendleft(job)

    def settle(self, outcome: Done | Failed) -> list[Outcome]:
        """Record an outcome; return it with the failures that follow from it.

        A failure ends its group, whose other jobs get no outcome, and fails the jobs that need
        the group's values. A late outcome of an ended job is ignored.
        """
        if outcome.key not in self._open:
            return []
        job = self.jobs[outcome.key]
        if isinstance(outcome, Failed):
            return self._fail(job, outcome.error)
        group = self._groups[job.group]
        group.seconds += outcome.seconds
        group.size_done += job.size
        if not job.gather:
            self._held.add(job.key)
        for key in sorted(self._users[job.key]):
            self._waits[key].discard(job.key)
            if not self._waits[key]:
                self._groups[self.jobs[key].group].ready.append(self.jobs[key])
        self._close(job)
        return [outcome]

    def expire(self) -> list[Outcome]:
        """End every open job."""
        expired: list[Outcome] = [Expired(key) for key in self._open]
        for job in list(self._open.values()):
            self._close(job)
        return expired

    def spent(self) -> list[str]:
        """Return, once each, the jobs whose values nothing needs any more."""
        spent, self._spent = self._spent, []
        return spent

    def _fail(self, job: Job, error: BaseException) -> list[Outcome]:
        outcomes: list[Outcome] = [Failed(job.key, error)]
        members = [job, *(other for other in self._open.values() if other.group == job.group)]
        users = [key for member in members for key in sorted(self._users[member.key])]
        for key in users:
            if key in self._open and self.jobs[key].group != job.group:
                outcomes += self._fail(self.jobs[key], error)
        for member in members:
            self._close(member)
        return outcomes

    def _close(self, job: Job) -> None:
        closing = [job]
        while closing:
            job = closing.pop()
            if self._open.pop(job.key, None) is None:
                continue
            group = self._groups[job.group]
            group.size_left -= job.size
            if group.running.pop(job.key, None) is None and job in group.ready:
                group.ready.remove(job)
            for need in self.jobs.keys() & set(job.needs):
                self._users[need].discard(job.key)
                if self._users[need]:
                    continue
                closing.append(self.jobs[need])
                if need in self._held:
                    self._held.remove(need)
                    self._spent.append(need)

    def _may_start(self, group: _Group, slots: int) -> bool:
        """Under a deadline, a group of unknown cost never takes the last slot from the others."""
        if not self._hurry or group.size_done or len(group.running) < max(1, slots - 1):
            return True
        return not any(other.ready for other in self._groups.values() if other is not group)

    def _urgency(self, group: _Group, now: float) -> tuple[float, float]:
        after = [self._urgency(self._groups[name], now) for name in group.feeds]
        rate = group.rate(now)
        if not self._hurry:
            size = max((job.size for job in group.ready), default=1.0)
            return 0, rate * size + max((seconds for _, seconds in after), default=0.0)
        if after:
            return max(after)
        if group.size_done:
            return 1, -rate * group.size_left
        return (0, -len(group.running)) if group.running else (2, 0)
