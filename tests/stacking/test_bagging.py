import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstack import StackingClassifier, StackingRegressor

X, y = make_blobs(60, cluster_std=2, random_state=0)
CV = KFold(3)


def mean_of_folds(model, method, y):
    fitted = [clone(model).fit(X[train], y[train]) for train, _ in CV.split(X)]
    return np.mean([getattr(each, method)(X) for each in fitted], axis=0)


def test_without_a_refit_the_meta_features_are_the_fold_models_mean(where):
    models = [
        ("linear", make_pipeline(StandardScaler(), LogisticRegression())),
        ("margins", make_pipeline(StandardScaler(), RidgeClassifier())),
    ]
    labels = np.array(["a", "b", "c"])[y]
    stack = StackingClassifier(models, cv=CV, refit=False, **where).fit(X, labels)
    assert [fit.fold for fit in stack.fits_] == [0, 1, 2] * 2
    proba = mean_of_folds(models[0][1], "predict_proba", y)
    margins = mean_of_folds(models[1][1], "decision_function", y)
    assert_allclose(stack.transform(X), np.hstack([proba, margins]), atol=1e-9)
    assert_allclose(stack.named_estimators_["linear"].predict_proba(X), proba, atol=1e-9)
    refitted = StackingClassifier(models, cv=CV, n_jobs=1).fit(X, labels)
    assert_allclose(stack.oof_, refitted.oof_, atol=1e-9)
    assert_array_equal(pickle.loads(pickle.dumps(stack)).predict(X), stack.predict(X))


def test_a_regressor_averages_values():
    values = X[:, 0] ** 2
    stack = StackingRegressor([("ridge", Ridge())], cv=CV, refit=False, n_jobs=1).fit(X, values)
    assert_allclose(stack.transform(X)[:, 0], mean_of_folds(Ridge(), "predict", values))


def test_a_fold_model_that_lacks_a_class_gives_it_no_probability():
    rare = np.array([0, 0, *(y[2:] + 1)])
    with pytest.warns(RuntimeWarning, match="missing"):
        stack = StackingClassifier([("bayes", GaussianNB())], cv=CV, refit=False, n_jobs=1)
        proba = stack.fit(X, rare).transform(X)
    assert_allclose(proba.sum(axis=1), 1)
    assert proba.shape[1] == 4 and 0 < proba[:, 0].max() <= 2 / 3


@pytest.mark.parametrize("params", [{"stack_method": "predict"}, {"cv": "in-sample"}])
def test_what_has_no_mean_is_refused(params):
    with pytest.raises(ValueError, match="refit=False"):
        StackingClassifier([("bayes", GaussianNB())], refit=False, **params).fit(X, y)
