"""The first pass: learn what the partitions hold, and check that they line up.

Here "labels" are y and whatever else has a value per row, such as groups and weights. The client
gets them only where they are few, or where it asks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer, make_column_selector

from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.cache.own_code import CodeDiffers
from dstack.data.dask_text import KEEP, as_pandas_reads, has_pandas_na, missing_marker_of
from dstack.data.indexes import IndexDigest, check_order, digest_index, join_digests
from dstack.data.labels import check_values, encode_labels
from dstack.data.partitions import LINE_UP, Recipe, header, is_lazy, n_bytes
from dstack.data.rows import indexable, is_per_row, n_rows, take
from dstack.engine.job import Done, Settings
from dstack.engine.run import capacity, run
from dstack.models.parts import parts
from dstack.partitioned.cuts import N_BUCKETS, buckets_of
from dstack.partitioned.sources import Reads, Sources, open_sources, read_job
from dstack.plan.row_order import Moments, blocks_differ, moments

Labels = dict[str, np.ndarray]

_SPOT_CHECKED_ROWS = 16
# With this many runs for each thread, the last run of a pass leaves the others idle only briefly.
_RUNS_PER_THREAD = 16
# A job on a cluster cannot be cancelled, and is done again if its worker is lost.
_LONGEST_RUN = 64
# A run that is kept in memory takes at most this share of a thread's memory.
_SHARE_OF_MEMORY = 1 / 32
_THREAD_MEMORY_IF_UNKNOWN = 2**30


@dataclass(frozen=True, eq=False)
class Partition:
    """A partition that has rows."""

    number: int
    start: int
    length: int
    spot_check: str | None
    """A digest of a few rows, to tell whether a later read gives the same."""
    recipe: Recipe
    """Makes X, and the labels that are not in `given`."""
    given: Labels
    missing_marker: Any
    """What models get for a missing value in text; see `dstack.data.dask_text`."""

    @property
    def unknown(self) -> list[str]:
        """The names of the labels that have to be read."""
        return [name for name in self.recipe.keys if name != "X"]

    def labels(self, pieces: Mapping[str, Any]) -> Labels:
        """Return all the labels, given what the recipe made."""
        return {**self.given, **{name: _as_array(pieces[name]) for name in self.unknown}}

    def rows(self, pieces: Mapping[str, Any], positions: np.ndarray | None = None) -> Any:
        """Return X, or some of its rows, given what the recipe made."""
        X = indexable(pieces["X"])
        if n_rows(X) != self.length or _spot_check(X) != self.spot_check:
            raise RuntimeError(
                f"Partition {self.number} of X has changed since it was first read, so its rows "
                "are no longer in their folds. Seed any random step that makes it, or write the "
                "data to Parquet and read that."
            )
        return as_pandas_reads(X if positions is None else take(X, positions), self.missing_marker)


@dataclass
class ClassCounts:
    """The classes of one partition. For regression, all the rows count as one class."""

    classes: np.ndarray
    counts: np.ndarray
    first: np.ndarray
    """Where each class first occurs."""
    buckets: tuple[np.ndarray, np.ndarray] | None
    """The buckets that its groups fall in, and the number of rows in each."""


@dataclass(frozen=True)
class _Summary:
    length: int
    n_bytes: int = 0
    spot_check: str | None = None
    digest: str | Unfingerprintable | None = None
    indexes: dict[str, IndexDigest | None] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    labels: Labels = field(default_factory=dict)
    classes: ClassCounts | None = None


class Scan:
    """What the first pass has found."""

    def __init__(
        self,
        sources: Sources,
        settings: Settings,
        header: Any,
        *,
        classifier: bool,
        keep: int,
        digest: bool,
        compare: bool,
        missing_marker: Any,
    ) -> None:
        """Read every partition. Labels come back if there are about `keep` rows, or fewer.

        `digest` is for the cache's keys, and `compare` for `columns_differ`.
        """
        self.sources, self.settings, self.classifier = sources, settings, classifier
        self.header = header
        """The columns of X, with no rows."""
        self.capacity = capacity(settings)
        self.buckets = np.zeros(N_BUCKETS, dtype=np.int64)
        self._classes: dict[int, ClassCounts] = {}
        few = 2 * keep // len(sources.recipes)
        look = partial(
            _summarize,
            classifier=classifier,
            few=few,
            digest=digest,
            compare=compare,
            missing_marker=missing_marker,
        )
        found: dict[int, _Summary] = {}
        sources.locate()
        for i, each in self._read({i: (recipe, look) for i, recipe in enumerate(sources.recipes)}):
            found[i] = each
            if each.classes is not None:
                self._record(i, each.classes)
        sources.locate()
        self.partitions: list[Partition] = []
        self.n_rows = 0
        for i, recipe in enumerate(sources.recipes):
            if (each := found[i]).length:
                recipe = recipe.only(name for name in recipe.keys if name not in each.labels)
                place = (i, self.n_rows, each.length, each.spot_check)
                self.partitions.append(Partition(*place, recipe, dict(each.labels), missing_marker))
                self.n_rows += each.length
        if not self.n_rows:
            raise ValueError("Found array with 0 sample(s): X has no rows to learn from.")
        summaries = [found[each.number] for each in self.partitions]
        self.n_bytes = sum(each.n_bytes for each in summaries)
        self._largest = max(1, *(each.n_bytes for each in summaries))
        self.digests: list[Any] = [each.digest for each in summaries]
        self._moments = {
            name: [each.moments[name] for each in summaries] for name in summaries[0].moments
        }
        self._indexes = {
            name: join_digests(each.indexes[name] for each in summaries)
            for name in sources.recipes[0].keys
        }
        check_order(self._indexes, lazy=self._indexes)

    def run_length(self, *, kept: bool) -> int:
        """Return how many partitions one job reads; fewer if they are all `kept` in memory."""
        even = len(self.sources.recipes) // (_RUNS_PER_THREAD * self.capacity.slots)
        length = min(even, _LONGEST_RUN)
        return max(1, min(length, self.run_bytes // self._largest) if kept else length)

    @property
    def run_bytes(self) -> int:
        """The most memory that several partitions may take together, to save on jobs."""
        return int(_SHARE_OF_MEMORY * self.thread_memory)

    @property
    def thread_memory(self) -> int:
        """The bytes that one job can count on."""
        return self.capacity.thread_memory or _THREAD_MEMORY_IF_UNKNOWN

    def columns_differ(self) -> bool:
        """Whether a column of X, or a regression's target, differs between the partitions."""
        return any(map(blocks_differ, self._moments.values()))

    def check_order(self, values: Mapping[str, Any]) -> None:
        """Refuse labels in memory that have a collection's index in another order."""
        in_memory = {name: digest_index(value) for name, value in values.items()}
        check_order(self._indexes | in_memory, lazy=self._indexes)

    def add_labels(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give each partition its rows of the labels that are in memory; return the rest."""
        others = {}
        for name, value in values.items():
            if is_per_row(name, value, self.n_rows):
                column = _as_array(value)
                self.digests.append((name, column))
                for each in self.partitions:
                    each.given[name] = column[each.start : each.start + each.length]
                if name == "y" and self._moments and not self.classifier:
                    self._moments[name] = [moments(each.given[name]) for each in self.partitions]
            elif name in ("y", "groups", "sample_weight"):
                raise ValueError(
                    "Found input variables with inconsistent numbers of samples: "
                    f"[{self.n_rows}, {np.size(value)}]. {name} needs one entry for each row of X."
                )
            else:
                others[name] = value
        if "groups" in values:
            self._classes.clear()
        return others

    def map_labels(self, functions: Mapping[Partition, Callable[[Labels], Any]]) -> Iterator[Any]:
        """Yield (partition, its function's result for its labels) in any order. X is not read."""
        remote = {each.number: each for each in functions if each.unknown}
        yield from ((each, f(each.given)) for each, f in functions.items() if not each.unknown)
        reads = {
            number: (each.recipe.only(each.unknown), partial(_on_labels, each, functions[each]))
            for number, each in remote.items()
        }
        yield from ((remote[number], value) for number, value in self._read(reads))

    def labels(self) -> Labels:
        """Gather the labels of all the rows."""
        found = dict(self.map_labels(dict.fromkeys(self.partitions, dict)))
        return join_labels([found[each] for each in self.partitions])

    def class_counts(self) -> list[ClassCounts]:
        """Return each partition's classes. After this, `buckets` counts every row."""
        uncounted = [each for each in self.partitions if each.number not in self._classes]
        count = partial(_count_classes, classifier=self.classifier)
        for each, classes in self.map_labels(dict.fromkeys(uncounted, count)):
            self._record(each.number, classes)
        return [self._classes[each.number] for each in self.partitions]

    def _record(self, number: int, classes: ClassCounts) -> None:
        if classes.buckets is not None:
            self.buckets[classes.buckets[0]] += classes.buckets[1]
        classes.buckets, self._classes[number] = None, classes

    def _read(self, reads: Reads) -> Iterator[tuple[int, Any]]:
        """Yield each partition's number and result, in any order."""
        left = {
            f"scan-{numbers[0]}": {i: reads[i] for i in numbers}
            for numbers in self.sources.runs(reads, self.run_length(kept=False))
        }
        # Reading runs no model, so there is no crash to guard against.
        settings, in_caller = replace(self.settings, isolate=False), False
        while left:
            jobs = [read_job(key, own, "scan", in_caller=in_caller) for key, own in left.items()]
            with closing(run(self.sources.plan(jobs, {}), settings)) as outcomes:
                for outcome in outcomes:
                    if isinstance(outcome, Done):
                        del left[outcome.key]
                        yield from outcome.value.items()
                    elif not isinstance(outcome.error, CodeDiffers):
                        raise outcome.error
            in_caller = True  # A process has another copy of the user's code that makes the rows.


def scan_input(
    given: Mapping[str, Any],
    estimators: Sequence[Any],
    settings: Settings,
    cleanup: ExitStack,
    **options: Any,
) -> tuple[Scan, dict[str, Any]]:
    """Scan those of X, y and the metadata that are lazy. Return the others too.

    Partitions can be read until `cleanup` is closed. The `options` are those of `Scan`.
    """
    lazy = {name: value for name, value in given.items() if is_lazy(value)}
    others = {name: value for name, value in given.items() if name not in lazy}
    missing_marker, selection_changes = _text_for(given["X"], estimators)
    sources = open_sources(lazy, settings, cleanup)
    scan = Scan(sources, settings, header(given["X"]), missing_marker=missing_marker, **options)
    scan.check_order(others)
    if selection_changes:
        scan.digests.append("text is selected by the type that pandas gives it")
    return scan, others


def _text_for(X: Any, estimators: Sequence[Any]) -> tuple[Any, bool]:
    """Return the marker of missing text, and whether converting it changes the columns used.

    Models that ask for Dask's `string` columns by that type keep them as they are.
    """
    missing_marker, raw = missing_marker_of(X), header(X)
    selectors = [
        columns
        for _, part, _ in parts(list(estimators))
        if isinstance(part, ColumnTransformer) and hasattr(raw, "select_dtypes")
        for *_, columns in part.transformers
        if isinstance(columns, make_column_selector)
    ]
    picks = [
        (each, set(each(raw)), set(each(as_pandas_reads(raw, missing_marker))))
        for each in selectors
    ]
    if any(each.dtype_include is not None and before - after for each, before, after in picks):
        return KEEP, False
    return missing_marker, any(before != after for _, before, after in picks)


def join_labels(pieces: list[Labels]) -> Labels:
    """Put the labels of several partitions end to end."""
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _on_labels(partition: Partition, function: Callable[[Labels], Any], pieces: Any) -> Any:
    return function(partition.labels(pieces))


def _summarize(
    pieces: dict[str, Any],
    *,
    classifier: bool,
    few: int,
    digest: bool,
    compare: bool,
    missing_marker: Any,
) -> _Summary:
    X = indexable(pieces.pop("X"))
    for name, piece in pieces.items():
        if n_rows(piece) != n_rows(X):
            raise ValueError(
                f"The partitions do not line up: one has {n_rows(X)} rows in X and "
                f"{n_rows(piece)} in {name}. {LINE_UP}"
            )
    if not (length := n_rows(X)):
        return _Summary(0)
    labels = {name: _as_array(piece) for name, piece in pieces.items()}
    indexes = {name: digest_index(piece) for name, piece in {"X": X, **pieces}.items()}
    content = _digest(X, labels, missing_marker) if digest else None
    # Classes are counted exactly, which also shows where the rare ones are.
    columns = {"X": X} if classifier or "y" not in labels else {"X": X, "y": labels["y"]}
    described = {name: moments(each) for name, each in columns.items() if compare}
    summary = _Summary(length, n_bytes(X), _spot_check(X), content, indexes, described)
    if length <= few:
        return replace(summary, labels=labels)
    return replace(summary, classes=_count_classes(labels, classifier) if "y" in labels else None)


def _as_array(labels: Any) -> np.ndarray:
    array = labels.toarray() if sparse.issparse(labels) else np.asarray(labels)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _spot_check(X: Any) -> str | None:
    rows = take(X, np.linspace(0, n_rows(X) - 1, _SPOT_CHECKED_ROWS, dtype=int))
    with suppress(Unfingerprintable):
        return fingerprint(np.ascontiguousarray(rows) if isinstance(rows, np.ndarray) else rows)
    return None


def _digest(X: Any, labels: Labels, missing_marker: Any) -> str | Unfingerprintable:
    try:
        return (
            fingerprint(X, labels, repr(missing_marker))
            if has_pandas_na(X)
            else fingerprint(X, labels)
        )
    except Unfingerprintable as error:
        return error


def _count_classes(labels: Labels, classifier: bool) -> ClassCounts:
    import pandas as pd

    for name in labels.keys() & {"groups", "sample_weight"}:
        if missing := int(pd.isna(labels[name]).sum()):
            raise ValueError(
                f"{name} is missing in {missing} rows of a partition. Fill it in, or leave those "
                "rows out."
            )
    buckets = None
    if "groups" in labels:
        sizes = np.bincount(buckets_of(labels["groups"]))
        buckets = np.flatnonzero(sizes).astype(np.uint16), sizes[sizes > 0].astype(np.uint32)
    if not classifier:
        zero = np.zeros(1, dtype=int)
        return ClassCounts(zero, zero + len(check_values(labels["y"])), zero, buckets)
    codes, classes = encode_labels(labels["y"])
    if not isinstance(classes, np.ndarray):
        raise ValueError("A multilabel y of more than max_meta_rows rows cannot be sampled.")
    _, first, counts = np.unique(codes, return_index=True, return_counts=True)
    return ClassCounts(classes, counts, first, buckets)
