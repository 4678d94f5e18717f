"""shortcuts="oob": a forest is fitted once, wherever that cannot leak."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import ensemble
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.feature_selection import SelectFromModel, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, RepeatedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

from dstack import StackingClassifier, StackingRegressor, evaluate

X, y = make_classification(120, 6, n_informative=4, n_classes=3, random_state=0)
FOREST = ensemble.RandomForestClassifier(30, max_depth=3, random_state=0)
FEW = ensemble.RandomForestClassifier(2, max_depth=2, random_state=0)


def stack_of(model, kind=StackingClassifier, **options):
    return kind([("m", model)], **{"shortcuts": "oob", "n_jobs": 1} | options)


@pytest.mark.parametrize("weights", [None, np.linspace(0.8, 1.2, len(y))])
@pytest.mark.parametrize(
    "forest",
    [
        FOREST,
        ensemble.ExtraTreesClassifier(30, max_depth=3, bootstrap=True, random_state=0),
        ensemble.BaggingClassifier(n_estimators=30, max_features=4, random_state=0),
    ],
    ids=lambda forest: type(forest).__name__,
)
@pytest.mark.slow
def test_one_fit_gives_the_forests_own_out_of_bag_predictions(forest, weights):
    stack = stack_of(forest).fit(X, y, sample_weight=weights)
    theirs = clone(forest).set_params(oob_score=True).fit(X, y, sample_weight=weights)
    assert_allclose(stack.oof_, theirs.oob_decision_function_)
    assert ([fit.fold for fit in stack.fits_], stack.shortcuts_) == ([None], {"m": "out of bag"})
    plain = clone(forest).fit(X, y, sample_weight=weights)
    assert vars(stack.estimators_[0]).keys() == vars(plain).keys()
    assert not stack.estimators_[0].oob_score
    assert_allclose(stack.transform(X), plain.predict_proba(X))
    assert np.isfinite(stack.leaderboard()["std"]).all()


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.slow
def test_it_works_after_shared_steps_on_every_scheduler(where, refit):
    models = [
        (n, make_pipeline(StandardScaler(), m))
        for n, m in [("f", FEW), ("l", LogisticRegression())]
    ]
    stack = StackingClassifier(models, shortcuts=["oob"], refit=refit, **where).fit(X, y)
    assert stack.shortcuts_ == {"f": "out of bag"}
    assert_allclose(stack.transform(X)[:, :3], clone(models[0][1]).fit(X, y).predict_proba(X))
    assert_allclose(stack.oof_[:, :3], stack_of(models[0][1]).fit(X, y).oof_)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["RandomForestRegressor", "BaggingRegressor"])
def test_a_row_that_was_never_out_of_bag_still_gets_an_honest_prediction(family):
    noise = 100 + np.random.default_rng(0).normal(size=len(X))
    stack = stack_of(getattr(ensemble, family)(n_estimators=2, random_state=0), StackingRegressor)
    first = stack.fit(X, noise).oof_[:, 0]
    always = sorted(set.intersection(*map(set, stack.estimators_[0].estimators_samples_)))
    assert len(always) > 0.2 * len(X)
    assert np.abs(first - 100).max() < 5
    for row in always[:3]:
        changed = np.where(np.arange(len(X)) == row, 1e4, noise)
        assert stack.fit(X, changed).oof_[row, 0] == first[row]


class Peeks(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.means_ = X[y == 0].mean(axis=0)
        return self

    def transform(self, X):
        return X - self.means_


class Resampling(ensemble.RandomForestClassifier):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "options", "keywords"),
    [
        (FEW, {}, {"groups": np.arange(len(y)) % 10}),
        (FEW, {"cv": list(KFold(2).split(X))}, {}),
        (FEW, {"cv": TimeSeriesSplit(2)}, {}),
        (FEW, {"cv": RepeatedKFold(n_splits=2, n_repeats=1, random_state=0)}, {}),
        (FEW, {"stack_method": "predict"}, {}),
        (ensemble.ExtraTreesClassifier(2, random_state=0), {}, {}),
        (Resampling(2, random_state=0), {}, {}),
        (make_pipeline(SelectKBest(k=3), FEW), {}, {}),
        (make_pipeline(SelectFromModel(Ridge()), FEW), {}, {}),
        (make_pipeline(make_column_transformer((TargetEncoder(), [0])), FEW), {}, {}),
        (make_pipeline(Peeks(), FEW), {}, {}),
        (make_pipeline(FrozenEstimator(SelectKBest(k=3).fit(X, y)), FEW), {}, {}),
    ],
)
@pytest.mark.slow
def test_where_it_could_leak_the_folds_run_as_ever(model, options, keywords):
    options = {"cv": 2, "random_state": 0} | options
    stack = stack_of(model, **options).fit(X, y, **keywords)
    assert stack.shortcuts_ == {}
    assert_allclose(
        stack.oof_, stack_of(model, shortcuts=False, **options).fit(X, y, **keywords).oof_
    )


def test_the_one_fit_is_the_refit_of_a_stack_without_shortcuts(tmp_path):
    stack = stack_of(FOREST, memory=tmp_path, cv=2).fit(X, y)
    assert [fit.cached for fit in stack.fit(X, y).fits_] == [True]
    stack.set_params(shortcuts=False).fit(X, y)
    assert [(fit.fold, fit.cached) for fit in stack.fits_] == [(0, False), (1, False), (None, True)]


def test_evaluate_takes_each_outer_folds_own_bags():
    stack = stack_of(FOREST, cv=KFold(3))
    expected = [
        clone(stack).set_params(cv=2).fit(X[train], y[train]).score(X[test], y[test])
        for train, test in KFold(3).split(X)
    ]
    assert_allclose(evaluate(stack, X, y, scoring="accuracy").scores["stack"], expected)
