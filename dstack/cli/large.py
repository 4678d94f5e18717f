"""Parquet that is larger than memory: types from a sample, and the rows left to the workers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd

from dstack.auto import table_checks as checks
from dstack.auto.table import REMEDIES, SAMPLE_CELLS, sampled_partitions
from dstack.cli.console import note
from dstack.cli.options import Request
from dstack.cli.tables.parquet import ParquetTable, read_piece
from dstack.cli.tables.table import joined
from dstack.cli.target import Target, choose_target, has_target
from dstack.cli.training import Roles, Training, check_size, converted, in_time_order, metadata_of
from dstack.data.columns import Column
from dstack.data.convert import Converter
from dstack.data.messages import count
from dstack.data.notation import Notation

_METADATA = "__dstack_"  # starts the names of the columns that are no part of X or y


def read_lazily(
    table: ParquetTable, roles: Roles, request: Request, notation: Notation
) -> Training:
    """Return a Dask collection with a partition for each row group."""
    note(
        f"{table.source} has {count(sum(table.sizes), 'row')}, which stay on disk. Types and "
        "categories come from a sample; a category that is not in it counts as missing."
    )
    starts = itertools.accumulate(table.sizes, initial=0)
    pieces = [pair for *pair, size in zip(table.pieces, starts, table.sizes, strict=False) if size]

    counts, rows = _count_targets(table, roles.target, notation)
    check_size(rows, roles, request)
    cells = _sample(table, pieces, roles, notation, request.seed)
    notation.settle_decimal(roles.amounts(cells))
    # Every worker must read numbers alike, whatever its own rows suggest.
    notation.decimal = notation.decimal or "."
    target = choose_target(cells[roles.target], request.task, notation, counts)
    if target.classes is not None:
        checks.note_respellings(cells[roles.target], notation, counts.rename(index=str))
    if roles.time is not None:
        cells = in_time_order(cells, roles.time, notation)
    typed, sample = converted(cells, roles, target, notation)

    reader = _Reader(table.schema, roles, typed.columns, target, notation)
    # Dask would otherwise turn our labels into its own kind of string, and NaN into pd.NA.
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(reader, pieces, meta=reader.convert(cells).iloc[:0], label="read")
    metadata = {keyword: frame[_METADATA + keyword] for keyword in sample.metadata}
    typed = replace(typed, X=frame[[column.name for column in typed.columns]], rows=rows)
    return Training(typed, frame[roles.target], metadata, target, sum(table.sizes) - rows, sample)


@dataclass(frozen=True)
class _Reader:
    """Reads a row group on a worker, as `read_training` reads a whole table."""

    schema: Any
    roles: Roles
    columns: tuple[Column, ...]
    target: Target
    notation: Notation

    def __call__(self, piece: list[Any]) -> pd.DataFrame:
        cells = read_piece(piece[0], self.schema, self.roles.used, piece[1])
        return self.convert(cells[has_target(cells[self.roles.target], self.notation)])

    def convert(self, cells: pd.DataFrame) -> pd.DataFrame:
        frame = Converter(self.columns, self.notation, REMEDIES)(cells)
        frame[self.roles.target] = self.target.convert(cells[self.roles.target], self.notation)
        for keyword, values in metadata_of(cells, self.roles, self.notation).items():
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


def _sample(
    table: ParquetTable, pieces: list[Any], roles: Roles, notation: Notation, seed: int
) -> pd.DataFrame:
    """Return random labelled rows, from row groups all over the table."""
    chosen = sampled_partitions(len(pieces))
    each = max(1, SAMPLE_CELLS // len(roles.used) // len(chosen))
    parts = []
    for piece, start in (pieces[i] for i in chosen):
        cells = read_piece(piece, table.schema, roles.used, start)
        cells = cells[has_target(cells[roles.target], notation)]
        parts.append(cells.sample(min(each, len(cells)), random_state=seed).sort_index())
    return joined(parts)
