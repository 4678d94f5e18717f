"""What every table offers, whatever its file: column names, and rows a batch at a time."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pandas.api import types

from dstack.cli.console import Mistake
from dstack.data.cells import key
from dstack.data.messages import note, quoted, some

BATCH_CELLS = 500_000
BATCH_BYTES = 32 << 20
HEAD_ROWS = 50
"""The number of lines that are searched for the header."""
MAX_CELLS = 50_000_000
"""The most cells to hold in memory. `fit` leaves larger Parquet on disk, and refuses the rest."""
MAX_TEXT_BYTES = 1 << 30


class Dialect(NamedTuple):
    """How a table is written. None means that it is found from the file."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    skip: int = 0
    dates: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    sheet: str | None = None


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


def joined(batches: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return batches as one frame. A categorical column stays one, whatever each batch's labels."""
    frame = pd.concat(batches)
    for name, dtype in batches[0].dtypes.items():
        if dtype == "category" and frame[name].dtype != "category":
            parts = [batch[name] for batch in batches]
            frame[name] = types.union_categoricals(parts, ignore_order=True)
    return frame


def best_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """Return which of a table's first rows has the most of the `wanted` names.

    A title may have one of them too, but it has fewer cells. If no row has any, the header is
    taken to be the first row with several cells, and the error can list its names.
    """

    def rank(i: int) -> tuple[int, int]:
        found = names_found(rows[i], wanted)
        named = sum(bool(cell.strip()) for cell in rows[i][1:])  # The first may have no name.
        return found, named if found else min(named, 1)

    return max(range(len(rows)), key=rank)


def names_found(cells: Sequence[str], wanted: Sequence[str]) -> int:
    """Return how many of the `wanted` names are among the cells."""
    return len({*map(key, wanted)} & {*map(key, cells)})


class Table(ABC):
    """A table in files. A batch's index says where each row is, and its name in what unit.

    `header` has a name for each column, or "" where there is none. It is in line `header_line`,
    which is 0 if the format keeps the names apart from the rows.
    """

    sep: str | None = None
    literal: Collection[str] = ()
    """Labels that are read as they stand, though they look as if guarded against formulas."""

    def __init__(
        self,
        source: str,
        files: list[Path],
        header: Sequence[str],
        header_line: int = 0,
        *,
        titled: bool = False,
    ) -> None:
        self.source, self.files, self._header_line = source, files, header_line
        self.header = [" ".join(name.split()) if header_line else name for name in header]
        self.names = [name for name in self.header if name]
        # A nameless first column is the row labels that pandas and R write.
        self.nameless = [i for i, name in enumerate(self.header) if i and not name]
        self._by_key: dict[str, str] = {}
        for name in self.names:
            if key(name) in self._by_key:
                raise Mistake(
                    f"{source} has two columns called {quoted(name)} (letter case and spaces do "
                    f"not count). Rename one.{self.header_hint()}"
                )
            self._by_key[key(name)] = name
        if titled:
            note(f"Taking line {header_line} of {source} as the header, and skipping those above.")

    def find(self, wanted: Sequence[str], purpose: str) -> list[str]:
        """Return the table's own spelling of each name."""
        if missing := [name for name in wanted if key(name) not in self._by_key]:
            others = set(self._by_key) - {key(name) for name in wanted}
            close = difflib.get_close_matches(key(missing[0]), others, n=1)
            hint = f" Did you mean {quoted(self._by_key[close[0]])}?" if close else ""
            if len(missing) == len(wanted) and (not close or len(self.names) == 1):
                hint += self.header_hint()
            raise Mistake(
                f"{self.source} has no column {some(missing)}, which {purpose}. Its columns are "
                f"{some(self.names, 20)}.{hint}"
            )
        return [self._by_key[key(name)] for name in wanted]

    def needs_name(self, column: int, where: str, cell: object) -> Mistake:
        """Return the error for a cell in a column that has no name."""
        return Mistake(
            f"Column {column + 1} of {self.source} has no name, but {where} has {quoted(cell)} in "
            f"it. Name it.{self.header_hint()}"
        )

    def header_hint(self) -> str:
        """Return a sentence on the option that could fix a header that seems wrong, or ""."""
        if not self._header_line:
            return ""
        return (
            f" If the header is below line {self._header_line}, skip the lines above with --skip."
        )

    def is_larger_than(self, size: int) -> bool:
        """Whether the table is text of more than `size` bytes, once it is unpacked."""
        return False

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        """Yield these columns of every row, in order."""
