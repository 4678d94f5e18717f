import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_classification, make_multilabel_classification, make_regression
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from dstack import StackingClassifier, StackingRegressor
from tests import by_hand

X, CODES = make_classification(90, 6, n_informative=4, n_classes=3, random_state=0)
WORDS = np.array(["ant", "bee", "cow"])[CODES]
LINEAR = [("linear", LogisticRegression())]
LABELS = {
    "strings": WORDS,
    "list": WORDS.tolist(),
    "booleans": CODES == 1,
    "boolean objects": pd.Series(CODES == 1, dtype=object),
    "nullable booleans": pd.Series(CODES == 1, dtype="boolean"),
    "nullable integers": pd.Series(CODES * 5, dtype="Int64"),
    "gaps": np.array([-4, 2, 100])[CODES],
    "categorical": pd.Series(
        pd.Categorical(WORDS, ["cow", "unused", "bee", "ant"]), range(90, 0, -1)
    ),
    "polars": pl.Series(WORDS),
}


@pytest.mark.parametrize("method", ["predict_proba", "decision_function", "predict"])
@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.slow
def test_the_type_of_the_labels_changes_nothing(kind, method):
    classes, codes = np.unique(list(LABELS[kind]), return_inverse=True)
    stack = StackingClassifier(LINEAR, stack_method=method, cv=2, n_jobs=1)
    coded = clone(stack).fit(X, codes)
    stack.fit(X, LABELS[kind])
    assert stack.classes_.tolist() == classes.tolist()
    assert stack.predict(X).tolist() == classes[coded.predict(X)].tolist()
    assert_allclose(stack.predict_proba(X), coded.predict_proba(X))


@pytest.mark.parametrize("method", ["predict_proba", "decision_function", "predict"])
def test_prefit_models_may_speak_in_the_users_labels(method):
    def fitted(y):
        models = [("linear", LogisticRegression().fit(X, y))]
        return StackingClassifier(models, cv="prefit", stack_method=method).fit(X, y)

    assert_allclose(fitted(WORDS).predict_proba(X), fitted(CODES).predict_proba(X))


def test_a_frozen_model_is_neither_refitted_nor_edited():
    forest = RandomForestClassifier(5, class_weight={"ant": 2, "bee": 1, "cow": 1}, n_jobs=-1)
    before = forest.fit(X, WORDS).get_params()
    models = [("frozen", FrozenEstimator(forest))]
    stack = StackingClassifier(models, scheduler="threads", random_state=0).fit(X, WORDS)
    assert_allclose(stack.oof_, forest.predict_proba(X))
    assert forest.get_params() == before


@pytest.mark.parametrize("y", [WORDS, CODES + 1], ids=["strings", "from one"])
def test_class_weight_is_keyed_by_the_users_labels(y, where):
    classes = np.unique(y).tolist()
    weighted = LogisticRegression(class_weight={classes[0]: 9.0, classes[1]: 0.2})
    models = [("plain", weighted), ("piped", make_pipeline(StandardScaler(), weighted))]
    folds = list(StratifiedKFold(3).split(X, y))
    matrix, features, final = by_hand.stack(models, weighted, X, y, folds, X, classes=classes)
    stack = StackingClassifier(models, weighted, cv=3, **where).fit(X, y)
    assert_allclose(stack.oof_, matrix, atol=1e-9)
    assert_allclose(stack.predict_proba(X), final.predict_proba(features), atol=1e-7)
    assert list(weighted.class_weight) == classes[:2]


def test_labels_in_a_search_grid_and_a_constant_are_the_users_too():
    search = GridSearchCV(LogisticRegression(), {"class_weight": [{"cow": 1e6}]}, cv=2)
    models = [
        ("search", search),
        ("constant", DummyClassifier(strategy="constant", constant="bee")),
    ]
    stack = StackingClassifier(models, cv=2, n_jobs=1).fit(X, WORDS)
    assert stack.estimators_[0].best_params_ == {"class_weight": {2: 1e6}}
    assert_array_equal(stack.oof_[:, 3:].mean(axis=0), [0, 1, 0])


def test_class_weight_keyed_by_code_works_as_in_scikit_learn():
    def oof(weights):
        models = [("linear", LogisticRegression(class_weight=weights))]
        return StackingClassifier(models, n_jobs=1).fit(X, WORDS).oof_

    assert_allclose(oof({0: 5, 1: 1, 2: 1}), oof({"ant": 5}))
    with pytest.raises(ValueError, match=r"\['amt'\].*not among the classes"):
        oof({"amt": 5})


# With unshuffled folds, the first fold's training rows lack the middle class.
RARE = np.where(np.arange(90) < 6, "bee", np.where(CODES == 0, "ant", "cow"))
MISSING = r"folds \[0\], the classes \['bee'\] are missing"


@pytest.mark.parametrize("refit", [True, False])
def test_a_class_missing_from_a_fold_has_probability_zero(refit):
    models = [("linear", LogisticRegression(class_weight={"ant": 1, "bee": 3, "cow": 7}))]
    folds, classes = list(KFold(3).split(X)), ["ant", "bee", "cow"]
    matrix, features, _ = by_hand.stack(
        models, LINEAR[0][1], X, RARE, folds, X, classes=classes, refit=refit
    )
    with pytest.warns(RuntimeWarning, match=MISSING):
        stack = StackingClassifier(models, cv=KFold(3), refit=refit, n_jobs=1).fit(X, RARE)
    assert not stack.oof_[:30, 1].any()
    assert_allclose(stack.oof_, matrix, atol=1e-9)
    assert_allclose(stack.transform(X), features, atol=1e-9)


@pytest.mark.parametrize("method", ["predict_proba", "predict"])
def test_a_model_that_demands_contiguous_labels_survives_a_missing_class(method):
    booster = XGBClassifier(n_estimators=3)
    with pytest.warns(RuntimeWarning, match=MISSING):
        stack = StackingClassifier([("xgb", booster)], cv=KFold(3), stack_method=method, n_jobs=1)
        first = stack.fit(X, RARE).oof_[:30]
    two = clone(booster).fit(X[30:], RARE[30:] == "cow")
    if method == "predict":
        assert_array_equal(first[:, 0], 2 * two.predict(X[:30]))
    else:
        assert_allclose(first[:, [0, 2]], two.predict_proba(X[:30]))


def test_a_missing_class_has_a_margin_on_the_scale_of_the_others_that_never_wins():
    with pytest.warns(RuntimeWarning, match=MISSING):
        stack = StackingClassifier([("margin", RidgeClassifier())], cv=KFold(3), n_jobs=1)
        ant, bee, cow = stack.fit(X, RARE).oof_[:30].T
    assert_allclose(cow, RidgeClassifier().fit(X[30:], RARE[30:]).decision_function(X[:30]))
    assert_allclose(ant, -cow)
    assert_allclose(bee, -np.abs(cow) - 1)


@pytest.mark.parametrize(
    ("method", "value"), [("predict_proba", 0), ("decision_function", -1), ("predict", 0)]
)
def test_a_fold_with_a_single_class_predicts_that_class(method, value):
    piped = [(name, make_pipeline(StandardScaler(), LogisticRegression())) for name in "ab"]
    with pytest.warns(RuntimeWarning, match="missing"):
        stack = StackingClassifier(piped, cv=KFold(3), stack_method=method, n_jobs=1)
        assert_array_equal(stack.fit(X, RARE == "bee").oof_[:30], value)


@pytest.mark.parametrize(
    "final", [KNeighborsClassifier(), OneVsRestClassifier(LogisticRegression())]
)
@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_array])
@pytest.mark.slow
def test_multilabel_probabilities_are_those_of_the_label_being_present(final, container):
    X, y = make_multilabel_classification(90, n_classes=2, n_labels=1, random_state=0)
    models = [("knn", KNeighborsClassifier()), ("each", OneVsRestClassifier(LogisticRegression()))]
    stack = StackingClassifier(models, final, cv=2, n_jobs=1).fit(X, container(y))
    proba = stack.predict_proba(X)
    assert stack.oof_.shape == (90, 4)
    assert_array_equal(proba > 0.5, stack.predict(X))
    assert proba[y == 1].mean() > 0.6 > proba[y == 0].mean()


def test_a_label_missing_from_a_multilabel_fold_has_probability_zero():
    y = np.column_stack([CODES == 0, RARE == "bee"]).astype(int)
    stack = StackingClassifier(
        [("knn", KNeighborsClassifier())], KNeighborsClassifier(), cv=3, n_jobs=1
    )
    with pytest.warns(RuntimeWarning, match="only one value"):
        stack.fit(X, y)
    assert not stack.oof_[:30, 1].any()
    assert stack.oof_[30:, 1].any()


def test_regression_takes_several_targets():
    X, y = make_regression(60, 4, n_targets=3, noise=1, random_state=0)
    models = [("ridge", Ridge()), ("knn", KNeighborsRegressor())]
    matrix, features, final = by_hand.stack(models, Ridge(), X, y, list(KFold(3).split(X)), X)
    stack = StackingRegressor(models, Ridge(), cv=3, n_jobs=1).fit(X, pd.DataFrame(y))
    assert_allclose(stack.oof_, matrix)
    assert_allclose(stack.predict(X), final.predict(features))


def test_a_missing_label_is_refused_with_its_row():
    with pytest.raises(ValueError, match="1 labels are missing, the first in row 3"):
        StackingClassifier(LINEAR).fit(X, pd.Series(WORDS).mask(np.arange(90) == 3))


@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.9, pos_label=1),
        RadiusNeighborsClassifier(2.0, outlier_label=1),
        GridSearchCV(RadiusNeighborsClassifier(2.0), {"outlier_label": [1]}, cv=2),
    ],
)
def test_a_parameter_that_names_one_class_means_the_users_label(model):
    y, new = 1 + (CODES == 1), X + 1
    stack = StackingClassifier([("m", model)], stack_method="predict", cv=2, n_jobs=1).fit(X, y)
    expected = clone(model).fit(X, y).predict(new)
    assert_array_equal(stack.classes_[stack.transform(new)[:, 0]], expected)


@pytest.mark.parametrize("cv", ["prefit", 3])
def test_a_combiner_refuses_a_fitted_model_that_knows_other_classes(cv):
    model = FrozenEstimator(LogisticRegression().fit(X, WORDS))
    stack = StackingClassifier([("old", model)], "pool", cv=cv, n_jobs=1)
    assert stack.fit(X, WORDS).predict_proba(X).shape == (90, 3)
    with pytest.raises(ValueError, match=r"'old' knows the classes \['ant', 'bee', 'cow'\]"):
        stack.fit(X, np.array(["bee", "cow", "dog"])[CODES])


@pytest.mark.filterwarnings("ignore:Label not")
@pytest.mark.parametrize(
    "final", [OneVsRestClassifier(LogisticRegression()), KNeighborsClassifier()]
)
def test_a_label_that_never_varies_is_certain(final):
    Y = np.column_stack([CODES == 0, np.ones(90), np.zeros(90)]).astype(int)
    stack = StackingClassifier([("knn", KNeighborsClassifier())], final, n_jobs=1).fit(X, Y)
    assert_array_equal(stack.predict_proba(X)[:, 1:], Y[:, 1:])
    assert_array_equal(stack.predict(X)[:, 1:], Y[:, 1:])


TREES = {"n_estimators": 2, "n_jobs": 1}
CAT = {"iterations": 2, "verbose": 0, "allow_writing_files": False, "thread_count": 1}


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.parametrize(
    ("kind", "common", "for_three", "for_two"),
    [
        (GaussianNB, {}, {"priors": [0.1, 0.6, 0.3]}, {"priors": [0.25, 0.75]}),
        (CatBoostClassifier, CAT, {"class_weights": [1, 9, 4]}, {"class_weights": [1, 4]}),
        (XGBClassifier, {**TREES, "objective": "multi:softprob"}, {}, {"num_class": 2}),
        (
            LGBMClassifier,
            {**TREES, "objective": "multiclass", "verbose": -1},
            {"num_class": 3},
            {"num_class": 2},
        ),
    ],
)
def test_parameters_for_every_class_are_cut_to_those_that_a_fold_has(
    kind, common, for_three, for_two
):
    test = np.flatnonzero((CODES == 1) | (np.arange(90) < 10))
    train = np.setdiff1d(np.arange(90), test)
    stack = StackingClassifier([("m", kind(**common, **for_three))], cv=[(train, test)], n_jobs=1)
    alone = kind(**common, **for_two).fit(X[train], CODES[train] // 2)
    expected = np.insert(alone.predict_proba(X[test]), 1, 0, axis=1)
    assert_allclose(stack.fit(X, WORDS).oof_[test], expected, atol=1e-6)
