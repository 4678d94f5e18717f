"""Coverage and width of `predict_interval` at 0.9 on test rows, beside MAPIE's CV+.

MAPIE wraps the same stack and refits it on five folds, so it is run on one split of two tasks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from mapie.regression import CrossConformalRegressor

from benchmarks.harness import Target, print_header, print_row, print_targets
from benchmarks.runs import FIRST_SEED, Run, chosen_runs
from benchmarks.tasks import CONFIRMATION, DRIFT_CONFIRMATION, DRIFT_TUNING, TUNING

LEVEL = 0.9
EXCHANGEABLE = ("diamonds", "computers", "cps", "deliveries", "hotels")  # 4,000 test rows each
BESIDE_MAPIE = ("diamonds", "deliveries")
_ALL = {**TUNING, **CONFIRMATION, **DRIFT_TUNING, **DRIFT_CONFIRMATION}
TASKS = {
    name: _ALL[name] for name in (*EXCHANGEABLE, "concrete", "later computers", "later hotels")
}


def measure(run: Run) -> list[dict[str, Any]]:
    """Return the figures of one split; for grouped rows, also with folds that ignore the groups."""
    trial = run.trial

    def figures(predicted: np.ndarray, ends: np.ndarray) -> dict[str, float]:
        covered = (ends[:, 0] <= trial.y_test) & (trial.y_test <= ends[:, 1])
        fifths = np.array_split(covered[np.argsort(predicted)], 5)
        by_fifth = {f"fifth {i}": 100 * fifth.mean() for i, fifth in enumerate(fifths)}
        return {"coverage": 100 * covered.mean(), "width": np.diff(ends).mean(), **by_fifth}

    def ours(stack: Any) -> dict[str, float]:
        return figures(stack.predict(trial.X_test), stack.predict_interval(trial.X_test, LEVEL))

    rows = [{"task": run.name, "who": "dstack", **ours(run.fit("auto"))}]
    if run.name == "concrete":
        order = np.random.default_rng(run.seed).permutation(len(trial.y))
        mixed = run.stack("auto", cv=5).fit(trial.X[order], trial.y[order])
        rows.append({"task": run.name, "who": "dstack, groups ignored", **ours(mixed)})
    if run.name in BESIDE_MAPIE and run.seed == FIRST_SEED:
        stack = run.stack("auto", cv=5, memory=None)
        mapie = CrossConformalRegressor(stack, LEVEL, cv=5, random_state=run.seed)
        predicted, ends = mapie.fit_conformalize(trial.X, trial.y).predict_interval(trial.X_test)
        rows.append({**rows[0], "who": "dstack, first split"})
        rows.append({"task": run.name, "who": "MAPIE", **figures(predicted, ends[:, :, 0])})
    return rows


def report(rows: Sequence[dict[str, Any]]) -> None:
    """Print means over the splits. A fifth is one of the range of the predictions."""
    means = pd.DataFrame(rows).groupby(["task", "who"], sort=False).mean()
    print_header("task", "intervals", "coverage", "in the worst fifth", "mean width")
    targets = []
    for (task, who), row in means.iterrows():
        coverage, worst = row["coverage"], row.filter(like="fifth").min()
        print_row(task, who, f"{coverage:.1f}%", f"{worst:.1f}%", f"{row['width']:.4g}")
        if task in EXCHANGEABLE and who == "dstack":
            targets += [
                Target(f"{task}: coverage", coverage, 88, unit="%"),
                Target(f"{task}: coverage", coverage, None, 93, "%"),
                Target(f"{task}: in the worst fifth", worst, 85, unit="%"),
            ]
    print_targets(targets)


def main() -> None:
    with chosen_runs(__doc__, TASKS, quick=["concrete", "later computers"]) as runs:
        report([row for run in runs for row in measure(run)])


if __name__ == "__main__":
    main()
