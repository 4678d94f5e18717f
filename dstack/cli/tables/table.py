"""What every table offers, whatever its file: column names, and rows a batch at a time."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd
import pyarrow as pa

from dstack.cli.console import Mistake
from dstack.data.cells import key
from dstack.data.messages import quoted, some

BATCH_CELLS = 500_000
BATCH_BYTES = 32 << 20


def batch_rows(width: int, row_bytes: float = 1) -> int:
    """Return the rows of a batch. A model can widen even a narrow table to hundreds of columns."""
    return max(1, min(BATCH_CELLS // max(width, 20), int(BATCH_BYTES / max(1, row_bytes))))


def rebatched(tables: Iterable[pa.Table], width: int) -> Iterator[pa.Table]:
    """Yield the same rows in batches that are bounded in rows and in bytes."""
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        while len(held) >= (size := batch_rows(width, held.nbytes / max(1, len(held)))):
            yield held.slice(0, size)
            held = held.slice(size)
    if held is not None and len(held):
        yield held


class Table(ABC):
    """A table in a file. A batch's index says where each row is, and its name in what unit."""

    sep: str | None = None

    def __init__(self, source: str, names: Sequence[str]) -> None:
        self.source, self.names = source, list(names)
        self._by_key: dict[str, str] = {}
        for name in names:
            if key(name) in self._by_key:
                raise Mistake(
                    f"{source} has two columns called {quoted(name)} (letter case and spaces do "
                    f"not count). Rename one.{self.header_hint([])}"
                )
            self._by_key[key(name)] = name

    def find(self, wanted: Sequence[str], purpose: str) -> list[str]:
        """Return the table's own spelling of each name."""
        if missing := [name for name in wanted if key(name) not in self._by_key]:
            others = set(self._by_key) - {key(name) for name in wanted}
            close = difflib.get_close_matches(key(missing[0]), others, n=1)
            raise Mistake(
                f"{self.source} has no column {some(missing)}, which {purpose}. Its columns are "
                f"{some(self.names, 20)}."
                + (f" Did you mean {quoted(self._by_key[close[0]])}?" if close else "")
                + self.header_hint(missing)
            )
        return [self._by_key[key(name)] for name in wanted]

    def header_hint(self, missing: Sequence[str]) -> str:
        """Return a sentence on the option that could mend a header that seems wrong, or ""."""
        return ""

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        """Yield these columns of every row, in order."""
