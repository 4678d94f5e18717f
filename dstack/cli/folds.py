"""The folds that `--folds`, `--group` and `--time` ask for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import model_selection

from dstack.cli.console import Mistake
from dstack.cli.options import Request
from dstack.cli.training import Training
from dstack.data.messages import count


def choose_folds(request: Request, data: Training) -> tuple[Any, str]:
    """Return the stack's `cv`, and words for it."""
    k, classify = request.folds, data.target.classes is not None
    if request.time is not None:
        folds = TimeFolds(k)
        if not (n := folds.get_n_splits(groups=data.metadata["groups"])):
            raise Mistake(
                f"--time {request.time} has one value in nearly every row, so too few rows are "
                "earlier than others. Use a finer column, or leave --time out."
            )
        return folds, f"{count(n, 'fold')} in the order of {request.time!r}"
    words = f"{k} folds" + (f" that keep each {request.group!r} whole" if request.group else "")
    if not data.table.in_memory:
        return k, words
    if request.group is not None:
        splitter = model_selection.StratifiedGroupKFold if classify else model_selection.GroupKFold
    else:
        splitter = model_selection.StratifiedKFold if classify else model_selection.KFold
    return splitter(k, shuffle=True, random_state=request.seed), words


class TimeFolds(model_selection.BaseCrossValidator):
    """`TimeSeriesSplit`, with each cut moved back so that rows of one time stay together.

    `groups` holds the times, in order. Cuts that meet become one.
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, n_splits: int) -> None:
        self.n_splits = n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        for start, stop in itertools.pairwise([*self._cuts(groups), len(groups)]):
            yield np.arange(start), np.arange(start, stop)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len(self._cuts(groups))

    def _cuts(self, times: np.ndarray) -> list[int]:
        plain = model_selection.TimeSeriesSplit(self.n_splits).split(times)
        return sorted({int(np.searchsorted(times, times[test[0]])) for _, test in plain} - {0})
