"""The report's pictures of predictions. Each is drawn small enough to be read on a phone."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from dstack.cli.quality import Predictions

_POINTS = 3_000
_PERIODS = 24
_MODEL, _MARK = "#1f77b4", "#d95f02"
_GUIDE = {"linestyle": "--", "color": "gray", "linewidth": 1}


def picture(draw: Callable[..., Any], *subject: Any, size: tuple[float, float] = (4, 3.4)) -> str:
    """Return a drawing as a data address. A bare Figure needs no display."""
    figure, image = Figure(size, layout="constrained"), io.BytesIO()
    draw(*subject, ax=figure.subplots())
    figure.savefig(image, format="png", dpi=180)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def predicted_against_actual(found: Predictions, ax: Any) -> None:
    """Draw a dot for each of some rows."""
    rows = np.random.default_rng(0).permutation(len(found.y))[:_POINTS]
    predicted, actual = found.predicted[rows], found.y[rows]
    ax.scatter(predicted, actual, s=10, alpha=float(np.clip(300 / len(rows), 0.2, 0.7)), lw=0)
    ends = [min(predicted.min(), actual.min()), max(predicted.max(), actual.max())]
    ax.plot(ends, ends, label="exactly right", **_GUIDE)
    if ends[0] > 0 and actual.max() > 20 * np.median(actual):
        ax.set(xscale="log", yscale="log")
    else:
        _in_units(ax.xaxis, ax.yaxis)
    _label(ax, "predicted", "actual")


def error_sizes(found: Predictions, ax: Any) -> None:
    """Draw the share of the rows whose error is within each size."""
    largest = 0.0
    for answers, style in _model_and_constant(found):
        errors = found.errors(answers)
        sizes = np.quantile(errors, np.linspace(0, 1, 101))
        ax.plot(sizes, [found.mean(errors <= size) for size in sizes], **style)
        largest = max(largest, sizes[95])
    ax.set(xlim=(0, largest or 1), ylim=(0, 1.02))
    _in_units(ax.xaxis)
    _in_percent(ax.yaxis)
    _label(ax, "absolute error, at most", "share of the rows")


def error_over_time(found: Predictions, ax: Any) -> None:
    """Draw the mean error in periods of about as many rows each."""
    assert found.times is not None
    dated = found.times.dtype.kind == "M"
    times = dates.date2num(found.times.to_numpy()) if dated else found.times.to_numpy(float)
    shares = np.linspace(0, 1, int(np.clip(len(times) // 25, 3, _PERIODS)), endpoint=False)
    period = np.nanquantile(times, shares).searchsorted(times, side="right")
    periods = [(period == each) & ~np.isnan(times) for each in np.unique(period)]
    middles = [times[rows].mean() for rows in periods]
    for answers, style in _model_and_constant(found):
        errors = found.errors(answers)
        ax.plot(middles, [found.mean(errors, rows) for rows in periods], marker=".", **style)
    ax.set_ylim(0, 1.35 * ax.get_ylim()[1])  # room for the legend
    if dated:
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    regression = found.metric.classes is None
    (_in_units if regression else _in_percent)(ax.yaxis)
    _label(ax, str(found.times.name), "mean absolute error" if regression else "error rate")


def roc(found: Predictions, mark: str, ax: Any) -> None:
    """Draw the ROC curve, and the point at which the model's answers are."""
    actual, chances, said = _two_classes(found)
    alarms, hits, _ = roc_curve(actual, chances, sample_weight=found.weight)
    ax.plot(alarms, hits, color=_MODEL, label="the model")
    ax.plot([0, 1], [0, 1], label="guessing", **_GUIDE)
    ax.plot(found.mean(said, ~actual), found.mean(said, actual), "o", color=_MARK, label=mark)
    _in_percent(ax.xaxis, ax.yaxis)
    _label(ax, "false positive rate", "positive rows found (recall)")


def precision_recall(found: Predictions, mark: str, ax: Any) -> None:
    """Draw the precision-recall curve, and the point at which the model's answers are."""
    actual, chances, said = _two_classes(found)
    precision, recall, _ = precision_recall_curve(actual, chances, sample_weight=found.weight)
    ax.plot(recall[:-1], precision[:-1], color=_MODEL, label="the model")
    ax.axhline(found.mean(actual), label="guessing", **_GUIDE)
    if said.any():
        ax.plot(found.mean(said, actual), found.mean(actual, said), "o", color=_MARK, label=mark)
    ax.set(xlim=(-0.03, 1.03), ylim=(0, 1.03))
    _in_percent(ax.xaxis, ax.yaxis)
    _label(ax, "positive rows found (recall)", "right when predicted (precision)")


def calibration(found: Predictions, ax: Any) -> None:
    """Draw how often a class comes true against its probability: the likeliest one, of several."""
    proba = np.asarray(found.proba)
    if proba.shape[1] == 2:
        hits, chances, _ = _two_classes(found)
    else:
        hits, chances = found.y == proba.argmax(1), proba.max(1)
    bins = int(np.clip(len(hits) // 30, 3, 10))
    true, predicted = calibration_curve(hits, chances.clip(0, 1), n_bins=bins, strategy="quantile")
    end = min(1, 1.15 * max(true.max(), predicted.max()))
    ax.plot(predicted, true, "o-", color=_MODEL, label="the model")
    ax.plot([0, end], [0, end], label="exactly right", **_GUIDE)
    _in_percent(ax.xaxis, ax.yaxis)
    _label(ax, "predicted probability", "observed frequency")


def _two_classes(found: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where the positive class is true, its probabilities, and where it is predicted."""
    code = found.positive
    return found.y == code, np.asarray(found.proba)[:, code], found.predicted == code


def _model_and_constant(found: Predictions) -> list[tuple[Any, dict[str, Any]]]:
    return [
        (found.predicted, {"color": _MODEL, "label": "the model"}),
        (found.constant(), {"label": "the constant answer", **_GUIDE}),
    ]


def _in_percent(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")


def _in_units(*axes: Any) -> None:
    for axis in axes:
        wide = axis.axis_name == "x" and np.abs(axis.get_view_interval()).max() >= 10_000
        axis.set_major_locator(ticker.MaxNLocator(3 if wide else 5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(lambda value, _: f"{value + 0.0:,.12g}")


def _label(ax: Any, x: str, y: str) -> None:
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(fontsize="small")
