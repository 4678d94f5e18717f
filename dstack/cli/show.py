"""`dstack show`, and the descriptions of a manifest that `dstack fit` prints too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from tabulate import tabulate

from dstack import storage
from dstack.cli.console import Mistake, say
from dstack.data.messages import count, some
from dstack.storage import Manifest

_DEFAULT_SCORING = {"classification": "neg_log_loss", "regression": "neg_root_mean_squared_error"}
_IN_WORDS = {"neg_log_loss": "negative log loss", "neg_root_mean_squared_error": "negative RMSE"}


def run(path: Path) -> None:
    """Print what the manifest says."""
    with reading_manifest(path):
        manifest = storage.read_manifest(path)
        libraries = {"Python": manifest["python"], **manifest["libraries"]}
        parts = [
            f"{manifest['model']}, saved {manifest.get('created')}, format {manifest['format']}",
            describe_columns(manifest),
            describe_task(manifest),
            describe_results(manifest),
            "Made with " + ", ".join(f"{name} {version}" for name, version in libraries.items()),
        ]
    say("\n\n".join(filter(None, parts)))


@contextmanager
def reading_manifest(path: Path) -> Iterator[None]:
    """Turn whatever is wrong with a model file into a message."""
    try:
        yield
    except ValueError as error:
        raise Mistake(str(error)) from error
    except (KeyError, TypeError, AttributeError) as error:
        raise Mistake(f"The manifest of {path} is damaged ({error!r}). Fit it again.") from error


def describe_columns(manifest: Manifest) -> str:
    """Return a table of the input columns."""
    rows = [
        (c["name"], c["type"] or "", missing_of(c), values_of(c))
        for c in manifest.get("columns") or ()
    ]
    return text_table(rows, ["column", "type", "missing", "values"], "llrl") if rows else ""


def missing_of(column: dict[str, Any]) -> str:
    """Return the share of a column's rows that have no value."""
    share = column.get("missing")
    return "" if not share else "<0.1%" if share < 0.001 else f"{share:.1%}"


def values_of(column: dict[str, Any]) -> str:
    """Return a column's commonest categories, or its range."""
    if "range" in column:
        return " to ".join(
            end if isinstance(end, str) else f"{end:,.7g}" for end in column["range"]
        )
    return some(column.get("categories", ()), 3)


def describe_task(manifest: Manifest) -> str:
    """Say what is predicted, and from how many rows."""
    if "target" not in manifest:
        return f"Classes: {some(manifest['classes'], 20)}" if manifest.get("classes") else ""
    lines = [
        f"Task: {manifest['task']} of {manifest['target']!r}, from {count(manifest['rows'], 'row')}"
        f", on {manifest['folds']}."
    ]
    if sizes := manifest.get("class_rows"):
        lines.append("Classes: " + ", ".join(f"{label!r} ({n:,})" for label, n in sizes.items()))
    if unlabelled := manifest.get("rows_without_target"):
        lines.append(f"Left out {count(unlabelled, 'row')} with no target.")
    return "\n".join(lines)


def describe_metric(manifest: Manifest) -> str:
    """Name the score, with the name that the user gave if that is another."""
    given = manifest.get("metric")
    name = manifest.get("scoring") or _DEFAULT_SCORING.get(manifest.get("task", ""), "score")
    if given is None:
        return _IN_WORDS.get(name, name)
    return name if given == name else f"{'minus ' * name.startswith('neg_')}{given} [{name}]"


def describe_positive(manifest: Manifest) -> str:
    """Say which class the metric takes as positive, and the threshold, where there are any."""
    lines = []
    if (positive := manifest.get("positive")) is not None:
        why = "" if positive in ("1", "1.0", "True") else ": it is the rarer one, and no label is 1"
        lines.append(f"The positive class is {positive!r}{why}.")
    if (threshold := manifest.get("threshold")) is not None:
        first, second = manifest["classes"]
        other = f", so {first!r} where its own is above {1 - threshold:.3g}" * (positive == first)
        lines.append(
            f"The threshold is {threshold:.3g}: {second!r} is predicted where its probability is "
            f"at least that{other}. The base models are scored without it."
        )
    return "\n".join(lines)


def describe_results(manifest: Manifest) -> str:
    """Return the leaderboard, and the verdict if there is one."""
    if not manifest.get("leaderboard"):
        shares = ", ".join(f"{name!r} {share:.3f}" for name, share in shares_of(manifest).items())
        lines = [
            f"{_share_name(manifest).title()}s: {shares}" if shares else "",
            describe_positive(manifest),
        ]
        return "\n".join(filter(None, lines))
    header, rows = leaderboard_table(manifest)
    board = f"Leaderboard ({describe_metric(manifest)} on held-out rows; greater is better):\n"
    board += text_table(rows, header, "l" + "r" * (len(header) - 1))
    return "\n\n".join(filter(None, [board, describe_positive(manifest), manifest.get("verdict")]))


def leaderboard_table(manifest: Manifest) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of the leaderboard, with the columns that are known."""
    board = manifest["leaderboard"]
    names = [row["model"] for row in board]
    columns = {
        "model": names,
        "score": [figure(row["score"]) for row in board],
        "std": [figure(row["std"]) for row in board],
        "fit seconds": [f"{row['fit_seconds']:.1f}" for row in board],
    }
    if rows := manifest.get("model_rows"):
        columns["rows learnt from"] = [f"{rows[name]:,}" if name in rows else "" for name in names]
    if any(row.get("retired") for row in board):
        columns["retired after"] = [
            count(r["folds"], "fold") if r["retired"] else "" for r in board
        ]
    if shares := shares_of(manifest):
        columns[_share_name(manifest)] = [f"{shares.get(name, 0):.3f}" for name in names]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def shares_of(manifest: Manifest) -> dict[str, float]:
    """Return the models' weights or, where level 2 has none, their contributions."""
    return manifest.get("weights") or manifest.get("contributions") or {}


def _share_name(manifest: Manifest) -> str:
    return "weight" if manifest.get("weights") else "contribution"


def figure(value: float | None, digits: int = 5) -> str:
    """Format a score to so many significant digits, or to a whole number, with no exponent."""
    if value is None:
        return ""
    if not math.isfinite(value):
        return "undefined"
    precision = max(digits, len(str(round(abs(value)))))
    rounded = Decimal(f"{value + 0.0:.{precision}g}")  # Adding zero turns -0 into 0.
    return f"{rounded:f}" if -9 < rounded.adjusted() < 15 else f"{value:.{digits}g}"


def text_table(rows: Sequence[Sequence[str]], header: list[str], sides: str) -> str:
    """Lay out rows of text, each column to the "l"eft or the "r"ight."""
    align = ["left" if side == "l" else "right" for side in sides]
    return tabulate(rows, header, disable_numparse=True, colalign=align)
