"""What a cell means: a number, a date, a label, or nothing.

One file has one decimal mark and one order of day and month. Each comes from an option, or else
from the first values that can be read in only one way. Where none can, we stop and ask.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from dstack.cli.console import Mistake, note, quoted
from dstack.cli.table import key, place

_TEXT = pd.StringDtype("pyarrow")

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n")
# These can be real labels, but never real numbers or dates.
_NO_VALUE = (
    *MISSING, "none", "nil", "missing", "unknown", "n.a.", "-", "--", "\u2013", "\u2014", ".", "?",
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!",
)  # fmt: skip

_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{2,3})*,\d{3}|([ '’]\d{3})+)(\.\d*)?"  # noqa: RUF001
_EITHER_MARK = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"

_CLOCK = r"(,?[ t]\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|gmt|[+-]\d\d(:?\d\d)?)?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}" + _CLOCK + r"|(19|20)\d\d-(0[1-9]|1[0-2])"
_YEAR_LAST = r"(\d{1,2}[-/]\d{1,2}[-/](\d\d)?\d\d|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d)" + _CLOCK
_NAMED_MONTH = (
    rf"([a-z]{{3,9}},? )?(\d{{1,2}}[- ]{_MONTH}[- ]|{_MONTH} \d{{1,2}},? )(\d\d)?\d\d" + _CLOCK
)


@dataclass
class Notation:
    """How one file writes numbers and dates, as far as is known."""

    sep: str | None = None
    decimal: str | None = None
    dates: str | None = None
    usual_dates: str | None = None
    """The order in the training table, for a file that does not show its own."""

    def settle_decimal(self, frame: pd.DataFrame) -> None:
        """Choose the decimal mark from columns that may hold numbers."""
        if self.decimal is not None:
            return
        proof: dict[str, pd.Series] = {}
        doubt = None
        for name in frame.columns:
            if not is_text(frame[name]):
                continue
            text = _tidy(_as_text(frame[name].iloc[:20_000]).drop_duplicates()).dropna()
            if not _has(text, "[.,]").any():
                continue
            read = {mark: _numbers(text, mark).notna() for mark in ".,"}
            if (read["."] | read[","]).mean() <= 0.5:
                continue
            for mark, other in (".,", ",."):
                if (only := read[mark] & ~read[other]).any():
                    proof.setdefault(mark, text[only])
            # Whoever separates fields with commas writes 1.234 for a little over one.
            unsure = _is(text, _EITHER_MARK) & (_has(text, ",") | (self.sep not in (",", None)))
            doubt = text[unsure] if unsure.any() else doubt
        if len(proof) == 2:
            raise Mistake(
                f"{place(proof[','])}, with a decimal comma. {place(proof['.'])}, with a decimal "
                "point. Mend the one that is wrong, or choose with --decimal . or --decimal ,"
            )
        if not proof and doubt is not None:
            raise Mistake(
                f"{place(doubt)}, which could be a fraction or thousands. Give the file's decimal "
                "mark, with --decimal . or --decimal ,"
            )
        self.decimal = next(iter(proof), None)
        if self.decimal == ",":
            note(f"Reading numbers with a decimal comma, as in {quoted(proof[','].iloc[0])}.")

    def numbers(self, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Return the cells as floats, and those cells which hold something else."""
        if cells.dtype.kind == "m":  # files differ in the unit that they store
            cells = cells.astype("timedelta64[us]").dt.total_seconds()
        if types.is_numeric_dtype(cells) and not types.is_bool_dtype(cells):
            values = cells.to_numpy(dtype=float, na_value=np.nan)
            return pd.Series(values, index=cells.index, name=cells.name), cells.iloc[:0]
        text = _tidy(cells)
        values = _numbers(text, self.decimal or ".")
        return values, cells[values.isna() & text.notna()]

    def moments(self, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
        """Return the cells as times, in UTC if they have a zone, and those which are no date."""
        if cells.dtype.kind == "M":
            moments = pc.cast(pa.array(cells), pa.timestamp("us"), safe=False).to_pandas()
            return moments.set_axis(cells.index).rename(cells.name), cells.iloc[:0]
        text = _tidy(cells)
        distinct = text.dropna().drop_duplicates()
        year_last = distinct[_is(distinct, _YEAR_LAST)]
        named = distinct[_is(distinct, _NAMED_MONTH)]
        parts = [
            _parse(distinct[_is(distinct, _YEAR_FIRST)]),
            _parse(named, hint="mixed"),
            _parse(year_last, self._year_first(year_last)),
        ]
        known = pd.concat([part for part in parts if len(part)] or parts[:1])
        moments = known.reindex(text.astype(object)).set_axis(cells.index).rename(cells.name)
        return moments, cells[moments.isna() & text.notna()]

    def _year_first(self, text: pd.Series) -> pd.Series:
        """Respell dates like 31/01/24, since a parser would swap day and month to suit each."""
        if text.empty:
            return text
        parts = text.str.extract(r"(\d+)\D(\d+)\D(\d+)(.*)")
        first, second, year = (parts[i].astype(int) for i in range(3))
        if self.dates is None:
            shown = "dmy" if first.max() > 12 else "mdy" if second.max() > 12 else None
            self.dates = shown or ("dmy" if _is(text, r"\d+\..*").all() else self.usual_dates)
        if self.dates is None:
            raise Mistake(
                f"{place(text)}, and no date shows whether the day or the month comes first. "
                "Say which, with --dates dmy or --dates mdy."
            )
        day, month = (first, second) if self.dates == "dmy" else (second, first)
        year = year.where(year > 99, year + np.where(year < 69, 2000, 1900))
        spelled = [n.astype(str).str.zfill(2).astype(_TEXT) for n in (year, month, day)]
        return spelled[0] + "-" + spelled[1] + "-" + spelled[2] + parts[3]


def is_text(cells: pd.Series) -> bool:
    """Whether cells are still to be interpreted, unlike Parquet's numbers and dates."""
    return cells.dtype.kind not in "iufmM" and not types.is_numeric_dtype(cells)


def looks_like_dates(cells: pd.Series) -> bool:
    """Whether most of the filled cells are spelled like dates."""
    text = _tidy(cells).dropna()
    return len(text) > 0 and _is(text, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}").mean() > 0.5


def looks_like_measures(cells: pd.Series) -> bool:
    """Whether the cells are many different numbers, each followed by a unit."""
    text = _tidy(cells).dropna()
    return text.nunique() > 20 and _is(text, r"-?[\d.,]+ ?[^\d\s]{1,6}").mean() > 0.9


def spellings(cells: pd.Series) -> pd.Series:
    """Return the cells as text, without stray spaces; NaN where there is none."""

    def respell(text: str) -> Any:
        # A table with gaps often turns the code 12 into 12.0.
        whole = re.fullmatch(r"\s*(-?\d+)[.,]0{1,2}\s*", text)
        return np.nan if key(text) in MISSING else whole[1] if whole else " ".join(text.split())

    return _each(_as_text(cells), respell)


def keys(cells: pd.Series) -> pd.Series:
    """Return the cells in the form in which labels are compared."""
    return _each(spellings(cells), key)


def _each(cells: pd.Series, function: Any) -> pd.Series:
    """Apply a function once to each distinct value."""
    codes, distinct = pd.factorize(cells)
    mapped = np.array([*map(function, distinct.tolist()), np.nan], dtype=object)
    return pd.Series(mapped[codes], index=cells.index, name=cells.name, dtype=object)


def _as_text(cells: pd.Series) -> pd.Series:
    if cells.dtype == _TEXT:
        return cells
    try:
        text = pc.cast(pa.array(cells), pa.string())
    except pa.ArrowException as error:
        raise Mistake(
            f"Column {quoted(cells.name)} holds {cells.dtype}, which is not numbers, dates or "
            "text. Convert it, or leave it out of the fit with --drop."
        ) from error
    return pd.Series(pd.array(text, dtype=_TEXT), index=cells.index, name=cells.name)


def _tidy(cells: pd.Series) -> pd.Series:
    """Return lower-case text in plain characters; missing where it says that it has no value."""
    text = pc.utf8_normalize(pa.array(_as_text(cells)), "NFKC")
    text = pc.utf8_lower(pc.utf8_trim(text, " \t\r\n\0"))
    tidy = pd.Series(pd.array(text, dtype=_TEXT), index=cells.index, name=cells.name)
    return tidy.mask(tidy.isin(_NO_VALUE))


def _is(text: pd.Series, pattern: str) -> pd.Series:
    return _has(text, f"^(?:{pattern})$")


def _has(text: pd.Series, pattern: str) -> pd.Series:
    found = pc.match_substring_regex(pa.array(text), pattern).fill_null(False)
    return pd.Series(np.asarray(found), index=text.index)


def _numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Read tidy text, with NaN for what is no number."""

    def swap(pattern: str, new: str) -> pd.Series:
        return text.str.replace(pattern, new, regex=True)

    if decimal == ",":
        text = swap(r"\.", "\1").str.replace(",", ".").str.replace("\1", ",")
    scale: Any = 1
    if not (plain := _is(text, _PLAIN) | text.isna()).all():
        text = swap("\u2212", "-")
        text = swap(" ?[$€£¥₹] ?", "")
        scale = np.where(_has(text, "%$"), 100, 1)
        text = swap(" ?%$", "")
        text = swap(r"^\(([\d.].*)\)$", r"-\1")
        text = swap(r"^([\d.].*)-$", r"-\1")
        text = text.mask(_is(text, _GROUPED), swap("[, '’]", ""))  # noqa: RUF001
        plain = _is(text, _PLAIN)
    values = pc.cast(pc.utf8_ltrim(pa.array(text.where(plain)), "+"), pa.float64())
    return pd.Series(np.asarray(values) / scale, index=text.index, name=text.name)


def _parse(text: pd.Series, spelled: pd.Series | None = None, hint: str = "ISO8601") -> pd.Series:
    """Return the time that each distinct text stands for, indexed by the text."""
    given = (text if spelled is None else spelled).str.upper().astype(object)
    moments = pd.to_datetime(given, format=hint, errors="coerce", utc=True)
    if hint != "mixed":
        # The slow parser knows 12-hour clocks. It must not be left to swap a day and a month.
        again = moments.isna() & given.str.match(r"\d{4}\D(0?[1-9]|1[0-2])\D").astype(bool)
        slow = pd.to_datetime(given[again], format="mixed", errors="coerce", utc=True)
        moments = moments.dt.as_unit("us").fillna(slow.dt.as_unit("us"))
    return moments.dt.tz_localize(None).dt.as_unit("us").set_axis(text.astype(object))
