"""The commands and their arguments. Each imports its work when it runs, so `--help` is quick."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import dstack
from dstack.auto.configurations import DEFAULT, NAMES
from dstack.cli.console import Mistake, is_new, note, require, warn
from dstack.data.messages import DataError, DataMessage, DataNote, DataWarning, some, taking_notes

_FOR_REPORTS = ("jinja2", "matplotlib")
# A small fold has fewer rows than landmarks, and uses them all; LightGBM 4.6 names columns itself.
_HARMLESS = "n_components > n_samples|n_quantiles .* is greater|X does not have valid .* but LGBM"
_TYPES = ("number", "category", "text", "date")
_PATH = click.Path(path_type=Path, readable=False)
_METRICS = "The metric: auc, f1, mae, rmsle, or the name of any scikit-learn scorer."
_REPORT = click.option(
    "--report", metavar="FILE.html", type=_PATH, help="Write a report as a single HTML file."
)
_MODEL_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _separator(context: Any, option: Any, value: str | None) -> str | None:
    value = "\t" if value in ("tab", "\\t") else value
    if value is not None and (len(value) != 1 or value in '"\r\n'):
        raise click.BadParameter(f"{value!r} cannot separate fields. Give one character, or 'tab'.")
    return value


def _models(context: Any, option: Any, value: str | None) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = tuple(dict.fromkeys(name.strip().lower() for name in value.split(",")))
    if unknown := [name for name in names if name not in NAMES]:
        known = ", ".join(NAMES)
        raise click.BadParameter(f"no model is called {some(unknown)}. Choose from {known}.")
    return names


def _types(context: Any, option: Any, values: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    pairs = []
    for value in values:
        name, _, kind = value.rpartition("=")  # A column's name may have "=" in it.
        if not name or kind.strip().lower() not in _TYPES:
            raise click.BadParameter(
                f"{value!r} is not COL=TYPE, such as zip=category. A type is one of "
                f"{', '.join(_TYPES)}; a duration or a time of day is a number."
            )
        pairs.append((name, kind.strip().lower()))
    return tuple(pairs)


def _dialect_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--sep", metavar="CHAR", callback=_separator,
                     help="Field separator.  [default: , ; tab or |, as found in the header]"),
        click.option("--decimal", type=click.Choice([".", ","]),
                     help="Decimal mark.  [default: found from the numbers]"),
        click.option("--encoding", metavar="NAME", default="utf-8", show_default=True,
                     help="The file's text encoding, such as cp1252 or utf-16."),
        click.option("--skip", metavar="N", type=click.IntRange(0), default=0,
                     help="Lines to skip before looking for the header."),
        click.option("--sheet", metavar="NAME",
                     help="The sheet of an .xlsx file, by name or number.  [default: the first]"),
        click.option("--dates", type=click.Choice(["dmy", "mdy", "ymd"]),
                     help="The order of day, month and year in 01/02/24."),
        click.option("--missing", metavar="MARK", multiple=True,
                     help="Also read MARK, such as -200, as a missing value. Repeatable."),
        click.option("--not-missing", metavar="MARK", multiple=True,
                     help="Read MARK, such as NA, as a label, not as missing. Repeatable."),
    ]  # fmt: skip
    for option in reversed(options):
        command = option(command)
    return command


def _take_dialect(given: dict[str, Any]) -> Any:
    """Remove the options that describe the table's format from `given`, and return them."""
    from dstack.cli.tables.table import Dialect

    return Dialect(*(given.pop(name) for name in Dialect._fields))


@contextmanager
def _plain_messages(*needs: str) -> Iterator[None]:
    """Show warnings and file errors as plain messages, with no traceback."""
    require(*needs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _HARMLESS)
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = _show_warning
        try:
            yield
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except DataError as error:
            raise Mistake(error.for_command_line) from error
        except OSError as error:
            raise Mistake(str(error)) from error


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    text = message.for_command_line if isinstance(message, DataMessage) else str(message)
    if is_new(text):
        (note if isinstance(message, DataNote) else warn)(text)


class _Program(click.Group):
    """Behaves on Windows as it does elsewhere."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # Redirected output has an encoding such as cp1252, which lacks most of the world's letters.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        # click would expand *, ~ and %NAME% in every argument, even in quotes.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})


@click.group(
    cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(dstack.__version__, prog_name="dstack")
def main() -> None:
    """Fit a stacked ensemble to a table, on this machine or a Dask cluster, and predict with it.

    \b
      dstack fit loans.csv --target repaid --out loans.dstack
      dstack predict loans.dstack applicants.csv --proba --keep id --out scores.csv
      dstack score loans.dstack later.csv --metric auc
      dstack show loans.dstack
    """


@main.command(short_help="Fit a stack to a table, and save it.")
@click.argument("table")
@click.option("--target", metavar="COL", required=True, help="The column to predict.")
@click.option("--out", metavar="MODEL", type=_PATH, required=True, help="The model file to write.")
@click.option(
    "--group",
    metavar="COL",
    help="Keep rows with the same value, such as a customer ID, in the same fold.",
)
@click.option(
    "--time",
    metavar="COL",
    help="Order the folds by this column, so that models are scored only on later rows.  "
    "[default: a date column by which the rows are sorted]",
)
@click.option("--no-time", is_flag=True, help="Shuffle the rows, even if they are in date order.")
@click.option("--weight", metavar="COL", help="The column of row weights.")
@click.option("--drop", metavar="COL", multiple=True, help="Leave a column out. Repeatable.")
@click.option(
    "--type",
    "types",
    metavar="COL=TYPE",
    multiple=True,
    callback=_types,
    help="Set a column's type (number, category, text or date) and always use it. Repeatable.",
)
@click.option(
    "--category",
    metavar="COL",
    multiple=True,
    help="Short for --type COL=category, for codes such as postcodes. Repeatable.",
)
@click.option(
    "--task",
    type=click.Choice(["auto", "classification", "regression"]),
    default="auto",
    help="By default, a target of text or of at most 10 distinct integers is a classification.",
)
@click.option("--metric", metavar="NAME", help=f"{_METRICS}  [default: log loss or RMSE]")
@click.option(
    "--budget",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    help="Search for the best stack for this long.  [default: a quick, fixed set of models]",
)
@click.option(
    "--models",
    metavar="A,B,C",
    callback=_models,
    help=f"The built-in models to fit.  [default without --budget: {', '.join(DEFAULT)}]",
)
@click.option(
    "--folds",
    metavar="K",
    type=click.IntRange(2, 100),
    help="The number of cross-validation folds.  [default: 5; --budget may choose another]",
)
@click.option(
    "--evaluate",
    is_flag=True,
    help="Test whether the stack beats its best model. Takes about three times as long.",
)
@click.option(
    "--time-limit",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    help="Stop fitting after this long, and use the models that have finished.",
)
@click.option(
    "--cache",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Store finished fits in this folder, and reuse them in later runs.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Fit on a Dask cluster: tcp://HOST:8786.")
@click.option("--jobs", metavar="N", type=int, default=-1, help="Cores to use.  [default: all]")
@click.option(
    "--seed",
    metavar="N",
    type=click.IntRange(0, 2**31 - 1),
    default=0,
    help="The same seed gives the same model.  [default: 0]",
)
@click.option(
    "--refit/--no-refit",
    default=None,
    help="Fit each model again on all rows, which gives a smaller model that predicts faster.  "
    "[default: only with folds in time order]",
)
@click.option("--slim", is_flag=True, help="Save only what is needed to predict.")
@click.option(
    "--keep-rows",
    is_flag=True,
    help="Also save each training row's target and held-out predictions, for use from Python.",
)
@_REPORT
@_dialect_options
def fit(**given: Any) -> None:
    """Fit a stack that predicts one column of TABLE from the others, and save it.

    TABLE is a CSV or TSV file with a header (also .gz, .bz2, .xz or .zip), an .xlsx workbook, a
    Parquet file, or a folder or quoted glob of Parquet files, which may be larger than memory.
    """
    with _plain_messages(*(_FOR_REPORTS if given["report"] else ())):
        from dstack.cli.fit import run
        from dstack.cli.training import Request

        dialect = _take_dialect(given)
        run(Request(**given), dialect)


@main.command(short_help="Predict for each row of a table.")
@click.argument("model", type=_MODEL_FILE)
@click.argument("table")
@click.option(
    "--out",
    metavar="FILE",
    type=_PATH,
    help="A .csv, .tsv, .xlsx or .parquet file.  [default: CSV on standard output]",
)
@click.option("--proba", is_flag=True, help="Add a column proba_<class> for each class.")
@click.option(
    "--interval",
    metavar="LEVEL",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Add columns low and high: a prediction interval with this coverage, such as 0.9.",
)
@click.option(
    "--reasons",
    metavar="N",
    type=click.IntRange(1),
    help="Add the N columns that moved each prediction most, with their values and shares.",
)
@click.option(
    "--keep",
    metavar="COL",
    multiple=True,
    help="Copy a column, such as an id, to the output. Repeatable.",
)
@_dialect_options
def predict(model: Path, table: str, **given: Any) -> None:
    """Write a column `prediction` with one row for each row of TABLE, in the same order.

    TABLE needs the columns that MODEL was fitted on, in any order. Loading MODEL runs code from
    it: use only files that you trust.
    """
    with _plain_messages(*(["shap"] if given["reasons"] else [])):
        from dstack.cli.predict import run

        dialect = _take_dialect(given)
        run(model, table, dialect, **given)


@main.command(short_help="Score a model on a labelled table.")
@click.argument("model", type=_MODEL_FILE)
@click.argument("table")
@click.option("--metric", metavar="NAME", help=f"{_METRICS}  [default: the model's own]")
@click.option(
    "--target", metavar="COL", help="The column of true values.  [default: as in training]"
)
@click.option("--weight", metavar="COL", help="The column of row weights.")
@_REPORT
@_dialect_options
def score(model: Path, table: str, **given: Any) -> None:
    """Print the score of each model in MODEL, and of the stack, on the rows of TABLE.

    It also names the columns that have drifted from the training table. Loading MODEL runs code
    from it: use only files that you trust.
    """
    with (
        _plain_messages(*(_FOR_REPORTS if given["report"] else ())),
        taking_notes(command_line=True) as notes,
    ):
        from dstack.cli.score import run

        dialect = _take_dialect(given)
        run(model, table, dialect, notes, **given)


@main.command(short_help="Describe a model file.")
@click.argument("model", type=_MODEL_FILE)
def show(model: Path) -> None:
    """Print MODEL's columns, leaderboard and library versions. No code from the file is run."""
    with _plain_messages():
        from dstack.cli.show import run

        run(model)
