"""Spend a budget on an ordered list of models.

Each model first runs one fold. If the race's rule finds that it adds to the models before it, and
its other fits can end in time, it runs those too. This is a rule of the policy, so it only reads
results and the cost model, and is told the time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from dstack.auto.own_time import OwnTime
from dstack.plan.build import Pair, fixed_keys
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.stacking.fit.costs import Costs
from dstack.stacking.fit.policy import Moment, Retired, Selector, Standing
from dstack.stacking.fit.race import rounds_of
from dstack.stacking.fit.results import Results, pairs_of

PATIENCE = 12
"""No more models are begun after this many in a row have added nothing."""

# The share of the loss that may be given up by retiring models: after one fold, and after all.
_TRIAL_TOLERANCE, _FINAL_TOLERANCE = 0.001, 0.0003
_BENEFIT_OF_DOUBT = 1.3  # a model that has begun goes on unless it needs this much more time
_LOOK_EVERY = 0.5  # seconds

Useful = Callable[[Training, list[Model], tuple[int, ...], Results, float], list[Model]]
"""Returns the models that help the stack, judged on some folds, within a tolerance."""


def _is_unknown(model: Model, costs: Costs) -> bool:
    return model.name not in costs.estimates and costs.mean_seconds(model.name) is None


class Budget(Selector):
    """The policy's rule for one stack's fit under a budget. The policy must drop failed models."""

    timed = True
    _moment: Moment

    def __init__(
        self,
        models: Sequence[Model],
        training: Training,
        useful: Useful,
        *,
        end: float,
        level2: Callable[[int], float] = lambda models: 0.0,
        own: OwnTime | None = None,
    ) -> None:
        """Plan for the fit to be over at `end`, or as soon after it as one model is complete.

        `level2` gives the seconds to keep for level 2, by the number of models. A model for which
        the policy has no estimate is the user's own: it is begun whatever the others have added,
        and `own` keeps it to its share of the time.
        """
        self._models, self._training, self._useful = list(models), training, useful
        self._level2, self._budget_end = level2, end
        self._own = own or OwnTime([], 1)
        self._pairs = {model: pairs_of(model, training) for model in models}
        self._first = rounds_of(training)[0][:1]
        # Level 2 has a weight to learn for each model, and few rows cannot tell many apart.
        self._most = max(8, math.sqrt(training.n_rows) / 2)
        self._accepted: list[Model] = []
        self._complete: list[Model] = []
        self._retired: dict[Model, Retired] = {}
        self._dropped: set[Model] = set()
        self._elapsed: dict[Model, list[float]] = {}
        """How long each model's running fits have run."""
        self._fruitless = 0
        self._wanted: dict[Pair, int] = {}
        self._has_blamed = False

    def observe(self, moment: Moment) -> float:
        self._moment, now = moment, moment.now
        for model in self._models:
            # A fixed step runs only once, so its time says nothing of the model's fits.
            fixed = tuple(fixed_keys(model))
            own = {key: job for key, job in moment.running.items() if job.models == {model.name}}
            self._elapsed[model] = [
                now - own[key].since for key in own if not key.startswith(fixed)
            ]
            moment.costs.observe_unfinished(model.name, max(self._elapsed[model], default=0.0))
        return min(now + _LOOK_EVERY, self._end if self._end > now else math.inf)

    def __call__(self, training: Training, models: Sequence[Model], results: Results) -> Standing:
        """Return the complete models, and rank the fits that should run now."""
        now, late = self._moment.now, self._moment.late
        self._drop(set(self._models).difference(models))
        self._review_own(results)
        still_open = list(filter(self._is_open, self._models))
        if failed := [p for m in still_open for p in self._pairs[m] if p in results.failures]:
            return Standing([], failed)  # The policy drops these models, and asks again.
        for model in still_open:
            self._judge(model, results, race=now < self._end)
        over = late or (now >= self._end and bool(self._complete))
        self._wanted = {} if over else self._plan(results, self._end - now)
        if self._complete and not self._wanted:
            self._conclude(results)
        elif late and not self._has_blamed:
            # The policy finds the first model late, which tells the user why there is no stack.
            self._has_blamed = True
            for model in list(filter(self._is_open, self._models))[:1]:
                self._wanted = dict.fromkeys(self._pairs[model], 0)
        complete = [model for model in self._models if model in self._complete]
        needed = [pair for model in complete for pair in self._pairs[model]] + [
            (model, training.splits[fold])
            for model, retired in self._retired.items()
            for fold in retired.folds
        ]
        ranks = {pair: -priority for pair, priority in self._wanted.items()}
        return Standing(complete, needed, ranks, dict(self._retired))

    @property
    def _end(self) -> float:
        """When level 1 has to be over."""
        return self._budget_end - self._level2(len(self._accepted) + 1)

    def _is_open(self, model: Model) -> bool:
        closed = model in self._complete or model in self._retired or model in self._dropped
        return not (closed or self._own.is_out(model))

    def _review_own(self, results: Results) -> None:
        def on_trial(model: Model) -> bool:
            unfinished = any(pair not in results.done for pair in self._pairs.get(model, ()))
            return unfinished and self._is_open(model) and model not in self._accepted

        live = [*self._complete, *filter(self._is_open, self._models)]
        self._own.review(self._moment, self._end, on_trial, live)

    def _drop(self, models: set[Model]) -> None:
        self._dropped = models
        if not models.isdisjoint(self._accepted):
            self._accepted = [model for model in self._accepted if model not in models]
            # Others were retired because they added nothing to it, so they are judged again.
            self._retired, self._fruitless = {}, 0

    def _trial(self, model: Model) -> Pair:
        return model, self._training.splits[self._first[0]]

    def _judge(self, model: Model, results: Results, *, race: bool) -> None:
        """Move an open model on as far as its results allow: to retired, accepted or complete."""
        if all(pair in results.done for pair in self._pairs[model]):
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

    def _plan(self, results: Results, left: float) -> dict[Pair, int]:
        """Return the fits to run, of those models that can be complete in the time left."""
        costs, slots, elapsed = self._moment.costs, self._moment.slots, self._elapsed
        seconds, count = costs.expected_seconds([m.name for m in self._models]), len(self._models)
        wanted: dict[Pair, int] = {}
        ahead: dict[Pair, int] = {}
        work: dict[Model, float] = {}
        planned, room = 0.0, self._most - len(self._accepted)
        # Models that have proved useful are planned first. A fit that was asked for stays wanted:
        # it may already be running, and cancelling it would restart its worker.
        asked = {model for model, _ in self._wanted}
        in_turn = sorted(enumerate(self._models), key=lambda each: each[1] not in self._accepted)
        for place, model in in_turn:
            if not self._is_open(model):
                continue
            missing = [pair for pair in self._pairs[model] if pair not in results.done]
            each, accepted = seconds[model.name], model in self._accepted
            work[model] = each * len(missing) - sum(min(each, e) for e in elapsed[model])
            begun = accepted or bool(elapsed[model]) or len(missing) < len(self._pairs[model])
            spent = room <= 0 or self._fruitless >= PATIENCE
            queue_is_full = len(wanted) >= 2 * slots and model not in asked
            if not begun and (queue_is_full or (spent and model.name in costs.estimates)):
                continue
            alone = each * math.ceil(len(missing) / slots) - min(elapsed[model], default=0)
            needs = max(alone, (planned + work[model]) / slots)
            if needs > left * (_BENEFIT_OF_DOUBT if begun else 1):
                continue
            planned, room = planned + work[model], room - (not accepted)
            for pair in missing:
                certain = accepted or pair == self._trial(model)
                (wanted if certain else ahead)[pair] = count - place if certain else -1 - place
        if not self._complete and work:
            # There must be a model at the end, so the one nearest to being complete goes first.
            # A model of unknown cost comes last, so that it cannot take every worker.
            nearest = min(work, key=lambda model: (_is_unknown(model, costs), work[model]))
            wanted |= {p: count + 1 for p in self._pairs[nearest] if p not in results.done}
        spare = [pair for pair in ahead if pair not in wanted][: max(0, slots - len(wanted))]
        # A fit that a spare worker has started goes on.
        spare += [pair for pair in ahead if pair in self._wanted and pair not in wanted]
        return wanted | {pair: ahead[pair] for pair in spare}

    def _conclude(self, results: Results) -> None:
        """Retire the complete models that do not help the stack."""
        kept = self._useful_on_all_folds(results)
        for model in self._complete:
            if model not in kept:
                self._retired[model] = Retired.without_weight(self._training)
        self._complete = kept
