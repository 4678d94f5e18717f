"""The one interface to a problem's rows, whether they are in memory or in partitions."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from dstack.engine.job import Done, Plan
from dstack.models.columns import to_columns
from dstack.plan.build import Pair, build_plan, job_key
from dstack.plan.fit import Result, Target, checked
from dstack.plan.folds import Fold, Split, Training

DrawTrainings = Callable[[Any, Target, list[Fold]], list[Training]]
"""Given an X that a splitter can take, its target and its folds, returns the stacks to train."""


class Nested(NamedTuple):
    """Rows that know the splits of several stacks, with the target and folds that go with them."""

    rows: Rows
    target: Target
    folds: list[Fold]
    trainings: list[Training]


class Rows(Protocol):
    """The rows that the base models learn from.

    A problem's target and folds are those of the rows that level 2 sees: all the rows in memory, or
    a sample of those in partitions. Only this object knows about the other rows.
    """

    @property
    def X(self) -> Any:
        """The table as the client has it. For partitions, it has the columns and no rows."""

    @property
    def positions(self) -> np.ndarray | None:
        """Where level 2's rows are among all the rows; None if they are X itself."""

    @property
    def reach_caller(self) -> bool:
        """Whether a model can be fitted on them in the calling process."""

    def ready(self, pairs: Iterable[Pair], target: Target) -> dict[Pair, Done | Exception]:
        """Return the outcomes of those fits that need no job."""

    def plan(self, pairs: Mapping[Pair, int], target: Target) -> Plan:
        """Return a plan with one gathered job for each fit. `pairs` has their priorities."""

    def content(self) -> Any:
        """Return what decides a fit's result, besides the model, the target and the split."""

    def sides(self, split: Split) -> tuple[Any, ...]:
        """Return what tells a split from any other of these rows."""

    def nested(self, target: Target, folds: list[Fold], draw: DrawTrainings) -> Nested:
        """Draw the trainings of several stacks, and get ready to plan for their splits."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """The `Rows` of a table that the client holds."""

    X: Any
    prefit: bool = False
    """Whether the models are fitted already, and only predict."""
    positions = None
    reach_caller = True

    def ready(self, pairs: Iterable[Pair], target: Target) -> dict[Pair, Done | Exception]:
        """Have each prefit model predict the caller's X, as it is, in the calling thread."""
        return {pair: self._predict(pair, target) for pair in pairs} if self.prefit else {}

    def plan(self, pairs: Mapping[Pair, int], target: Target) -> Plan:
        return build_plan(list(pairs), self.X, target)

    def content(self) -> Any:
        return self.X

    def sides(self, split: Split) -> tuple[Any, ...]:
        return split.train, split.test

    def nested(self, target: Target, folds: list[Fold], draw: DrawTrainings) -> Nested:
        return Nested(self, target, folds, draw(self.X, target, folds))

    def _predict(self, pair: Pair, target: Target) -> Done | Exception:
        model = pair[0]
        try:
            keywords = target.routed(model.predict_route, None)
            output = getattr(model.estimator, model.method)(self.X, **keywords)
            columns = to_columns(output, model.method, target.classes, len(target.y))
            checked(model, columns)
        except Exception as error:
            error.add_note(
                f"Raised by the base model {model.name!r} while predicting the training rows."
            )
            return error
        result = Result(columns=columns, estimator=model.estimator, seen=None, tokens=[])
        return Done(job_key(*pair), result, time.time(), 0.0, "caller")
