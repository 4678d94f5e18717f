"""Folds in the order of a time column."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator


class TimeFolds(BaseCrossValidator):
    """Folds that each learn from the past and predict what follows, by the times in `groups`.

    The rows may be in any order. On rows in order these are the folds of `TimeSeriesSplit`, with
    each boundary moved back so that rows of one time stay together; boundaries that then meet
    become one. On partitioned data the client needs the times of the level-2 sample only.

    Parameters
    ----------
    n_splits : int, default=5
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, n_splits: int = 5) -> None:
        self.n_splits = n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """Yield the positions of each fold's training rows and test rows."""
        starts = self._starts(groups)
        period = np.searchsorted(starts, np.asarray(groups), side="right")
        for i in range(1, len(starts) + 1):
            yield np.flatnonzero(period < i), np.flatnonzero(period == i)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds, which is below `n_splits` if many rows share a time."""
        return self.n_splits if groups is None else len(self._starts(groups))

    def _starts(self, groups: Any) -> np.ndarray:
        """Return the first time of each fold's test rows."""
        if groups is None:
            raise ValueError("TimeFolds needs each row's time. Pass the times as groups.")
        times = np.sort(np.asarray(groups))
        step = len(times) // (self.n_splits + 1)
        if not step:
            raise ValueError(f"{self.n_splits} folds in time need more than {len(times)} rows.")
        starts = np.unique(times[len(times) - step * self.n_splits :: step])
        return starts[starts > times[0]]
