"""Draw the splits: once, on the client, the same for every model."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv

from dstack.engine.warnings import warn
from dstack.models.metadata import uses_groups
from dstack.models.seeds import seed_splitter

DEFAULT_FOLDS = 5
NO_FOLDS = ("prefit", "in-sample")
Fold = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Split:
    """The rows that a model learns from, and those that it then predicts."""

    fold: int | tuple[int, ...] | None
    """None for the fit on all rows; a tuple for the inner folds of a nested evaluation."""
    train: np.ndarray | slice
    test: np.ndarray | slice | None
    keep: bool = False
    """Whether the fitted model is wanted, and not only its predictions."""

    @property
    def name(self) -> str:
        """The split's part of a job's key."""
        if self.fold is None:
            return "refit"
        folds = self.fold if isinstance(self.fold, tuple) else (self.fold,)
        return "fold-" + "-".join(map(str, folds))


def has_folds(cv: Any) -> bool:
    """Whether `cv` holds rows out."""
    return not (isinstance(cv, str) and cv in NO_FOLDS)


@dataclass(frozen=True, eq=False)
class Training:
    """The rows that one stack learns from, its folds, and the splits that serve them.

    A fit has one, of all the rows. An evaluation has one for each outer fold.
    """

    n_rows: int
    folds: list[Fold]
    """As positions among this stack's own rows."""
    splits: list[Split]
    """For each fold, a split that learns from its training rows and predicts its test rows."""
    whole: Split
    """The split that learns from all this stack's rows."""
    refit: bool
    """Whether the stack predicts with the fits on `whole`, and not with those on the folds."""

    @classmethod
    def of(cls, folds: list[Fold], n_rows: int, *, refit: bool) -> Training:
        """Return the training of a fit. With no folds, one fit on all rows predicts those rows."""
        everything = slice(None)
        splits = [Split(i, train, test, keep=not refit) for i, (train, test) in enumerate(folds)]
        whole = Split(None, everything, None if folds else everything, keep=True)
        return cls(n_rows, folds, splits, whole, refit)

    def among_all(self, rows: np.ndarray) -> np.ndarray:
        """Turn positions among this stack's rows into positions among all the rows."""
        return rows if isinstance(self.whole.train, slice) else self.whole.train[rows]


def is_count(cv: Any) -> bool:
    """Whether `cv` gives only a number of folds, as None does too."""
    return cv is None or isinstance(cv, numbers.Integral)


def choose_splitter(cv: Any, y: np.ndarray, *, classifier: bool, grouped: bool) -> Any:
    """Return scikit-learn's splitter for `cv`; for a number with groups, its group-aware twin."""
    if grouped and is_count(cv):
        kind = StratifiedGroupKFold if classifier and y.ndim == 1 else GroupKFold
        return kind(DEFAULT_FOLDS if cv is None else cv)
    # Splitting advances a splitter's RandomState, and the caller's must stay as it is.
    return check_cv(copy.deepcopy(cv) if hasattr(cv, "split") else cv, y, classifier=classifier)


def draw_folds(
    cv: Any,
    X: Any,
    y: np.ndarray,
    groups: np.ndarray | None,
    *,
    classifier: bool,
    random_state: int | None,
    metadata: Mapping[str, Any] | None = None,
) -> list[Fold]:
    """Return checked (train, test) positions; none for "prefit" and "in-sample"."""
    if not has_folds(cv):
        return []
    splitter = choose_splitter(cv, y, classifier=classifier, grouped=groups is not None)
    seed_splitter(splitter, random_state, "cv")
    # scikit-learn's other splitters warn of groups themselves, with no remedy.
    ignores = type(splitter).__module__.startswith("sklearn.") and not uses_groups(splitter)
    given = {} if groups is None or ignores else {"groups": groups}
    pairs = splitter.split(X, y, **{**given, **(metadata or {})})
    folds = [_checked(i, train, test, len(y)) for i, (train, test) in enumerate(pairs)]
    if not folds:
        raise ValueError(
            f"cv={cv!r} gave no splits. A generator is used up by one fit: pass a list instead."
        )
    if groups is not None and not uses_groups(splitter):
        _warn_of_split_groups(cv, folds, groups, ignored=ignores and hasattr(cv, "split"))
    return folds


def is_time_ordered(folds: Sequence[Fold]) -> bool:
    """Whether every fold learns only from rows that come before those it predicts."""
    return bool(folds) and all(train.max() < test.min() for train, test in folds)


def _checked(fold: int, train: Any, test: Any, n: int) -> Fold:
    train, test = _positions(fold, "training", train, n), _positions(fold, "test", test, n)
    learned = np.zeros(n, dtype=bool)
    learned[train] = True
    if (both := test[learned[test]]).size:
        raise ValueError(
            f"Fold {fold} of cv has {both.size} rows on both sides (row {both[0]} is the first), "
            "which would leak their targets to the final estimator. To learn from predictions on "
            "the training rows, use cv='in-sample'."
        )
    return train, test


def _positions(fold: int, side: str, rows: Any, n: int) -> np.ndarray:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (n,):
        rows = np.flatnonzero(rows)
    where = f"The {side} side of fold {fold} of cv"
    if not rows.size:
        raise ValueError(f"{where} is empty. Use fewer folds.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise ValueError(f"{where} must be a vector of row positions, got {rows.dtype} values.")
    if rows.min() < 0 or rows.max() >= n:
        raise ValueError(
            f"{where} has row {rows.min() if rows.min() < 0 else rows.max()}, out of range for "
            f"{n} rows. Give positions from 0 to {n - 1}, not a frame's index labels."
        )
    return rows.astype(np.intp, copy=False)


def _warn_of_split_groups(cv: Any, folds: list[Fold], groups: np.ndarray, *, ignored: bool) -> None:
    """Index pairs and users' own splitters do not say whether they mind groups, so look."""
    if ignored or any(np.isin(groups[test], groups[train]).any() for train, test in folds):
        name = type(cv).__name__
        warn(
            f"groups is ignored by cv ({name}), so rows of one group can be on both sides of a "
            "fold. Pass a number as cv, or a splitter such as GroupKFold."
        )


def within(folds: list[Fold], rows: np.ndarray, n: int) -> list[Fold]:
    """Return the folds as positions among `rows`."""
    if len(rows) == n:
        return folds
    position = np.full(n, -1)
    position[rows] = np.arange(len(rows))
    moved = [(position[train], position[test]) for train, test in folds]
    return [(train[train >= 0], test[test >= 0]) for train, test in moved]


def held_out(tests: Sequence[np.ndarray | slice], n: int) -> np.ndarray:
    """Return the positions of the rows that are predicted: with no folds, all of them."""
    held = np.full(n, not tests)
    for test in tests:
        held[test] = True
    return np.flatnonzero(held)
