"""From the TABLE argument to a table."""

from __future__ import annotations

import glob
import itertools
import os
import re
from pathlib import Path

from dstack.cli.console import Mistake
from dstack.cli.options import Dialect
from dstack.cli.tables.table import Table
from dstack.cli.tables.text import TextTable

PARQUET = (".parquet", ".parq", ".pq")
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def open_table(source: str, dialect: Dialect) -> Table:
    """Open a file, or a folder or glob of Parquet files."""
    path = Path(source)
    if path.exists() and not path.is_dir():
        if path.suffix.lower() in SPREADSHEETS:
            raise Mistake(f"{source} is a spreadsheet. Save the sheet as CSV, and name that file.")
        if path.suffix.lower() not in PARQUET:
            return TextTable(path, dialect)
        root, files = path.parent, [path]
    elif path.is_dir():
        root, files = path, list(path.rglob("*"))
    else:
        root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
        files = [Path(name) for name in glob.glob(source, recursive=True)]
        if not files:
            raise Mistake(f"There is no file {source}. Check the name and the folder.")
    names = sorted((os.path.abspath(f) for f in files if _is_part(f, root, path)), key=_natural)
    if not names:
        raise Mistake(f"{source} holds no .parquet file. Several CSV files must be joined first.")

    from dstack.cli.tables.parquet import ParquetTable

    return ParquetTable(source, names, os.path.abspath(root))


def _is_part(file: Path, root: Path, given: Path) -> bool:
    """Whether a file holds rows. Writers hide logs and unfinished work under "." and "_"."""
    *folders, name = file.relative_to(root).parts
    asked_for = given != root and given.name.startswith((".", "_"))
    hidden = any(
        part.startswith((".", "_")) for part in (folders if asked_for else [*folders, name])
    )
    return file.suffix.lower() in PARQUET and file.is_file() and not hidden


def _natural(name: str) -> list[str]:
    """Put part.2 before part.10, which is the order of their rows."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
