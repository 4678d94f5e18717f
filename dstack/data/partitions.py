"""Split Dask collections into one recipe per partition, which any process can run.

A recipe is the part of the graph that makes a partition. A partition is read again by running its
recipe again, so nothing has to be kept between passes.

Dask is imported only where it is used, so that a fitted model can predict without it.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

Key = Any
Graph = dict[Any, Any]
Keys = list[dict[str, Key]]
"""For each partition, the key of each collection's piece of it."""

# Just under the size at which Dask warns of a large graph.
_PARTITION_BYTES = 8 << 20

LINE_UP = (
    "Take X, y, groups and weights as columns of one Dask DataFrame, after any filtering; give "
    "Dask arrays the same row chunks; or pass y, groups and weights in memory."
)


def is_lazy(value: Any) -> bool:
    """Whether this is a Dask collection."""
    return hasattr(value, "__dask_graph__") and sys.modules["dask"].is_dask_collection(value)


@dataclass(frozen=True)
class Recipe:
    """Makes one partition of each of several collections."""

    graph: Graph
    keys: dict[str, Key]
    persisted: tuple[Key, ...] = ()
    """The keys of values that live on a cluster. The caller has to supply those."""
    check: Callable[[], None] | None = None
    """A check that raises in a process that must not run the recipe."""

    @classmethod
    def of(cls, graph: Graph, keys: dict[str, Key], check: Any = None) -> Recipe:
        """Keep only the part of `graph` that these keys need."""
        needed = _upstream(graph, keys.values())
        persisted = tuple(key for key in needed if _is_future(graph.get(key)) or key not in graph)
        own = {key: graph[key] for key in needed if key not in persisted}
        return cls(own, keys, persisted, check)

    def only(self, names: Iterable[str]) -> Recipe:
        """Return the recipe for some of the collections."""
        return Recipe.of(self.graph, {name: self.keys[name] for name in names}, self.check)

    def __call__(self, *persisted: Any) -> dict[str, Any]:
        """Compute the pieces, in the calling thread."""
        import dask
        from dask.task_spec import DataNode

        if self.check is not None:
            self.check()
        given = {key: DataNode(key, v) for key, v in zip(self.persisted, persisted, strict=True)}
        values = dask.get(self.graph | given, list(self.keys.values()), callbacks=())
        if "pyarrow" in sys.modules:
            # Arrow's allocator keeps several times a partition's size, which Dask counts as used.
            sys.modules["pyarrow"].default_memory_pool().release_unused()
        return dict(zip(self.keys, values, strict=True))


def take_apart(collections: Mapping[str, Any]) -> tuple[Graph, Keys, bool]:
    """Return the joint graph, the partitions' keys, and whether the partitions share work.

    They do after a shuffle, say. Such a graph must be computed once, as a whole.
    """
    whole = {name: by_rows(name, each) for name, each in collections.items()}
    # Dask's full optimisation would do harm here: it merges more partitions the fewer columns are
    # read, and gives X and y a shuffle each, so that they no longer line up.
    graph, keys = _joint(whole)
    if _share_work(graph, keys):
        return graph, keys, True
    simple = {name: c.simplify() if hasattr(c, "simplify") else c for name, c in whole.items()}
    if all(each.npartitions == len(keys) for each in simple.values()):
        graph, keys = _joint(simple)
    return graph, keys, False


def futures_in(graph: Graph) -> dict[Key, Any]:
    """Return the values of a graph that live on a cluster, as after `persist`."""
    found = {key: node for key, node in graph.items() if _is_future(node)}
    for node in graph.values():
        found |= {arg.key: arg for arg in getattr(node, "args", ()) if _is_future(arg)}
    return found


def spill(graph: Graph, keys: Sequence[Key], folder: str, threads: int) -> Graph:
    """Compute the keys into files, and return a graph that reads them."""
    import dask.threaded
    from dask.task_spec import Task, TaskRef

    paths = {key: os.path.join(folder, str(i)) for i, key in enumerate(keys)}
    writes = {path: Task(path, _write, TaskRef(key), path) for key, path in paths.items()}
    dask.threaded.get(graph | writes, list(writes), num_workers=threads)
    return {key: Task(key, _read, path) for key, path in paths.items()}


def as_collection(X: Any) -> Any:
    """Return a table, an array or a sparse matrix as a Dask collection, in the same order."""
    import dask
    import dask.array as da
    import dask.dataframe as dd

    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    elif not hasattr(X, "iloc"):
        X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
    rows = max(1, X.shape[0] * _PARTITION_BYTES // max(1, n_bytes(X)))
    if not hasattr(X, "iloc"):
        return da.from_array(X, (rows, *X.shape[1:]), asarray=False)
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(X.reset_index(drop=True), chunksize=rows, sort=False)


def header(X: Any) -> Any:
    """Return an in-memory table with the columns of X and no rows."""
    if not hasattr(X, "chunks"):
        return X._meta
    known = all(np.isfinite(X.shape[1:]))
    return np.empty((0, *X.shape[1:]) if known else 0)


def concatenate(pieces: Sequence[Any]) -> Any:
    """Join partitions as computing their collection would."""
    if sparse.issparse(pieces[0]):
        return sparse.vstack(pieces, format="csr")
    if not hasattr(pieces[0], "iloc"):
        return np.concatenate(pieces)
    from dask.dataframe.dispatch import concat

    # Unlike that of pandas, this keeps a column categorical where the categories differ.
    return concat(list(pieces), uniform=True)


def n_bytes(X: Any) -> int:
    """Return the memory that a partition takes."""
    if sparse.issparse(X):
        return int(X.data.nbytes + X.indices.nbytes + X.indptr.nbytes)
    if hasattr(X, "memory_usage"):
        return int(np.sum(X.memory_usage(deep=True)))
    return int(X.nbytes)


def by_rows(name: str, collection: Any) -> Any:
    """Return the collection with whole rows in each partition."""
    if not getattr(collection, "ndim", 0):
        raise TypeError(
            f"{name} must be a Dask array, DataFrame or Series, got {type(collection).__name__}."
        )
    if hasattr(collection, "chunks") and collection.npartitions > collection.numblocks[0]:
        return collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return collection


def _joint(collections: Mapping[str, Any]) -> tuple[Graph, Keys]:
    from dask.core import flatten

    graph: Graph = {}
    keys = {}
    for name, collection in collections.items():
        graph.update(collection.__dask_graph__())
        keys[name] = list(flatten(collection.__dask_keys__()))
        if len(keys[name]) != len(keys["X"]):
            raise ValueError(
                f"The partitions do not line up: X has {len(keys['X'])} and {name} has "
                f"{len(keys[name])}. {LINE_UP}"
            )
    return graph, [dict(zip(keys, row, strict=True)) for row in zip(*keys.values(), strict=True)]


def _upstream(graph: Graph, keys: Iterable[Key]) -> dict[Key, None]:
    from dask.core import get_dependencies

    found = dict.fromkeys(keys)
    todo = list(found)
    while todo:
        node = graph.get(key := todo.pop())
        if node is None or _is_future(node):
            continue
        needs = node.dependencies if hasattr(node, "dependencies") else get_dependencies(graph, key)
        todo += [need for need in needs if need not in found]
        found.update(dict.fromkeys(needs))
    return found


def _share_work(graph: Graph, keys: Keys) -> bool:
    from dask.core import istask
    from dask.task_spec import DataNode

    tasks = {key for key, node in graph.items() if istask(node) and not isinstance(node, DataNode)}
    done: set[Key] = set()
    for row in keys:
        work = tasks.intersection(_upstream(graph, row.values()))
        if not done.isdisjoint(work):
            return True
        done |= work
    # The tasks of a peer-to-peer shuffle run only under a cluster's own scheduler.
    return any(type(graph[key]).__module__.startswith("distributed.") for key in done)


def _is_future(node: Any) -> bool:
    return "distributed" in sys.modules and isinstance(node, sys.modules["distributed"].Future)


def _write(value: Any, path: str) -> None:
    with open(path, "wb") as file:
        pickle.dump(value, file, protocol=5)


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)
