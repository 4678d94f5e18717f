"""Decide which job starts next. Every scheduler asks an agenda, so all order work alike.

Nothing is known of a job's cost until another of its group has run. So one job of each group
goes first, and after that the longest, which leaves the short ones to fill the gaps at the end.

Under a deadline only complete groups count, and any job of unknown cost may hold its slot to the
end. So the order is that of `_Rank`, and within a rank the group with the least work left.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Set
from dataclasses import dataclass, field
from enum import IntEnum

from dstack.engine.job import Done, Expired, Failed, Job, Outcome, Plan

# A group can have many thousands of ready jobs; the choice is among the first few.
_CHOICE = 32


class _Rank(IntEnum):
    """A group's claim to a slot under a deadline, weakest first."""

    HOPELESS = 0
    """It would not be complete in time even with every slot."""
    ON_TRIAL = 1
    """Its first job is still running."""
    FEASIBLE = 2
    UNTRIED = 3
    CHEAP = 4
    """It needs no more than an equal share of the time left."""


@dataclass
class _Group:
    size_left: float = 0.0
    ready: OrderedDict[str, Job] = field(default_factory=OrderedDict)
    running: dict[str, float] = field(default_factory=dict)
    """When each running job started."""
    seconds: float = 0.0
    size_done: float = 0.0
    feeds: set[str] = field(default_factory=set)
    """The other groups that need this one's values."""

    def choice(self, count: int = _CHOICE) -> list[Job]:
        """Return the ready jobs that are next in line."""
        return list(itertools.islice(self.ready.values(), count))

    def rate(self, now: float) -> float:
        """Seconds per unit of size: measured, or guessed from how long a job has been running."""
        if self.size_done:
            return self.seconds / self.size_done
        # A job that has run for some time is expected to run as long again.
        return 2 * (now - min(self.running.values())) if self.running else math.inf


class Agenda:
    """The state of one run: what is waiting, ready, running and no longer needed."""

    def __init__(self, plan: Plan, deadline: float | None = None) -> None:
        """`deadline` is a reading of `time.monotonic`."""
        self.jobs = {job.key: job for job in plan.jobs}
        self._deadline = deadline
        self._open = dict(self.jobs)
        self._waits = {job.key: set(job.needs) & self.jobs.keys() for job in plan.jobs}
        self._users: dict[str, dict[str, None]] = {job.key: {} for job in plan.jobs}
        self._followers: dict[str, list[Job]] = {}
        self._groups = {job.cost_class: _Group() for job in plan.jobs}
        self._held: set[str] = set()
        self._spent: list[str] = []
        for job in plan.jobs:
            self._groups[job.cost_class].size_left += job.size
            for need in self._waits[job.key]:
                self._users[need][job.key] = None
                self._groups[self.jobs[need].cost_class].feeds |= {job.cost_class} - {
                    self.jobs[need].cost_class
                }
            for key in job.after:
                self._waits[job.key].add(key)
                self._followers.setdefault(key, []).append(job)
            if not self._waits[job.key]:
                self._groups[job.cost_class].ready[job.key] = job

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
        groups = [g for g in self._groups.values() if g.ready]
        if len(self._held) > slots:
            # Use up the values that wait on the workers before making more of them.
            groups = [g for g in groups if self._spares_memory(g.choice(1)[0])] or groups
        if not groups:
            return None
        if self._deadline is None:
            group = max(groups, key=lambda g: self._path_seconds(g, now))
        else:
            group = self._most_promising(groups, slots, self._deadline - now)
        job = max(group.choice(), key=lambda j: (j.size, not near.isdisjoint(j.needs)))
        del group.ready[job.key]
        group.running[job.key] = now
        return job

    def put_back(self, job: Job) -> None:
        """Make a started job ready again, as when its worker is lost."""
        group = self._groups[job.cost_class]
        if group.running.pop(job.key, None) is not None:
            group.ready[job.key] = job
            group.ready.move_to_end(job.key, last=False)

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
        group = self._groups[job.cost_class]
        group.seconds += outcome.seconds
        group.size_done += job.size
        if not job.gather:
            self._held.add(job.key)
        for key in self._users[job.key]:
            self._stop_waiting(self.jobs[key], job.key)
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

    def _spares_memory(self, job: Job) -> bool:
        # A job with `after` bounds its own read-ahead. Under a deadline it must not be held back,
        # or a quick model would wait for a slow one to use up its values.
        paced = self._deadline is not None and bool(job.after)
        return paced or not self._held.isdisjoint(job.needs)

    def _stop_waiting(self, job: Job, key: str) -> None:
        if job.key in self._open and key in self._waits[job.key]:
            self._waits[job.key].remove(key)
            if not self._waits[job.key]:
                self._groups[job.cost_class].ready[job.key] = job

    def _fail(self, job: Job, error: BaseException) -> list[Outcome]:
        outcomes: list[Outcome] = [Failed(job.key, error)]
        members = [
            job,
            *(other for other in self._open.values() if other.cost_class == job.cost_class),
        ]
        users = [key for member in members for key in self._users[member.key]]
        for key in users:
            if key in self._open and self.jobs[key].cost_class != job.cost_class:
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
            group = self._groups[job.cost_class]
            group.size_left -= job.size
            group.running.pop(job.key, None)
            group.ready.pop(job.key, None)
            for follower in self._followers.get(job.key, ()):
                self._stop_waiting(follower, job.key)
            for need in self.jobs.keys() & set(job.needs):
                del self._users[need][job.key]
                if self._users[need]:
                    continue
                closing.append(self.jobs[need])
                if need in self._held:
                    self._held.remove(need)
                    self._spent.append(need)

    def _path_seconds(self, group: _Group, now: float) -> float:
        """The length of the group's longest ready job, and of what has to follow it."""
        size = max((job.size for job in group.choice()), default=1.0)
        after = [self._path_seconds(self._groups[name], now) for name in group.feeds]
        return group.rate(now) * size + max(after, default=0.0)

    def _most_promising(self, groups: list[_Group], slots: int, seconds: float) -> _Group:
        share = 1 / sum(1 for g in self._groups.values() if g.ready or g.running)

        def claim(group: _Group) -> tuple[_Rank, float]:
            if group.running and not group.size_done:
                return _Rank.ON_TRIAL, -len(group.running)
            if group.feeds:
                return max(claim(self._groups[name]) for name in group.feeds)
            if not group.size_done:
                return _Rank.UNTRIED, 0
            rate = group.seconds / group.size_done
            work = rate * (group.size_left - sum(self.jobs[key].size for key in group.running))
            longest = rate * max((job.size for job in group.choice()), default=0.0)
            if max(work / slots, longest) > seconds:
                return _Rank.HOPELESS, -work
            return (_Rank.CHEAP if work <= share * seconds * slots else _Rank.FEASIBLE), -work

        on_trial = [g for g in self._groups.values() if g.running and not g.size_done]
        if slots > 1 and sum(len(g.running) for g in on_trial) >= slots - 1:
            # Work that is sure to end keeps the last slot.
            sure = [g for g in groups if g.size_done and claim(g)[0] >= _Rank.FEASIBLE]
            groups = sure or groups
        return max(groups, key=claim)
