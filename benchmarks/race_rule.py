"""Replay recorded fits through the shortcuts, to see what they save and what that costs.

No model is fitted twice, so a change to the rule is judged in seconds, and the work is CPU time,
which other programs do not disturb. The rule was chosen on the tuning tasks; `--confirm` runs the
others.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

from benchmarks import recorded
from benchmarks.harness import print_header, print_row
from benchmarks.recorded import Data, Record
from dstack.combine import make_combiner
from dstack.engine.job import Done
from dstack.plan import out_of_bag
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Training
from dstack.stacking.fit.race import Race
from dstack.stacking.fit.results import Results

FINALS = ("default", "pool")


def level2(data: Data, oof: list[np.ndarray], final: str) -> Any:
    """Return the final estimator, fitted on these models' columns."""
    model = LogisticRegression() if data.classify else RidgeCV()
    if final != "default":
        options = {"default": model, "splits": None, "random_state": 0}
        model = make_combiner(final, classifier=data.classify, n_models=len(oof), **options)
    return model.fit(np.hstack(oof), data.y)


def stack_loss(data: Data, oof: list[np.ndarray], test: list[np.ndarray], final: str) -> float:
    """Return the log loss or RMSE of a level 2 that learns from these models' columns."""
    model, features = level2(data, oof, final), np.hstack(test)
    if data.classify:
        return log_loss(data.y_test, model.predict_proba(features), labels=model.classes_)
    return root_mean_squared_error(data.y_test, model.predict(features))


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
    target = Target(data.y, np.unique(data.y) if data.classify else None)
    oob = oob and out_of_bag.rows_allow(None, data.X, data.y, target.strata, {})
    models, results = [], Results()
    for name, record in records.items():
        model = Model(name, estimator, method, out_of_bag=oob and record.out_of_bag is not None)
        models.append(model)
        whole = {"out_of_bag": record.out_of_bag}
        results.done[model, training.whole] = Done("", whole, 0, record.refit_seconds, "")
        for split, i in zip(training.splits, order, strict=True):
            result = {"columns": record.oof[split.test]}
            results.done[model, split] = Done("", result, 0, record.fold_seconds[i], "")

    def weights(training: Training, some: list[Model]) -> dict[str, float]:
        found = level2(data, [results.oof(model, training) for model in some], final).weights_
        return {model.name: weight for model, weight in zip(some, found, strict=True)}

    pooled = final != "default"
    race = Race(target, "squared", pooled=pooled, weights=weights if pooled else None)
    standing = race(training, models, results)
    oof = {model.name: results.oof(model, training) for model in standing.models}
    return oof, sum(results.done[pair].seconds for pair in standing.needed)


def judge(data: Data, records: dict[str, Record], final: str, *, oob: bool) -> np.ndarray:
    """Return how many times less work the shortcuts are, and the loss over the whole stack's.

    There is a row for each fold's turn at going first.
    """
    every, runs = records.values(), []
    work = sum(sum(each.fold_seconds) + each.refit_seconds for each in every)
    whole = stack_loss(data, [each.oof for each in every], [each.test for each in every], final)
    for first_fold in range(5):
        oof, seconds = replay(data, records, first_fold, final, oob=oob)
        loss = stack_loss(data, list(oof.values()), [records[name].test for name in oof], final)
        runs.append([work / seconds, loss / whole])
    return np.array(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the recorded fits are kept")
    parser.add_argument("tasks", nargs="*", help="by default the tuning tasks")
    parser.add_argument("--confirm", action="store_true", help="use the confirmation tasks")
    parser.add_argument("--race-only", action="store_true", help="no out-of-bag forests")
    options = parser.parse_args()
    figures = ("less work", "loss", "worst turn")
    print_header("task", *(f"{final}: {figure}" for final in FINALS for figure in figures))
    rows, oob = [], not options.race_only
    for name in options.tasks or (recorded.CONFIRMATION if options.confirm else recorded.TUNING):
        data, records = recorded.recorded(name, 0, options.folder)
        with threadpool_limits(1):
            runs = [judge(data, records, final, oob=oob).T for final in FINALS]
        rows.append([x for each in runs for x in (*map(geometric_mean, each), each[1].max())])
        print_row(name, *(f"{figure:.3f}" for figure in rows[-1]))
    print_row("geometric mean", *(f"{geometric_mean(c):.3f}" for c in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
