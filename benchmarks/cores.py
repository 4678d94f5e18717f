"""What dstack does with many cores: its threads on simulated ones, and what 16 workers cost.

A simulated model sleeps for work * (serial + (1 - serial) / threads) seconds, in proportion to its
rows. The engine, the policy and the worker processes are the real ones, so this shows their
decisions, on any machine, and says nothing of hardware.
"""

from __future__ import annotations

import itertools
import sys
import time
from statistics import geometric_mean, median
from unittest import mock

import numpy as np
import psutil
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge

import dstack
from benchmarks import harness
from benchmarks.harness import OURS, Run, Target, in_fresh_process, timed

STACKS = {
    "two": [(16, 0.02), (0.1, 1)],
    "three": [(16, 0.06), (3, 0.1), (2, 0.1)],
    "five": [(12, 0.02), (4, 0.02), (3, 0.1), (3, 0.1), (0.2, 1)],
}
"""Each model as (its seconds on one thread and all the rows, the share of those that is serial)."""
CORES, WORKERS, PEER = (8, 16, 64), 16, "sklearn-1"
X = np.random.default_rng(0).normal(size=(100, 1))


def seconds_on(work: float, serial: float, threads: int) -> float:
    """Return what a fit on all the rows takes, by Amdahl's law."""
    return work * (serial + (1 - serial) / threads)


class Sleeper(RegressorMixin, BaseEstimator):
    """Takes as long as a model would on `n_jobs` of `cores` cores."""

    def __init__(self, work: float, serial: float, cores: int, n_jobs: int = -1) -> None:
        self.work = work
        self.serial = serial
        self.cores = cores
        self.n_jobs = n_jobs

    def fit(self, rows: np.ndarray, y: np.ndarray) -> Sleeper:
        self.threads_ = self.cores if self.n_jobs == -1 else self.n_jobs
        time.sleep(seconds_on(self.work, self.serial, self.threads_) * len(rows) / len(X))
        return self

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 0]


def limit(models: list[tuple[float, float]], cores: int) -> float:
    """Return the least time with a fixed number of threads for each model, and no idle core.

    Five folds and a refit are five times the work of a refit.
    """
    options = [{n: seconds_on(*model, n) for n in range(1, cores + 1)} for model in models]
    ends = []
    for longest in {seconds for each in options for seconds in each.values()}:
        held = [min((n * s for n, s in o.items() if s <= longest), default=np.inf) for o in options]
        ends.append(max(longest, 5 * sum(held) / cores))
    return min(ends)


def simulate(name: str, cores: int, scale: float, contender: str) -> Run:
    """Time one fit, after another that has started the workers."""

    def models(factor: float) -> list[tuple[str, Sleeper]]:
        return [(f"m{i}", Sleeper(w * factor, s, cores)) for i, (w, s) in enumerate(STACKS[name])]

    if contender == PEER:
        return {"seconds": [timed(ensemble.StackingRegressor(models(scale)).fit, X, X[:, 0])]}
    # The simulated cores are not those that a container limits.
    with mock.patch("dstack.engine.run.cpu_limit", lambda: cores):
        dstack.StackingRegressor(models(0), n_jobs=cores, scheduler="processes").fit(X, X[:, 0])
        _await_idle_workers()
        stack = dstack.StackingRegressor(models(scale), n_jobs=cores)
        return {"seconds": [timed(stack.fit, X, X[:, 0])]}


def idle_workers() -> Run:
    """Return the CPU seconds and the bytes of workers that have done next to nothing."""
    models = [("forest", ensemble.RandomForestRegressor(1)), ("ridge", Ridge())]
    with mock.patch("dstack.engine.run.cpu_limit", lambda: WORKERS):
        dstack.StackingRegressor(models, cv=7, n_jobs=WORKERS, scheduler="processes").fit(
            X, X[:, 0]
        )
    seconds, processes = _await_idle_workers(), psutil.Process().children(recursive=True)
    if len(processes) < WORKERS:
        raise RuntimeError(f"Only {len(processes)} workers were started.")
    return {"seconds": [seconds], "bytes": sum(each.memory_full_info().pss for each in processes)}


def _await_idle_workers() -> float:
    """Return the CPU seconds of this process's descendants, once they use no more."""
    before = -1.0
    for _ in range(600):
        now = sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))
        if now == before:
            return now
        before = now
        time.sleep(0.5)
    raise TimeoutError("The workers never came to rest.")


def race_stacks(names: list[str], contenders: list[str], runs: int, scale: float) -> list[Target]:
    """Print a row for each stack and number of cores, and return the targets that follow."""
    harness.print_header("stack", "cores", *contenders, "limit")
    speedups, over_limit = [], []
    for name, cores in itertools.product(names, CORES):
        seconds = {
            each: median(
                in_fresh_process(simulate, name, cores, scale, each)["seconds"][0]
                for _ in range(runs)
            )
            for each in contenders
        }
        least = scale * limit(STACKS[name], cores)
        harness.print_row(name, str(cores), *(f"{s:.1f}" for s in (*seconds.values(), least)))
        speedups.append(seconds.get(PEER, np.nan) / seconds.get(OURS, np.nan))
        over_limit.append(seconds.get(OURS, np.nan) / least)
    return [
        Target("against scikit-learn, geometric mean", geometric_mean(speedups), least=1.35),
        Target("against scikit-learn, worst", min(speedups), least=0.97),
        Target("time over the limit, geometric mean", geometric_mean(over_limit), most=1.35),
    ]


def main() -> None:
    options = harness.start(__doc__, (*STACKS, "idle"), (PEER, OURS), runs=1)
    names, scale = [name for name in options.cases if name in STACKS], 0.05 if options.quick else 1
    targets = race_stacks(names, options.contenders, options.runs, scale) if names else []
    if "idle" in options.cases and sys.platform == "linux":
        idle = in_fresh_process(idle_workers)
        targets += [
            Target(f"{WORKERS} idle workers: CPU", idle["seconds"][0], most=5, unit=" s"),
            Target(f"{WORKERS} idle workers: PSS", idle["bytes"] / 1e9, most=0.6, unit=" GB"),
        ]
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
