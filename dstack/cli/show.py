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
_PLAIN_METRICS = {
    "neg_log_loss": ("log loss", "It judges the probabilities. A confident mistake costs most."),
    "neg_brier_score": ("Brier score", "It is the mean squared error of the probabilities."),
    "roc_auc": ("AUC", "It says how well the rows are ranked: 0.5 is guessing, and 1 is perfect."),
    "average_precision": ("average precision", "It says how well positive rows are ranked first."),
    "accuracy": ("accuracy", "It is the share of the predictions that are right."),
    "balanced_accuracy": ("balanced accuracy", "It is the recall, averaged over the classes."),
    "f1": ("F1 score", "It is the harmonic mean of precision and recall."),
    "f1_macro": ("macro F1 score", "It is the mean F1 score of the classes, rare or common."),
    "precision": ("precision", "It is the share of the positive predictions that are right."),
    "recall": ("recall", "It is the share of the positive rows that are found."),
    "r2": ("R²", "It is the share of the variation that is explained: 1 is perfect."),
    "neg_mean_absolute_error": ("mean absolute error (MAE)", "It is in the target's own units."),
    "neg_root_mean_squared_error": (
        "root mean squared error (RMSE)",
        "It is in the target's own units, and large errors count more than in a plain average.",
    ),
    "neg_mean_squared_error": ("mean squared error (MSE)", "It is in the target's units, squared."),
    "neg_mean_absolute_percentage_error": (
        "mean absolute percentage error (MAPE)",
        "0.1 means that predictions are off by 10% on average.",
    ),
    "neg_root_mean_squared_log_error": (
        "root mean squared log error (RMSLE)",
        "0.1 means that predictions are off by about 10%.",
    ),
}


def run(path: Path) -> None:
    """Print what the manifest says."""
    with reading_manifest(path):
        manifest = storage.read_manifest(path)
        libraries = {"Python": manifest["python"], **manifest["libraries"]}
        parts = [
            f"{manifest['model']}, saved {manifest.get('created')}, format {manifest['format']}",
            describe_columns(manifest),
            describe_task(manifest),
            describe_notes(manifest.get("notes") or ()),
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
        ends = (end if isinstance(end, str) else _number(end) for end in column["range"])
        return f"{' to '.join(ends)} {column.get('unit', '')}".rstrip()
    return some(column.get("categories", ()), 3)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e6 <= abs(value) < 1e16 else f"{value:,.7g}"


def describe_task(manifest: Manifest) -> str:
    """Say what is predicted, and from how many rows."""
    if "target" not in manifest:
        return f"Classes: {some(manifest['classes'], 20)}" if manifest.get("classes") else ""
    lines = [
        f"Task: {manifest['task']} of {manifest['target']!r}, from {count(manifest['rows'], 'row')}"
        + (f", on {manifest['folds']}." if "folds" in manifest else ".")
    ]
    if manifest.get("target_clock"):
        lines.append("The target is in seconds.")
    if sizes := manifest.get("class_rows"):
        lines.append("Classes: " + ", ".join(f"{label!r} ({n:,})" for label, n in sizes.items()))
    if unlabelled := manifest.get("rows_without_target"):
        lines.append(f"Left out {count(unlabelled, 'row')} with no target.")
    return "\n".join(lines)


def describe_notes(notes: Sequence[str]) -> str:
    """Return a list of what was decided about the table, or "" if nothing was."""
    return "\n- ".join(["Notes:", *notes]) if notes else ""


def plain_metric(scorer: str) -> tuple[str, str]:
    """Return the plain name of what a scorer measures, and a sentence on what it means, or ""."""
    return _PLAIN_METRICS.get(scorer, (scorer.removeprefix("neg_").replace("_", " "), ""))


def describe_metric(manifest: Manifest) -> str:
    """Name the score as it is printed, with scikit-learn's sign."""
    name = manifest.get("scoring") or _DEFAULT_SCORING.get(manifest.get("task", ""), "score")
    short = plain_metric(name)[0].rpartition("(")[2].rstrip(")")
    return f"negative {short}" if name.startswith("neg_") else name


def describe_positive(manifest: Manifest) -> str:
    """Say which class the metric takes as positive, and the threshold, where there are any."""
    lines = []
    if (positive := manifest.get("positive")) is not None:
        why = "" if positive in ("1", "1.0", "True") else ", the rarer of the two"
        lines.append(f"The positive class is {positive!r}{why}.")
    if (threshold := manifest.get("threshold")) is not None:
        first, second = manifest["classes"]
        other = f" So {first!r} needs a probability above {1 - threshold:.3g}." * (
            positive == first
        )
        lines.append(
            f"The threshold is {threshold:.3g}: {second!r} is predicted where its probability is "
            f"at least that.{other}"
        )
    if factors := manifest.get("class_factors"):
        pairs = zip(manifest["classes"], factors, strict=True)
        lines.append(
            "Each class's probability is multiplied by a factor, and the largest result is "
            "predicted. The factors are "
            + ", ".join(f"{label!r} {factor:.3g}" for label, factor in pairs)
            + "."
        )
    return "\n".join(lines)


def describe_results(manifest: Manifest) -> str:
    """Return the leaderboard, and the verdict if there is one."""
    if not manifest.get("leaderboard"):
        shares = ", ".join(f"{name!r} {share:.3f}" for name, share in shares_of(manifest).items())
        lines = [
            f"{_share_name(manifest).title()}s: {shares}" if shares else "",
            describe_scores(manifest),
            describe_positive(manifest),
        ]
        return "\n".join(filter(None, lines))
    header, rows = leaderboard_table(manifest)
    board = f"Leaderboard ({describe_metric(manifest)} on held-out rows; greater is better):\n"
    board += text_table(rows, header, "l" + "r" * (len(header) - 1))
    parts = [board, describe_scores(manifest), describe_positive(manifest), manifest.get("verdict")]
    return "\n\n".join(filter(None, parts))


def describe_scores(manifest: Manifest) -> str:
    """Return the stack's held-out score, beside its best model's and a constant's."""
    if not (scores := manifest.get("cv_scores")):
        return ""
    names = {
        "stack": "stack",
        "single_model": f"best single model ({scores['model']})",
        "constant": "best constant answer",
    }
    rows = [(name, figure(scores[key])) for key, name in names.items() if scores[key] is not None]
    known = scores["stack"] is not None and scores["constant"] is not None
    useless = known and scores["stack"] <= scores["constant"]
    return (
        f"Held-out score ({describe_metric(manifest)} on the same {count(scores['rows'], 'row')}; "
        f"greater is better):\n{text_table(rows, ['', 'score'], 'lr')}"
        + "\nThe stack is no better than predicting the same value for every row."
        * useless
    )


def leaderboard_table(manifest: Manifest, sign: int = 1) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of the leaderboard, with the columns that are known."""
    board = manifest["leaderboard"]
    names = [row["model"] for row in board]
    columns = {
        "model": names,
        "score": [figure(row["score"] and sign * row["score"]) for row in board],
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
    value = 0 if abs(value) < 1e-14 else value  # such as a constant's R², which is only rounding
    precision = max(digits, len(str(round(abs(value)))))
    rounded = Decimal(f"{value + 0.0:.{precision}g}")  # Adding zero turns -0 into 0.
    return f"{rounded:f}" if -9 < rounded.adjusted() < 15 else f"{value:.{digits}g}"


def text_table(rows: Sequence[Sequence[str]], header: list[str], sides: str) -> str:
    """Lay out rows of text, each column to the "l"eft or the "r"ight."""
    align = ["left" if side == "l" else "right" for side in sides]
    return tabulate(rows, header, disable_numparse=True, colalign=align)
