"""Cells as text: which spellings are the same label, and which mean that there is no value."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from dstack.cli.console import Mistake, quoted

TEXT = pd.StringDtype("pyarrow")

_MISSING = (
    "", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", ".", "?",
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!",
)  # fmt: skip
DASHES = ("-", "--", "\u2013", "\u2014")
# These can be real labels, but never real numbers or dates.
_NO_VALUE = (*_MISSING, *DASHES, "none", "nil", "missing", "unknown")
# Padding, and the marks that come along with text copied from a page or another file.
_INVISIBLE = "\0\xad\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"
_WITHOUT_INVISIBLE = str.maketrans("", "", _INVISIBLE)


def key(text: str) -> str:
    """Return a name or a category without its letter case, stray spaces or Unicode spelling."""
    plain = unicodedata.normalize("NFKC", text).translate(_WITHOUT_INVISIBLE)
    return " ".join(plain.casefold().split())


def spellings(cells: pd.Series) -> pd.Series:
    """Return the cells as text, without stray spaces; NaN where there is none."""

    def respell(text: str) -> Any:
        # A table with gaps often turns the code 12 into 12.0.
        whole = re.fullmatch(r"\s*(-?\d+)[.,]0{1,2}\s*", text)
        return np.nan if key(text) in _MISSING else whole[1] if whole else " ".join(text.split())

    return _each(as_text(cells), respell)


def keys(cells: pd.Series) -> pd.Series:
    """Return the cells in the form in which labels are compared."""
    return _each(spellings(cells), key)


def is_text(cells: pd.Series) -> bool:
    """Whether cells are still to be interpreted, unlike Parquet's numbers and dates."""
    return cells.dtype.kind not in "iufmM" and not types.is_numeric_dtype(cells)


def as_text(cells: pd.Series) -> pd.Series:
    """Return the cells of any plain type as text."""
    if cells.dtype == TEXT:
        return cells
    try:
        text = pc.cast(pa.array(cells), pa.string())
    except pa.ArrowException as error:
        raise Mistake(
            f"Column {quoted(cells.name)} holds {cells.dtype}, which is not numbers, dates or "
            "text. Convert it, or leave it out of the fit with --drop."
        ) from error
    return pd.Series(pd.array(text, dtype=TEXT), index=cells.index, name=cells.name)


def tidy(cells: pd.Series) -> pd.Series:
    """Return lower-case text in plain characters; missing where it can be no number or date."""
    plain = pc.utf8_normalize(pa.array(as_text(cells)), "NFKC")
    plain = pc.utf8_lower(pc.utf8_trim(plain, " \t\r\n" + _INVISIBLE))
    text = pd.Series(pd.array(plain, dtype=TEXT), index=cells.index, name=cells.name)
    return text.mask(text.isin(_NO_VALUE))


def matches(text: pd.Series, pattern: str) -> pd.Series:
    """Return whether each text is spelled like the pattern, from its start to its end."""
    return contains(text, f"^(?:{pattern})$")


def contains(text: pd.Series, pattern: str) -> pd.Series:
    """Return whether the pattern is anywhere in each text."""
    found = pc.match_substring_regex(pa.array(text), pattern).fill_null(False)
    return pd.Series(np.asarray(found), index=text.index)


def _each(cells: pd.Series, function: Callable[[str], Any]) -> pd.Series:
    """Apply a function once to each distinct value."""
    codes, distinct = pd.factorize(cells)
    mapped = np.array([*map(function, distinct.tolist()), np.nan], dtype=object)
    return pd.Series(mapped[codes], index=cells.index, name=cells.name, dtype=object)
