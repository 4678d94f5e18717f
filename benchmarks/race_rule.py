"""Replay recorded fits through the race, to see what its rule saves and what that costs.

No model is fitted twice, so a change to the rule is judged in seconds. The rule was tuned on the
tuning tasks; `--confirm` runs the others.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

from benchmarks import recorded
from benchmarks.harness import print_header, print_row
from benchmarks.recorded import Data, Record
from dstack.combine import make_combiner
from dstack.engine.job import Done
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Training
from dstack.stacking.race import Race
from dstack.stacking.results import Results


def stack_loss(data: Data, oof: list[np.ndarray], test: list[np.ndarray], final: str) -> float:
    """Return the log loss or RMSE of a level 2 that learns from these models' columns."""
    level2 = LogisticRegression() if data.classify else RidgeCV()
    if final != "default":
        options = {"default": level2, "splits": None, "random_state": 0}
        level2 = make_combiner(final, classifier=data.classify, n_models=len(oof), **options)
    level2.fit(np.hstack(oof), data.y)
    if data.classify:
        return log_loss(data.y_test, level2.predict_proba(np.hstack(test)))
    return root_mean_squared_error(data.y_test, level2.predict(np.hstack(test)))


def replay(
    data: Data, records: dict[str, Record], first_fold: int, final: str, *, oob: bool
) -> tuple[dict[str, np.ndarray], float]:
    """Race the records. Return the OOF columns of the models that stay, and the CPU seconds."""
    order = np.roll(np.arange(5), -first_fold)
    folds = recorded.folds_of(data)
    training = Training.of([folds[i] for i in order], len(data.y), refit=True)
    estimator, method = (
        (LogisticRegression(), "predict_proba") if data.classify else (RidgeCV(), "predict")
    )
    models, results = [], Results()
    for name, record in records.items():
        models.append(
            model := Model(
                name, estimator, method, out_of_bag=oob and record.out_of_bag is not None
            )
        )
        whole = {"out_of_bag": record.out_of_bag}
        results.done[model, training.whole] = Done("", whole, 0, record.refit_seconds, "")
        for split, i in zip(training.splits, order, strict=True):
            result = {"columns": record.oof[split.test]}
            results.done[model, split] = Done("", result, 0, record.fold_seconds[i], "")
    target = Target(data.y, np.unique(data.y) if data.classify else None)
    race = Race(target, "squared", pooled=final != "default")
    standing = race(training, models, results)
    oof = {model.name: results.oof(model, training) for model in standing.models}
    return oof, sum(results.done[pair].seconds for pair in standing.needed)


def judge(data: Data, records: dict[str, Record], final: str, *, oob: bool) -> list[float]:
    """Return how many times less work the race is, and its loss over the whole stack's.

    Each fold has a turn at going first.
    """
    every, runs = records.values(), []
    work = sum(sum(each.fold_seconds) + each.refit_seconds for each in every)
    whole = stack_loss(data, [each.oof for each in every], [each.test for each in every], final)
    for first_fold in range(5):
        oof, seconds = replay(data, records, first_fold, final, oob=oob)
        loss = stack_loss(data, list(oof.values()), [records[name].test for name in oof], final)
        runs.append([work / seconds, loss / whole])
    return [geometric_mean(column) for column in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the recorded fits are kept")
    parser.add_argument("tasks", nargs="*", help="by default the tuning tasks")
    parser.add_argument("--confirm", action="store_true", help="use the confirmation tasks")
    parser.add_argument("--race-only", action="store_true", help="no out-of-bag forests")
    options = parser.parse_args()
    print_header("task", "less work", "loss", 'less work under "pool"', "loss")
    rows, oob = [], not options.race_only
    for name in options.tasks or (recorded.CONFIRMATION if options.confirm else recorded.TUNING):
        data, records = recorded.recorded(name, 0, options.folder)
        with threadpool_limits(1):
            rows.append([x for f in ("default", "pool") for x in judge(data, records, f, oob=oob)])
        print_row(name, *(f"{figure:.3f}" for figure in rows[-1]))
    print_row("geometric mean", *(f"{geometric_mean(c):.3f}" for c in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
