"""Fit a stack on 6 GB of Parquet with two workers of 1 GB each, and on a tenth of it.

The data is written to a temporary folder, and removed afterwards.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeClassifier, SGDClassifier
from sklearn.metrics import log_loss

import dstack
from benchmarks.cluster import MB, large, warm_cluster
from benchmarks.harness import (
    Run,
    Target,
    in_fresh_process,
    print_header,
    print_row,
    print_targets,
    timed,
)
from tests.cluster_support import Cluster

FEATURES = [f"x{i}" for i in range(100)]
FILE_ROWS, FILES = 150_000, 100
SAMPLE_ROWS, META_ROWS = 20_000, 200_000
WORKERS, READS = 2, 3


def make_rows(n: int, seed: int) -> pd.DataFrame:
    """Many weak linear effects, which need many rows, and a few that are not linear."""
    rng = np.random.default_rng(seed)
    X = rng.random((len(FEATURES), n), dtype=np.float32) * 2 - 1
    logit = 0.3 * np.cos(np.arange(len(FEATURES))) @ X + 4 * X[0] * X[1] + np.sin(5 * X[2])
    return pd.DataFrame(X.T, columns=FEATURES).assign(y=(logit > rng.logistic(size=n)).astype("i1"))


def make_stack(*, wrapped: bool) -> Any:
    """Return the stack, or the same models without their wrappers."""
    sgd = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=1e-4)
    ridge, booster = (
        RidgeClassifier(),
        HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3),
    )
    if wrapped:
        sgd, ridge = dstack.Incremental(sgd), dstack.Blockwise(ridge)
        booster = dstack.Subsample(booster, SAMPLE_ROWS)
    models = [("sgd", sgd), ("ridge", ridge), ("booster", booster)]
    return dstack.StackingClassifier(models, max_meta_rows=META_ROWS, random_state=0)


def loss_of(stack: Any) -> float:
    """Return the log loss on rows that no file holds."""
    rows = make_rows(100_000, seed=FILES)
    return log_loss(rows["y"], stack.predict_proba(rows[FEATURES]))


@contextmanager
def peaks(pids: list[int]) -> Iterator[list[int]]:
    """Keep the greatest resident memory of each process in the list that this gives."""
    processes, most, over = (
        [psutil.Process(pid) for pid in pids],
        [0] * len(pids),
        threading.Event(),
    )

    def watch() -> None:
        while not over.wait(0.02):
            most[:] = map(max, most, (process.memory_info().rss for process in processes))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield most
    finally:
        over.set()


def warm_up(path: str) -> None:
    """Have a worker import this module, and so the models, and the Parquet reader."""
    pd.read_parquet(path)


def fit_files(address: str, paths: list[str]) -> Run:
    """Read the files once, then fit on them. This is the client's whole process."""
    with Client(address) as client:
        table, workers = dd.read_parquet(paths), client.run(os.getpid)
        client.run(warm_up, paths[0])
        read = timed(table.map_partitions(lambda part: part.iloc[:, 0].sum()).compute)
        stack = make_stack(wrapped=True)
        with peaks([os.getpid(), *workers.values()]) as most:
            seconds = timed(stack.fit, table[FEATURES], table["y"])
        restarts = len(workers.items() - client.run(os.getpid).items())
    fits = {
        name: sum(f.seconds for f in stack.fits_ if f.model == name) for name, _ in stack.estimators
    }
    memory = {"client": most[0], "worker": max(most[1:]), "restarts": restarts}
    return {"seconds": seconds, "read": read, "fits": fits, "loss": loss_of(stack), **memory}


def parquet(options: Any) -> list[Target]:
    """Measure time, memory and loss at two sizes."""
    rows = FILE_ROWS // 30 if options.quick else FILE_ROWS
    n_files, runs = options.files, []
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{i}.parquet")) for i in range(n_files)]

        def write(i: int) -> None:
            make_rows(rows, i).to_parquet(paths[i], compression=None, use_dictionary=False)

        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(write, range(n_files)))
        print_header(
            *("Parquet, MB", "rows", "fit, s", "one read, s", "fit over read", "in the models, s"),
            *("cost model, s", "worker's peak, MB", "client's peak, MB", "restarts", "log loss"),
        )
        for some in (paths[: max(1, n_files // 10)], paths):
            with Cluster(WORKERS, options=("--memory-limit", "1GB", "--nanny")) as cluster:
                runs.append(run := in_fresh_process(fit_files, cluster.address, some))
            size, fits = sum(map(os.path.getsize, some)), run["fits"]
            modelled = READS * run["read"] + sum(fits.values()) / WORKERS
            print_row(
                *(f"{size / MB:.0f}", f"{rows * len(some):,}", f"{run['seconds']:.1f}"),
                *(f"{run['read']:.1f}", f"{run['seconds'] / run['read']:.1f}x"),
                ", ".join(f"{name} {seconds:.0f}" for name, seconds in fits.items()),
                *(f"{modelled:.1f}", f"{run['worker'] / MB:.0f}", f"{run['client'] / MB:.0f}"),
                *(str(run["restarts"]), f"{run['loss']:.4f}"),
            )
    sample = make_rows(min(rows, SAMPLE_ROWS), 0)
    loss = loss_of(make_stack(wrapped=False).fit(sample[FEATURES], sample["y"]))
    print(f"\nThe same models, unwrapped, on {len(sample):,} rows in memory: log loss {loss:.4f}")
    small, full = runs
    return [
        Target("worker restarts", small["restarts"] + full["restarts"], most=0, unit=""),
        Target("the client's peak", full["client"] / 1e9, most=1, unit=" GB"),
        Target("time, for ten times the rows", full["seconds"] / small["seconds"], most=11),
        Target(
            "a worker's peak, for ten times the rows", full["worker"] / small["worker"], most=1.25
        ),
        Target("loss, over that of the stack on a sample", full["loss"] / loss, most=1),
    ]


def partitions(options: Any) -> list[Target]:
    """Measure what a partition costs when it has next to no rows and the models do nothing."""
    n = 20 if options.quick else 100
    X, y = da.ones((20 * n, 2), chunks=20), da.ones(20 * n, chunks=20)
    models = [
        ("a", dstack.Incremental(Idle())),
        ("b", dstack.Blockwise(Idle())),
        ("c", dstack.Subsample(Idle(), 5 * n)),
    ]
    stack = dstack.StackingRegressor(models, DummyRegressor(), max_meta_rows=n)
    with warm_cluster(WORKERS, 1):
        stack.fit(X[:200], y[:200])
        began, cpu = time.perf_counter(), time.process_time()
        stack.fit(X, y)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print_header("empty work", "seconds", "ms a partition", "of which the client's CPU, ms")
    print_row(
        f"{n} partitions", f"{seconds:.1f}", f"{1e3 * seconds / n:.0f}", f"{1e3 * cpu / n:.0f}"
    )
    return []


class Idle(DummyRegressor):
    """Predicts the mean of the last rows that it saw."""

    def partial_fit(self, X: Any, y: Any) -> Idle:
        return self.fit(X, y)


CASES = {"parquet": parquet, "partitions": partitions, "large": large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--files", type=int, help=f"of 60 MB each; by default {FILES}")
    parser.add_argument("--quick", action="store_true", help="little data, as a check")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}: choose from {', '.join(CASES)}")
    options.files = options.files or (10 if options.quick else FILES)
    if options.quick:
        print("A quick run: these figures say nothing about the targets.")
    print_targets([target for case in options.cases or CASES for target in CASES[case](options)])


if __name__ == "__main__":
    main()
