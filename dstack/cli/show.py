"""`dstack show`, and the descriptions of a manifest that `dstack fit` prints too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tabulate import tabulate

from dstack import storage
from dstack.cli.console import Mistake, say
from dstack.data.messages import count, some
from dstack.storage import Manifest

SCORES = {"classification": "negative log loss", "regression": "negative RMSE"}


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
    return _table(rows, ["column", "type", "missing", "values"], "llrl") if rows else ""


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


def describe_results(manifest: Manifest) -> str:
    """Return the leaderboard, and the verdict if there is one."""
    if not manifest.get("leaderboard"):
        return ""
    rows = leaderboard_rows(manifest)
    header = ["model", "score", "std", "fit seconds", "weight"][: len(rows[0])]
    score = SCORES.get(manifest.get("task", ""), "score")
    board = f"Leaderboard ({score} on held-out rows; greater is better):\n"
    board += _table(rows, header, "lrrrr"[: len(header)])
    return "\n\n".join(filter(None, [board, manifest.get("verdict")]))


def leaderboard_rows(manifest: Manifest) -> list[list[str]]:
    """Return each model's name, score, deviation and seconds, and its weight if it has one."""
    weights = manifest.get("weights")
    return [
        [
            row["model"],
            *("" if row[figure] is None else f"{row[figure]:.5g}" for figure in ("score", "std")),
            f"{row['fit_seconds']:.1f}",
            *([f"{weights[row['model']]:.3f}"] if weights else []),
        ]
        for row in manifest["leaderboard"]
    ]


def _table(rows: Sequence[Sequence[str]], header: list[str], sides: str) -> str:
    align = ["left" if side == "l" else "right" for side in sides]
    return tabulate(rows, header, disable_numparse=True, colalign=align)
