import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from dstack.functional import (
    fit,
    fit_stacking,
    fit_stacking_with_CV,
    predict_individual,
    predict_stacking,
)

LABELS = [[0, 1], [-1, 7], [False, True], ["no", "yes"], ["a", "b", "c"], [0, 1, 2]]


def data(labels=(0, 1)):
    X, codes = make_blobs(90, centers=len(labels), cluster_std=3, random_state=0)
    return X, np.array(labels)[codes]


def models():
    return [
        ("tree", DecisionTreeClassifier(max_depth=2, random_state=0)),
        ("bayes", make_pipeline(StandardScaler(), GaussianNB())),
        ("linear", make_pipeline(StandardScaler(), LogisticRegression())),
    ]


@pytest.mark.parametrize("labels", LABELS)
def test_fit_works_in_place_and_individual_predictions_are_the_models_own(labels):
    X, y = data(labels)
    pairs = models()
    assert fit(pairs, X, y) is pairs
    alone = [clone(model).fit(X, y) for _, model in pairs]
    assert_array_equal(predict_individual(X, pairs).T, [model.predict(X) for model in alone])
    first = int(len(labels) == 2)
    expected = np.hstack([model.predict_proba(X)[:, first:] for model in alone])
    assert_allclose(predict_individual(X, pairs, proba=True), expected)


def test_fit_takes_regressors_and_leaves_pipelines_independent():
    X, _ = data()
    pairs = fit([(n, make_pipeline(StandardScaler(), Ridge())) for n in "ab"], X, X[:, 0])
    before = pairs[1][1].predict(X)
    pairs[0][1].fit(X + 5, X[:, 0])
    assert_array_equal(pairs[1][1].predict(X), before)
    assert_allclose(before, X[:, 0], atol=0.3)


def test_a_failure_changes_no_model():
    pairs = [("good", GaussianNB()), ("bad", LogisticRegression(tol=-1))]
    with pytest.raises(ValueError, match="'tol' parameter"):
        fit(pairs, *data())
    assert not hasattr(pairs[0][1], "classes_")


@pytest.mark.parametrize("proba", [False, True])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.slow
def test_simple_stacking_learns_from_in_sample_predictions(labels, proba):
    X, y = data(labels)
    stack = fit_stacking(models(), LogisticRegression(), X, y, proba, n_jobs=1)
    features = predict_individual(X, stack["level-1"], proba)
    if features.dtype.kind == "U":
        features = np.searchsorted(labels, features)
    expected = LogisticRegression().fit(features, y)
    assert stack.keys() == {"level-1", "level-2", "use-proba"} and stack["use-proba"] is proba
    assert_allclose(stack["level-2"].coef_, expected.coef_)
    assert_array_equal(predict_stacking(X, stack), expected.predict(features))


@pytest.mark.parametrize("proba", [False, True])
@pytest.mark.parametrize("labels", [[0, 1], ["a", "b", "c"]])
@pytest.mark.slow
def test_cross_validated_stacking_equals_scikit_learns(labels, proba):
    X, y = data(labels)
    X, y = pd.DataFrame(X, columns=["u", "v"], index=range(90, 0, -1)), pd.Series(y)
    ours = fit_stacking_with_CV(models(), LogisticRegression(), X, y, 3, proba, random_state=4)
    theirs = ensemble.StackingClassifier(
        models(),
        cv=StratifiedKFold(3, shuffle=True, random_state=4),
        stack_method="predict_proba" if proba else "predict",
    ).fit(X, y)
    assert_allclose(ours["level-2"].coef_, theirs.final_estimator_.coef_, atol=1e-8)
    assert_array_equal(predict_stacking(X, ours), theirs.predict(X))


@pytest.mark.parametrize("fit_stack", [fit_stacking, fit_stacking_with_CV])
def test_a_later_fit_changes_no_earlier_model_and_a_seed_repeats(fit_stack):
    X, y = data()
    pairs, top = [("trees", ensemble.ExtraTreesClassifier(2, max_depth=2))], LogisticRegression()
    one, two = (fit_stack(pairs, top, X, y, random_state=0, n_jobs=1) for _ in range(2))
    fit_stack(one["level-1"], one["level-2"], X, 1 - y, n_jobs=1)
    assert_array_equal(one["level-2"].coef_, two["level-2"].coef_)
    assert_array_equal(predict_stacking(X, one), predict_stacking(X, two))


def test_bad_input_is_refused():
    X, y = data()
    with pytest.raises(ValueError, match="inconsistent numbers"):
        fit(models(), X, y[1:])
    with pytest.raises(ValueError, match="one label per row"):
        fit_stacking(models(), LogisticRegression(), X, np.column_stack([y, y]))
    with pytest.warns(Warning), pytest.raises(ValueError, match=r"\[2\] have one row"):
        fit_stacking_with_CV(models(), LogisticRegression(), X, [2, *y[1:]])
