"""What `scoring=` gains on its own metric, and what "auto" does under drift.

Each "auto" stack is compared on test rows with the default stack, on the same base models' fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from benchmarks.harness import Target, print_header, print_row, print_targets
from benchmarks.runs import Run, chosen_runs
from benchmarks.tasks import CONFIRMATION, DRIFT_CONFIRMATION, DRIFT_TUNING, TUNING

TASKS = {**TUNING, **CONFIRMATION, **DRIFT_TUNING, **DRIFT_CONFIRMATION}
ERRORS = {
    "mae": metrics.mean_absolute_error,
    "rmsle": lambda y, predicted: metrics.root_mean_squared_log_error(y, predicted.clip(0)),
    "rmse": metrics.root_mean_squared_error,
}


def measure(run: Run) -> list[dict[str, Any]]:
    """Return, for each metric that suits the task, the gain over the default stack.

    It is in percent of an error, or in hundredths of a score.
    """
    X, y, default = run.trial.X_test, run.trial.y_test, run.fit()
    if run.task.drifts:
        names = ["rmse"]
    elif run.task.classify:
        names = ["auc", "balanced_accuracy", *["f1"] * (len(default.classes_) == 2)]
    else:
        names = ["mae", "rmsle"]

    def gain(name: str) -> float:
        if name in ERRORS:
            ours, theirs = run.fit("auto", scoring=name).predict(X), default.predict(X)
            return 100 * (1 - ERRORS[name](y, ours) / ERRORS[name](y, theirs))
        rarer = np.bincount(run.trial.y).argmin()
        scorer = {
            "auc": metrics.get_scorer("roc_auc_ovr"),
            "balanced_accuracy": metrics.get_scorer("balanced_accuracy"),
            "f1": metrics.make_scorer(metrics.f1_score, pos_label=rarer),
        }[name]
        stack = run.fit("auto", scoring=scorer if name == "f1" else name)
        return 100 * (scorer(stack, X, y) - scorer(default, X, y))

    drift = " under drift" * run.task.drifts
    return [{"task": run.name, "metric": name + drift, "gain": gain(name)} for name in names]


def report(rows: Sequence[dict[str, Any]]) -> None:
    """Print the gains, as means over each task's splits."""
    gains = pd.DataFrame(rows).groupby(["metric", "task"], sort=False)["gain"].mean()
    print_header("metric", "tasks", "mean gain", "median", "worst", "best")
    targets = []
    for metric, by_task in gains.groupby("metric", sort=False):
        by_task = by_task.droplevel("metric")
        confirming = by_task.index.isin([*CONFIRMATION, *DRIFT_CONFIRMATION])
        unit = "%" if metric.split()[0] in ERRORS else " points"
        for label, part in (("all", by_task), ("confirmation", by_task[confirming])):
            if part.empty:
                continue
            cells = (f"{value:+.2f}{unit}" for value in part.agg(["mean", "median", "min", "max"]))
            print_row(metric, f"{label} ({len(part)})", *cells)
            targets.append(Target(f"{label}: mean gain in {metric}", part.mean(), 0, unit=unit))
        if metric.endswith("drift"):
            targets.append(Target(f"worst loss in {metric}", 0 - by_task.min(), None, 1, unit))
    print_targets(targets)


def main() -> None:
    with chosen_runs(__doc__, TASKS, quick=["college", "attrition"]) as runs:
        report([row for run in runs for row in measure(run)])


if __name__ == "__main__":
    main()
