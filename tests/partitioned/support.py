"""Small partitioned tables, and models that tell what they were shown."""

import os
import time
import weakref
from functools import partial
from itertools import pairwise
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import make_classification

from dstack.engine.job import Settings

NUMBERS = list("abcd")
CRAWL_SECONDS = 0.05


@pytest.fixture
def one_core(monkeypatch):
    """Have a wrapper, which takes no n_jobs, fit in the calling thread."""
    monkeypatch.setattr("dstack.partitioned.standalone.Settings", partial(Settings, n_jobs=1))


def table(n=360):
    X, y = make_classification(n, 4, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
    frame = pd.DataFrame(X, columns=NUMBERS, index=np.arange(n)[::-1] * 3)
    return frame.assign(
        label=np.array(["no", "maybe", "yes"])[y],
        value=X @ [1.0, 2, 3, 4] + np.sin(np.arange(n)),
        row=np.arange(n),
        group=np.arange(n) * 7 % 23,
        weight=1.0 + np.arange(n) % 3,
    )


def divided(frame, bounds=(0, 70, 70, 150, 290, None), log=None):
    """Return partitions of unknown, unequal lengths, one of them empty. Reads go to `log`."""
    pieces = [frame.iloc[a:b] for a, b in pairwise(bounds)]

    def read(i):
        if log is not None:
            with open(log, "a") as file:
                file.write(f"{i}\n")
        return pieces[i].copy()

    return dd.from_map(read, range(len(pieces)), meta=frame.iloc[:0])


def most_reads(log):
    """Return how often the most read partition was read."""
    return np.bincount([int(line) for line in Path(log).read_text().split()]).max()


class Recall(RegressorMixin, BaseEstimator):
    """Predicts 1 for a row whose `column` has a value that it learnt from, else 0."""

    def __init__(self, column="row", seconds=0.0, fault=None, folder=None):
        self.column = column
        self.seconds = seconds
        self.fault = fault
        self.folder = folder

    def partial_fit(self, X, y, sample_weight=None):
        time.sleep(self.seconds)
        self.batches_ = [*getattr(self, "batches_", []), X[self.column].to_numpy()]
        self.aligned_ = getattr(self, "aligned_", True) and (
            np.array_equal(X["value"], y)
            and (sample_weight is None or np.array_equal(X["weight"], sample_weight))
        )
        if self.fault == "raise":
            raise ZeroDivisionError("a bug in the model")
        if self.fault == "die once" and len(self.batches_) == 3:
            self._die_once()
        return self

    def fit(self, X, y, sample_weight=None):
        return self.partial_fit(X, y, sample_weight)

    def predict(self, X):
        return np.isin(X[self.column], np.concatenate(self.batches_)).astype(float)

    def _die_once(self):
        try:
            (Path(self.folder) / "died").touch(exist_ok=False)
        except FileExistsError:
            return
        os._exit(1)


class AliveCounter:
    """Counts the partitions that are alive at once, in a fit on threads."""

    def __init__(self):
        self.most, self._alive = 0, []

    def watch(self, piece):
        self._alive = [ref for ref in self._alive if ref() is not None] + [weakref.ref(piece)]
        self.most = max(self.most, len(self._alive))
        return piece


class Gate:
    """The squared error, as a booster's objective that crawls from its third round until opened."""

    def __init__(self, folder, rounds, stuck=False):
        self.folder, self.rounds, self.stuck, self.calls = Path(folder), rounds, stuck, 0

    def __call__(self, y, predicted):
        self.calls += 1
        while self.calls >= 3 and not (self.folder / "open").exists():
            (self.folder / "reached").touch()
            time.sleep(CRAWL_SECONDS)
            if not self.stuck:
                break
        return predicted - y, np.ones_like(predicted)

    def reached(self):
        return (self.folder / "reached").exists()

    def open(self):
        (self.folder / "open").touch()
