"""Test loss on public data: the best single model, scikit-learn's stack, and our combiners.

All share the base models' fits and the folds. The loss is log loss or RMSE.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.metrics import log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

import dstack
from benchmarks.harness import Target, print_header, print_row, print_targets
from benchmarks.tasks import CONFIRMATION, TUNING, base_models, draw

TASKS = {**TUNING, **CONFIRMATION}
COMBINERS = ("pool", "greedy", "auto")
FIRST_SEED = 100  # none of these splits was used in designing the combiners
_CHECKED_UP_TO = 1_100  # rows; on such small tasks scikit-learn's own class is run as well


def measure(name: str, seed: int, n_jobs: int = -1) -> dict[str, Any]:
    """Return each contender's test loss on one split of one task."""
    task = TASKS[name]
    with warnings.catch_warnings(action="ignore"):  # of categories that only the test rows have
        trial = draw(task, seed)
    models = base_models(task.classify, seed)
    kind = "StackingClassifier" if task.classify else "StackingRegressor"

    def loss(model: Any) -> float:
        if task.classify:
            return log_loss(trial.y_test, model.predict_proba(trial.X_test))
        return root_mean_squared_error(trial.y_test, model.predict(trial.X_test))

    with tempfile.TemporaryDirectory() as memory:
        shared = {"cv": trial.folds, "memory": memory, "n_jobs": n_jobs}
        stacks = {
            final or "sklearn": getattr(dstack, kind)(models, final, **shared).fit(trial.X, trial.y)
            for final in (None, *COMBINERS)
        }
    losses = {final: loss(stack) for final, stack in stacks.items()}
    # What "auto" would give without its further candidates, which have to earn their place.
    judged = stacks["auto"].final_estimator_.losses_
    losses["pool or default"] = losses["pool" if judged["pool"] <= judged["default"] else "sklearn"]
    best = stacks["sklearn"].leaderboard().index[0]
    losses["single"] = loss(stacks["sklearn"].named_estimators_[best])

    # Our default is scikit-learn's stack, which cannot share fits or take folds in time order.
    if seed == FIRST_SEED and len(trial.y) <= _CHECKED_UP_TO:
        with threadpool_limits(1):
            theirs = getattr(ensemble, kind)(models, cv=trial.folds).fit(trial.X, trial.y)
        np.testing.assert_allclose(losses["sklearn"], loss(theirs), rtol=1e-4)
    return {"task": name, "choice": stacks["auto"].final_estimator_.choice_, **losses}


def report(runs: Sequence[dict[str, Any]]) -> None:
    """Print the losses as ratios to scikit-learn's: geometric means over the seeds."""
    table, shown = (
        pd.DataFrame(runs).set_index("task"),
        ["single", "greedy", "pool", "pool or default", "auto"],
    )
    logs = np.log(table[shown].div(table["sklearn"], axis=0)).groupby("task", sort=False).mean()

    def cells(row: pd.Series) -> list[str]:
        return [f"{ratio:.3f}" for ratio in np.exp(row)]

    print_header("task", "set", "loss", "scikit-learn's", *shown, "auto chose")
    for name, row in logs.iterrows():
        own = table.loc[[name]]
        print_row(
            name,
            "tuning" if name in TUNING else "confirmation",
            "log" if TASKS[name].classify else "RMSE",
            f"{own['sklearn'].mean():.5g}",
            *cells(row),
            ", ".join(f"{choice} {n}" for choice, n in own["choice"].value_counts().items()),
        )

    parts = {
        "all": logs,
        "tuning": logs[logs.index.isin(TUNING)],
        "confirmation": logs[logs.index.isin(CONFIRMATION)],
        "classification": logs[[TASKS[name].classify for name in logs.index]],
        "regression": logs[[not TASKS[name].classify for name in logs.index]],
    }
    print_header("tasks", "summary", *shown)
    for label, part in parts.items():
        if len(part):
            print_row(f"{label} ({len(part)})", "geometric mean", *cells(part.mean()))
            print_row("", "median", *cells(part.median()))
            print_row("", "worst", *cells(part.max()))

    targets = []
    for label in ("all", "confirmation"):
        auto, single = parts[label]["auto"], parts[label]["single"]
        targets += [
            Target(f"{label}: auto below scikit-learn", -_percent(auto.mean()), 2, unit="%"),
            Target(f"{label}: auto below single", -_percent((auto - single).mean()), 5, unit="%"),
            Target(f"{label}: worst task, above scikit-learn", _percent(auto.max()), None, 1, "%"),
        ]
    print_targets(targets)


def _percent(log_ratio: float) -> float:
    return 100 * np.expm1(log_ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="splits of each task")
    parser.add_argument("--quick", action="store_true", help="one split of two tasks, as a check")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks {sorted(unknown)}: choose from {', '.join(TASKS)}")
    names = options.tasks or (["college", "attrition"] if options.quick else TASKS)
    seeds = range(FIRST_SEED, FIRST_SEED + (1 if options.quick else options.seeds))
    if options.quick:
        print("A quick run: these figures say nothing about the targets.")
    report([measure(name, seed) for name in names for seed in seeds])


if __name__ == "__main__":
    main()
