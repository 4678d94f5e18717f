"""Convert a column's cells to text, compare those texts, and recognise missing values."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from dstack.data.messages import DataError, quoted

TEXT = pd.StringDtype("pyarrow")

MISSING = frozenset({
    "", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", ".", "?",
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!",
})  # fmt: skip
DASHES = ("-", "--", "\u2013", "\u2014")
# These can be real labels, but never real numbers or dates.
_NO_VALUE = (*MISSING, *DASHES, "none", "nil", "missing", "unknown")
# Padding, and the marks that come along with text copied from a page or another file.
_INVISIBLE = "\0\xad\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"
_WITHOUT_INVISIBLE = str.maketrans("", "", _INVISIBLE)
_COMMON_MISSING = ["", "NA", "N/A", "NaN", "nan", "NULL", "null", "?"]
_TRUTHS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[+-]?(\d{1,99}(,\d\d?|\.\d*)?|\.\d+)(e[+-]\d\d?)?")
# Midnight after a date, and empty fractions, as in the band (0.0, 4.0].
_ZEROS = re.compile(r" 00:00(:00(\.0+)?)?$|(?<=\d)\.0+(?=[,)\]]|$)")
_WHOLE = re.compile(r"\s*(-?\d+)[.,]0{1,2}\s*")


def spelling(text: str) -> str:
    """Return a text without stray spaces, invisible marks or a choice of Unicode form."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFKC", text).translate(_WITHOUT_INVISIBLE)
    return " ".join(text.split())


def key(text: str) -> str:
    """Return a name or a label in a standard form, which ignores letter case."""
    return spelling(text).casefold()


def meaning(name: str) -> str:
    """Return one key for a value in all its types, such as true and 1, or 007 and 7.0."""
    if _NUMBER.fullmatch(name := _TRUTHS.get(name, name)):
        number = Decimal(name.replace(",", "."))
        # A fraction that was once in single precision is right to seven digits.
        return str(int(number)) if number == int(number) else f"{float(number):.7g}"
    return _ZEROS.sub("", re.sub(r"(?<=-\d\d)t(?=\d\d:)", " ", name))


def label(text: str) -> str:
    """Return a cell without stray spaces. "12.0" becomes "12": missing values make floats."""
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else " ".join(text.split())


def is_text(cells: pd.Series) -> bool:
    """Whether the cells still need parsing, unlike Parquet's numbers and dates."""
    return cells.dtype.kind not in "iufmM" and not types.is_numeric_dtype(plain(cells))


def plain(cells: pd.Series) -> pd.Series:
    """Return a column in a dtype that pandas can work with, and with the same values."""
    dtype = cells.dtype
    if isinstance(dtype, pd.ArrowDtype):
        if pa.types.is_string_view(dtype.pyarrow_dtype):
            return _like(cells, pa.array(cells).cast(pa.large_string()))
        if pa.types.is_dictionary(dtype.pyarrow_dtype):
            return pd.Series(pa.array(cells).to_pandas().array, cells.index, name=cells.name)
    if isinstance(dtype, pd.SparseDtype):
        return cells.sparse.to_dense()
    return cells.dt.to_timestamp() if isinstance(dtype, pd.PeriodDtype) else cells


def held_as_numbers(cells: pd.Series) -> np.ndarray:
    """Return which of a column's mixed objects are numbers, and so need no parsing."""
    if cells.dtype != object or types.infer_dtype(cells) in ("string", "empty"):
        return np.zeros(len(cells), bool)
    kinds = int | float | Decimal | np.integer | np.floating
    return np.array([isinstance(v, kinds) and type(v) is not bool for v in cells.tolist()], bool)


def as_text(cells: pd.Series) -> pd.Series:
    """Return the cells of any plain type as text. A whole number is spelled alike in every type."""
    if cells.dtype == TEXT:
        return cells
    cells = plain(cells)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        labels = as_text(pd.Series(cells.dtype.categories, name=cells.name))
        return _like(cells, labels.array.take(cells.array.codes, allow_fill=True))
    if isinstance(cells.dtype, pd.IntervalDtype) or cells.dtype.kind == "m":
        cells = cells.astype(object)
    try:
        values = cells
        if cells.dtype == object and types.infer_dtype(cells) not in ("string", "empty"):
            values = cells.map(_scalar_text, na_action="ignore").astype(object)
        text = pc.cast(array := pa.array(values), pa.string())
        if pa.types.is_floating(array.type):  # Arrow would write a long code as 1.2e+12.
            whole = pc.and_(pc.equal(array, pc.floor(array)), pc.less(pc.abs(array), 2.0**63))
            digits = pc.cast(pc.cast(array, pa.int64(), safe=False), pa.string())
            text = pc.if_else(whole, digits, text)
    except (pa.ArrowException, TypeError) as error:
        raise DataError(
            f"Column {quoted(cells.name)} holds {cells.dtype}, which is not numbers, dates or "
            f"text ({error}).",
            "Convert it, or leave it out.",
            "Convert it, or leave it out of the fit with --drop.",
        ) from error
    return _like(cells, text)


def _scalar_text(value: Any) -> str:
    """Spell one of a column's mixed objects as Arrow spells a column of its type."""
    if not types.is_scalar(value):
        raise TypeError(f"each argument must be a string or a number, not {type(value).__name__}")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def tidy(cells: pd.Series, missing: tuple[str, ...] = ()) -> pd.Series:
    """Return lower-case text in plain characters, or null where the cell is a missing value."""
    text = pc.utf8_normalize(pa.array(as_text(cells)), "NFKC")
    text = pc.utf8_lower(pc.utf8_trim(text, " \t\r\n" + _INVISIBLE))
    absent = pc.is_in(text, pa.array([*_NO_VALUE, *map(key, missing)], text.type))
    return _like(cells, pc.if_else(absent, None, text))


def strict_cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Parse text with Arrow, allowing the common missing values; None if any other cell fails."""
    # Arrow is slow to fail on a long column, so its start is tried first.
    for part in (text[:64], text) if len(text) > 64 else (text,):
        if pc.any(absent := pc.is_in(part, pa.array(_COMMON_MISSING, part.type))).as_py():
            part = pc.if_else(absent, None, part)
        try:
            values = pc.cast(part, kind)
        except pa.ArrowInvalid:
            return None
    return values


def distinct_cells(cells: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Return the first of each distinct text, with its place, and each cell's position in those."""
    text = as_text(cells)
    codes = pd.factorize(text.array, use_na_sentinel=False)[0]
    highest = np.maximum.accumulate(codes)  # Codes are given in the order of first appearance.
    return text.iloc[np.flatnonzero(np.diff(highest, prepend=-1))], codes


def _like(cells: pd.Series, text: Any) -> pd.Series:
    return pd.Series(pd.array(text, dtype=TEXT), index=cells.index, name=cells.name)


def matches(text: pd.Series, pattern: str) -> pd.Series:
    """Return whether each text is spelled like the pattern, from its start to its end."""
    return contains(text, f"^(?:{pattern})$")


def contains(text: pd.Series, pattern: str) -> pd.Series:
    """Return whether the pattern is anywhere in each text."""
    found = pc.match_substring_regex(pa.array(text), pattern).fill_null(False)
    return pd.Series(np.asarray(found), index=text.index)


def map_distinct(
    cells: pd.Series, function: Callable[[str], Any], if_missing: Any = np.nan, dtype: Any = object
) -> np.ndarray:
    """Apply a function once to each distinct text. Missing cells get `if_missing`."""
    # A single row, as in a request to a server, takes a shortcut.
    if len(cells) == 1 and type(text := cells.array[0]) is str:
        return np.array([function(text)], dtype=dtype)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        codes, distinct = cells.array.codes, cells.dtype.categories
    else:
        strings = cells.dtype == object and types.infer_dtype(cells) in ("string", "empty")
        codes, distinct = pd.factorize(cells.to_numpy() if strings else as_text(cells).array)
    texts = distinct.tolist()
    if not all(isinstance(text, str) for text in texts):
        texts = as_text(pd.Series(distinct, name=cells.name)).tolist()
    return np.array([*map(function, texts), if_missing], dtype=dtype)[codes]
