"""Wherever scikit-learn's stack gives a right answer, ours gives the same."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import (
    load_iris,
    make_classification,
    make_multilabel_classification,
    make_regression,
)
from sklearn.exceptions import DataConversionWarning, NotFittedError, UnsetMetadataPassedError
from sklearn.linear_model import (
    BayesianRidge,
    LassoCV,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
)
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import estimator_html_repr
from sklearn.utils.estimator_checks import parametrize_with_checks

import dstack
from benchmarks.tasks import logistic

CLASSIFIERS = {
    "linear": LogisticRegression(),
    "tree": DecisionTreeClassifier(max_depth=3, random_state=0),
    "margin": RidgeClassifier(),
    "scaled": make_pipeline(MaxAbsScaler(), KNeighborsClassifier(3)),
    "scaled too": make_pipeline(MaxAbsScaler(), logistic(10)),
    "ordinal": Ridge(),
    "gone": "drop",
}
REGRESSORS = {
    "linear": Ridge(),
    "tree": DecisionTreeRegressor(max_depth=3, random_state=0),
    "scaled": make_pipeline(MaxAbsScaler(), KNeighborsRegressor(3)),
    "scaled too": make_pipeline(MaxAbsScaler(), Ridge(alpha=3)),
    "gone": "drop",
}
CONTAINERS = {
    "array": np.asarray,
    "float32": lambda X: X.astype(np.float32),
    "list": np.ndarray.tolist,
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
    "frame": lambda X: pd.DataFrame(X).add_prefix("c"),
}
IRIS = load_iris(return_X_y=True, as_frame=True)


def both(name, *args, **kwargs):
    ours = {"n_jobs": 1} | kwargs
    return getattr(dstack, name)(*args, **ours), getattr(ensemble, name)(*args, **kwargs)


def dense(values):
    return values.toarray() if sparse.issparse(values) else values


def assert_same(ours, theirs, X):
    for method in ("predict", "predict_proba", "decision_function", "transform"):
        assert hasattr(ours, method) == hasattr(theirs, method)
        if hasattr(theirs, method):
            found, expected = getattr(ours, method)(X), getattr(theirs, method)(X)
            assert type(found) is type(expected)
            if expected.dtype.kind in "OUS":
                assert_array_equal(found, expected)
            else:
                assert_allclose(dense(found), dense(expected), rtol=1e-4, atol=1e-4)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    for name in ("stack_method_", "n_features_in_", "feature_names_in_", "classes_"):
        assert_array_equal(getattr(ours, name, None), getattr(theirs, name, None))
    assert repr(ours.estimators_) == repr(theirs.estimators_)
    assert repr(dict(ours.named_estimators_)) == repr(dict(theirs.named_estimators_))


def some_of(models):
    names = st.lists(st.sampled_from(list(models)), min_size=1, max_size=4, unique=True)
    return names.filter(lambda n: n != ["gone"]).map(lambda n: [(k, models[k]) for k in n])


COMMON = {
    "container": st.sampled_from(list(CONTAINERS)),
    "cv": st.sampled_from([None, 3, KFold(3, shuffle=True, random_state=1)]),
    "passthrough": st.booleans(),
    "seed": st.integers(0, 50),
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    models=some_of(CLASSIFIERS),
    labels=st.sampled_from([[0, 1], ["no", "yes"], [3, 7, 20], ["c", "a", "b"]]),
    method=st.sampled_from(["auto", "predict"]),
    **COMMON,
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*treats the target as a number")
def test_the_classifier_equals_scikit_learns(models, labels, method, container, seed, **options):
    X, y = make_classification(80, 6, n_informative=4, n_classes=len(labels), random_state=seed)
    X, y = CONTAINERS[container](X), np.array(labels)[y]
    final = LogisticRegression(tol=1e-9, max_iter=1000)
    ours, theirs = both("StackingClassifier", models, final, stack_method=method, **options)
    assert_same(ours.fit(X, y), theirs.fit(X, y), X)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(models=some_of(REGRESSORS), **COMMON)
@pytest.mark.slow
def test_the_regressor_equals_scikit_learns(models, container, seed, **options):
    X, y = make_regression(60, 5, noise=5, random_state=seed)
    X, y = CONTAINERS[container](X), y / 100
    ours, theirs = both("StackingRegressor", models, **options)
    assert_same(ours.fit(X, y), theirs.fit(X, y), X)


def test_only_the_default_of_n_jobs_differs():
    for name in ("StackingClassifier", "StackingRegressor"):
        ours = inspect.signature(getattr(dstack, name)).parameters
        theirs = inspect.signature(getattr(ensemble, name)).parameters
        differing = [
            k for k, p in theirs.items() if (p.default, p.kind) != (ours[k].default, ours[k].kind)
        ]
        assert differing == ["n_jobs"]


@pytest.mark.parametrize("method", ["auto", "predict"])
def test_multilabel_predictions_equal_scikit_learns(method):
    X, y = make_multilabel_classification(90, n_classes=3, random_state=0)
    models = [("knn", KNeighborsClassifier()), ("margin", RidgeClassifier())]
    ours, theirs = both("StackingClassifier", models, KNeighborsClassifier(), stack_method=method)
    ours.fit(X, y), theirs.fit(X, y)
    assert_allclose(ours.transform(X), theirs.transform(X))
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_array_equal(ours.predict_proba(X) > 0.5, ours.predict(X))


def test_prefit_models_are_used_as_they_are():
    X, y = IRIS
    models = [(k, clone(CLASSIFIERS[k]).fit(X[::2], y[::2])) for k in ("tree", "margin")]
    ours, theirs = both("StackingClassifier", models, cv="prefit")
    assert_same(ours.fit(X[1::2], y[1::2]), theirs.fit(X[1::2], y[1::2]), X)
    assert ours.estimators_[0] is models[0][1]
    assert ours.fits_ == []


def test_a_precomputed_kernel_is_cut_in_both_directions():
    X, y = load_iris(return_X_y=True)
    ours, theirs = both("StackingClassifier", [("svm", SVC(kernel="precomputed"))])
    assert_same(ours.fit(X @ X.T, y), theirs.fit(X @ X.T, y), X[:7] @ X.T)


@pytest.mark.parametrize("passthrough", [False, True])
def test_set_output_gives_the_same_frame(passthrough):
    X, y = IRIS
    X = X.set_axis(range(500, 650))
    stacks = both("StackingRegressor", list(REGRESSORS.items()), passthrough=passthrough)
    frames = [stack.set_output(transform="pandas").fit_transform(X, y) for stack in stacks]
    pd.testing.assert_frame_equal(*frames)


@pytest.mark.parametrize("routing", [False, True])
def test_predict_passes_its_parameters_to_level_2(routing):
    X, y = IRIS
    with sklearn.config_context(enable_metadata_routing=routing):
        final = BayesianRidge().set_predict_request(return_std=True) if routing else BayesianRidge()
        ours, theirs = both("StackingRegressor", [("ridge", Ridge())], final)
        assert_allclose(*(s.fit(X, y).predict(X, return_std=True) for s in (ours, theirs)))


class Shifted(RegressorMixin, BaseEstimator):
    def fit(self, X, y, offsets=None, scale=1.0):
        self.value_ = scale * np.mean(y + (0 if offsets is None else offsets))
        return self

    def predict(self, X):
        return self.value_ + np.asarray(X)[:, 0]


def test_routed_metadata_reaches_the_models_that_ask_for_it():
    X, y = load_iris(return_X_y=True)
    rng = np.random.default_rng(0)
    with sklearn.config_context(enable_metadata_routing=True):
        models = [
            ("weighted", Ridge().set_fit_request(sample_weight=True)),
            ("unweighted", Ridge().set_fit_request(sample_weight=False)),
            ("takes none", KNeighborsRegressor()),
        ]
        weights = rng.random(150)
        ours, theirs = both("StackingRegressor", models)
        assert_same(*(s.fit(X, y, sample_weight=weights) for s in (ours, theirs)), X)

        shifted = Shifted().set_fit_request(offsets="extra", scale=True)
        stack = dstack.StackingRegressor([("shifted", shifted)], cv=2, scheduler="threads")
        stack.fit(X, y, extra=weights, scale=2.0)
        assert_allclose(stack.oof_[:75, 0], 2 * np.mean((y + weights)[75:]) + X[:75, 0])

        # From scikit-learn 1.10, Ridge asks for weights unless its request is unset by hand.
        unsaid = Ridge().set_fit_request(sample_weight=None)
        with pytest.raises(UnsetMetadataPassedError):
            dstack.StackingRegressor([("unsaid", unsaid)]).fit(X, y, sample_weight=weights)
        with pytest.raises(UnsetMetadataPassedError):
            dstack.StackingRegressor([("unsaid", Shifted())]).fit(X, y, offsets=weights)
        with pytest.raises(TypeError, match="unexpected argument"):
            stack.fit(X, y, misspelt=weights)


def test_a_level_2_that_is_a_router_too_gets_the_weights():
    X, y = make_regression(60, 3, noise=30, random_state=0)
    weights = np.random.default_rng(0).exponential(size=60)
    with sklearn.config_context(enable_metadata_routing=True):
        models = [("ridge", Ridge().set_fit_request(sample_weight=True))]
        ours, theirs = both("StackingRegressor", models, LassoCV(cv=2))
        assert_same(*(s.fit(X, y, sample_weight=weights) for s in (ours, theirs)), X)


TREE = CLASSIFIERS["tree"]


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("StackingClassifier", {"estimators": []}, {}),
        ("StackingClassifier", {"estimators": [("a", "drop")]}, {}),
        ("StackingClassifier", {"estimators": [("a", TREE), ("a", TREE)]}, {}),
        ("StackingClassifier", {"estimators": [("a__b", TREE)]}, {}),
        ("StackingClassifier", {"estimators": [("cv", TREE)]}, {}),
        ("StackingClassifier", {"estimators": TREE}, {}),
        ("StackingClassifier", {"estimators": [("a", SVC())], "stack_method": "predict_proba"}, {}),
        ("StackingClassifier", {"estimators": [("a", TREE)], "final_estimator": Ridge()}, {}),
        ("StackingClassifier", {"estimators": [("a", TREE)], "passthrough": "yes"}, {}),
        ("StackingClassifier", {"estimators": [("a", TREE)], "cv": "prefit"}, {}),
        ("StackingClassifier", {"estimators": [("a", TREE)], "cv": 60}, {}),
        ("StackingRegressor", {"estimators": [("a", TREE)]}, {}),
        ("StackingRegressor", {"estimators": [("a", Ridge())], "final_estimator": TREE}, {}),
        (
            "StackingRegressor",
            {"estimators": [("a", KNeighborsRegressor())]},
            {"sample_weight": np.ones(150)},
        ),
    ],
)
def test_mistakes_raise_scikit_learns_errors(name, arguments, keywords):
    ours, theirs = both(name, **arguments)
    with pytest.raises((ValueError, TypeError)) as expected:
        theirs.fit(*IRIS, **keywords)
    with pytest.raises(expected.type) as found:
        ours.fit(*IRIS, **keywords)
    assert str(found.value).startswith(str(expected.value))


def test_an_unfitted_stack_says_so():
    stack = dstack.StackingClassifier([("tree", TREE)])
    for method in (stack.predict, stack.predict_proba, stack.transform):
        with pytest.raises(NotFittedError):
            method(IRIS[0])
    assert not hasattr(stack, "n_features_in_")


def test_a_column_of_targets_is_a_warning():
    X, y = IRIS
    with pytest.warns(DataConversionWarning):
        stack = dstack.StackingRegressor([("ridge", Ridge())], n_jobs=1).fit(X, y.to_frame())
    assert stack.predict(X).shape == (150,)


def test_models_are_replaced_and_tuned_by_name():
    models = [("tree", clone(TREE)), ("linear", LogisticRegression())]
    stack = dstack.StackingClassifier(models, n_jobs=1)
    stack.set_params(linear="drop", tree__max_depth=1).fit(*IRIS)
    assert stack.named_estimators_["linear"] == "drop"
    assert stack.named_estimators_.tree.get_depth() == 1
    assert models[1][1] != "drop"
    assert_array_equal(pickle.loads(pickle.dumps(stack)).predict(IRIS[0]), stack.predict(IRIS[0]))


@pytest.mark.parametrize("final", [None, "pool", SVC()])
def test_the_notebook_diagram_shows_both_levels(final):
    page = estimator_html_repr(dstack.StackingClassifier([("my_tree", TREE), ("x", "drop")], final))
    shown = "LogisticRegression" if final is None else str(final).removesuffix("()")
    assert page.index("<label>my_tree") < page.index("<label>final_estimator") < page.rindex(shown)


@parametrize_with_checks(
    [
        dstack.StackingClassifier([("a", LogisticRegression()), ("b", TREE)], cv=2, n_jobs=1),
        dstack.StackingRegressor([("a", Ridge(alpha=0.1)), ("b", Ridge())], cv=2),
    ]
)
@pytest.mark.slow
# One check passes an infinite y, which scikit-learn casts to integers before it refuses it.
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_scikit_learns_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["scoring", "shortcuts", "resources"])
def test_a_base_model_may_not_have_the_name_of_a_parameter(name):
    with pytest.raises(ValueError, match="names conflict with constructor arguments"):
        dstack.StackingRegressor([(name, Ridge())], n_jobs=1).fit(np.eye(9), np.arange(9))
