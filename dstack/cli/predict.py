"""`dstack predict`: a batch of rows in, a batch of predictions out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dstack.cli.console import Mistake, note
from dstack.cli.inputs import Inputs
from dstack.cli.tables.output import check_format, check_outputs, write_table
from dstack.cli.tables.parquet import ParquetTable
from dstack.cli.tables.sources import open_table
from dstack.cli.tables.table import Dialect
from dstack.cli.tables.text import TextTable
from dstack.cli.tables.workbook import check_fits_sheet
from dstack.data.cells import key
from dstack.data.labels import codes_of
from dstack.data.messages import count, some
from dstack.explanation import explain


def run(
    path: Path, source: str, dialect: Dialect, *, out: Path | None, proba: bool,
    interval: float | None, reasons: int | None, keep: Sequence[str],
) -> None:  # fmt: skip
    """Check everything that can be checked, then write the model's predictions."""
    check_outputs([out], source, path)
    check_format(out)
    inputs = Inputs(path, source, dialect, keep)
    model, classes = inputs.model, inputs.manifest.get("classes") or ()
    if proba and not (classes and hasattr(model, "predict_proba")):
        raise Mistake(f"{path} does not predict probabilities of classes. Leave out --proba.")
    if interval is not None and not hasattr(model, "predict_interval"):
        raise Mistake(
            f"{path} is not a stack for regression, so it has no intervals. Leave out --interval."
        )
    # The output's header must not change with the way that a file spells its own.
    kept = dict(zip(inputs.table.find(keep, "--keep names"), keep, strict=True))
    reasons = min(reasons or 0, len(inputs.needed))
    added = ["prediction", *(f"proba_{label}" for label in classes if proba)]
    added += [] if interval is None else ["low", "high"]
    added += [f"reason_{n + 1}{part}" for n in range(reasons) for part in ("", "_value", "_share")]
    if clash := [name for name in kept if key(name) in map(key, added)]:
        raise Mistake(f"--keep {some(clash)} would clash with a column of the output. Rename it.")

    if out is not None and out.suffix.lower() == ".xlsx":
        for rows in itertools.accumulate(_batch_sizes(inputs, source, dialect)):
            check_fits_sheet(rows, len(kept) + len(added))

    def answers() -> Iterator[pd.DataFrame]:
        for X, cells in inputs.batches([*kept, *(inputs.needed if reasons else ())]):
            columns = _with_probabilities(inputs, X) if proba else [_predicted(inputs, X)]
            if interval is not None:
                columns += list(inputs.ask(model.predict_interval, X, interval).T)
            if reasons:
                columns += _reasons(inputs, X, cells, columns[0], reasons)
            own = pd.DataFrame(dict(zip(added, columns, strict=True)), cells.index)
            yield pd.concat([cells[list(kept)].rename(columns=kept), own], axis=1)

    rows = write_table(answers(), [*kept.values(), *added], out)
    if out is not None:
        note(f"Wrote {count(rows, 'prediction')} to {out}.")


def _batch_sizes(inputs: Inputs, source: str, dialect: Dialect) -> Iterator[int]:
    """Count the rows of a table, unless it is a sheet itself, or a pipe that is read only once."""
    if isinstance(table := inputs.table, ParquetTable):
        yield from table.sizes
    elif isinstance(table, TextTable) and table.files[0].is_file():
        yield from map(len, open_table(source, dialect, inputs.needed).batches(inputs.needed[:1]))


def _predicted(inputs: Inputs, X: pd.DataFrame) -> np.ndarray:
    predicted = np.asarray(inputs.ask(inputs.model.predict, X))
    if predicted.size != len(X):
        raise Mistake("The model has several targets. Predict with it from Python.")
    return predicted.ravel()


def _with_probabilities(inputs: Inputs, X: pd.DataFrame) -> list[np.ndarray]:
    """Return the labels, and then each class's probability."""
    model = inputs.model
    chances = np.asarray(inputs.ask(model.predict_proba, X))
    # The labels of a model from `dstack fit` follow from its probabilities, which saves a pass.
    if "target" not in inputs.manifest:
        return [_predicted(inputs, X), *chances.T]
    return [model.fitted_.labels(chances), *chances.T]


def _reasons(
    inputs: Inputs, X: pd.DataFrame, cells: pd.DataFrame, predicted: np.ndarray, n: int
) -> list[np.ndarray]:
    """Return the name, the cell and the share of each row's `n` columns with the largest shares."""
    model, rows = inputs.model, np.arange(len(X))
    found = inputs.ask(partial(explain, model), X)
    shares = found.values[:, pd.Index(found.feature_names).get_indexer(X.columns)]
    if (classes := getattr(model, "classes_", None)) is not None:
        if not hasattr(model, "predict_proba"):
            raise Mistake("--reasons needs probabilities of classes, and this model gives none.")
        shares = shares[rows, :, codes_of(predicted, classes)]
    shares = shares.reshape(X.shape)
    names, values = X.columns.to_numpy(), cells[inputs.needed].astype(object).to_numpy()
    order = np.argsort(-np.abs(shares), axis=1, kind="stable")[:, :n]
    return [part for at in order.T for part in (names[at], values[rows, at], shares[rows, at])]
