"""The grammar of delimited text, and blocks of it split into columns with their line numbers.

Arrow splits the rows. It accepts any stray quotation mark, and would join two rows or cut a cell
silently, so it is given only text that `Grammar` has matched.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

LINE_END = r"\r\n|\r|\n"

_OPEN_QUOTE = r'"[^"]*(?:""[^"]*)*'
_FORMULA = r"(?:\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^'* *[+-](?:[\d.,]*\d[\d.,]*(?:[eE][+-]?\d+)?%?)? *$"
_STAND_IN = "\x1f"  # for a separator that is not ASCII, which Arrow does not take


class Block(NamedTuple):
    """The rows of a block. Blank lines are not among them."""

    lines: np.ndarray
    """The line in which each row starts, counted from 0 in the block."""
    columns: list[pa.Array]
    line_count: int
    blank_lines: int


class WrongWidth(Exception):
    """A record that has other than the header's number of fields."""

    def __init__(self, line: int, fields: int, text: str) -> None:
        self.line, self.fields, self.text = line, fields, text


@dataclass(frozen=True)
class Grammar:
    """A cell is quoted whole, with its own quotation marks doubled, or does not start with one."""

    sep: str
    spaced: bool = False
    """Whether the spaces before a cell are no part of it."""

    @cached_property
    def _cell(self) -> str:
        """Python and Arrow read this pattern alike. Its one group is the cell."""
        ends, space = rf"{self._sep}\r\n", " " * self.spaced
        return rf'{" *" * self.spaced}({_OPEN_QUOTE}"|[^"{space}{ends}][^{ends}]*|)'

    @property
    def _sep(self) -> str:
        return rf"\x{ord(self.sep):02x}" if self.sep.isascii() else self.sep

    @cached_property
    def _record(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self._cell}{self._sep})*+{self._cell}(?:{LINE_END}|\Z)")

    def record(self, text: str, start: int) -> tuple[list[str], int] | None:
        """Return the cells of the record at `start`, and its end; None if it has a stray quote."""
        if not (found := self._record.match(text, start)):
            return None
        cells = re.findall(self._cell + self._sep, found[0].rstrip("\r\n") + self.sep)
        return [c[1:-1].replace('""', '"') if c.startswith('"') else c for c in cells], found.end()

    def whole_records(self, block: str) -> int:
        """Return the length of the records that come before any stray or unclosed quote."""
        pattern = rf"\A(?:{self._cell}[{self._sep}\r\n])*{self._cell}\z"
        if '"' not in block or pc.match_substring_regex(_scalar(block), pattern).as_py():
            return len(block)
        end = 0
        while end < len(block) and (found := self._record.match(block, end)):
            end = found.end()
        return end

    def is_unfinished(self, text: str) -> bool:
        """Whether text is the start of one record, and ends inside a quoted cell."""
        pattern = rf"(?:{self._cell}{self._sep})*+{' *' * self.spaced}{_OPEN_QUOTE}"
        return re.fullmatch(pattern, text) is not None

    def split(self, block: str, width: int, least: int) -> Block:
        """Split whole records into `width` columns. One of `least` fields or more is filled up."""
        quotes, line_count = '"' in block, count_lines(block)
        if self.spaced and (quotes or self.sep == " "):
            pattern = rf"{self._cell}([{self._sep}\r\n]|\z)"
            block = pc.replace_substring_regex(_scalar(block), pattern, r"\1\2").as_py()
        odd: list[Any] = []
        table = self._parse(block, width, lambda row: odd.append(row) or "skip")  # type: ignore[func-returns-value]
        if len(table) == line_count and width > 1:
            lines, blank_lines = np.arange(line_count), 0
        else:
            table, lines, blank_lines = self._place(block, table, odd, least)
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        if self.spaced and not quotes:
            columns = [pc.ascii_ltrim(column, " ") for column in columns]
        if not self.sep.isascii():
            columns = [pc.replace_substring(column, _STAND_IN, self.sep) for column in columns]
        return Block(lines, columns, line_count, blank_lines)

    def _parse(self, block: str, width: int, on_odd: Callable[[Any], str] | None) -> pa.Table:
        sep, names = self.sep, [str(i) for i in range(width)]
        if not sep.isascii():
            block, sep = block.replace(sep, _STAND_IN), _STAND_IN
        data = f"\n{block}".encode()  # Arrow would drop a byte-order mark at the very start.
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=sep, newlines_in_values='"' in block, invalid_row_handler=on_odd
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        )

    def _place(
        self, block: str, table: pa.Table, odd: list[Any], least: int
    ) -> tuple[pa.Table, np.ndarray, int]:
        """Find each record's line, and put back those of the `odd` ones that are only short.

        Arrow numbers records from 1, and does not count empty lines.
        """
        width, texts = table.num_columns, [row.text.replace(_STAND_IN, self.sep) for row in odd]
        places = np.array([row.number - 1 for row in odd], int)
        even = np.delete(np.arange(len(table) + len(odd)), places)
        heights = np.ones(len(even) + len(odd), int)
        if '"' in block:
            for cells, at in [
                *((c, even) for c in table.columns),
                (pa.array(texts, "utf8"), places),
            ]:
                heights[at] += np.asarray(pc.count_substring_regex(cells, r"[\r\n]+"))
        physical = pc.split_pattern_regex(pa.array([block], pa.large_string()), LINE_END).values
        lines = np.flatnonzero(pc.binary_length(physical))[np.cumsum(heights) - heights]
        if width == 1:  # With more columns, a line of spaces is among the odd records.
            table = table.filter(kept := filled([physical.take(lines[even])]))
            even = even[kept]
        short, padded = [], []
        for row, text, at in zip(odd, texts, places, strict=True):
            if not text.replace(self.sep, "").replace('""', "").strip():
                continue
            if not least <= row.actual_columns < width:
                raise WrongWidth(lines[at], row.actual_columns, text)
            short.append(at)
            padded.append(text + self.sep * (width - row.actual_columns))
        if short:
            table = pa.concat_tables([table, self._parse("\n".join(padded), width, None)])
            even = np.concatenate([even, short])
            table, even = table.take(even.argsort()), np.sort(even)
        empty_lines = count_lines(block) - int(heights.sum())
        return table, lines[even], empty_lines + len(heights) - len(even)


def count_lines(text: str) -> int:
    """Return the number of lines, the last of which need not have an end."""
    ends = text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
    return ends + (bool(text) and not text.endswith(("\n", "\r")))


def filled(columns: list[pa.Array]) -> np.ndarray:
    """Return whether each row has anything but spaces in any of the columns."""
    found = np.zeros(len(columns[0]), bool)
    for column in columns:
        found |= np.asarray(pc.binary_length(pc.utf8_trim_whitespace(column))) > 0
        if found.all():
            break
    return found


def guard_formulas(text: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Such text that has apostrophes already gets one more, so that `unguard_formulas` can undo it.
    """
    guarded = pc.utf8_replace_slice(text, 0, 0, "'")
    return pc.if_else(_is_formula(text, "'*"), guarded, text)


def unguard_formulas(text: pa.Array, literal: Collection[str] = ()) -> pa.Array:
    """Take off the apostrophe that `guard_formulas` puts on, except from the `literal` cells."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    guarded = pc.and_not(_is_formula(text, "'+"), pc.is_in(text, pa.array(literal, text.type)))
    return pc.if_else(guarded, pc.utf8_slice_codeunits(text, 1), text)


def _is_formula(text: pa.Array, apostrophes: str) -> pa.Array:
    starts = pc.match_substring_regex(text, f"^{apostrophes}{_FORMULA}")
    return pc.and_not(starts, pc.match_substring_regex(text, _SIGNED_NUMBER))


def _scalar(block: str) -> pa.Scalar:
    return pa.scalar(block, pa.large_string())
