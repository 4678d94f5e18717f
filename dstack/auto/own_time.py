"""Keep the user's own models, whose cost is unknown, to their share of a budget.

They may take half of the workers' time, and whatever the portfolio does not need of the rest. A
model whose first fit shows that it would take more is replaced by a copy fitted on a sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sklearn.pipeline import Pipeline

from dstack.data.messages import count, note, quoted
from dstack.models.parts import fresh
from dstack.plan.build import fixed_keys
from dstack.plan.fit import Model
from dstack.stacking.fit.policy import Moment
from dstack.stacking.fit.routing import model_route
from dstack.wrappers.base import PiecewiseWrapper
from dstack.wrappers.subsample import Subsample

_SHARE = 0.5
_STEP, _MOST_SAMPLES, _FEWEST_ROWS = 4, 4, 100  # each sample is a quarter of the one before
# A first fit may also have to start a worker and import a library, so it is given longer.
_PATIENCE, _START_SECONDS = 1.25, 2.0


@dataclass(eq=False)
class OwnModel:
    """One of the user's models, and its copies on ever smaller samples."""

    rows: dict[Model, int]
    """The model itself and then each copy, with the rows that one fit learns from."""
    current: Model | None
    """The one whose turn it is; None once all have been given up."""
    lost: float = 0.0
    """The seconds that were spent on those given up."""
    fixed: float = 0.0
    """The seconds that the model's fixed steps have taken, which a sample would not shorten."""

    @classmethod
    def of(cls, model: Model, rows: int, metadata: Mapping[str, Any], seed: int | None) -> OwnModel:
        """Make the copies of a model whose fits each learn from `rows` rows."""
        sizes = [rows // _STEP**i for i in range(1, _MOST_SAMPLES + 1)]
        # A wrapper for partitions has its own way of choosing rows.
        least = math.inf if isinstance(model.estimator, PiecewiseWrapper) else _FEWEST_ROWS
        copies = {_on_sample(model, size, metadata, seed): size for size in sizes if size >= least}
        return cls({model: rows, **copies}, model)

    @property
    def name(self) -> str:
        """The user's name for the model."""
        return next(iter(self.rows)).name

    def give_way(self, seconds: float, limit: float) -> None:
        """Turn to the largest sample that can take `limit`, where the last fit needed `seconds`."""
        assert self.current is not None
        rows = self.rows[self.current]
        smaller = (
            m for m, size in self.rows.items() if size < rows and size * seconds < rows * limit
        )
        self.current = next(smaller, None)


def _on_sample(model: Model, rows: int, metadata: Mapping[str, Any], seed: int | None) -> Model:
    """Return a copy that learns from a sample. Its fixed steps stay outside, to run only once."""
    whole, fixed = fresh(model.estimator), len(fixed_keys(model))
    estimator: Any = Subsample(whole[fixed:] if fixed else whole, rows, random_state=seed)
    if fixed:
        estimator = Pipeline([*whole.steps[:fixed], (whole.steps[-1][0], estimator)])
    name = f"{model.name}-{rows}-rows"
    route = model_route(name, estimator, None, metadata)
    return replace(model, name=name, estimator=estimator, route=route)


class OwnTime:
    """Says, as a run goes on, which of the user's models and copies are out of it."""

    def __init__(self, own: Sequence[OwnModel], fits: int) -> None:
        """`fits` is the number of fits that make a model complete."""
        self._own, self._fits = own, fits
        self._span: float | None = None
        self._seen: dict[str, tuple[frozenset[str], float]] = {}
        """The jobs that were seen running, each with its models and its seconds."""

    def with_copies(self, models: Sequence[Model]) -> list[Model]:
        """Return the models, each of the user's followed by its copies."""
        copies = {own.name: list(own.rows) for own in self._own}
        return [each for model in models for each in copies.get(model.name, [model])]

    def is_out(self, model: Model) -> bool:
        """Whether the model was too slow, or is a copy whose turn has not come."""
        return any(model in own.rows and model is not own.current for own in self._own)

    def review(
        self, moment: Moment, end: float, on_trial: Callable[[Model], bool], live: Collection[Model]
    ) -> None:
        """Give up the models on trial that are too slow. `live` are complete, or may yet be."""
        span = self._span = end - moment.now if self._span is None else self._span
        self._seen |= {key: (j.models, moment.now - j.since) for key, j in moment.running.items()}
        for own in self._own:
            if (model := own.current) is None or not on_trial(model):
                continue
            fixed = tuple(fixed_keys(model))
            own.fixed = sum(took for key, (_, took) in self._seen.items() if key.startswith(fixed))
            left = self._share(own, moment, span) - own.lost - own.fixed
            # A single fit may have only half of the time, which leaves some for another try.
            limit = min(left / max(2, self._fits), span / 2)
            if (seconds := moment.costs.mean_seconds(model.name)) is None:
                seconds = moment.costs.unfinished(model.name)
                start = 0.0 if own.lost else _START_SECONDS
                too_slow = left + start < 0 or seconds > _PATIENCE * max(limit, 0) + start
            else:
                too_slow = seconds > limit
            if too_slow:
                own.lost += sum(
                    took
                    for key, (models, took) in self._seen.items()
                    if models == {model.name} and not key.startswith(fixed)
                )
                own.give_way(seconds, limit)
                if own.current is None and all(other in own.rows for other in live):
                    # There must be a model at the end.
                    own.current = list(own.rows)[-1]

    def _share(self, own: OwnModel, moment: Moment, span: float) -> float:
        """Return the workers' seconds that the others leave. Each takes at most its fair share."""
        costs, total = moment.costs, span * moment.slots
        expected = sum(costs.expected_seconds(list(costs.estimates)).values())
        left = total - min((1 - _SHARE) * total, expected * self._fits)

        def need(other: OwnModel) -> float:
            each = 0.0 if other.current is None else costs.mean_seconds(other.current.name)
            return math.inf if each is None else other.lost + other.fixed + each * self._fits

        others = (
            min(need(other), left / len(self._own)) for other in self._own if other is not own
        )
        return left - sum(others)

    def report(self, judged: Collection[str]) -> None:
        """Note which models were sampled, and which left out. `judged` have results or errors."""
        for own in self._own:
            model, slow = own.current, f"The model {quoted(own.name)} is too slow for this budget"
            more = "A larger budget, or more workers, would give it more time."
            if model is None or model.name not in judged:
                note(f"{slow}, and was left out.", more)
            elif model.name != own.name:
                rows = count(own.rows[model], "row")
                note(f"{slow}. It was tried on samples of {rows}, as {quoted(model.name)}.", more)
