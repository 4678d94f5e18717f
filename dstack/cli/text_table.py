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
import pandas as pd
import pyarrow as pa
from fsspec.utils import infer_compression

from dstack.cli.console import Mistake, count, note, quoted
from dstack.cli.options import Dialect
from dstack.cli.table import Table, batch_rows
from dstack.cli.text import TEXT, key

_SEPARATORS = ",;\t|"
_HEAD_LINES = 50
_MAX_LINE = 1 << 22


class TextTable(Table):
    """A delimited file. It is read once, so it may be a pipe."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.source = str(path)
        lines = self._lines(path, dialect.encoding)
        self._head = list(itertools.islice(lines, dialect.skip + _HEAD_LINES))
        start = next((i for i, x in enumerate(self._head) if i >= dialect.skip and x.strip()), None)
        if start is None:
            raise Mistake(f"{path} is empty{' after --skip' if dialect.skip else ''}.")
        if "\0" in self._head[start]:
            raise Mistake(
                f"{path} is not {dialect.encoding} text. Give its encoding, such as --encoding "
                "utf-16-le, or save it as CSV or Parquet."
            )
        self._start = start
        self.sep = dialect.sep or max(_SEPARATORS, key=lambda s: len(_split(self._head[start], s)))
        # Where the header has a space after its separators, those spaces belong to no value.
        spaced = f"{self.sep} " in self._head[start]
        self._records = self._parse(itertools.chain(self._head[start:], lines), spaced)
        _, header = next(self._records)
        self._header = [" ".join(name.split()) for name in header]
        super().__init__(self.source, [name for name in self._header if name])

    def _lines(self, path: Path, encoding: str) -> Iterator[str]:
        compression = infer_compression(path.name.lower())
        try:
            if compression == "zip":
                _check_one_member(path)
            # fsspec seeks, which a pipe cannot.
            unpack = partial(fsspec.filesystem("file").open, compression=compression)
            opener = open if compression is None else unpack
            with opener(path.absolute(), "rt", encoding=encoding, newline="") as file:
                line = file.readline(_MAX_LINE).removeprefix("\ufeff")
                while line:
                    if len(line) >= _MAX_LINE - 1:
                        raise Mistake(f"{path} has a line of over 4 MB, so it is not a table.")
                    yield line
                    line = file.readline(_MAX_LINE)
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

    def _parse(self, lines: Iterator[str], spaced: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield each record, with the number of the line where it starts."""
        reader = csv.reader(lines, delimiter=str(self.sep), strict=True, skipinitialspace=spaced)
        line = self._start + 1
        try:
            for fields in reader:
                yield line, fields
                line = self._start + reader.line_num + 1
        except csv.Error as error:
            raise Mistake(
                f"Line {line} of {self.source} cannot be read ({error}). Look for a quotation "
                "mark that is not closed, or give the separator with --sep."
            ) from error

    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        rows = self._rows()
        size = batch_rows(len(self._header))
        while batch := list(itertools.islice(rows, size)):
            lines, records = zip(*batch, strict=True)
            columns = dict(zip(self._header, zip(*records, strict=True), strict=True))
            frame = pa.table({name: pa.array(columns[name], pa.string()) for name in names})
            yield frame.to_pandas(types_mapper=lambda _: TEXT).set_axis(
                pd.Index(lines, name="line")
            )

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, empty = len(self._header), 0
        # A nameless first column is the row labels that pandas and R write.
        nameless = [i for i, name in enumerate(self._header) if i and not name]
        for line, fields in self._records:
            if not "".join(fields).strip():
                empty += 1
                continue
            if len(fields) != width:
                fields = self._to_width(line, fields)
            for i in nameless:
                if fields[i].strip():
                    raise Mistake(
                        f"Column {i + 1} of {self.source} has no name, but line {line} has "
                        f"{quoted(fields[i])} in it. Name it.{self.header_hint([])}"
                    )
            yield line, fields
        if empty:
            note(f"Skipped {count(empty, 'empty line')} in {self.source}.")

    def _to_width(self, line: int, fields: list[str]) -> list[str]:
        """Fill a row that lacks only the header's trailing separators."""
        width = len(self._header)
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
