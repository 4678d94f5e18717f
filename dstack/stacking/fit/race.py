"""Run the folds in rounds, and after each retire the models that add nothing to the others.

A standing follows from the results alone, by playing the rounds through from the first. So it does
not depend on the order in which fits end, nor on fits that spare workers have run ahead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dstack.engine.threads import limit_blas, worker_threads
from dstack.plan.build import Pair
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Training, is_time_ordered
from dstack.scoring.losses import Loss
from dstack.stacking.fit.policy import Retired, Selector, Standing, keep_all
from dstack.stacking.fit.results import Results, pairs_of
from dstack.stacking.fit.usefulness import choose_rows, round_tolerance, useful_models

_MOST_ROUNDS = 5
# For fits quicker than this, choosing which to run ahead takes longer than running them.
_QUICK_SECONDS = 0.05

Weights = Callable[[Training, Sequence[Model]], dict[str, float]]
"""Fits a combiner on some models; returns their weights, or nothing if it has none per model."""


class Race(Selector):
    """The policy's rule under shortcuts="race"."""

    def __init__(
        self, target: Target, loss: Loss, *, pooled: bool, weights: Weights | None = None
    ) -> None:
        """`pooled` says that level 2 is a named combiner. `weights`, if given, decides last."""
        self._target, self._loss, self._pooled, self._weights = target, loss, pooled, weights
        self._verdicts: dict[Any, list[Model]] = {}
        self._likely: dict[Training, set[Model]] = {}

    def __call__(self, training: Training, models: Sequence[Model], results: Results) -> Standing:
        """Return the standing at the first round whose results are not all there."""
        if not training.folds or not models:
            return keep_all(training, models, results)
        rounds = rounds_of(training)
        alive, run = list(models), tuple[int, ...]()
        needed: list[Pair] = []
        retired: dict[Model, Retired] = {}

        def keep(survivors: list[Model], why: Retired) -> list[Model]:
            retired.update({m: why for m in alive if m not in survivors})
            return survivors

        for number, folds in enumerate(rounds):
            pairs = _pairs(alive, training, folds)
            needed += pairs
            if not all(pair in results.done for pair in pairs):
                ahead = self._ahead(training, alive, rounds, number, results)
                return Standing(alive, needed, ahead, retired)
            run += folds
            survivors = self._survivors(training, alive, run, results)
            alive = keep(survivors, Retired.after(run, training))
        while weighted := self._weighted(training, alive):
            alive = keep(weighted, Retired.without_weight(training))
        needed += [pair for model in alive for pair in pairs_of(model, training)]
        return Standing(alive, list(dict.fromkeys(needed)), {}, retired)

    def _survivors(
        self, training: Training, models: list[Model], run: tuple[int, ...], results: Results
    ) -> list[Model]:
        """Return the models that go on after the folds in `run`."""
        if not (share_left := 1 - len(run) / (len(training.folds) + training.refit)):
            return models
        held_out = sum(len(training.folds[i][1]) for i in run)
        tolerance = round_tolerance(share_left, held_out, training.n_rows)
        # An out-of-bag forest has done all its work in the first round.
        free = [model.out_of_bag for model in models]
        return self.useful(training, models, run, results, tolerance, free)

    def _ahead(
        self,
        training: Training,
        models: list[Model],
        rounds: list[tuple[int, ...]],
        number: int,
        results: Results,
    ) -> dict[Pair, int]:
        """Rank the fits of the rounds after `number`, the likeliest to be needed first.

        Most models are retired after the first round. So once half have run it, a comparison of
        those decides which to run ahead. That depends on timing, and so it decides nothing else.
        """
        later = [_pairs(models, training, folds) for folds in rounds[number + 1 :]]
        later.append([pair for model in models for pair in pairs_of(model, training)])
        ranks = {pair: i for i, pairs in reversed(list(enumerate(later, 1))) for pair in pairs}
        if number:
            return ranks
        first = {model: _pairs([model], training, rounds[0]) for model in models}
        done = [model for model in models if all(pair in results.done for pair in first[model])]
        seconds = sum(results.done[pair].seconds for model in done for pair in first[model])
        worth_it = 2 * len(done) >= len(models) and seconds > _QUICK_SECONDS * len(done)
        if worth_it and training not in self._likely:
            self._likely[training] = set(self._survivors(training, done, rounds[0], results))
        likely = self._likely.get(training, set(models))
        return {pair: rank + len(rounds) * (pair[0] not in likely) for pair, rank in ranks.items()}

    def useful(
        self,
        training: Training,
        models: list[Model],
        folds: tuple[int, ...],
        results: Results,
        tolerance: float,
        free: Sequence[bool] = (),
    ) -> list[Model]:
        """Return the models that should continue, judged on the test rows of `folds`."""
        key = (training, folds, tolerance, *models)
        if key not in self._verdicts and len(models) > 1:
            tests = [training.among_all(training.folds[fold][1]) for fold in folds]
            rows, target = np.concatenate(tests), self._target
            y, classes = target.y[rows], target.classes
            weight = target.metadata.get("sample_weight")
            weight = np.ones(len(rows)) if weight is None else np.maximum(weight[rows], 0)
            chosen, weight = choose_rows(y, classes, weight, len(models))
            starts = np.cumsum([0, *map(len, tests)])
            by_fold = np.split(chosen, np.searchsorted(chosen, starts[1:-1]))
            columns = [
                np.concatenate(
                    [
                        results.fold_columns(model, training, fold)[own - start]
                        for fold, own, start in zip(folds, by_fold, starts, strict=False)
                    ]
                )
                for model in models
            ]
            # The matrices are small, and NumPy's and SciPy's threads would wait for each other.
            with limit_blas(None if worker_threads() else 1):
                keep = useful_models(
                    columns,
                    [model.kind for model in models],
                    y[chosen],
                    classes,
                    weight,
                    self._units(training, rows[chosen]),
                    self._loss,
                    free=free,
                    pooled=self._pooled,
                    tolerance=tolerance,
                )
            self._verdicts[key] = [model for model, kept in zip(models, keep, strict=True) if kept]
        return self._verdicts.get(key, models)

    def _weighted(self, training: Training, models: list[Model]) -> list[Model]:
        """Return the models to which level 2 gives weight, if that is only some of them."""
        if self._weights is None:
            return []
        key = (training, None, *models)
        if key not in self._verdicts:
            weights = self._weights(training, models)
            weighted = [model for model in models if weights.get(model.name) != 0]
            self._verdicts[key] = weighted if len(weighted) < len(models) else []
        return self._verdicts[key]

    def _units(self, training: Training, rows: np.ndarray) -> np.ndarray:
        """Label rows whose errors go together: those of a group, or of a stretch of time."""
        if (groups := self._target.metadata.get("groups")) is not None:
            return np.unique(groups[rows], return_inverse=True)[1]
        ranks = np.unique(rows, return_inverse=True)[1]
        return ranks // int(np.cbrt(len(rows)) + 1) if is_time_ordered(training.folds) else ranks


def rounds_of(training: Training) -> list[tuple[int, ...]]:
    """Return the folds of each round.

    In time order the latest fold goes first: the earliest has little to learn from, and would
    retire the models that need many rows.
    """
    folds = np.arange(len(training.folds))[:: -1 if is_time_ordered(training.folds) else 1]
    return [tuple(each.tolist()) for each in np.array_split(folds, min(len(folds), _MOST_ROUNDS))]


def _pairs(models: Sequence[Model], training: Training, folds: Sequence[int]) -> list[Pair]:
    return [
        (model, training.whole if model.out_of_bag else training.splits[fold])
        for model in models
        for fold in folds
    ]
