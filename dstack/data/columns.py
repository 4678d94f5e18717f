"""A column's type, and how it is chosen from the cells of a training table.

Everything that is needed to parse later values is decided here, and kept in the `Column`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from dstack.data.cells import (
    as_text,
    contains,
    is_text,
    key,
    label,
    map_distinct,
    matches,
    meaning,
    plain,
    spelling,
    tidy,
)
from dstack.data.dates import share_of_dates
from dstack.data.durations import HOURS_FIRST, clock_of, read_seconds
from dstack.data.notation import Notation
from dstack.data.numbers import plain_numbers

TYPES = ("number", "category", "text", "date")
MAX_CATEGORIES = 10_000
MISSING_CODE, UNKNOWN_CODE = -1, -2
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""A letter of a script that puts no spaces between its words."""

_LOOK_AT = 2_000
_FEW_NUMBERS, _MOST_BANDS = 20, 120
_BAND = (
    r"(<|>|≤|≥|over|under|above|below|up to|at least|at most|(more|less|fewer) than)=? ?\D?\d.*"
    r"|\D?\d[\d.,]* ?\w? ?(-|\x{2013}|to) ?\D?\d[\d.,]* ?\w*"
    r"|\D?\d[\d.,]* ?(\+|(or|and|&) [a-z]+)"
)
_TRUTH_WORDS = frozenset({"true", "false", "yes", "no"})
_RARE_WORD, _RARE_CODE = 0.2, 0.03


@dataclass(frozen=True)
class Column:
    """One input column of a model."""

    name: str
    type: str | None
    """"number", "date", "category" or "text"; with a `dtype` also "boolean", or None for others."""
    categories: list[Any] = field(default_factory=list)
    """The labels, most common first unless `ordered`; with a `dtype`, the pandas categories."""
    summary: dict[str, Any] = field(default_factory=dict, repr=False)
    """Summary statistics of the training values, from `drift.summarize`."""
    dtype: str | None = None
    """The pandas dtype that the user's own models were given. None where dstack chose the type."""
    gap: str | None = None
    """With the dtype object: "nan", "None" or "<NA>" for a missing value; None if it varied."""
    literal_marks: tuple[str, ...] = ()
    """With a `dtype`: marks of a missing value, such as "NA", that were values in training."""
    ordered: bool = False
    """Whether the categories run from the lowest to the highest."""
    clock: str | None = None
    """For durations and times of day, which are seconds: whether 4:35 is "h:mm" or "m:ss"."""
    zone: str | None = "UTC"
    """The time zone that dates are converted to. With None, each date keeps its own local time."""
    unit: str | None = None
    """The unit or the currency code that the numbers were written with."""

    @cached_property
    def categorical(self) -> pd.CategoricalDtype:
        """The dtype that holds the categories."""
        ordered = self.ordered or self.dtype == "ordered category"
        return pd.CategoricalDtype(self.categories, ordered=ordered)

    @property
    def has_unknown_categories(self) -> bool:
        """Whether this was a categorical column of a Dask table whose header listed no labels."""
        return self.type is None and self.dtype in ("category", "ordered category")

    def codes_of(self, cells: pd.Series, notation: Notation) -> np.ndarray:
        """Return each cell's position among the categories, `MISSING_CODE` or `UNKNOWN_CODE`.

        The closest match wins: first the exact text, then ignoring spacing, then ignoring letter
        case, and last the same value in another type, such as 1 for True. If two labels match,
        neither is used.
        """

        def code(text: str) -> int:
            if notation.is_added_mark(text):
                return MISSING_CODE
            if (found := self._exact.get(text)) is not None:
                return found
            if (found := self._spellings.get(spelling(label(text)))) is not None:
                return found
            if (name := notation.key(text)) is None:
                return MISSING_CODE
            found = self.codes.get(name)
            return self._meanings.get(meaning(name), UNKNOWN_CODE) if found is None else found

        return map_distinct(cells, code, MISSING_CODE, int)

    @cached_property
    def _exact(self) -> dict[str, int]:
        return self._positions(str)

    @cached_property
    def _spellings(self) -> dict[str, int]:
        return self._positions(lambda text: spelling(label(text)))

    @cached_property
    def codes(self) -> dict[str, int]:
        """The position of each category, by its key."""
        return self._positions(lambda text: key(label(text)))

    @cached_property
    def _meanings(self) -> dict[str, int]:
        return self._positions(lambda text: meaning(key(label(text))))

    def _positions(self, form: Callable[[str], str]) -> dict[str, int]:
        found: dict[str, int] = {}
        for i, name in enumerate(map(form, self.categories)):
            found[name] = UNKNOWN_CODE if name in found else i
        return found

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


def infer(
    cells: pd.Series, notation: Notation, kind: str | None = None, counts: pd.Series | None = None
) -> Column:
    """Describe a training column. `kind` is its type, if the user gave one.

    A few invalid values among numbers or dates do not change the type: `Converter` refuses them
    later. `counts` are as for `category_of`.
    """
    name, cells = str(cells.name), plain(cells)
    found = kind or _type_of(cells, notation)
    if found == "category":
        return category_of(cells, notation, counts, declared=kind is not None)
    if found == "date":
        return Column(name, "date", zone=notation.zone_of(cells))
    return Column(name, found, clock=_clock(cells, notation) if found == "number" else None)


def _type_of(cells: pd.Series, notation: Notation) -> str:
    if cells.dtype.kind in "mM":
        return "date" if cells.dtype.kind == "M" else "number"
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    sample = _sample(cells)
    if not _only_words(sample, notation):
        # If a sample shows only a few distinct values, rarer ones can change the answer.
        if is_text(cells) and len(sample) < len(cells) and sample.nunique() <= _MOST_BANDS:
            sample = cells
        clock = _clock(sample, notation)
        numbers, others = notation.numbers(sample, clock)
        if others.empty or _mostly_numbers(numbers, others, notation, clock):
            compact = numbers.min() > 19_000_000 and not clock and share_of_dates(cells) == 1
            return "date" if compact else "number"
        if is_text(cells) and share_of_dates(sample) > 0.5:
            return "date"
    return "text" if _is_prose(cells, sample) else "category"


def _sample(cells: pd.Series) -> pd.Series:
    return cells if len(cells) <= _LOOK_AT else cells.iloc[_sampled_rows(len(cells))]


@lru_cache(maxsize=1)
def _sampled_rows(n: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(n, _LOOK_AT, replace=False))


def _only_words(cells: pd.Series, notation: Notation) -> bool:
    """Whether some cells have a value, and none could be a number or a date. This is quick."""
    if not is_text(cells):
        return False
    text = as_text(cells)
    if contains(text.iloc[:20], r"\d").any():
        return False
    text = tidy(text.drop_duplicates(), notation.missing)
    return bool(text.count()) and not contains(text, r"\d|inf").any()


def _clock(cells: pd.Series, notation: Notation) -> str | None:
    """Return how a column writes durations or times of day; None if it holds few or none."""
    if not is_text(cells):
        return HOURS_FIRST if cells.dtype.kind == "m" else None
    text = as_text(_sample(cells))
    if plain_numbers(text, notation.mark) is not None:
        return None
    if not contains(text, r"(?i)\d:\d|\d day|^-?p.*t").any():
        return None
    if np.isnan(read_seconds(tidy(text, notation.missing).dropna(), HOURS_FIRST)).mean() > 0.8:
        return None
    return clock_of(tidy(as_text(cells).drop_duplicates()))


def _mostly_numbers(
    numbers: pd.Series, others: pd.Series, notation: Notation, clock: str | None
) -> bool:
    """Whether the `others` are mistakes among numbers, rather than labels beside other labels."""
    # Numbers with the wrong decimal mark are a mistake to report, not labels.
    mismarked = Notation(decimal="." if notation.mark == "," else ",").numbers(others)[0].count()
    share = (numbers.count() + mismarked) / (numbers.count() + len(others))
    if not (share > 0.9 or (share > 0.5 and others.nunique() - mismarked <= 10)):
        return False
    if mismarked or (distinct := numbers.nunique()) > _MOST_BANDS:
        return True
    banded = matches(tidy(others), _BAND)
    if distinct > _FEW_NUMBERS and not clock:
        return not (banded.all() and len(others) >= 3 and not (numbers.dropna() % 1).any())
    recurring = as_text(others).value_counts().max() >= max(3, numbers.count() / 100)
    return not (banded.any() or recurring)


def _is_prose(cells: pd.Series, sample: pd.Series) -> bool:
    """Whether most values differ, and are of several words."""
    some = tidy(as_text(sample).drop_duplicates().iloc[:_LOOK_AT]).dropna()
    if len(some) < 10:
        return False
    # In a script without spaces, a name has up to four letters and a sentence has more.
    breaks = some.str.count(r"\s+") + contains(some, f"({UNSPACED}.*){{5}}").astype(int) * 2
    if breaks.mean() < 1:
        return False
    text = tidy(cells)
    return bool(text.nunique() > max(50, min(text.count() / 2, MAX_CATEGORIES - 1)))


def category_of(
    cells: pd.Series, notation: Notation, counts: pd.Series | None = None, *, declared: bool = False
) -> Column:
    """Return a column of labels. If the cells are a sample, `counts` has each value's rows.

    The labels of a categorical dtype are taken as they are. A column that is `declared` to be a
    category loses only its stray spaces. In any other, labels that differ by a typo in letter case
    are merged too.
    """
    cells = plain(cells)
    sizes = _sizes(as_text(cells).value_counts() if counts is None else counts)
    sizes = {text: n for text, n in sizes.items() if not notation.is_added_mark(text)}
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = as_text(pd.Series(cells.dtype.categories, name=cells.name)).unique().tolist()
        if cells.dtype.ordered and len(levels) <= MAX_CATEGORIES:
            return Column(str(cells.name), "category", levels, ordered=True)
    else:
        # A text file has no other way to say that a value is missing than by a mark such as NA.
        marks_count = not declared or notation.sep is not None
        has_value = notation.key if marks_count else key
        sizes = {text: n for text, n in sizes.items() if has_value(text)}
        sizes = _merged(sizes, spelling) if declared else _without_slips(_merged(sizes, spelling))
    labels = sorted(sizes, key=lambda text: (-sizes[text], text))
    return Column(str(cells.name), "category", labels[:MAX_CATEGORIES])


def label_sizes(column: Column, counts: pd.Series, notation: Notation) -> dict[str, int]:
    """Return the row count of each label that occurs, given the row count of each value."""
    codes = column.codes_of(pd.Series(counts.index), notation)
    known = codes >= 0
    rows = np.bincount(codes[known], counts.to_numpy(float)[known], len(column.categories))
    return {name: int(n) for name, n in zip(column.categories, rows, strict=True) if n}


def _sizes(counts: pd.Series) -> dict[str, int]:
    """Return the row count of each value, by its text."""
    sizes: Counter[str] = Counter()
    counts = counts[(counts > 0).to_numpy(bool) & counts.index.notna()]
    for text, n in zip(as_text(pd.Series(counts.index)).tolist(), counts.tolist(), strict=True):
        sizes[text] += int(n)
    return sizes


def _merged(sizes: Mapping[str, int], form: Callable[[str], str]) -> dict[str, int]:
    """Add up the row counts of labels with the same form, under the most common spelling."""
    totals: Counter[str] = Counter()
    names: dict[str, str] = {}
    for text in sorted(sizes, key=lambda text: (-sizes[text], text)):
        tidied = label(text)
        totals[names.setdefault(form(tidied), tidied)] += sizes[text]
    return totals


def _without_slips(sizes: Mapping[str, int]) -> dict[str, int]:
    """Merge the labels that differ only in letter case, where that looks like a typo.

    A rare spelling next to one common spelling is a typo. So is every variant, if several words in
    the column appear in several cases. The genotypes AA, Aa and aa meet neither condition.
    """
    if sizes.keys() <= {"true", "false", "1", "0"}:
        return _merged(sizes, meaning)
    groups = defaultdict(list)
    for text in sorted(sizes, key=lambda text: (-sizes[text], text)):
        groups[key(text)].append(text)
    varied = {name: texts for name, texts in groups.items() if len(texts) > 1}
    words = {name for name, texts in varied.items() if all(map(_is_word, texts))}
    careless = len(words) > 1
    merged = dict(sizes)
    for name, (usual, *others) in varied.items():
        most = sizes[usual] * (_RARE_WORD if len(name) > 2 else _RARE_CODE)
        rare = sizes[others[0]] <= max(most, sizes[usual] > 2)
        if rare or (careless and name in words) or groups.keys() <= _TRUTH_WORDS:
            merged[usual] += sum(map(merged.pop, others))
    return merged


def _is_word(text: str) -> bool:
    """Whether a text has three letters or more, in a case that a word may be typed in."""
    usual = (text.lower(), text.upper(), text.title(), text.capitalize())
    return sum(map(str.isalpha, text)) > 2 and text in usual
