"""How steady `EarlyStopping` is on small tables, with its test loss and CPU seconds.

Each setting is fitted on the training rows of a task's five folds, as in a stack. The spread is
the largest number of rounds among those fits over the smallest. The loss, log loss or RMSE on
test rows, is that of one fit and that of the mean of the five, as with `refit=False`.
"""

from __future__ import annotations

import argparse
import time
import warnings

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.tasks import CONFIRMATION, TUNING, Task, draw
from dstack import EarlyStopping

DEFAULT = "default"
SETTINGS = {
    DEFAULT: {},
    "1 x 0.2": {"n_splits": 1, "validation_fraction": 0.2},
    "3 x 0.2": {"n_splits": 3, "validation_fraction": 0.2},
    "5 x 0.2": {"n_splits": 5, "validation_fraction": 0.2},
}


def measure(task: Task, settings: list[str], seed: int) -> dict[str, dict[str, float]]:
    """Return each setting's figures on one split of one task."""
    with warnings.catch_warnings(action="ignore"):  # of categories that only the test rows have
        trial = draw(task, seed)
    kind = lightgbm.LGBMClassifier if task.classify else lightgbm.LGBMRegressor
    booster = kind(n_estimators=1000, num_leaves=15, colsample_bytree=0.5, n_jobs=1, verbose=-1)
    loss = log_loss if task.classify else root_mean_squared_error
    figures = {}
    for name in settings:
        began = time.process_time()
        models = [
            EarlyStopping(booster, 20, random_state=seed, **SETTINGS[name]).fit(
                trial.X[rows], trial.y[rows], time_ordered=task.time_ordered
            )
            for rows, _ in trial.folds
        ]
        seconds = time.process_time() - began
        rounds = [model.n_iter_ for model in models]
        outputs = [getattr(m, "predict_proba", m.predict)(trial.X_test) for m in models]
        figures[name] = {
            "spread": max(rounds) / min(rounds),
            "loss of one": np.mean([loss(trial.y_test, output) for output in outputs]),
            "loss of the mean": loss(trial.y_test, np.mean(outputs, axis=0)),
            "seconds": seconds,
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="the tasks that chose the advice")
    parser.add_argument("--quick", action="store_true", help="only the last task")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS)[1:3])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tasks = list((TUNING if options.tuning else CONFIRMATION).items())[-1 if options.quick else 0 :]
    table = pd.concat(
        {
            name: pd.DataFrame(measure(task, [DEFAULT, *options.settings], options.seed)).T
            for name, task in tasks
        },
        names=["task", "setting"],
    )
    ratios = table.columns.drop("spread")
    table[ratios] = table[ratios].div(table[ratios].xs(DEFAULT, level="setting"), level="task")
    print("Losses and CPU seconds are ratios to the default's.\n")
    print(table.reset_index().to_markdown(index=False, floatfmt=".3f"))
    logs = np.log(table).groupby("setting", sort=False)
    for title, summary in [("Geometric mean", logs.mean()), ("Worst task", logs.max())]:
        print(f"\n{title}\n\n{np.exp(summary).to_markdown(floatfmt='.3f')}")


if __name__ == "__main__":
    main()
