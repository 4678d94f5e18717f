"""The column to predict: whether it holds classes or amounts, and which."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dstack.cli.columns import Column, Converter, infer, labels_of
from dstack.cli.console import Mistake, count, quoted, some
from dstack.cli.notation import Notation
from dstack.cli.options import Request
from dstack.cli.table import place
from dstack.cli.text import is_text, key, keys, spellings

MAX_CLASSES = 100
_FEW = 10


@dataclass(frozen=True)
class Target:
    """What is predicted."""

    name: str
    classes: dict[str, int] | None
    """Each class, with its number of rows. None for regression."""

    @property
    def task(self) -> str:
        return "regression" if self.classes is None else "classification"

    def convert(self, cells: pd.Series, notation: Notation) -> pd.Series:
        """Return the cells as the stack's y."""
        if self.classes is None:
            return _amounts(cells, notation)
        labels = keys(cells).map({key(label): label for label in self.classes})
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in self.classes)
        return labels.astype("int64" if whole else object)


def has_target(cells: pd.Series) -> pd.Series:
    """Return whether each row has a value."""
    if cells.dtype.kind in "iuf":
        return Notation().numbers(cells)[0].notna()
    filled = spellings(cells).notna()
    numbers, others = Notation(decimal=".").numbers(cells)
    # Among amounts, "-" or "none" is a gap; among labels it is a class.
    amounts = is_text(cells) and others.empty and numbers.nunique() > _FEW
    return numbers.notna() if amounts else filled


def choose_target(
    counts: pd.Series, cells: pd.Series, request: Request, notation: Notation
) -> Target:
    """Decide the task from some of the `cells`, and from how often each value is in the table."""
    name, kind = str(cells.name), infer(cells, notation).type
    if kind == "date" and request.task != "classification":
        raise Mistake(f"The target {quoted(name)} holds dates. Give it as a number, such as days.")
    if request.task == "regression" or (
        request.task == "auto" and _is_amount(cells, kind, notation)
    ):
        values = _amounts(cells, notation)
        if values.nunique() == 1:
            raise Mistake(f"{place(cells)} and in every other: there is nothing to predict.")
        return Target(name, None)

    spelled = counts.groupby(spellings(counts.index.to_series()).to_numpy()).sum()
    sizes = spelled.groupby(key).sum()
    if len(sizes) > MAX_CLASSES:
        raise Mistake(
            f"The target {quoted(name)} has {len(sizes):,} different values, such as "
            f"{some(spelled.index, 3)}, and the limit is {MAX_CLASSES} classes. Merge some, or "
            "for amounts pass --task regression."
        )
    classes = {label: int(sizes[key(label)]) for label in labels_of(spelled)}
    if len(classes) == 1:
        raise Mistake(
            f"The target {quoted(name)} has a single class, {some(classes)}. Add rows of another."
        )
    if rare := [label for label, n in classes.items() if n < 3]:
        example = cells[keys(cells) == key(rare[0])]
        raise Mistake(
            f"{place(example) if len(example) else quoted(rare[0])}: a class of only "
            f"{count(classes[rare[0]], 'row')}, and each needs 3. Correct, merge or delete "
            f"{some(rare)}; or for amounts pass --task regression."
        )
    return Target(name, classes)


def _is_amount(cells: pd.Series, kind: str | None, notation: Notation) -> bool:
    if kind != "number":
        return False
    numbers, others = notation.numbers(cells)
    distinct = numbers.dropna().unique()
    fractions = len(distinct) > 2 and others.empty and bool((distinct != np.round(distinct)).any())
    return len(distinct) > _FEW or fractions


def _amounts(cells: pd.Series, notation: Notation) -> pd.Series:
    name = str(cells.name)
    remedy = " If the values are classes, pass --task classification."
    values = Converter([Column(name, "number")], notation, remedy)(cells.to_frame())[name]
    if values.isna().any():
        raise Mistake(f"{place(cells[values.isna()])}. A target must be a finite number, or empty.")
    return values
