"""Plot the base models' scores, and the correlations of their errors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from sklearn.utils.validation import check_is_fitted

from dstack.stacking.docstrings import with_shared_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_WITH_NUMBERS = 15


@with_shared_text
def leaderboard(stack: Any, *, scoring: Any = None, ax: Axes | None = None) -> Axes:
    """Draw each base model's out-of-fold score, with its spread over the folds.

    The best model is at the top. If the stack has `weights_`, they are shown on the right.

    Parameters
    ----------
    stack : estimator
        A fitted stack, AutoStack or blend.
    scoring : str or callable, default=None
        The metric. None means the default of the stack's `leaderboard` method.
    $ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    $diabetes_stack
    >>> from dstack import plot
    >>> ax = plot.leaderboard(stack, scoring="r2")
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['ridge', 'knn']
    """
    table = stack.leaderboard(scoring)
    if ax is None:
        _, ax = plt.subplots(figsize=(7, 1.3 + 0.3 * len(table)), layout="constrained")
    places = np.arange(len(table))
    # Points, because a bar from zero would hide the differences and mislead for a negated loss.
    retired = np.asarray(table.get("retired", np.zeros(len(table))), dtype=bool)
    for out in np.unique(retired):
        rows, colour = retired == out, "darkgray" if out else "C0"
        scores, spreads = table["score"][rows], table["std"][rows]
        ax.errorbar(scores, places[rows], xerr=spreads, fmt="o", capsize=3, color=colour)
    names = [name + " (retired)" * int(out) for name, out in zip(table.index, retired, strict=True)]
    ax.set_yticks(places, names, parse_math=False)
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.set_xlabel(f"{table.attrs['scoring']}, mean ± std over folds (right is better)")
    ax.grid(axis="x", alpha=0.3)
    if weights := getattr(stack, "weights_", None):
        side = ax.secondary_yaxis("right")
        side.set_ticks(
            places, [f"{weights[name]:.2f}" if weights.get(name) else "0" for name in table.index]
        )
        side.set_ylabel("weight")
    return ax


@with_shared_text
def correlation(stack: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the correlations between the base models' out-of-fold errors.

    Stacking gains from models that make different errors, so a slow model whose errors
    resemble those of a better one is the first to drop. A classifier's error is its
    probabilities minus the truth. A model whose error never varies has no correlation, and
    is grey.

    Parameters
    ----------
    stack : estimator
        A fitted stack, AutoStack or blend that still has its out-of-fold predictions.
    $ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    $diabetes_stack
    >>> from dstack import plot
    >>> ax = plot.correlation(stack)
    >>> [cell.get_text() for cell in ax.texts]
    ['1.00', '0.88', '0.88', '1.00']
    """
    check_is_fitted(stack)
    table = stack.fitted_.error_correlation()
    values, places = table.to_numpy(), np.arange(len(table))
    if ax is None:
        side = min(3 + 0.4 * len(table), 14)
        _, ax = plt.subplots(figsize=(side + 1, side), layout="constrained")
    # Errors nearly always correlate strongly, and a scale from -1 would paint them all alike.
    least = min(np.floor(10 * np.nanmin(values, initial=1)) / 10, 0.9)
    colors = plt.get_cmap("Blues").with_extremes(bad="lightgray")
    image = ax.imshow(values, cmap=colors, vmin=least, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="correlation of errors", shrink=0.8)
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(places, table.columns, parse_math=False, **slanted)
    ax.set_yticks(places, table.index, parse_math=False)
    if len(table) <= _MOST_WITH_NUMBERS:
        for row, column in np.argwhere(~np.isnan(values)):
            value = values[row, column]
            ink = "white" if value - least > 0.6 * (1 - least) else "black"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=ink, size="small")
    return ax
