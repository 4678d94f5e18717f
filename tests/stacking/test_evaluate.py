import re
import runpy
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_classification, make_multilabel_classification, make_regression
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from dstack import Evaluation, StackingClassifier, StackingRegressor, Subsample, evaluate

CLASSIFIERS = [("nb", GaussianNB()), ("linear", LogisticRegression())]
REGRESSORS = [("tree", DecisionTreeRegressor(max_depth=3, random_state=0)), ("ridge", Ridge(60))]
RMSE = "neg_root_mean_squared_error"
X, y = make_regression(120, 3, noise=30, random_state=0)
WRAPPED, LAZY = [("all", Subsample(Ridge(60), 1.0))], {"X": da.from_array(X, (50, 3))}


class Counted(Ridge):
    """Leaves a mark per fit in a file, which neither a process nor a fingerprint disturbs."""

    def __init__(self, path=None):
        super().__init__()
        self.path = path

    def fit(self, X, y):
        with open(self.path, "a") as marks:
            marks.write(".")
        return super().fit(X, y)


def rows_of(values, rows):
    return {name: value[rows] for name, value in values.items()}


def written_out(stack, X, y, scoring, *, paired, **metadata):
    """Nested cross-validation with a loop, `fit` and a scorer: the scores, and the gains."""
    weights = {name: value for name, value in metadata.items() if name == "sample_weight"}
    folds = list(stack.cv.split(X, y, metadata.get("groups")))
    fold_of = np.empty(len(y), dtype=int)
    for i, (_, test) in enumerate(folds):
        fold_of[test] = i
    scores, gains = [], []
    for train, test in folds:
        inner = clone(stack).set_params(cv=PredefinedSplit(fold_of[train]) if paired else stack.cv)
        inner.fit(X[train], y[train], **rows_of(weights if paired else metadata, train))
        fitted = {
            name: clone(model).fit(X[train], y[train], **rows_of(weights, train))
            for name, model in stack.estimators
        }
        row = {
            name: get_scorer(scoring)(model, X[test], y[test], **rows_of(weights, test))
            for name, model in {**fitted, "stack": inner}.items()
        }
        scores.append(row)
        gains.append(row["stack"] - row[inner.leaderboard(scoring).index[0]])
    return pd.DataFrame(scores), np.array(gains)


def assert_written_out(stack, X, y, scoring=None, *, paired=True, **metadata):
    found = evaluate(stack.set_params(n_jobs=1), X, y, scoring=scoring, **metadata)
    default = "neg_log_loss" if is_classifier(stack) else RMSE
    scores, gains = written_out(stack, X, y, scoring or default, paired=paired, **metadata)
    pd.testing.assert_frame_equal(found.scores.reset_index(drop=True), scores, rtol=1e-7)
    assert found.gain == pytest.approx(gains.mean())
    return found, gains


@pytest.mark.parametrize("final", [None, "pool", "greedy", "auto"])
@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.slow
def test_class_scores_equal_nested_cross_validation(final, refit):
    X, y = make_classification(120, 5, n_informative=3, n_classes=3, random_state=0)
    stack = StackingClassifier(CLASSIFIERS, final, cv=StratifiedKFold(4), refit=refit)
    assert_written_out(stack, X, np.array(list("cab"))[y])


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize(
    ("cv", "paired"),
    [
        (KFold(4, shuffle=True, random_state=0), True),
        (GroupKFold(4), True),
        (KFold(2), False),
        (TimeSeriesSplit(3), False),
        (ShuffleSplit(3, test_size=0.3, random_state=0), False),
        (GroupShuffleSplit(2, random_state=0), False),
        (RepeatedKFold(n_splits=2, n_repeats=2, random_state=0), False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_weighted_scores_equal_nested_cross_validation_for_any_splitter(cv, paired, refit):
    metadata = {"sample_weight": np.random.default_rng(0).exponential(size=len(y))}
    if type(cv).__name__.startswith("Group"):
        metadata["groups"] = np.arange(len(y)) % 17
    stack = StackingRegressor(REGRESSORS, cv=cv, refit=refit)
    assert_written_out(stack, X, y, paired=paired, **metadata)


def test_a_second_layer_with_passthrough_is_nested_too():
    top = StackingRegressor(REGRESSORS, "pool", cv=2)
    assert_written_out(
        StackingRegressor(REGRESSORS, top, cv=KFold(3), passthrough=True), X, y, "r2"
    )


@pytest.mark.parametrize("scoring", ["f1_macro", "roc_auc"])
@pytest.mark.slow
def test_multilabel_scores_equal_nested_cross_validation(scoring):
    X, y = make_multilabel_classification(120, n_classes=3, random_state=0)
    knn = KNeighborsClassifier()
    assert_written_out(StackingClassifier([("knn", knn)], knn, cv=KFold(3)), X, y, scoring)


def test_scikit_learns_stack_gives_the_same_scores_where_nesting_is_plain():
    cv = KFold(2)
    theirs = cross_val_score(
        ensemble.StackingRegressor(REGRESSORS, cv=cv), X, y, cv=cv, scoring=RMSE
    )
    ours = evaluate(StackingRegressor(REGRESSORS, cv=cv, n_jobs=1), pd.DataFrame(X), pd.Series(y))
    assert ours.scores["stack"].tolist() == pytest.approx(theirs)


def test_a_level_2_without_probabilities_makes_the_default_accuracy():
    X, y = make_classification(120, 5, random_state=0)
    stack = StackingClassifier(CLASSIFIERS, RidgeClassifier(), cv=KFold(3))
    found, _ = assert_written_out(stack, X, y, "accuracy")
    assert evaluate(stack, X, y).scores.equals(found.scores)


def test_the_interval_has_nadeau_and_bengios_correction():
    found, gains = assert_written_out(StackingRegressor(REGRESSORS, cv=KFold(5)), X, y)
    error = np.sqrt(gains.var(ddof=1) * (1 / 5 + 1 / 4))
    assert found.interval == pytest.approx(stats.t.interval(0.95, 4, gains.mean(), error))


def test_five_folds_take_15_fits_and_10_after_a_cached_fit(tmp_path):
    marks = tmp_path / "marks"
    stack = StackingRegressor([("ridge", Counted(str(marks)))], n_jobs=1)

    def fits(action):
        marks.write_text("")
        action(X, y)
        return len(marks.read_text())

    def evaluation(X, y):
        return evaluate(stack, X, y)

    assert fits(evaluation) == 15
    assert not hasattr(stack, "oof_")
    stack.set_params(memory=tmp_path / "cache")
    assert [fits(stack.fit), fits(evaluation), fits(evaluation)] == [6, 10, 0]


@pytest.mark.slow
def test_every_scheduler_gives_the_same_scores(where):
    here = evaluate(StackingRegressor(REGRESSORS, n_jobs=1), X, y)
    there = evaluate(StackingRegressor(REGRESSORS, **where), X, y)
    pd.testing.assert_frame_equal(here.scores, there.scores)


def test_a_model_that_fails_is_dropped_if_the_stack_says_so():
    stack = StackingRegressor([*REGRESSORS, ("bad", Ridge(-1))], on_error="drop", n_jobs=1)
    with pytest.warns(UserWarning, match="'bad' is left out"):
        assert list(evaluate(stack, X, y).scores) == ["tree", "ridge", "stack"]


def test_fixed_ordered_splits_nest_within_each_other():
    folds = list(TimeSeriesSplit(3).split(X))
    with pytest.warns(UserWarning, match=r"folds \[0\].*left out"):
        found = evaluate(StackingRegressor(REGRESSORS, cv=iter(folds), n_jobs=1), X, y)
    last = StackingRegressor(REGRESSORS, cv=folds[:2], n_jobs=1).fit(X[:90], y[:90])
    assert found.scores.index.tolist() == [1, 2]
    assert found.scores.loc[2, "stack"] == pytest.approx(get_scorer(RMSE)(last, X[90:], y[90:]))


@pytest.mark.parametrize(
    ("params", "verdict"),
    [
        ({"estimators": [("ridge", Ridge(500))]}, "The stack is better"),
        ({"final_estimator": DummyRegressor()}, "The stack is worse"),
        ({"estimators": [("ridge", Ridge())], "final_estimator": "greedy"}, "inconclusive"),
        ({"cv": ShuffleSplit(1, random_state=0)}, "inconclusive"),
    ],
)
def test_it_prints_as_a_verdict(params, verdict):
    found = evaluate(StackingRegressor(REGRESSORS, n_jobs=1).set_params(**params), X, y)
    assert isinstance(found, Evaluation)
    assert verdict in str(found).splitlines()[0]
    assert RMSE in str(found)


@pytest.mark.parametrize(
    ("params", "keywords", "error", "message"),
    [
        ({"cv": "in-sample"}, {}, ValueError, "no folds"),
        ({"cv": [(np.arange(90), np.arange(90, 120))]}, {}, ValueError, "No other split"),
        ({"estimators": [("stack", Ridge())]}, {}, ValueError, "another name"),
        ({}, {"scoring": "rmsx"}, ValueError, "'rmsx'"),
        ({}, {"scoring": "accuracy"}, ValueError, "continuous"),
        ({}, {"scoring": "neg_log_loss"}, (AttributeError, ValueError), "predict_proba"),
        ({"cv": 2, "max_meta_rows": 50, "estimators": WRAPPED}, LAZY, ValueError, "cv=3 or more"),
        ({}, {"stack": ensemble.StackingRegressor(REGRESSORS)}, TypeError, "got sklearn"),
    ],
)
def test_mistakes_are_refused_before_any_fit(params, keywords, error, message, tmp_path):
    marks = tmp_path / "marks"
    stack = StackingRegressor([("ridge", Counted(str(marks)))], n_jobs=1).set_params(**params)
    with pytest.raises(error, match=message):
        evaluate(**{"stack": stack, "X": X, "y": y, **keywords})
    assert not marks.exists()


@pytest.mark.slow
def test_the_example_shows_a_second_layer_that_pays_and_one_that_does_not(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "two_layers.py"))
    gains = [float(gain) for gain in re.findall(r"gain +(\S+)", capsys.readouterr().out)]
    assert gains[1] > 1.3 * gains[0] > 0
    assert gains[3] == pytest.approx(gains[2], abs=0.5)


def test_a_failure_of_level_2_says_where_it_happened():
    final = KNeighborsRegressor(metric="precomputed")
    with pytest.raises(ValueError, match=r"final estimator, on \d+ rows.*\nIn outer fold 0"):
        evaluate(StackingRegressor(REGRESSORS, final, n_jobs=1), X, y)
