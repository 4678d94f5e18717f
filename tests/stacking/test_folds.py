import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import make_classification, make_regression
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    RepeatedKFold,
    ShuffleSplit,
    StratifiedGroupKFold,
    TimeSeriesSplit,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor

from dstack import StackingClassifier, StackingRegressor
from tests import by_hand

X, y = make_regression(90, 4, noise=10, random_state=0)
XC, yc = make_classification(90, 6, n_informative=4, n_classes=3, random_state=0)
GROUPS = np.array([f"site {i % 9}" for i in range(90)])
MODELS = [("ridge", Ridge()), ("tree", DecisionTreeRegressor(max_depth=3, random_state=0))]
ALL = np.arange(90)


class MustNotRun(RegressorMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        raise AssertionError("A model was fitted.")

    def predict(self, X):
        raise AssertionError("A model predicted.")


@pytest.mark.parametrize(
    "cv",
    [
        TimeSeriesSplit(4, gap=2),
        RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        ShuffleSplit(4, test_size=0.3, random_state=0),
        [(ALL[:60], ALL[60:])],
    ],
    ids=["time", "repeated", "shuffle", "hold-out"],
)
@pytest.mark.slow
def test_any_splitter_gives_what_a_plain_loop_gives(cv):
    folds = cv if isinstance(cv, list) else list(cv.split(X))
    weights = np.linspace(0.1, 3, 90)
    matrix, features, final = by_hand.stack(MODELS, Ridge(), X, y, folds, X, weights=weights)
    stack = StackingRegressor(MODELS, Ridge(), cv=cv, n_jobs=1).fit(X, y, sample_weight=weights)
    assert_allclose(stack.oof_, matrix)
    assert_allclose(stack.predict(X), final.predict(features))


def test_a_label_held_out_several_times_is_the_most_frequent():
    cv, tree = (
        RepeatedKFold(n_splits=2, n_repeats=3, random_state=0),
        DecisionTreeClassifier(random_state=0),
    )
    votes = np.zeros((90, 3))
    for train, test in cv.split(XC):
        votes[test, by_hand.fit(tree, XC, yc, train).predict(XC[test])] += 1
    stack = StackingClassifier([("tree", tree)], cv=cv, stack_method="predict", n_jobs=1)
    assert (votes.max(axis=1) < 3).any()
    assert_array_equal(stack.fit(XC, yc).oof_[:, 0], votes.argmax(axis=1))


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(("cv", "same"), [(3, GroupKFold(3)), (LeaveOneGroupOut(),) * 2])
@pytest.mark.slow
def test_groups_stay_on_one_side(cv, same, routing):
    expected, _ = by_hand.out_of_fold(MODELS, X, y, list(same.split(X, y, GROUPS)))
    with sklearn.config_context(enable_metadata_routing=routing):
        stack = StackingRegressor(MODELS, cv=cv, n_jobs=1).fit(X, y, groups=GROUPS)
    assert_allclose(stack.oof_, expected)


def test_a_classifiers_grouped_folds_are_stratified():
    models, folds = [("nb", GaussianNB())], list(StratifiedGroupKFold(5).split(XC, yc, GROUPS))
    expected, _ = by_hand.out_of_fold(models, XC, yc, folds, classes=[0, 1, 2])
    assert_allclose(StackingClassifier(models, n_jobs=1).fit(XC, yc, groups=GROUPS).oof_, expected)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("cv", [KFold(3), [(ALL[:60], ALL[60:])]])
def test_groups_that_the_splitter_ignores_are_a_warning(cv, routing):
    with (
        sklearn.config_context(enable_metadata_routing=routing),
        pytest.warns(UserWarning, match="groups is ignored by cv") as caught,
    ):
        StackingRegressor(MODELS, cv=cv, n_jobs=1).fit(X, y, groups=GROUPS)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_index_pairs_that_keep_groups_whole_are_no_warning():
    folds = list(GroupKFold(3).split(X, y, GROUPS))
    assert StackingRegressor(MODELS, cv=folds, n_jobs=1).fit(X, y, groups=GROUPS).score(X, y) > 0.9


@pytest.mark.parametrize("state", [None, np.random.RandomState(0)])
def test_a_splitter_with_no_fixed_seed_gives_all_models_the_same_folds(state):
    cv = KFold(3, shuffle=True, random_state=state)
    before = pickle.dumps(cv)
    stack = StackingRegressor([("a", Ridge()), ("b", Ridge())], cv=cv, n_jobs=1).fit(X, y)
    assert_allclose(stack.oof_[:, 0], stack.oof_[:, 1])
    assert pickle.dumps(cv) == before


def test_random_state_fills_unset_seeds_and_twins_stay_different(where):
    def fitted(seed, order, **options):
        twins = [(name, make_pipeline(StandardScaler(), ExtraTreeRegressor())) for name in order]
        return StackingRegressor(
            twins, cv=KFold(3, shuffle=True), random_state=seed, **options
        ).fit(X, y)

    stack, reordered = fitted(1, "ab", **where), fitted(1, "ba", n_jobs=1)
    assert_allclose(stack.oof_, reordered.oof_[:, ::-1])
    assert not np.allclose(stack.oof_[:, 0], stack.oof_[:, 1])
    assert not np.allclose(stack.oof_, fitted(2, "ab", n_jobs=1).oof_)
    assert stack.estimators[0][1][-1].random_state is None
    assert stack.cv.random_state is None


def test_random_state_keeps_set_seeds_and_turns_no_shuffling_on():
    plain, seeded = (
        StackingRegressor(MODELS, n_jobs=1, random_state=s).fit(X, y) for s in (None, 5)
    )
    assert_array_equal(plain.oof_, seeded.oof_)
    assert seeded.estimators_[1].random_state == 0


def test_in_sample_learns_from_predictions_on_the_training_rows():
    stack = StackingRegressor(MODELS, LinearRegression(), cv="in-sample", n_jobs=1).fit(X, y)
    expected = np.column_stack([by_hand.fit(m, X, y, ALL).predict(X) for _, m in MODELS])
    assert_allclose(stack.oof_, expected)
    assert [(fit.model, fit.fold) for fit in stack.fits_] == [("ridge", None), ("tree", None)]


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        ([(ALL[:60], ALL[50:])], "10 rows on both sides"),
        ([(ALL[:60], ALL[60:] + 1)], "row 90, out of range"),
        ([(ALL[:60], [-1])], "row -1, out of range"),
        ([(ALL, [])], "test side of fold 0 of cv is empty"),
        ([(ALL[:60], ALL[60:]), ([], ALL)], "training side of fold 1 of cv is empty"),
        ([(ALL[:60] / 1, ALL[60:])], "row positions"),
        ([], "gave no splits"),
        ("insample", "'cv' parameter"),
        (GroupKFold(3), "groups"),
    ],
)
def test_bad_folds_are_refused_before_any_fit(cv, message):
    with pytest.raises(ValueError, match=message):
        StackingRegressor([("never", MustNotRun())], cv=cv, n_jobs=1).fit(X, y)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.slow
def test_groups_reach_stacks_nested_at_either_level(routing, where):
    def inner(**options):
        return StackingRegressor(MODELS, Ridge(), cv=GroupKFold(3), **options)

    def fitted(X, rows):
        return inner(n_jobs=1).fit(X[rows], y[rows], groups=GROUPS[rows])

    matrix = np.empty((90, 1))
    for train, test in GroupKFold(3).split(X, y, GROUPS):
        matrix[test, 0] = fitted(X, train).predict(X[test])
    expected = fitted(matrix, ALL).predict(fitted(X, ALL).predict(X)[:, None])
    with sklearn.config_context(enable_metadata_routing=routing):
        models = [("inner", make_pipeline("passthrough", inner()))]
        stack = StackingRegressor(models, inner(), cv=3, **where).fit(X, y, groups=GROUPS)
    assert_allclose(stack.predict(X), expected)
    assert stack.final_estimator_.scheduler == stack.scheduler


def test_a_nested_classifier_gives_probabilities_whether_or_not_it_is_fitted():
    inner = StackingClassifier([("nb", GaussianNB())], n_jobs=1)
    outer = StackingClassifier([("inner", inner)], inner, cv=2, n_jobs=1)
    unfitted = outer.fit(XC, yc).predict_proba(XC)
    inner.fit(XC, yc)
    assert_allclose(outer.fit(XC, yc).predict_proba(XC), unfitted)
    assert outer.stack_method_ == ["predict_proba"]


def test_groups_reach_a_search_inside_a_base_model():
    search = GridSearchCV(Ridge(), {"alpha": [0.1, 10]}, cv=LeaveOneGroupOut())
    stack = StackingRegressor([("search", search)], cv=3, n_jobs=1).fit(X, y, groups=GROUPS)
    assert stack.estimators_[0].n_splits_ == 9


def test_a_class_that_is_never_held_out_keeps_its_column():
    labels = np.where(ALL < 10, "early", np.array(["x", "y", "z"])[yc])
    stack = StackingClassifier([("nb", GaussianNB())], LogisticRegression(), cv=TimeSeriesSplit(3))
    proba = stack.set_params(n_jobs=1).fit(XC, labels).predict_proba(XC)
    assert proba.shape == (90, 4)
    assert not proba[:, 0].any()
    assert_array_equal(stack.classes_[proba.argmax(axis=1)], stack.predict(XC))


def test_groups_may_mix_numbers_and_texts():
    groups = np.array([7, "7", "b"] * 30, dtype=object)
    stack = StackingRegressor(MODELS, cv=3, n_jobs=1).fit(X, y, groups=groups)
    folds = [(ALL[i != ALL % 3], ALL[i::3]) for i in range(3)]
    assert_allclose(stack.oof_, by_hand.out_of_fold(MODELS, X, y, folds)[0])
