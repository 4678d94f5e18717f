"""The second layer is used where it helps, and its evidence does not leak."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score
from sklearn.tree import DecisionTreeRegressor

import dstack
from dstack import AutoStackClassifier, AutoStackRegressor
from dstack.auto import second_layer

pytestmark = pytest.mark.slow
AMPLE = {"budget": 1e4, "cv": 3, "scheduler": "threads", "n_jobs": 1}


@pytest.fixture(autouse=True)
def small_tables_have_one_too(monkeypatch):
    monkeypatch.setattr(second_layer, "LEAST_ROWS", 100)


def bent(n, seed):
    """Return a target of which a linear model can learn only half."""
    X = pd.DataFrame(np.random.default_rng(seed).normal(size=(n, 2)), columns=list("ab"))
    return X, (X.a + X.a * X.b).to_numpy()


def layers(stack):
    return [name for name in stack.named_estimators_ if name.startswith("layer2-")]


def test_it_learns_what_the_first_layer_cannot_and_is_shipped_and_evaluated(tmp_path):
    (X, y), (X_test, y_test) = bent(900, 0), bent(300, 1)
    stack = AutoStackRegressor(models=["linear"], **AMPLE).fit(X, y)
    assert layers(stack)
    assert r2_score(y_test, stack.predict(X_test)) > 0.65
    dstack.save(stack.slim(), tmp_path / "slim.dstack")
    slim = dstack.load(tmp_path / "slim.dstack")
    np.testing.assert_allclose(slim.predict(X_test), stack.predict(X_test))
    assert stack.leaderboard(X=X_test, y=y_test).index[-1] == "linear"
    scores = dstack.evaluate(stack, X, y).scores.mean()
    assert scores["stack"] > 0.9 * scores["linear"]


@pytest.mark.parametrize("cuts", [[0], [-0.5, 0.5]])
def test_it_corrects_probabilities(cuts):
    (X, y), (X_test, y_test) = bent(900, 0), bent(300, 1)
    stack = AutoStackClassifier(models=["linear"], **AMPLE).fit(X, np.digitize(y, cuts))
    scores = stack.leaderboard(X=X_test, y=np.digitize(y_test, cuts))["score"]
    assert scores[layers(stack)].max() > 0.9 * scores["linear"]


@pytest.mark.filterwarnings("ignore:.*give the target away")
@pytest.mark.parametrize("case", ["noise", "few values", "duplicates", "groups"])
def test_it_finds_nothing_in_noise(case):
    """With few values of X, a tree's held-out mean for a value tells how its own fold differs."""
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(900, 3)), rng.normal(size=900), None
    first = {"models": ["linear"]}
    if case == "few values":
        X = rng.integers(12, size=(900, 1)).astype(float)
        first = {"models": [], "estimators": [("tree", DecisionTreeRegressor())]}
    elif case != "noise":
        X, y = X[:30].repeat(30, axis=0), y[:30].repeat(30)
    if case == "groups":
        X, groups = X + rng.normal(0, 0.01, X.shape), np.arange(900) // 30
    assert not layers(AutoStackRegressor(**first, **AMPLE).fit(X, y, groups=groups))


def test_the_groups_would_be_found_if_they_were_not_declared():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 3)).repeat(30, axis=0), rng.normal(size=30).repeat(30)
    stack = AutoStackRegressor(models=["linear"], **AMPLE).fit(X + rng.normal(0, 0.01, X.shape), y)
    assert layers(stack)
