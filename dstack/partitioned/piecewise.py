"""What a model implements in order to be fitted without its training rows being in one place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np


class Reading(NamedTuple):
    """How a model wants to be shown its training rows."""

    sample: int | float | None = None
    """First a sample of this many rows, or this share of them, for `_fit_sample`."""
    passes: int = 0
    """Then this many passes over the partitions, each given to `_fit_part` in turn."""
    apart: bool = False
    """Instead, each partition goes to `_fit_part` of a copy, and `_merge` joins the copies."""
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

    def _fit_sample(self, X: Any, y: np.ndarray, **metadata: Any) -> None:
        """Learn from the sample."""

    def _fit_part(self, X: Any, y: np.ndarray, classes: Any, **metadata: Any) -> None:
        """Learn from one partition. `classes` are the labels of all the training rows."""

    def _merge(self, copies: Sequence[Any]) -> Self:
        """Become the union of copies that were fitted apart."""
