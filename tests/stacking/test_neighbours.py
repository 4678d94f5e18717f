"""The boosters as base models, and the stack inside scikit-learn's meta-estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from dstack import StackingClassifier, StackingRegressor
from tests import by_hand

X, CODES = make_classification(120, 5, n_informative=3, n_classes=3, random_state=0)
WORDS = np.array(["ant", "bee", "cow"])[CODES]
FRAME = pd.DataFrame(X).add_prefix("x").assign(kind=pd.Categorical(np.where(X[:, 0] > 0, "p", "q")))
FRAME.loc[::7, "x1"] = np.nan
FOLDS = list(KFold(2).split(X))
WEIGHTS = np.linspace(0.5, 2, 120)
QUIET = {"verbose": False, "allow_writing_files": False}
SIMPLE = [("nb", GaussianNB()), ("linear", LogisticRegression())]


def boosters(light, extreme, cat):
    return [
        ("light", light(n_estimators=4, verbose=-1)),
        ("extreme", extreme(n_estimators=4, enable_categorical=True)),
        ("cat", cat(iterations=4, depth=2, cat_features=("kind",), **QUIET)),
    ]


@pytest.mark.slow
def test_the_boosters_classify_a_frame_with_categories_and_missing_values(where):
    models = boosters(LGBMClassifier, XGBClassifier, CatBoostClassifier)
    matrix, features, _ = by_hand.stack(
        models, LogisticRegression(), FRAME, CODES, FOLDS, FRAME, classes=[0, 1, 2], weights=WEIGHTS
    )
    stack = StackingClassifier(models, cv=FOLDS, **where).fit(FRAME, WORDS, sample_weight=WEIGHTS)
    assert_allclose(stack.oof_, matrix, rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(stack)).transform(FRAME), features, rtol=1e-5)
    assert [stack.estimators_[i].n_jobs for i in (0, 1)] == [None, None]


def test_reordered_columns_are_refused_or_read_by_name_but_never_misread():
    frame = pd.DataFrame(X).add_prefix("x")
    reordered = frame[frame.columns[::-1]]
    stack = StackingClassifier([("light", LGBMClassifier(n_estimators=4, verbose=-1))], n_jobs=1)
    assert_allclose(stack.fit(frame, CODES).transform(reordered), stack.transform(frame))
    with pytest.raises(ValueError, match="feature names should match"):
        StackingClassifier(SIMPLE, n_jobs=1).fit(frame, CODES).predict(reordered)


def test_the_boosters_regress():
    models = boosters(LGBMRegressor, XGBRegressor, CatBoostRegressor)
    _, features, final = by_hand.stack(models, Ridge(), FRAME, X[:, 1], FOLDS, FRAME)
    stack = StackingRegressor(models, Ridge(), cv=FOLDS, scheduler="threads").fit(FRAME, X[:, 1])
    many = pd.concat([FRAME] * 100)
    assert_allclose(stack.predict(many), np.tile(final.predict(features), 100), atol=1e-5)


def test_the_boosters_get_seeds_and_the_users_class_weights():
    weights = {"ant": 1, "bee": 1, "cow": 500}
    models = [
        ("light", LGBMClassifier(n_estimators=4, class_weight=weights, verbose=-1)),
        ("cat", make_pipeline(CatBoostClassifier(iterations=4, class_weights=weights, **QUIET))),
        ("seeded", CatBoostClassifier(iterations=4, random_seed=3, **QUIET)),
    ]
    stack = StackingClassifier(models, cv=2, n_jobs=1, random_state=0).fit(X, WORDS)
    assert stack.oof_[:, 2].mean() > 0.8
    assert stack.oof_[:, 5].mean() > stack.oof_[:, 8].mean()
    assert stack.estimators_[1][0].random_seed_ not in (0, 3)
    assert stack.estimators_[2].random_seed_ == 3


def test_the_labels_of_an_eval_set_are_coded_like_y():
    with sklearn.config_context(enable_metadata_routing=True):
        booster = XGBClassifier(n_estimators=3).set_fit_request(eval_set=True, verbose=True)
        stack = StackingClassifier([("xgb", booster)], cv=2, n_jobs=1)
        stack.fit(X, WORDS, eval_set=[(X[:30], WORDS[:30])], verbose=False)
    expected = clone(booster).fit(X, CODES, eval_set=[(X[:30], CODES[:30])], verbose=False)
    assert stack.estimators_[0].evals_result() == expected.evals_result()


@pytest.mark.parametrize(
    "around",
    [
        lambda stack: make_pipeline(StandardScaler(), stack),
        lambda stack: make_pipeline(stack, LogisticRegression()),
        lambda stack: CalibratedClassifierCV(stack, cv=2),
        lambda stack: GridSearchCV(stack, {"linear__tol": [1e-4, 9], "nb": ["drop"]}, cv=2),
    ],
    ids=["last step", "first step", "calibrated", "searched"],
)
@pytest.mark.slow
def test_inside_a_meta_estimator_the_stack_equals_scikit_learns(around):
    ours, theirs = (
        around(kind(SIMPLE, SIMPLE[1][1], cv=2))
        for kind in (StackingClassifier, ensemble.StackingClassifier)
    )
    assert_allclose(*(model.fit(X, WORDS).predict_proba(X) for model in (ours, theirs)), atol=1e-8)


def test_routing_brings_groups_through_cross_validation_and_a_pipeline():
    groups = np.arange(120) % 12
    stack = StackingClassifier(SIMPLE, cv=2, n_jobs=1)
    expected = [
        -sklearn.metrics.log_loss(
            CODES[test],
            clone(stack).fit(X[train], CODES[train], groups=groups[train]).predict_proba(X[test]),
        )
        for train, test in GroupKFold(3).split(X, CODES, groups)
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(
            make_pipeline(stack),
            X,
            CODES,
            cv=GroupKFold(3),
            params={"groups": groups},
            scoring="neg_log_loss",
        )
    assert_allclose(scores, expected)
