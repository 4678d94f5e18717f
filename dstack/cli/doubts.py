"""Signs that the rows given to `dstack predict` are not like those that the model learnt from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from dstack.cli.columns import Column
from dstack.cli.console import count, quoted, some, warn
from dstack.cli.suspects import ends_in_total


class Doubts:
    """Looks at each batch, and warns once at the end."""

    def __init__(self, source: str, columns: Sequence[Column]) -> None:
        self._source = source
        self._ranges = {c.name: c.range for c in columns if c.type == "number" and c.range}
        self._filled: Counter[str] = Counter({column.name: 0 for column in columns})
        self._far: Counter[str] = Counter()
        self._blank_rows, self._first_blank = 0, ""
        self._last: pd.DataFrame | None = None

    def look_at(self, cells: pd.DataFrame, X: pd.DataFrame) -> None:
        """Take in a batch's cells, and what they became."""
        self._last = cells
        filled = X.notna() & X.ne("")
        self._filled.update(filled.sum().to_dict())
        if len(blank := X.index[~filled.any(axis=1)]):
            self._blank_rows += len(blank)
            self._first_blank = self._first_blank or f"{cells.index.name} {blank[0]}"
        for name, (low, high) in self._ranges.items():
            width = high - low
            self._far[name] += int(((X[name] < low - width) | (X[name] > high + width)).sum())

    def warn(self) -> None:
        """Tell of what was seen."""
        if (last := self._last) is None:
            warn(f"{self._source} has a header and no rows.")
            return
        if empty := [name for name, n in self._filled.items() if not n]:
            warn(f"No row has a value that the model can use in {some(empty)}.")
        for name, (low, high) in self._ranges.items():
            if self._far[name] > self._filled[name] / 2:
                warn(
                    f"Column {quoted(name)} ran from {low:,.7g} to {high:,.7g} in training, and is "
                    f"far outside that in {count(self._far[name], 'row')}. Check its unit."
                )
        if self._blank_rows:
            warn(
                f"There is nothing to predict from in {count(self._blank_rows, 'row')}, the first "
                f"in {self._first_blank}. Such rows all get the same prediction."
            )
        if len(last) > 2 and ends_in_total(last):
            warn(f"The last prediction is for {last.index.name} {last.index[-1]}: a row of totals?")
