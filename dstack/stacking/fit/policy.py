"""Decide which fits are wanted, in what order, and on how many threads.

There is one policy, and these are its rules:

    selector    which models stay, and which fits they need: all, a `Race`, or AutoStack's `Budget`
    failures    a model that fails is dropped, as if it had never been there, or ends the fit
    deadline    a model that overruns its share of the time gives way; a late one is dropped
    `Schedule`  the order and the threads of the wanted fits, by the one cost model, `Costs`

A policy reads the results so far and is told the time. It starts and stops nothing itself, so it
is tested with no process and no clock.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dstack.models.threads import most_threads
from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.stacking.fit.costs import Costs, Estimate
from dstack.stacking.fit.results import Results, pairs_of
from dstack.stacking.fit.schedule import Schedule

# The priority of a model that has held a worker for too long: after anything else.
_POSTPONED = -1000


class Underway(NamedTuple):
    """A job that is on a worker now."""

    models: frozenset[str]
    """The names of the models that need it."""
    since: float
    exclusive: bool = False
    """Whether it holds every worker."""


class Retired(NamedTuple):
    """Why a model left a race."""

    folds: tuple[int, ...]
    """The folds that it had run."""
    reason: str

    @classmethod
    def after(cls, folds: tuple[int, ...], training: Training) -> Retired:
        """For a model that added nothing to the others on these folds."""
        return cls(folds, f"retired after {len(folds)} of {len(training.folds)} folds")

    @classmethod
    def without_weight(cls, training: Training) -> Retired:
        """For a model that has run every fold, but that level 2 gives no weight."""
        return cls(tuple(range(len(training.folds))), "retired with no weight")


@dataclass(frozen=True)
class Standing:
    """Where one stack's models stand, given the results so far."""

    models: list[Model]
    """Those that are still in the stack."""
    needed: list[Pair]
    """The fits that the result depends on, whatever is decided later."""
    ahead: dict[Pair, int] = field(default_factory=dict)
    """The fits that may be needed. Spare workers start on those with the lowest number."""
    retired: dict[Model, Retired] = field(default_factory=dict)


class Moment(NamedTuple):
    """The state of a run at the time when the policy is asked."""

    now: float
    running: Mapping[str, Underway]
    slots: int
    costs: Costs
    late: bool
    """Whether the deadline has passed."""


class Selector:
    """Says which models stay in a stack, and which fits they need. This one keeps them all."""

    timed = False
    """Whether it plans the time itself. It is then asked at every event, and its order stands."""

    def observe(self, moment: Moment) -> float:
        """Record the state of the run, and return the latest time at which to be asked again."""
        return math.inf

    def __call__(self, training: Training, models: Sequence[Model], results: Results) -> Standing:
        """Return where these models stand. Any that the policy has dropped are not among them."""
        return Standing(list(models), [pair for m in models for pair in pairs_of(m, training)])


keep_all = Selector()


class Decision(NamedTuple):
    """What is to be done now."""

    wanted: dict[Pair, int] | None
    """Every unfinished fit that should run, with its priority; None if nothing has changed."""
    interrupt: list[str]
    """The keys of running jobs that should give their workers up for now."""
    next_time: float
    """When to ask again, if no job has started or ended by then."""


class Policy:
    """The decisions of one fit, or of one evaluation, which trains a stack per outer fold."""

    def __init__(
        self,
        models: Sequence[Model],
        trainings: Sequence[Training],
        *,
        selector: Selector = keep_all,
        also: Sequence[Pair] = (),
        deadline: float | None = None,
        drop_failed: bool = False,
        estimates: Mapping[str, Estimate] | None = None,
    ) -> None:
        """`also` are fits that are needed whether or not their models stay in a stack."""
        self.models, self.trainings = list(models), trainings
        self.errors: dict[str, BaseException] = {}
        """Why each model that failed or ran late was dropped."""
        self.late = False
        """Whether the deadline has cost a model."""
        self.standings: dict[Training, Standing] = {}
        self.needed: list[Pair] = []
        self._selector, self._also, self._drop_failed = selector, also, drop_failed
        self._deadline = math.inf if deadline is None else deadline
        self._shares_time = deadline is not None and not selector.timed
        # A model on a GPU is not held back by its threads.
        threads = {m.name: most_threads(m.estimator) for m in self.models if not m.resources}
        self.costs = Costs(estimates, threads)
        self.order = Schedule(self.costs, self._deadline, timed=selector.timed)
        """What the run asks which of the wanted fits starts next."""
        self._began: float | None = None
        self._awaited: list[list[Pair]] = [[]]
        self._unfinished: dict[str, list[Pair]] = {}
        self._n_failures = 0
        self._look_again_at = math.inf
        self._postponed: set[str] = set()
        fits = Counter(model.name for model, _ in self.pairs) if deadline is not None else {}
        self._with_one_fit = {name for name, count in fits.items() if count == 1}

    @property
    def pairs(self) -> list[Pair]:
        """Every fit that could come to be wanted."""
        pairs = [pair for t in self.trainings for m in self.models for pair in pairs_of(m, t)]
        return list(dict.fromkeys([*self._also, *pairs]))

    def decide(
        self, results: Results, now: float, running: Mapping[str, Underway], slots: int
    ) -> Decision:
        """Return what to do, or raise the error of a needed fit if models are not to be dropped."""
        self._began = now if self._began is None else self._began
        overdue, next_time = self._overdue(results, now, running, slots)
        late = now >= self._deadline
        moment = Moment(now, running, slots, self.costs, late)
        next_time = min(next_time, self._selector.observe(moment))
        if not (overdue or late or self._selector.timed or self._has_news(results)):
            return Decision(None, [], next_time)
        self._postponed.update(name for key in overdue for name in running[key].models)
        self._update(results)
        if late:
            self._drop_late(results)
        wanted = {} if late else self._wanted(results)
        self._awaited = [
            pending for s in self.standings.values() if (pending := _missing(s.needed, results))
        ]
        self._unfinished = {}
        for pair in wanted:
            self._unfinished.setdefault(pair[0].name, []).append(pair)
        self._n_failures = len(results.failures)
        # Decide again once the round's last fits have begun. Workers are then about to become idle,
        # and most of the round's results are known, which shows which models are worth running
        # ahead.
        queued = sum(map(len, self._awaited)) - slots
        racing = slots > 1 and any(standing.ahead for standing in self.standings.values())
        self._look_again_at = len(results.done) + queued if racing and queued > 0 else math.inf
        return Decision(wanted, overdue, next_time)

    def is_worth_stopping(self, model: Model, elapsed: float, restart_seconds: float) -> bool:
        """Whether a cancelled fit would run on for longer than it takes to replace its process."""
        expected = self.costs.mean_seconds(model.name)
        # A fit that is well past its expected end may never end.
        return expected is None or abs(expected - elapsed) >= restart_seconds

    def _has_news(self, results: Results) -> bool:
        """Whether a fit has failed, or a stack has all or nearly all that it was waiting for."""
        ended = [_all_done(pairs, results) for pairs in self._awaited]
        nearly = len(results.done) >= self._look_again_at
        return any(ended) or nearly or len(results.failures) > self._n_failures

    def _update(self, results: Results, without: Collection[Model] = ()) -> None:
        """Compute the standings. A dropped model is treated as if it had never been there."""
        while True:
            models = [m for m in self.models if m.name not in self.errors and m not in without]
            self.standings = {t: self._selector(t, models, results) for t in self.trainings}
            needed = [pair for pair in self._also if pair[0].name not in self.errors]
            needed += [pair for standing in self.standings.values() for pair in standing.needed]
            self.needed = list(dict.fromkeys(needed))
            # A fit that ran ahead of the race is not consulted, and nor is its failure.
            failed = [pair for pair in self.needed if pair in results.failures]
            if not failed:
                return
            for pair in failed:
                if not self._drop_failed:
                    raise results.failures[pair]
                self.errors.setdefault(pair[0].name, results.failures[pair])

    def _drop_late(self, results: Results) -> None:
        """Drop the incomplete models. That can bring back a complete one that they had retired."""
        before = self.standings
        stay_retired: list[Model] = []
        while late := self._incomplete(results):
            for model in late:
                retired = len(before) == 1 and model in before[self.trainings[0]].retired
                if retired and not any(m is model for m, _ in _missing(self._also, results)):
                    stay_retired.append(model)
                else:
                    self.errors[model.name] = TimeoutError("It was not complete at time_limit.")
                    self.late = True
            self._update(results, without=stay_retired)
        for model in stay_retired:
            training = self.trainings[0]
            self.standings[training].retired[model] = before[training].retired[model]
            self.needed += [pair for pair in before[training].needed if pair[0] is model]

    def _incomplete(self, results: Results) -> list[Model]:
        pairs = [*self.needed, *(pair for s in self.standings.values() for pair in s.ahead)]
        return list(dict.fromkeys(model for model, _ in _missing(pairs, results)))

    def _wanted(self, results: Results) -> dict[Pair, int]:
        wanted: dict[Pair, int] = {}
        for standing in self.standings.values():
            for pair, rounds in standing.ahead.items():
                wanted[pair] = max(-rounds, wanted.get(pair, -rounds))
        wanted |= dict.fromkeys(self.needed, 0)
        if self._shares_time:
            # Only complete models count at a deadline, so the schedule must be free to finish the
            # cheap ones first. Until some model of the stack is complete, the retired ones run on
            # too: otherwise the deadline could leave no model at all.
            wanted = dict.fromkeys(wanted, 0)
            in_stack = {model for standing in self.standings.values() for model in standing.models}
            if in_stack <= set(self._incomplete(results)):
                wanted = {pair: 0 for pair in self.pairs if pair[0].name not in self.errors}
        return {
            pair: _POSTPONED if pair[0].name in self._postponed else priority
            for pair, priority in wanted.items()
            if pair not in results.done and pair not in results.failures
        }

    def _overdue(
        self, results: Results, now: float, running: Mapping[str, Underway], slots: int
    ) -> tuple[list[str], float]:
        """Return the jobs that keep other models from their share of the time, and when to look.

        Each model has an equal share of the workers' time. It will exceed that share if its only
        fit has used it all, or if one of several similar fits has used half. It then waits until
        the others have had theirs. Shares shrink with the time that is lost in restarting workers.
        """
        if not self._shares_time or (began := self._began) is None:
            return [], self._deadline
        unserved = max(1, len(self._unfinished.keys() - self._postponed))

        def end_of(job: Underway) -> float:
            share = min(
                (self._deadline - began) / len(self.models), (self._deadline - job.since) / unserved
            )
            seconds = share if job.exclusive else share * slots
            return job.since + seconds / (1 if job.models <= self._with_one_fit else 2)

        ends = {key: end_of(job) for key, job in running.items() if job.models - self._postponed}
        served = self._postponed.union(*(job.models for job in running.values()))
        others_wait = any(
            name not in served and not _all_done(pairs, results)
            for name, pairs in self._unfinished.items()
        )
        overdue = [key for key, end in ends.items() if end <= now and others_wait]
        return overdue, min([self._deadline, *(end for end in ends.values() if end > now)])


def _missing(pairs: Sequence[Pair], results: Results) -> list[Pair]:
    return [pair for pair in pairs if pair not in results.done]


def _all_done(pairs: list[Pair], results: Results) -> bool:
    """Whether every pair has its result. Those at the end that have one are removed, for speed."""
    while pairs and pairs[-1] in results.done:
        pairs.pop()
    return not pairs
