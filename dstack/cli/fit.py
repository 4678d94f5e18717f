"""`dstack fit`: read a table, fit AutoStack to it, save the model and print the results."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import clone

import dstack
from dstack import storage
from dstack.auto import importance
from dstack.auto.configurations import PORTFOLIO
from dstack.auto.time_order import time_column
from dstack.cli import quality, training
from dstack.cli.console import Mistake, is_new, note, say, warn
from dstack.cli.show import describe_columns, describe_notes, describe_results, describe_task
from dstack.cli.tables import table as tables
from dstack.cli.tables.output import check_outputs, check_report_format
from dstack.cli.tables.parquet import ParquetTable
from dstack.cli.tables.sources import open_table
from dstack.cli.tables.table import Dialect
from dstack.cli.training import Request, TrainingTable
from dstack.data.messages import DataError, quoted, record, taking_notes
from dstack.data.notation import Notation
from dstack.engine import threads as thread_limits
from dstack.storage import Manifest


def run(request: Request, dialect: Dialect) -> None:
    """Fit and save a stack. The model is on disk before anything optional is begun."""
    _check(request)
    # To the library, n_jobs=1 is one fit at a time, on as many threads as each model likes.
    with (
        taking_notes(command_line=True),
        _cache(request) as memory,
        thread_limits.limit(1 if request.jobs == 1 else None, blas=True),
    ):
        data = read_table(request, dialect)
        quality.check_metric(request.metric, data.table.sample_y, data.target.labels)
        schema = replace(data.table.schema, source=_facts(request, data))
        table = replace(data.table, schema=schema)
        say(f"{describe_columns(schema.to_manifest())}\n\n{describe_task(schema.source)}\n")

        if data.roles.group is not None:
            record(f"Rows with the same value of {quoted(data.roles.group)} form a group.")
        unfitted = _estimator(request, data, memory)
        note(f"Fitting for up to {request.budget:g} seconds." if request.budget else "Fitting.")
        with _failures(request):
            stack = clone(unfitted).fit(table, data.y, **data.metadata)
        # These settings belong to this machine, so they are not saved.
        stack.set_params(memory=None, scheduler=None, verbose=0)
        manifest, saved = storage.describe(stack), stack.slim() if request.slim else stack
        if not table.in_memory or min(stack.n_samples_.values()) < table.rows // 2:
            manifest["model_rows"] = stack.n_samples_
        storage.write(saved, request.out, manifest, keep_rows=request.keep_rows)
        note(f"Saved {request.out}.")
        if notes := describe_notes([*filter(is_new, stack.notes_)]):
            say(f"{notes}\n")
        say(describe_results(manifest))
        if request.budget and not request.models:
            tried = {fit.model for fit in stack.fits_} & {each.name for each in PORTFOLIO}
            note(
                f"The budget was spent on {len(tried)} of the portfolio's {len(PORTFOLIO)} models."
            )
        evaluation = _evaluation(request, data, unfitted) if request.evaluate else None
        if evaluation is not None:
            manifest["verdict"] = str(evaluation)
            storage.write(saved, request.out, manifest, keep_rows=request.keep_rows)
            say(f"\n{evaluation}")
        if request.report is not None:
            _report(request, data, stack, manifest, evaluation, request.report)


def _check(request: Request) -> None:
    if request.group is not None and request.time is not None:
        raise Mistake("Folds can follow --group or --time, not both. Leave one out.")
    if request.no_time and request.time is not None:
        raise Mistake("--time and --no-time contradict each other. Leave one out.")
    if request.slim and request.keep_rows:
        raise Mistake("--slim leaves out the rows that --keep-rows saves. Leave one out.")
    if request.jobs == 0:
        raise Mistake("--jobs 0 would use no core. Give 1 or more, or leave it out for all.")
    if request.scheduler is not None and "://" not in request.scheduler:
        raise Mistake(
            f"--scheduler {request.scheduler} is not an address. Give one like tcp://HOST:8786."
        )
    quality.check_metric(request.metric)
    check_report_format(request.report)
    check_outputs([request.out, request.report], request.table)


def read_table(request: Request, dialect: Dialect) -> TrainingTable:
    """Read, type and check the training table. Large Parquet stays on disk."""
    table = open_table(request.table, dialect, request.columns)
    roles = training.assign_roles(table, request)
    notation = Notation(
        table.sep, dialect.decimal, dialect.dates,
        missing=dialect.missing, not_missing=dialect.not_missing,
    )  # fmt: skip
    if isinstance(table, ParquetTable) and sum(table.sizes) * len(roles.used) > tables.MAX_CELLS:
        from dstack.cli.large import read_lazily

        return read_lazily(table, roles, request, notation)
    return training.read_training(table, roles, request, notation)


def _estimator(request: Request, data: TrainingTable, memory: str | None) -> Any:
    kind = dstack.AutoStackRegressor if data.target.classes is None else dstack.AutoStackClassifier
    return kind(
        request.budget,
        scoring=request.metric,
        models=request.models,
        cv=request.folds,
        time=False if request.no_time else data.roles.time,
        types=data.roles.types or None,
        refit=request.refit,
        time_limit=request.time_limit,
        scheduler=request.scheduler,
        n_jobs=request.jobs,
        memory=memory,
        random_state=request.seed,
        verbose=int(sys.stderr.isatty()),
    )


def _facts(request: Request, data: TrainingTable) -> Manifest:
    """Return what the manifest says of the table and the task."""
    return {
        "table": Path(request.table).name,
        "target": data.target.column.name,
        "target_clock": data.target.column.clock,
        "task": data.target.task,
        "class_rows": data.target.classes,
        "rows": data.table.rows,
        "rows_without_target": data.unlabelled,
    }


def _evaluation(request: Request, data: TrainingTable, stack: Any) -> Any:
    note("Evaluating the stack by nested cross-validation.")
    try:
        with _failures(request):
            return dstack.evaluate(stack, data.table, data.y, **data.metadata)
    except Mistake as error:
        warn(f"The model is saved, but there is no verdict. {error.message}")
        return None


def _report(
    request: Request,
    data: TrainingTable,
    stack: Any,
    manifest: Manifest,
    evaluation: Any,
    path: Path,
) -> None:
    from dstack.cli.report.page import write_fit_report

    found, importances = quality.of_held_out_rows(stack, _times(data, stack)), None
    if len(data.table.columns) <= importance.MOST_COLUMNS:
        note("Measuring which columns matter: the best models are fitted again for this.")
        try:
            with _failures(request):
                importances = importance.held_out_importances(
                    stack, data.table, data.sample_metadata
                )
        except Mistake as error:
            warn(f"The report cannot say which columns matter. {error.message}")
    write_fit_report(stack, manifest, found, importances, evaluation, path)
    note(f"Wrote {path}.")


def _times(data: TrainingTable, stack: Any) -> pd.Series | None:
    """Return the time of each training row, if the folds followed it."""
    name = stack.fitted_.held_out.forward and (data.roles.time or time_column(data.table))
    if not name:
        return None
    times = data.table.times(name, whole=True)
    return pd.Series(times if data.table.in_memory else times.compute(), name=name)


@contextmanager
def _cache(request: Request) -> Iterator[str | None]:
    """Give the stack's `memory`. The evaluation needs the fit's own folds again."""
    if request.cache is not None or not request.evaluate:
        yield None if request.cache is None else str(request.cache)
    else:
        with tempfile.TemporaryDirectory(prefix="dstack-", ignore_cleanup_errors=True) as folder:
            yield folder


@contextmanager
def _failures(request: Request) -> Iterator[None]:
    """Turn the library's errors into messages. Their first note names the model and the fold."""
    try:
        yield
    except (ValueError, OSError, RuntimeError, ImportError, MemoryError) as error:
        said = error.for_command_line if isinstance(error, DataError) else str(error)
        text = " ".join([said, *getattr(error, "__notes__", [])[:1]])
        if isinstance(error, TimeoutError) and request.time_limit is not None:
            text += " Raise --time-limit, or choose quicker --models."
        raise Mistake(
            text if isinstance(error, DataError) else f"The fit failed: {text}"
        ) from error
