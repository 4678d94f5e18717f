"""Measure dstack on real Dask workers: how busy it keeps them, what it sends, and a soak.

The fits sleep, so that one small machine can stand for many cores. Every cluster has done its
imports before anything is timed.
"""

from __future__ import annotations

import argparse
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import joblib
import numpy as np
import sklearn.ensemble
from distributed import Client, default_client
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dstack
from benchmarks.harness import Target, print_header, print_row, print_targets, timed
from benchmarks.loopback import Cluster, wait_until

OURS, PEER = "dstack", "scikit-learn on joblib's Dask backend"
IN_ORDER, LONGEST_FIRST = "client.submit, in the list's order", "client.submit, told the lengths"
MB = 1e6
X, y = make_regression(60, 4, noise=5, random_state=0)
KEEP_NO_OLD_TASKS = {
    "DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH": "0",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False",
}
"""The scheduler's settings in docker-compose.yml, without which Dask keeps old tasks' data."""


class Sleeper(RegressorMixin, BaseEstimator):
    """Sleeps, and learns just enough that its predictions depend on its rows and its length."""

    def __init__(self, seconds: float = 0.0, sleeps: bool = True) -> None:
        self.seconds = seconds
        self.sleeps = sleeps

    def fit(self, X: Any, y: Any) -> Sleeper:
        time.sleep(self.seconds * self.sleeps)
        self.mean_ = y.mean()
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self.mean_ + np.sin(self.seconds * X[:, 0])


class SlowRidge(Ridge):
    """Takes long enough for a worker to be killed during its fit."""

    def fit(self, X: Any, y: Any) -> SlowRidge:
        time.sleep(0.03)
        return super().fit(X, y)


@contextmanager
def warm_cluster(workers: int, threads: int, settings: Any = None) -> Iterator[Cluster]:
    """Start a cluster with an active client, and import the models everywhere."""
    with (
        Cluster(workers, threads, forked=True, scheduler_env=settings) as cluster,
        Client(cluster.address) as client,
    ):
        client.run(lambda: Ridge().fit(X, y).alpha)
        yield cluster


def fit(contender: str, models: list[Any], data: tuple[Any, Any], cv: int = 5) -> Any:
    """Fit a contender's stack on the active client."""
    if contender == OURS:
        return dstack.StackingRegressor(models, cv=cv).fit(*data)
    with joblib.parallel_config(backend="dask"):
        return sklearn.ensemble.StackingRegressor(models, cv=cv, n_jobs=-1).fit(*data)


def _fit_and_predict(model: Any, X: Any, y: Any, train: Any, test: Any) -> np.ndarray:
    return clone(model).fit(X[train], y[train]).predict(X[test])


def predictions(contender: str, models: list[Any], cv: int) -> np.ndarray:
    """Fit a contender's stack on the active client, and return its predictions for X."""
    if contender in (OURS, PEER):
        return fit(contender, models, (X, y), cv).predict(X)
    # The loop that one would write by hand. Every worker gets the data, so none is favoured.
    client, every_row = default_client(), slice(None)
    data = client.scatter([X, y], broadcast=True, hash=False)
    splits = [*KFold(cv).split(X), (every_row, every_row)]
    futures = []
    for place, (_, model) in enumerate(models):
        priority = model.seconds if contender == LONGEST_FIRST else -place
        options = {"priority": priority, "pure": False}
        futures.append(
            [client.submit(_fit_and_predict, model, *data, *s, **options) for s in splits]
        )
    columns = client.gather(futures)
    oof = np.column_stack([np.concatenate(each[:-1]) for each in columns])
    return RidgeCV().fit(oof, y).predict(np.column_stack([each[-1] for each in columns]))


def time_contenders(
    options: Any, models: list[Any], cv: int, workers: int, threads: int
) -> Iterator[tuple[str, float]]:
    """Yield each contender with its seconds, having checked its answer."""
    awake = [(name, Sleeper(model.seconds, sleeps=False)) for name, model in models]
    right = sklearn.ensemble.StackingRegressor(awake, cv=cv).fit(X, y).predict(X)
    with warm_cluster(workers, threads) as cluster:
        for contender in [OURS] if options.alone else [OURS, IN_ORDER, LONGEST_FIRST, PEER]:
            predictions(contender, [("m", Sleeper())], 5)
            wait_until(lambda: not cluster.tasks())
            began = time.perf_counter()
            answer = predictions(contender, models, cv)
            seconds = time.perf_counter() - began
            np.testing.assert_allclose(answer, right, rtol=1e-6)
            yield contender, seconds


def unequal(options: Any, n_models: int, cv: int, workers: int, threads: int) -> list[Target]:
    """Time models whose fits take from 0.25 to 6 s, listed in a random order."""
    lengths = np.geomspace(0.25, 6, n_models) * (0.02 if options.quick else 1)
    np.random.default_rng(0).shuffle(lengths)
    models = [(f"m{i}", Sleeper(each)) for i, each in enumerate(lengths)]
    ideal = max((cv + 1) * lengths.sum() / (workers * threads), lengths.max())
    case = f"{n_models * (cv + 1)} fits on {workers} workers x {threads} threads"
    print_header(case, "seconds", f"over the ideal {ideal:.1f} s")
    ratios = {}
    for contender, seconds in time_contenders(options, models, cv, workers, threads):
        ratios[contender] = seconds / ideal
        print_row(contender, f"{seconds:.1f}", f"{seconds / ideal:.2f}x")
    return [Target(f"{case}, over the ideal time", ratios[OURS], most=1.15)]


def pace(options: Any) -> list[Target]:
    """Time fits that do nothing, which leaves the cost of getting them done."""
    models = [(f"m{i}", Sleeper(i, sleeps=False)) for i in range(3 if options.quick else 50)]
    print_header(f"{6 * len(models)} empty fits on 2 workers", "ms per fit")
    for contender, seconds in time_contenders(options, models, cv=5, workers=2, threads=1):
        print_row(contender, f"{1000 * seconds / (6 * len(models)):.1f}")
    return []


def _count_bytes(dask_worker: Any) -> None:
    """Count all that the worker reads from its sockets."""
    from tornado.iostream import IOStream

    read, dask_worker.received = IOStream.read_from_fd, 0

    def counting(stream: Any, buffer: Any) -> Any:
        count = read(stream, buffer)
        dask_worker.received += count or 0
        return count

    IOStream.read_from_fd = counting


def traffic(options: Any) -> list[Target]:
    """Count the bytes that reach each of four workers in a fit of six models."""
    rng = np.random.default_rng(0)
    data = rng.random((1000, 1500 if options.quick else 5000)), rng.random(1000)
    models = [(f"m{i}", Sleeper(0.05 if options.quick else 0.3 + i / 10)) for i in range(6)]
    print_header(f"X of {data[0].nbytes / MB:.0f} MB", "MB received by each worker", "most over X")
    worst = {}
    for contender in [OURS] if options.alone else [OURS, PEER]:
        with warm_cluster(4, 1) as cluster:
            cluster.client.run(_count_bytes)
            fit(contender, models, data)
            received = sorted(cluster.client.run(lambda dask_worker: dask_worker.received).values())
        assert received[-1] >= data[0].nbytes, "the count has missed X"
        worst[contender] = received[-1] / data[0].nbytes
        each = ", ".join(f"{count / MB:.0f}" for count in received)
        print_row(contender, each, f"{worst[contender]:.2f}x")
    return [Target("bytes sent to a worker, over X", worst[OURS], most=1.05)]


def large(options: Any) -> list[Target]:
    """Watch the scheduler's memory while a large X goes through it."""
    data = np.ones((1000, 25_000 if options.quick else 375_000)), np.arange(1000.0)
    with warm_cluster(1, 1) as cluster:
        before = peak = cluster.scheduler.memory_info().rss
        over = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not over.wait(0.02):
                peak = max(peak, cluster.scheduler.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        seconds = timed(fit, OURS, [("m", Sleeper())], data, 2)
        over.set()
    print_header("X, MB", "seconds", "the scheduler's peak growth, MB")
    print_row(f"{data[0].nbytes / MB:.0f}", f"{seconds:.1f}", f"{(peak - before) / MB:.0f}")
    return [Target("the scheduler's memory, over X", (peak - before) / data[0].nbytes, most=1.05)]


def soak(options: Any, settings: dict[str, str]) -> list[Target]:
    """Fit again and again on one scheduler, and in every second fit kill a worker at random."""
    rounds, chance = 6 if options.quick else 50, random.Random(0)
    rng = np.random.default_rng(0)
    data = rng.random((20_000, 12)), rng.random(20_000)
    models = [(f"m{a}", make_pipeline(StandardScaler(), SlowRidge(a))) for a in (1, 900)]
    right = dstack.StackingRegressor(models, cv=3, n_jobs=1).fit(*data)
    wrong, hits, kills, sizes = 0, 0, [], []
    with warm_cluster(3, 1, settings) as cluster:
        alive = list(cluster.workers)

        def kill_a_worker() -> None:
            kills.append(alive.pop(chance.randrange(len(alive))))
            cluster.kill_worker(kills[-1])
            alive.append(cluster.add_worker())

        for turn in range(rounds):
            timer = threading.Timer(
                chance.uniform(0, 0.3), kill_a_worker if turn % 2 else lambda: None
            )
            before = len(kills)
            timer.start()
            stack = fit(OURS, models, data, 3)
            hits += len(kills) - before
            timer.join()
            answers = (stack.oof_, right.oof_), (stack.predict(data[0]), right.predict(data[0]))
            wrong += not all(np.allclose(*pair, rtol=1e-7, atol=0) for pair in answers)
            wait_until(lambda: not cluster.tasks())
            sizes.append(cluster.scheduler.memory_info().rss / MB)
    fifth = max(1, rounds // 5)
    early, late = np.median(sizes[fifth : 2 * fifth]), np.median(sizes[-fifth:])
    print_header("fits", "kills mid-fit", "wrong", "scheduler's MB, second fifth", "last fifth")
    print_row(str(rounds), f"{hits} of {len(kills)}", str(wrong), f"{early:.1f}", f"{late:.1f}")
    case = "soak with the compose settings" if settings else "soak"
    return [
        Target(f"{case}: wrong answers", wrong, most=0, unit=""),
        Target(f"{case}: the scheduler's memory, late over early", late / early, most=1.05),
    ]


CASES = {
    "eight": lambda options: unequal(options, n_models=10, cv=5, workers=8, threads=1),
    "many": lambda options: unequal(options, n_models=100, cv=10, workers=8, threads=8),
    "pace": pace,
    "traffic": traffic,
    "large": large,
    "soak": lambda options: soak(options, {}),
    "compose-soak": lambda options: soak(options, KEEP_NO_OLD_TASKS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--alone", action="store_true", help="measure dstack only")
    parser.add_argument("--quick", action="store_true", help="short fits, as a check")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}: choose from {', '.join(CASES)}")
    if options.quick:
        print("A quick run: these figures say nothing about the targets.")
    print_targets([target for case in options.cases or CASES for target in CASES[case](options)])


if __name__ == "__main__":
    main()
