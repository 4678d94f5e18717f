"""The column to predict: whether it holds classes or amounts, and which."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dstack.auto.table_checks import check_classes, rare_classes
from dstack.cli.console import Mistake
from dstack.data.cells import is_text, key
from dstack.data.columns import Column, infer, merged_labels
from dstack.data.convert import Converter
from dstack.data.messages import DataError, place, quoted
from dstack.data.notation import Notation

_FEW = 10
_AS_CLASSES = "If the values are classes, pass --task classification."


@dataclass(frozen=True)
class Target:
    """What is predicted."""

    name: str
    classes: dict[str, int] | None
    """Each class, with its number of rows. None for regression."""

    @property
    def task(self) -> str:
        return "regression" if self.classes is None else "classification"

    @property
    def labels(self) -> np.ndarray | None:
        """The classes as the stack has them: sorted, and integers if they all look like one."""
        if self.classes is None:
            return None
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in self.classes)
        return np.sort(np.array(list(self.classes), object).astype("int64" if whole else object))

    def convert(self, cells: pd.Series, notation: Notation) -> pd.Series:
        """Return the cells as the stack's y."""
        if self.classes is None or (labels := self.labels) is None:
            return amounts(cells, notation)
        return _classes_of(cells, self.classes, notation).astype(labels.dtype)


def has_target(cells: pd.Series, notation: Notation) -> pd.Series:
    """Return whether each row has a value."""
    if cells.dtype.kind in "iuf":
        return notation.numbers(cells)[0].notna()
    # Among amounts, "-" or "none" is a gap; among labels it is a class.
    if is_text(cells) and notation.numbers(cells.iloc[:50])[1].empty:
        numbers, others = notation.numbers(cells)
        if others.empty and numbers.nunique() > _FEW:
            return numbers.notna()
    return notation.keys(cells).notna()


def choose_target(
    cells: pd.Series, task: str, notation: Notation, counts: pd.Series | None = None
) -> Target:
    """Decide the task. If the cells are a sample, `counts` has each value's rows in the table."""
    name, kind = str(cells.name), infer(cells, notation).type
    if kind == "date" and task != "classification":
        raise Mistake(f"The target {quoted(name)} holds dates. Give it as a number, such as days.")
    if task == "regression" or (
        task == "auto" and kind == "number" and _is_amount(cells, notation)
    ):
        if amounts(cells, notation).nunique() == 1:
            raise Mistake(f"{place(cells)} and in every other: there is nothing to predict.")
        return Target(name, None)

    counts = cells.value_counts() if counts is None else counts
    spelled = counts.groupby(notation.labels(counts.index.to_series()).to_numpy()).sum()
    sizes = spelled.groupby(key).sum()
    classes = {label: int(sizes[key(label)]) for label in merged_labels(spelled)}
    check_classes(name, classes)
    if message := rare_classes(classes, _classes_of(cells, classes, notation)):
        raise DataError(*message)
    return Target(name, classes)


def amounts(cells: pd.Series, notation: Notation, remedy: str = _AS_CLASSES) -> pd.Series:
    """Return the target of a regression, and refuse any cell that is no finite number."""
    name = str(cells.name)
    values = Converter([Column(name, "number")], notation, ("", remedy))(cells.to_frame())[name]
    if values.isna().any():
        raise Mistake(f"{place(cells[values.isna()])}. A target must be a finite number, or empty.")
    return values


def _classes_of(cells: pd.Series, classes: dict[str, int], notation: Notation) -> pd.Series:
    return notation.keys(cells).map({key(label): label for label in classes})


def _is_amount(cells: pd.Series, notation: Notation) -> bool:
    numbers, others = notation.numbers(cells)
    distinct = numbers.dropna().unique()
    fractions = len(distinct) > 2 and others.empty and bool((distinct != np.round(distinct)).any())
    return len(distinct) > _FEW or fractions
