"""The results of the base models' fits, kept by model and split.

The OOF matrix, the leaderboard, the race and `evaluate` all read their predictions from here.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dstack.data.labels import Classes
from dstack.engine.job import Done
from dstack.models.average import FoldAverage
from dstack.models.columns import Kind
from dstack.plan.build import Pair
from dstack.plan.fit import Model, Result
from dstack.plan.folds import Split, Training


class Fit(NamedTuple):
    """One fit of one base model: an entry of `fits_`."""

    model: str
    fold: int | tuple[int, ...] | None
    """None for the fit on all rows."""
    seconds: float
    """Fitting and predicting, without shared steps. For a cached fit, what it took at the time."""
    worker: str
    cached: bool
    started: float
    """Seconds since the epoch."""


class Results:
    """The outcome of each (model, split) pair that has one."""

    def __init__(self) -> None:
        self.done: dict[Pair, Done] = {}
        self.failures: dict[Pair, BaseException] = {}
        self.cached: set[Pair] = set()

    def __getitem__(self, pair: Pair) -> Result:
        return self.done[pair].value

    def add_cross_fitted(
        self,
        model: Model,
        training: Training,
        fits: Sequence[Done],
        held_out: np.ndarray,
        outer: np.ndarray | None,
    ) -> None:
        """Keep a fitted model that was put together, outside the plan, from `fits` in the folds.

        `held_out` has its columns for the stack's own rows, each from a fit that did not learn
        from that row. `outer` has those for the test rows of an outer fold, if there is one.
        """
        result = Result(
            columns=outer, estimator=model.estimator, seen=None, tokens=[], held_out=held_out
        )
        seconds = sum(fit.seconds for fit in fits)
        self.done[model, training.whole] = replace(fits[0], value=result, seconds=seconds)

    def records(self, pairs: Iterable[Pair]) -> list[Fit]:
        """Return a record of each of these fits."""
        records = []
        for pair in pairs:
            (model, split), done = pair, self.done[pair]
            earlier = done.value.get("seconds", 0.0)
            seconds, started = done.seconds + earlier, done.started - earlier
            cached = pair in self.cached
            records.append(Fit(model.name, split.fold, seconds, done.worker, cached, started))
        return records

    def predictions(self, model: Model, split: Split, rows: np.ndarray) -> np.ndarray:
        """Return the model's columns for some of the rows that a split predicts."""
        tested, columns = np.asarray(split.test), np.asarray(self[model, split]["columns"])
        if tested is rows or np.array_equal(tested, rows):
            return columns
        order = np.argsort(tested, kind="stable")
        return columns[order[np.searchsorted(tested[order], rows)]]

    def fold_columns(self, model: Model, training: Training, fold: int) -> np.ndarray:
        """Return the model's predictions for the test rows of one of a stack's folds."""
        test = training.folds[fold][1]
        if model.one_result:
            result = self[model, training.whole]
            return (result["out_of_bag"] if model.out_of_bag else result["held_out"])[test]
        return self.predictions(model, training.splits[fold], training.among_all(test))

    def outer_columns(self, model: Model, training: Training) -> np.ndarray:
        """Return what a model, as an outer fold's stack holds it, predicts for that fold."""
        splits = [training.whole] if training.refit or model.one_result else training.splits
        test = np.asarray(training.whole.test)
        return np.mean([self.predictions(model, split, test) for split in splits], axis=0)

    def oof(self, model: Model, training: Training) -> np.ndarray:
        """Return the model's columns of a stack's OOF matrix; with no folds, the in-sample ones."""
        if not training.folds:
            columns = np.asarray(self[model, training.whole]["columns"])
            return gather([np.arange(len(columns))], [columns], model.kind, len(columns))
        blocks = [self.fold_columns(model, training, i) for i in range(len(training.folds))]
        if len(widths := {block.shape[1] for block in blocks}) > 1:
            raise ValueError(
                f"The folds gave different numbers of columns: {sorted(widths)}, in the base "
                f"model {model.name!r}."
            )
        return gather([test for _, test in training.folds], blocks, model.kind, training.n_rows)

    def fitted(self, models: Sequence[Model], training: Training, classes: Classes) -> list[Any]:
        """Return each model's refit or, where there is none, the average of its fold fits.

        Pipelines that shared a step's fit come back from the workers with a copy each. Here they
        get one object again, which is how prediction knows to run that step once.
        """
        steps: dict[str, Any] = {}

        def rejoined(result: Result) -> Any:
            estimator = result["estimator"]
            for i, token in enumerate(result["tokens"]):
                name, step = estimator.steps[i]
                estimator.steps[i] = name, steps.setdefault(token, step)
            return estimator

        def of(model: Model) -> Any:
            if training.refit or model.one_result:
                return rejoined(self[model, training.whole])
            results = [self[model, split] for split in training.splits]
            members, seen = [rejoined(r) for r in results], [r["seen"] for r in results]
            return FoldAverage.of(members, seen, None if model.kind == "value" else classes)

        return [of(model) for model in models]


def pairs_of(model: Model, training: Training) -> list[Pair]:
    """Return all the fits that a stack needs of a model: the folds in order, then the refit."""
    folds = [] if model.one_result else training.splits
    whole = [training.whole] if training.refit or model.one_result else []
    return [(model, split) for split in (*folds, *whole)]


def gather(
    tests: Sequence[np.ndarray], blocks: Sequence[np.ndarray], kind: Kind, n: int
) -> np.ndarray:
    """Return one model's columns for all `n` rows, with NaN where a row was never held out.

    A row held out several times gets the mean, or for labels the most frequent (the least, of
    equally frequent ones).
    """
    rows, values = np.concatenate(tests), np.concatenate(blocks)
    counts = np.bincount(rows, minlength=n)
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(float)
    columns = np.full((n, values.shape[1]), np.nan, dtype=dtype)
    if counts.max() == 1:
        columns[rows] = values
        return columns
    held = counts > 0
    for j, column in enumerate(values.T):
        if kind == "label":
            labels, codes = np.unique(column, return_inverse=True)
            votes = np.bincount(rows * len(labels) + codes, minlength=n * len(labels))
            columns[held, j] = labels[votes.reshape(n, -1).argmax(axis=1)[held]]
        else:
            columns[held, j] = np.bincount(rows, column, minlength=n)[held] / counts[held]
    return columns
