"""A column's type, and how it is chosen from the cells of a training table."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dstack.data.cells import as_text, contains, is_text, key, tidy
from dstack.data.dates import share_of_dates
from dstack.data.notation import Notation

TYPES = ("number", "category", "text", "date")
MAX_CATEGORIES = 10_000
_LOOK_AT = 2_000


@dataclass(frozen=True)
class Column:
    """One input column of a model. Pickled stacks name this class."""

    name: str
    type: str | None
    """"number", "date", "category" or "text"; with a `dtype` also "boolean", or None for others."""
    categories: list[Any] = field(default_factory=list)
    """Each in its commonest spelling, commonest first; with a `dtype`, the pandas categories."""
    summary: dict[str, Any] = field(default_factory=dict, repr=False)
    """The training values in a few figures, from `drift.summarize`."""
    dtype: str | None = None
    """The pandas dtype that the user's own models were given. None where dstack chose the type."""
    gap: str | None = None
    """With the dtype object: "nan", "None" or "<NA>" for a missing value; None if it varied."""
    literal_marks: tuple[str, ...] = ()
    """With a `dtype`: marks of a missing value, such as "NA", that were values in training."""

    @cached_property
    def codes(self) -> dict[str, int]:
        """The position of each category, by its key."""
        return {key(category): i for i, category in enumerate(self.categories)}

    @cached_property
    def categorical(self) -> pd.CategoricalDtype:
        """The dtype that holds the categories."""
        return pd.CategoricalDtype(self.categories, ordered=self.dtype == "ordered category")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


def infer(cells: pd.Series, notation: Notation, kind: str | None = None) -> Column:
    """Choose a column's type. A few strays among numbers or dates are for `Converter` to refuse."""
    name = str(cells.name)
    if kind is not None:
        return as_category(cells, notation) if kind == "category" else Column(name, kind)
    if cells.dtype.kind == "M":
        return Column(name, "date")
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return as_category(cells, notation)
    sample = cells.iloc[:: max(1, len(cells) // _LOOK_AT)]
    if not _only_words(sample, notation):
        numbers, others = notation.numbers(sample)
        if others.empty and numbers.isna().all():
            numbers, others = notation.numbers(sample := cells)
        if others.empty or _mostly_numbers(numbers.count(), others, notation):
            compact = numbers.min() > 19_000_000 and share_of_dates(cells) == 1
            return Column(name, "date" if compact else "number")
        if is_text(cells) and share_of_dates(sample) > 0.5:
            return Column(name, "date")
    counts = notation.labels(cells).value_counts()
    labels = merged_labels(counts)
    wordy = labels and np.mean([label.count(" ") for label in labels[:_LOOK_AT]]) >= 1
    if wordy and len(labels) > max(50, min(counts.sum() / 2, MAX_CATEGORIES - 1)):
        return Column(name, "text")
    return Column(name, "category", labels)


def _only_words(cells: pd.Series, notation: Notation) -> bool:
    """Whether some cells have a value, and none could be a number or a date. This is quick."""
    if not is_text(cells):
        return False
    text = as_text(cells)
    if contains(text.iloc[:20], r"\d").any():
        return False
    text = tidy(text.drop_duplicates(), notation.missing)
    return bool(text.count()) and not contains(text, r"\d|inf").any()


def _mostly_numbers(numbers: int, others: pd.Series, notation: Notation) -> bool:
    # Numbers with the wrong decimal mark are a mistake to report, not labels.
    mismarked = Notation(decimal="." if notation.decimal == "," else ",").numbers(others)[0].count()
    share = (numbers + mismarked) / (numbers + len(others))
    return bool(share > 0.9 or (share > 0.5 and others.nunique() - mismarked <= 10))


def as_category(cells: pd.Series, notation: Notation) -> Column:
    """Return a column of labels."""
    return Column(str(cells.name), "category", merged_labels(notation.labels(cells).value_counts()))


def merged_labels(counts: pd.Series) -> list[str]:
    """Return each label in its commonest spelling, commonest first, given the spellings' counts."""
    totals: Counter[str] = Counter()
    spelled: dict[str, str] = {}
    for text, n in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        totals[spelled.setdefault(key(text), text)] += n
    return [label for label, _ in totals.most_common(MAX_CATEGORIES)]


def labelled(counts: pd.Series, notation: Notation) -> pd.Series:
    """Return the counts of some cells as those of their labels."""
    return counts.groupby(notation.labels(counts.index.to_series()).to_numpy()).sum()
