"""CSV and TSV files. Every cell stays text, and a row of the wrong width is never guessed at."""

from __future__ import annotations

import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
from fsspec.utils import infer_compression

from dstack.cli.console import Mistake, note
from dstack.cli.tables.delimited import (
    LINE_END,
    Block,
    Grammar,
    WrongWidth,
    count_lines,
    filled,
    unguard_formulas,
)
from dstack.cli.tables.table import (
    HEAD_ROWS,
    Dialect,
    Table,
    batch_rows,
    best_header,
    names_found,
    rebatched,
)
from dstack.data.cells import TEXT
from dstack.data.messages import count, quoted, warn

BLOCK_CHARACTERS = 1 << 21

_SEPARATORS = ",;\t|"
_MAX_RECORD = 1 << 22
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]', re.IGNORECASE)  # as Excel reads it


class TextTable(Table):
    """A delimited file. Its rows are read once, so it may be a pipe."""

    sep: str
    _joined = False

    def __init__(self, path: Path, dialect: Dialect, wanted: Sequence[str]) -> None:
        self.source, self._blocks, text = str(path), _blocks(path, dialect.encoding), ""
        while count_lines(text) <= dialect.skip + HEAD_ROWS and (block := next(self._blocks, "")):
            text += block
        ends = itertools.islice(re.finditer(LINE_END, text), dialect.skip + HEAD_ROWS)
        starts = [0, *(end.end() for end in ends)]
        declared = _SEP_LINE.match(text)
        skip = max(dialect.skip, bool(declared))
        head = {i: at for i, at in enumerate(starts) if i >= skip and _line(text, at).strip()}
        if not head:
            raise Mistake(f"{path} is empty{' after --skip' if dialect.skip else ''}.")
        if "\0" in _line(text, min(head.values())):
            raise Mistake(
                f"{path} is not {dialect.encoding} text. Give its encoding, such as --encoding "
                "utf-16-le, or save it as CSV or Parquet."
            )
        separators = dialect.sep or (declared[1] if declared else _SEPARATORS)
        self.sep, line = _find_header(text, head, separators, wanted)
        # Where the header has a space after its separators, those spaces belong to no value.
        self._grammar = Grammar(self.sep, spaced=f"{self.sep} " in _line(text, head[line]))
        self._line = line + 1
        if not (record := self._grammar.record(text, head[line])):
            raise self._stray_quote()
        header, end = record
        self._line += count_lines(text[head[line] : end])
        self._blocks = itertools.chain([text[end:]], self._blocks)
        header = unguard_formulas(pa.array(header, pa.string())).to_pylist()
        super().__init__(self.source, [path], header, line + 1, titled=line > min(head))

    def is_larger_than(self, size: int) -> bool:
        if not (path := self.files[0]).is_file() or infer_compression(path.name.lower()) is None:
            return path.stat().st_size > size
        # No format's own record of its size can be trusted, and gzip's ends at 4 GB.
        with _opened(path, "rb") as file:
            while size >= 0 and (chunk := file.read(1 << 20)):
                size -= len(chunk)
        return size < 0

    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        for batch in rebatched(self._tables(names), len(self.header)):
            cells = batch.drop_columns([""]).to_pandas(types_mapper=lambda _: TEXT)
            yield cells.set_axis(pd.Index(batch[""].to_numpy(), name="line"))

    def _tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the named cells of each block, and their line numbers in a column with no name.

        A row of empty cells is held back until a filled one follows: at the end it is no row.
        """
        places = {name: i for i, name in enumerate(self.header)}
        held: list[range] = []
        skipped = 0
        for rows in self._rows():
            self._check_nameless(rows)
            skipped += rows.blank_lines
            kept = int(np.flatnonzero(filled(rows.columns)).max(initial=-1)) + 1
            if kept:
                yield from _empty_rows(held, names)
                cells = {n: unguard_formulas(rows.columns[places[n]], self.literal) for n in names}
                yield pa.table({"": rows.lines, **cells}).slice(0, kept)
                held = []
            if empty := len(rows.lines) - kept:
                held.append(range(rows.lines[kept], rows.lines[kept] + empty))
        if skipped := skipped + sum(map(len, held)):
            note(f"Skipped {count(skipped, 'empty line')} in {self.source}.")

    def _rows(self) -> Iterator[Block]:
        """Yield the rows of each block. A quoted cell may run on into the next."""
        least = max((i + 1 for i, name in enumerate(self.header) if name), default=1)
        rest = ""
        for block in self._blocks:
            block = rest + block
            end = self._grammar.whole_records(block)
            try:
                rows = self._grammar.split(block[:end], len(self.header), least)
            except WrongWidth as record:
                raise self._wrong_width(record) from None
            self._warn_of_joined_rows(block, rows)
            yield rows._replace(lines=rows.lines + self._line)
            self._line += rows.line_count
            rest = block[end:]
            if rest and (len(rest) > _MAX_RECORD or not self._grammar.is_unfinished(rest)):
                break
        if rest:
            raise self._stray_quote()

    def _warn_of_joined_rows(self, block: str, rows: Block) -> None:
        """Two stray quotes in one column, such as ditto marks, make one cell of several rows."""
        if (
            self._joined
            or len(self.header) < 3
            or len(rows.lines) + rows.blank_lines == rows.line_count
        ):
            return
        lines = re.split(LINE_END, block)
        for start, end in itertools.pairwise([*rows.lines, rows.line_count]):
            record = [line for line in lines[start:end] if line.strip()]
            if len(record) > 1 and {line.count(self.sep) + 1 for line in record} == {
                len(self.header)
            }:
                self._joined = True
                warn(
                    f"Line {self._line + start} of {self.source} opens a quotation mark that makes "
                    f"one row of {len(record):,} lines, though each looks like a row. If they are "
                    "rows, fix the quotation marks."
                )
                return

    def _check_nameless(self, rows: Block) -> None:
        for i in self.nameless:
            if (found := filled([rows.columns[i]])).any():
                row = int(found.argmax())
                raise self.needs_name(i, f"line {rows.lines[row]}", rows.columns[i][row])

    def _stray_quote(self) -> Mistake:
        return Mistake(
            f"Line {self._line} of {self.source} has a quotation mark that is not closed, or is "
            f"closed before its field ends at {self.sep!r}. Fix it, or give the separator with "
            "--sep."
        )

    def _wrong_width(self, record: WrongWidth) -> Mistake:
        line = self._line + record.line
        return Mistake(
            f"Line {line} of {self.source} has {count(record.fields, 'field')} and the header has "
            f"{len(self.header)}, split at {self.sep!r}. The line starts {quoted(record.text)}."
            " Fix or delete it; a value that contains the separator needs quotation marks."
            + (self.header_hint() if line <= HEAD_ROWS else "")
        )

    def header_hint(self) -> str:
        return " Give the separator with --sep." if len(self.header) == 1 else super().header_hint()


def _find_header(
    text: str, head: dict[int, int], separators: str, wanted: Sequence[str]
) -> tuple[str, int]:
    """Return the separator and the header's line, given where each of the first lines starts."""
    ranked = []
    for sep in separators:
        grammar = Grammar(sep, spaced=True)
        rows = [
            record[0] if (record := grammar.record(text, at)) else _line(text, at).split(sep)
            for at in head.values()
        ]
        i = best_header(rows, wanted)
        width = len(rows[i])
        fits_next = all(len(row) == width for row in rows[i + 1 : i + 2])
        rank = names_found(rows[i], wanted), width > 1, fits_next and width > 1, -i, width
        ranked.append((rank, sep, list(head)[i]))
    return max(ranked, key=lambda each: each[0])[1:]


def _line(text: str, start: int) -> str:
    found = re.compile(r"[\r\n]").search(text, start)
    return text[start : found.start() if found else None]


def _empty_rows(runs: list[range], names: Sequence[str]) -> Iterator[pa.Table]:
    size = batch_rows(len(names))
    for lines in (run[at : at + size] for run in runs for at in range(0, len(run), size)):
        cells = pa.repeat(pa.scalar("", pa.large_string()), len(lines))
        yield pa.table({"": np.array(lines), **dict.fromkeys(names, cells)})


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's text in blocks of whole lines."""
    try:
        with _opened(path, "rt", encoding=encoding, newline="") as file:
            block = file.read(1).removeprefix("\ufeff")
            while block := block + file.read(BLOCK_CHARACTERS):
                begun = len(block) - 1 - max(block.rfind("\n"), block.rfind("\r"))
                if begun + len(line := file.readline(_MAX_RECORD)) >= _MAX_RECORD:
                    raise Mistake(f"{path} has a line of over 4 MB, so it is not a table.")
                yield block + line
                block = ""
    except UnicodeError as error:
        raise Mistake(
            f"{path} is not {encoding} text. Give its encoding with --encoding: files from "
            "Windows are often cp1252, or utf-16. If it is compressed or a workbook, its name "
            "must end in .gz, .bz2, .xz, .zip or .xlsx."
        ) from error
    except LookupError as error:
        raise Mistake(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from error


@contextmanager
def _opened(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a file, unpacked if its name says that it is compressed."""
    compression = infer_compression(path.name.lower())
    try:
        if compression == "zip":
            _check_one_member(path)
        # fsspec seeks, which a pipe cannot.
        unpack = partial(fsspec.filesystem("file").open, compression=compression)
        with (open if compression is None else unpack)(path.absolute(), mode, **options) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise Mistake(f"{path} cannot be read, or is damaged: {error}") from error


def _check_one_member(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise Mistake(f"{path} holds {count(len(members), 'file')}. Unpack it, and name one table.")
