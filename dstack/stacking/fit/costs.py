"""The cost model: what the jobs of each model take, and how much threads help them.

The order of the fits, their threads, a deadline, a budget and the progress bar all use it. It is
given the measured times, and never reads a clock. A job's name here is its `cost_class`: the name
of its model, or of the steps that several models share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import geometric_mean
from typing import NamedTuple

_USUAL_SERIAL, _LEAST_SERIAL = 0.1, 0.01
# Times on two numbers of threads that are closer than this ratio differ mostly by chance.
_TELLING_RATIO = 1.5
_SHORTEST = 0.01  # seconds; a quicker fit says nothing of the machine's speed


class Estimate(NamedTuple):
    """What a model's fit is expected to take, before any has been measured."""

    seconds: float
    family: str
    """The estimates for the models of one family tend to be wrong by the same factor."""


class _Totals(NamedTuple):
    """Sums over some jobs that have ended."""

    jobs: int = 0
    size: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def plus(self, size: float, seconds: float, cpu_seconds: float) -> _Totals:
        return _Totals(
            self.jobs + 1, self.size + size, self.seconds + seconds, self.cpu_seconds + cpu_seconds
        )

    @property
    def rate(self) -> float:
        return self.seconds / self.size if self.size else 0.0


class Scaling(NamedTuple):
    """Amdahl's law: a job takes `size * work * (serial + (1 - serial) / threads)` seconds."""

    work: float
    serial: float

    def seconds(self, size: float, threads: int) -> float:
        """Return what a job of this size takes on this many threads."""
        return size * self.work * (self.serial + (1 - self.serial) / threads)

    def threads_for(self, size: float, seconds: float) -> float:
        """Return the fewest threads on which a job ends in time; infinity if none are enough."""
        alone = size * self.work
        if alone <= seconds:
            return 1
        left = seconds - alone * self.serial
        return math.ceil(alone * (1 - self.serial) / left - 1e-9) if left > 0 else math.inf

    @classmethod
    def of(cls, rate: float, threads: int, serial: float) -> Scaling:
        """Return the law of jobs that take `rate` seconds per unit of size on these threads."""
        return cls(rate / (serial + (1 - serial) / threads), serial)


class Costs:
    """What is known of one run's jobs. One thread may update it while another reads it."""

    def __init__(
        self,
        estimates: Mapping[str, Estimate] | None = None,
        threads: Mapping[str, float] | None = None,
    ) -> None:
        """`threads` are the most that each model says it can use; one, if it is not named."""
        self.estimates, self._threads = estimates or {}, threads or {}
        self._totals: dict[str, _Totals] = {}
        self._by_threads: dict[str, dict[int, _Totals]] = {}
        self._scalings: dict[str, Scaling] = {}
        self._unfinished: dict[str, float] = {}

    def observe(
        self, name: str, size: float, seconds: float, threads: int | None = None, cpu: float = 0.0
    ) -> None:
        """Note a job that has ended. `threads` is None for one that was found in the cache."""
        self._totals[name] = self._totals.get(name, _Totals()).plus(size, seconds, cpu)
        if threads is not None:
            seen = self._by_threads.setdefault(name, {})
            seen[threads] = seen.get(threads, _Totals()).plus(size, seconds, cpu)
            serial, usual = self._serial(name), max(seen, key=lambda count: seen[count].seconds)
            self._scalings[name] = Scaling.of(seen[usual].rate, usual, serial)

    def observe_unfinished(self, name: str, seconds: float) -> None:
        """Note that a job has run this long without ending."""
        self._unfinished[name] = max(seconds, self.unfinished(name))

    def unfinished(self, name: str) -> float:
        """Return the longest that a job has been seen to run without ending."""
        return self._unfinished.get(name, 0.0)

    def rate(self, name: str) -> float | None:
        """Return the seconds per unit of size that the jobs have taken; None until one ends."""
        return self._totals[name].rate if name in self._totals else None

    def mean_seconds(self, name: str) -> float | None:
        """Return the mean seconds of the jobs that have ended; None until one has."""
        totals = self._totals.get(name)
        return None if totals is None else totals.seconds / totals.jobs

    def expected_seconds(self, names: list[str]) -> dict[str, float]:
        """Return each job's mean seconds, or its estimate corrected by what others have taken."""
        ratios: dict[str, list[float]] = {}
        for name, estimate in self.estimates.items():
            if (seen := self.mean_seconds(name)) is not None:
                ratio = (seen + _SHORTEST) / (estimate.seconds + _SHORTEST)
                ratios.setdefault(estimate.family, []).append(ratio)
        usual = geometric_mean([1.0, *map(geometric_mean, ratios.values())])

        def expected(name: str) -> float:
            if (seen := self.mean_seconds(name)) is not None:
                return seen
            seconds, family = self.estimates.get(name, (0.0, ""))
            ratio = geometric_mean([usual, *ratios.get(family, ())])
            return max(seconds * ratio, self.unfinished(name))

        return {name: expected(name) for name in names}

    def scaling(self, name: str) -> Scaling | None:
        """Return how the jobs' time depends on their threads; None until one has run to its end."""
        return self._scalings.get(name)

    def guess(self, name: str, rate: float, threads: int) -> Scaling:
        """Return the scaling of jobs that are assumed to take `rate` on these threads."""
        return Scaling.of(rate, threads, self._serial(name))

    def most_threads(self, name: str) -> float:
        """Return the most threads that can help a job."""
        declared, scaling = self._threads.get(name, 1), self._scalings.get(name)
        if scaling is None:
            return declared
        # A model with no thread parameter may still have shown that it gains, through BLAS.
        return 1 if scaling.serial == 1 else declared if declared > 1 else math.inf

    def _serial(self, name: str) -> float:
        """Return the share of a job that threads do not shorten."""
        seen = self._by_threads.get(name, {})
        few, many = min(seen, default=1), max(seen, default=1)
        if many >= _TELLING_RATIO * few and seen[few].rate:
            parallel = (seen[few].rate - seen[many].rate) / (1 / few - 1 / many)
            if parallel <= 0:
                return 1.0
            serial = max(0.0, seen[many].rate - parallel / many)
            return max(_LEAST_SERIAL, serial / (serial + parallel))
        # The cores that were busy bound the gain from above only, since threads spin while they
        # wait. A job that used hardly one core was waiting for something else, such as a GPU.
        if many > 1 and 0 < seen[many].seconds < 2 * seen[many].cpu_seconds:
            busy = seen[many].cpu_seconds / seen[many].seconds
            return min(1.0, max(_USUAL_SERIAL, (many / busy - 1) / (many - 1)))
        return _USUAL_SERIAL if self._threads.get(name, 1) > 1 else 1.0
