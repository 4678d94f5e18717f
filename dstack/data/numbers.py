"""The spellings of numbers, and the decimal mark that they show."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.data.cells import as_text, contains, is_text, matches, strict_cast, tidy
from dstack.data.messages import DataError, place

_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{2,3})*,\d{3}|([ '’]\d{3})+)(\.\d*)?"  # noqa: RUF001
_EITHER_MARK = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"
_MARK = "[.,\uff0c\uff0e]"
_LOOK_AT = 20_000
_TO_NUMERIC = "Convert the column to numbers."


def plain_numbers(cells: pd.Series, decimal: str) -> np.ndarray | None:
    """Read text that holds only bare numbers and common gaps, quickly; None for any other."""
    text = pa.array(as_text(cells))
    if decimal == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    values = strict_cast(text, pa.float64())
    return None if values is None or pc.any(pc.is_nan(values)).as_py() else np.array(values)


def read_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Read tidy text, with NaN for what is no number."""
    text, swap, has = pa.array(cells), pc.replace_substring_regex, pc.match_substring_regex
    if decimal == ",":
        for old, new in (".\1", ",.", "\1,"):
            text = pc.replace_substring(text, old, new)
    plain = has(text, f"^(?:{_PLAIN})$")
    if pc.any(pc.and_not(has(text, r"\d"), plain)).as_py():
        text = swap(text, "[\u2212\u2013]", "-")
        text = swap(text, " *[$€£¥₹] *", "")
        percent = pc.ends_with(text, "%")
        text = swap(text, " ?%$", "")
        text = swap(text, r"^\(([\d.].*)\)$", r"-\1")
        text = swap(text, r"^([\d.].*)-$", r"-\1")
        text = pc.if_else(has(text, f"^(?:{_GROUPED})$"), swap(text, "[, '’]", ""), text)  # noqa: RUF001
        # Dividing by 100 would not give the very float that 0.344 does.
        text = pc.if_else(percent, swap(text, "^(.+)$", r"\1e-2"), text)
        plain = has(text, f"^(?:{_PLAIN})$")
    values = pc.cast(pc.utf8_ltrim(pc.if_else(plain, text, None), "+"), pa.float64())
    return pd.Series(np.array(values), index=cells.index, name=cells.name)


def decimal_mark(cells: pd.DataFrame, sep: str | None, usual: str | None = None) -> str | None:
    """Return the mark that the numbers show, or else the `usual` one; None if none is needed."""
    proof: dict[str, pd.Series] = {}
    doubt = None
    for _, column in cells.items():
        if not is_text(column):
            continue
        column = as_text(column.iloc[:_LOOK_AT])
        if not contains(column.iloc[:50], _MARK).any() and not contains(column, _MARK).any():
            continue
        bare = next((mark for mark in ".," if plain_numbers(column, mark) is not None), None)
        # Bare numbers can show no mark but their own, and their first few usually do.
        for part in (column.iloc[:50], column) if bare else (column,):
            if bare in proof or not contains(part, _MARK).any():
                continue
            text = tidy(part.drop_duplicates()).dropna()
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
