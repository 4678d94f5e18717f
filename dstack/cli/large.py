"""Parquet that is larger than memory: types from a sample, and the rows left to the workers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd

from dstack.auto import table_checks as checks
from dstack.auto.dask_sample import sample_of
from dstack.auto.table import REMEDIES
from dstack.cli.console import note
from dstack.cli.tables.parquet import ParquetTable, read_piece
from dstack.cli.tables.table import joined
from dstack.cli.target import Target, choose_target, has_target
from dstack.cli.training import (
    Request,
    Roles,
    TrainingTable,
    check_metadata,
    check_size,
    metadata_of,
    typed_rows,
)
from dstack.data.columns import Column
from dstack.data.convert import Converter
from dstack.data.messages import count
from dstack.data.notation import Notation

_METADATA = "__dstack_"  # starts the names of the columns that are not part of X or y


def read_lazily(
    table: ParquetTable, roles: Roles, request: Request, notation: Notation
) -> TrainingTable:
    """Return a Dask collection with a partition for each row group."""
    note(f"{table.source} has {count(sum(table.sizes), 'row')}, which stay on disk.")
    starts = itertools.accumulate(table.sizes, initial=0)
    pieces = [pair for *pair, size in zip(table.pieces, starts, table.sizes, strict=False) if size]
    counts, rows = _count_targets(table, roles.target, notation)
    check_size(rows, roles, request)

    # Dask would otherwise turn our labels into its own kind of string, and NaN into pd.NA.
    with dask.config.set({"dataframe.convert-string": False}):
        read = _Cells(table.schema, roles, notation)
        whole = dd.from_map(read, pieces, meta=read(pieces[0]).iloc[:0], enforce_metadata=False)
        cells = joined(dask.compute(*sample_of(whole).to_delayed()))
        notation.settle_decimal(roles.numeric(cells))
        target = choose_target(cells[roles.target], request.task, notation, counts)
        typed, sample_metadata = typed_rows(cells, roles, target, notation, whole)
        # Every worker must read numbers alike, whatever its own rows suggest.
        notation.decimal = notation.decimal or "."
        check_metadata(sample_metadata, request)
        values = _Values(read, typed.all_columns, target)
        frame = dd.from_map(values, pieces, meta=values.of(cells.iloc[:1]).iloc[:0], label="read")
    if (outside := typed.outside_time) is not None:
        typed = replace(typed, outside_time=outside._replace(whole=frame[outside.column.name]))
    return TrainingTable(
        replace(typed, X=frame[[column.name for column in typed.columns]], rows=rows),
        frame[roles.target],
        {keyword: frame[_METADATA + keyword] for keyword in sample_metadata},
        sample_metadata, roles, target, sum(table.sizes) - rows,
    )  # fmt: skip


@dataclass(frozen=True)
class _Cells:
    """Reads those rows of a row group that have a target."""

    schema: Any
    roles: Roles
    notation: Notation

    def __call__(self, piece: list[Any]) -> pd.DataFrame:
        cells = read_piece(piece[0], self.schema, self.roles.used, piece[1])
        return cells[has_target(cells[self.roles.target], self.notation)]


@dataclass(frozen=True)
class _Values:
    """Reads and converts a row group on a worker, as `read_training` does a whole table."""

    read: _Cells
    columns: tuple[Column, ...]
    target: Target

    def __call__(self, piece: list[Any]) -> pd.DataFrame:
        return self.of(self.read(piece))

    def of(self, cells: pd.DataFrame) -> pd.DataFrame:
        roles, notation = self.read.roles, self.read.notation
        frame = Converter(self.columns, notation, REMEDIES)(cells)
        frame[roles.target] = self.target.convert(cells[roles.target], notation)
        for keyword, values in metadata_of(cells, roles, notation).items():
            frame[_METADATA + keyword] = values
        return frame.reset_index(drop=True)


def _count_targets(table: ParquetTable, name: str, notation: Notation) -> tuple[pd.Series, int]:
    """Count the rows that have a target, and each value while there are few enough for classes."""
    counts, rows = None, 0
    for batch in table.batches([name]):
        cells = batch[name]
        rows += int(has_target(cells, notation).sum())
        if counts is None:
            counts = cells.value_counts()
        elif len(counts) <= 10 * checks.MAX_CLASSES:
            counts = counts.add(cells.value_counts(), fill_value=0)
    return counts, rows
