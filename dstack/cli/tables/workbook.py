"""A sheet of an .xlsx workbook, read and written. Its numbers and dates never pass through text."""

from __future__ import annotations

import datetime
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from dstack.cli.console import Mistake, note, require
from dstack.cli.tables import table
from dstack.cli.tables.table import HEAD_ROWS, Dialect, Table, batch_rows, best_header
from dstack.data.cells import key
from dstack.data.messages import quoted, some

MAX_ROWS = 1_048_575
"""The most rows of a sheet, without its header."""
_MAX_COLUMNS, _MAX_CHARACTERS, _MAX_DIGITS = 16_384, 32_767, 15
# A sheet spells these as _x000D_, since XML cannot hold them.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_SPELLED = re.compile(r"_x(00[01][0-9A-F]|FFF[EF])_")


class SheetTable(Table):
    """The first visible sheet, or the one that `--sheet` names. A formula gives its saved value."""

    def __init__(self, path: Path, dialect: Dialect, wanted: Sequence[str]) -> None:
        rows, self._sheets = _read_sheet(path, dialect.sheet)
        while rows and not rows[-1]:
            rows.pop()
        filled = [i for i, row in enumerate(rows) if row and i >= dialect.skip][:HEAD_ROWS]
        if not filled:
            raise Mistake(f"The sheet of {path} is empty.{self._sheet_hint()}")
        head = [["" if cell is None else str(cell) for cell in rows[i]] for i in filled]
        found = best_header(head, wanted)
        start = filled[found] + 1
        self._rows, self._index = rows[start:], pd.RangeIndex(start + 1, len(rows) + 1, name="row")
        header = head[found] + [""] * (max(map(len, self._rows), default=0) - len(head[found]))
        super().__init__(str(path), [path], header, start, titled=found > 0)
        for number, row in enumerate(self._rows, start + 1):
            for i in self.nameless:
                if i < len(row) and row[i] is not None:
                    raise self.needs_name(i, f"row {number}", row[i])

    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        places = {name: self.header.index(name) for name in names}
        columns = {
            name: _column([row[i] if i < len(row) else None for row in self._rows], self._index)
            for name, i in places.items()
        }
        cells, size = pd.DataFrame(columns), batch_rows(len(names))
        for start in range(0, len(cells), size):
            yield cells.iloc[start : start + size]

    def header_hint(self) -> str:
        return self._sheet_hint() or super().header_hint()

    def _sheet_hint(self) -> str:
        return f" --sheet chooses from {some(self._sheets, 20)}." * (len(self._sheets) > 1)


def _read_sheet(path: Path, name: str | None) -> tuple[list[list[Any]], list[str]]:
    """Return a sheet's rows without their empty ends, and the names of all the sheets."""
    require("openpyxl")
    import openpyxl

    too_large = Mistake(
        f"{path} is over the limit for a workbook: {table.MAX_TEXT_BYTES >> 30} GB unpacked, or "
        f"{table.MAX_CELLS:,} cells. Convert it to Parquet, which has no limit."
    )
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > table.MAX_TEXT_BYTES:
                raise too_large
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and other things that we skip
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheet, rows, cells = _choose(book.worksheets, name, path), [], 0
            sheet.reset_dimensions()  # Some programs state a size that leaves out rows.
            for row in sheet.iter_rows(values_only=True):
                rows.append(_trimmed(row))
                if (cells := cells + len(rows[-1])) > table.MAX_CELLS or len(rows) > MAX_ROWS + 1:
                    raise too_large
            titles = [each.title for each in book.worksheets]
    except (Mistake, MemoryError):
        raise
    except Exception as error:  # Damage gives the errors of zip, of XML or of openpyxl's own code.
        raise Mistake(
            f"{path} is damaged, has a password, or is not an .xlsx workbook ({error}). Save it "
            "again as .xlsx or CSV."
        ) from error
    if name is None and len(titles) > 1:
        note(f"Reading the sheet {quoted(sheet.title)} of {path}. --sheet names another.")
    return rows, titles


def _choose(sheets: list[Any], name: str | None, path: Path) -> Any:
    if name is None:
        return next((sheet for sheet in sheets if sheet.sheet_state == "visible"), sheets[0])
    by_number = {str(n): sheet for n, sheet in enumerate(sheets, 1)}
    if key(name) not in (known := by_number | {key(sheet.title): sheet for sheet in sheets}):
        raise Mistake(
            f"{path} has no sheet {quoted(name)}. It has {some((s.title for s in sheets), 20)}."
        )
    return known[key(name)]


def _trimmed(row: Sequence[Any]) -> list[Any]:
    cells = [_read_text(cell) if isinstance(cell, str) else cell for cell in row]
    while cells and cells[-1] is None:
        cells.pop()
    return cells


def _read_text(text: str) -> str | None:
    return _SPELLED.sub(lambda found: chr(int(found[1], 16)), text) if text.strip() else None


def _column(values: list[Any], index: pd.Index) -> pd.Series:
    """Return cells of one type as Parquet's would be, and any others as they are."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 or kinds == {int, float}:
        try:
            array = pa.array(values, None if kinds else pa.string())
            return pd.Series(pd.arrays.ArrowExtensionArray(array), index)
        except (pa.ArrowException, OverflowError):  # whole numbers that no one type holds exactly
            pass
    return pd.Series(values, index, object)


def check_fits_sheet(rows: int, columns: int) -> None:
    """Refuse a table that is larger than a sheet."""
    if rows > MAX_ROWS or columns > _MAX_COLUMNS:
        raise Mistake(
            f"A sheet holds at most {MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns, and there "
            "are more. Write a .csv or .parquet file."
        )


def write_sheet(batches: Iterable[pd.DataFrame], file: IO[bytes]) -> int:
    """Write a workbook in which text is text and never a formula; return the number of rows."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    # Writing is slow, so all is checked before any is written.
    held, rows = [], 0
    for batch in batches:
        check_fits_sheet(rows := rows + len(batch), batch.shape[1])
        held.append(batch)
    for batch in held:
        for name, cells in batch.select_dtypes(exclude="number").items():
            if any(len(str(_sheet_value(cell))) > _MAX_CHARACTERS for cell in cells):
                raise Mistake(
                    f"Column {quoted(name)} has a text of over {_MAX_CHARACTERS:,} characters, "
                    "which a sheet cannot hold. Write a .csv or .parquet file."
                )

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    sheet.freeze_panes = "A2"

    def cell(given: Any) -> Any:
        if not isinstance(value := _sheet_value(given), str):
            return value
        text = WriteOnlyCell(sheet, value)
        # The prefix keeps it text when the user edits the cell.
        text.data_type, text.quotePrefix = "s", value.startswith(("=", "+", "-", "@"))
        return text

    sheet.append([cell(name) for name in held[0].columns])
    for batch in held:
        for row in batch.astype(object).itertuples(index=False):
            sheet.append([cell(value) for value in row])
    book.save(file)
    return rows


def _sheet_value(value: Any) -> Any:
    """Return a value that a sheet holds exactly, or else its text."""
    if pd.isna(value) is True or (isinstance(value, str) and not value):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        exact = getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    elif isinstance(value, float):
        exact = math.isfinite(value)
    else:
        exact = isinstance(value, int) and abs(value) < 10**_MAX_DIGITS
    return value if exact else _UNWRITABLE.sub(lambda c: f"_x{ord(c[0]):04X}_", str(value))
