"""What AutoStack reaches in a budget on 2, 8 and 64 workers, by replaying recorded fits.

Each fit of `benchmarks.portfolio` is replaced by a thread that sleeps for its recorded seconds and
answers with its recorded predictions. The engine, the budget's policy and the race are the real
ones. Half of a recording's held-out rows stand for the folds' rows, and the rest for the test.
"""

from __future__ import annotations

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier, DummyRegressor

import dstack
from benchmarks import tables
from benchmarks.harness import print_header, print_row
from benchmarks.portfolio import Recording, loss, recorded
from dstack.auto import sizing
from dstack.auto.budget import Budget
from dstack.auto.configurations import PORTFOLIO
from dstack.auto.problem import combiner_for
from dstack.plan.folds import Training
from dstack.scoring.scorer import race_loss
from dstack.stacking.fit.costs import Estimate
from dstack.stacking.fit.level1 import fit_level1
from dstack.stacking.fit.level2 import fit_level2
from dstack.stacking.fit.policy import Policy
from dstack.stacking.fit.race import Race
from dstack.stacking.fit.results import Results

WORKERS = (2, 8, 64)


class Sleeper(BaseEstimator):
    """Takes as long as a recorded fit, and predicts what it did. X holds the rows' numbers."""

    def __init__(self, seconds: float, columns: np.ndarray) -> None:
        self.seconds = seconds
        self.columns = columns

    def fit(self, X: np.ndarray, y: np.ndarray) -> Sleeper:
        time.sleep(self.seconds)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.columns[X[:, 0], 0]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        columns = self.columns[X[:, 0]]
        return np.c_[1 - columns, columns] if columns.shape[1] == 1 else columns


def replay(recording: Recording, workers: int, budget: float) -> tuple[float, int, float]:
    """Return the test loss, the number of models that were tried, and the seconds."""
    y, shape, fits = recording
    classify, began = bool(shape.classes), time.monotonic()
    chosen = [each for each in sizing.ordered(PORTFOLIO, shape) if each.name in fits]
    rows, test = np.array_split(np.random.default_rng(0).permutation(len(y)), 2)
    kind = dstack.StackingClassifier if classify else dstack.StackingRegressor
    blanks = [(each.name, DummyClassifier() if classify else DummyRegressor()) for each in chosen]
    stack = kind(blanks, "pool", scheduler="threads", n_jobs=workers, refit=False)
    with stack._prepared(rows[:, None], y[rows], {}) as problem:
        models = [
            replace(model, estimator=Sleeper(fits[model.name].seconds, fits[model.name].columns))
            for model in problem.models
        ]
        training, results = Training.of(problem.folds, len(rows), refit=False), Results()
        rule = Budget(
            models,
            training,
            Race(problem.target, race_loss(None, problem.target.classes), pooled=True).useful,
            end=began + budget,
            level2=lambda n: sizing.level2_seconds(shape, n),
        )
        estimates = {c.name: Estimate(sizing.fit_seconds(c, shape), c.family) for c in chosen}
        policy = Policy(models, [training], selector=rule, drop_failed=True, estimates=estimates)
        fit_level1(problem, policy, results)
        oof = {m.name: results.oof(m, training) for m in policy.standings[training].models}
        parameters = replace(problem.parameters, final_estimator=combiner_for(shape.classes))
        final = fit_level2(replace(problem, parameters=parameters), training, oof).final
    Z = np.hstack([fits[name].columns[test] for name in oof])
    output = final.predict_proba(Z) if classify else final.predict(Z)
    return loss(y[test], output), len({m for m, _ in policy.needed}), time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the recordings of benchmarks.portfolio")
    parser.add_argument("--budget", type=float, default=30)
    options = parser.parse_args()
    names = [name for name in tables.TUNING if (options.folder / name).exists()]
    recordings = [recorded(name, options.folder, []) for name in names]
    found = {}
    for workers in WORKERS:
        # The tables' workers sleep side by side, whatever a container's limit on real cores.
        with (
            ThreadPoolExecutor(len(names)) as pool,
            mock.patch("dstack.engine.run.cpu_limit", lambda: max(WORKERS)),
        ):
            found[workers] = list(
                pool.map(lambda r, n=workers: replay(r, n, options.budget), recordings)
            )
    print_header("table", "models", *(f"{n} workers: loss, models tried, seconds" for n in WORKERS))
    for i, name in enumerate(names):
        cells = ("{:.5g}, {}, {:.0f}".format(*found[n][i]) for n in WORKERS)
        print_row(name, str(len(recordings[i].fits)), *cells)
    means = [geometric_mean(each[0] for each in found[n]) for n in WORKERS]
    print_row("loss, of two workers'", "", *(f"{mean / means[0]:.1%}" for mean in means))


if __name__ == "__main__":
    main()
