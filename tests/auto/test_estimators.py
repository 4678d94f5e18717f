"""AutoStack as an ordinary estimator."""

import pickle
import re
import sys
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import dstack
from dstack import AutoStackClassifier, AutoStackRegressor
from dstack.auto import members, problem, sizing
from dstack.auto.configurations import DEFAULT
from dstack.combine.auto import AutoClassifier, AutoRegressor
from dstack.data.messages import DataNote
from dstack.engine.run import Capacity
from dstack.stacking.fit import level1
from tests.auto.support import QUICK, numbers, raw_table

AMPLE = 1e4
"""A budget that these tests never use up."""


def regressor(budget=None, **parameters):
    usual = {"models": QUICK, "cv": 3, "n_jobs": 1, "scheduler": "threads" if budget else None}
    return AutoStackRegressor(budget, **usual | parameters)


@pytest.fixture(autouse=True)
def one_combiner(monkeypatch):
    """Choosing among combiners has its own tests, and would take most of the time of these."""
    for combiner in (AutoClassifier, AutoRegressor):
        monkeypatch.setattr(combiner, "_candidates", lambda self, y: ["pool"])


@pytest.fixture(scope="module")
def fitted():
    return regressor().fit(*raw_table())


def test_every_type_of_column_is_learnt_from(fitted):
    X, y = raw_table(seed=1)
    whole = r2_score(y, fitted.predict(X))
    assert whole > 0.85
    for name in X:
        assert r2_score(y, fitted.predict(X.assign(**{name: X[name].values[::-1]}))) < whole - 0.1
    assert list(fitted.feature_names_in_) == list(X)


def test_it_is_pickled_saved_and_cloned(fitted, tmp_path, monkeypatch):
    monkeypatch.undo()
    X, y = raw_table()
    dstack.save(fitted, tmp_path / "model.dstack")
    copies = pickle.loads(pickle.dumps(fitted)), dstack.load(tmp_path / "model.dstack")
    for other in (*copies, clone(fitted).fit(pl.from_pandas(X), y)):
        np.testing.assert_allclose(other.predict(X[X.columns[::-1]]), fitted.predict(X))
    assert "AutoStackRegressor" in fitted._repr_html_()


@pytest.mark.slow
def test_the_default_is_the_fixed_portfolio_and_keeps_the_labels():
    X, y = numbers()
    labels = np.where(y > 0.8, "high", "low")
    stack = AutoStackClassifier(cv=2, n_jobs=1).fit(X, labels)
    assert set(stack.leaderboard().index) == set(DEFAULT)
    assert (stack.predict(X) == labels).mean() > 0.85


def test_folds_are_shuffled_and_keep_groups_whole():
    X, y = numbers()
    groups = np.arange(len(y)) // 4
    tests = regressor().fit(X, y, groups=groups).fitted_.held_out.tests
    assert sum(len(set(groups[test])) for test in tests) == len(set(groups))
    assert all(np.ptp(test) > len(y) / 2 for test in tests)


@pytest.mark.parametrize("budget", [None, AMPLE])
def test_in_time_order_the_earliest_rows_are_never_held_out(budget):
    X, y = numbers()
    stack = regressor(budget, cv=TimeSeriesSplit(3), refit=True).fit(X, y)
    assert np.isnan(stack.oof_).all(axis=1).tolist() == [True] * 30 + [False] * 90
    assert set(stack.n_samples_.values()) == {120}


def test_only_the_ratios_of_the_weights_count():
    X, y = numbers()
    weight = np.arange(len(y)) % 2
    spoilt = np.where(weight, y, 50)
    small, large = (regressor().fit(X, spoilt, sample_weight=s * weight) for s in (2**-20, 2**20))
    np.testing.assert_allclose(small.predict(X), large.predict(X))
    assert r2_score(y, small.predict(X)) > 0.6


def test_weights_and_groups_reach_it_through_metadata_routing():
    X, y = numbers()
    given = {"sample_weight": 1.0 + np.arange(len(y)) % 3, "groups": np.arange(len(y)) // 4}
    folds = [(np.arange(len(y)), np.arange(9))]
    with config_context(enable_metadata_routing=True):
        stack = regressor().set_score_request(sample_weight=False)
        found = cross_validate(stack, X, y, cv=folds, params=given, return_estimator=True)
    np.testing.assert_allclose(found["estimator"][0].oof_, regressor().fit(X, y, **given).oof_)


def test_a_bare_model_is_given_numbers_and_a_pipeline_the_table():
    by_name = make_pipeline(make_column_transformer((OneHotEncoder(), ["colour"])), Ridge())
    own = [("linear", KNeighborsRegressor()), ("colour", by_name)]
    stack = regressor(estimators=own).fit(*raw_table())
    assert list(stack.named_estimators_) == ["extra-trees", "linear", "colour"]
    assert not stack.errors_
    assert isinstance(stack.named_estimators_.linear.estimators_[0][-1], KNeighborsRegressor)


def test_a_target_that_is_never_negative_gets_no_negative_prediction():
    X, y = numbers()
    stack = regressor(models=["linear"]).fit(X, np.maximum(y - 1, 0))
    assert stack.predict(X).min() == 0
    assert stack.predictions()["stack"].min() == 0
    assert stack.slim().predict_interval(X).min() == 0
    assert regressor(models=["linear"]).fit(X, y - 1).predict(X).min() < 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"models": ["lihgtgbm"]}, "'lihgtgbm', which is not in the portfolio"),
        ({"models": []}, "models is empty"),
        ({"models": "linear"}, "'models' parameter"),
        ({"budget": 0}, "'budget' parameter"),
        ({"cv": "prefit"}, "'cv' parameter"),
        ({"estimators": [Ridge()]}, "list of .string, estimator. tuples"),
        ({"scoring": "f1"}, "is a metric for classes"),
    ],
)
def test_a_bad_parameter_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        regressor(**parameters).fit(*numbers())


def test_a_bad_table_gets_the_command_lines_messages():
    X, y = numbers()
    with pytest.warns(UserWarning, match="'answer' may give the target away"):
        regressor().fit(X.assign(answer=y), y)
    with pytest.raises(ValueError, match="has a single class"):
        AutoStackClassifier().fit(X, ["same"] * len(X))


def test_missing_libraries_are_skipped_with_one_note(monkeypatch):
    for library in ("catboost", "lightgbm", "xgboost"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.warns(DataNote, match="pip install catboost lightgbm xgboost") as notes:
        found = members.suited(set(), set(), everything=True)
    assert len(notes) == 1
    assert {"catboost", "lightgbm", "xgboost"}.isdisjoint(each.family for each in found)
    with pytest.raises(ImportError, match="pip install catboost"):
        regressor(models=["catboost"]).fit(*numbers())


@pytest.mark.parametrize("budget", [None, AMPLE])
def test_evaluate_scores_what_a_fit_on_each_outer_fold_would_predict(budget):
    X, y = numbers()
    folds = list(KFold(3).split(X))
    scores = dstack.evaluate(regressor(budget, cv=folds), X, y).scores
    train, test = folds[0]
    by_hand = regressor(budget, cv=KFold(2)).fit(X.iloc[train], y[train]).predict(X.iloc[test])
    assert -scores["stack"][0] == pytest.approx(np.sqrt(np.mean((by_hand - y[test]) ** 2)))


def test_time_limit_also_ends_the_last_fits_of_an_evaluation_under_a_budget(monkeypatch):
    def late_at_the_end(given, policy, *rest):
        if not policy.trainings:
            monkeypatch.setattr(level1, "time", SimpleNamespace(monotonic=lambda: float("inf")))
        level1.fit_level1(given, policy, *rest)

    monkeypatch.setattr("dstack.auto.train.fit_level1", late_at_the_end)
    with pytest.raises(TimeoutError), pytest.warns(UserWarning, match="not complete"):
        dstack.evaluate(regressor(AMPLE, cv=2, time_limit=AMPLE), *numbers())


def test_a_model_of_the_users_replaces_the_stand_in_for_lightgbm(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    monkeypatch.setattr("dstack.auto.members.DEFAULT", ["lightgbm", "linear"])
    with pytest.warns(UserWarning, match="Skipped"):
        stack = regressor(models=None, estimators=[("histogram", Ridge())]).fit(*numbers())
    assert [fit.model for fit in stack.fits_ if fit.fold == 0] == ["linear", "histogram"]


@pytest.mark.parametrize("budget", [None, AMPLE])
def test_the_progress_bar_names_the_best_score(budget, capsys):
    board = regressor(budget, verbose=1).fit(*numbers()).leaderboard()
    shown = re.findall(r"best \S+ (\S+) \((\S+)\)", capsys.readouterr().err)[-1]
    assert shown == (f"{board['score'].iloc[0]:.4g}", board.index[0])


def test_a_later_run_goes_on_from_the_cache(tmp_path):
    X, y = numbers()
    first = regressor(1e-3, memory=tmp_path).fit(X, y)
    second = regressor(AMPLE, memory=tmp_path).fit(X, y)
    assert len(first.estimators_) == 1
    assert {f[:2] for f in second.fits_ if f.cached} >= {f[:2] for f in first.fits_}
    assert {fit.model for fit in second.fits_} == set(QUICK)


@pytest.mark.parametrize("cv", [3, list(KFold(3).split(np.empty(9_000)))])
def test_a_small_budget_learns_from_a_sample_with_every_class(cv):
    X, y = numbers(9_000)
    labels = np.where(np.arange(len(y)) % 1500, y > 0.8, 2)
    with pytest.warns(DataNote, match=r"enough to learn from 2,\d\d\d of the 9,000 rows"):
        stack = AutoStackClassifier(1e-3, models=["linear"], cv=cv, n_jobs=1).fit(X, labels)
    assert list(stack.classes_) == [0, 1, 2]
    assert (stack.oof_.argmax(axis=1) == labels[stack.oof_indices_]).mean() > 0.85
    assert stack.n_samples_["linear"] < 2_000


def test_more_time_workers_or_memory_mean_more_rows():
    shape, models = (
        sizing.Shape(10**8, 0, 0, 20, 2),
        members.suited(set(), set(), everything=True)[:3],
    )
    rows = [sizing.rows_in_time(models, shape, s, 5, n) for s, n in [(30, 2), (300, 2), (300, 16)]]
    assert rows == sorted(set(rows))
    assert sizing.rows_in_memory(models[0], shape, 8e9) == pytest.approx(
        8 * sizing.rows_in_memory(models[0], shape, 1e9), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, AMPLE])
def test_a_dask_table_is_learnt_from_and_predicted_lazily(budget):
    X, y = raw_table()
    lazy = dd.from_pandas(X.assign(y=y, w=2.0), npartitions=3)
    stack = regressor(budget).fit(lazy[list(X)], lazy.y, sample_weight=lazy.w)
    predicted = stack.predict(lazy[list(X)]).compute()
    np.testing.assert_allclose(predicted, stack.predict(X), rtol=1e-5)
    assert r2_score(y, predicted) > 0.85


@pytest.mark.slow
def test_samples_of_a_dask_table_are_sized_by_the_workers_memory(monkeypatch):
    monkeypatch.setattr(problem, "capacity", lambda settings: Capacity(1, 10**6, 10**6, 10**6))
    X, y = numbers(6_000)
    lazy = dd.from_pandas(X.assign(y=pd.Series(y > 1)), npartitions=3)
    stack = AutoStackClassifier(models=["linear"], cv=3, n_jobs=1).fit(lazy[list(X)], lazy.y)
    assert stack.n_samples_ == {"linear": 2_048}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [kind(models=["linear"], cv=2, n_jobs=1) for kind in (AutoStackClassifier, AutoStackRegressor)],
    expected_failed_checks=lambda stack: {
        "check_sample_weight_equivalence_on_dense_data": "Repeated rows fall in other folds.",
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_sample_for_the_budget_keeps_a_rare_class_as_rare_as_it_is():
    X, _ = numbers(40_000)
    y = np.arange(len(X)) % 1_000 == 0
    with pytest.warns(DataNote, match="enough to learn from"):
        stack = AutoStackClassifier(1e-3, models=["linear"], cv=3, n_jobs=1).fit(X, y)
    assert stack.predict_proba(X)[:, 1].mean() == pytest.approx(0.001, rel=0.3)


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 10), (0, 1e-12), (0, 1e30)])
def test_the_targets_offset_and_unit_do_not_matter(offset, scale):
    X, y = numbers(200)
    own = [("knn", KNeighborsRegressor())]
    stack = regressor(models=["lightgbm", "linear"], estimators=own, cv=2)
    found = stack.fit(X, offset + scale * y).predictions(X)
    assert not stack.errors_
    assert min(r2_score(y, (found[name] - offset) / scale) for name in found) > 0.7


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: GridSearchCV(model, {}, cv=2)])
def test_a_model_that_takes_no_weights_learns_from_rows_drawn_by_weight(wrap):
    X, y = numbers(200)
    weight = np.arange(len(y)) % 2
    stack = regressor(models=[], estimators=[("knn", wrap(KNeighborsRegressor()))])
    stack.fit(X, np.where(weight, y, 50), sample_weight=weight)
    assert r2_score(y, stack.predict(X)) > 0.6
    assert any("'knn' takes no sample_weight" in note for note in stack.notes_)


@pytest.mark.filterwarnings("ignore")
def test_the_notes_are_kept_whatever_the_filters_and_are_saved(tmp_path, monkeypatch):
    monkeypatch.undo()
    X, y = numbers()
    stack = regressor(models=["linear"]).fit(X.assign(same=1, answer=y), y)
    said = " ".join(stack.notes_)
    assert all(part in said for part in ("Left out 'same'", "give the target away", "3 folds"))
    dstack.save(stack, tmp_path / "model.dstack")
    assert dstack.load(tmp_path / "model.dstack").notes_ == stack.notes_
    assert stack.fit(X, y).notes_ == ["The 3 folds are shuffled."]


def test_resources_may_name_the_portfolios_models():
    assert regressor(resources={"linear": {"GPU": 1}})._parameters().resources
    with pytest.raises(ValueError, match="resources names 'liner'"):
        regressor(resources={"liner": {"GPU": 1}}).fit(*numbers())


def test_a_sample_is_not_drawn_by_the_numbers_that_made_the_table():
    y = np.random.default_rng(0).random(9_000)
    with pytest.warns(DataNote, match="enough to learn from"):
        stack = regressor(1e-3, models=["linear"]).fit(numbers(9_000, seed=1)[0], y)
    assert y[stack.oof_indices_].mean() == pytest.approx(0.5, abs=0.03)
