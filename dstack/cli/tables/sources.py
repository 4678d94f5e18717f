"""From the TABLE argument to a table."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dstack.cli.console import Mistake
from dstack.cli.tables.table import Dialect, Table
from dstack.cli.tables.text import TextTable
from dstack.cli.tables.workbook import SheetTable
from dstack.data.messages import count, some, warn

PARQUET = (".parquet", ".parq", ".pq")
WORKBOOKS = (".xlsx", ".xlsm")
SPREADSHEETS = (*WORKBOOKS, ".xls", ".xlsb", ".ods", ".numbers")

_MAGIC = b"PAR1"  # A Parquet file starts and ends with this.


def open_table(source: str, dialect: Dialect, wanted: Sequence[str]) -> Table:
    """Open a file, or a folder or glob of Parquet files. The header has the `wanted` names."""
    path, suffix = Path(source), Path(source).suffix.lower()
    one_file = path.exists() and not path.is_dir()
    if one_file and suffix in WORKBOOKS:
        return SheetTable(path, dialect, wanted)
    if one_file and suffix in SPREADSHEETS:
        raise Mistake(f"{source} is a {suffix} spreadsheet. Save it as .xlsx, or a sheet as CSV.")
    if not path.exists() and not glob.glob(source, recursive=True):
        raise Mistake(f"There is no file {source}. Check the name and the folder.")
    if dialect.sheet is not None:
        raise Mistake(f"{source} is not an .xlsx file, so it has no sheets. Leave out --sheet.")
    if one_file and not _is_parquet(path):
        return TextTable(path, dialect, wanted)
    if not (parts := parquet_parts(source)):
        raise Mistake(f"{source} holds no Parquet file. Several CSV files must be joined first.")
    if others := sorted(set(_files(source)) - set(parts)):
        warn(
            f"Skipped {count(len(others), 'file')} of {source} that Parquet did not write: "
            f"{some((file.name for file in others), 3)}."
        )

    from dstack.cli.tables.parquet import ParquetTable

    # Arrow compares the root with paths that have forward slashes, on Windows too.
    root, *files = (Path(os.path.abspath(each)).as_posix() for each in (_root(source), *parts))
    return ParquetTable(source, files, root)


def parquet_parts(source: str) -> list[Path]:
    """Return the Parquet files that a file's name, a folder or a glob stands for, in order."""
    return sorted(filter(_is_parquet, _files(source)), key=_natural)


def would_join(file: Path, source: str) -> bool:
    """Whether a new file would be read as a part of a folder or a glob from then on."""
    root, file, given = _root(source), file.resolve(), Path(source)
    if given.is_file() or not _named_parquet(file) or not file.is_relative_to(root.resolve()):
        return False
    file = root / file.relative_to(root.resolve())
    deep = "**" in given.parts or len(file.parts) == len(given.parts)
    matches = deep and fnmatch.fnmatch(str(file), str(given).replace(f"**{os.sep}", "*"))
    return (given.is_dir() or matches) and not _is_hidden(file, root, given)


def _root(source: str) -> Path:
    """Return the folder below which folders such as `year=2024` are columns."""
    if (path := Path(source)).exists():
        return path if path.is_dir() else path.parent
    return Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))


def _files(source: str) -> list[Path]:
    path, root = Path(source), _root(source)
    if path.exists() and not path.is_dir():
        return [path]
    pattern = os.path.join(glob.escape(source), "**") if path.is_dir() else source
    files = map(Path, glob.glob(pattern, recursive=True))
    # Links can lead to one file by two ways, and its rows must count once.
    once = {f.resolve(): f for f in files if f.is_file() and not _is_hidden(f, root, path)}
    return list(once.values())


def _is_hidden(file: Path, root: Path, given: Path) -> bool:
    """Writers hide logs and unfinished work under "." and "_". `_shop=7` is a column, though."""
    *folders, name = file.relative_to(root).parts
    asked_for = given != root and given.name.startswith((".", "_"))
    parts = [folder for folder in folders if "=" not in folder] + [name] * (not asked_for)
    return any(part.startswith((".", "_")) for part in parts)


def _is_parquet(file: Path) -> bool:
    """Whether a file is Parquet, or is named so and must be reported as damaged."""
    if _named_parquet(file):
        return True
    if not file.is_file() or file.stat().st_size < 2 * len(_MAGIC):
        return False
    with file.open("rb") as opened:
        start = opened.read(len(_MAGIC))
        opened.seek(-len(_MAGIC), os.SEEK_END)
        return start == opened.read() == _MAGIC


def _named_parquet(file: Path) -> bool:
    name = re.sub(r"\.(gzip|gz|snappy|zstd|zst|brotli|br|lz4)$", "", file.name.lower())
    return name.endswith(PARQUET)


def _natural(file: Path) -> list[str]:
    """Put part.2 before part.10, which is the order of their rows."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]
