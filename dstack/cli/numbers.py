"""The spellings of numbers, and the decimal mark that they show."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dstack.cli.console import Mistake
from dstack.cli.table import place
from dstack.cli.text import as_text, contains, is_text, matches, tidy

_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{2,3})*,\d{3}|([ '’]\d{3})+)(\.\d*)?"  # noqa: RUF001
_EITHER_MARK = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"
_LOOK_AT = 20_000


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


def decimal_mark(cells: pd.DataFrame, sep: str | None) -> str | None:
    """Return the mark that the numbers show; None if it makes no difference to them."""
    proof: dict[str, pd.Series] = {}
    doubt = None
    for _, column in cells.items():
        if not is_text(column):
            continue
        text = tidy(as_text(column.iloc[:_LOOK_AT]).drop_duplicates()).dropna()
        if not contains(text, "[.,]").any():
            continue
        read = {mark: read_numbers(text, mark).notna() for mark in ".,"}
        if (read["."] | read[","]).mean() <= 0.5:
            continue
        for mark, other in (".,", ",."):
            if (only := read[mark] & ~read[other]).any():
                proof.setdefault(mark, text[only])
        # Whoever separates fields with commas writes 1.234 for a little over one.
        unsure = matches(text, _EITHER_MARK) & (contains(text, ",") | (sep not in (",", None)))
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
    return next(iter(proof), None)
