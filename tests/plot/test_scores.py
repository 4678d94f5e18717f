import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.datasets import make_regression
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier

from dstack import StackingClassifier, StackingRegressor, plot

ODD = r"$\odd{$ name"


@pytest.fixture(scope="module")
def stack():
    models = [(ODD, DummyRegressor()), ("knn", KNeighborsRegressor()), ("ridge", Ridge())]
    yield StackingRegressor(models, "pool", n_jobs=1).fit(*make_regression(80, 3, random_state=0))
    plt.close("all")


def texts(labels):
    return [label.get_text() for label in labels]


def test_the_leaderboard_shows_scores_and_weights_with_the_best_on_top(stack):
    ax = plot.leaderboard(stack, scoring="r2")
    ax.figure.canvas.draw()
    assert texts(ax.get_yticklabels()) == ["ridge", "knn", ODD]
    assert ax.yaxis_inverted()
    assert list(ax.lines[0].get_xdata()) == stack.leaderboard("r2")["score"].tolist()
    assert texts(ax.child_axes[0].get_yticklabels())[0] == f"{stack.weights_['ridge']:.2f}"
    assert ax.get_xlabel().startswith("r2")


def test_the_correlation_shows_the_errors_of_each_pair(stack):
    _, given = plt.subplots()
    assert plot.correlation(stack, ax=given) is given
    given.figure.canvas.draw()
    expected = np.corrcoef(stack.oof_.T - make_regression(80, 3, random_state=0)[1])
    assert given.images[0].get_array().data == pytest.approx(expected)
    assert texts(given.get_xticklabels()) == [ODD, "knn", "ridge"]


@pytest.mark.filterwarnings("error")
def test_a_model_that_never_errs_is_drawn_blank(stack):
    y = np.arange(40) % 2
    perfect = StackingClassifier([("tree", DecisionTreeClassifier())], n_jobs=1).fit(y[:, None], y)
    assert plot.correlation(perfect).images[0].get_array().mask.all()


def test_a_retired_model_is_marked_and_one_fold_has_no_spread():
    X, y = make_regression(400, 3, noise=1, random_state=0)
    models = [("mean", DummyRegressor()), ("ridge", Ridge())]
    raced = StackingRegressor(models, shortcuts=True, n_jobs=1).fit(X, y)
    assert raced.leaderboard()["std"].isna().tolist() == [False, True]
    names = [label.get_text() for label in plot.leaderboard(raced).get_yticklabels()]
    assert names == ["ridge", "mean (retired)"]
