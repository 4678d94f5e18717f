import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

from dstack.wrappers import EarlyStopping
from dstack.wrappers.validation_rows import validation_mask, validation_splits

LIBRARIES = ["lightgbm", "xgboost", "catboost", "sklearn"]
MOST = 400


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture
def last_rows(monkeypatch):
    """Stop on the last rows, without the refit that time order brings."""

    def mask(*given, **keywords):
        return validation_mask(*given, **keywords | {"time_ordered": True})

    monkeypatch.setattr("dstack.wrappers.validation_rows.validation_mask", mask)


def booster(library, classify, rounds=MOST, **params):
    kind, module = "Classifier" if classify else "Regressor", pytest.importorskip(library)
    params = {"learning_rate": 0.3, "max_depth": 3, "random_state": 0, **params}
    if library == "sklearn":
        return getattr(module.ensemble, f"HistGradientBoosting{kind}")(max_iter=rounds, **params)
    prefix, quiet = {
        "lightgbm": ("LGBM", {"verbose": -1, "n_jobs": 1}),
        "xgboost": ("XGB", {"n_jobs": 1}),
        "catboost": ("CatBoost", {"verbose": 0, "thread_count": 1, "allow_writing_files": False}),
    }[library]
    if library == "catboost":
        params["leaf_estimation_iterations"] = 1  # its default depends on the number of rounds
    return getattr(module, prefix + kind)(n_estimators=rounds, **quiet, **params)


def data(n_classes, n=300):
    if not n_classes:
        return make_regression(n, 5, noise=80, random_state=0)
    return make_classification(
        n, 6, n_informative=4, n_classes=n_classes, flip_y=0.2, random_state=0
    )


def output(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


# LightGBM 4.6 makes up feature names for an array, and then warns that arrays lack them.
@pytest.mark.filterwarnings("error", "ignore:X does not have valid feature names, but LGBM")
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("library", LIBRARIES)
def test_it_is_the_booster_at_its_best_weighted_round(library, n_classes, capfd, last_rows):
    X, y = data(n_classes)
    weight = np.random.default_rng(0).exponential(size=len(y))
    model = EarlyStopping(booster(library, n_classes), 5, 0.2)
    model.fit(X, y, sample_weight=weight)

    def plain(rounds):
        return booster(library, n_classes, rounds).fit(X[:240], y[:240], sample_weight=weight[:240])

    def loss(fitted):
        if n_classes:
            return log_loss(y[240:], fitted.predict_proba(X[240:]), sample_weight=weight[240:])
        return np.average((fitted.predict(X[240:]) - y[240:]) ** 2, weights=weight[240:])

    assert 1 < model.n_iter_ < MOST / 4
    assert output(model, X) == pytest.approx(output(plain(model.n_iter_), X), rel=1e-5)
    assert all(loss(model) <= loss(plain(model.n_iter_ + step)) for step in (-1, 1, 5))
    assert model.predict(X).shape == y.shape
    assert is_classifier(model) == bool(n_classes)
    assert capfd.readouterr() == ("", "")


class OldClassifier(HistGradientBoostingClassifier):
    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, sample_weight)


class OldRegressor(HistGradientBoostingRegressor):
    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, sample_weight)


@pytest.mark.parametrize(
    ("n_classes", "params"), [(3, {}), (0, {}), (0, {"loss": "quantile", "quantile": 0.8})]
)
def test_a_histogram_booster_that_takes_no_validation_set_stops_at_the_same_round(
    n_classes, params
):
    X, y = data(n_classes)
    new = booster("sklearn", n_classes, **params)
    old = (OldClassifier if n_classes else OldRegressor)(**new.get_params())
    new, old = (EarlyStopping(b, 5, random_state=0).fit(X, y) for b in (new, old))
    assert old.n_iter_ == new.n_iter_ == old.estimator_.n_iter_
    assert output(old, X) == pytest.approx(output(new, X))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_wrapped_pipeline_learns_its_steps_without_the_validation_rows(library, last_rows):
    X, y = data(0)
    inner = make_pipeline("passthrough", make_pipeline(StandardScaler(), booster(library, False)))
    model = EarlyStopping(inner, 5).fit(X, y)
    scaler = model.estimator_[-1][0]
    assert scaler.mean_ == pytest.approx(X[:270].mean(axis=0))
    by_hand = EarlyStopping(booster(library, False), 5).fit(scaler.transform(X), y)
    assert model.predict(X) == pytest.approx(by_hand.predict(scaler.transform(X)))
    assert not hasattr(inner[-1][0], "mean_")


@pytest.mark.parametrize("library", ["lightgbm", "catboost", "sklearn"])
def test_frames_with_categories_and_text_labels_reach_the_booster(library):
    colour = pd.Series(["red", "green", "blue"] * 60, index=range(180, 0, -1))
    X, y = colour.astype("category").to_frame("colour"), colour.map(lambda c: f"is {c == 'green'}")
    keywords = {"cat_features": ["colour"]} if library == "catboost" else {}
    model = EarlyStopping(booster(library, True, 20), 5, random_state=0).fit(X, y, **keywords)
    assert model.score(X, y) == 1
    assert list(model.classes_) == ["is False", "is True"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_labels_spelling_changes_nothing(library):
    X, y = data(3)
    plain, moved = (
        EarlyStopping(booster(library, True), 5, random_state=0).fit(X, y + shift)
        for shift in (0, 1)
    )
    assert (moved.predict(X) == plain.predict(X) + 1).all()
    assert moved.n_iter_ == plain.n_iter_


def test_it_can_end_a_pipeline():
    X, y = np.array(list("abc" * 40))[:, None], np.arange(120) % 3 == 1
    model = make_pipeline(OrdinalEncoder(), EarlyStopping(booster("sklearn", True, 20), 5))
    assert model.fit(X, y).score(X, y) == 1


def test_class_weights_count_in_the_validation_loss():
    X, y = make_classification(1000, weights=[0.9], flip_y=0.1, random_state=0)
    by_class = EarlyStopping(booster("lightgbm", True, class_weight={0: 1, 1: 9}), 5)
    by_row = EarlyStopping(booster("lightgbm", True), 5)
    by_class.fit(X, y, time_ordered=True)
    by_row.fit(X, y, sample_weight=1 + 8 * y, time_ordered=True)
    assert output(by_class, X) == pytest.approx(output(by_row, X))


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"scale_pos_weight": 20}),
        ("lightgbm", {"is_unbalance": True}),
        ("xgboost", {"scale_pos_weight": 20}),
        ("catboost", {"scale_pos_weight": 20}),
        ("catboost", {"class_weights": [1, 20]}),
        ("catboost", {"auto_class_weights": "Balanced"}),
    ],
)
def test_a_booster_that_favours_the_rare_class_is_stopped_on_the_loss_that_it_learns(
    library, params
):
    y = (np.arange(1050) % 21 == 0).astype(int)
    X = np.random.default_rng(0).normal(size=(len(y), 3)) + y[:, None]
    slow = {"learning_rate": 0.05, "max_depth": 2, **params}
    model = EarlyStopping(booster(library, True, **slow), 10, 0.2).fit(X, y, time_ordered=True)

    def loss(rounds):
        proba = booster(library, True, rounds, **slow).fit(X[:840], y[:840]).predict_proba(X[840:])
        return log_loss(y[840:], proba, sample_weight=1 + 19 * y[840:])

    assert model.n_iter_ > 10
    assert loss(model.n_iter_) < min(loss(model.n_iter_ + step) for step in (-1, 1))


@pytest.mark.filterwarnings("error", "ignore:X does not have valid feature names, but LGBM")
@pytest.mark.parametrize("library", LIBRARIES)
def test_with_splits_it_learns_from_all_rows_for_the_mean_of_the_best_rounds(library):
    X, y = data(2)
    weight = np.random.default_rng(0).exponential(size=len(y))
    piped = make_pipeline(StandardScaler(), booster(library, True))
    model = EarlyStopping(piped, 5, 0.2, n_splits=2)
    model.fit(X, y, sample_weight=weight, time_ordered=True)
    best = [
        EarlyStopping(piped, 5, 60 / n)
        .fit(X[:n], y[:n], sample_weight=weight[:n], time_ordered=True)
        .n_iter_
        for n in (300, 240)
    ]
    scaled = StandardScaler().fit_transform(X)
    plain = booster(library, True, model.n_iter_).fit(scaled, y, sample_weight=weight)
    assert model.n_iter_ == round(np.mean(best))
    assert output(model, X) == pytest.approx(output(plain, scaled), rel=1e-5)
    assert hasattr(model, "feature_importances_") == (library != "sklearn")
    if library != "sklearn":
        assert model.feature_importances_ == pytest.approx(plain.feature_importances_)


@pytest.mark.filterwarnings("ignore:Found `")
def test_the_refit_overrules_other_names_for_the_rounds_and_the_patience():
    lightgbm = booster("lightgbm", False, num_iterations=MOST, early_stopping_round=5)
    model = EarlyStopping(lightgbm, 5, random_state=0, n_splits=1).fit(*data(0))
    assert model.estimator_.booster_.num_trees() == model.n_iter_ < MOST


def test_catboost_is_refitted_at_the_rate_that_it_was_stopped_at():
    catboost = booster("catboost", False, MOST, learning_rate=None)
    stopped, refitted = (
        EarlyStopping(catboost, 5, random_state=0, n_splits=n).fit(*data(0)) for n in (None, 1)
    )
    assert refitted.estimator_.tree_count_ == stopped.n_iter_ < MOST
    assert refitted.estimator_.learning_rate_ == pytest.approx(stopped.estimator_.learning_rate_)


def test_a_pickle_that_lacks_n_splits_can_be_cloned():
    model = EarlyStopping(Ridge())
    del model.n_splits
    assert clone(pickle.loads(pickle.dumps(model))).n_splits is None


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8)), min_size=2, max_size=60),
    fraction=st.floats(0.01, 0.99),
    grouped=st.booleans(),
    ordered=st.booleans(),
)
def test_every_class_is_left_to_learn_from_and_no_group_is_cut(rows, fraction, grouped, ordered):
    labels, groups = (np.unique(column, return_inverse=True)[1] for column in np.array(rows).T)
    splits = validation_splits(
        np.ones(len(rows), dtype=bool),
        3,
        fraction,
        np.random.RandomState(0),
        labels=labels,
        groups=groups if grouped else None,
        time_ordered=ordered,
    )
    stopped_on = set()
    for train, valid in splits:
        assert set(labels[train]) == set(labels)
        assert not (grouped and not ordered and set(groups[valid]) & set(groups[train]))
        assert not set(valid) & {*train, *stopped_on}
        assert not (ordered and stopped_on & set(train))
        stopped_on.update(valid)


def mask(**keywords):
    return validation_mask(100, 0.1, np.random.RandomState(0), **keywords)


def test_classes_are_taken_in_proportion():
    labels = np.repeat([0, 1, 2], [70, 20, 10])
    assert np.bincount(labels[mask(labels=labels)]).tolist() == [7, 2, 1]


def test_the_latest_rows_begin_between_groups_where_they_can():
    assert mask(time_ordered=True, groups=np.arange(100) // 8).argmax() == 88
    assert mask(time_ordered=True, groups=np.arange(100) % 8).argmax() == 90


def test_a_giant_group_is_kept_for_learning():
    groups = np.r_[np.zeros(90, dtype=int), np.ones(10, dtype=int)]
    for seed in range(5):
        assert validation_mask(100, 0.1, np.random.RandomState(seed), groups=groups).sum() == 10


@pytest.mark.parametrize(
    ("params", "keywords", "error", "message"),
    [
        ({"estimator": Ridge()}, {}, TypeError, "cannot stop Ridge"),
        ({"n_iter_no_change": 0}, {}, ValueError, "n_iter_no_change == 0"),
        ({"validation_fraction": 1}, {}, ValueError, "validation_fraction == 1"),
        ({"n_splits": 0}, {}, ValueError, "n_splits == 0"),
        ({"n_splits": 11}, {}, ValueError, "more rows than there are"),
        ({}, {"groups": ["a"] * 300}, ValueError, "in 1 group"),
        ({}, {"groups": [1, 2]}, ValueError, "inconsistent numbers"),
        ({}, {"sample_weight": np.zeros(300)}, ValueError, "non-zero weight"),
    ],
)
def test_bad_input_is_refused(params, keywords, error, message):
    with pytest.raises(error, match=message):
        EarlyStopping(booster("sklearn", False)).set_params(**params).fit(*data(0), **keywords)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classify", [True, False])
@pytest.mark.slow
def test_it_passes_scikit_learns_checks(classify):
    reason = "repeating a row changes which rows are set aside"
    check_estimator(
        EarlyStopping(booster("sklearn", classify, 8, min_samples_leaf=2), 3),
        expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason},
    )
