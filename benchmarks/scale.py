"""Fit stacks on partitioned data, on real scheduler and worker processes with memory limits.

The data is written to a temporary folder, and removed afterwards. Distributed boosters open ports
on every interface, so their cases run in a network namespace.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeClassifier, SGDClassifier
from sklearn.metrics import log_loss

import dstack
from benchmarks import boosters
from benchmarks.boosters import LIMITED, peaks, warm_up
from benchmarks.cluster import MB, large
from benchmarks.harness import (
    Run,
    Target,
    in_fresh_process,
    print_header,
    print_row,
    print_targets,
    timed,
)
from benchmarks.hosts import isolated_host
from benchmarks.loopback import Cluster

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
            with Cluster(WORKERS, options=LIMITED) as cluster:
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


def idle_rows(i: int) -> pd.DataFrame:
    """Return a small partition."""
    return pd.DataFrame(np.random.default_rng(i).random((50, 3)), columns=["a", "b", "y"])


def fit_idle(address: str, n: int) -> Run:
    """Make one plain pass over `n` partitions, and then fit on them."""
    models = [("a", dstack.Incremental(Idle())), ("b", dstack.Blockwise(Idle()))]
    stack = dstack.StackingRegressor(models, DummyRegressor())
    with Client(address):
        for count in (4, n):  # The first fit has the workers do their imports.
            table = dd.from_map(idle_rows, range(count), meta=idle_rows(0)[:0])
            one_pass = timed(table.map_partitions(len).compute)
            cpu = time.process_time()
            seconds = timed(stack.fit, table[["a", "b"]], table["y"])
    return {"pass": one_pass, "seconds": seconds, "cpu": time.process_time() - cpu}


def partitions(options: Any) -> list[Target]:
    """Measure what a partition costs when it has next to no rows and the models do nothing."""
    print_header(
        *("partitions", "one pass, s", "fit, s", "passes", "ms a partition", "client's CPU, ms")
    )
    targets = []
    with Cluster(WORKERS, options=LIMITED) as cluster:
        for n in (40,) if options.quick else (400, 4000):
            run = in_fresh_process(fit_idle, cluster.address, n)
            passes = run["seconds"] / run["pass"]
            print_row(
                *(str(n), f"{run['pass']:.1f}", f"{run['seconds']:.1f}", f"{passes:.1f}"),
                *(f"{1e3 * run['seconds'] / n:.1f}", f"{1e3 * run['cpu'] / n:.1f}"),
            )
            targets.append(Target(f"plain passes, {n} partitions", passes, most=6))
    return targets


class Idle(DummyRegressor):
    """Predicts the mean of the last rows that it saw."""

    def partial_fit(self, X: Any, y: Any) -> Idle:
        return self.fit(X, y)


CASES = {
    "parquet": parquet,
    "partitions": partitions,
    "large": large,
    **boosters.CASES,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--files", type=int, help=f"of 60 MB each; by default {FILES}")
    parser.add_argument("--quick", action="store_true", help="little data, as a check")
    parser.add_argument("--isolated", action="store_true", help="the network is private already")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}: choose from {', '.join(CASES)}")
    if not options.isolated and boosters.CASES.keys() & set(options.cases or CASES):
        with isolated_host() as host:
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--isolated"]
            child = host.start(*command, env={"TMPDIR": tempfile.gettempdir()})
            sys.stdout.writelines(child.stdout)
            sys.exit(child.wait())
    options.files = options.files or (10 if options.quick else FILES)
    if options.quick:
        print("A quick run: these figures say nothing about the targets.")
    print_targets([target for case in options.cases or CASES for target in CASES[case](options)])


if __name__ == "__main__":
    main()
