"""Run fitted base models on new rows, on this machine.

Steps that pipelines share run once. Models that are known to treat each row alone get many rows in
chunks, on plain threads, so that a process which only predicts never imports Dask.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context, get_config

from dstack.data.labels import Classes
from dstack.data.rows import copier, indexable, n_columns, n_rows, take, take_metadata
from dstack.engine.run import count_cores
from dstack.engine.threads import limit, limit_blas, worker_threads
from dstack.models.average import FoldAverage
from dstack.models.columns import to_columns
from dstack.models.row_wise import allows_chunks
from dstack.models.threads import within_limit
from dstack.plan.fit import apply_step
from dstack.plan.prefixes import is_plain_pipeline

DIRECT_ROWS = 10_000
"""Up to this many rows are predicted in one call of each model."""

_CHUNK_ROWS = 32_768
_CHUNK_CELLS = 4_000_000


@dataclass(frozen=True)
class BaseModels:
    """Fitted base models, and the method that each contributes."""

    estimators: Sequence[Any]
    methods: Sequence[str]
    classes: Classes
    keywords: Sequence[dict[str, Any]] = ()
    """Metadata for each model's method, such as an offset per row."""

    def as_given(self, X: Any) -> list[np.ndarray]:
        """Return each model's columns, handing it X itself, as prefit models expect."""
        return [
            to_columns(getattr(estimator, method)(X, **keywords), method, self.classes)
            for estimator, method, keywords in self._calls()
        ]

    def columns(self, X: Any, n_jobs: int | None) -> list[np.ndarray]:
        """Return each model's columns. No model can change X, or what another is given."""
        X = indexable(X)
        if n_rows(X) <= DIRECT_ROWS:
            return self._direct(X)
        allowed = np.array([allows_chunks(estimator) for estimator in self.estimators])
        found: dict[int, np.ndarray] = {}
        if whole := np.flatnonzero(~allowed).tolist():
            found.update(zip(whole, self._take(whole)._direct(X), strict=True))
        if chunked := np.flatnonzero(allowed).tolist():
            found.update(zip(chunked, self._take(chunked)._in_chunks(X, n_jobs), strict=True))
        return [found[place] for place in sorted(found)]

    def _take(self, places: Sequence[int]) -> BaseModels:
        calls = list(self._calls())
        estimators, methods, keywords = zip(*(calls[place] for place in places), strict=True)
        return BaseModels(estimators, methods, self.classes, keywords)

    def _in_chunks(self, X: Any, n_jobs: int | None) -> list[np.ndarray]:
        n = n_rows(X)
        cores = 1 if worker_threads() is not None else count_cores(n_jobs)
        width = 1 if hasattr(X, "nnz") else n_columns(X) or 1
        most = min(_CHUNK_ROWS, max(256, _CHUNK_CELLS // width))
        step = math.ceil(n / (math.ceil(n / most / cores) * cores))
        body = partial(self._chunk, X, get_config(), 1 if cores > 1 else worker_threads())
        runs = [slice(start, start + step) for start in range(0, n, step)]
        if cores == 1:
            chunks = list(map(body, runs))
        else:
            with limit_blas(1), ThreadPoolExecutor(cores) as pool:
                chunks = list(pool.map(body, runs))
        return [np.concatenate(blocks) for blocks in zip(*chunks, strict=True)]

    def _chunk(
        self, X: Any, config: dict[str, Any], threads: int | None, rows: slice
    ) -> list[np.ndarray]:
        with config_context(**config), limit(threads, blas=False):
            own = [take_metadata(keywords, rows, n_rows(X)) for keywords in self.keywords]
            return replace(self, keywords=own)._direct(take(X, rows))

    def _direct(self, X: Any) -> list[np.ndarray]:
        rows = _Rows(X, self.estimators)
        return [
            to_columns(rows.respond(method, keywords, estimator), method, self.classes)
            for estimator, method, keywords in self._calls()
        ]

    def _calls(self) -> Iterable[tuple[Any, str, dict[str, Any]]]:
        keywords = self.keywords or [{}] * len(self.estimators)
        return zip(self.estimators, self.methods, keywords, strict=True)


class _Rows:
    """Some rows, with what shared steps have made of them, kept until its last use."""

    def __init__(self, X: Any, estimators: Sequence[Any]) -> None:
        self._values: dict[tuple[int, ...], Any] = {(): X}
        self._copy = copier(X)
        self._users: dict[tuple[int, ...], int] = {}
        for estimator in estimators:
            for member in estimator.estimators_ if type(estimator) is FoldAverage else [estimator]:
                path = tuple(map(id, _steps(member)[:-1]))
                for depth in range(1, len(path) + 1):
                    self._users[path[:depth]] = self._users.get(path[:depth], 0) + 1

    def respond(self, method: str, keywords: dict[str, Any], estimator: Any) -> Any:
        if type(estimator) is FoldAverage:
            return estimator.mean(method, partial(self.respond, method, keywords))
        if keywords:  # A pipeline routes them among its steps itself.
            return getattr(estimator, method)(self._copy(), **keywords)
        *steps, last = _steps(estimator)
        path = tuple(map(id, steps))
        start = max(depth for depth in range(len(path) + 1) if path[:depth] in self._values)
        X = copy.deepcopy(self._values[path[:start]]) if start else self._copy()
        for depth, step in enumerate(steps, start=1):
            if depth > start:
                X = apply_step(step, X)
            self._pass(path[:depth], path[: depth + 1], X, computed=depth > start)
        return getattr(within_limit(last), method)(X)

    def _pass(
        self, at: tuple[int, ...], onward: tuple[int, ...], X: Any, *, computed: bool
    ) -> None:
        """Leave a copy of X where the paths of the models still to come branch off this one."""
        self._users[at] -= 1
        following = self._users[onward] - 1 if onward != at else 0
        if not self._users[at]:
            self._values.pop(at, None)
        elif computed and self._users[at] > following:
            self._values[at] = copy.deepcopy(X)


def _steps(estimator: Any) -> list[Any]:
    return [step for _, step in estimator.steps] if is_plain_pipeline(estimator) else [estimator]
