"""Test loss and wall time of `dstack fit` with and without a budget, beside AutoGluon.

A whole run takes about 40 minutes, so each contender's result is kept in a folder, and a later run
repeats only what is missing there. AutoGluon's results do not change with dstack's code, so they
are recorded in `autogluon.json`; `--autogluon` runs it again.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import joblib
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import tables
from benchmarks.harness import Target, print_header, print_row, print_targets, timed
from benchmarks.tasks import Task

SEED = 2
"""Split 0 had a part in choosing the portfolio, so figures are reported on another."""

SMALL_SPLITS = 3

TASKS = tables.TUNING | tables.CONFIRMATION
BUDGETS = {"earlier": None, "dstack": None, "dstack-30": 30, "dstack-120": 120}
CONTENDERS = (*BUDGETS, "autogluon", "lightgbm")
PEER_SECONDS = 120
RECORDED = json.loads(Path(__file__).with_name("autogluon.json").read_text())
"""By task and then by split, AutoGluon's loss and seconds."""
DSTACK = (sys.executable, "-m", "dstack")


class Result(NamedTuple):
    loss: float
    seconds: float
    """From a new process to a model on disk."""


Results = dict[str, dict[str, Result]]
"""By task, then by contender."""


def call(*command: str | Path, checkout: Path | None = None) -> str:
    """Run a command, with the dstack of `checkout` if one is given, and return what it prints."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"PYTHONPATH": str(checkout)} if checkout else {}
    done = subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout


def _dstack(contender: str, task: Task, folder: Path, options: argparse.Namespace) -> float:
    model, train = folder / "model.dstack", folder / "train.csv"
    columns = pd.read_csv(train, nrows=0).columns
    flags = [f"--{role}={role}" for role in ("target", "group", "time") if role in columns]
    if budget := BUDGETS[contender]:
        flags.append(f"--budget={budget / 10 if options.quick else budget}")
    checkout = options.earlier if contender == "earlier" else None
    began = time.perf_counter()
    printed = call(*DSTACK, "fit", train, *flags, "--out", model, checkout=checkout)
    seconds = time.perf_counter() - began
    (folder / "printed.txt").write_text(printed)
    flags = ["--out", folder / "answer.csv", *(["--proba"] if task.classify else [])]
    call(*DSTACK, "predict", model, folder / "test.csv", *flags, checkout=checkout)
    return seconds


def _peer(peer: str, task: Task, folder: Path, options: argparse.Namespace) -> float:
    python = options.autogluon if peer == "autogluon" else sys.executable
    seconds = PEER_SECONDS / 10 if options.quick else PEER_SECONDS
    job = {"peer": peer, "classify": task.classify, "folder": str(folder), "seconds": seconds}
    began = time.time()
    printed = call(python, "-P", Path(__file__).with_name("automl_peers.py"), json.dumps(job))
    return float(printed.split()[-1]) - began


def _loss(task: Task, truth: pd.Series, answer: pd.DataFrame) -> float:
    if not task.classify:
        return root_mean_squared_error(truth, answer["prediction"])
    proba = answer.filter(like="proba_").sort_index(axis=1)
    proba = proba.div(proba.sum(axis=1), axis=0)
    return log_loss("proba_" + truth.astype(str), proba, labels=proba.columns)


def run_task(name: str, options: argparse.Namespace) -> dict[str, Result]:
    """Return each contender's result; for a small table, the geometric mean of several splits."""
    splits = SMALL_SPLITS if name in tables.SMALL and not options.quick else 1
    runs = [_run_split(name, options.seed + i, options) for i in range(splits)]
    return {
        contender: Result(*map(geometric_mean, zip(*(run[contender] for run in runs), strict=True)))
        for contender in CONTENDERS
        if all(contender in run for run in runs)
    }


def _run_split(name: str, seed: int, options: argparse.Namespace) -> dict[str, Result]:
    """Run the contenders that have no result yet, and return all the results on one split."""
    task, kept = TASKS[name], options.results / str(seed) / name
    train, test = tables.split(task, seed, 300 if options.quick else tables.MAX_TRAIN)
    text = train.to_csv(index=False)
    if (kept / "train.csv").exists() and (kept / "train.csv").read_text() != text:
        sys.exit(f"The results in {kept} are for other rows. Name another folder with --results.")
    kept.mkdir(parents=True, exist_ok=True)
    (kept / "train.csv").write_text(text)
    for contender in [c for c in options.contenders if not (kept / c / "seconds").exists()]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            (folder / "train.csv").write_text(text)
            test.drop(columns="target").to_csv(folder / "test.csv", index=False)
            seconds = (_dstack if contender in BUDGETS else _peer)(contender, task, folder, options)
            (kept / contender).mkdir(exist_ok=True)
            for file in [*folder.glob("answer.csv"), *folder.glob("printed.txt")]:
                (kept / contender / file.name).write_bytes(file.read_bytes())
            (kept / contender / "seconds").write_text(str(seconds))
    recorded = None if options.quick else RECORDED.get(name, {}).get(str(seed))
    return ({"autogluon": Result(*recorded)} if recorded else {}) | {
        contender: Result(
            _loss(task, test["target"], pd.read_csv(kept / contender / "answer.csv")),
            float((kept / contender / "seconds").read_text()),
        )
        for contender in CONTENDERS
        if (kept / contender / "seconds").exists()
    }


def shares(results: Results, contender: str, peer: str, what: str = "loss") -> list[float]:
    """Return the contender's figure in percent of the peer's, for each task that has both."""
    both = [each for each in results.values() if contender in each and peer in each]
    found = [100 * getattr(each[contender], what) / getattr(each[peer], what) for each in both]
    return found or [float("nan")]


def draw(results: Results, path: Path) -> None:
    """Draw loss against seconds: a faint line for each task, and their geometric mean."""
    from matplotlib.figure import Figure

    ours = [name for name in BUDGETS if name != "earlier"]
    results = {n: each for n, each in results.items() if {*ours, "autogluon"} <= each.keys()}
    figure = Figure(figsize=(7.5, 5.2), layout="constrained")
    axes = figure.subplots()

    def mean(contender: str) -> tuple[float, float]:
        seconds = geometric_mean(each[contender].seconds for each in results.values())
        return seconds, geometric_mean(shares(results, contender, "autogluon"))

    for i, each in enumerate(results.values()):
        losses = [100 * each[name].loss / each["autogluon"].loss for name in ours]
        seconds, label = [each[name].seconds for name in ours], None if i else "dstack, each task"
        axes.plot(seconds, losses, ".-", color="C0", alpha=0.25, linewidth=1, label=label)
    label = "dstack, geometric mean: no budget, 30 s, 120 s"
    axes.plot(*zip(*map(mean, ours), strict=True), "o-", color="C0", linewidth=2.5, label=label)
    axes.axhline(100, color="C1", linewidth=1, linestyle=":")
    axes.plot(*mean("autogluon"), "D", color="C1", label="AutoGluon best_quality, 120 s")
    axes.set(xscale="log", xlabel="seconds, from a new process to a saved model")
    axes.set(ylabel="test loss, in percent of AutoGluon's", title=f"{len(results)} real tables")
    axes.set_xticks(ticks := [5, 10, 20, 30, 60, 120], map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False)
    figure.savefig(path, dpi=110)


def _targets(usual: Results) -> list[Target]:
    def share(what: str, most: float, *of: str, summary: object = geometric_mean) -> Target:
        return Target(what, summary(shares(usual, *of)), most=most, unit="%")

    helps = median(timed(call, *DSTACK, "--help") for _ in range(5))
    return [
        share("30 s: loss, of AutoGluon's", 99, "dstack-30", "autogluon"),
        share("120 s: loss, of AutoGluon's", 97.5, "dstack-120", "autogluon"),
        share("120 s: the worst task", 102, "dstack-120", "autogluon", summary=max),
        share("no budget: loss, of the earlier release's", 100, "dstack", "earlier"),
        share("no budget: time, of the earlier release's", 120, "dstack", "earlier", "seconds"),
        Target("`dstack --help`", helps, most=0.3, unit=" s"),
    ]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "tasks",
        nargs="*",
        help=f"any of {', '.join(TASKS)}; by default those that had no part in a choice",
    )
    add("--results", type=Path, help="the folder in which results are kept and looked for")
    add("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS[:-1], help="to run")
    add("--autogluon", metavar="PYTHON", help="an interpreter that has AutoGluon")
    add("--earlier", type=Path, metavar="CHECKOUT", help="an earlier dstack, run with no budget")
    add("--seed", type=int, default=SEED, help="of the test split")
    add("--picture", type=Path, help="where to draw loss against seconds")
    add("--quick", action="store_true", help="one task, little data and time, as a check")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks {sorted(unknown)}: choose from {', '.join(TASKS)}")
    options.tasks = options.tasks or list(tables.TUNING)[:1] * options.quick
    options.tasks = options.tasks or list(tables.CONFIRMATION)
    lacking = [name for name in ("autogluon", "earlier") if getattr(options, name) is None]
    options.contenders = [name for name in options.contenders if name not in lacking]
    options.earlier = options.earlier and options.earlier.resolve()
    return options


def main() -> None:
    options = _options()
    print(f"{joblib.cpu_count()} cores; one run; split {options.seed}.")
    if options.quick:
        print("A quick run: these figures say nothing about the targets.")
    with tempfile.TemporaryDirectory() as temporary:
        options.results = options.results or Path(temporary)
        results = {name: run_task(name, options) for name in options.tasks}
    present = [name for name in CONTENDERS if any(name in each for each in results.values())]
    usual = {name: each for name, each in results.items() if name not in tables.MANY_CLASSES}
    many = {name: each for name, each in results.items() if name not in usual}
    summaries = [("mean", usual, geometric_mean), ("median", usual, median), ("worst", usual, max)]
    summaries += [("many classes, mean", many, geometric_mean)] if many else []
    for what, form in [("loss", ".5g"), ("seconds", ".1f")]:
        print_header(what, *present)
        for name, each in results.items():
            cells = (format(getattr(each[c], what), form) if c in each else "" for c in present)
            print_row(name, *cells)
        for title, some, summary in summaries if "autogluon" in present else ():
            found = (summary(shares(some, c, "autogluon", what)) for c in present)
            print_row(f"of AutoGluon's: {title}", *(f"{each:.1f}%" for each in found))
    print_targets(_targets(usual))
    if options.picture:
        draw(usual, options.picture)


if __name__ == "__main__":
    main()
