"""The spellings of numbers, and the decimal mark that they show."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.data.cells import as_text, contains, is_text, matches, tidy
from dstack.data.messages import DataError, place

_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{2,3})*,\d{3}|([ '’]\d{3})+)(\.\d*)?"  # noqa: RUF001
_EITHER_MARK = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"
_LOOK_AT = 20_000
_COMMON_GAPS = ["", "NA", "N/A", "NaN", "nan", "NULL", "null", "?"]
_TO_NUMERIC = "Convert the column to numbers."


def plain_numbers(cells: pd.Series, decimal: str) -> np.ndarray | None:
    """Read text that holds only bare numbers and common gaps, quickly; None for any other."""
    text = pa.array(as_text(cells))
    # Arrow is slow to fail on a long column, so its start is tried first.
    for part in (text[:64], text) if len(text) > 64 else (text,):
        if pc.any(gaps := pc.is_in(part, pa.array(_COMMON_GAPS, part.type))).as_py():
            part = pc.if_else(gaps, None, part)
        if decimal == ",":
            if pc.any(pc.match_substring(part, ".")).as_py():
                return None
            part = pc.replace_substring(part, ",", ".")
        try:
            values = pc.cast(part, pa.float64())
        except pa.ArrowInvalid:
            return None
    return None if pc.any(pc.is_nan(values)).as_py() else np.array(values)


def read_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Read tidy text, with NaN for what is no number."""

    def swap(pattern: str, new: str) -> pd.Series:
        return text.str.replace(pattern, new, regex=True)

    if decimal == ",":
        text = swap(r"\.", "\1").str.replace(",", ".").str.replace("\1", ",")
    plain = matches(text, _PLAIN)
    if not plain.all() and contains(text[~plain], r"\d").any():
        text = swap("[\u2212\u2013]", "-")
        text = swap(" *[$€£¥₹] *", "")
        percent = contains(text, "%$")
        text = swap(" ?%$", "")
        text = swap(r"^\(([\d.].*)\)$", r"-\1")
        text = swap(r"^([\d.].*)-$", r"-\1")
        text = text.mask(matches(text, _GROUPED), swap("[, '’]", ""))  # noqa: RUF001
        # Dividing by 100 would not give the very float that 0.344 does.
        text = text.mask(percent, text + "e-2")
        plain = matches(text, _PLAIN)
    values = pc.cast(pc.utf8_ltrim(pa.array(text.where(plain)), "+"), pa.float64())
    return pd.Series(np.array(values), index=text.index, name=text.name)


def decimal_mark(cells: pd.DataFrame, sep: str | None, usual: str | None = None) -> str | None:
    """Return the mark that the numbers show, or else the `usual` one; None if none is needed."""
    proof: dict[str, pd.Series] = {}
    doubt = None
    for _, column in cells.items():
        if not is_text(column):
            continue
        column = column.iloc[:_LOOK_AT]
        if len(proof) == 1 and plain_numbers(column, *proof) is not None:
            continue
        text = as_text(column).drop_duplicates()
        if not contains(text, "[.,\uff0c\uff0e]").any():
            continue
        text = tidy(text).dropna()
        read = {mark: read_numbers(text, mark).notna() for mark in ".,"}
        if not len(text) or (read["."] | read[","]).mean() <= 0.5:
            continue
        for mark, other in (".,", ",."):
            if (only := read[mark] & ~read[other]).any():
                proof.setdefault(mark, text[only])
        # Whoever separates fields with commas writes 1.234 for a little over one.
        unsure = matches(text, _EITHER_MARK) & (contains(text, ",") | (sep not in (",", None)))
        doubt = text[unsure] if unsure.any() else doubt
    if len(proof) == 2:
        raise DataError(
            f"{place(proof[','])}, with a decimal comma. {place(proof['.'])}, with a decimal "
            "point.",
            "Mend the one that is wrong.",
            "Mend the one that is wrong, or choose with --decimal . or --decimal ,",
        )
    if not proof and doubt is not None and usual is None:
        raise DataError(
            f"{place(doubt)}, which could be a fraction or thousands.",
            _TO_NUMERIC,
            "Give the file's decimal mark, with --decimal . or --decimal ,",
        )
    return next(iter(proof), usual)
