"""AutoStack's own folds: time order, repeated rows and recurring identifiers."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold, TimeSeriesSplit

import dstack
from dstack import AutoStackClassifier, AutoStackRegressor
from dstack.auto.configurations import BY_NAME
from dstack.auto.recurring import recurring_key
from dstack.auto.repeats import CopyFolds, copy_groups, differing_column, equal_by_chance
from dstack.auto.table import typed_table
from dstack.auto.time_order import time_column
from tests.auto.support import numbers

pytestmark = pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")
seeded = settings(max_examples=15, deadline=None, derandomize=True)
seeds = st.integers(0, 10**6)


def regressor(**parameters):
    return AutoStackRegressor(**{"models": ["linear"], "cv": 3, "n_jobs": 1} | parameters)


def dated(n=240, shops=4):
    X, y = numbers(n)
    date = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(n) // shops, "D")
    return X.assign(date=date, shop=[f"shop {i % shops}" for i in range(n)], y=y)


def fit(stack, table, **given):
    return stack.fit(table.drop(columns="y"), table["y"], **given)


def typed(table, classify=False):
    return typed_table(table.drop(columns="y"), table["y"], classify=classify)


ORDERS = {
    "oldest first": lambda table: table,
    "newest first": lambda table: table[::-1],
    "by shop": lambda table: table.sort_values(["shop", "date"]),
    "shops with two rows each": lambda table: (
        table.sample(frac=1, random_state=0)
        .assign(shop=np.arange(len(table)) // 2)
        .sort_values(["shop", "date"])
    ),
    "by shop and item": lambda table: table.assign(item=table.index % 60 // 4).sort_values(
        ["shop", "item", "date"]
    ),
    "unix times": lambda table: table.assign(date=1_700_000_000 + 3600 * table.index),
    "quarters": lambda table: table.assign(
        date=[f"{2000 + i // 16}Q{i // 4 % 4 + 1}" for i in table.index]
    ),
    "in the index": lambda table: table.set_index(["shop", "date"]),
    "as text": lambda table: table.assign(date=table["date"].dt.strftime("%d %b %Y")),
    "some dates missing": lambda table: table.assign(
        date=table["date"].mask(table.index % 20 == 7)
    ),
    "late entries": lambda table: pd.concat([table.drop([9, 90]), table.loc[[90, 9]]]),
    "three dates": lambda table: table.assign(date=table["date"][table.index // 80 * 80].values),
}


@pytest.mark.parametrize("order", ORDERS)
def test_date_order_is_found(order):
    assert time_column(typed(ORDERS[order](dated()))) == "date"


@seeded
@given(seeds, st.sampled_from([20, 60, 240]))
def test_shuffled_dates_are_no_time_order(seed, n):
    table = dated(n).sample(frac=1, random_state=seed)
    assert time_column(typed(table.sort_values("shop", kind="stable"))) is None


@pytest.mark.parametrize("order", ["oldest first", "newest first", "by shop"])
def test_only_later_rows_are_held_out_and_results_keep_the_users_order(order):
    table = ORDERS[order](dated())
    stack = fit(regressor(), table)
    assert "3 folds in the order of 'date'" in stack.notes_[-1]
    held = ~np.isnan(stack.oof_[:, 0])
    assert held.tolist() == (table["date"] >= "2021-01-16").tolist()
    assert np.corrcoef(stack.oof_[held, 0], table["y"][held])[0, 1] > 0.8
    assert stack.predictions().index.equals(table.index)
    assert stack.n_samples_ == {"linear": 240}
    assert not hasattr(stack, "oof_indices_")


def test_a_named_time_may_be_numbers_in_any_order_and_survives_cloning():
    table = dated().drop(columns="date").assign(step=np.arange(240)).sample(frac=1, random_state=0)
    stack = fit(clone(fit(regressor(time="step"), table)), table)
    assert np.isnan(stack.oof_[:, 0]).tolist() == (table["step"] < 60).tolist()
    assert len(dstack.evaluate(stack, table.drop(columns="y"), table["y"]).scores) == 3


@pytest.mark.parametrize(
    ("parameters", "given"),
    [({"time": False}, {}), ({"cv": KFold(3)}, {}), ({}, {"groups": np.arange(240) % 9})],
)
def test_the_users_own_folds_are_never_overruled(parameters, given):
    stack = fit(regressor(**parameters), dated(), **given)
    assert not np.isnan(stack.oof_).any()
    assert stack.n_samples_["linear"] < 240


@pytest.mark.parametrize(
    ("parameters", "given", "message"),
    [
        ({"time": "date", "cv": KFold(3)}, {}, "a splitter as cv both say"),
        ({"time": "date"}, {"groups": np.arange(240)}, "groups both say"),
        ({"time": "day"}, {}, "'day'"),
        ({"time": "shop"}, {}, "'shop'"),
        ({"time": True}, {}, "names no column"),
        ({"time": "late"}, {}, "no value in 1 row"),
        ({"time": "once"}, {}, "too few rows are earlier"),
    ],
)
def test_a_time_that_cannot_be_followed_is_refused(parameters, given, message):
    table = dated().assign(late=[*range(239), None], once=[0] * 239 + [1])
    with pytest.raises(ValueError, match=message):
        fit(regressor(**parameters), table, **given)


@pytest.mark.parametrize("model", ["lightgbm", "network-small"])
@pytest.mark.parametrize("cv", [2, TimeSeriesSplit(2)])
def test_in_time_order_the_model_learns_from_the_newest_rows(model, cv):
    table = dated(1_200)
    newest = table.index >= 1_110
    table = table.assign(shop=table["shop"].mask(newest, "new"), y=table["y"] + 10 * newest)
    stack = fit(regressor(models=[model], cv=cv), table)
    assert stack.predictions(table[newest].drop(columns="y"))[model].mean() > 8


def by_chance(rng, n=2_000, columns=3, values=4, noise=1.0):
    codes = rng.integers(values, size=(n, columns))
    signal = rng.normal(0, 2, [values] * columns)[tuple(codes.T)]
    return pd.DataFrame(codes.astype(float)), signal + noise * rng.logistic(size=n) > 0


@seeded
@given(seeds, st.integers(1, 6), st.sampled_from([0.0, 1.0]), st.booleans())
def test_rows_that_are_equal_by_chance_are_not_copies(seed, columns, noise, redundant):
    X, y = by_chance(np.random.default_rng(seed), columns=columns, noise=noise)
    if redundant and (noise or columns <= 3):
        X = X.assign(region=X[0] // 2, same=X[0] + 1)
    assert equal_by_chance(X, y) is None


@seeded
@given(seeds, st.sampled_from(["all", "some", "one class", "noisy", "coarse"]))
def test_copies_share_a_group_and_no_other_rows_do(seed, kind):
    rng = np.random.default_rng(seed)
    X, y = numbers(300, seed)
    if kind == "coarse":
        X = pd.DataFrame(rng.integers(3, size=(300, 9)).astype(float)).drop_duplicates()
    y = y[: len(X)] > 2
    times = {"some": 1 + (rng.random(len(X)) < 0.1), "one class": 1 + 9 * y}.get(kind, 3)
    rows = rng.permutation(np.repeat(np.arange(len(X)), times))
    X, y = X.iloc[rows], y[rows] + (kind == "noisy") * rng.normal(size=len(rows))
    groups = copy_groups(X, equal_by_chance(X, y))
    assert pd.factorize(groups)[0].tolist() == pd.factorize(rows)[0].tolist()


def test_a_row_that_fills_much_of_the_table_is_split_like_any_other():
    X, y = numbers(300)
    X = pd.concat([X, X, 0 * X], ignore_index=True)
    groups = copy_groups(X, equal_by_chance(X, np.r_[y, y, 0 * y]))
    assert (groups[:600].nunique(), groups[600:].nunique()) == (300, 300)


@seeded
@given(seeds, st.integers(2, 6))
def test_folds_of_copies_are_whole_stratified_and_even(seed, n):
    rng = np.random.default_rng(seed)
    groups = rng.integers(200, size=600)
    y = groups % 10 == 0
    tests = [test for _, test in CopyFolds(n, True, seed).split(y, y, groups)]
    assert sorted(np.concatenate(tests)) == list(range(600))
    assert sum(len(set(groups[test])) for test in tests) == len(set(groups))
    assert np.ptp([len(set(groups[test][y[test]])) for test in tests]) <= 1
    assert np.ptp([len(test) for test in tests]) < 25


@pytest.mark.parametrize("lazy", [False, True])
def test_copies_do_not_flatter_the_score(lazy):
    X, _ = numbers(150)
    table = pd.concat(
        [X.assign(y=np.random.default_rng(1).normal(size=150))] * 3, ignore_index=True
    )
    table = dd.from_pandas(table, npartitions=3) if lazy else table
    stack = fit(regressor(models=["extra-trees"]), table)
    assert stack.leaderboard()["score"].iloc[0] < -0.85
    assert "300 of the 450 rows repeat another row" in stack.notes_[-1]


def test_a_dask_table_in_date_order_gets_folds_in_time_order():
    stack = fit(regressor(), dd.from_pandas(dated(), npartitions=3))
    assert np.isnan(stack.oof_[:, 0]).tolist() == [True] * 60 + [False] * 180


def patients(n, first=0, seed=0):
    X, y = numbers(8 * n, seed)
    patient = np.arange(8 * n) // 8
    effect = np.random.default_rng(seed + 1).normal(0, 1.5, n)
    return X.assign(patient=patient + first, y=y + effect[patient])


@pytest.mark.parametrize("spelling", [int, "P{}".format])
def test_a_recurring_identifier_gets_both_scores_in_the_notes(spelling):
    table, new = (
        each.assign(patient=each["patient"].map(spelling))
        for each in (patients(100), patients(400, first=100, seed=5))
    )
    stack = fit(regressor(models=["extra-trees"]), table)
    note = stack.notes_[-1]
    assert "groups=X['patient']" in note
    known, unknown = map(float, re.search(r"is (\S+) on more .* and (\S+) on new", note).groups())
    assert known == pytest.approx(-stack.leaderboard()["score"].iloc[0], rel=0.01)
    real = root_mean_squared_error(new["y"], stack.predict(new.drop(columns="y")))
    assert known < unknown == pytest.approx(real, rel=0.25)


def test_a_measurement_or_an_unrelated_code_is_no_recurring_identifier():
    X, y = numbers(2_000)
    rng = np.random.default_rng(3)
    age, code = rng.integers(18, 90, 2_000), rng.integers(200, size=2_000)
    price = 25 * rng.choice(900, 100, replace=False)[rng.integers(100, size=2_000)]
    y = y + age / 10 + 2 * (price % 100 == 0)
    table = X.assign(age=age, code=[f"c{i}" for i in code], price=price, y=y)
    assert recurring_key(typed(table), classify=False) is None


def test_classes_that_are_all_smaller_than_the_folds_get_a_remedy_that_works():
    X, _ = numbers(24)
    y = np.arange(24) % 6
    with pytest.raises(ValueError, match=r"largest class has 4 rows.*cv=4"):
        AutoStackClassifier(models=["linear"], n_jobs=1).fit(X, y)
    assert len(AutoStackClassifier(models=["linear"], cv=4, n_jobs=1).fit(X, y).classes_) == 6


def test_the_time_may_be_a_numbered_column_or_a_level_of_the_index():
    table = dated(shops=1)[["date", "y"]].assign(a=np.arange(240) % 7 / 3)
    table = table.sample(frac=1, random_state=0)
    X, y = table.drop(columns="y"), table["y"]
    named = regressor(time="date").fit(X, y)
    assert regressor(time=0).fit(X.set_axis([0, 1], axis=1), y).cv_score_ == named.cv_score_
    assert regressor(time=0).fit(X.to_numpy(), y).cv_score_ == named.cv_score_
    indexed = regressor(time="date").fit(X.set_index("date"), y)
    assert list(indexed.feature_names_in_) == ["a"]
    held = indexed.predictions()["linear"].notna().sort_index()
    assert held.tolist() == [False] * 60 + [True] * 180
    parts = dd.from_pandas(table.set_index("date").sort_index(), npartitions=3)
    assert fit(regressor(), parts).cv_score_ == pytest.approx(indexed.cv_score_, rel=1e-4)


def test_old_rows_with_no_weight_do_not_make_a_fold_that_learns_from_nothing():
    table = dated(shops=1)
    stack = fit(regressor(), table, sample_weight=np.arange(240) >= 100)
    assert stack.predictions()["linear"].first_valid_index() == 120


@pytest.mark.parametrize("values", [10**6, 3])
def test_copies_that_differ_in_one_column_stay_together_if_they_have_one_target(values):
    rng = np.random.default_rng(0)
    X, y = numbers(60)
    rows = rng.permutation(180) % 60
    table = X.assign(y=y).iloc[rows].assign(source=rng.integers(0, values, 180))
    stack = fit(regressor(), table)
    assert "120 of the 180 rows repeat another row, apart from 'source'" in stack.notes_[-1]
    assert [len(set(rows[test])) for test in stack.fitted_.held_out.tests] == [20] * 3
    visits = typed(table.assign(y=rng.normal(size=180)))
    assert differing_column(visits.sample, visits.sample_y) is None


@pytest.mark.slow
def test_a_budget_gives_both_scores_also_beside_variants_of_its_models(monkeypatch):
    monkeypatch.setattr("dstack.auto.members.PORTFOLIO", [BY_NAME["extra-trees"]])
    monkeypatch.setattr("dstack.auto.train._MOST_ROUNDS_OF_VARIANTS", 1)
    stack = fit(regressor(models=None, budget=1e4, scheduler="threads"), patients(60))
    assert "extra-trees-2" in stack.leaderboard().index
    assert "on new values" in stack.notes_[-1]
