"""CSV and TSV files. Every cell stays text, and a row of the wrong width is never guessed at."""

from __future__ import annotations

import csv
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
from fsspec.utils import infer_compression

from dstack.cli.console import Mistake, note
from dstack.cli.options import Dialect
from dstack.cli.tables.records import Rows, filled, lines_of, split_block
from dstack.cli.tables.table import Table, rebatched
from dstack.data.cells import TEXT, key
from dstack.data.messages import count, quoted

BLOCK_CHARACTERS = 1 << 21

_SEPARATORS = ",;\t|"
_HEAD_LINES = 50
_MAX_LINE = 1 << 22
_LINES_OF_A_CELL = 100


class TextTable(Table):
    """A delimited file. It is read once, so it may be a pipe."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.source = str(path)
        self._blocks = _blocks(path, dialect.encoding)
        self._block = lines_of("")
        self._head = list(itertools.islice(self._lines(), dialect.skip + _HEAD_LINES))
        start = next((i for i, x in enumerate(self._head) if i >= dialect.skip and x.strip()), None)
        if start is None:
            raise Mistake(f"{path} is empty{' after --skip' if dialect.skip else ''}.")
        if "\0" in self._head[start]:
            raise Mistake(
                f"{path} is not {dialect.encoding} text. Give its encoding, such as --encoding "
                "utf-16-le, or save it as CSV or Parquet."
            )
        self._start, self._line = start, start + 1
        self.sep = dialect.sep or max(_SEPARATORS, key=lambda s: len(_split(self._head[start], s)))
        # Where the header has a space after its separators, those spaces belong to no value.
        self._spaced = f"{self.sep} " in self._head[start]
        self._block = lines_of("".join(self._head[start:]) + self._block.read())
        self._header = [" ".join(name.split()) for name in self._record()]
        super().__init__(self.source, [name for name in self._header if name])

    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        for batch in rebatched(self._tables(names), len(self._header)):
            cells = batch.drop_columns([""]).to_pandas(types_mapper=lambda _: TEXT)
            yield cells.set_axis(pd.Index(batch[""].to_numpy(), name="line"))

    def _tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the named cells of each block, and their line numbers in a column with no name."""
        places, empty = {name: i for i, name in enumerate(self._header)}, 0
        while block := self._block.read() or next(self._blocks, ""):
            lines, columns = self._split_block(block)
            self._check_nameless(lines, columns)
            table = pa.table({"": lines, **{name: columns[places[name]] for name in names}})
            kept = filled(columns)
            empty += int((~kept).sum())
            yield table if kept.all() else table.filter(kept)
        if empty:
            note(f"Skipped {count(empty, 'empty line')} in {self.source}.")

    def _split_block(self, block: str) -> Rows:
        width = len(self._header)
        if split := split_block(block, self._line, str(self.sep), width, self._spaced):
            rows, self._line = split
            return rows
        self._block = given = lines_of(block)
        lines, records = [], []
        while self._block is given and given.tell() < len(block):
            lines.append(self._line)
            records.append(self._to_width(lines[-1], self._record()))
        columns = [pa.array(cells, pa.large_string()) for cells in zip(*records, strict=True)]
        return np.array(lines), columns

    def _lines(self) -> Iterator[str]:
        """Yield the lines that are left in this block, and then those of the next."""
        while True:
            while line := self._block.readline():
                yield line
            if not (block := next(self._blocks, "")):
                return
            self._block = lines_of(block)

    def _record(self) -> list[str]:
        """Read one record, of however many lines."""
        reader = csv.reader(
            self._lines(), delimiter=str(self.sep), strict=True, skipinitialspace=self._spaced
        )
        try:
            fields = next(reader)
        except csv.Error as error:
            raise Mistake(
                f"Line {self._line} of {self.source} cannot be read ({error}). Look for a "
                "quotation mark that is not closed, or give the separator with --sep."
            ) from error
        self._line += reader.line_num
        return fields

    def _check_nameless(self, lines: np.ndarray, columns: list[pa.Array]) -> None:
        # A nameless first column is the row labels that pandas and R write.
        for i in (i for i, name in enumerate(self._header) if i and not name):
            if (found := filled([columns[i]])).any():
                row = int(found.argmax())
                raise Mistake(
                    f"Column {i + 1} of {self.source} has no name, but line {lines[row]} has "
                    f"{quoted(columns[i][row])} in it. Name it.{self.header_hint([])}"
                )

    def _to_width(self, line: int, fields: list[str]) -> list[str]:
        """Fill an empty row, or one that lacks only the header's trailing separators."""
        width = len(self._header)
        if len(fields) == width:
            return fields
        if not "".join(fields).strip():
            return [""] * width
        if len(fields) < width and not any(self._header[len(fields) :]):
            return fields + [""] * (width - len(fields))
        raise Mistake(
            f"Line {line} of {self.source} has {count(len(fields), 'field')} and the header has "
            f"{width}, split at {self.sep!r}. The line starts {quoted(str(self.sep).join(fields))}."
            " Mend or delete it; a value that holds the separator needs quotation marks."
            + (self.header_hint([]) if line <= len(self._head) else "")
        )

    def header_hint(self, missing: Sequence[str]) -> str:
        for (i, line), sep in itertools.product(enumerate(self._head), _SEPARATORS):
            if {*map(key, missing)} & {*map(key, _split(line, sep))}:
                if i == self._start:
                    return f" If {sep!r} separates the fields, pass --sep {sep!r}."
                return f" If the header is line {i + 1}, pass --skip {i}."
        if len(self._header) == 1:
            return " Give the separator with --sep, or skip lines above the header with --skip."
        return "" if missing else " If lines stand above the header, skip them with --skip."


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's text in blocks of whole lines, which seldom end inside a quoted cell."""
    compression = infer_compression(path.name.lower())
    try:
        if compression == "zip":
            _check_one_member(path)
        # fsspec seeks, which a pipe cannot.
        unpack = partial(fsspec.filesystem("file").open, compression=compression)
        opener = open if compression is None else unpack
        with opener(path.absolute(), "rt", encoding=encoding, newline="") as file:
            block = file.read(1).removeprefix("\ufeff")
            while block := block + file.read(BLOCK_CHARACTERS):
                parts, quotes = [block], block.count('"') if '"' in block else 0
                begun = len(block) - 1 - max(block.rfind("\n"), block.rfind("\r"))
                while len(parts) == 1 or (quotes % 2 and len(parts) < _LINES_OF_A_CELL):
                    parts.append(line := file.readline(_MAX_LINE))
                    quotes += line.count('"')
                    if len(line) + begun * (len(parts) == 2) >= _MAX_LINE - 1:
                        raise Mistake(f"{path} has a line of over 4 MB, so it is not a table.")
                yield "".join(parts)
                block = ""
    except UnicodeError as error:
        raise Mistake(
            f"{path} is not {encoding} text. Give its encoding with --encoding: files from "
            "Windows are often cp1252, or utf-16. If it is compressed or Parquet, its name "
            "must end in .gz, .bz2, .xz, .zip or .parquet."
        ) from error
    except LookupError as error:
        raise Mistake(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise Mistake(f"{path} cannot be read, or is damaged: {error}") from error


def _split(line: str, sep: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=sep), [])
    except csv.Error:
        return []


def _check_one_member(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise Mistake(f"{path} holds {count(len(members), 'file')}. Unpack it, and name one table.")
