"""`dstack fit`: read, check, fit, save, tell."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sklearn.model_selection import TimeSeriesSplit

import dstack
from dstack import storage
from dstack.cli import training
from dstack.cli.console import Mistake, note, say, warn
from dstack.cli.folds import choose_folds
from dstack.cli.options import Dialect, Request
from dstack.cli.portfolio import base_models
from dstack.cli.show import describe_columns, describe_results, describe_task
from dstack.cli.tables.output import check_outputs
from dstack.cli.tables.parquet import ParquetTable
from dstack.cli.tables.sources import open_table
from dstack.cli.training import Training
from dstack.data.messages import DataError
from dstack.data.notation import Notation
from dstack.engine import threads as thread_limits
from dstack.storage import Manifest


def run(request: Request, dialect: Dialect) -> None:
    """Fit and save a stack. The model is on disk before anything optional is begun."""
    _check(request)
    data = read_table(request, dialect)
    cv, folds = choose_folds(request, data)
    facts = _facts(request, data) | {"folds": folds}
    say(f"{describe_columns(facts)}\n\n{describe_task(facts)}\n")

    # To the library, n_jobs=1 is one fit at a time, on as many threads as each model likes.
    with (
        _cache(request) as memory,
        thread_limits.limit(1 if request.jobs == 1 else None, blas=True),
    ):
        stack = _stack(request, data, cv, memory)
        note(f"Fitting {', '.join(name for name, _ in stack.estimators)}.")
        with _failures(request):
            stack.fit(data.table.X, data.y, **data.metadata)
        stack._schema = data.table.schema
        # These mean nothing where the model is used, and its file must not name this package.
        stack.set_params(memory=None, scheduler=None, verbose=0)
        if request.time is not None:
            stack.set_params(cv=TimeSeriesSplit(request.folds))
        manifest = storage.describe(stack) | facts
        storage.write(stack, request.out, manifest)
        note(f"Saved {request.out}.")
        say(describe_results(manifest))
        if request.evaluate and (
            verdict := _verdict(request, data, _stack(request, data, cv, memory))
        ):
            manifest["verdict"] = verdict
            storage.write(stack, request.out, manifest)
            say(f"\n{verdict}")
    if request.report is not None:
        from dstack.cli.report import write_report

        write_report(stack, manifest, request.report)
        note(f"Wrote {request.report}.")


def _check(request: Request) -> None:
    if request.group is not None and request.time is not None:
        raise Mistake("Folds can follow --group or --time, not both. Leave one out.")
    if request.jobs == 0:
        raise Mistake("--jobs 0 would use no core. Give 1 or more, or leave it out for all.")
    if request.scheduler is not None and "://" not in request.scheduler:
        raise Mistake(
            f"--scheduler {request.scheduler} is not an address. Give one like tcp://HOST:8786."
        )
    check_outputs([request.out, request.report], [Path(request.table)])


def read_table(request: Request, dialect: Dialect) -> Training:
    """Read, type and check the training table. Large Parquet stays on disk."""
    table = open_table(request.table, dialect)
    roles = training.assign_roles(table, request)
    notation = Notation(
        table.sep, dialect.decimal, dialect.dates,
        missing=dialect.missing, not_missing=dialect.not_missing,
    )  # fmt: skip
    if isinstance(table, ParquetTable) and sum(table.sizes) * len(roles.used) > training.MAX_CELLS:
        from dstack.cli.large import read_lazily

        return read_lazily(table, roles, request, notation)
    return training.read_training(table, roles, request, notation)


def _stack(request: Request, data: Training, cv: Any, memory: str | None) -> Any:
    kind = dstack.StackingRegressor if data.target.classes is None else dstack.StackingClassifier
    return kind(
        base_models(request, data),
        "auto",
        cv=cv,
        # The fold models' mean is as good as a refit, unless most of them lack the latest rows.
        refit=request.time is not None,
        n_jobs=request.jobs,
        scheduler=request.scheduler,
        memory=memory,
        time_limit=request.time_limit,
        random_state=request.seed,
        verbose=int(sys.stderr.isatty()),
    )


def _verdict(request: Request, data: Training, stack: Any) -> str | None:
    note("Evaluating the stack by nested cross-validation.")
    try:
        with _failures(request):
            return str(dstack.evaluate(stack, data.table.X, data.y, **data.metadata))
    except Mistake as error:
        warn(f"The model is saved, but there is no verdict. {error.message}")
        return None


@contextmanager
def _cache(request: Request) -> Iterator[str | None]:
    """Give the stack's `memory`. The evaluation needs the fit's own folds again."""
    if request.cache is not None or not request.evaluate:
        yield None if request.cache is None else str(request.cache)
    else:
        with tempfile.TemporaryDirectory(prefix="dstack-") as folder:
            yield folder


@contextmanager
def _failures(request: Request) -> Iterator[None]:
    """The library's errors name their cause, and their notes the model and the fold."""
    try:
        yield
    except (ValueError, OSError, RuntimeError, ImportError, MemoryError) as error:
        said = error.for_command_line if isinstance(error, DataError) else str(error)
        text = " ".join([said, *getattr(error, "__notes__", [])[:1]])
        if isinstance(error, TimeoutError) and request.time_limit is not None:
            text += " Raise --time-limit, or choose quicker --models."
        raise Mistake(f"The fit failed: {text}") from error


def _facts(request: Request, data: Training) -> Manifest:
    """Return what the manifest says of the table."""
    return {
        "table": Path(request.table).name,
        "target": data.target.name,
        "task": data.target.task,
        "class_rows": data.target.classes,
        "rows": data.table.rows,
        "rows_without_target": data.unlabelled,
        **data.table.schema.to_manifest(),
    }
