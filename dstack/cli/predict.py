"""`dstack predict`: a batch of rows in, a batch of predictions out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dstack import storage
from dstack.cli.columns import Column, Converter, infer
from dstack.cli.console import Mistake, count, note, some
from dstack.cli.doubts import Doubts
from dstack.cli.notation import Notation
from dstack.cli.options import Dialect
from dstack.cli.output import check_outputs, write_table
from dstack.cli.show import understanding
from dstack.cli.sources import open_table
from dstack.cli.table import Table
from dstack.cli.text import key


def run(
    path: Path, source: str, dialect: Dialect, *, out: Path | None, proba: bool, keep: Sequence[str]
) -> None:
    """Check everything that can be checked, then load the model and write its predictions."""
    check_outputs([out], [path, Path(source)])
    with understanding(path):
        manifest = storage.read_manifest(path)
        columns = [Column.from_manifest(entry) for entry in manifest.get("columns") or ()]
        classes = manifest.get("classes") or ()
    if not columns:
        raise Mistake(
            f"{path} was fitted on data without column names, so a table cannot be matched to it. "
            "Fit it on a DataFrame, or predict from Python."
        )
    table = open_table(source, dialect)
    needed = table.find([column.name for column in columns], "the model needs")
    # The output's header must not change with the way that a file spells its own.
    kept = dict(zip(table.find(keep, "--keep names"), keep, strict=True))
    added = ["prediction", *(f"proba_{label}" for label in classes if proba)]
    if clash := [name for name in kept if key(name) in map(key, added)]:
        raise Mistake(f"--keep {some(clash)} would clash with a column of the output. Rename it.")
    with understanding(path):
        model = storage.load(path)
    if proba and not (classes and hasattr(model, "predict_proba")):
        raise Mistake(f"{path} does not predict probabilities of classes. Leave out --proba.")

    notation = Notation(table.sep, dialect.decimal, dialect.dates, manifest.get("dates"))
    converter = Converter(columns, notation)
    # A stack's classes are its likeliest ones, so one pass through its models gives both.
    likeliest = proba and "target" in manifest

    def answers() -> Iterator[pd.DataFrame]:
        for X, cells in _batches(table, needed, list(kept), converter):
            chances = _ask(model.predict_proba, X) if proba else np.empty((len(X), 0))
            labels = model.classes_[chances.argmax(axis=1)] if likeliest else _predict(model, X)
            cells = cells.rename(columns=kept)
            yield cells.assign(**dict(zip(added, [labels, *chances.T], strict=True)))

    rows = write_table(answers(), [*kept.values(), *added], out)
    converter.warn()
    if out is not None:
        note(f"Wrote {count(rows, 'prediction')} to {out}.")


def _batches(
    table: Table, needed: list[str], kept: list[str], converter: Converter
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield the model's input, and the kept cells of the same rows."""
    doubts = Doubts(table.source, converter.columns)
    names = [column.name for column in converter.columns]
    for cells in table.batches(list(dict.fromkeys([*needed, *kept]))):
        inputs = cells[needed].set_axis(names, axis=1)
        if converter.columns[0].type is None:
            converter.columns = _guess_types(inputs, converter.notation)
        X = converter(inputs)
        doubts.look_at(cells, X)
        yield X, cells[kept]
    doubts.warn()


def _guess_types(cells: pd.DataFrame, notation: Notation) -> list[Column]:
    """A model saved from Python names no types: it gets numbers, and the rest as it stands."""
    notation.settle_decimal(cells)
    numbers = [name for name in cells if infer(cells[name], notation).type == "number"]
    note(f"The model file has no column types. Reading as numbers: {some(numbers, 20) or 'none'}.")
    return [Column(name, "number" if name in numbers else "as given") for name in cells]


def _predict(model: Any, X: pd.DataFrame) -> np.ndarray:
    predicted = _ask(model.predict, X)
    if predicted.size != len(X):
        raise Mistake("The model has several targets. Predict with it from Python.")
    return predicted.ravel()


def _ask(method: Callable[[pd.DataFrame], Any], X: pd.DataFrame) -> np.ndarray:
    try:
        return np.asarray(method(X))
    except (ValueError, TypeError) as error:
        raise Mistake(f"The model cannot predict for these rows: {error}") from error
