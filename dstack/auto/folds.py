"""Choose AutoStack's folds, so that held-out rows are no easier than new rows will be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn import model_selection

from dstack.auto.repeats import (
    CopyFolds,
    copy_groups,
    differing_column,
    equal_by_chance,
    row_groups,
)
from dstack.auto.sample import Sample
from dstack.auto.table import TypedTable
from dstack.auto.time_order import as_numbers, date_columns, time_column
from dstack.data.messages import DataError, count, note, quoted, record
from dstack.partitioned.time_folds import TimeFolds
from dstack.plan.folds import DEFAULT_FOLDS, is_count

FoldKind = Literal["given", "time", "copies", "shuffled"]


def check_time(time: Any, cv: Any, groups: Any) -> None:
    """Refuse a named time column beside folds that the user has chosen in another way."""
    if time_name(time) is not None and (groups is not None or not is_count(cv)):
        other = "a splitter as cv" if groups is None else "groups"
        raise ValueError(
            f"time={time!r} and {other} both say how to hold rows out. Leave one of them out."
        )


def choose_folds(
    rows: Sample, time: Any, most_on_client: int, parts: int | None = None, held: int | None = None
) -> FoldKind:
    """Set the splitter of `rows`, and the order and the groups that it needs. Say which it is.

    A budget may ask for more `parts` than usual, or for only some of them to be `held` out.
    """
    if not is_count(rows.cv):
        kind = type(rows.cv).__name__ if hasattr(rows.cv, "split") else "a list of splits"
        record(f"The folds are those of cv, {kind}.")
        return "given"
    n = rows.cv or (parts if parts and _has_enough(rows, parts) else DEFAULT_FOLDS)
    if _by_time(rows, time, n):
        return "time"
    chosen = _shuffle(rows, time, n, most_on_client)
    if held is not None and held < n:
        record(f"The budget is spent on rows before folds: {held} of the {n} folds are fitted.")
        rows.cv = FirstFolds(rows.cv, held)
    return chosen


def _has_enough(rows: Sample, parts: int) -> bool:
    """Whether the groups, the rows and the largest class can be cut into this many parts."""
    y = pd.Series(rows.X.sample_y)
    sizes = [y.value_counts().max() if rows.classify else len(y)]
    sizes += [len(pd.unique(np.ravel(rows.given["groups"])))] if "groups" in rows.given else []
    return min(sizes) >= 2 * parts


def _shuffle(rows: Sample, time: Any, n: int, most_on_client: int) -> FoldKind:
    table: TypedTable = rows.X
    # Of a larger Dask table, the stack deals the rows into folds by a rule of its own.
    drawn = table.in_memory or table.rows <= most_on_client
    if "groups" in rows.given:
        record(f"The {n} folds keep each group whole.")
        rows.cv = _shuffled(rows, "GroupKFold", n) if drawn else n
        return "given"
    if _by_copies(rows, n):
        rows.cv = CopyFolds(n, rows.classify, rows.seed) if drawn else n
        return "copies"
    _say_shuffled(table, n, time)
    rows.cv = _shuffled(rows, "KFold", n) if drawn else n
    if not drawn:
        # Without groups that rule holds out runs of rows, which is wrong for a sorted table.
        rows.given["groups"] = table.X.map_partitions(row_groups, meta=(None, "int64"))
    return "shuffled"


class FirstFolds(model_selection.BaseCrossValidator):
    """The first few folds of another splitter."""

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(self, splitter: Any, n_splits: int) -> None:
        self.splitter = splitter
        self.n_splits = n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """Yield the positions of each fold's training rows and test rows."""
        return itertools.islice(self.splitter.split(X, y, groups), self.n_splits)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits


def time_name(time: Any) -> Any:
    """Return the column that `time` names, or None."""
    return None if time is False else time


def followed_time(rows: Sample, time: Any) -> str | None:
    """Return the column that `time` names, or that it stands for; None if there is none."""
    if time is False or not is_count(rows.cv) or "groups" in rows.given:
        return None
    table: TypedTable = rows.X
    return time_column(table) if time is None else table.time_named(time)


def _shuffled(rows: Sample, kind: str, n: int) -> Any:
    """Return scikit-learn's splitter of this kind, stratified for classes."""
    y = rows.X.sample_y
    if rows.classify and rows.X.in_memory and (most := pd.Series(y).value_counts().max()) < n:
        raise DataError(
            f"The largest class has {count(most, 'row')}, and {n} folds need at least {n}. Add "
            "rows, or",
            f"pass cv={max(2, most)}.",
            f"pass --folds {max(2, most)}.",
        )
    splitter = getattr(model_selection, "Stratified" * rows.classify + kind)
    return splitter(n, shuffle=True, random_state=rows.seed)


def _by_time(rows: Sample, time: Any, n: int) -> bool:
    """Hold out later rows only, if there is a time column. Return whether there is."""
    table: TypedTable = rows.X
    named = time_name(time) is not None
    if (name := followed_time(rows, time)) is None:
        return False
    if named and (missing := _missing(table.times(name, whole=True))):
        raise DataError(
            f"The time column {quoted(name)} has no value in {count(missing, 'row')}. Fill them "
            "in, or leave those rows out."
        )
    times = _times(table.times(name))
    if table.in_memory and (weight := rows.metadata().get("sample_weight")) is not None:
        # Old rows are often given no weight. A first fold of those alone could learn nothing.
        times = times.clip(lower=times[weight != 0].min())
    if problem := _too_few(times.to_numpy(), table.sample_y if rows.classify else None, n):
        if named:
            raise DataError(f"The folds cannot follow {quoted(name)}: {problem}.")
        note(
            f"The rows are in order of {quoted(name)}, but the folds cannot follow it: {problem}. "
            "The scores may be too good for later rows."
        )
        return False
    rows.cv = TimeFolds(n)
    if table.in_memory:
        rows.given["groups"] = times.to_numpy()
        # The models take the last of their rows to be the latest.
        if not (true_times := _times(table.times(name))).is_monotonic_increasing:
            rows.take(np.argsort(true_times.to_numpy(), kind="stable"))
    else:
        whole = table.times(name, whole=True)
        rows.given["groups"] = whole.map_partitions(_times, times.min(), meta=(name, float))
    folds = count(rows.cv.get_n_splits(groups=times), "fold")
    said = f"{folds} in the order of {quoted(name)}: each learns from earlier rows only."
    if named:
        record(f"There are {said}")
    else:
        note(
            f"The rows are in date order, so there are {said} If new rows will not be later ones,",
            "pass time=False.",
            "pass --no-time.",
        )
    return True


def _missing(values: Any) -> int:
    missing = values.isna().sum()
    return int(missing.compute() if hasattr(missing, "compute") else missing)


def _times(values: pd.Series, earliest: float = np.nan) -> pd.Series:
    """Return the times as numbers. A row with none, among rows in order, has its neighbour's."""
    return as_numbers(values).astype(float).ffill().bfill().fillna(earliest)


def _too_few(times: np.ndarray, labels: np.ndarray | None, n: int) -> str | None:
    """Say why there can be no folds in time order, if there cannot."""
    if len(times) <= n or not (tests := [t for _, t in TimeFolds(n).split(times, groups=times)]):
        return "too few rows are earlier than others"
    if labels is not None and len(pd.unique(labels[np.concatenate(tests)])) < 2:
        return "all but the earliest rows are of one class"
    return None


def _by_copies(rows: Sample, n: int) -> bool:
    """Make groups of the rows that are copies, if there are any. Return whether there are."""
    table: TypedTable = rows.X
    differing = differing_column(table.sample, table.sample_y)
    compared = [name for name in table.sample.columns if name != differing]
    if (apart := equal_by_chance(table.sample[compared], table.sample_y)) is None:
        return False
    groups = copy_groups(table.sample[compared], apart)
    if (distinct := groups.nunique()) < 2 * n:
        return False
    if table.in_memory:
        rows.given["groups"] = groups.to_numpy()
    else:
        X = table.X[compared]
        rows.given["groups"] = X.map_partitions(copy_groups, apart, meta=(None, "int64"))
    whole = len(groups) == table.rows
    how_many = f"{len(groups) - distinct:,} of the {len(groups):,}" if whole else "Some of the"
    but = "" if differing is None else f", apart from {quoted(differing)}"
    record(
        f"{how_many} rows repeat another row{but}. The {n} folds are shuffled, and keep the "
        "copies of a row together.",
        "If new rows will repeat these rows too, a splitter such as KFold as cv suits them.",
        "",
    )
    return True


def _say_shuffled(table: TypedTable, n: int, time: Any) -> None:
    if time is None and (dates := date_columns(table)):
        record(
            f"The {n} folds are shuffled, since the rows are not in date order. If new rows will "
            "be later ones,",
            f"pass time={quoted(dates[0])}.",
            f"pass --time {quoted(dates[0])}.",
        )
    else:
        record(f"The {n} folds are shuffled.")
