"""Spend a budget on an ordered list of models.

Each model first runs one fold. If the race's rule finds that it adds to the models before it, and
its other fits can end in time, it runs those too. Like every policy, this one only reads results
and is told the time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

from dstack.plan.build import Pair
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.stacking.policy import Decision, Retired, Running, Standing, late_error
from dstack.stacking.race import rounds_of
from dstack.stacking.results import Results, pairs_of

PATIENCE = 12
"""No more models are begun after this many in a row have added nothing."""

# The share of the loss that may be given up by retiring models: after one fold, and after all.
_TRIAL_TOLERANCE, _FINAL_TOLERANCE = 0.001, 0.0003
_BENEFIT_OF_DOUBT = 1.3  # a model that has begun goes on unless it needs this much more time
_LOOK_EVERY = 0.5  # seconds
_SHORTEST = 0.01  # seconds; a quicker fit says nothing of the machine's speed

Useful = Callable[[Training, list[Model], tuple[int, ...], Results, float], list[Model]]
"""Returns the models that level 2 has a use for, judged on some folds, within a tolerance."""


class Estimate(NamedTuple):
    """What a model's fit is expected to take, before any has been seen."""

    seconds: float
    family: str
    """Models of one family are misjudged alike."""


class BudgetPolicy:
    """The decisions of one stack's fit under a budget."""

    def __init__(
        self,
        models: Sequence[Model],
        training: Training,
        estimates: Mapping[str, Estimate],
        useful: Useful,
        *,
        end: float,
        level2: Callable[[int], float] = lambda models: 0.0,
        deadline: float | None = None,
    ) -> None:
        """Plan for the fit to be over at `end`, or as soon after it as one model is complete.

        `level2` gives the seconds to keep for level 2, by the number of models. At `deadline` level
        1 is over in any case. A model with no estimate is the user's own: it is begun whatever the
        others have added.
        """
        self.errors: dict[str, BaseException] = {}
        self.late = False
        self.standings = {training: Standing([], [])}
        self.needed: list[Pair] = []
        self._models, self._training = list(models), training
        self._estimates, self._useful = estimates, useful
        self._level2, self._budget_end = level2, end
        self._deadline = math.inf if deadline is None else deadline
        self._pairs = {model: pairs_of(model, training) for model in models}
        self._first = rounds_of(training)[0][:1]
        # Level 2 has a weight to learn for each model, and few rows cannot tell many apart.
        self._most = max(8, math.sqrt(training.n_rows) / 2)
        self._accepted: list[Model] = []
        self._complete: list[Model] = []
        self._retired: dict[Model, Retired] = {}
        self._longest: dict[Model, float] = {}
        self._fruitless = 0
        self._wanted: dict[Pair, int] | None = None

    @property
    def pairs(self) -> list[Pair]:
        """Every fit that could come to be wanted."""
        return [pair for pairs in self._pairs.values() for pair in pairs]

    def decide(
        self, results: Results, now: float, running: Mapping[str, Running], slots: int
    ) -> Decision:
        """Return the fits that should run now, the earlier models' first."""
        elapsed: dict[Model, list[float]] = {}
        for model in self._models:
            elapsed[model] = [now - j.since for j in running.values() if j.models == {model.name}]
            self._longest[model] = max([self._longest.get(model, 0.0), *elapsed[model]])
            self._judge(model, results, race=now < self._end)
        if now >= self._deadline or (now >= self._end and self._complete):
            wanted = {}
        else:
            wanted = self._plan(results, self._end - now, elapsed, slots)
        if not wanted:
            self._conclude(results)
        self._publish()
        news, self._wanted = wanted != self._wanted, wanted
        times = (now + _LOOK_EVERY, self._end, self._deadline)
        return Decision(wanted if news else None, [], min(t for t in times if t > now))

    @property
    def _end(self) -> float:
        """When level 1 has to be over."""
        return self._budget_end - self._level2(len(self._accepted) + 1)

    def _is_open(self, model: Model) -> bool:
        ended = model in self._complete or model in self._retired or model.name in self.errors
        return not ended

    def _trial(self, model: Model) -> Pair:
        return model, self._training.splits[self._first[0]]

    def _judge(self, model: Model, results: Results, *, race: bool) -> None:
        """Move a model on as far as its results allow: to failed, retired, accepted or complete."""
        if not self._is_open(model):
            return
        pairs = self._pairs[model]
        if failed := [pair for pair in pairs if pair in results.failures]:
            self.errors[model.name] = results.failures[failed[0]]
            if model in self._accepted:
                self._accepted.remove(model)
                # Others were retired because they added nothing to it, so they are judged again.
                self._retired, self._fruitless = {}, 0
        elif all(pair in results.done for pair in pairs):
            self._accepted += [] if model in self._accepted else [model]
            self._complete.append(model)
            adds = not race or model in self._useful_on_all_folds(results)
            self._fruitless = 0 if adds else self._fruitless + 1
        elif race and model not in self._accepted and self._trial(model) in results.done:
            field = [*self._accepted, model]
            if model in self._useful(self._training, field, self._first, results, _TRIAL_TOLERANCE):
                self._accepted.append(model)
            else:
                self._retired[model] = Retired.after(self._first, self._training)
                self._fruitless += 1

    def _useful_on_all_folds(self, results: Results) -> list[Model]:
        folds = tuple(range(len(self._training.folds)))
        models = [model for model in self._models if model in self._complete]
        return self._useful(self._training, models, folds, results, _FINAL_TOLERANCE)

    def _plan(
        self, results: Results, left: float, elapsed: Mapping[Model, list[float]], slots: int
    ) -> dict[Pair, int]:
        """Return the fits to run, of those models that can be complete in the time left."""
        seconds = self._seconds_per_fit(results)
        wanted: dict[Pair, int] = {}
        ahead: dict[Pair, int] = {}
        work: dict[Model, float] = {}
        planned, room = 0.0, self._most - len(self._accepted)
        # A model that has proved useful is planned for before one that may not. And a fit that was
        # asked for may have begun unseen, so it is not lightly taken back: that costs its process.
        asked = {model for model, _ in self._wanted or ()}
        in_turn = sorted(enumerate(self._models), key=lambda each: each[1] not in self._accepted)
        for place, model in in_turn:
            if not self._is_open(model):
                continue
            missing = [pair for pair in self._pairs[model] if pair not in results.done]
            each, accepted = seconds[model], model in self._accepted
            work[model] = each * len(missing) - sum(min(each, e) for e in elapsed[model])
            begun = accepted or bool(elapsed[model]) or len(missing) < len(self._pairs[model])
            spent = room <= 0 or self._fruitless >= PATIENCE
            queue_is_full = len(wanted) >= 2 * slots and model not in asked
            if not begun and (queue_is_full or (spent and model.name in self._estimates)):
                continue
            alone = each * math.ceil(len(missing) / slots) - min(elapsed[model], default=0)
            needs = max(alone, (planned + work[model]) / slots)
            if needs > left * (_BENEFIT_OF_DOUBT if begun else 1):
                continue
            planned, room = planned + work[model], room - (not accepted)
            for pair in missing:
                certain = accepted or pair == self._trial(model)
                (wanted if certain else ahead)[pair] = -place - (not certain) * len(self._models)
        if not self._complete and work:
            # There must be a model at the end, so the one nearest to being complete goes first.
            nearest = min(work, key=work.__getitem__)
            wanted |= {pair: 1 for pair in self._pairs[nearest] if pair not in results.done}
        spare = [pair for pair in ahead if pair not in wanted][: max(0, slots - len(wanted))]
        # A fit that has run ahead so far is left to go on.
        spare += [pair for pair in ahead if pair in (self._wanted or ()) and pair not in wanted]
        return wanted | {pair: ahead[pair] for pair in spare}

    def _seconds_per_fit(self, results: Results) -> dict[Model, float]:
        """Return each model's measured time, or its estimate corrected by what has been seen."""
        seen: dict[Model, float] = {}
        ratios: dict[str, list[float]] = {}
        for model, pairs in self._pairs.items():
            if times := [results.done[pair].seconds for pair in pairs if pair in results.done]:
                seen[model] = fmean(times)
                if estimate := self._estimates.get(model.name):
                    ratio = (seen[model] + _SHORTEST) / (estimate.seconds + _SHORTEST)
                    ratios.setdefault(estimate.family, []).append(ratio)
        usual = geometric_mean([1.0, *map(geometric_mean, ratios.values())])

        def expected(model: Model) -> float:
            if model in seen:
                return seen[model]
            seconds, family = self._estimates.get(model.name, (0.0, ""))
            ratio = geometric_mean([usual, *ratios.get(family, ())])
            return max(seconds * ratio, self._longest[model])

        return {model: expected(model) for model in self._models}

    def _conclude(self, results: Results) -> None:
        """Retire the complete models that level 2 has no use for."""
        if not self._complete:
            if model := next(filter(self._is_open, self._models), None):
                self.errors[model.name], self.late = late_error(), True
            return
        kept = self._useful_on_all_folds(results)
        for model in self._complete:
            if model not in kept:
                self._retired[model] = Retired.without_weight(self._training)
        self._complete = kept

    def _publish(self) -> None:
        models = [model for model in self._models if model in self._complete]
        self.needed = [pair for model in models for pair in self._pairs[model]] + [
            (model, self._training.splits[fold])
            for model, retired in self._retired.items()
            for fold in retired.folds
        ]
        self.standings = {self._training: Standing(models, self.needed, {}, dict(self._retired))}
