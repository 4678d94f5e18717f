"""The type of each input column: chosen from the training table, and held to ever after."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dstack.cli.console import Mistake, count, quoted, some, warn
from dstack.cli.dates import share_of_dates
from dstack.cli.notation import Notation
from dstack.cli.table import place
from dstack.cli.text import DASHES, as_text, is_text, key, keys, spellings

MAX_CATEGORIES = 10_000
_LARGEST = float(np.finfo(np.float32).max)  # the forests work in single precision
_LOOK_AT = 2_000


@dataclass(frozen=True)
class Column:
    """An entry of a manifest's `columns`."""

    name: str
    type: str | None
    """"number", "date", "category" or "text"; None for a model that was saved from Python."""
    categories: list[str] = field(default_factory=list)
    """Each in its most common spelling, which is the one that the model knows; commonest first."""
    range: list[Any] | None = None
    """The least and the greatest value in training, once it has been fitted."""

    @classmethod
    def from_manifest(cls, entry: dict[str, Any]) -> Column:
        return cls(entry["name"], entry["type"], entry.get("categories", []), entry.get("range"))

    def to_manifest(self) -> dict[str, Any]:
        labels = {"categories": self.categories} if self.categories else {}
        return {"name": self.name, "type": self.type, **labels}

    @cached_property
    def by_key(self) -> dict[str, str]:
        return {key(label): label for label in self.categories}


def infer(cells: pd.Series, notation: Notation) -> Column:
    """Choose a column's type. A few strays among numbers or dates are for `Converter` to refuse."""
    name = str(cells.name)
    if cells.dtype.kind == "M":
        return Column(name, "date")
    sample = cells.iloc[:: max(1, len(cells) // _LOOK_AT)]
    numbers, others = notation.numbers(sample)
    if others.empty and numbers.isna().all():
        numbers, others = notation.numbers(sample := cells)
    # Numbers with the wrong decimal mark are a mistake to report, not labels.
    mismarked = Notation(decimal="." if notation.decimal == "," else ",").numbers(others)[0].count()
    share = (numbers.count() + mismarked) / max(1, numbers.count() + len(others))
    if share > 0.9 or (share > 0.5 and others.nunique() - mismarked <= 10):
        compact = numbers.min() > 19_000_000 and share_of_dates(cells) == 1
        return Column(name, "date" if compact else "number")
    if is_text(cells) and share_of_dates(sample) > 0.5:
        return Column(name, "date")
    column = as_category(cells)
    labels = column.categories
    wordy = labels and np.mean([label.count(" ") for label in labels[:_LOOK_AT]]) >= 1
    if wordy and len(labels) > max(50, min(spellings(cells).count() / 2, MAX_CATEGORIES - 1)):
        return Column(name, "text")
    return column


def as_category(cells: pd.Series) -> Column:
    """Return a column of labels."""
    return Column(str(cells.name), "category", labels_of(spellings(cells).value_counts()))


def labels_of(counts: pd.Series) -> list[str]:
    """Merge the spellings of each label, given how often each occurs."""
    totals: Counter[str] = Counter()
    spelled: dict[str, str] = {}
    for text, n in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        totals[spelled.setdefault(key(text), text)] += n
    return [label for label, _ in totals.most_common(MAX_CATEGORIES)]


class Converter:
    """Turns batches of cells into what the model takes, and keeps count of what it had to blank."""

    def __init__(self, columns: Sequence[Column], notation: Notation, remedy: str = "") -> None:
        self.columns, self.notation, self._remedy = columns, notation, remedy
        self._infinite: Counter[str] = Counter()
        self._dashes: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def __call__(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Convert a batch that has the columns under the model's names for them."""
        self.notation.settle_decimal(cells[[c.name for c in self.columns if c.type == "number"]])
        return pd.DataFrame({c.name: self._convert(c, cells[c.name]) for c in self.columns})

    def _convert(self, column: Column, cells: pd.Series) -> pd.Series:
        if column.type == "number":
            values, others = self.notation.numbers(cells)
            self._refuse(others, f"numbers, with the decimal mark {self.notation.decimal or '.'!r}")
            infinite = values.abs() > _LARGEST
            self._infinite[column.name] += int(infinite.sum())
            if is_text(cells):
                gaps = as_text(cells[values.isna()])
                self._dashes[column.name] += int(gaps.str.strip().isin(DASHES).sum())
            return values.mask(infinite)
        if column.type == "date":
            values, others = self.notation.moments(cells)
            order = f" (--dates {self.notation.dates})" if self.notation.dates else ""
            self._refuse(others, f"dates{order}, such as 2024-01-31")
            return values
        if column.type == "text":
            return keys(cells).fillna("").astype(object)
        if column.type != "category":
            return spellings(cells)
        given = keys(cells)
        values = given.map(column.by_key).astype(object)
        unseen = cells[values.isna() & given.notna()]
        self._unseen[column.name] += len(unseen)
        examples = self._examples[column.name]
        examples[:] = list(dict.fromkeys([*examples, *unseen.unique()[:3]]))[:3]
        return values

    def _refuse(self, others: pd.Series, rule: str) -> None:
        if len(others):
            more = f" (and {count(len(others) - 1, 'more such value')})" if len(others) > 1 else ""
            remedy = self._remedy.replace("COL", quoted(others.name))
            raise Mistake(
                f"{place(others)}{more}, but it holds {rule}. Mend the value or leave it empty, "
                f"or delete the {others.index.name} if it is not data.{remedy}"
            )

    def warn(self) -> None:
        """Tell of the values that were treated as missing."""
        for name, n in (+self._infinite).items():
            warn(f"Column {quoted(name)} is infinite in {count(n, 'row')}; treated as missing.")
        for name, n in (+self._dashes).items():
            warn(
                f"Column {quoted(name)} has a dash in {count(n, 'row')}; treated as missing. "
                "If it stands for zero, as in a spreadsheet's accounting format, write 0."
            )
        for name, n in (+self._unseen).items():
            warn(
                f"Column {quoted(name)} has a category that the model does not know in "
                f"{count(n, 'row')}, such as {some(self._examples[name])}; treated as missing."
            )
