import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, QuantileRegressor, Ridge, RidgeClassifier
from sklearn.metrics import (
    balanced_accuracy_score,
    f1_score,
    get_scorer,
    make_scorer,
    mean_absolute_error,
    mean_pinball_loss,
)
from sklearn.model_selection import StratifiedKFold, TimeSeriesSplit, cross_val_score

from dstack import StackingClassifier, StackingRegressor, evaluate
from tests.stacking.after_fit import VARIANTS, stack_for, task


@pytest.mark.parametrize("variant", ["auto", "bagged", "passthrough", "two layers"])
@pytest.mark.slow
def test_a_scorer_of_labels_sets_the_threshold_that_predict_applies(variant):
    (X, y), (new, truth) = task("two", 600), task("two", 2000, seed=1)
    stack = VARIANTS[variant]("two").set_params(scoring="balanced_accuracy").fit(X, y)
    proba = stack.predict_proba(new)
    assert_array_equal(stack.predict(new), np.where(proba[:, 1] >= stack.threshold_, "b", "a"))
    assert_array_equal(stack.fitted_.labels(proba), stack.predict(new))
    usual = balanced_accuracy_score(truth, stack.classes_[proba.argmax(axis=1)])
    assert balanced_accuracy_score(truth, stack.predict(new)) > usual + 0.03


def test_the_threshold_leaves_the_probabilities_alone_and_goes_with_its_scorer():
    X, y = task("two")
    stack = stack_for("two", "auto", scoring="balanced_accuracy").fit(X, y)
    proba, _ = stack.predict_proba(X), stack.threshold_
    for scoring in (None, "auc"):
        assert not hasattr(clone(stack).set_params(scoring=scoring).fit(X, y), "threshold_")
    assert not hasattr(stack.set_params(scoring=None).fit(X, y), "threshold_")
    assert_array_equal(stack.predict_proba(X), proba)
    assert not hasattr(stack_for("three", scoring="f1_macro").fit(*task("three")), "threshold_")


def rare_classes(n, seed, shares=(0.85, 0.1, 0.05)):
    rng = np.random.default_rng(seed)
    y = rng.choice(len(shares), n, p=shares)
    return rng.normal(size=(n, 3)) + 1.2 * np.eye(3)[y], np.array(["x", "y", "z"])[y]


@pytest.mark.parametrize(("scoring", "gain"), [("balanced_accuracy", 0.15), ("f1_macro", 0.02)])
@pytest.mark.slow
def test_with_more_classes_a_scorer_of_labels_sets_a_factor_for_each(scoring, gain):
    (X, y), (new, truth) = rare_classes(1500, 0), rare_classes(8000, 1)
    stack = stack_for("three", "pool", scoring=scoring).fit(X, y)
    proba, score = stack.predict_proba(new), get_scorer(scoring)
    assert_array_equal(stack.predict(new), stack.classes_[(proba * stack.class_factors_).argmax(1)])
    assert_array_equal(stack.slim().predict(new), stack.predict(new))
    with pytest.raises(ValueError, match="cannot express class_factors_"):
        stack.to_sklearn()
    tuned, stack.class_factors_ = score(stack, new, truth), None
    assert tuned > score(stack, new, truth) + gain
    assert_array_equal(stack.to_sklearn().predict(new), stack.classes_[proba.argmax(axis=1)])


def test_a_cost_of_one_class_raises_that_classs_factor():
    def cost(truth, predicted):
        return np.mean(np.where(truth == "y", 12, 1) * (truth != predicted))

    scorer = make_scorer(cost, greater_is_better=False)
    stack = stack_for("three", "pool", scoring=scorer).fit(*rare_classes(1500, 0, [1 / 3] * 3))
    x, y, z = stack.class_factors_
    assert y > 4 * max(x, z)


@pytest.mark.parametrize(
    ("shares", "scoring"), [((0.92, 0.08), "f1"), ((0.85, 0.1, 0.05), "balanced_accuracy")]
)
@pytest.mark.slow
def test_a_stack_of_one_model_is_no_better_than_that_model(shares, scoring):
    (X, y), (new, truth) = rare_classes(1200, 0, shares), rare_classes(5000, 1, shares)
    stack = StackingClassifier([("m", LogisticRegression())], cv=3, scoring=scoring, n_jobs=1)
    assert abs(evaluate(stack, X, y).gain) < 0.03
    stack.fit(X, y)
    for model in (stack, stack.slim()):
        assert np.ptp(model.leaderboard(X=new, y=truth)["score"]) < 0.03
        assert model.leaderboard()["score"]["m"] == pytest.approx(model.cv_score_, abs=0.03)
        assert model.cv_scores()["single model"] == pytest.approx(model.cv_score_, abs=0.03)


@pytest.mark.parametrize(
    "cv", [3, [(np.r_[:200], np.r_[200:600])], "prefit"], ids=["folds", "one hold-out", "prefit"]
)
def test_the_default_level_2_follows_the_scorer(cv):
    (X, y), (new, truth) = task("values", 600), task("values", 3000, seed=1)
    scorer = make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)
    model = QuantileRegressor(quantile=0.9, alpha=0).fit(*task("values", 300, seed=2))
    stack = StackingRegressor([("m", model)], cv=cv, scoring=scorer, n_jobs=1).fit(X, y)
    assert np.mean(truth <= stack.predict(new)) == pytest.approx(0.9, abs=0.04)


def test_where_no_combiner_is_allowed_the_default_level_2_stays():
    X, y = task("two")
    for params in ({"passthrough": True}, {"stack_method": "predict"}):
        stack = stack_for("two", scoring="accuracy", **params).fit(X, y)
        assert type(stack.final_estimator_) is LogisticRegression
    assert stack_for("values", scoring="mae").fit(X, X[["u", "v"]]).predict(X).shape == (300, 2)
    stack = stack_for("two", scoring="auc").fit(X, y)
    assert_allclose(expit(stack.decision_function(X)), stack.predict_proba(X)[:, 1])


def test_a_final_estimator_with_margins_is_cut_on_them():
    X, y = task("two")
    stack = stack_for("two", RidgeClassifier(), scoring="balanced_accuracy").fit(X, y)
    assert stack.threshold_ > 0
    assert_array_equal(stack.predict(X) == "b", stack.decision_function(X) >= stack.threshold_)


def test_a_cost_sees_the_users_labels_and_moves_the_threshold():
    def cost(truth, predicted):
        return np.mean(np.where(truth == "a", 30, 1) * (truth != predicted))

    X, y = task("two")
    stack = stack_for("two", "pool", scoring=make_scorer(cost, greater_is_better=False)).fit(X, y)
    assert stack.threshold_ > 0.85
    assert stack.leaderboard().attrs["scoring"] == "neg_cost"


def test_the_rarer_class_of_the_training_rows_is_positive_on_any_rows():
    X, y = task("two")
    stack = stack_for("two", scoring="f1").fit(X, y)
    rows = np.r_[np.flatnonzero(y == "a"), np.flatnonzero(y == "b")[:5]]
    for model in (stack, stack.slim()):
        board = model.leaderboard(X=X.iloc[rows], y=y.iloc[rows])
        assert board.attrs == {"scoring": "f1", "positive": "a"}
        expected = f1_score(y.iloc[rows], stack.predict(X.iloc[rows]), pos_label="a")
        assert board.loc["stack", "score"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("a", "b"), (1, 2)])
def test_an_inner_stacks_metric_has_the_positive_class_that_it_would_have_outside(labels):
    X, y = task("two", 120)
    y = np.where(y == "a", *labels)
    inner = stack_for("two", scoring="f1")
    outer = stack_for("two", cv="in-sample").set_params(tree=inner).fit(X, y)
    assert outer.named_estimators_["tree"].threshold_ == pytest.approx(inner.fit(X, y).threshold_)


@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), "in-sample", [(np.r_[:150], np.r_[150:300])]])
@pytest.mark.slow
def test_any_folds_give_a_threshold(cv):
    stack = stack_for("two", cv=cv, scoring="balanced_accuracy").fit(*task("two"))
    assert 0.6 < stack.threshold_ < 1


@pytest.mark.slow
def test_evaluate_applies_each_outer_stacks_own_threshold():
    X, y = task("two")
    folds = list(StratifiedKFold(2).split(X, y))
    stack = stack_for("two", cv=2, scoring="balanced_accuracy")
    expected = cross_val_score(stack, X, y, cv=folds, scoring="balanced_accuracy")
    assert_allclose(evaluate(stack, X, y).scores["stack"], expected)


@pytest.mark.parametrize("final", ["greedy", "auto"])
@pytest.mark.slow
def test_absolute_error_calls_for_the_median(final):
    X, y = task("values", 600)
    models = [("mean", DummyRegressor()), ("median", DummyRegressor(strategy="median"))]
    stack = StackingRegressor(models, final, n_jobs=1)
    squared = stack.fit(X, y).predict(X)
    absolute = stack.set_params(scoring="mae").fit(X, y).predict(X)
    assert absolute.mean() == pytest.approx(y.median(), rel=0.04)
    assert mean_absolute_error(y, absolute) < mean_absolute_error(y, squared)
    assert stack.leaderboard().index[0] == "median"


@pytest.mark.slow
def test_auto_aims_at_the_quantile_of_a_custom_scorer():
    X, y = task("values")
    scorer = make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)
    stack = stack_for("values", "auto", scoring=scorer).fit(X, y)
    assert np.mean(y <= stack.predict(X)) == pytest.approx(0.9, abs=0.05)
    assert np.mean(y <= stack.predictions()["stack"]) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("final", ["greedy", "auto"])
def test_a_logarithmic_error_gets_no_negative_prediction(final):
    X, y = task("values")
    stack = StackingRegressor([("ridge", Ridge())], final, n_jobs=1, scoring="rmsle").fit(X, y)
    assert stack.estimators_[0].predict(X * 9).min() < 0 <= stack.predict(X * 9).min()


@pytest.mark.parametrize(
    ("scoring", "choice"),
    [("mae", "median"), ("mae", "corrected median"), ("rmsle", "log"), ("rmsle", "corrected log")],
)
@pytest.mark.slow
def test_each_candidate_for_a_metric_is_pickled_and_exported(scoring, choice):
    X, y = task("values")
    stack = stack_for("values", "auto", scoring=scoring).fit(X, y)
    stack.final_estimator_.set_params(choice=choice).fit(stack.oof_, y)
    stack.weights_ = None
    assert_allclose(pickle.loads(pickle.dumps(stack)).to_sklearn().predict(X), stack.predict(X))


def by_column(model, X, y):
    return -np.mean(X[:, 0] * (model.predict(X) - y) ** 2)


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        (mean_absolute_error, r"make_scorer\(mean_absolute_error\)"),
        (lambda truth, predicted: 0.0, "a metric and not a scorer"),
        (by_column, "reads X.*sample_weight"),
        (lambda model, X, y: X["u"].sum(), "reads X"),
        (lambda model, X, y: X.u.sum(), "reads X"),
    ],
)
def test_what_cannot_be_a_scorer_is_refused_before_any_fit(scoring, message):
    with pytest.raises(ValueError, match=message):
        StackingRegressor([("m", Ridge("never fitted"))], scoring=scoring).fit(*task("values", 30))
    with pytest.raises(ValueError, match=message):
        stack_for("values").fit(*task("values", 30)).leaderboard(scoring)
