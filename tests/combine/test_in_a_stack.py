import numpy as np
import pytest
from sklearn import config_context
from sklearn.datasets import make_classification, make_regression
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB

from dstack import StackingClassifier, StackingRegressor
from dstack.combine import COMBINERS
from tests.combine.support import fitted, output

X, y = make_regression(150, 3, noise=20, random_state=0)


@pytest.mark.parametrize("name", COMBINERS)
@pytest.mark.parametrize(
    "cv", [3, TimeSeriesSplit(3), ShuffleSplit(1, test_size=0.4, random_state=0)]
)
@pytest.mark.slow
def test_a_stack_learns_its_combiner_from_the_held_out_rows_and_their_weights(name, cv):
    X, y = make_classification(150, 5, n_informative=3, n_classes=3, random_state=0)
    weight = np.random.default_rng(0).exponential(size=len(y))
    models = [("nb", GaussianNB()), ("linear", LogisticRegression())]
    stack = StackingClassifier(models, name, cv=cv, n_jobs=1).fit(X, y + 5, sample_weight=weight)
    held = ~np.isnan(stack.oof_[:, 0])
    blocks, new = np.hsplit(stack.oof_[held], 2), [stack.transform(X)]
    by_hand = {
        "pool": lambda: output(fitted("pool", blocks, y[held], 3, weight[held]), new),
        "greedy": lambda: output(fitted("greedy", blocks, y[held], 3, weight[held]), new),
        "default": lambda: output(
            LogisticRegression().fit(stack.oof_[held], y[held], weight[held]), new
        ),
        "mean": lambda: (by_hand["pool"]() + by_hand["default"]()) / 2,
    }
    choice = getattr(stack.final_estimator_, "choice_", name)
    assert stack.predict_proba(X) == pytest.approx(by_hand[choice]())
    assert hasattr(stack, "weights_") == (choice in ("pool", "greedy"))


def test_predict_does_not_run_a_model_with_no_weight():
    stack = StackingRegressor([("mean", DummyRegressor()), ("ridge", Ridge())], "pool", n_jobs=1)
    expected = stack.fit(X, y).predict(X)
    assert stack.weights_["mean"] == 0
    del stack.named_estimators_["mean"].constant_
    assert (stack.predict(X) == expected).all()


def test_a_stack_whose_weights_are_all_zero_predicts_the_mean():
    stack = StackingRegressor([("mean", DummyRegressor())], "pool", n_jobs=1).fit(X, y)
    assert stack.weights_ == {"mean": 0}
    assert stack.predict(X[:3]) == pytest.approx([y.mean()] * 3)


@pytest.mark.parametrize("name", COMBINERS)
def test_metadata_routing_brings_a_combiner_the_same_weights(name):
    weight = np.random.default_rng(0).exponential(size=len(y))
    plain = StackingRegressor([("a", Ridge(50))], name, cv=2, n_jobs=1).fit(
        X, y, sample_weight=weight
    )
    with config_context(enable_metadata_routing=True):
        models = [("a", Ridge(50).set_fit_request(sample_weight=True))]
        routed = StackingRegressor(models, name, cv=2, n_jobs=1).fit(X, y, sample_weight=weight)
        assert routed.predict(X) == pytest.approx(plain.predict(X))


def test_a_forecast_whose_auto_chose_greedy_is_exported():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = X[:, 0] + np.repeat(rng.normal(0, 3, 6), 100)
    models = [("ridge", Ridge()), ("shrunk", Ridge(100))]
    stack = StackingRegressor(models, "auto", cv=TimeSeriesSplit(5), n_jobs=1).fit(X, y)
    assert stack.final_estimator_.choice_ == "greedy"
    np.testing.assert_allclose(stack.to_sklearn().predict(X), stack.predict(X))
