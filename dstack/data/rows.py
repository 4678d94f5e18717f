"""Count and copy the rows of arrays, frames, sparse matrices and lists."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import (
    is_dask_dataframe,
    is_into_dataframe,
    is_into_series,
    is_pandas_like_dataframe,
)
from numpy.dtypes import ObjectDType
from scipy import sparse

Positions = np.ndarray | slice | None
"""Positions of rows, a run of rows, or None for all of them."""

# A validation set belongs to no fold, even when it happens to be as long as X.
_NEVER_PER_ROW = ("eval_set", "eval_X", "eval_y", "X_val", "y_val", "sample_weight_val")


def is_frame(X: Any) -> bool:
    """Whether X is an in-memory data frame of any library."""
    return not isinstance(X, np.ndarray) and bool(is_into_dataframe(X))


def n_rows(X: Any) -> int:
    """Return the number of rows."""
    shape = getattr(X, "shape", None)
    return int(shape[0]) if shape else len(X)


def indexable(X: Any) -> Any:
    """Return X in a form that `take` accepts, unchanged wherever possible."""
    if sparse.issparse(X):
        return X if X.format in ("csr", "csc") else X.tocsr()
    if (isinstance(X, np.ndarray) and X.ndim) or isinstance(X, list | tuple):
        return X
    if is_dask_dataframe(X):
        raise TypeError(
            "Expected rows in memory, got a Dask DataFrame. Compute it first, or give it to "
            "StackingClassifier or StackingRegressor."
        )
    if is_frame(X) or is_into_series(X) or hasattr(X, "iloc") or _slices_by_rows(X):
        return X
    if hasattr(X, "__array__"):
        if (cells := np.asarray(X)).ndim:
            return cells
    elif all(hasattr(X, name) for name in ("__getitem__", "__len__")) and not isinstance(
        X, str | bytes | Mapping
    ):
        # scikit-learn hands its folds a list of the items. Numbers are better off as an array.
        items = [X[i] for i in range(len(X))]
        with suppress(ValueError):
            if (cells := np.asarray(items)).dtype.kind in "biuf":
                return cells
        return items
    raise TypeError(
        "Expected an array, a data frame, a sparse matrix, a list, or an object with a shape that "
        f"slices by rows, got {type(X).__name__}."
    )


def _slices_by_rows(X: Any) -> bool:
    """Whether X has a shape, and gives the rows at any positions, as a dict of arrays may."""
    if not getattr(X, "shape", None) or hasattr(X, "__dask_graph__"):
        return False
    try:
        return n_rows(X[np.array([n_rows(X) - 1, 0, 0])]) == 3
    except Exception:  # A container may raise any exception for an index that it does not support.
        return False


def take(X: Any, rows: Positions = None) -> Any:
    """Return the rows, by position, as a copy that a model may write into."""
    if rows is None:
        rows = slice(None)
    run = isinstance(rows, slice)
    if isinstance(X, np.ndarray):
        part = X[rows].copy(order="K") if run else X[rows]
        return _unshared(part) if X.dtype == object else part
    if sparse.issparse(X):
        return X[rows].copy() if run else X[rows]
    if hasattr(X, "iloc"):
        return _unshared_table(X.iloc[rows].copy() if run else X.take(rows))
    if isinstance(X, list | tuple):
        items = X[rows] if isinstance(rows, slice) else [X[i] for i in rows.tolist()]
        return [item if isinstance(item, str) else copy.deepcopy(item) for item in items]
    if not (is_frame(X) or is_into_series(X)):
        return X[np.arange(n_rows(X))[rows]]  # A slice would be a view.
    if isinstance(rows, slice):
        rows = slice(*rows.indices(len(X)))  # Series in narwhals 2.0 refuse an open slice
    part = nw.from_native(X, eager_only=True, allow_series=True)[rows].to_native()
    return part.clone() if hasattr(part, "clone") else part


def _unshared(cells: np.ndarray) -> np.ndarray:
    """Copy the records in a ragged array, such as lists of tokens."""
    return copy.deepcopy(cells) if _holds_records(cells) else cells


def copier(X: Any) -> Callable[[], Any]:
    """Return a function that does `take(X)`, having looked at a table's types only once."""
    if hasattr(X, "iloc") and not _record_columns(X):
        return X.copy
    return partial(take, X)


def _unshared_table(table: Any) -> Any:
    """Copy the records in a pandas object, whose own copies share what their cells hold."""
    if table.ndim == 1:
        return table.map(copy.deepcopy) if _record_columns(table) else table
    for i in _record_columns(table):
        table.isetitem(i, table.iloc[:, i].map(copy.deepcopy))
    return table


def _record_columns(table: Any) -> list[int]:
    if table.ndim == 1:
        return [0] if table.dtype == object and _holds_records(table.to_numpy()) else []
    loose = [i for i, dtype in enumerate(table.dtypes.tolist()) if isinstance(dtype, ObjectDType)]
    return [i for i in loose if _holds_records(table.iloc[:, i].to_numpy())]


def _holds_records(cells: np.ndarray) -> bool:
    return bool(cells.size) and isinstance(cells.flat[0], list | dict | np.ndarray)


def take_metadata(metadata: Mapping[str, Any], rows: Positions, n: int) -> dict[str, Any]:
    """Slice the values that have one entry for each of `n` rows; pass the others whole."""
    return {
        name: take(indexable(value), rows) if is_per_row(name, value, n) else value
        for name, value in metadata.items()
    }


def is_per_row(name: str, value: Any, n: int) -> bool:
    """Whether a piece of metadata has one entry for each of `n` rows."""
    if name.endswith(_NEVER_PER_ROW):
        return False
    sequence = hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping | set)
    sized = bool(value.shape) if hasattr(value, "shape") else sequence
    return sized and n_rows(value) == n


def column_names(X: Any) -> np.ndarray | None:
    """Return a frame's column names if all are strings, as scikit-learn records them."""
    if not is_frame(X):
        return None
    names = list(X.columns if is_pandas_like_dataframe(X) else nw.from_native(X).columns)
    named = names and all(isinstance(name, str) for name in names)
    return np.asarray(names, dtype=object) if named else None


def n_columns(X: Any) -> int | None:
    """Return the number of columns, or None for what has none, such as a list of texts."""
    if isinstance(X, list | tuple):
        widths = {len(row) if isinstance(row, list | tuple | np.ndarray) else None for row in X}
        return widths.pop() if len(widths) == 1 else None
    shape: tuple[int, ...] = getattr(X, "shape", ())
    return int(shape[1]) if len(shape) > 1 else None


def prepend_columns(X: Any, values: np.ndarray, names: list[str]) -> Any:
    """Put `values` to the left of X, keeping a frame a frame and a sparse matrix sparse."""
    if sparse.issparse(X):
        return sparse.hstack([values, X], format=X.format)
    if column_names(X) is None:
        cells = np.asarray(X)
        # NumPy would turn the predictions into text if X has a column of text.
        return np.hstack([values, cells.astype(object) if cells.dtype.kind in "US" else cells])
    frame = nw.from_native(X, eager_only=True)
    backend = nw.get_native_namespace(frame)
    while not set(names).isdisjoint(frame.columns):  # An earlier layer had models of these names.
        names = [f"{name}_" for name in names]
    columns = [nw.new_series(name, values[:, i], backend=backend) for i, name in enumerate(names)]
    return frame.with_columns(*columns).select(*names, *frame.columns).to_native()
