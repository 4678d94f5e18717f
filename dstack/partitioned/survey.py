"""The first pass: learn what the partitions hold, and check that they line up.

Here "labels" are y and whatever else has a value per row, such as groups and weights. The client
gets them only where they are few, or where it asks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.data.indexes import IndexDigest, check_order, digest_index, join_digests
from dstack.data.labels import check_values, encode_labels
from dstack.data.partitions import LINE_UP, Recipe, n_bytes
from dstack.data.rows import indexable, is_per_row, n_rows, take
from dstack.data.text_gaps import as_pandas_reads, has_gaps
from dstack.engine.job import Done, Failed, Job, Settings
from dstack.engine.run import run
from dstack.partitioned.cuts import N_BUCKETS, buckets_of
from dstack.partitioned.sources import Sources, reading

Labels = dict[str, np.ndarray]

_MARKED_ROWS = 16


@dataclass(frozen=True, eq=False)
class Partition:
    """A partition that has rows."""

    number: int
    start: int
    length: int
    mark: str | None
    """A digest of a few rows, to tell whether a later read gives the same."""
    recipe: Recipe
    """Makes X, and the labels that are not in `given`."""
    given: Labels
    gap: Any
    """What models get for a gap in text."""

    @property
    def unknown(self) -> list[str]:
        """The names of the labels that have to be read."""
        return [name for name in self.recipe.keys if name != "X"]

    def labels(self, pieces: Mapping[str, Any]) -> Labels:
        """Return all the labels, given what the recipe made."""
        return {**self.given, **{name: _as_array(pieces[name]) for name in self.unknown}}

    def rows(self, pieces: Mapping[str, Any]) -> Any:
        """Return X, given what the recipe made."""
        X = indexable(pieces["X"])
        if n_rows(X) != self.length or _mark(X) != self.mark:
            raise RuntimeError(
                f"Partition {self.number} of X has changed since it was first read, so its rows "
                "are no longer in their folds. Seed any random step that makes it, or write the "
                "data to Parquet and read that."
            )
        return as_pandas_reads(X, self.gap)


@dataclass
class Tally:
    """The classes of one partition. For regression, all the rows count as one class."""

    classes: np.ndarray
    counts: np.ndarray
    first: np.ndarray
    """Where each class first occurs."""
    buckets: np.ndarray | None
    """The number of rows whose group falls in each bucket."""


@dataclass(frozen=True)
class _Facts:
    length: int
    n_bytes: int = 0
    mark: str | None = None
    digest: str | Unfingerprintable | None = None
    indexes: dict[str, IndexDigest | None] = field(default_factory=dict)
    labels: Labels = field(default_factory=dict)
    tally: Tally | None = None


class Survey:
    """What the first pass has found."""

    def __init__(
        self, sources: Sources, settings: Settings, *, classifier: bool, keep: int, digest: bool
    ) -> None:
        """Read every partition. Labels come back if there are about `keep` rows, or fewer."""
        self.sources, self.classifier = sources, classifier
        # Reading runs no model, so there is no crash to guard against.
        self.settings = replace(settings, isolate=False)
        self.buckets = np.zeros(N_BUCKETS, dtype=np.int64)
        self._tallies: dict[int, Tally] = {}
        few = 2 * keep // len(sources.recipes)
        look = partial(_inspect, classifier=classifier, few=few, digest=digest, gap=sources.gap)
        facts: dict[int, _Facts] = {}
        for i, each in self._run({i: (recipe, look) for i, recipe in enumerate(sources.recipes)}):
            facts[i] = each
            if each.tally is not None:
                self._add(i, each.tally)
        self.partitions: list[Partition] = []
        self.n_rows = 0
        for i, recipe in enumerate(sources.recipes):
            if (each := facts[i]).length:
                recipe = recipe.only(name for name in recipe.keys if name not in each.labels)
                place = (i, self.n_rows, each.length, each.mark)
                self.partitions.append(Partition(*place, recipe, dict(each.labels), sources.gap))
                self.n_rows += each.length
        if not self.n_rows:
            raise ValueError("Found array with 0 sample(s): X has no rows to learn from.")
        self.n_bytes = sum(each.n_bytes for each in facts.values())
        self.digests: list[Any] = [facts[each.number].digest for each in self.partitions]
        self._indexes = {
            name: join_digests(facts[each.number].indexes[name] for each in self.partitions)
            for name in sources.recipes[0].keys
        }
        check_order(self._indexes, lazy=self._indexes)

    def share_out(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give each partition its part of the labels that are in memory; return the rest."""
        in_memory = {name: digest_index(value) for name, value in values.items()}
        check_order(self._indexes | in_memory, lazy=self._indexes)
        others = {}
        for name, value in values.items():
            if is_per_row(name, value, self.n_rows):
                column = _as_array(value)
                self.digests.append((name, column))
                for each in self.partitions:
                    each.given[name] = column[each.start : each.start + each.length]
            elif name in ("y", "groups", "sample_weight"):
                raise ValueError(
                    "Found input variables with inconsistent numbers of samples: "
                    f"[{self.n_rows}, {np.size(value)}]. {name} needs one entry for each row of X."
                )
            else:
                others[name] = value
        if "groups" in values:
            self._tallies.clear()
        return others

    def visit(self, bodies: Mapping[Partition, Callable[[Labels], Any]]) -> Iterator[Any]:
        """Yield (partition, `body(its labels)`) in any order. X is not read."""
        remote = {each.number: each for each in bodies if each.unknown}
        yield from ((each, body(each.given)) for each, body in bodies.items() if not each.unknown)
        calls = {
            number: (each.recipe.only(each.unknown), partial(_on_labels, each, bodies[each]))
            for number, each in remote.items()
        }
        yield from ((remote[number], value) for number, value in self._run(calls))

    def labels(self) -> Labels:
        """Gather the labels of all the rows."""
        found = dict(self.visit(dict.fromkeys(self.partitions, dict)))
        return join_labels([found[each] for each in self.partitions])

    def tallies(self) -> list[Tally]:
        """Return each partition's classes. After this, `buckets` counts every row."""
        untold = [each for each in self.partitions if each.number not in self._tallies]
        count = partial(_tally, classifier=self.classifier)
        for each, tally in self.visit(dict.fromkeys(untold, count)):
            self._add(each.number, tally)
        return [self._tallies[each.number] for each in self.partitions]

    def _add(self, number: int, tally: Tally) -> None:
        if tally.buckets is not None:
            self.buckets += tally.buckets
        tally.buckets, self._tallies[number] = None, tally

    def _run(self, calls: Mapping[int, tuple[Recipe, Any]]) -> Iterator[tuple[int, Any]]:
        numbers = {f"survey-{number}": number for number in calls}
        jobs: list[Job] = [
            reading(key, *calls[number], "survey") for key, number in numbers.items()
        ]
        with closing(run(self.sources.plan(jobs, {}), self.settings)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Failed):
                    outcome.error.add_note(f"Raised in partition {numbers[outcome.key]}.")
                    raise outcome.error
                if not isinstance(outcome, Done):
                    raise TimeoutError("time_limit came before the data had been read once.")
                yield numbers[outcome.key], outcome.value


def join_labels(pieces: list[Labels]) -> Labels:
    """Put the labels of several partitions end to end."""
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _on_labels(partition: Partition, body: Callable[[Labels], Any], pieces: Any) -> Any:
    return body(partition.labels(pieces))


def _inspect(
    pieces: dict[str, Any], *, classifier: bool, few: int, digest: bool, gap: Any
) -> _Facts:
    X = indexable(pieces.pop("X"))
    for name, piece in pieces.items():
        _check_lined_up(X, name, piece)
    if not (length := n_rows(X)):
        return _Facts(0)
    labels = {name: _as_array(piece) for name, piece in pieces.items()}
    indexes = {name: digest_index(piece) for name, piece in {"X": X, **pieces}.items()}
    facts = _Facts(
        length, n_bytes(X), _mark(X), _digest(X, labels, gap) if digest else None, indexes
    )
    if length <= few:
        return replace(facts, labels=labels)
    return replace(facts, tally=_tally(labels, classifier)) if "y" in labels else facts


def _check_lined_up(X: Any, name: str, piece: Any) -> None:
    if n_rows(piece) != n_rows(X):
        raise ValueError(
            f"The partitions do not line up: one has {n_rows(X)} rows in X and {n_rows(piece)} in "
            f"{name}. {LINE_UP}"
        )


def _as_array(labels: Any) -> np.ndarray:
    array = labels.toarray() if sparse.issparse(labels) else np.asarray(labels)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _mark(X: Any) -> str | None:
    rows = take(X, np.linspace(0, n_rows(X) - 1, _MARKED_ROWS, dtype=int))
    with suppress(Unfingerprintable):
        return fingerprint(np.ascontiguousarray(rows) if isinstance(rows, np.ndarray) else rows)
    return None


def _digest(X: Any, labels: Labels, gap: Any) -> str | Unfingerprintable:
    try:
        return fingerprint(X, labels, repr(gap)) if has_gaps(X) else fingerprint(X, labels)
    except Unfingerprintable as error:
        return error


def _tally(labels: Labels, classifier: bool) -> Tally:
    import pandas as pd

    for name in labels.keys() & {"groups", "sample_weight"}:
        if missing := int(pd.isna(labels[name]).sum()):
            raise ValueError(
                f"{name} is missing in {missing} rows of a partition. Fill it in, or leave those "
                "rows out."
            )
    buckets = None
    if "groups" in labels:
        buckets = np.bincount(buckets_of(labels["groups"]), minlength=N_BUCKETS).astype(np.uint32)
    if not classifier:
        one = np.zeros(1, dtype=int)
        return Tally(one, one + len(check_values(labels["y"])), one, buckets)
    codes, classes = encode_labels(labels["y"])
    if not isinstance(classes, np.ndarray):
        raise ValueError("A multilabel y of more than max_meta_rows rows cannot be sampled.")
    _, first, counts = np.unique(codes, return_index=True, return_counts=True)
    return Tally(classes, counts, first, buckets)
