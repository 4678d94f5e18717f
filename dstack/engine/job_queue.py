"""Keep track of a run's jobs: which are waiting, ready, running and no longer needed.

Every scheduler takes its jobs from a `JobQueue`, so all order work alike. It starts no thread,
takes no lock and reads no clock.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from dstack.engine.job import Done, Failed, Job
from dstack.engine.order import JobClass, Order, Room, Running

# A class can have many thousands of ready jobs; the choice is among the first few.
_CANDIDATES = 32


@dataclass(eq=False)
class _Entry:
    job: Job
    peers: JobClass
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
        return self.peers, self.job.in_caller, self.job.exclusive, *self.job.resources.items()


_Bucket = OrderedDict[str, _Entry]


class JobQueue:
    """The jobs of one run. A job is open until it has an outcome or is cancelled."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._open: dict[str, _Entry] = {}
        self._held: dict[str, _Entry] = {}
        """The jobs that have ended and whose values are still needed."""
        self._ready: dict[float, dict[tuple[object, ...], _Bucket]] = {}
        self._classes: dict[str, JobClass] = {}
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
            peers = self._classes.setdefault(job.cost_class, JobClass(job.cost_class))
            entry = _Entry(job, peers, job.priority)
            for key in dict.fromkeys(job.needs):
                if (producer := self._open.get(key) or self._held.get(key)) is not None:
                    entry.producers.append(producer)
                    producer.users[job.key] = entry
                    if producer.peers is not entry.peers:
                        producer.peers.users[entry.peers] = entry.peers.producers[
                            producer.peers
                        ] = None
            entry.waits = {key for key in (*job.needs, *job.after) if key in self._open}
            for key in entry.waits:
                self._open[key].followers.append(entry)
            if job.failure_group is not None:
                self._failure_groups[job.failure_group][job.key] = entry
            entry.peers.open += 1
            entry.peers.unstarted_size += job.size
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
        room: Room,
        now: float,
        *,
        near: Callable[[Job], bool] = lambda job: False,
        can_start: Callable[[Job], bool] = lambda job: True,
        idle: bool = True,
        lowest: float = -math.inf,
    ) -> Running | None:
        """Start the ready job that the order chooses, among those of the highest priority.

        Among equals, a job goes first whose values are `near`. `can_start` may go by a job's
        `resources` and `in_caller` only. An exclusive job waits until the workers are `idle`. No
        job starts whose priority is below `lowest`, or for which there would not be the memory.
        """
        spare = math.inf
        if self._running and room.memory < math.inf:
            taken = sum(each.memory * len(each.running) for each in self._classes.values())
            spare = max(0.0, room.memory - taken)
        for priority in sorted((p for p in self._ready if p >= lowest), reverse=True):
            buckets = [
                bucket
                for bucket in self._ready[priority].values()
                if can_start(job := _first(bucket))
                and self._classes[job.cost_class].memory <= spare
            ]
            shared = [bucket for bucket in buckets if not _first(bucket).exclusive]
            if buckets and not (shared or idle):
                return None
            if buckets := shared or buckets:
                return self._start_one(buckets, room, now, near)
        return None

    def put_back(self, key: str, *, interrupted_at: float | None = None) -> None:
        """Make a running job ready again: at the front, unless it was interrupted for its time."""
        entry = self._open[key]
        running = entry.peers.running.pop(key)
        self._running -= 1
        entry.peers.unstarted_size += entry.job.size
        if interrupted_at is not None:
            self._order.learn_interrupted(running, interrupted_at)
        self._enqueue(entry).move_to_end(key, last=interrupted_at is not None)

    def note_memory(self, job: Job, size: float) -> None:
        """Note that a running job uses this many bytes, which each of its class then needs."""
        peers = self._classes[job.cost_class]
        peers.memory = max(peers.memory, size)

    def settle(self, outcome: Done | Failed) -> list[Done | Failed]:
        """Record an open job's outcome; return it with the failures that follow from it.

        A failure ends the job's failure group, and fails the jobs that need the values which will
        now never be made.
        """
        entry = self._open[outcome.key]
        if isinstance(outcome, Failed):
            return self._fail(entry, outcome.error)
        self._order.learn(entry.peers.running[outcome.key], outcome)
        if entry.users or entry.job.lasting:
            self._held[outcome.key] = entry
        elif not entry.job.gather:
            self._spent.append(outcome.key)
        self._close([entry])
        entry.peers.complete = not entry.peers.open
        return [outcome]

    def cancel(self, keys: Collection[str]) -> None:
        """End open jobs with no outcome, and with them the jobs that need their values.

        The value of a lasting job that has ended goes too, unless an open job needs it.
        """
        for key in keys:
            if key in self._held and not self._held[key].users:
                del self._held[key]
                self._spent.append(key)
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

    def _start_one(
        self, buckets: list[_Bucket], room: Room, now: float, near: Callable[[Job], bool]
    ) -> Running | None:
        """Start a job from buckets of equal priority, unless the order would rather wait."""
        # A scarce resource must not stand idle while other jobs take every thread.
        buckets = [bucket for bucket in buckets if _first(bucket).resources] or buckets
        if len(self._held) > room.cores + self._order.spare_values:
            # Use up the values that wait on the workers before making more of them.
            buckets = [
                bucket for bucket in buckets if self._frees_memory(_first(bucket))
            ] or buckets
        by_class, ready = {}, {}
        for bucket in buckets:
            choice = list(itertools.islice(bucket.values(), _CANDIDATES))
            by_class[choice[0].peers] = choice
            ready[choice[0].peers] = max(choice, key=lambda entry: entry.job.size).job
        if (chosen := self._order.choose(ready, self._classes.values(), room, now)) is None:
            return None
        peers, threads = chosen
        entry = max(by_class[peers], key=lambda e: (e.job.size, near(e.job)))
        self._dequeue(entry)
        self._running += 1
        peers.unstarted_size -= entry.job.size
        threads = room.cores if entry.job.exclusive else threads
        running = peers.running[entry.job.key] = Running(entry.job, now, threads)
        return running

    def _frees_memory(self, job: Job) -> bool:
        """Whether the job may start while too many values are held: it uses one of them."""
        # A job with `after` bounds its own read-ahead. An order that lets values wait wants quick
        # jobs to run ahead of slow ones, so then such a job is not held back.
        paced = bool(self._order.spare_values and job.after)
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
            job, peers = entry.job, entry.peers
            del self._open[job.key]
            self._closed.append(job.key)
            if entry.ready:
                self._dequeue(entry)
            peers.open -= 1
            if peers.running.pop(job.key, None) is None:
                peers.unstarted_size -= job.size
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
                elif producer.job.key not in self._held:
                    closing.append(producer)
                elif not producer.job.lasting:
                    del self._held[producer.job.key]
                    self._spent.append(producer.job.key)
            entry.followers, entry.producers = [], []
        self._inherit(producers)


def _first(bucket: _Bucket) -> Job:
    return next(iter(bucket.values())).job
