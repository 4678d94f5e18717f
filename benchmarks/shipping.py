"""The file size and the time for one row of AutoStack's default model, and of a slim, refitted one.

They are what `dstack fit` writes without and with `--refit --slim`. A row is a one-row DataFrame,
and its time the median of 100 calls of `predict` on the loaded model.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from pathlib import Path
from statistics import median

import dstack
from benchmarks import tables
from benchmarks.automl import DSTACK, call
from benchmarks.harness import Target, print_header, print_row, print_targets, timed

TASKS = tables.TUNING | tables.CONFIRMATION


def measure(name: str, folder: Path, n_jobs: int) -> list[tuple[float, float]]:
    """Return the megabytes and milliseconds of the default model, and then of the slim one."""
    train, test = tables.split(TASKS[name], seed=0)
    X, y = train.drop(columns=["target", "group"], errors="ignore"), train["target"]
    kind = dstack.AutoStackClassifier if TASKS[name].classify else dstack.AutoStackRegressor
    figures = []
    for slim in (False, True):
        path = folder / f"{name}{'-slim' * slim}.dstack"
        if not path.exists():
            stack = kind(refit=slim, n_jobs=n_jobs).fit(X, y, groups=train.get("group"))
            dstack.save(stack.slim() if slim else stack, path)
        model, rows = dstack.load(path), test[X.columns]
        seconds = median(timed(model.predict, rows.iloc[[i]]) for i in range(100))
        figures.append((path.stat().st_size / 1e6, 1000 * seconds))
    return figures


def earlier_size(name: str, folder: Path, checkout: Path) -> float:
    """Return the megabytes of the file that an earlier release's `dstack fit` writes by default."""
    train, table, path = tables.split(TASKS[name], seed=0)[0], folder / "train.csv", folder / "old"
    train.to_csv(table, index=False)
    flags = [f"--{role}={role}" for role in ("target", "group") if role in train]
    call(*DSTACK, "fit", table, *flags, "--out", path, checkout=checkout.resolve())
    return path.stat().st_size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["hpc", "ames", "diamonds"])
    parser.add_argument("--keep", type=Path, help="a folder for the models, which are then reused")
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT", help="an earlier dstack")
    parser.add_argument("--n-jobs", type=int, default=-1)
    options, targets = parser.parse_args(), []
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks {sorted(unknown)}: choose from {', '.join(TASKS)}")
    print_header("task", "default, MB", "slim, MB", "default, ms", "slim, ms")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name in options.tasks:
            sizes, times = zip(
                *measure(name, options.keep or Path(folder), options.n_jobs), strict=True
            )
            print_row(name, *(f"{size:.2f}" for size in sizes), *(f"{ms:.1f}" for ms in times))
            targets += [
                Target(f"{name}: one row", times[1], most=15, unit=" ms"),
                Target(
                    f"{name}: size, of the default's", 100 * sizes[1] / sizes[0], most=20, unit="%"
                ),
            ]
            if options.earlier:
                size = earlier_size(name, Path(folder), options.earlier)
                what = f"{name}: size, of the earlier release's {size:.1f} MB"
                targets.append(Target(what, 100 * sizes[1] / size, most=20, unit="%"))
    print_targets(targets)


if __name__ == "__main__":
    main()
