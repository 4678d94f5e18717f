"""Bring rows of any container into pandas, with their values and their column names intact."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.utils import check_array

from dstack.data.messages import DataError, some
from dstack.data.rows import is_frame


def as_pandas(X: Any) -> pd.DataFrame:
    """Return a frame, an array, a list of rows or of dicts, or a dict of columns, in pandas.

    The names are text. The columns of an array are x0, x1...
    """
    if (rows := records(X)) is not None:
        X = _frame_of(rows)
    elif type(X) is dict:
        X = pd.DataFrame(X)
    elif not is_frame(X):
        # NumPy would turn all the numbers into text if any value is text.
        if isinstance(X, list | tuple):
            X = np.array(X, dtype=object)
        cells = check_array(X, dtype=None, ensure_all_finite=False)
        return pd.DataFrame(cells, columns=array_names(cells.shape[1])).infer_objects()
    elif not isinstance(X, pd.DataFrame):
        X = _from_library(nw.from_native(X, eager_only=True))
    given = X.columns.tolist()
    names = list(map(str, given))
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()].unique()
        raise DataError(f"X has two columns called {some(twice)}. Rename one.")
    return X if names == given else X.set_axis(names, axis=1)


def array_names(width: int) -> list[str]:
    """Return the names of an array's columns."""
    return [f"x{i}" for i in range(width)]


def are_positions(names: Sequence[Any]) -> bool:
    """Whether column names are only positions, as those of an array do."""
    names = list(map(str, names))
    return names in (array_names(len(names)), list(map(str, range(len(names)))))


def records(X: Any) -> list[Mapping[Any, Any]] | None:
    """Return a dict that is one row, or a list of such dicts, as a list; None for anything else."""
    is_dict = isinstance(X, dict) and not hasattr(X, "shape")  # A sparse matrix can be a dict.
    rows = [X] if is_dict and not any(map(types.is_list_like, X.values())) else X
    found = type(rows) is list and rows and all(isinstance(row, dict) for row in rows)
    return rows if found else None


def from_records(
    rows: Sequence[Mapping[Any, Any]],
    needed: Sequence[str],
    known: Collection[str],
    form: Callable[[str], str] = str,
) -> pd.DataFrame:
    """Return dicts as a frame that starts with the `needed` columns.

    A key is the `known` name that has the same `form`. An absent key is a missing value, unless the
    dict also has an unknown key, which may be a misspelling of it.
    """
    wanted, complete = set(needed), []
    names: dict[str, str] = {}
    for i, row in enumerate(rows):
        if not wanted <= row.keys():
            names = names or {form(name): name for name in known} | {name: name for name in known}
            found = {k: names.get(str(k)) or names.get(form(str(k))) for k in row}
            absent = [name for name in needed if name not in found.values()]
            if absent and (unknown := [k for k, name in found.items() if name is None]):
                raise DataError(
                    f"Row {i} has no key {some(absent)}, which the model needs, and has "
                    f"{some(unknown)}, which it does not know. Correct the spelling, or give None "
                    "for a missing value."
                )
            row = dict.fromkeys(absent) | {found[k] or k: value for k, value in row.items()}
        complete.append(row)
    return _frame_of(complete, list(dict.fromkeys([*needed, *(k for r in complete for k in r)])))


def _frame_of(rows: Sequence[Mapping[Any, Any]], names: list[Any] | None = None) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=names)
    # If a value is missing, pandas turns whole numbers into floats, which round a long code.
    long = {k for row in rows for k, v in row.items() if type(v) is int and abs(v) > 2**53}
    for name in long:
        frame[name] = pd.Series([row.get(name) for row in rows], dtype=object)
    return frame


def _from_library(frame: Any) -> pd.DataFrame:
    X = frame.to_pandas()
    for name, dtype in frame.schema.items():
        if dtype in (nw.Int64, nw.UInt64) and X[name].dtype.kind == "f":  # as in `_frame_of`
            X[name] = pd.arrays.ArrowExtensionArray(frame[name].to_arrow())
    return X
