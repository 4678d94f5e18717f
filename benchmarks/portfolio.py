"""Record AutoStack's models on the tuning tables, and order them by gain per second.

Each model is fitted once per table, on one core, and its predictions for rows that it has not seen
are kept with its CPU seconds. The order is then found without any further fit.
"""

from __future__ import annotations

import argparse
import pickle
import time
import warnings
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import tables
from benchmarks.harness import print_header, print_row
from dstack.auto import sizing
from dstack.auto.configurations import BY_NAME, PORTFOLIO
from dstack.auto.portfolio import Recipes
from dstack.auto.table import typed_table
from dstack.auto.text import with_topics
from dstack.combine.pool import PoolClassifier, PoolRegressor
from dstack.engine import threads
from dstack.models.columns import to_columns
from dstack.models.metadata import plain_route
from dstack.models.prepare import prepare_model
from dstack.models.threads import capped

MAX_TRAIN = 10_000
_LEAST_GAIN_PER_SECOND = 0.0004


class Record(NamedTuple):
    """One fit."""

    columns: np.ndarray
    seconds: float


class Recording(NamedTuple):
    """One table's held-out target, and the fits that predict it."""

    y: np.ndarray
    shape: sizing.Shape
    fits: dict[str, Record]


def recorded(name: str, folder: Path, models: list[str]) -> Recording:
    """Return a table's fits from `folder`, after making those of `models` that it lacks."""
    folder = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    missing = [model for model in models if not (folder / f"{model}.pkl").exists()]
    if missing:
        with warnings.catch_warnings(action="ignore"), threads.limit(1, blas=True):
            _record(name, folder, missing)
    stored = {path.stem: pickle.loads(path.read_bytes()) for path in folder.glob("*.pkl")}
    y, shape = stored.pop("target")
    fits = {model: Record(*stored[model]) for model in BY_NAME if model in stored}
    return Recording(y, sizing.Shape(*shape), fits)


def _record(name: str, folder: Path, models: list[str]) -> None:
    task = (tables.TUNING | tables.CONFIRMATION)[name]
    train, test = tables.split(task, 0, MAX_TRAIN)
    y = pd.concat([train, test])["target"]
    y = pd.factorize(y, sort=True)[0] if task.classify else y.to_numpy(float)
    y, y_test = np.split(y, [len(train)])
    given = {"groups": train.pop("group").to_numpy()} if "group" in train else {}
    table = with_topics(typed_table(train.drop(columns="target"), y, classify=task.classify))
    recipes, X_test = Recipes.of(table, y, task.classify), table.schema.conform(test)
    (folder / "target.pkl").write_bytes(pickle.dumps((y_test, tuple(recipes.shape))))
    method = "predict_proba" if task.classify else "predict"
    classes = np.arange(recipes.classes) if task.classify else None
    for each in models:
        model = prepare_model(recipes.build(BY_NAME[each]), each, None, 0)
        keywords = {key: given[what] for key, what in plain_route(each, model, given).items()}
        began = time.process_time()
        with capped(model):
            model.fit(table.X, y, **keywords)
            seconds = time.process_time() - began
            output = getattr(model, method)(X_test)
        columns = to_columns(output, method, classes).astype(np.float32)
        (folder / f"{each}.pkl").write_bytes(pickle.dumps((columns, seconds)))
        print(f"{name} {each}: {seconds:.1f} s, loss {loss(y_test, output):.5g}", flush=True)


def loss(y: np.ndarray, output: np.ndarray) -> float:
    """Return the log loss of a column per class, or the RMSE of values."""
    if output.ndim == 1:
        return float(np.sqrt(np.mean((output - y) ** 2)))
    return float(-np.log(np.maximum(output[np.arange(len(y)), y], 1e-15)).mean())


def pooled_loss(recording: Recording, models: list[str]) -> float:
    """Return the loss of "pool" over some models, with a penalty for each weight that it uses.

    The penalty is Akaike's, so that a model gains nothing by fitting the held-out rows' noise.
    """
    y, classify = recording.y, bool(recording.shape.classes)
    Z = np.hstack([recording.fits[model].columns for model in models])
    pool = (PoolClassifier if classify else PoolRegressor)(len(models)).fit(Z, y)
    penalty = np.count_nonzero(pool.weights_) / len(y)
    if classify:
        return loss(y, pool.predict_proba(Z)) + penalty / 2
    return loss(y, pool.predict(Z)) * (1 + penalty / 2)


def usual_seconds(recordings: list[Recording], model: str) -> float:
    """Return a model's time on the table that `Configuration.seconds` is for."""
    unit = BY_NAME[model]._replace(seconds=1.0)
    return geometric_mean(
        each.fits[model].seconds / sizing.fit_seconds(unit, each.shape)
        for each in recordings
        if model in each.fits
    )


def order(recordings: list[Recording], first: list[str]) -> None:
    """Print the models, each time the one that lowers the losses most for its seconds.

    Once no model gains on these tables, the choice starts afresh among the rest. They are then in
    the order in which they would serve a table on which the earlier ones do badly.
    """
    names = [name for name in BY_NAME if any(name in each.fits for each in recordings)]
    seconds = {name: usual_seconds(recordings, name) for name in names}

    def level(models: list[str]) -> float:
        own = [[model for model in models if model in each.fits] for each in recordings]
        return float(np.log(list(map(pooled_loss, recordings, own))).mean())

    def best_addition(models: list[str], rates: dict[str, float]) -> str:
        # A model's gain seldom grows as others are added, so most need not be tried again.
        now, tried = level(models), set()
        while (best := max(rates, key=rates.get)) not in tried:
            rates[best] = (now - level([*models, best])) / (seconds[best] + 0.1)
            tried.add(best)
        return best

    chosen, together = list(first), list(first)
    rates = {name: np.inf for name in names if name not in first}
    while rates:
        best = best_addition(together, rates)
        if rates[best] < _LEAST_GAIN_PER_SECOND and len(together) > len(first):
            together, rates = list(first), dict.fromkeys(rates, np.inf)
            continue
        chosen.append(best)
        together.append(best)
        del rates[best]

    print_header("model", "seconds", "seconds so far", "loss, of the first model's")
    for count, name in enumerate(chosen, 1):
        spent = sum(seconds[each] for each in chosen[:count])
        share = np.exp(level(chosen[:count]) - level(chosen[:1]))
        print_row(name, f"{seconds[name]:.2f}", f"{spent:.1f}", f"{share:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the recordings are kept and looked for")
    parser.add_argument("--tables", nargs="*", default=list(tables.TUNING), choices=tables.TUNING)
    names = [each.name for each in PORTFOLIO]
    parser.add_argument("--models", nargs="*", default=names, choices=names, help="to record")
    parser.add_argument("--first", nargs="*", default=names[:1], help="to put first; none to stop")
    options = parser.parse_args()
    recordings = [recorded(name, options.folder, options.models) for name in options.tables]
    if options.first:
        order(recordings, options.first)


if __name__ == "__main__":
    main()
