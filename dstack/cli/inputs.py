"""A model file and a table to apply it to, as `predict` and `score` read and check them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from dstack import storage
from dstack.auto.identifiers import is_dated
from dstack.auto.table_checks import ends_in_sum, total_labels
from dstack.cli.console import Mistake, note
from dstack.cli.show import reading_manifest
from dstack.cli.tables.parquet import ParquetTable
from dstack.cli.tables.sources import open_table
from dstack.cli.tables.table import Dialect
from dstack.data.cells import key
from dstack.data.columns import Column, infer
from dstack.data.convert import Converter
from dstack.data.drift import RowChecks
from dstack.data.messages import DataError, some, warn
from dstack.data.notation import Notation
from dstack.data.schema import Schema


class Inputs:
    """A model, and a table that has its columns."""

    def __init__(self, path: Path, source: str, dialect: Dialect, others: Sequence[str]) -> None:
        with reading_manifest(path):
            self.manifest = storage.read_manifest(path)
            self._names = [entry["name"] for entry in self.manifest.get("columns") or ()]
            known = [c.get("categories", ()) for c in self.manifest.get("columns") or ()]
            labels = itertools.chain(self.manifest.get("classes") or (), *known)
            literal = [label for label in labels if label.startswith("'")]
        if not self._names:
            raise Mistake(
                f"{path} was fitted on data without column names, so a table cannot be matched to "
                "it. Fit it on a DataFrame, or predict from Python."
            )
        self.table = open_table(source, dialect, [*self._names, *others])
        self.table.literal = literal
        self.needed = self.table.find(self._names, "the model needs")
        with reading_manifest(path):
            self.model = storage.load(path)
        untyped = Schema(
            tuple(Column(name, None, dtype="object") for name in self._names), tuple(self._names)
        )
        self.schema: Schema = getattr(self.model, "schema_", None) or untyped
        self.notation = self.schema.notation(
            self.table.sep, dialect.decimal, dialect.dates, dialect.missing, dialect.not_missing
        )
        self.checks = RowChecks(self.schema.columns)

    def batches(
        self, others: Sequence[str] = (), *, keep_totals: bool = True
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield the model's input and the `others` cells of the same rows, and then warn.

        A last row that looks like totals gets a warning. That is a guess, so `predict` keeps it.
        """
        # A row of totals often has its label in the first column, which the model may not use.
        first = [] if isinstance(self.table, ParquetTable) else self.table.names[:1]
        batches = self.table.batches(list(dict.fromkeys([*self.needed, *others, *first])))
        converter, sums = None, _Sums()
        for cells, following in itertools.pairwise(itertools.chain(batches, [None])):
            assert cells is not None
            labelled = self._labelled_as_total(cells) if following is None else []
            inputs = self._inputs(cells, labelled)
            if converter is None:
                columns = _with_types(self.schema.columns, inputs, self.notation)
                converter = Converter(columns, self.notation, from_file=True)
                self.checks = RowChecks(columns, _time_columns(self.model, columns))
            X = converter(inputs)
            if following is None and (labelled or sums.in_last_row(X)):
                place = f"{cells.index.name} {cells.index[-1]}"
                if keep_totals:
                    warn(f"{place.capitalize()} looks like a row of totals; predicted anyway.")
                else:
                    warn(f"Left out {place}, which looks like a row of totals.")
                    X, cells = X.iloc[:-1], cells.iloc[:-1]
            sums.add(X)
            self.checks.add(X)
            if len(X):
                yield X, cells[list(dict.fromkeys(others))]
        if converter is None:
            warn(f"{self.table.source} has a header and no rows.")
        else:
            self.checks.warn()
            converter.warn()

    def ask(self, method: Callable[..., Any], X: pd.DataFrame, *arguments: Any) -> Any:
        """Return what a method of the model gives for a batch."""
        try:
            return method(self.schema.in_library(X), *arguments)
        except DataError:
            raise
        except (ValueError, TypeError) as error:
            raise Mistake(f"The model cannot predict for these rows: {error}") from error

    def _labelled_as_total(self, cells: pd.DataFrame) -> list[str]:
        """Return the columns whose last cell is a label such as "Total", new to the model."""
        columns = dict(zip(self.needed, self.schema.columns, strict=True))
        # The first rows of a table have nothing above them to sum up.
        labels = total_labels(cells) if cells.index[-1] > 3 else {}
        return [
            name
            for name, label in labels.items()
            if name not in columns or key(label) not in _known_labels(columns[name])
        ]

    def _inputs(self, cells: pd.DataFrame, labelled: Sequence[str]) -> pd.DataFrame:
        """Return the model's columns. The label of a totals row is not a number or a date."""
        inputs = cells[self.needed].set_axis(self._names, axis=1)
        for name, column in zip(self.needed, self.schema.columns, strict=True):
            if name in labelled and column.type in ("number", "date", "boolean"):
                inputs[column.name] = cells[name].mask(cells.index == cells.index[-1])
        return inputs


def _time_columns(model: Any, columns: Sequence[Column]) -> list[str]:
    """Return the columns of numbers that are times: the model's `time`, and Unix times."""
    time = getattr(model, "time", None)
    return [
        column.name
        for column in columns
        if column.type == "number" and (column.name == str(time) or is_dated(column))
    ]


def _known_labels(column: Column) -> set[str]:
    return {key(str(label)) for label in (*column.categories, *column.summary.get("common", ()))}


class _Sums:
    """The sums of the numeric columns of the batches that have gone by."""

    def __init__(self) -> None:
        # The latest batch is kept, since the last can be too short to judge by.
        self._latest, self._earlier = pd.DataFrame(), pd.Series(dtype=float)

    def add(self, X: pd.DataFrame) -> None:
        """Count a batch."""
        self._earlier = self._earlier.add(self._latest.sum(), fill_value=0)
        self._latest = self._numbers(X)

    def in_last_row(self, X: pd.DataFrame) -> bool:
        """Whether the next batch's last row has, in any column, the sum of all the rows above."""
        numbers = pd.concat([self._latest, self._numbers(X)])
        return any(ends_in_sum(x, self._earlier.get(name, 0)) for name, x in numbers.items())

    @staticmethod
    def _numbers(X: pd.DataFrame) -> pd.DataFrame:
        return X.select_dtypes("number", exclude="timedelta").astype(float)


def _with_types(columns: Sequence[Column], cells: pd.DataFrame, notation: Notation) -> list[Column]:
    """Give each column that has no type the one that `pandas.read_csv` would have given it."""
    # Parquet has types of its own for what is neither numbers nor text.
    names = [c.name for c in columns if c.type is None and cells[c.name].dtype.kind not in "mM"]
    if not names:
        return list(columns)
    notation.settle_decimal(cells[names])
    guessed = {name: _guess(cells[name], notation) for name in names}
    numbers = [name for name in names if guessed[name]["type"] == "number"]
    note(
        f"The model file has no type for {some(names)}. "
        f"Reading as numbers: {some(numbers, 20) or 'none'}."
    )
    return [replace(c, **guessed.get(c.name, {})) for c in columns]


def _guess(cells: pd.Series, notation: Notation) -> dict[str, Any]:
    column = infer(cells, notation)
    if column.type == "number" and column.clock is None:
        return {"type": "number", "dtype": "float64"}
    if column.type == "category" and column.codes.keys() <= {"true", "false"}:
        return {"type": "boolean", "dtype": "bool"}
    return {"type": "text", "dtype": "object"}
