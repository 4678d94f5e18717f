"""Decide, whenever cores become free, which wanted job starts and on how many threads.

Nothing is known of a job's cost until another of its class has run. So one job of each class goes
first, and after that the longest, which leaves the short ones to fill idle cores at the end. Each
job gets the fewest threads with which the whole run ends as soon as it can: more would be wasted on
its serial part, and with fewer it would run on alone while the other cores fell idle.

Under a deadline only complete models count, and any job of unknown cost may hold its core to the
end. So the order is that of `_Rank`, and a job gets only those threads that no other job needs.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from enum import IntEnum

from dstack.engine.job import Done
from dstack.engine.order import JobClass, Order, Ready, Room, Running, at_once, spare_threads
from dstack.stacking.fit.costs import Costs, Scaling

# Under a deadline, a quick model runs ahead through the folds. The shared steps' outputs then stay
# in memory until the slow models have used them.
_SPARE_VALUES_UNDER_DEADLINE = 32
# A first job that has run for some time is assumed to run as long again.
_FIRST_JOB_FACTOR = 2
# Above this many threads most models waste half, so only a measured model gets more.
_MOST_UNTRIED_THREADS = 8
# A job that is shorter than this gains less from threads than it takes to start them.
_SHORT_SECONDS = 0.1
_INSTANT = 1e-3  # seconds; the least time that a job which has just started is assumed to need
_BISECTIONS = 10


class Schedule(Order):
    """Orders a run's jobs by a cost model, which it keeps up to date."""

    def __init__(self, costs: Costs, deadline: float = math.inf, *, timed: bool = False) -> None:
        """In a `timed` run the aim is to fit many models in a given time, and not to end soon."""
        self._costs, self._deadline = costs, deadline
        self._timed = timed
        self.spare_values = _SPARE_VALUES_UNDER_DEADLINE if deadline < math.inf else 0

    def learn(self, running: Running, done: Done) -> None:
        job = running.job
        self._costs.observe(
            job.cost_class, job.size, done.seconds, running.threads, done.cpu_seconds
        )

    def learn_interrupted(self, running: Running, now: float) -> None:
        self._costs.observe_unfinished(running.job.cost_class, now - running.since)

    def choose(
        self, ready: Ready, classes: Collection[JobClass], room: Room, now: float
    ) -> tuple[JobClass, int] | None:
        if self._deadline < math.inf:
            best = _most_promising(self._costs, ready, classes, room.cores, self._deadline - now)
            return best, spare_threads(classes, room)
        in_turn = _longest_first(self._costs, ready, now)
        threaded = (self._costs.most_threads(each.name) > 1 for each in classes if each.unstarted)
        if self._timed or room.largest == 1 or not any(threaded):
            return in_turn[0], spare_threads(classes, room)
        return _Forecast(self._costs, classes, room, now).first_to_start(in_turn, ready)


def _longest_first(costs: Costs, ready: Ready, now: float) -> list[JobClass]:
    """Sort the classes by the time of their next jobs, with what has to follow those."""
    paths: dict[JobClass, float] = {}

    def rate(jobs: JobClass) -> float:
        if (scaling := costs.scaling(jobs.name)) is not None:
            return scaling.work
        if not jobs.running:
            return math.inf
        return _guess(costs, jobs, now).work

    def path(jobs: JobClass) -> float:
        if jobs not in paths:
            # Set before the recursion, since two classes may need each other's values.
            paths[jobs] = rate(jobs) * (ready[jobs].size if jobs in ready else 1.0)
            if jobs.users:
                paths[jobs] += max((path(user) for user in jobs.users if user.open), default=0.0)
        return paths[jobs]

    return sorted(ready, key=path, reverse=True)


def _guess(costs: Costs, jobs: JobClass, now: float) -> Scaling:
    """Return the scaling of a class whose first job is still running."""
    first = next(iter(jobs.running.values()))
    rate = _FIRST_JOB_FACTOR * max(now - first.since, _INSTANT) / (first.job.size or 1.0)
    return costs.guess(jobs.name, rate, first.threads)


class _Forecast:
    """How the rest of a run will go, as far as can be told now."""

    def __init__(self, costs: Costs, classes: Collection[JobClass], room: Room, now: float) -> None:
        self._costs, self._room = costs, room
        self._classes = [each for each in classes if each.open]
        self._scalings = {
            each: costs.scaling(each.name) or _guess(costs, each, now)
            for each in self._classes
            if each.running or costs.scaling(each.name)
        }
        self._ends: list[tuple[float, Running]] = []
        """The running jobs, each with the seconds that it has left, the soonest first."""
        for each, scaling in self._scalings.items():
            for running in each.running.values():
                elapsed = now - running.since
                left = scaling.seconds(running.job.size, running.threads) - elapsed
                # The later a job is, the less reason there is to wait for its end.
                self._ends.append((abs(left), running))
        self._ends.sort(key=lambda end: end[0])

    def first_to_start(self, in_turn: list[JobClass], ready: Ready) -> tuple[JobClass, int] | None:
        """Return the first class whose job should start now, with its threads.

        A job waits for its threads if it then ends sooner. Only jobs that would end during that
        wait may start before it.
        """
        widest, gap = self._room.widest, math.inf
        for jobs in in_turn:
            size, scaling = ready[jobs].size, self._scalings.get(jobs)
            wanted = self._threads(jobs, size)
            threads = min(wanted, widest)
            if scaling is None:
                return jobs, threads
            seconds = scaling.seconds(size, threads)
            if gap == math.inf and wanted > widest:
                wait = self._wait_for(wanted)
                if wait + scaling.seconds(size, wanted) < seconds:
                    gap = wait
                    continue
            if seconds <= gap:
                return jobs, threads
        return None

    def _most(self, jobs: JobClass) -> int:
        return int(min(self._room.largest, self._costs.most_threads(jobs.name)))

    def _threads(self, jobs: JobClass, size: float) -> int:
        """Return the threads that the next job of a class should have."""
        room, most = self._room, self._most(jobs)
        if most == 1:
            return 1
        # Where memory allows only a few of the jobs at once, those have all the cores.
        least = max(spare_threads(self._classes, room), room.cores // at_once(jobs, room))
        if (scaling := self._costs.scaling(jobs.name)) is not None:
            if scaling.seconds(size, 1) < _SHORT_SECONDS:
                return 1
            wanted = scaling.threads_for(size, self._horizon())
        elif jobs.running:
            # Until its first job has ended, a class may be the one that the run will wait for.
            wanted = next(iter(jobs.running.values())).threads
        else:
            # The untried classes that can use threads share the free cores equally.
            untried = [each for each in self._classes if each not in self._scalings]
            threaded = sum(self._most(each) > 1 for each in untried)
            cores = sum(room.free.values()) - (len(untried) - threaded)
            wanted = min(cores // threaded, _MOST_UNTRIED_THREADS)
        return int(min(most, max(least, wanted)))

    def _horizon(self) -> float:
        """Return the least time in which the jobs can end, on threads that the cores can give."""
        cores = self._room.cores
        running = sum(left * each.threads for left, each in self._ends)
        waiting = [
            (each.unstarted, each.unstarted_size / each.unstarted, scaling, self._most(each))
            for each, scaling in self._scalings.items()
            if each.unstarted
        ]

        def needed(seconds: float) -> float:
            """The time in which the cores do all the work, if no job takes over `seconds`."""
            total = running
            for count, size, scaling, most in waiting:
                threads = int(min(most, scaling.threads_for(size, seconds)))
                total += count * threads * scaling.seconds(size, threads)
            return total / cores

        low = max(
            needed(math.inf),
            self._ends[-1][0] if self._ends else 0.0,
            *(scaling.seconds(size, most) for _, size, scaling, most in waiting),
        )
        high = max(low, needed(low))
        for _ in range(_BISECTIONS if high > low else 0):
            middle = (low + high) / 2
            low, high = (low, middle) if needed(middle) <= middle else (middle, high)
        return high

    def _wait_for(self, threads: int) -> float:
        """Return the seconds until one worker has this many threads free."""
        free = dict(self._room.free)
        for left, running in self._ends:
            free[running.worker] = free.get(running.worker, 0) + running.threads
            if free[running.worker] >= threads:
                return left
        return math.inf


class _Rank(IntEnum):
    """A class's priority for a core under a deadline, lowest first."""

    HOPELESS = 0
    """It would not be complete in time even with every core."""
    INTERRUPTED = 1
    """Its first job took too long."""
    ON_TRIAL = 2
    FEASIBLE = 3
    UNTRIED = 4
    CHEAP = 5
    """It needs at most an equal share of the time left; or half, while no class is complete."""


def _most_promising(
    costs: Costs, ready: Ready, classes: Collection[JobClass], cores: int, seconds: float
) -> JobClass:
    """Return the class that does most to have whole classes complete within `seconds`.

    Within a rank, that is the one with the least work left.
    """
    final = [each for each in classes if not each.users]
    share = 1 / max(1, sum(each.open > 0 for each in final))
    if not any(each.complete for each in final):
        share = max(share, 0.5)
    rates = {each: rate for each in classes if (rate := costs.rate(each.name)) is not None}
    claims: dict[JobClass, tuple[_Rank, float]] = {}

    def own_claim(jobs: JobClass) -> tuple[_Rank, float]:
        if jobs not in rates:
            if jobs.running:
                return _Rank.ON_TRIAL, -len(jobs.running)
            overran = costs.unfinished(jobs.name)
            return (_Rank.INTERRUPTED, -overran) if overran else (_Rank.UNTRIED, 0)
        work = sum(rates.get(each, 0.0) * each.unstarted_size for each in (jobs, *jobs.producers))
        longest = rates[jobs] * ready[jobs].size if jobs in ready else 0.0
        if max(work / cores, longest) > seconds:
            return _Rank.HOPELESS, -work
        return (_Rank.CHEAP if work <= share * seconds * cores else _Rank.FEASIBLE), -work

    def claim(jobs: JobClass) -> tuple[_Rank, float]:
        if jobs not in claims:
            claims[jobs] = own_claim(jobs)
            if jobs.users and claims[jobs][0] not in (_Rank.ON_TRIAL, _Rank.INTERRUPTED):
                # A shared step is worth as much as the best model that still waits for it.
                waiting = (user for user in jobs.users if user.unstarted)
                claims[jobs] = max(map(claim, waiting), default=claims[jobs])
        return claims[jobs]

    choice = list(ready)
    on_trial = sum(len(each.running) for each in classes if each not in rates)
    if cores > 1 and on_trial >= cores - 1:
        # Keep one core for the models that are known to finish in time.
        sure = (_Rank.FEASIBLE, _Rank.CHEAP)
        choice = [each for each in choice if each in rates and claim(each)[0] in sure] or choice
    # On a tie, use a shared step's existing output before computing another.
    return max(choice, key=lambda jobs: (claim(jobs), not jobs.users))
