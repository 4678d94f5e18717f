"""Split blocks of delimited text into columns of cells, each row with its line number.

Arrow splits a block at once. It is lenient about quotation marks and cannot say in which line a
fault is, so it gets only blocks that it is known to read as the `csv` module does. That module
reads the rest, a record at a time.
"""

from __future__ import annotations

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

Rows = tuple[np.ndarray, list[pa.Array]]
"""The line in which each row starts, and the cells of each column."""


def split_block(
    block: str, line: int, sep: str, width: int, spaced: bool
) -> tuple[Rows, int] | None:
    """Split whole lines, the first being number `line`; return the rows and the next line's number.

    Return None unless every row has `width` cells, all of them quoted strictly or not at all.
    """
    quotes = '"' in block
    if not sep.isascii() or block.startswith("\ufeff") or (spaced and (sep == " " or quotes)):
        return None
    data = block.encode()
    if quotes and not _strictly_quoted(data, sep):
        return None
    names = [str(i) for i in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=sep, newlines_in_values=quotes, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    if any(pc.max(pc.binary_length(c)).as_py() > csv.field_size_limit() for c in columns):
        return None
    heights = np.ones(len(table), int)
    if quotes and _count_lines(block) != len(table):
        heights += sum(np.asarray(pc.count_substring_regex(c, r"\r\n|\r|\n")) for c in columns)
    if spaced:
        columns = [pc.ascii_ltrim(column, " ") for column in columns]
    ends = line + np.cumsum(heights)
    return (ends - heights, columns), int(ends[-1])


def lines_of(block: str) -> io.StringIO:
    """Return a block as a file, whose lines keep their ends."""
    return io.StringIO(block, newline="")


def filled(columns: list[pa.Array]) -> np.ndarray:
    """Return whether each row has anything but spaces in any of the columns."""
    found = np.zeros(len(columns[0]), bool)
    for column in columns:
        found |= np.asarray(pc.binary_length(pc.utf8_trim_whitespace(column))) > 0
        if found.all():
            break
    return found


def _strictly_quoted(data: bytes, sep: str) -> bool:
    ends = rf"\x{ord(sep):02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*|)'
    pattern = rf"\A(?:{cell}[{ends}])*{cell}\z"
    return bool(pc.match_substring_regex(pa.scalar(data, pa.large_binary()), pattern).as_py())


def _count_lines(block: str) -> int:
    ends = block.count("\n") + (block.count("\r") - block.count("\r\n") if "\r" in block else 0)
    return ends + (not block.endswith(("\n", "\r")))
