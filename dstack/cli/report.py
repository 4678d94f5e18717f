"""`--report`: one HTML page that needs no other file and runs no script."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from sklearn.base import is_classifier

from dstack import plot, storage
from dstack.cli import show
from dstack.combine.pool import PoolClassifier, PoolRegressor
from dstack.storage import Manifest


def write_report(stack: Any, manifest: Manifest, path: Path) -> None:
    """Write the page for a fitted stack and its manifest."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dstack.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    ran = [fit for fit in stack.fits_ if not fit.cached]
    workers, models = len({fit.worker for fit in ran}), len(stack.estimators_)
    weights = manifest["weights"] or _blend(stack)
    page = templates.get_template("report.html").render(
        m=manifest,
        missing_of=show.missing_of,
        values_of=show.values_of,
        score=show.SCORES[manifest["task"]],
        board=show.leaderboard_rows(manifest | {"weights": weights}),
        weights=weights,
        dropped=stack.errors_,
        scores=_picture(plot.leaderboard, stack, 1.2 + 0.35 * models),
        correlation=_picture(plot.correlation, stack, 5) if models > 1 else None,
        timeline=_picture(plot.timeline, stack, min(12, 2 + 0.3 * workers)) if ran else None,
    )
    with storage.replacing(path) as file:
        file.write(page.encode())


def _blend(stack: Any) -> dict[str, float]:
    """Return the weights that "pool" gives the models, for a level 2 that has none of its own."""
    names = [name for name, model in stack.named_estimators_.items() if model != "drop"]
    held, rows = stack._held_out, ~np.isnan(stack.oof_).any(axis=1)
    weight = held["sample_weight"]
    pool = (PoolClassifier if is_classifier(stack) else PoolRegressor)(len(names))
    pool.fit(stack.oof_[rows], held["y"][rows], None if weight is None else weight[rows])
    return dict(zip(names, map(float, pool.weights_), strict=True))


def _picture(draw: Callable[..., Any], stack: Any, height: float) -> str:
    """Return a data address. A bare Figure needs no display."""
    figure, image = Figure((8, height), layout="constrained"), io.BytesIO()
    draw(stack, ax=figure.subplots())
    figure.savefig(image, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
