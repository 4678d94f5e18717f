"""Parse numbers, and detect their decimal mark."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.data.cells import (
    as_text,
    contains,
    held_as_numbers,
    is_text,
    matches,
    plain,
    strict_cast,
    tidy,
)
from dstack.data.messages import DataError, place

_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{2,3})*,\d{3}|([ '’]\d{3})+)(\.\d*)?"  # noqa: RUF001
_EITHER_MARK = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"
_MAY_BE_NUMBER = r"[^a-df-z:/]*|[+-]?inf(inity)?"
_MARK = "[.,\uff0c\uff0e]"
_SWAP = bytes.maketrans(b".,", b",.")
_LOOK_AT = 2_000
_TO_NUMERIC = "Convert the column to numbers."


def plain_numbers(cells: pd.Series, decimal: str) -> np.ndarray | None:
    """Quickly parse text that has only plain numbers and common missing values; else None."""
    text = pa.array(as_text(cells))
    if decimal == "," and len(text):
        # Swapping the two marks in the raw bytes is several times as quick as Arrow's replace.
        text = pa.concat_arrays(getattr(text, "chunks", [text]))
        valid, offsets, letters = text.buffers()
        swapped = pa.py_buffer(letters.to_pybytes().translate(_SWAP))
        text = pa.Array.from_buffers(text.type, len(text), [valid, offsets, swapped])
    values = strict_cast(text, pa.float64())
    return None if values is None or pc.any(pc.is_nan(values)).as_py() else np.array(values)


def read_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Parse tidy text, with NaN for anything that is not a number."""
    text, swap, has = pa.array(cells), pc.replace_substring_regex, pc.match_substring_regex
    if decimal == ",":
        for old, new in (".\1", ",.", "\1,"):
            text = pc.replace_substring(text, old, new)
    bare = has(text, f"^(?:{_PLAIN})$")
    if pc.any(pc.and_not(has(text, r"\d"), bare)).as_py():
        text = swap(text, "[\u2212\u2013]", "-")
        text = swap(text, " *[$€£¥₹] *", "")
        percent = pc.ends_with(text, "%")
        text = swap(text, " ?%$", "")
        text = swap(text, r"^\(([\d.].*)\)$", r"-\1")
        text = swap(text, r"^([\d.].*)-$", r"-\1")
        text = pc.if_else(has(text, f"^(?:{_GROUPED})$"), swap(text, "[, '’]", ""), text)  # noqa: RUF001
        # Dividing by 100 would not give exactly the same float that 0.344 does.
        text = pc.if_else(percent, swap(text, "^(.+)$", r"\1e-2"), text)
        bare = has(text, f"^(?:{_PLAIN})$")
    values = pc.cast(pc.utf8_ltrim(pc.if_else(bare, text, None), "+"), pa.float64())
    return pd.Series(np.array(values), index=cells.index, name=cells.name)


def decimal_mark(cells: pd.DataFrame, sep: str | None, usual: str | None = None) -> str | None:
    """Return the mark that the numbers show, or else the `usual` one; None if none is needed."""
    columns = [plain(column) for _, column in cells.items() if is_text(column)]
    texts = [as_text(c[~held_as_numbers(c)] if c.dtype == object else c) for c in columns]
    # The first rows usually decide the mark. A later number that contradicts them is an error.
    proof, either = _evidence([text.iloc[:_LOOK_AT] for text in texts])
    if not proof and len(cells) > _LOOK_AT:
        proof, either = _evidence(texts)
    if len(proof) == 2:
        raise DataError(
            f"{place(proof[','])}, with a decimal comma. {place(proof['.'])}, with a decimal "
            "point.",
            "Correct the one that is wrong.",
            "Correct the one that is wrong, or choose with --decimal . or --decimal ,",
        )
    if proof or not either:
        return next(iter(proof), None)
    for text in either if usual is None else ():
        # In a comma-separated file, 1.234 is a little over one, and not a thousand.
        if (unsure := contains(text, ",") | (sep not in (",", None))).any():
            raise DataError(
                f"{place(text[unsure])}, in which the mark could be a decimal mark or a thousands "
                "separator.",
                _TO_NUMERIC,
                "Give the file's decimal mark, with --decimal . or --decimal ,",
            )
    return usual or "."


def _evidence(columns: list[pd.Series]) -> tuple[dict[str, pd.Series], list[pd.Series]]:
    """Return numbers that can be read with only one mark, by that mark, and those that fit both."""
    proof: dict[str, pd.Series] = {}
    either = []
    for column in columns:
        # Plain numbers with an already proven mark cannot add evidence.
        if any(plain_numbers(column, mark) is not None for mark in proof) or not _has_marks(column):
            continue
        bare = next((mark for mark in ".," if plain_numbers(column, mark) is not None), None)
        # Bare numbers can show no mark but their own, and their first few usually do.
        for part in (column.iloc[:50], column) if bare else (column,):
            if bare in proof or not _has_marks(part):
                continue
            text = tidy(part.drop_duplicates()).dropna()
            if not len(text) or matches(text, _MAY_BE_NUMBER).mean() <= 0.5:
                continue
            read = {mark: read_numbers(text, mark).notna() for mark in ".,"}
            if (read["."] | read[","]).mean() <= 0.5:
                continue
            for mark, other in (".,", ",."):
                if (only := read[mark] & ~read[other]).any():
                    proof.setdefault(mark, text[only])
            if (both := matches(text, _EITHER_MARK) & read["."]).any():
                either.append(text[both])
    return proof, either


def _has_marks(text: pd.Series) -> bool:
    if contains(text.iloc[:50], _MARK).any():
        return True
    return any(pc.any(pc.match_substring(pa.array(text), mark)).as_py() for mark in ".,")
