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
SHUFFLED = KFold(2, shuffle=True, random_state=0)


@pytest.fixture
def two_trees(monkeypatch):
    """Let a forest of two trees, which is quick, count as large enough."""
    monkeypatch.setattr("dstack.plan.out_of_bag._LEAST_TREES", 0.5)


def stack_of(model, kind=StackingClassifier, **options):
    return kind([("m", model)], **{"shortcuts": "oob", "n_jobs": 1} | options)


@pytest.mark.parametrize(
    "forest",
    [
        FOREST,
        ensemble.ExtraTreesClassifier(30, max_depth=3, bootstrap=True, random_state=0),
        ensemble.BaggingClassifier(n_estimators=30, max_features=4, random_state=0),
    ],
    ids=lambda forest: type(forest).__name__,
)
def test_one_fit_gives_the_forests_own_out_of_bag_predictions(forest):
    stack = stack_of(forest).fit(X, y)
    theirs = clone(forest).set_params(oob_score=True).fit(X, y)
    assert_allclose(stack.oof_, theirs.oob_decision_function_)
    assert ([fit.fold for fit in stack.fits_], stack.shortcuts_) == ([None], {"m": "out of bag"})
    plain = clone(forest).fit(X, y)
    assert vars(stack.estimators_[0]).keys() == vars(plain).keys()
    assert not stack.estimators_[0].oob_score
    assert_allclose(stack.transform(X), plain.predict_proba(X))
    assert np.isfinite(stack.leaderboard()["std"]).all()


@pytest.mark.parametrize("refit", [True, False])
def test_it_works_after_shared_steps(refit):
    models = [
        (n, make_pipeline(StandardScaler(), m))
        for n, m in [("f", FOREST), ("l", LogisticRegression())]
    ]
    stack = StackingClassifier(models, shortcuts=["oob"], refit=refit, n_jobs=1).fit(X, y)
    assert stack.shortcuts_ == {"f": "out of bag"}
    assert_allclose(stack.transform(X)[:, :3], clone(models[0][1]).fit(X, y).predict_proba(X))
    assert_allclose(stack.oof_[:, :3], stack_of(models[0][1]).fit(X, y).oof_)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["RandomForestRegressor", "BaggingRegressor"])
def test_a_row_that_was_never_out_of_bag_gets_the_mean_of_the_others(family, monkeypatch):
    monkeypatch.setattr("dstack.plan.out_of_bag._LEAST_TREES", 0)
    noise = 100 + np.random.default_rng(0).normal(size=len(X))
    stack = stack_of(getattr(ensemble, family)(n_estimators=2, random_state=0), StackingRegressor)
    found = stack.fit(X, noise).oof_[:, 0]
    always = sorted(set.intersection(*map(set, stack.estimators_[0].estimators_samples_)))
    assert len(always) > 0.2 * len(X)
    assert_allclose(found[always], np.delete(found, always).mean())


class Peeks(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.means_ = X[y == 0].mean(axis=0)
        return self

    def transform(self, X):
        return X - self.means_


class Resampling(ensemble.RandomForestClassifier):
    pass


def forest_with(**parameters):
    return clone(FEW).set_params(**parameters)


RUNS = {"X": X[:40].repeat(3, axis=0) + X[::-1] / 100, "y": y[:40].repeat(3)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "options", "keywords"),
    [
        (FEW, {}, {"groups": np.arange(len(y)) % 10}),
        (FEW, {}, {"sample_weight": np.where(y == 0, 32, 1)}),
        (FEW, {}, RUNS),
        (FEW, {"cv": SHUFFLED}, {"X": np.tile(X, (2, 1)), "y": np.tile(y, 2)}),
        (FEW, {"cv": list(KFold(2).split(X))}, {}),
        (FEW, {"cv": TimeSeriesSplit(2)}, {}),
        (FEW, {"cv": RepeatedKFold(n_splits=2, n_repeats=1, random_state=0)}, {}),
        (FEW, {"stack_method": "predict"}, {}),
        (forest_with(class_weight="balanced"), {}, {}),
        (forest_with(n_estimators=1), {}, {}),
        (ensemble.ExtraTreesClassifier(2, random_state=0), {}, {}),
        (Resampling(2, random_state=0), {}, {}),
        (make_pipeline(SelectKBest(k=3), FEW), {}, {}),
        (make_pipeline(SelectFromModel(Ridge()), FEW), {}, {}),
        (make_pipeline(make_column_transformer((TargetEncoder(), [0])), FEW), {}, {}),
        (make_pipeline(Peeks(), FEW), {}, {}),
        (make_pipeline(FrozenEstimator(SelectKBest(k=3).fit(X, y)), FEW), {}, {}),
    ],
)
def test_where_bags_are_unlike_folds_the_folds_run_as_ever(model, options, keywords, two_trees):
    stack = stack_of(model, **{"cv": 2} | options).fit(**{"X": X, "y": y} | keywords)
    assert stack.shortcuts_ == {}
    assert [fit.fold for fit in stack.fits_] == [0, 1, None]


@pytest.mark.parametrize(
    ("cv", "keywords"),
    [
        (2, {}),
        (2, {"sample_weight": 3.0}),
        (2, {"X": X[y.argsort(kind="stable")], "y": np.sort(y)}),
        (SHUFFLED, RUNS),
    ],
    ids=["plain", "equal weights", "sorted by class", "runs and shuffled folds"],
)
def test_where_they_are_alike_the_shortcut_is_taken(cv, keywords, two_trees):
    stack = stack_of(FEW, cv=cv).fit(**{"X": X, "y": y} | keywords)
    assert stack.shortcuts_ == {"m": "out of bag"}


def test_on_rows_sorted_by_the_target_shortcuts_change_nothing():
    order = np.argsort(values := X[:, 0] + X[:, 1])
    models = [
        ("f", ensemble.RandomForestRegressor(30, max_depth=2)),
        ("a", Ridge()),
        ("b", Ridge()),
    ]
    stack = StackingRegressor(models, shortcuts=True, cv=2, n_jobs=1, random_state=0)
    with pytest.warns(UserWarning, match=r"No shortcut is taken.*shuffle=True"):
        stack.fit(X[order], values[order])
    assert stack.shortcuts_ == {} and len(stack.fits_) == 9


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
