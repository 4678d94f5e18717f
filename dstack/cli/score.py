"""`dstack score`: how well a model predicts a labelled table, and which columns have drifted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dstack.auto import importance
from dstack.cli import quality
from dstack.cli.console import Mistake, note, say
from dstack.cli.inputs import Inputs
from dstack.cli.quality import Predictions
from dstack.cli.show import describe_metric, describe_positive, figure, text_table
from dstack.cli.tables.output import check_outputs, check_report_format
from dstack.cli.tables.table import Dialect
from dstack.cli.target import finite_numbers
from dstack.cli.training import weights_of
from dstack.data.cells import key
from dstack.data.columns import MISSING_CODE, UNKNOWN_CODE, Column
from dstack.data.labels import codes_of
from dstack.data.messages import count, place, quoted, some, warn
from dstack.data.notation import Notation
from dstack.scoring.metric import Metric, rarer_class
from dstack.stacking.fitted.predictor import STACK, STACK_CODES
from dstack.stacking.parameters import is_stack

_FEW_DRIFTED = 5


def run(
    path: Path, source: str, dialect: Dialect, notes: list[str], *, metric: str | None,
    target: str | None, weight: str | None, report: Path | None,
) -> None:  # fmt: skip
    """Print each model's score and the stack's. Only the predictions are held in memory.

    `notes` receives what is said about the table, for the report.
    """
    check_report_format(report)
    check_outputs([report], source, path)
    inputs = Inputs(path, source, dialect, [*filter(None, [target, weight])])
    model, classes = inputs.model, getattr(inputs.model, "classes_", None)
    if isinstance(classes, list):
        raise Mistake("The model has several targets. Score it from Python.")
    scoring = metric or inputs.manifest.get("metric")
    quality.check_metric(scoring, np.arange(1.0, 5.0), classes)
    target = _target_column(inputs, target)

    parts: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    sample = _Sample()
    for X, y, weights in _labelled_rows(inputs, target, weight):
        for name, output in _outputs(inputs, X).items():
            parts["output", name].append(output)
        parts["given", "y"].append(y)
        parts["given", "weight"].append(weights)
        if report is not None:
            sample.add(X)
    if not parts:
        raise Mistake(f"{source} has no row with a value for {quoted(target)}: nothing to score.")
    y, weights = (np.concatenate(parts.pop(("given", name))) for name in ("y", "weight"))
    if not weights.any():
        raise Mistake(f"--weight {weight} is 0 in every row. Use another column.")
    outputs = {name: np.concatenate(each) for (_, name), each in parts.items()}
    try:
        scores, found = _scores(model, outputs, y, None if weight is None else weights, scoring)
    except ValueError as error:
        raise Mistake(f"These rows cannot be scored: {error}") from error

    positive = found.metric.positive
    facts = {
        "table": Path(source).name,
        "model_file": path.name,
        "target": target,
        "rows": len(y),
        "scoring": found.metric.name,
        "positive": None if positive is None else str(positive),
        "threshold": inputs.manifest.get("threshold"),
        "class_factors": inputs.manifest.get("class_factors"),
        "classes": inputs.manifest.get("classes"),
    }
    rows = [(name, figure(score, 6)) for name, score in scores.items()]
    say(f"Scores ({describe_metric(facts)} on {count(len(y), 'row')}; greater is better):")
    say(text_table(rows, ["model", "score"], "lr"))
    say(f"\nThe best constant answer scores {figure(found.constant_score(), 6)}.")
    if (found.metric.of_labels or positive is not None) and (lines := describe_positive(facts)):
        say(lines)
    drifted = _tell_drift(inputs)
    if report is not None:
        from dstack.cli.report.page import write_score_report

        earlier = inputs.manifest.get("notes") or ()
        facts["notes"] = [*notes, *(f"In training: {each}" for each in earlier)]
        write_score_report(facts, found, sample.importances(inputs, found), scores, drifted, report)
        note(f"Wrote {report}.")


def _target_column(inputs: Inputs, given: str | None) -> str:
    if given is not None:
        return inputs.table.find([given], "--target names")[0]
    if known := inputs.manifest.get("target"):
        return inputs.table.find([known], "holds the true values, unless --target names another")[0]
    features = {key(name) for name in inputs.schema.inputs}
    others = [name for name in inputs.table.names if key(name) not in features]
    if len(others) != 1:
        raise Mistake(
            "The model file does not name its target. Give the column of true values with "
            f"--target; the columns that the model does not use are: {some(others) or 'none'}."
        )
    note(f"Taking {quoted(others[0])} as the target: it is the only column that is not an input.")
    return others[0]


def _labelled_rows(
    inputs: Inputs, target: str, weight: str | None
) -> Iterator[tuple[pd.DataFrame, np.ndarray, np.ndarray]]:
    """Yield the rows that have a target, with their values or class codes and their weights."""
    classes, notation, unlabelled = getattr(inputs.model, "classes_", None), inputs.notation, 0
    clock = inputs.manifest.get("target_clock")
    weighed = inputs.table.find([] if weight is None else [weight], "--weight names")
    for X, cells in inputs.batches([target, *weighed], keep_totals=False):
        notation.settle_decimal(cells if classes is None else cells[weighed])
        if classes is None:
            numbers, others = notation.numbers(cells[target], clock)
            labelled = (numbers.notna() | cells.index.isin(others.index)).to_numpy()
            y = finite_numbers(cells[target][labelled], notation, clock, "").to_numpy()
        else:
            codes = _codes(
                cells[target], Column(target, "category", [*map(str, classes)]), notation
            )
            y = codes[labelled := codes != MISSING_CODE]
        unlabelled += len(X) - len(y)
        if len(y):
            weights = weights_of(cells[weighed[0]][labelled], notation) if weighed else 1.0
            yield X[labelled], y, np.broadcast_to(weights, len(y))
    if unlabelled:
        warn(f"Left out {count(unlabelled, 'row')} with no target.")


def _codes(cells: pd.Series, classes: Column, notation: Notation) -> np.ndarray:
    codes = classes.codes_of(cells, notation)
    if (unknown := codes == UNKNOWN_CODE).any():
        raise Mistake(
            f"{place(cells[unknown])}, which is not one of the model's classes: "
            f"{some(classes.categories, 20)}. Correct the value, or leave it empty."
        )
    return codes


def _outputs(inputs: Inputs, X: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the answers of each model in a stack, or those of each method of another model."""
    model = inputs.model
    if is_stack(model):
        return inputs.ask(model.fitted_.outputs, X)
    methods = [name for name in ("predict", "predict_proba") if hasattr(model, name)]
    return {name: np.asarray(inputs.ask(getattr(model, name), X)) for name in methods}


def _scores(
    model: Any, outputs: dict[str, np.ndarray], y: np.ndarray, weight: Any, scoring: str | None
) -> tuple[dict[str, float], Predictions]:
    """Return each model's score, best first, and the predictions of the whole model."""
    classes = getattr(model, "classes_", None)
    if stacked := is_stack(model):
        predicted = outputs.get(STACK_CODES, outputs[STACK])
        proba = outputs[STACK] if hasattr(model, "predict_proba") else None
    else:
        predicted, proba = outputs["predict"], outputs.get("predict_proba")
    if predicted.size != len(y):
        raise Mistake("The model has several targets. Score it from Python.")
    if stacked:
        truth = y if classes is None else classes[y]
        board = model.fitted_.score_outputs(outputs, truth, scoring, weight)
        metric = model.fitted_.metric(scoring or model.scoring or board.attrs["scoring"])
        return board["score"].to_dict(), Predictions(metric, y, predicted.ravel(), proba, weight)
    metric = Metric.of(scoring, classes, rarer_class(y, classes), probabilities=proba is not None)
    predicted = predicted.ravel() if classes is None else codes_of(predicted.ravel(), classes)
    found = Predictions(metric, y, predicted, proba, weight)
    return {type(model).__name__: found.score()}, found


def _tell_drift(inputs: Inputs) -> dict[str, str] | None:
    """Warn of the columns that have drifted, and return them; None if that cannot be known."""
    if not any("filled" in column.summary for column in inputs.schema.columns):
        note("The model file has no summary of its training table, so drift is not checked.")
        return None
    drifted = inputs.checks.drifted()
    lines = [f"Column {quoted(name)} has drifted: {how}." for name, how in drifted.items()]
    if len(lines) > _FEW_DRIFTED:
        lines = [f"{len(lines):,} columns have drifted: {some(drifted, 20)}. {lines[0]}"]
    for line in lines:
        warn(line)
    if not drifted:
        note("No drift: these rows show no column that differs from the training table.")
    return drifted


class _Sample:
    """A random sample of the rows that stream by, indexed by their positions."""

    def __init__(self) -> None:
        self._rng, self._seen = np.random.default_rng(0), 0
        self._X, self._draws = pd.DataFrame(), np.zeros(0)

    def add(self, X: pd.DataFrame) -> None:
        X = X.set_axis(pd.RangeIndex(self._seen, self._seen + len(X)))
        draws = np.concatenate([self._draws, self._rng.random(len(X))])
        kept = draws.argsort()[: importance.MOST_ROWS]
        self._X = (pd.concat([self._X, X]) if self._seen else X).iloc[kept]
        self._draws, self._seen = draws[kept], self._seen + len(X)

    def importances(self, inputs: Inputs, found: Predictions) -> pd.DataFrame | None:
        X, rows = self._X, self._X.index.to_numpy()
        if X.shape[1] > importance.MOST_COLUMNS:
            return None
        note("Shuffling each column in turn, to see which matter.")
        weight = None if found.weight is None else found.weight[rows]
        return importance.column_importances(
            inputs.model, X, found.y[rows], weight, found.metric, inputs.schema.in_library
        )
