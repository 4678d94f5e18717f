"""Test loss on public data: the best single model, scikit-learn's stack, and our combiners.

All share the base models' fits and the folds. The loss is log loss or RMSE.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.metrics import log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

from benchmarks.harness import Target, print_header, print_row, print_targets
from benchmarks.runs import FIRST_SEED, Run, chosen_runs
from benchmarks.tasks import CONFIRMATION, TUNING

TASKS = {**TUNING, **CONFIRMATION}
COMBINERS = ("pool", "greedy", "auto")
_CHECKED_UP_TO = 1_100  # rows; on such small tasks scikit-learn's own class is run as well


def measure(run: Run) -> dict[str, Any]:
    """Return each contender's test loss on one split of one task."""
    task, trial = run.task, run.trial

    def loss(model: Any) -> float:
        if task.classify:
            return log_loss(trial.y_test, model.predict_proba(trial.X_test))
        return root_mean_squared_error(trial.y_test, model.predict(trial.X_test))

    stacks = {final or "sklearn": run.fit(final) for final in (None, *COMBINERS)}
    losses = {final: loss(stack) for final, stack in stacks.items()}
    # What "auto" would give without its further candidates, which have to earn their place.
    judged = stacks["auto"].final_estimator_.losses_
    losses["pool or default"] = losses["pool" if judged["pool"] <= judged["default"] else "sklearn"]
    best = stacks["sklearn"].leaderboard().index[0]
    losses["single"] = loss(stacks["sklearn"].named_estimators_[best])

    # Our default is scikit-learn's stack, which cannot share fits or take folds in time order.
    if run.seed == FIRST_SEED and len(trial.y) <= _CHECKED_UP_TO:
        with threadpool_limits(1):
            theirs = getattr(ensemble, run.kind)(run.models, cv=trial.folds).fit(trial.X, trial.y)
        np.testing.assert_allclose(losses["sklearn"], loss(theirs), rtol=1e-4)
    return {"task": run.name, "choice": stacks["auto"].final_estimator_.choice_, **losses}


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
    with chosen_runs(__doc__, TASKS, quick=["college", "attrition"]) as runs:
        report([measure(run) for run in runs])


if __name__ == "__main__":
    main()
