"""Keep track of a run's jobs: which are waiting, ready, running and no longer needed.

Every scheduler takes its jobs from a `JobQueue`, so all order work alike. It starts no thread and
takes no lock.
"""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from dstack.engine.job import Done, Failed, Job
from dstack.engine.ordering import CostClass, longest_first, most_promising

# A class can have many thousands of ready jobs; the choice is among the first few.
_CANDIDATES = 32
# Under a deadline a quick model runs ahead through the folds, and slow ones keep its values held.
_MORE_HELD_UNDER_DEADLINE = 32


@dataclass(eq=False)
class _Entry:
    job: Job
    cost: CostClass
    priority: float
    """Its own, or the best of its users'."""
    waits: set[str] = field(default_factory=set)
    producers: list[_Entry] = field(default_factory=list)
    users: dict[str, _Entry] = field(default_factory=dict)
    followers: list[_Entry] = field(default_factory=list)
    """The jobs that wait for this one, for its value or only for its end."""
    ready: bool = False

    @property
    def bucket(self) -> tuple[object, ...]:
        """The key under which it waits. Jobs with the same key can start in the same places."""
        return self.cost, self.job.in_caller, self.job.exclusive, *self.job.resources.items()


_Bucket = OrderedDict[str, _Entry]


class JobQueue:
    """The jobs of one run. A job is open until it has an outcome or is cancelled."""

    def __init__(self, deadline: float | None = None) -> None:
        """`deadline` is a reading of `time.monotonic`."""
        self._deadline = deadline
        self._open: dict[str, _Entry] = {}
        self._held: dict[str, _Entry] = {}
        """The jobs that have ended and whose values are still needed."""
        self._ready: dict[float, dict[tuple[object, ...], _Bucket]] = {}
        self._classes: defaultdict[str, CostClass] = defaultdict(CostClass)
        self._failure_groups: defaultdict[str, dict[str, _Entry]] = defaultdict(dict)
        self._running = 0
        self._spent: list[str] = []
        self._closed: list[str] = []

    def __len__(self) -> int:
        """Return the number of open jobs."""
        return len(self._open)

    def __contains__(self, key: str) -> bool:
        """Whether the job is open, or its value is held."""
        return key in self._open or key in self._held

    @property
    def unstarted(self) -> int:
        """The number of jobs that have yet to start."""
        return len(self._open) - self._running

    @property
    def has_ready(self) -> bool:
        """Whether a job could start."""
        return bool(self._ready)

    def add(self, jobs: Iterable[Job]) -> None:
        """Add jobs with new keys, each after those it needs. Any other need is an input."""
        added = []
        for job in jobs:
            entry = _Entry(job, self._classes[job.cost_class], job.priority)
            for key in dict.fromkeys(job.needs):
                if (producer := self._open.get(key) or self._held.get(key)) is not None:
                    entry.producers.append(producer)
                    producer.users[job.key] = entry
                    if producer.cost is not entry.cost:
                        producer.cost.users[entry.cost] = entry.cost.producers[producer.cost] = None
            entry.waits = {key for key in (*job.needs, *job.after) if key in self._open}
            for key in entry.waits:
                self._open[key].followers.append(entry)
            if job.failure_group is not None:
                self._failure_groups[job.failure_group][job.key] = entry
            entry.cost.open += 1
            entry.cost.unstarted_size += job.size
            self._open[job.key] = entry
            added.append(entry)
        self._inherit(producer for entry in added for producer in entry.producers)
        for entry in added:
            if not entry.waits:
                self._enqueue(entry)

    def prioritize(self, priorities: Mapping[str, float]) -> None:
        """Change the priorities of open jobs, and of the jobs that they need."""
        entries = [self._open[key] for key in priorities if key in self._open]
        for entry in entries:
            if not entry.users:
                self._set_priority(entry, priorities[entry.job.key])
        self._inherit(producer for entry in entries for producer in entry.producers)

    def take(
        self,
        slots: int,
        *,
        near: Callable[[Job], bool] = lambda job: False,
        can_start: Callable[[Job], bool] = lambda job: True,
        idle: bool = True,
    ) -> Job | None:
        """Start the best ready job, given that `slots` jobs can run at once.

        Among equals, a job goes first whose values are `near`. `can_start` may go by a job's
        `resources` and `in_caller` only. An exclusive job waits until the workers are `idle`.
        """
        for priority in sorted(self._ready, reverse=True):
            buckets = [
                bucket for bucket in self._ready[priority].values() if can_start(_first(bucket))
            ]
            shared = [bucket for bucket in buckets if not _first(bucket).exclusive]
            if buckets and not (shared or idle):
                return None
            if buckets := shared or buckets:
                entry = self._choose(buckets, slots, near)
                self._dequeue(entry)
                self._running += 1
                entry.cost.running[entry.job.key] = time.monotonic()
                entry.cost.unstarted_size -= entry.job.size
                return entry.job
        return None

    def put_back(self, key: str, *, interrupted: bool = False) -> None:
        """Make a running job ready again, because its worker was lost or it was `interrupted`."""
        entry = self._open[key]
        cost, age = entry.cost, time.monotonic() - entry.cost.running.pop(key)
        self._running -= 1
        cost.unstarted_size += entry.job.size
        if interrupted:
            cost.interrupted_after = max(cost.interrupted_after, age)
        self._enqueue(entry).move_to_end(key, last=interrupted)

    def settle(self, outcome: Done | Failed) -> list[Done | Failed]:
        """Record an open job's outcome; return it with the failures that follow from it.

        A failure ends the job's failure group, and fails the jobs that need the values which will
        now never be made.
        """
        entry = self._open[outcome.key]
        if isinstance(outcome, Failed):
            return self._fail(entry, outcome.error)
        entry.cost.seconds += outcome.seconds
        entry.cost.size_done += entry.job.size
        if entry.users:
            self._held[outcome.key] = entry
        elif not entry.job.gather:
            self._spent.append(outcome.key)
        self._close([entry])
        entry.cost.complete = not entry.cost.open
        return [outcome]

    def cancel(self, keys: Iterable[str]) -> None:
        """End open jobs with no outcome, and with them the jobs that need their values."""
        ending = {key: self._open[key] for key in keys if key in self._open}
        unseen = list(ending.values())
        while unseen:
            users = {k: user for k, user in unseen.pop().users.items() if k not in ending}
            ending |= users
            unseen += users.values()
        self._close(list(ending.values()))

    def spent(self) -> list[str]:
        """Return, once each, the jobs whose values nothing needs any more."""
        spent, self._spent = self._spent, []
        return spent

    def closed(self) -> list[str]:
        """Return, once each, the jobs that are no longer open, with an outcome or without."""
        closed, self._closed = self._closed, []
        return closed

    def _choose(self, buckets: list[_Bucket], slots: int, near: Callable[[Job], bool]) -> _Entry:
        """Return the job to start, from buckets of equal priority."""
        # A scarce resource must not stand idle while other jobs take every thread.
        buckets = [bucket for bucket in buckets if _first(bucket).resources] or buckets
        more = 0 if self._deadline is None else _MORE_HELD_UNDER_DEADLINE
        if len(self._held) > slots + more:
            # Use up the values that wait on the workers before making more of them.
            buckets = [
                bucket for bucket in buckets if self._frees_memory(_first(bucket))
            ] or buckets
        by_class, sizes = {}, {}
        for bucket in buckets:
            choice = list(itertools.islice(bucket.values(), _CANDIDATES))
            by_class[choice[0].cost] = choice
            sizes[choice[0].cost] = max([entry.job.size for entry in choice])
        now = time.monotonic()
        if self._deadline is None:
            cost = longest_first(sizes, now)
        else:
            cost = most_promising(sizes, self._classes.values(), slots, self._deadline - now)
        return max(by_class[cost], key=lambda e: (e.job.size, near(e.job)))

    def _frees_memory(self, job: Job) -> bool:
        """Whether the job may start while too many values are held: it uses one of them."""
        # A job with `after` bounds its own read-ahead. Under a deadline it must not be held back,
        # or a quick model would wait for a slow one to use up its values.
        paced = self._deadline is not None and bool(job.after)
        return paced or any(key in self._held for key in job.needs)

    def _enqueue(self, entry: _Entry) -> _Bucket:
        bucket = self._ready.setdefault(entry.priority, {}).setdefault(entry.bucket, OrderedDict())
        bucket[entry.job.key], entry.ready = entry, True
        return bucket

    def _dequeue(self, entry: _Entry) -> None:
        buckets, name = self._ready[entry.priority], entry.bucket
        del buckets[name][entry.job.key]
        entry.ready = False
        if not buckets[name]:
            del buckets[name]
        if not buckets:
            del self._ready[entry.priority]

    def _set_priority(self, entry: _Entry, priority: float) -> None:
        if moves := entry.ready and priority != entry.priority:
            self._dequeue(entry)
        entry.priority = priority
        if moves:
            self._enqueue(entry)

    def _inherit(self, producers: Iterable[_Entry]) -> None:
        """Give these jobs the best priority of their users, and so on up the chain."""
        stale = dict.fromkeys(producers)
        while stale:
            entry, _ = stale.popitem()
            if entry.users and self._is_open(entry):
                best = max(user.priority for user in entry.users.values())
                if best != entry.priority:
                    self._set_priority(entry, best)
                    stale |= dict.fromkeys(entry.producers)

    def _is_open(self, entry: _Entry) -> bool:
        # A key may be used again once its job has ended.
        return self._open.get(entry.job.key) is entry

    def _fail(self, first: _Entry, error: BaseException) -> list[Done | Failed]:
        outcomes: list[Done | Failed] = []
        ending: dict[str, _Entry] = {}
        failing = [first]
        for entry in failing:
            if entry.job.key not in ending:
                outcomes.append(Failed(entry.job.key, error))
                name = entry.job.failure_group
                members = {entry.job.key: entry} if name is None else self._failure_groups[name]
                ending |= members
                failing += [user for member in members.values() for user in member.users.values()]
        self._close(list(ending.values()))
        return outcomes

    def _close(self, closing: list[_Entry]) -> None:
        """End these jobs, and the producers that nothing else needs."""
        producers = []
        for entry in closing:
            if not self._is_open(entry):
                continue
            job, cost = entry.job, entry.cost
            del self._open[job.key]
            self._closed.append(job.key)
            if entry.ready:
                self._dequeue(entry)
            cost.open -= 1
            if cost.running.pop(job.key, None) is None:
                cost.unstarted_size -= job.size
            else:
                self._running -= 1
            if job.failure_group is not None:
                del self._failure_groups[job.failure_group][job.key]
            for follower in entry.followers:
                follower.waits.remove(job.key)
                if not follower.waits and self._is_open(follower):
                    self._enqueue(follower)
            for producer in entry.producers:
                del producer.users[job.key]
                if producer.users:
                    producers.append(producer)
                elif self._held.pop(producer.job.key, None) is not None:
                    self._spent.append(producer.job.key)
                else:
                    closing.append(producer)
            entry.followers, entry.producers = [], []
        self._inherit(producers)


def _first(bucket: _Bucket) -> Job:
    return next(iter(bucket.values())).job
