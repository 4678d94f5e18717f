"""Put a split's training rows on the workers, as collections with one partition on each.

Every partition's rows are divided among the workers at random. LightGBM finds each column's bins
from the rows of a single worker, so with whole partitions, files that are sorted by time or by
class would give it bins for only a part of the range.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
from distributed import Client, Future
from scipy import sparse
from sklearn import config_context

from dstack.data.partitions import concatenate
from dstack.data.rows import indexable, n_rows, take
from dstack.partitioned.bodies import Block, Trainer
from dstack.partitioned.callers_code import Steps
from dstack.partitioned.layout import FoldId
from dstack.partitioned.sources import Reads, Sources, persisted_keys, read_each

Share = dict[str, Any]
"""Some rows: X, y and the other per-row arguments of the booster's `fit`, by keyword."""

# A read holds about three copies of its run while it divides it.
_RUNS_PER_THREAD = 4


@dataclass(frozen=True)
class Dealer:
    """Turns a partition into a share of a split's training rows for each worker."""

    trainer: Trainer
    fold: FoldId
    steps: Steps
    """The fitted steps that come before the booster."""
    per_row: Mapping[str, str]
    """The booster's per-row keywords, each with the keyword of the whole model."""
    proportions: np.ndarray
    on_progress: Callable[[], Any]

    def __call__(self, number: int, read: Callable[[Any], Block], pieces: Any) -> list[Share]:
        X, y, _, keywords = self.trainer.arguments(self.fold, read(pieces))
        with config_context(**self.trainer.config):
            X = self.steps.transform(X)
        columns = {"X": indexable(X), "y": y} | {k: keywords[v] for k, v in self.per_row.items()}
        count = len(self.proportions)
        worker = np.random.default_rng(number).choice(count, len(y), p=self.proportions)
        shares = np.split(
            np.argsort(worker, kind="stable"), np.bincount(worker, None, count).cumsum()
        )
        self.on_progress()
        return [{k: take(v, rows) for k, v in columns.items()} for rows in shares[:-1]]


def load(
    client: Client,
    threads: Mapping[str, int],
    sources: Sources,
    reads: Reads,
    dealer: Dealer,
    pad_classes: int,
) -> list[Future]:
    """Start to read and divide the rows. Return the future of each worker's share."""
    workers, turns = list(threads), itertools.cycle(threads)
    length = math.ceil(len(reads) / (_RUNS_PER_THREAD * sum(threads.values())))
    dealt = []
    for run in sources.runs(reads, length):
        own = {i: (reads[i][0], partial(dealer, i, reads[i][1])) for i in run}
        worker = holder if (holder := sources.holders.get(run[0])) in threads else next(turns)
        persisted: list[Future] = [Future(key, client) for key in persisted_keys(own)]
        there: Any = {"workers": [worker], "pure": False}
        shares = client.submit(partial(_read_run, own), *persisted, **there)
        getters = [operator.itemgetter(i) for i in range(len(workers))]
        dealt.append([client.submit(getter, shares, **there) for getter in getters])
    return [
        client.submit(_join, pad_classes, *shares, workers=[worker], pure=False)
        for worker, shares in zip(workers, zip(*dealt, strict=True), strict=True)
    ]


def columns_of(client: Client, worker: str, share: Future, names: Sequence[str]) -> dict[str, Any]:
    """Return a future of each column of a share and, as "empty", of its length and its types."""
    there: Any = {"workers": [worker], "pure": False}
    columns = {name: client.submit(operator.itemgetter(name), share, **there) for name in names}
    return columns | {"empty": client.submit(_describe, share, **there)}


def collections(shares: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the Dask collections that the finished `columns_of` every worker make."""
    import dask.array as da
    import dask.dataframe as dd

    lengths, headers = zip(*(share["empty"].result() for share in shares), strict=True)
    found = {}
    for name, empty in headers[0].items():
        futures = [share[name] for share in shares]
        if hasattr(empty, "iloc"):
            with dask.config.set({"dataframe.convert-string": False}):
                found[name] = dd.from_delayed(futures, meta=empty, verify_meta=False)
        else:
            found[name] = da.concatenate(
                [
                    da.from_delayed(future, (length, *empty.shape[1:]), empty.dtype, empty)
                    for future, length in zip(futures, lengths, strict=True)
                ]
            )
    return found


def has_categories(header: Any) -> bool:
    """Whether a table has a categorical column."""
    return hasattr(header, "select_dtypes") and header.select_dtypes("category").shape[1] > 0


def _read_run(reads: Reads, *persisted: Any) -> list[Share]:
    dealt = read_each(reads, *persisted).values()
    return [_concatenated(shares) for shares in zip(*dealt, strict=True)]


def _concatenated(shares: Sequence[Share]) -> Share:
    # Every worker has a piece of each partition, so all get the same categories in the same order.
    return {name: concatenate([share[name] for share in shares]) for name in shares[0]}


def _join(pad_classes: int, *shares: Share) -> Share:
    """Join a worker's rows, with one of no weight for each of `pad_classes` that they lack.

    LightGBM's workers each number the classes that they see, and have to agree.
    """
    share = _concatenated(shares)
    if pad_classes:
        y = share["y"]
        share.setdefault("sample_weight", np.ones(len(y), dtype=np.float32))
        if len(absent := np.flatnonzero(np.bincount(y, minlength=pad_classes) == 0)):
            rows = np.r_[: len(y), np.zeros(len(absent), dtype=int)]
            share = {name: take(column, rows) for name, column in share.items()}
            share["y"][len(y) :], share["sample_weight"][len(y) :] = absent, 0
    if sparse.issparse(share["X"]):
        share["X"] = sparse.csr_matrix(share["X"])
    return share


def _describe(share: Share) -> tuple[int, Share]:
    return n_rows(share["y"]), {name: take(column, slice(0)) for name, column in share.items()}
