"""Plot which worker ran which fit, and when."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from sklearn.utils.validation import check_is_fitted

from dstack.plot.legend import add_legend
from dstack.stacking.docstrings import with_shared_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from dstack.stacking.fit.results import Fit

_MOST_IN_LEGEND = 20
_MOST_LABELS = 32
# A fit's start and length come from different clocks, so neighbours can seem to overlap.
_SLACK_SECONDS = 1e-3


@with_shared_text
def timeline(stack: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each fit of a base model, in a row for each worker.

    A worker that ran several fits at once gets several rows. Fits on all the rows (refits
    and out-of-bag fits) are hatched, and the fits of models that a race retired are thin.
    Cached fits and shared preprocessing steps are not shown. Nor are fits that spare
    workers started for a model that was then retired.

    Parameters
    ----------
    stack : estimator
        A fitted stack or AutoStack.
    $ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    $diabetes_stack
    >>> from dstack import plot
    >>> ax = plot.timeline(stack)
    >>> len(ax.patches)  # two models, each with five folds and a refit
    12
    """
    check_is_fitted(stack, "fits_")
    fits = [fit for fit in stack.fits_ if not fit.cached]
    if not fits:
        raise ValueError(
            "This stack ran no fit of its own, so it has no timeline: its models were prefit or "
            "came from the cache. Fit it with memory=None to see one."
        )
    rows, labels = _rows(fits)
    colors = _colors(list(dict.fromkeys(fit.model for fit in fits)))
    keys = {} if len(colors) > _MOST_IN_LEGEND else colors
    if ax is None:
        size = (9, max(min(1.8 + 0.3 * len(rows), 10), 0.23 * (len(keys) + 4)))
        _, ax = plt.subplots(figsize=size, layout="constrained")
    retired = {name for name in stack.shortcuts_ if stack.named_estimators_[name] == "drop"}
    origin = min(fit.started for fit in fits)
    for place, row in enumerate(rows):
        ax.barh(
            place,
            [fit.seconds for fit in row],
            height=[0.3 if fit.model in retired else 0.8 for fit in row],
            left=[fit.started - origin for fit in row],
            color=[colors[fit.model] for fit in row],
            hatch=["//" if fit.fold is None else "" for fit in row],
            edgecolor="white",
            linewidth=0.5,
        )
    ticks = list(labels)[:: -(-len(labels) // _MOST_LABELS)]
    ax.set_yticks(ticks, [labels[tick] for tick in ticks], parse_math=False)
    ax.set(xlabel="seconds since the first fit began", ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    entries: list[tuple[str, Any]] = [
        (name, Line2D([], [], color=color, linewidth=3) if name in retired else Patch(color=color))
        for name, color in keys.items()
    ]
    if any(fit.fold is None for fit in fits):
        entries.append(("on all rows", Patch(facecolor="gray", edgecolor="white", hatch="//")))
    if retired:
        entries.append(("retired", Line2D([], [], color="gray", linewidth=3)))
    handles = [patch for _, patch in entries]
    outside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    columns = math.ceil(0.22 * len(entries) / ax.figure.bbox.height * ax.figure.dpi)
    add_legend(ax, handles, (name for name, _ in entries), ncols=columns, **outside)
    return ax


def _rows(fits: Sequence[Fit]) -> tuple[list[list[Fit]], dict[int, str]]:
    """Return rows of fits that do not overlap, and the row at which each worker begins."""
    lanes: dict[str, list[list[Fit]]] = {}
    for fit in sorted(fits, key=lambda fit: fit.started):
        own = lanes.setdefault(fit.worker, [])
        for lane in own:
            if lane[-1].started + lane[-1].seconds <= fit.started + _SLACK_SECONDS:
                lane.append(fit)
                break
        else:
            own.append([fit])
    rows: list[list[Fit]] = []
    labels = {}
    for worker in sorted(lanes, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        labels[len(rows)] = worker
        rows += lanes[worker]
    return rows, labels


def _colors(models: Sequence[str]) -> dict[str, Any]:
    if len(models) <= 10:
        return {name: plt.get_cmap("tab10")(i) for i, name in enumerate(models)}
    return dict(zip(models, plt.get_cmap("turbo")(np.linspace(0, 1, len(models))), strict=True))
