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
from dstack.cli.console import Mistake, require
from dstack.cli.tables.delimited import guard_formulas
from dstack.cli.tables.sources import PARQUET, SPREADSHEETS, parquet_parts, would_join
from dstack.cli.tables.workbook import write_sheet
from dstack.data.cells import TEXT

_OTHER_FORMATS = (
    ".json", ".jsonl", ".ndjson", ".xml", ".html", ".htm", ".yaml", ".yml", ".md", ".pdf",
    ".feather", ".arrow", ".ipc", ".orc", ".avro", ".h5", ".hdf5", ".npy", ".npz", ".pkl",
    ".pickle", ".db", ".sqlite", ".dta", ".sav", ".rds", ".dstack", ".gzip", ".snappy",
)  # fmt: skip


def check_outputs(outputs: Sequence[Path | None], source: str, model: Path | None = None) -> None:
    """Refuse, before any work, a file that cannot be written or that holds something we need."""
    taken = [Path(source), *filter(None, [model]), *parquet_parts(source)]
    for path in filter(None, outputs):
        storage.check_writable(path)
        for other in taken:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise Mistake(f"Writing {path} would overwrite {other}. Choose another name.")
        if would_join(path, source):
            raise Mistake(f"{path} would become a part of {source}. Write it somewhere else.")
        taken.append(path)


def check_format(out: Path | None) -> None:
    """Refuse a name that promises a format which `write_table` does not write."""
    suffix = "" if out is None else out.suffix.lower()
    if suffix == ".xlsx":
        require("openpyxl")
    elif suffix in (*SPREADSHEETS, *_OTHER_FORMATS) or infer_compression(f"file{suffix}"):
        raise Mistake(f"--out cannot write {suffix} files. Use .csv, .tsv, .xlsx or .parquet.")


def check_report_format(report: Path | None) -> None:
    """Refuse a name for the report that promises another format than HTML."""
    suffix = "" if report is None else report.suffix.lower()
    if suffix in (*SPREADSHEETS, *PARQUET, *_OTHER_FORMATS, ".csv") and "htm" not in suffix:
        raise Mistake(f"--report cannot write {suffix} files. Use .html.")


def write_table(batches: Iterator[pd.DataFrame], names: Sequence[str], out: Path | None) -> int:
    """Write the batches to a file, or to standard output; return the number of rows."""
    suffix = "" if out is None else out.suffix.lower()
    every = itertools.chain([next(batches, pd.DataFrame(columns=names, dtype="string"))], batches)
    with nullcontext(sys.stdout.buffer) if out is None else storage.replacing(out) as file:
        if suffix == ".xlsx":
            return write_sheet(every, file)
        if suffix in PARQUET:
            return _write_parquet(map(_uniform, every), file)
        return _write_text(every, "\t" if suffix == ".tsv" else ",", file)


def _write_parquet(batches: Iterator[pd.DataFrame], file: IO[bytes]) -> int:
    import pyarrow.parquet

    rows, first = 0, next(batches)
    schema = pa.Schema.from_pandas(first, preserve_index=False).remove_metadata()
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_table(pa.Table.from_pandas(batch, schema, preserve_index=False))
            rows += len(batch)
    return rows


def _uniform(batch: pd.DataFrame) -> pd.DataFrame:
    """Return a batch whose types will suit the next batch: a sheet's mixed cells become text."""
    loose = {name: c for name, c in batch.items() if c.dtype == object or c.dtype == "category"}
    return batch.assign(**{name: pd.array(_text(c), TEXT) for name, c in loose.items()})


def _write_text(batches: Iterable[pd.DataFrame], sep: str, file: IO[bytes]) -> int:
    rows = 0
    for batch in batches:
        safe = pd.DataFrame({name: _guarded(cells) for name, cells in batch.items()})
        header = _guarded(batch.columns.to_series()).tolist() if not rows else False
        # Only with this line end does the csv module quote a lone carriage return.
        end = "\r\n" if any(_has_return(cells) for _, cells in safe.items()) else "\n"
        file.write(safe.to_csv(sep=sep, header=header, index=False, lineterminator=end).encode())
        rows += len(batch)
    file.flush()
    return rows


def _guarded(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind in "iufbM":
        return cells
    return pd.Series(pd.array(guard_formulas(_text(cells)), TEXT), cells.index)


def _text(cells: pd.Series) -> pa.Array:
    text = cells.astype(object).map(str, na_action="ignore").astype(object)
    return pa.array(text, pa.large_string(), from_pandas=True)


def _has_return(cells: pd.Series) -> bool:
    return cells.dtype == TEXT and bool(cells.str.contains("\r", regex=False).any())
