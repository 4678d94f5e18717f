"""Time `shortcuts=True` beside scikit-learn's stack, on tasks that the race was not tuned on."""

from __future__ import annotations

import os
import tempfile
import time
import warnings
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import joblib
import numpy as np
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import log_loss, root_mean_squared_error

import dstack
from benchmarks import harness, recorded
from benchmarks.harness import OURS, PEERS, Run, Target, in_fresh_process, timed
from dstack.stacking.fit.race import Race

SEED = 101
LISTS = {"sixteen": (recorded.sixteen, 3.5), "five": (recorded.five, 2)}
_TRIAL_TASKS, _OUT_OF_THE_RACE = 1, 1.2


def fit_tasks(
    contender: str, models_name: str, names: list[str], rows: int, options: dict[str, Any]
) -> Run:
    """Fit a stack to each task in turn, after a small one that starts the workers.

    Without shortcuts our stack is scikit-learn's, so the peers' losses are also that stack's.
    """
    warnings.simplefilter("ignore")
    seconds, losses = [], []
    with harness.stack_maker(contender):
        if contender == "sklearn-dask":
            from distributed import default_client

            # A fit fails if its worker meanwhile imports polars, as the boosters do.
            default_client().run(LISTS[models_name][0], True)
        for name, most in [(names[0], 100), *((name, rows) for name in names)]:
            data = recorded.load(name, SEED)
            kind = "StackingClassifier" if data.classify else "StackingRegressor"
            models = LISTS[models_name][0](data.classify)
            if contender == OURS:
                stack = getattr(dstack, kind)(models, **options)
            else:
                stack = getattr(ensemble, kind)(models, n_jobs=1 if contender == PEERS[0] else -1)
            seconds.append(timed(stack.fit, data.X[:most], data.y[:most]))
            with joblib.parallel_config(backend="sequential"):
                predicted = (stack.predict_proba if data.classify else stack.predict)(data.X_test)
            losses.append(
                (log_loss if data.classify else root_mean_squared_error)(data.y_test, predicted)
            )
    return {"seconds": seconds[1:], "losses": losses[1:]}


def _tasks(options: Any) -> tuple[list[str], int]:
    """Return the tasks' names, and the most rows to learn from."""
    names = list(recorded.CONFIRMATION)
    return (names[:3], 300) if options.quick else (names, 2000)


def _targets(what: str, speedups: list[float], ratios: list[float], least: float) -> list[Target]:
    return [
        Target(f"{what}: speed-up, geometric mean", geometric_mean(speedups), least),
        Target(f"{what}: added loss, mean", 100 * (geometric_mean(ratios) - 1), most=0.5, unit="%"),
        Target(f"{what}: added loss, worst task", 100 * (max(ratios) - 1), most=2, unit="%"),
    ]


def pool(options: Any) -> list[Target]:
    """Time the sixteen models under "pool". The loss is over that of "pool" with no shortcuts."""
    names, rows = _tasks(options)
    peer, exact, short = (
        in_fresh_process(
            fit_tasks,
            contender,
            "sixteen",
            names,
            rows,
            {"final_estimator": "pool", "shortcuts": on},
        )
        for contender, on in [(PEERS[1], False), (OURS, False), (OURS, True)]
    )
    speedups = list(np.divide(peer["seconds"], short["seconds"]))
    ratios = list(np.divide(short["losses"], exact["losses"]))
    harness.print_header(
        'under "pool", seconds', PEERS[1], OURS, "with shortcuts", "speed-up", "loss"
    )
    for i, name in enumerate(names):
        cells = [f"{run['seconds'][i]:.2f}" for run in (peer, exact, short)]
        harness.print_row(name, *cells, f"{speedups[i]:.2f}x", f"{ratios[i]:.3f}")
    return _targets('sixteen models under "pool"', speedups, ratios, 3.5)


def against_peers(models_name: str, options: Any) -> list[Target]:
    """Print a row for each task. A peer that is well behind on the first task stops there."""
    names, rows = _tasks(options)
    runs = {name: {"seconds": [], "losses": []} for name in (*PEERS, OURS)}
    contenders = list(runs)
    for some in (names[:_TRIAL_TASKS], names[_TRIAL_TASKS:]):
        for contender in contenders:
            run = in_fresh_process(
                fit_tasks, contender, models_name, some, rows, {"shortcuts": True}
            )
            runs[contender] = {
                key: [*earlier, *run[key]] for key, earlier in runs[contender].items()
            }
        totals = {name: sum(runs[name]["seconds"]) for name in contenders if name != OURS}
        limit = _OUT_OF_THE_RACE * min(totals.values())
        contenders = [name for name in contenders if totals.get(name, 0) <= limit]
    harness.print_header(
        f"{models_name} models, seconds", *runs, "speed-up", "loss, over the peer's"
    )
    speedups, ratios = [], []
    for i, name in enumerate(names):
        times = {c: run["seconds"][i] for c, run in runs.items() if i < len(run["seconds"])}
        best = min(times.keys() - {OURS}, key=times.get)
        speedups.append(times[best] / times[OURS])
        ratios.append(runs[OURS]["losses"][i] / runs[best]["losses"][i])
        cells = [f"{times[c]:.2f}" if c in times else "" for c in runs]
        harness.print_row(name, *cells, f"{speedups[-1]:.2f}x", f"{ratios[-1]:.3f}")
    return _targets(f"{models_name} models", speedups, ratios, LISTS[models_name][1])


class Replayed(RegressorMixin, BaseEstimator):
    """Sleeps in place of a fit, and then predicts a column of X: a real model's recorded output."""

    def __init__(self, column: int, seconds_per_row: float = 0.0, log: str = os.devnull) -> None:
        self.column, self.seconds_per_row, self.log = column, seconds_per_row, log

    def fit(self, X: Any, y: Any) -> Replayed:
        seconds = self.seconds_per_row * len(X)
        with open(self.log, "a") as log:  # A stack does not tell of the fits that it ignores.
            print(time.time(), seconds, file=log)
        time.sleep(seconds)
        self.fitted_ = True
        return self

    def predict(self, X: Any) -> np.ndarray:
        return X[:, self.column]


def sixty(options: Any) -> list[Target]:
    """Replay the sixteen models on all the columns of a task, and on three random subsets."""
    from benchmarks.cluster import warm_cluster

    data, rng, records = recorded.load("sacramento", SEED), np.random.default_rng(0), []
    for subset in range(4):
        kept = rng.random(data.X.shape[1]) < (0.7 if subset else 1)
        part = data._replace(X=data.X[:, kept], X_test=data.X_test[:, kept])
        records += recorded.record_all(
            part, Path(".benchmarks", f"sixty-{SEED}-{subset}.pkl")
        ).values()
    records = records[:60]
    seconds = np.array([record.refit_seconds for record in records])
    # In the proportions of the real fits, and long enough that eight workers on two cores keep up.
    seconds *= (0.02 if options.quick else 0.8) / seconds.mean()
    X, X_test = (np.hstack([getattr(r, part) for r in records]) for part in ("oof", "test"))
    harness.print_header(
        "sixty models, eight workers", "seconds", "fits", "busy", "in fits that count", "test RMSE"
    )
    times = {}
    with warm_cluster(8, 1), tempfile.TemporaryDirectory() as folder:
        dstack.StackingRegressor([(f"m{i}", Replayed(i)) for i in range(8)]).fit(X, data.y)
        for shortcuts in (False, True):
            log = os.path.join(folder, str(shortcuts))
            models = [(f"m{i}", Replayed(i, s / len(data.y), log)) for i, s in enumerate(seconds)]
            stack = dstack.StackingRegressor(models, "pool", shortcuts=shortcuts)
            times[shortcuts] = timed(stack.fit, X, data.y)
            end, (starts, lengths) = time.time(), np.loadtxt(log).T
            busy = np.clip(end - starts, 0, lengths).sum() / (8 * times[shortcuts])
            counted = sum(fit.seconds for fit in stack.fits_) / (8 * times[shortcuts])
            loss = root_mean_squared_error(data.y_test, stack.predict(X_test))
            harness.print_row(
                *(f"shortcuts={shortcuts}", f"{times[shortcuts]:.1f}", str(len(stack.fits_))),
                *(f"{busy:.0%}", f"{counted:.0%}", f"{loss:.4f}"),
            )
    return [
        Target("sixty models: speed-up", times[False] / times[True], least=3),
        Target("sixty models: workers busy", 100 * busy, least=85, unit="%"),
    ]


def arithmetic(options: Any) -> list[Target]:
    """Time the race's own decisions, among models that take no time to fit."""
    harness.print_header("rows", "models", "the fit, s", "the race's decisions, s")
    targets, spent, decide = [], [], Race.__call__

    def timed_decide(*arguments: Any) -> Any:
        began = time.perf_counter()
        standing = decide(*arguments)
        spent.append(time.perf_counter() - began)
        return standing

    sizes = [(300, 200), (20_000, 200), (2_000_000, 16), (2_000_000, 200)]
    for n, m in sizes[:1] if options.quick else sizes:
        rng = np.random.default_rng(0)
        y = rng.normal(size=n)
        X = y[:, None].astype(np.float32) + rng.standard_normal((n, 16), dtype=np.float32)
        models = [(f"m{i}", _Blend(i)) for i in range(m)]
        stack = dstack.StackingRegressor(models, shortcuts="race", n_jobs=1)
        spent.clear()
        with mock.patch.object(Race, "__call__", timed_decide):
            seconds = timed(stack.fit, X, y)
        harness.print_row(f"{n:,}", str(m), f"{seconds:.2f}", f"{sum(spent):.3f}")
        most = round(max(0.2, 0.05 * seconds), 2)
        targets.append(
            Target(f"decisions, {n:,} rows, {m} models", sum(spent), most=most, unit=" s")
        )
    return targets


class _Blend(RegressorMixin, BaseEstimator):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, X: Any, y: Any) -> _Blend:
        self.weights_ = np.random.default_rng(self.seed).dirichlet(np.ones(X.shape[1]) / 2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return X @ self.weights_.astype(X.dtype)


def main() -> None:
    options = harness.start(__doc__, ("pool", *LISTS, "sixty", "arithmetic"), (*PEERS, OURS))
    others = {"pool": pool, "sixty": sixty, "arithmetic": arithmetic}
    targets = []
    for case in options.cases:
        targets += against_peers(case, options) if case in LISTS else others[case](options)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
