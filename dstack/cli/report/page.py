"""Fill the report's templates. The page needs no other file and runs no script."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix

from dstack import plot, storage
from dstack.auto.importance import MOST_COLUMNS
from dstack.cli import show
from dstack.cli.quality import Predictions
from dstack.cli.report import charts
from dstack.storage import Manifest

_COLUMNS_SHOWN = 25
_CLASSES_IN_A_MATRIX = 12
_ROUNDING = 1e-9


def write_fit_report(
    stack: Any,
    manifest: Manifest,
    found: Predictions,
    importances: pd.DataFrame | None,
    evaluation: Any,
    path: Path,
) -> None:
    """Write the page for a fitted stack, given its held-out predictions and any `evaluation`."""
    ran = [fit for fit in stack.fits_ if not fit.cached]
    height = min(12, 2 + 0.3 * len({fit.worker for fit in ran}))
    header, rows = show.leaderboard_table(manifest, _sign(found))
    scores, models = stack.cv_scores(), len(stack.estimators_)
    side = min(8, 3.5 + 0.3 * models)
    _write(
        "fit.html", manifest, found, importances, path,
        scores=(scores["stack"], scores["single model"], scores["constant"]),
        single=scores.attrs["model"],
        header=header,
        board=rows,
        shares=show.shares_of(manifest),
        dropped=stack.errors_,
        missing_of=show.missing_of,
        values_of=show.values_of,
        correlation=charts.picture(plot.correlation, stack, size=(side, side))
        if models > 1 else None,
        correlation_width=6 * side,
        verdict=None if evaluation is None else _verdict(evaluation, _sign(found)),
        timeline=charts.picture(plot.timeline, stack, size=(7, height)) if ran else None,
    )  # fmt: skip


def write_score_report(
    facts: Manifest,
    found: Predictions,
    importances: pd.DataFrame | None,
    scores: Mapping[str, float],
    drifted: dict[str, str] | None,
    path: Path,
) -> None:
    """Write the page for a model's predictions of a labelled table. `scores` has the best first."""
    single = next((name for name in scores if name != "stack"), None) if "stack" in scores else None
    own = scores["stack"] if "stack" in scores else found.score()
    shown = _figures([_sign(found) * score for score in scores.values()], 5)
    _write(
        "score.html", facts, found, importances, path,
        scores=(own, math.nan if single is None else scores[single], found.constant_score()),
        single=single,
        board=list(zip(scores, shown, strict=True)),
        drifted=drifted,
    )  # fmt: skip


def _write(
    template: str,
    facts: Manifest,
    found: Predictions,
    importances: pd.DataFrame | None,
    path: Path,
    *,
    scores: tuple[float, float, float],
    **more: Any,
) -> None:
    """`scores` are those of the model, the best single model and the best constant answer."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dstack.cli.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"percent": _percent, "thousands": "{:,}".format}
    name, meaning = show.plain_metric(found.metric.name)
    page = templates.get_template(template).render(
        m=facts,
        rows=len(found.y),
        weighted=found.weight is not None,
        metric=name,
        meaning=meaning,
        better="Lower" if _sign(found) < 0 else "Higher",
        tiles=_figures([_sign(found) * score for score in scores], 4),
        no_better=scores[0] <= scores[2],
        threshold=show.describe_positive(facts),
        over_time=None if found.times is None else charts.picture(charts.error_over_time, found),
        most_columns=MOST_COLUMNS,
        **(_of_values(found) if found.metric.classes is None else _of_classes(found, facts)),
        **_of_columns(importances),
        **more,
    )
    with storage.replacing(path) as file:
        file.write(page.encode())


def _of_values(found: Predictions) -> dict[str, Any]:
    constant, errors = found.constant(), found.errors(found.predicted)
    error, constant_error = found.mean(errors), found.mean(found.errors(constant))
    return {
        "classes": None,
        "error": _figures([error], 4)[0],
        "constant": f"{constant:,.{_decimals(error, 3)}f}",
        "constant_error": _figures([constant_error], 4)[0],
        "against_actual": charts.picture(charts.predicted_against_actual, found),
        "error_sizes": charts.picture(charts.error_sizes, found),
    }


def _of_classes(found: Predictions, facts: Manifest) -> dict[str, Any]:
    classes = [str(label) for label in np.asarray(found.metric.classes)]
    right, codes = found.predicted == found.y, range(len(classes))
    figures: dict[str, Any] = {
        "classes": classes,
        "right": found.mean(right),
        "constant": classes[found.constant()],
        "constant_right": found.mean(found.y == found.constant()),
        "by_class": [
            {
                "label": classes[code],
                "rows": int((found.y == code).sum()),
                "recall": found.mean(right, found.y == code),
                "precision": found.mean(right, found.predicted == code),
            }
            for code in codes
        ],
        **dict.fromkeys(["positive", "confusion", "calibration", "roc", "precision_recall"]),
    }
    if len(classes) <= _CLASSES_IN_A_MATRIX:
        figures["confusion"] = confusion_matrix(found.y, found.predicted, labels=codes).tolist()
    if found.proba is not None:
        figures["calibration"] = charts.picture(charts.calibration, found)
    if len(classes) == 2:
        figures["positive"] = figures["by_class"][found.positive]
        if found.proba is not None and found.y.min() < found.y.max():
            # A threshold is for the second class.
            at = 0.5 if facts.get("threshold") is None else facts["threshold"]
            mark = f"threshold {100 * (at if found.positive else 1 - at):.3g}%"
            figures["roc"] = charts.picture(charts.roc, found, mark)
            figures["precision_recall"] = charts.picture(charts.precision_recall, found, mark)
    return figures


def _verdict(evaluation: Any, sign: int) -> dict[str, Any]:
    stack = evaluation.scores["stack"].mean()
    scores = _figures([sign * stack, sign * (stack - evaluation.gain)], 4)
    gains = (evaluation.gain, *evaluation.interval)
    sizes = _figures([abs(gain) for gain in gains], 3, alike=True)
    sides = ["better" if gain >= 0 else "worse" for gain in gains]
    return {
        "sentence": str(evaluation).splitlines()[0],
        "scores": scores if math.isfinite(evaluation.gain) else None,
        "gains": [f"{size} {side}" for size, side in zip(sizes, sides, strict=True)],
        "bounded": np.isfinite(evaluation.interval).all(),
    }


def _of_columns(importances: pd.DataFrame | None) -> dict[str, Any]:
    if importances is None:
        return {"importances": None}
    # A score that rises when a column is shuffled does so by chance.
    falls = importances["mean"][np.isfinite(importances["mean"])].clip(lower=0)
    shown = falls[:_COLUMNS_SHOWN]
    return {
        "importances": list(
            zip(shown.index, _figures(shown.tolist(), 3, alike=True), shown, strict=True)
        ),
        "other_columns": len(falls) - len(shown),
    }


def _sign(found: Predictions) -> int:
    """Return -1 for a metric that is an error, which scikit-learn makes negative."""
    return -1 if found.metric.name.startswith("neg_") else 1


def _figures(values: Sequence[float], digits: int, *, alike: bool = False) -> list[str]:
    """Format numbers to so many digits; `alike`, all to the decimals that the largest needs."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0)

    def text(value: float) -> str:
        if abs(value) <= _ROUNDING * largest:  # such as a constant's R²
            return "0"
        return f"{value:z,.{_decimals(largest if alike else value, digits)}f}"

    return [text(value) if math.isfinite(value) else "undefined" for value in values]


def _decimals(value: float, digits: int) -> int:
    return max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0


def _percent(share: float) -> str:
    """Format a share, with the decimals that keep a rare thing from reading as 0% or 100%."""
    if math.isnan(share):
        return "-"
    margin = min(share, 1 - share)
    return f"{share:.{max(1, -math.floor(math.log10(margin)) - 1) if margin > 1e-9 else 0}%}"
