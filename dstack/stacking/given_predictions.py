"""Read and check a table of predictions that were made elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from dstack.data.messages import count, quoted, some
from dstack.data.schema import as_pandas
from dstack.engine.warnings import warn
from dstack.stacking.fitted.predictor import STACK

_SUM_TOLERANCE = 0.02  # probabilities in a file are often rounded
_FEW_ROWS = 50


class GivenModel(BaseEstimator):
    """Stands in for a model that ran elsewhere: it returns its own columns of the table.

    `columns` has a name for each class or target. With two classes, one of them may be None.
    """

    def __init__(self, columns: Sequence[str | None], classify: bool) -> None:
        self.columns = columns
        self.classify = classify

    def fit(self, X: Any, y: Any) -> Self:
        """Learn nothing."""
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    @available_if(lambda self: self.classify)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a probability for each class."""
        names, values = self._read(X)
        if len(outside := np.argwhere((values < -1e-6) | (values > 1 + 1e-6))):
            row, column = outside[0]
            raise ValueError(
                f"Column {quoted(names[column])} must hold probabilities, from 0 to 1, but has "
                f"{values[row, column]:g} in row {row}. Give the output of predict_proba."
            )
        values = values.clip(0, 1)
        if len(names) == 1:
            return np.hstack([1 - values, values] if self.columns[1] else [values, 1 - values])
        sums = values.sum(axis=1, keepdims=True)
        if len(wrong := np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)):
            raise ValueError(
                f"The columns {some(names)} must hold probabilities that add up to 1, but they add "
                f"up to {sums[wrong[0], 0]:g} in row {wrong[0]}. Divide each row by its sum."
            )
        return values / sums

    def predict(self, X: Any) -> np.ndarray:
        """Return the values, or the code of the most probable class."""
        if self.classify:
            return self.predict_proba(X).argmax(axis=1)
        values = self._read(X)[1]
        return values[:, 0] if values.shape[1] == 1 else values

    def _read(self, X: Any) -> tuple[list[str], np.ndarray]:
        table, names = as_pandas(X), [name for name in self.columns if name is not None]
        if absent := [name for name in names if name not in table.columns]:
            raise ValueError(
                f"The predictions have no column {some(absent)}, which the blend was fitted on. "
                f"They have {some(table.columns, 20)}."
            )
        values = numbers_of(table[names])
        if len(missing := np.argwhere(~np.isfinite(values))):
            row, column = missing[0]
            raise ValueError(
                f"Column {quoted(names[column])} has {values[row, column]} in row {row}. Every "
                "model must give a finite prediction for every row."
            )
        return names, values


def numbers_of(table: pd.DataFrame) -> np.ndarray:
    """Return the table's values, with NaN for the missing ones."""
    for name, column in table.items():
        if not pd.api.types.is_numeric_dtype(column.infer_objects()) and column.notna().any():
            raise ValueError(
                f"Column {quoted(name)} does not hold numbers. Give only the models' predictions, "
                "for classes as probabilities; an identifier can be the table's index."
            )
    return table.to_numpy(dtype=float, na_value=np.nan)


def models_of(
    table: pd.DataFrame, classes: np.ndarray | None, n_targets: int
) -> list[tuple[str, GivenModel]]:
    """Return the model behind each column, or behind each set of `<name>_<class>` columns."""
    labels = list(range(n_targets)) if classes is None else classes.tolist()
    found: dict[str, list[str | None]] = {}
    for column in table.columns:
        name, code = _named(column, labels) if len(labels) > 1 else (column, 0)
        if classes is not None and len(labels) == 2 and not _of_class(table, name, code, labels):
            name, code = column, 1
        if name == STACK:
            continue
        if code is None:
            raise ValueError(
                f"Column {quoted(column)} does not end in one of {some(labels)}. Each model needs "
                f"a column for each, with a name such as 'forest_{labels[0]}'."
            )
        columns = found.setdefault(name, [None] * len(labels))
        if columns[code] is not None:
            raise ValueError(
                f"{some([columns[code], column])} are for the same model and class. Remove one."
            )
        columns[code] = column
    for name, columns in found.items():
        if None in columns and (classes is None or len(labels) > 2):
            lacking = f"{name}_{labels[columns.index(None)]}"
            raise ValueError(f"The model {quoted(name)} has no column {quoted(lacking)}. Add it.")
    if not found:
        raise ValueError("The predictions have no column of a base model.")
    return [(name, GivenModel(columns, classes is not None)) for name, columns in found.items()]


def _named(column: str, labels: Sequence[Any]) -> tuple[str, int | None]:
    """Split `<name>_<class>`. Of two classes that both fit, the longer is meant."""
    endings = {f"_{label}": code for code, label in enumerate(labels)}
    endings |= {f"_{label:g}": code for code, label in enumerate(labels) if type(label) is float}
    ending = max(filter(column.endswith, endings), key=len, default=None)
    return (column, None) if ending is None else (column.removesuffix(ending), endings[ending])


def _of_class(table: pd.DataFrame, name: str, code: int | None, labels: Sequence[Any]) -> bool:
    """Whether an ending names one of two classes. In `model_0` and `model_1` it may not."""
    if code is None or isinstance(labels[0], str | bool) or name == STACK:
        return code is not None
    pair = [c for c in table.columns if _named(c, labels)[0] == name and c != name]
    if len(pair) != 2:
        return False
    first, second = numbers_of(table[pair].dropna()).T
    return bool(np.var(first + second) <= np.var(first - second))


def check_aligned(table: Any, **others: Any) -> None:
    """Refuse a y, or the like, whose index shows that its rows are not those of the table."""
    for name, other in others.items():
        if not (hasattr(table, "iloc") and hasattr(other, "iloc")) or len(other) != len(table):
            continue
        ours, theirs, counting = table.index, other.index, pd.RangeIndex(len(table))
        # A default index says nothing about the rows, unless the other index is a shuffle of it.
        unlabelled = ours.equals(counting) or theirs.equals(counting)
        if not (ours.equals(theirs) or (unlabelled and not theirs.isin(ours).all())):
            row = int(np.argmax(ours.to_numpy(object) != theirs.to_numpy(object)))
            first, second = (index[[row]].tolist()[0] for index in (ours, theirs))
            raise ValueError(
                f"The predictions and {name} do not line up: row {row} has the index {first!r} "
                f"in one and {second!r} in the other. Pass {name}.loc[oof.index] or, if the "
                f"rows do match by position, {name}.to_numpy()."
            )


def filled_rows(table: pd.DataFrame) -> np.ndarray:
    """Return the rows that have predictions. A row must have all of them or none."""
    missing = np.isnan(numbers_of(table))
    if len(partly := np.flatnonzero(missing.any(axis=1) & ~missing.all(axis=1))):
        raise ValueError(
            f"Some predictions are missing in {count(len(partly), 'row')}, first those of "
            f"{some(table.columns[missing[partly[0]]])} in row {partly[0]}. Every model must "
            "predict the same rows, so remove the incomplete ones."
        )
    if missing.all():
        raise ValueError("Every prediction is missing, so there is nothing to blend.")
    return np.flatnonzero(~missing.any(axis=1))


def warn_of_doubtful(outputs: Mapping[str, np.ndarray], truth: np.ndarray) -> None:
    """Warn of outputs that look in-sample, reversed, or unrelated to `truth`, a perfect one."""
    centred, n = truth - truth.mean(axis=0), len(truth)
    if n < _FEW_ROWS or not (spread := (centred**2).sum()):
        return
    losses = {name: ((truth - each) ** 2).sum() / spread for name, each in outputs.items()}
    signal = {}
    for name, own in outputs.items():
        signal[name] = _cosine(own - own.mean(axis=0), centred) * np.sqrt(n)
        # A model that has seen its rows scores far better than an out-of-fold one. It moves only
        # part of the way to each target, so moving further from the other model would improve it
        # still more.
        worse = [other for other in losses if 3 * losses[name] < losses[other] < 0.95]
        other = outputs[min(worse, key=losses.__getitem__)] if worse else truth - centred
        drawn = _cosine(truth - own, own - other) > (0.25 if worse else 0.5)
        if losses[name] < 1e-12 or (drawn and (worse or losses[name] < 0.2)):
            warn(
                f"The predictions of {quoted(name)} look in-sample: they are so close to y that "
                "the model seems to have learnt from these rows. The blend will then trust it too "
                "much, and score too well. Give out-of-fold predictions, as from cross_val_predict."
            )
        elif signal[name] < -4 and losses[name] > 1.2:
            warn(
                f"The predictions of {quoted(name)} are negatively correlated with y. If they are "
                "probabilities, they may be those of another class."
            )
    if np.abs(list(signal.values())).max() < 2:
        warn("No model's predictions are related to y. Check that the rows are in the same order.")


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float((a * b).sum() / (np.sqrt((a**2).sum() * (b**2).sum()) or 1.0))
