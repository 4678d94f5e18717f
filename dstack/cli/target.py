"""The column to predict: whether it holds classes or numbers, and which."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dstack.auto.table_checks import check_classes, note_respellings, rare_classes
from dstack.cli.console import Mistake
from dstack.data.cells import is_text
from dstack.data.columns import MISSING_CODE, Column, category_of, infer, label_sizes
from dstack.data.convert import Converter
from dstack.data.messages import DataError, place, quoted
from dstack.data.notation import Notation

_FEW = 10
_AS_CLASSES = "If the values are classes, pass --task classification."


@dataclass(frozen=True)
class Target:
    """What is predicted."""

    column: Column
    classes: dict[str, int] | None = None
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
        """Return cells that have a value as the stack's y."""
        if (labels := self.labels) is None:
            return finite_numbers(cells, notation, self.column.clock)
        codes = self.column.codes_of(cells, notation)
        if (codes < 0).any():
            raise Mistake(f"{place(cells[codes < 0])}, which is not one of the classes. Fix it.")
        found = np.array(self.column.categories, object)[codes]
        return pd.Series(found, cells.index, name=cells.name).astype(labels.dtype)


def has_target(cells: pd.Series, notation: Notation) -> np.ndarray:
    """Return whether each row has a value."""
    if cells.dtype.kind in "iufm":
        return notation.numbers(cells)[0].notna().to_numpy()
    if cells.dtype == "category":  # All its values are labels, even "NA".
        declared = Column("", "category", [str(label) for label in cells.cat.categories])
        return declared.codes_of(cells, notation) != MISSING_CODE
    # Among numbers, "-" or "none" is a missing value; among labels it is a class.
    if is_text(cells) and notation.numbers(cells.iloc[:50])[1].empty:
        numbers, others = notation.numbers(cells)
        if others.empty and numbers.nunique() > _FEW:
            return numbers.notna().to_numpy()
    return notation.keys(cells).notna().to_numpy()


def choose_target(
    cells: pd.Series, task: str, notation: Notation, counts: pd.Series | None = None
) -> Target:
    """Decide the task. If the cells are a sample, `counts` has each value's rows in the table."""
    name, column = str(cells.name), infer(cells, notation)
    if column.type == "date" and task != "classification":
        raise Mistake(f"The target {quoted(name)} holds dates. Give it as a number, such as days.")
    if column.clock is not None and task == "auto":
        raise Mistake(
            f"The target {quoted(name)} holds durations or times of day. To predict them as "
            "seconds, pass --task regression."
        )
    if task == "regression" or (
        task == "auto" and column.type == "number" and _is_quantity(cells, notation)
    ):
        if finite_numbers(cells, notation, column.clock).nunique() == 1:
            raise Mistake(f"{place(cells)} and in every other row: there is nothing to predict.")
        return Target(Column(name, "number", clock=column.clock))

    counts = cells.value_counts() if counts is None else counts
    column = category_of(cells, notation, counts)
    note_respellings(cells, notation, counts)
    classes = label_sizes(column, counts, notation)
    check_classes(name, classes)
    labels = pd.Categorical.from_codes(column.codes_of(cells, notation).clip(-1), column.categories)
    if message := rare_classes(classes, pd.Series(labels, cells.index, name=name)):
        raise DataError(*message)
    return Target(column, classes)


def finite_numbers(
    cells: pd.Series, notation: Notation, clock: str | None, remedy: str = _AS_CLASSES
) -> pd.Series:
    """Return the target of a regression, and refuse any cell that is not a finite number."""
    column = Column(str(cells.name), "number", clock=clock)
    values = Converter([column], notation, ("", remedy))(cells.to_frame())[column.name]
    if values.isna().any():
        raise Mistake(f"{place(cells[values.isna()])}. A target must be a finite number, or empty.")
    return values


def _is_quantity(cells: pd.Series, notation: Notation) -> bool:
    numbers, others = notation.numbers(cells)
    distinct = numbers.dropna().unique()
    fractions = len(distinct) > 2 and others.empty and bool((distinct != np.round(distinct)).any())
    return len(distinct) > _FEW or fractions
