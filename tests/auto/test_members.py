"""The models for special kinds of table, and how a budget is shared."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import r2_score

import dstack
from dstack import AutoStackClassifier, AutoStackRegressor
from dstack.auto import members, sizing, text
from dstack.auto.aggregates import Aggregates
from dstack.auto.allocation import Allocation, allocate, cheap_first
from dstack.auto.configurations import BY_NAME
from dstack.auto.portfolio import Recipes
from dstack.auto.screen import Screen
from dstack.auto.table import typed_table
from tests.auto.support import numbers, raw_table

pytestmark = pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")
seeded = settings(max_examples=25, deadline=None, derandomize=True)
MODELS = members.suited(set(), set(), everything=True)


def test_a_table_gets_the_models_for_its_traits_and_no_others():
    def names(X, y, classify=False, **more):
        recipes = Recipes.of(typed_table(X, y, classify=classify), y, classify)
        found = members.suited(replace(recipes, **more).traits, set(), everything=False)
        return {each.name for each in found if each.needs}

    X, y = numbers()
    assert names(X, y) == set()
    assert names(*raw_table()) == {"words"}
    assert names(X, np.arange(len(y)) % 12, classify=True) == {"linear-plain"}
    assert names(X, y, time="a") == {"lightgbm-trend"}
    assert "lightgbm-screened" in names(np.random.default_rng(1).normal(size=(120, 250)), y)


@seeded
@given(st.lists(st.text("abé 日本\n", max_size=20), min_size=1, max_size=5))
def test_characters_are_counted_as_scikit_learn_counts_them(texts):
    theirs = HashingVectorizer(
        analyzer="char_wb",
        ngram_range=(2, 5),
        n_features=text.TERMS,
        alternate_sign=False,
        norm=None,
    )
    assert abs(text.count_characters(texts, (2, 5)) - theirs.transform(texts)).sum() == 0


def test_words_that_no_topic_holds_are_learnt_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    words = np.array(["".join(each) for each in rng.choice(list("abcdefghij"), (150, 5))])
    chosen = rng.integers(150, size=(900, 5))
    X = pd.DataFrame({"remark": [" ".join(row) for row in words[chosen]]})
    y = rng.normal(size=150)[chosen].sum(axis=1)
    stack = AutoStackRegressor(models=["linear", "words"], cv=2, n_jobs=1).fit(X[:700], y[:700])
    dstack.save(stack, tmp_path / "model.dstack")
    found = dstack.load(tmp_path / "model.dstack").predictions(X[700:])
    assert r2_score(y[700:], found["linear"]) < 0.4 < 0.8 < r2_score(y[700:], found["stack"])
    assert np.isfinite(stack.predict(pd.DataFrame({"remark": [None, "日本", " "]}))).all()


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_screening_keeps_the_codes_and_puts_the_columns_that_matter_first(classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 210))
    y = X[:, 17] + np.abs(X[:, 170]) * 1.5
    y = np.digitize(y, [1, 2][: classes - 1]) if classes else y
    kept = Screen(2, bool(classes), random_state=0).fit(X, y).columns_
    assert (list(kept[:2]), set(kept[2:4])) == ([0, 1], {17, 170})


def test_aggregates_come_from_the_training_rows_alone():
    rng = np.random.default_rng(0)
    shop = np.arange(200) % 4
    X = np.c_[shop, 10 * shop + rng.normal(0, 9, 200), rng.normal(size=200)]
    found = Aggregates(1, 1).fit(X).transform(np.array([[2, 100, 0], [7, 100, 0]]))
    mean = X[shop == 2, 1].mean()
    np.testing.assert_allclose(found[:, 3:], [[mean, 100 - mean], [np.nan, np.nan]])


@pytest.mark.parametrize("time", ["date", "step"])
def test_a_trend_goes_on_past_the_training_rows(time):
    X, y = numbers(300)
    step = np.arange(300)
    X[time] = step if time == "step" else pd.Timestamp("2020-01-01") + pd.to_timedelta(step, "D")
    stack = AutoStackRegressor(models=["lightgbm-trend"], time=time, cv=2, n_jobs=1)
    found = stack.fit(X[:200], (y + step / 10)[:200]).predictions(X[250:])
    assert found["lightgbm-trend"].mean() == pytest.approx((y + step / 10)[250:].mean(), abs=2)


def test_a_budget_buys_more_folds_on_a_small_table_and_more_rows_on_a_large_one():
    def allowed(rows, fits=None):
        return allocate(MODELS, sizing.Shape(rows, 0, 0, 20, 2), 60, 2, fits)

    assert allowed(1_000)[:3] == (1_000, 10, 10)
    assert allowed(20_000) == Allocation(20_000)
    assert allowed(300_000)[:3] == (300_000, 10, 2)
    assert allowed(300_000, fits=5).rows < 300_000
    assert allowed(1_000, fits=3) == Allocation(1_000)


def test_a_model_that_needs_over_half_of_the_workers_time_comes_after_the_others():
    seconds = {"a": 1.0, "slow": 7.0, "b": 5.0, "slower": 9.0, "c": 0.1}
    assert cheap_first(seconds, 5, 30, 2) == ["a", "b", "c", "slow", "slower"]
    assert cheap_first(seconds, 5, 60, 2) == cheap_first(seconds, 5, 30, 8) == list(seconds)


def test_with_many_classes_a_short_budget_tries_the_networks_before_any_booster():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(6_000, 16)), np.arange(6_000) % 40

    def order(budget):
        stack = AutoStackClassifier(budget, scheduler="threads", n_jobs=1)
        with stack._prepared(X, y, {}) as problem:
            return [model.name for model in problem.models]

    short, long = order(40), order(4_000)
    assert short.index("network-plain") < short.index("lightgbm")
    assert long.index("network-plain") > long.index("lightgbm")


@seeded
@given(st.integers(50, 10**7), st.floats(0.01, 1e4), st.integers(1, 64))
def test_more_time_or_more_workers_never_mean_fewer_rows(rows, budget, slots):
    shape = sizing.Shape(rows, 3, 20, 20, 2)
    usual = allocate(MODELS, shape, budget, slots, None).rows
    assert usual <= allocate(MODELS, shape, 2 * budget, slots, None).rows <= rows
    assert usual <= allocate(MODELS, shape, budget, 2 * slots, None).rows


def test_with_some_of_the_folds_every_row_is_still_learnt_from(monkeypatch):
    monkeypatch.setattr("dstack.auto.problem.allocate", lambda *_: Allocation(400, 5, 2))
    X, y = numbers(400)
    stack = AutoStackClassifier(5, models=["linear"], n_jobs=1).fit(X, y > 1)
    assert np.isfinite(stack.oof_).sum() == 160
    assert "2 of the 5 folds are fitted" in stack.notes_[-1]
    assert (stack.predict(X) == (y > 1)).mean() > 0.8


@pytest.mark.slow
def test_the_rest_of_a_budget_goes_to_variants_of_the_winners(monkeypatch, tmp_path):
    monkeypatch.setattr(members, "PORTFOLIO", [BY_NAME["linear"], BY_NAME["extra-trees"]])
    monkeypatch.setattr("dstack.auto.train._MOST_ROUNDS_OF_VARIANTS", 1)
    X, _ = numbers(200)
    stack = AutoStackRegressor(1e4, cv=2, scheduler="threads", n_jobs=1).fit(X, X.a * X.b)
    assert set(stack.leaderboard().index) == {"linear", "extra-trees", "extra-trees-2"}
    dstack.save(stack, tmp_path / "model.dstack")
    np.testing.assert_allclose(dstack.load(tmp_path / "model.dstack").predict(X), stack.predict(X))


@pytest.mark.parametrize("seed", range(3))
def test_a_series_of_one_year_is_not_continued_by_its_calendar(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=430), "a": rng.normal(size=430)})
    walk = rng.normal(size=430).cumsum()
    stack = AutoStackRegressor(models=["linear"], n_jobs=1).fit(X[:400], (walk + 3 * X.a)[:400])
    later = X[400:].assign(a=0.0)
    assert np.abs(stack.predictions(later)["linear"] - walk[380:400].mean()).max() < 12
    assert stack.cv_scores()["single model"] > -15


def test_the_linear_model_does_not_run_away_after_the_last_day():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=1_500), "price": rng.normal(size=1_500).cumsum()})
    X["day"] = pd.date_range("2019-01-01", periods=1_500)
    y = 0.3 * rng.normal(size=1_500).cumsum() + X["a"]
    stack = AutoStackRegressor(models=["linear"], cv=2, n_jobs=1).fit(X[:1_100], y[:1_100])
    errors = stack.predictions(X[1_100:])["linear"] - y[1_100:]
    assert np.sqrt(np.mean(errors**2)) < 2 * y.std()
