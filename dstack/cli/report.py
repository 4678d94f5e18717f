"""`--report`: one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from dstack import plot, storage
from dstack.cli import show
from dstack.cli.quality import MAX_IMPORTANCE_COLUMNS, Predictions
from dstack.data.messages import quoted
from dstack.storage import Manifest

_POINTS = 3_000
_COLUMNS_SHOWN = 25


def write_fit_report(
    stack: Any, manifest: Manifest, found: Predictions, importances: pd.DataFrame | None, path: Path
) -> None:
    """Write the page for a fitted stack, given its manifest and its held-out predictions."""
    ran = [fit for fit in stack.fits_ if not fit.cached]
    workers, models = len({fit.worker for fit in ran}), len(stack.estimators_)
    header, rows = show.leaderboard_table(manifest)
    _write(
        "fit.html", manifest, found, importances, path,
        header=header,
        board=rows,
        shares=show.shares_of(manifest),
        dropped=stack.errors_,
        missing_of=show.missing_of,
        values_of=show.values_of,
        scores=_picture(plot.leaderboard, stack, 1.2 + 0.35 * len(rows)),
        correlation=_picture(plot.correlation, stack, 5) if models > 1 else None,
        timeline=_picture(plot.timeline, stack, min(12, 2 + 0.3 * workers)) if ran else None,
    )  # fmt: skip


def write_score_report(
    facts: Manifest,
    found: Predictions,
    importances: pd.DataFrame | None,
    board: Sequence[tuple[str, str]],
    drifted: dict[str, str] | None,
    path: Path,
) -> None:
    """Write the page for a model's predictions of a labelled table."""
    _write("score.html", facts, found, importances, path, board=board, drifted=drifted)


def _write(
    template: str,
    facts: Manifest,
    found: Predictions,
    importances: pd.DataFrame | None,
    path: Path,
    **more: Any,
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dstack.cli"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["figure"] = show.figure
    classes = found.metric.classes
    draw = _predicted_against_actual if classes is None else _calibration
    known = None if importances is None else importances[np.isfinite(importances["mean"])]
    page = templates.get_template(template).render(
        m=facts,
        metric=show.describe_metric(facts),
        positive=show.describe_positive(facts),
        score=found.score(),
        baseline=found.baseline(),
        classes=None if classes is None else [str(label) for label in classes],
        confusion=None
        if classes is None
        else confusion_matrix(found.y, found.predicted, labels=range(len(classes))).tolist(),
        picture=_picture(draw, found, 4.6) if classes is None or found.proba is not None else None,
        importances=None if known is None else list(known[:_COLUMNS_SHOWN].itertuples()),
        other_columns=0 if known is None else max(0, len(known) - _COLUMNS_SHOWN),
        most_columns=MAX_IMPORTANCE_COLUMNS,
        **more,
    )
    with storage.replacing(path) as file:
        file.write(page.encode())


def _predicted_against_actual(found: Predictions, ax: Any) -> None:
    rows = np.random.default_rng(0).permutation(len(found.y))[:_POINTS]
    predicted, actual = found.predicted[rows], found.y[rows]
    ax.scatter(predicted, actual, s=12, alpha=float(np.clip(300 / len(rows), 0.2, 0.7)), lw=0)
    ends = [min(predicted.min(), actual.min()), max(predicted.max(), actual.max())]
    ax.plot(ends, ends, "--", color="gray", label="exact")
    if ends[0] > 0 and actual.max() > 20 * np.median(actual):
        ax.set(xscale="log", yscale="log")
    ax.set(xlabel="predicted", ylabel="actual")
    ax.legend(loc="upper left")


def _calibration(found: Predictions, ax: Any) -> None:
    """Draw how often a class comes true against its probability: the likeliest one, of several."""
    proba, classes = np.asarray(found.proba), np.asarray(found.metric.classes).tolist()
    if len(classes) == 2:
        code = 1 if found.metric.positive is None else classes.index(found.metric.positive)
        which, hits, chances = quoted(classes[code]), found.y == code, proba[:, code]
    else:
        which, hits, chances = "the likeliest class", found.y == proba.argmax(1), proba.max(1)
    bins = int(np.clip(len(hits) // 30, 3, 10))
    true, predicted = calibration_curve(hits, chances.clip(0, 1), n_bins=bins, strategy="quantile")
    ax.plot([0, 1], [0, 1], "--", color="gray", label="perfectly calibrated")
    ax.plot(predicted, true, "o-", label="the model")
    ax.set_xlabel(f"predicted probability of {which}", parse_math=False)
    ax.set_ylabel("share of rows in which it is true")
    ax.legend(loc="upper left")


def _picture(draw: Callable[..., Any], subject: Any, height: float) -> str:
    """Return a drawing as a data address. A bare Figure needs no display."""
    figure, image = Figure((8, height), layout="constrained"), io.BytesIO()
    draw(subject, ax=figure.subplots())
    figure.savefig(image, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
