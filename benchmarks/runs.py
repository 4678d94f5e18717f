"""Splits of the public tasks, and stacks on them that share their base models' fits."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dstack
from benchmarks.tasks import Task, Trial, base_models, draw

FIRST_SEED = 100  # none of these splits was used in designing the combiners


@dataclass(frozen=True)
class Run:
    """One split of one task."""

    name: str
    task: Task
    seed: int
    trial: Trial
    memory: str
    n_jobs: int

    @property
    def kind(self) -> str:
        return "StackingClassifier" if self.task.classify else "StackingRegressor"

    @property
    def models(self) -> list[tuple[str, Any]]:
        return base_models(self.task.classify, self.seed)

    def stack(self, final: str | None = None, **params: Any) -> Any:
        """Return an unfitted stack on the trial's folds."""
        shared = {"cv": self.trial.folds, "memory": self.memory, "n_jobs": self.n_jobs}
        return getattr(dstack, self.kind)(self.models, final, **shared | params)

    def fit(self, final: str | None = None, **params: Any) -> Any:
        return self.stack(final, **params).fit(self.trial.X, self.trial.y)


@contextmanager
def chosen_runs(
    description: str | None, tasks: Mapping[str, Task], quick: Sequence[str]
) -> Iterator[Iterator[Run]]:
    """Yield the runs that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(tasks)}; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="splits of each task")
    parser.add_argument("--memory", help="a folder that keeps the fits for other benchmarks")
    parser.add_argument("--n-jobs", type=int, default=-1)
    parser.add_argument("--quick", action="store_true", help="one split of two tasks, as a check")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(tasks):
        parser.error(f"unknown tasks {sorted(unknown)}: choose from {', '.join(tasks)}")
    if options.quick:
        print("A quick run: these figures say nothing about the targets.")

    def runs(memory: str) -> Iterator[Run]:
        for name in options.tasks or (quick if options.quick else tasks):
            for seed in range(FIRST_SEED, FIRST_SEED + (1 if options.quick else options.seeds)):
                with warnings.catch_warnings(action="ignore"):  # of categories new in test rows
                    trial = draw(tasks[name], seed)
                yield Run(name, tasks[name], seed, trial, memory, options.n_jobs)

    with tempfile.TemporaryDirectory() as folder:
        yield runs(options.memory or folder)
