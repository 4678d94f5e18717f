"""What a model implements in order to be fitted without its training rows being in one place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from sklearn.pipeline import Pipeline

STEP_SAMPLE_ROWS = 100_000
"""The most rows that fit a pipeline's leading steps, if its last step takes partitions."""


class Reading(NamedTuple):
    """How a model wants to be shown its training rows."""

    sample: int | float | None = None
    """First a sample of this many rows, or this share of them, for `_fit_sample`."""
    passes: int = 0
    """Then this many passes over the partitions, each given to `_fit_partition` in sequence."""
    copies: float = 0
    """Instead, up to this many partitions go to `_fit_partition` of a copy each, for `_merge`."""
    seed: int | None = None
    """Seeds the sample and the order. Models with the same seed share their reads."""

    def sample_size(self, n_rows: int) -> int:
        """Return the number of rows in the sample, out of `n_rows`."""
        assert self.sample is not None
        share = isinstance(self.sample, float)
        return max(1, round(self.sample * n_rows)) if share else min(int(self.sample), n_rows)


@runtime_checkable
class Piecewise(Protocol):
    """An estimator that learns from a sample, or from a partition at a time."""

    def _reading(self) -> Reading:
        """Check the parameters, and say which of the other methods are to be called."""

    def _fit_sample(self, X: Any, y: np.ndarray, factors: Any, **metadata: Any) -> None:
        """Learn from the sample. Any `factors` weigh its rows back to the classes' shares."""

    def _fit_partition(self, X: Any, y: np.ndarray, classes: Any, **metadata: Any) -> None:
        """Learn from one partition. `classes` are the labels of all the training rows."""

    def _merge(self, copies: Sequence[Any]) -> Self:
        """Become the union of copies that were fitted on a partition each."""


def leading_steps(estimator: Any) -> list[Any]:
    """Return the transformers that come before a pipeline's last model; none for another model."""
    if not isinstance(estimator, Pipeline):
        return []
    *steps, last = (step for _, step in estimator.steps)
    return [s for s in steps if s is not None and not isinstance(s, str)] + leading_steps(last)
