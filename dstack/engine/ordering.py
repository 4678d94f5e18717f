"""Choose, among cost classes with ready jobs of equal priority, the one whose job starts next.

Nothing is known of a job's cost until another of its class has run. So one job of each class
goes first, and after that the longest, which leaves the short ones to fill the gaps at the end.

Under a deadline only complete classes count, and any job of unknown cost may hold its slot to the
end. So the order is that of `_Rank`, and within a rank the class with the least work left.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum


@dataclass(eq=False)
class CostClass:
    """What is known of the jobs that take about the same time per unit of size."""

    open: int = 0
    unstarted_size: float = 0.0
    running: dict[str, float] = field(default_factory=dict)
    """When each running job started."""
    seconds: float = 0.0
    size_done: float = 0.0
    interrupted_after: float = 0.0
    """The longest that a job ran before it was interrupted."""
    complete: bool = False
    """Whether its last job has succeeded."""
    users: dict[CostClass, None] = field(default_factory=dict, repr=False)
    """The other classes that need this one's values."""
    producers: dict[CostClass, None] = field(default_factory=dict, repr=False)

    @property
    def on_trial(self) -> bool:
        """Whether a job is running and none has ended."""
        return bool(self.running) and not self.size_done

    @property
    def work(self) -> float:
        """The seconds that the unstarted jobs will take; zero while that is unknown."""
        return self.seconds / self.size_done * self.unstarted_size if self.size_done else 0.0

    def rate(self, now: float) -> float:
        """Return the seconds per unit of size: measured, or guessed from a running job's age."""
        if self.size_done:
            return self.seconds / self.size_done
        # A job that has run for some time is expected to run as long again.
        return 2 * (now - min(self.running.values())) if self.running else math.inf


Ready = Mapping[CostClass, float]
"""The classes to choose from, each with the size of its next job."""


def longest_first(ready: Ready, now: float) -> CostClass:
    """Return the class whose next job, with what has to follow it, takes longest."""
    paths: dict[CostClass, float] = {}

    def path(cost: CostClass) -> float:
        if cost not in paths:
            # Set before the recursion, since two classes may need each other's values.
            paths[cost] = cost.rate(now) * ready.get(cost, 1.0)
            if cost.users:
                paths[cost] += max((path(user) for user in cost.users if user.open), default=0.0)
        return paths[cost]

    return max(ready, key=path)


class _Rank(IntEnum):
    """A class's claim to a slot under a deadline, weakest first."""

    HOPELESS = 0
    """It would not be complete in time even with every slot."""
    INTERRUPTED = 1
    """Its first job took too long."""
    ON_TRIAL = 2
    FEASIBLE = 3
    UNTRIED = 4
    CHEAP = 5
    """It needs at most an equal share of the time left; or half, while no class is complete."""


def most_promising(
    ready: Ready, classes: Collection[CostClass], slots: int, seconds: float
) -> CostClass:
    """Return the class that does most to have whole classes complete within `seconds`."""
    final = [cost for cost in classes if not cost.users]
    share = 1 / max(1, sum(cost.open > 0 for cost in final))
    if not any(cost.complete for cost in final):
        share = max(share, 0.5)
    claims: dict[CostClass, tuple[_Rank, float]] = {}

    def own_claim(cost: CostClass) -> tuple[_Rank, float]:
        if cost.on_trial:
            return _Rank.ON_TRIAL, -len(cost.running)
        if not cost.size_done:
            overran = cost.interrupted_after
            return (_Rank.INTERRUPTED, -overran) if overran else (_Rank.UNTRIED, 0)
        work = cost.work + sum(producer.work for producer in cost.producers)
        longest = cost.seconds / cost.size_done * ready.get(cost, 0.0)
        if max(work / slots, longest) > seconds:
            return _Rank.HOPELESS, -work
        return (_Rank.CHEAP if work <= share * seconds * slots else _Rank.FEASIBLE), -work

    def claim(cost: CostClass) -> tuple[_Rank, float]:
        if cost not in claims:
            claims[cost] = own_claim(cost)
            if cost.users and claims[cost][0] not in (_Rank.ON_TRIAL, _Rank.INTERRUPTED):
                # A shared step is worth as much as the best model that still waits for it.
                waiting = (user for user in cost.users if user.open > len(user.running))
                claims[cost] = max(map(claim, waiting), default=claims[cost])
        return claims[cost]

    choice = list(ready)
    if slots > 1 and sum(len(cost.running) for cost in classes if cost.on_trial) >= slots - 1:
        # Work that is sure to end keeps the last slot.
        sure = (_Rank.FEASIBLE, _Rank.CHEAP)
        choice = [cost for cost in choice if cost.size_done and claim(cost)[0] in sure] or choice
    # On a tie, a value that exists is used before another is made.
    return max(choice, key=lambda cost: (claim(cost), not cost.users))
