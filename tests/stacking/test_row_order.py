"""The tests that tell sorted, clustered and repeated rows from shuffled ones."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from dstack.plan import row_order

N = 600
TESTS, ONE_CLASS = np.split(np.arange(N), 5), np.zeros(N, dtype=int)
COLUMNS = {
    "normal": lambda rng: rng.normal(size=N),
    "long tail": lambda rng: np.exp(3 * rng.normal(size=N)),
    "large offset": lambda rng: 1.7e9 + rng.normal(size=N),
    "missing": lambda rng: np.where(rng.random(N) < 0.3, np.nan, 1e6 + rng.normal(size=N)),
    "text": lambda rng: rng.choice(list("abcdefg"), N),
    "category": lambda rng: pd.Categorical(rng.choice(["x", "y", None], N)),
    "date": lambda rng: pd.to_datetime(rng.integers(0, 999, N), unit="D", utc=True),
    "nullable": lambda rng: pd.array(rng.choice([1, 5, 9, None], N), dtype="Int64"),
}


def alarms(X, y):
    related = row_order.neighbours_are_related(X, y, ONE_CLASS)
    return row_order.folds_differ(X, y, TESTS), related


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_rows_raise_no_alarm_and_rows_sorted_by_any_column_do(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: draw(rng) for name, draw in COLUMNS.items()})
    frame, y = frame.assign(same=0.1, empty=np.nan, rare=rng.random(N) < 0.005), rng.normal(size=N)
    assert alarms(frame, y) == (False, False) and not row_order.rows_repeat(frame, y)
    assert alarms(frame.sort_values(list(COLUMNS)[seed]), y) == (True, True)
    assert alarms(frame, np.sort(y)) == (True, True)


@pytest.mark.parametrize(
    "contain",
    [np.asarray, sparse.csr_matrix, pl.DataFrame, lambda X: [str(row) for row in X], list],
    ids=["array", "sparse", "polars", "texts", "list of rows"],
)
def test_runs_of_related_rows_are_seen_in_any_container(contain):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(N // 3, 2)).repeat(3, axis=0), rng.normal(size=N)
    assert row_order.neighbours_are_related(contain(X), y, ONE_CLASS)
    assert not row_order.neighbours_are_related(contain(rng.permutation(X)), y, ONE_CLASS)
    assert row_order.rows_repeat(contain(X), X[:, 0]) and not row_order.rows_repeat(contain(X), y)


def test_a_rare_class_in_one_partition_is_uneven_and_one_spread_by_chance_is_not():
    rare = np.random.default_rng(0).multinomial(12, np.ones(20) / 20)
    assert not row_order.class_shares_differ(np.c_[np.full(20, 500), rare])
    assert row_order.class_shares_differ(np.c_[np.full(20, 500), 12 * np.eye(20)[0]])
