"""A model means inside a stack what it means outside, or the user is told."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostClassifier
from imblearn import FunctionSampler
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler, TomekLinks
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_classification
from sklearn.ensemble import VotingClassifier
from sklearn.feature_selection import SelectFromModel, SelectKBest, f_regression
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeClassifierCV
from sklearn.metrics import f1_score, make_scorer, recall_score
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

from dstack import StackingClassifier
from dstack.cache.fingerprint import fingerprint
from dstack.models.prepare import prepare_model
from dstack.models.relabel import recode

X, CODES = make_classification(150, 6, n_informative=4, n_classes=3, flip_y=0.2, random_state=0)
WORDS = np.array(["high", "low", "mid"])[CODES]
TWO = np.where(CODES == 0, 1, 2)
YES = np.where(CODES == 0, "no", "yes")


def inside(model, y):
    """Fit a model as a stack does."""
    classes, codes = np.unique(y, return_inverse=True)
    return prepare_model(model, "m", classes, None, y=y).fit(X, codes)


def search(scoring, **more):
    return GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9, 1]}, scoring=scoring, cv=2, **more)


def scores(fitted):
    return [v for k, v in sorted(fitted.cv_results_.items()) if k.startswith("mean_test")]


def cost(y, predicted):
    return np.mean((y == "high") & (predicted != "high"))


def low_recall(model, X, y):
    column = list(model.classes_).index("low")
    return model.predict_proba(X)[y == "low", column].mean() + np.mean(model.predict(X) == "low")


def with_columns(model, X, y):
    return model.theta_[0, 0] + model.score(X, y) + np.mean(y == "low")


def fewer_lows(y):
    return {"low": Counter(y)["low"] // 3}


@pytest.mark.parametrize(
    ("y", "sampler"),
    [
        (CODES + 1, RandomUnderSampler(sampling_strategy={1: 10}, random_state=0)),
        (WORDS, RandomUnderSampler(sampling_strategy={"mid": 10}, random_state=0)),
        (WORDS, RandomUnderSampler(sampling_strategy=fewer_lows, random_state=0)),
        (CODES + 1, TomekLinks(sampling_strategy=[1])),
    ],
)
def test_a_sampler_cuts_the_class_that_it_names(y, sampler):
    model = make_sampling_pipeline(sampler, GaussianNB())
    stack = StackingClassifier([("m", model)], cv=2, n_jobs=1).fit(X, y)
    assert type(stack.estimators_[0]) is type(model)
    assert_array_equal(stack.estimators_[0][-1].class_count_, model.fit(X, y)[-1].class_count_)


@pytest.mark.parametrize(
    ("y", "scoring"),
    [
        (TWO, "f1"),
        (TWO, "average_precision"),
        (YES, make_scorer(f1_score, pos_label="no")),
        (WORDS, make_scorer(recall_score, labels=["low"], average="macro", pos_label=None)),
        (WORDS, make_scorer(cost, greater_is_better=False)),
        (WORDS, low_recall),
        (WORDS, with_columns),
        (np.array([1, 2, 10])[CODES], "neg_mean_absolute_error"),
        (TWO, ["accuracy", "recall"]),
        (TWO, {"a": "precision", "b": "roc_auc"}),
    ],
)
@pytest.mark.slow
def test_a_scorer_inside_a_model_sees_the_users_labels(y, scoring):
    model = search(scoring, refit=False)
    fitted = pickle.loads(pickle.dumps(inside(model, y)))
    assert_allclose(scores(fitted), scores(model.fit(X, y)))


def ones_found(y, predicted, sample_weight=None):
    return np.mean(predicted[y == 1] == 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (LogisticRegressionCV(Cs=2, cv=2, scoring="f1"), TWO),
        (LogisticRegressionCV(Cs=2, cv=2, scoring=make_scorer(ones_found)), TWO),
        (RidgeClassifierCV(scoring=make_scorer(ones_found)), CODES + 1),
        (RidgeClassifierCV(scoring="f1", cv=2), TWO),
    ],
)
def test_models_with_their_own_validation_score_as_they_do_outside(model, y):
    def score(fitted):
        scores = fitted.scores_ if hasattr(fitted, "scores_") else fitted.best_score_
        return list(scores.values()) if isinstance(scores, dict) else scores

    assert_allclose(score(inside(model, y)), score(model.fit(X, y)))


def test_level_2_tunes_its_threshold_for_the_users_positive_class():
    final = TunedThresholdClassifierCV(GaussianNB(), scoring="f1", thresholds=10, cv=2)
    stack = StackingClassifier([("m", GaussianNB())], final, cv=2, n_jobs=1).fit(X, TWO)
    outside = clone(final).fit(stack.oof_, TWO)
    assert stack.final_estimator_.best_score_ == pytest.approx(outside.best_score_)
    assert_array_equal(stack.predict(X), outside.predict(stack.transform(X)))


@pytest.mark.parametrize(
    ("y", "scoring"),
    [
        (WORDS, "f1_macro"),
        (WORDS, "neg_log_loss"),
        (WORDS, make_scorer(lambda y, p: np.mean(y == p))),
        (CODES + 1, "neg_mean_absolute_error"),
        (TWO, "roc_auc"),
        (2 * TWO - 3, "f1"),
        # These mean nothing for text, so they were written for positions.
        (YES, "f1"),
        (YES, make_scorer(lambda y, p: np.sum((y == 1) & (p == 0)))),
    ],
)
def test_a_scorer_that_suits_codes_keeps_its_cache_key(y, scoring):
    model = search(scoring)
    assert fingerprint(prepare_model(model, "m", np.unique(y), None)) == fingerprint(clone(model))


def test_scorers_and_samplers_follow_their_class_when_another_is_missing():
    sampler = RandomUnderSampler(sampling_strategy={"low": 9, "mid": 20}, random_state=0)
    scoring = make_scorer(recall_score, labels=["mid"], average="macro", pos_label=None)
    model = make_sampling_pipeline(sampler, search(scoring))
    rows, classes = WORDS != "low", np.unique(WORDS)
    prepared = prepare_model(model, "m", classes, None)
    y, _, seen = recode(prepared, CODES[rows], {}, classes)
    sampler.set_params(sampling_strategy={"mid": 20})
    assert seen.tolist() == [0, 2]
    assert_allclose(
        scores(prepared.fit(X[rows], y)[-1]), scores(model.fit(X[rows], WORDS[rows])[-1])
    )


@pytest.mark.parametrize(
    "model",
    [
        OneVsRestClassifier(LogisticRegression(class_weight={1: 9})),
        VotingClassifier([("m", LogisticRegression(class_weight={1: 9}))], voting="soft"),
        GridSearchCV(
            make_pipeline(GaussianNB()),
            {"gaussiannb": [LogisticRegression(class_weight={1: 9})]},
            cv=2,
        ),
        GridSearchCV(LogisticRegression(), {"class_weight": ({1: 9},)}, cv=2),
    ],
)
def test_class_weights_at_any_depth_mean_what_they_do_outside(model):
    expected = clone(model).fit(X, CODES + 1).predict_proba(X)
    assert_allclose(inside(model, CODES + 1).predict_proba(X), expected)


def test_catboosts_class_names_keep_their_weights():
    quiet = {"iterations": 2, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    named = CatBoostClassifier(class_names=["mid", "high", "low"], class_weights=[9, 1, 2], **quiet)
    expected = CatBoostClassifier(class_weights=[1, 2, 9], **quiet).fit(X, CODES).predict_proba(X)
    assert_allclose(inside(named, WORDS).predict_proba(X), expected)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (SelfTrainingClassifier(GaussianNB()), CODES - 1),
        (make_pipeline(LabelSpreading()), CODES - 1),
        (SelfTrainingClassifier(GaussianNB()), np.where(CODES, WORDS.astype(object), -1)),
    ],
)
def test_unlabelled_rows_are_refused(model, y):
    with pytest.raises(ValueError, match="unlabelled"):
        StackingClassifier([("m", model)], n_jobs=1).fit(X, y)


LEVELS = ["low", "mid", "high"]


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (Ridge(), WORDS, r"\['high', 'low', 'mid'\] as 0, 1, 2"),
        (Ridge(), pd.Categorical(WORDS, LEVELS, ordered=True), r"order of y is \['low', 'mid'"),
        (Ridge(), pl.Series(WORDS, dtype=pl.Enum(LEVELS)), r"order of y is \['low', 'mid'"),
        (Ridge(), pd.Categorical(CODES, [1, 0, 2], ordered=True), "order of y"),
        (Ridge(), np.array([1, 2, 10])[CODES], "evenly spaced"),
        (make_pipeline(SelectFromModel(Ridge()), GaussianNB()), WORDS, "Ridge"),
        (make_pipeline(SelectKBest(f_regression, k=2), GaussianNB()), WORDS, "SelectKBest"),
    ],
)
def test_a_regressor_that_gets_another_scale_is_named(model, y, message):
    with pytest.warns(UserWarning, match=f"base model 'm'.*{message}"):
        prepare_model(model, "m", np.unique(np.asarray(y)), None, y=y)


class Costly(GaussianNB):
    def __init__(self, costs=None, positive_class=None, n_classes=3, depth=2):
        self.costs, self.positive_class = costs, positive_class
        self.n_classes, self.depth = n_classes, depth


@pytest.mark.parametrize(
    ("model", "y", "parameter"),
    [
        (Costly(costs={1: 5, 2: 1}), CODES + 1, "costs"),
        (Costly(positive_class=1), TWO, "positive_class"),
        (Costly(costs="low"), WORDS, "costs"),
        (make_sampling_pipeline(FunctionSampler(func=zip), GaussianNB()), WORDS, "func"),
    ],
)
def test_an_unknown_parameter_that_seems_to_name_a_class_is_named(model, y, parameter):
    with pytest.warns(UserWarning, match=f"The final estimator.*'s {parameter} names"):
        prepare_model(model, "m", np.unique(y), None, final=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (Ridge(), YES),
        (Ridge(), 10 * CODES + 5),
        (Ridge(), pd.Categorical(WORDS, ["mid", "low", "high"], ordered=True)),
        (TransformedTargetRegressor(Ridge(), func=np.exp, inverse_func=np.log), WORDS),
        (OneVsRestClassifier(Ridge()), WORDS),
        (Costly(), CODES + 1),
        (Costly(costs={1: 5}), CODES),
    ],
)
def test_a_model_that_keeps_its_meaning_passes_without_a_word(model, y):
    assert type(prepare_model(model, "m", np.unique(np.asarray(y)), None, y=y)) is type(model)
