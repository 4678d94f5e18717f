import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC

from dstack import StackingClassifier, StackingRegressor, plot

X, CODES = make_blobs(60, centers=[(-4, 0), (4, 0), (0, 6)], random_state=0)
MODELS = [("bayes", GaussianNB()), ("gone", "drop"), ("svm", LinearSVC())]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def pixel(ax, point):
    (image,) = ax.images
    left, right, bottom, top = image.get_extent()
    pixels = image.get_array()
    row = int((point[1] - bottom) / (top - bottom) * len(pixels))
    return pixels[row, int((point[0] - left) / (right - left) * pixels.shape[1])]


def dots(ax):
    return [each for each in ax.collections if type(each).__name__ == "PathCollection"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_each_region_has_the_colour_of_its_points(frame):
    table, y = frame({"u": X[:, 0], "$v^$": X[:, 1]}), np.array(["_c", "$^$", "b"])[CODES]
    stack = StackingClassifier(MODELS, n_jobs=1).fit(table, y)
    panels = plot.meta_features(stack, table, y)
    assert [ax.get_title() for ax in panels] == ["bayes", "svm"]
    for ax in (plot.decision_boundary(stack, table, y), *panels):
        assert (ax.get_xlabel(), len(dots(ax))) == ("u", 3)
        for each in dots(ax):
            centre = each.get_offsets().mean(axis=0)
            assert_allclose(pixel(ax, centre)[:3], each.get_facecolor()[0, :3])
    panels[0].figure.canvas.draw()
    assert [text.get_text() for text in panels[0].get_legend().get_texts()] == sorted(set(y))


def test_a_function_can_be_drawn_without_the_points_on_given_axes():
    _, ax = plt.subplots()
    drawn = plot.decision_boundary(lambda rows: rows[:, 0] > 0, X, CODES == 1, points=False, ax=ax)
    assert drawn is ax and not any(len(each.get_offsets()) for each in dots(ax))
    assert tuple(pixel(ax, (-1, 0))) != tuple(pixel(ax, (1, 0)))


def test_two_classes_show_the_probability_of_the_second():
    model = LogisticRegression().fit(X, CODES == 1)
    (ax,) = plot.meta_features([("linear", model)], X, CODES == 1)
    assert pixel(ax, (1, 1)) == pytest.approx(model.predict_proba([[1, 1]])[0, 1], abs=0.03)


def test_a_regressor_shows_its_values():
    y = X[:, 0]
    stack = StackingRegressor([("ridge", Ridge())], n_jobs=1).fit(X, y)
    for ax in (plot.decision_boundary(stack, X, y), *plot.meta_features(stack, X, y)):
        assert pixel(ax, (3, 1)) == pytest.approx(3, abs=0.2)


def test_bad_input_is_refused_before_a_figure_is_made():
    model = GaussianNB().fit(X, CODES)
    with pytest.raises(ValueError, match="X has 4"):
        plot.decision_boundary(model, np.hstack([X, X]), CODES)
    with pytest.raises(ValueError, match="60 rows"):
        plot.decision_boundary(model, X, CODES[1:])
    with pytest.raises(TypeError, match="predict_stacking"):
        plot.decision_boundary({}, X, CODES)
    with pytest.raises(ValueError, match="not fitted"):
        plot.meta_features(StackingClassifier(MODELS), X, CODES)
    assert not plt.get_fignums()


def test_without_matplotlib_the_error_gives_the_remedy():
    code = "import sys; sys.modules['matplotlib'] = None; import dstack.plot"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install matplotlib" in ended.stderr
