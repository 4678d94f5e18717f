"""Draw what models predict over a plane of two features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import narwhals.stable.v2 as nw
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from dstack.data.labels import codes_of
from dstack.data.rows import column_names, n_columns
from dstack.plot.legend import add_legend
from dstack.stacking.docstrings import with_shared_text

_STEPS = 200
_MARKERS = "os^Dv<>pXh"


@with_shared_text
def decision_boundary(
    model: Any, X: Any, y: Any, *, points: bool = True, ax: Axes | None = None
) -> Axes:
    """Colour a plane of two features by the class or the value that a model predicts.

    Parameters
    ----------
    model : estimator or callable
        Any fitted model, or a function from rows to labels, such as
        `lambda rows: predict_stacking(rows, stacked_model)`.
    $plane
    $ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from dstack import plot
    >>> X, y = make_moons(200, noise=0.25, random_state=0)
    >>> ax = plot.decision_boundary(GaussianNB().fit(X, y), X, y)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('feature 0', 'feature 1')
    """
    predict = getattr(model, "predict", model)
    if not callable(predict):
        raise TypeError(
            f"model must be an estimator or a function, got a {type(model).__name__}. For what "
            "fit_stacking returns, pass `lambda rows: predict_stacking(rows, stacked_model)`."
        )
    plane = _Plane(X, y, model)
    predicted = np.asarray(predict(plane.grid()))
    ax = ax or plt.subplots(layout="constrained")[1]
    if plane.classes is None:
        plane.draw_values(ax, predicted, "prediction")
    else:
        plane.classes = np.union1d(plane.classes, predicted)
        plane.draw_classes(ax, codes_of(predicted, plane.classes), 0.3, outline=True)
    plane.finish(ax, points=points, legend=True)
    return ax


@with_shared_text
def meta_features(
    stack: Any, X: Any, y: Any, *, points: bool = True, ax: Sequence[Axes] | None = None
) -> np.ndarray:
    """Draw each base model's confidence over a plane of two features.

    This is what the final estimator learns from. With two classes, the colour is the
    probability of the second class. With more, it is the most probable class, and is paler
    where the model is less sure. A model without probabilities shows its labels, and a
    regressor shows its values.

    Parameters
    ----------
    stack : estimator or list of (str, estimator)
        A fitted stack, or fitted models such as `stacked_model["level-1"]`.
    $plane
    ax : sequence of matplotlib.axes.Axes, default=None
        Where to draw, with one entry for each model. None makes a new figure.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        The axes of each model.

    Examples
    --------
    $iris_stack
    >>> from dstack import plot
    >>> petals = X[:, 2:]
    >>> axes = plot.meta_features(stack.fit(petals, y), petals, y)
    >>> [ax.get_title() for ax in axes]
    ['bayes', 'knn']
    """
    is_stack = hasattr(stack, "fit")
    if is_stack:
        check_is_fitted(stack)
    pairs = stack.named_estimators_.items() if is_stack else stack
    if isinstance(pairs, dict):
        pairs = pairs["level-1"]
    models = [(name, model) for name, model in pairs if not isinstance(model, str)]
    plane = _Plane(X, y, stack if is_stack else models[0][1])
    axes = _panels(len(models)) if ax is None else np.ravel(np.asarray(ax))
    if len(axes) != len(models):
        raise ValueError(f"ax must hold one Axes per model: got {len(axes)} for {len(models)}.")
    for panel, (name, model) in zip(axes, models, strict=True):
        _draw_confidence(panel, plane, model, coded=is_stack and stack.cv != "prefit")
        panel.set_title(name, parse_math=False)
        plane.finish(panel, points=points, legend=panel is axes[0])
    return axes


def _draw_confidence(ax: Axes, plane: _Plane, model: Any, *, coded: bool) -> None:
    classes, grid = plane.classes, plane.grid()
    if classes is None or _regresses(model):
        plane.draw_values(ax, model.predict(grid), "prediction")
    elif not hasattr(model, "predict_proba"):
        labels = model.predict(grid)
        plane.draw_classes(ax, labels if coded else codes_of(labels, classes), 0.6)
    elif len(classes) == 2:
        first, second = 0.4 + 0.6 * plane.colours()[:, :3]
        ramp = LinearSegmentedColormap.from_list("confidence", [first, "white", second])
        proba = model.predict_proba(grid)[:, 1]
        plane.draw_values(ax, proba, f"P({classes[1]})", cmap=ramp, vmin=0, vmax=1)
    else:
        proba, chance = model.predict_proba(grid), 1 / len(classes)
        sureness = np.clip((proba.max(axis=1) - chance) / (1 - chance), 0, 1)
        plane.draw_classes(ax, proba.argmax(axis=1), 0.6 * sureness)


def _regresses(model: Any) -> bool:
    return hasattr(model, "__sklearn_tags__") and is_regressor(model)


def _panels(count: int) -> np.ndarray:
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


class _Plane:
    """The rows, and a grid of points that covers them."""

    def __init__(self, X: Any, y: Any, model: Any) -> None:
        if n_columns(X) != 2:
            raise ValueError(
                f"This plot needs two features, and X has {n_columns(X)}. Fit a model on two of "
                "them, or on two principal components, and draw that."
            )
        self.X, self.names = X, column_names(X)
        self.rows = np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=float)
        self.y = np.asarray(y)
        if self.y.shape not in ((len(self.rows),), (len(self.rows), 1)):
            raise ValueError(
                f"y must have one entry for each of the {len(self.rows)} rows of X, got the "
                f"shape {self.y.shape}."
            )
        self.y = self.y.ravel()
        self.classes = None if _regresses(model) else np.unique(self.y)
        if self.classes is not None:
            self.classes = np.asarray(getattr(model, "classes_", self.classes))
        low, high = np.nanmin(self.rows, axis=0), np.nanmax(self.rows, axis=0)
        margin = np.where(high > low, 0.08 * (high - low), 0.5)
        self.xs, self.ys = np.linspace(low - margin, high + margin, _STEPS).T
        self.extent = (self.xs[0], self.xs[-1], self.ys[0], self.ys[-1])

    def grid(self) -> Any:
        """Return the points, as a frame like X if X is one."""
        columns = [axis.ravel() for axis in np.meshgrid(self.xs, self.ys)]
        if self.names is None:
            return np.column_stack(columns)
        by_name = dict(zip(self.names, columns, strict=True))
        return nw.from_dict(by_name, backend=nw.get_native_namespace(self.X)).to_native()

    def colours(self) -> np.ndarray:
        """Return an RGBA row per class."""
        count = 0 if self.classes is None else len(self.classes)
        if count <= 10:
            return to_rgba_array([f"C{i}" for i in range(count)])
        return colormaps["turbo"](np.linspace(0, 1, count))

    def draw_classes(self, ax: Axes, codes: Any, opacity: Any, *, outline: bool = False) -> None:
        codes = np.asarray(codes, dtype=int)
        pixels = self.colours()[codes]
        pixels[:, 3] = opacity
        self._show(ax, pixels.reshape(_STEPS, _STEPS, 4))
        present = np.unique(codes)
        for code in present[1:] if outline else ():
            region = (codes == code).reshape(_STEPS, _STEPS)
            ax.contour(self.xs, self.ys, region, [0.5], colors="0.2", linewidths=1)

    def draw_values(self, ax: Axes, values: Any, label: str, **scale: Any) -> None:
        if self.classes is None:
            scale = {"vmin": self.y.min(), "vmax": self.y.max()}
        image = self._show(ax, np.reshape(values, (_STEPS, _STEPS)), **scale)
        ax.figure.colorbar(image, ax=ax).set_label(label, parse_math=False)

    def finish(self, ax: Axes, *, points: bool, legend: bool) -> None:
        """Add the rows, if wanted, and the names of the axes and the classes."""
        style: dict[str, Any] = {"s": 14, "edgecolors": "0.15", "linewidths": 0.4}
        shown = np.full(len(self.y), points)
        if self.classes is None:
            ax.scatter(self.rows[shown, 0], self.rows[shown, 1], c=self.y[shown], **style)
        else:
            marks = []
            for i, (label, colour) in enumerate(zip(self.classes, self.colours(), strict=True)):
                rows, marker = self.rows[shown & (self.y == label)], _MARKERS[i % len(_MARKERS)]
                marks.append(ax.scatter(*rows.T, color=colour, marker=marker, **style))
            if legend:
                add_legend(ax, marks, map(str, self.classes), loc="upper right", fontsize="small")
        across, up = ("feature 0", "feature 1") if self.names is None else self.names
        ax.set_xlabel(across, parse_math=False)
        ax.set_ylabel(up, parse_math=False)

    def _show(self, ax: Axes, pixels: np.ndarray, **scale: Any) -> Any:
        return ax.imshow(pixels, origin="lower", extent=self.extent, aspect="auto", **scale)
