"""Parquet files, read a row group at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from dstack.cli.console import Mistake
from dstack.cli.tables.table import Table, batch_rows
from dstack.data.messages import some

_PADDED = re.compile(r"([^/\\=]+)=-?0\d+(?=[/\\])")


class ParquetTable(Table):
    """One file, a list of files, or a folder, where `year=2024/` folders are columns too."""

    def __init__(self, source: str, files: list[str], root: str) -> None:
        with _readable(source):
            dataset = _dataset(files, root)
            fragments = list(dataset.get_fragments())
            for fragment in fragments:
                # Arrow would fill a column that a file lacks with nulls, and say nothing.
                if odd := _names(fragment.physical_schema) ^ _names(fragments[0].physical_schema):
                    raise Mistake(
                        f"Only one of {fragments[0].path} and {fragment.path} has the column "
                        f"{some(sorted(odd))}. All the files need the same columns."
                    )
            schemas = [dataset.schema, *(fragment.physical_schema for fragment in fragments)]
            self.schema = pa.unify_schemas([*map(_plain, schemas)], promote_options="permissive")
            self.pieces = [piece for each in fragments for piece in each.split_by_row_group()]
        self.sizes = [piece.row_groups[0].num_rows for piece in self.pieces]
        names = _names(self.schema)
        header = [name for name in self.schema.names if name in names]
        super().__init__(source, [Path(name) for name in files], header)

    def batches(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        done = 0
        for piece in self.pieces:
            with _readable(piece.path):
                size = batch_rows(len(names), _row_bytes(piece, self.schema, names))
                for batch in piece.to_batches(
                    schema=self.schema, columns=list(names), batch_size=size, batch_readahead=0
                ):
                    if len(batch):
                        yield _frame(batch, done)
                    done += len(batch)


def read_piece(piece: Any, schema: pa.Schema, names: Sequence[str], start: int) -> pd.DataFrame:
    """Return a row group, whose first row is number `start` of the table."""
    with _readable(piece.path):
        return _frame(piece.to_table(schema=schema, columns=list(names)), start)


def _dataset(files: list[str], root: str) -> Any:
    """Open the files. A folder such as `shop=007` stays text, where Arrow would make it 7."""
    dataset = pyarrow.dataset.dataset(
        files, format="parquet", partitioning="hive", partition_base_dir=root
    )
    padded = {name for f in files for name in _PADDED.findall(f.removeprefix(root))}
    if not (padded := padded - set(next(dataset.get_fragments()).physical_schema.names)):
        return dataset
    fields = [
        f.with_type(pa.string()) if f.name in padded else f for f in dataset.partitioning.schema
    ]
    folders = pyarrow.dataset.partitioning(pa.schema(fields), flavor="hive")
    return pyarrow.dataset.dataset(
        files, format="parquet", partitioning=folders, partition_base_dir=root
    )


def _row_bytes(piece: Any, schema: pa.Schema, names: Sequence[str]) -> float:
    """Return about the bytes that some columns of a row group take in memory for each row."""
    group, wanted = piece.row_groups[0].metadata, set(names)
    chunks = map(group.column, range(group.num_columns))
    stored = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in wanted)
    # Parquet stores a repeated text once, so the first rows are measured as well.
    first = piece.scanner(schema, list(names), batch_size=16, batch_readahead=0).head(16)
    return max(stored / max(1, group.num_rows), first.nbytes / max(1, len(first)))


def _plain(schema: pa.Schema) -> pa.Schema:
    """Return a schema without views of strings, which few functions of Arrow and pandas take."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return pa.schema([field.with_type(plain.get(field.type, field.type)) for field in schema])


def _frame(rows: Any, start: int) -> pd.DataFrame:
    """Return Arrow's own types, which lose nothing, but a dictionary as a pandas category."""
    frame = rows.to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind),
        ignore_metadata=True,
    )
    return frame.set_axis(pd.RangeIndex(start + 1, start + 1 + len(frame), name="row"))


def _names(schema: pa.Schema) -> set[str]:
    """Return the columns, without the row labels that pandas and Dask store."""
    return {n for n in schema.names if not n.startswith(("__index_level_", "__null_dask_index"))}


@contextmanager
def _readable(source: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise Mistake(f"{source} cannot be read as Parquet: {error}") from error
