"""Writing predictions, a batch at a time."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
from fsspec.utils import infer_compression

from dstack import storage
from dstack.cli.console import Mistake
from dstack.cli.tables.sources import PARQUET, SPREADSHEETS

_OTHER_FORMATS = (
    ".json", ".jsonl", ".ndjson", ".xml", ".html", ".htm", ".yaml", ".yml", ".md", ".pdf",
    ".feather", ".arrow", ".ipc", ".orc", ".avro", ".h5", ".hdf5", ".npy", ".npz", ".pkl",
    ".pickle", ".db", ".sqlite", ".dta", ".sav", ".rds", ".dstack",
)  # fmt: skip
_FORMULA = r"\s*[=+\-@]|[\t\r]"
_NUMBER = r" *[+-]([\d.,]*\d[\d.,]*([eE][+-]?\d+)?%?)? *"


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path]) -> None:
    """Refuse, before any work, a file that cannot be written or that holds something we need."""
    taken = list(inputs)
    for path in filter(None, outputs):
        storage.check_writable(path)
        for other in taken:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise Mistake(f"Writing {path} would overwrite {other}. Choose another name.")
        taken.append(path)


def check_format(out: Path | None) -> None:
    """Refuse a name that promises a format which `write_table` does not write."""
    suffix = "" if out is None else out.suffix.lower()
    if suffix in (*SPREADSHEETS, *_OTHER_FORMATS) or infer_compression(f"file{suffix}"):
        raise Mistake(f"--out cannot write {suffix} files. Use .csv, .tsv or .parquet.")


def check_report_format(report: Path | None) -> None:
    """Refuse a name for the report that promises another format than HTML."""
    suffix = "" if report is None else report.suffix.lower()
    if suffix in (*SPREADSHEETS, *PARQUET, *_OTHER_FORMATS, ".csv") and "htm" not in suffix:
        raise Mistake(f"--report cannot write {suffix} files. Use .html.")


def write_table(batches: Iterator[pd.DataFrame], names: Sequence[str], out: Path | None) -> int:
    """Write the batches to a file, or to standard output; return the number of rows."""
    suffix = "" if out is None else out.suffix.lower()
    first = next(batches, pd.DataFrame(columns=names, dtype="string"))
    every = itertools.chain([first], batches)
    with nullcontext(sys.stdout.buffer) if out is None else storage.replacing(out) as file:
        if suffix in PARQUET:
            return _write_parquet(every, pa.Schema.from_pandas(first, preserve_index=False), file)
        return _write_text(every, "\t" if suffix == ".tsv" else ",", file)


def _write_parquet(batches: Iterable[pd.DataFrame], schema: pa.Schema, file: IO[bytes]) -> int:
    import pyarrow.parquet

    rows = 0
    with pyarrow.parquet.ParquetWriter(file, schema.remove_metadata()) as writer:
        for batch in batches:
            writer.write_table(pa.Table.from_pandas(batch, schema, preserve_index=False))
            rows += len(batch)
    return rows


def _write_text(batches: Iterable[pd.DataFrame], sep: str, file: IO[bytes]) -> int:
    rows = 0
    for batch in batches:
        safe = pd.DataFrame({name: _escape_formulas(cells) for name, cells in batch.items()})
        header = _escape_formulas(batch.columns.to_series()).tolist() if not rows else False
        # Only with this line end does the csv module quote a lone carriage return.
        end = "\r\n" if any(_has_return(cells) for _, cells in safe.items()) else "\n"
        file.write(safe.to_csv(sep=sep, header=header, index=False, lineterminator=end).encode())
        rows += len(batch)
    file.flush()
    return rows


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if cells.dtype.kind in "iufbM":
        return cells
    text = cells.astype(object).map(str, na_action="ignore").astype("string")
    runs = (text.str.match(_FORMULA) & ~text.str.fullmatch(_NUMBER)).fillna(False)
    return text.mask(runs, "'" + text)


def _has_return(cells: pd.Series) -> bool:
    return cells.dtype == "string" and bool(cells.str.contains("\r", regex=False).any())
