import warnings

import numpy as np
import pandas as pd
import pytest

from dstack.data.drift import RowChecks
from dstack.data.schema import schema_of


def table(n, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "centred": rng.normal(size=n),
            "skewed": rng.lognormal(0, 1.5, n),
            "sparse": rng.exponential(size=n) * (rng.random(n) < 0.3),
            "count": rng.poisson(3, n),
            "flag": (rng.random(n) < 0.3) * 1.0,
            "city": rng.choice(["a", "b", "c"], n),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=n), "D"),
        }
    )


COLUMNS = schema_of(table(2000, 0)).columns


def drifted(X):
    checks = RowChecks(COLUMNS)
    for batch in (X[:3], X[3:]):
        checks.add(batch)
    return checks.drifted()


@pytest.mark.parametrize("rows", [5, 40, 500, 20_000])
def test_rows_like_the_training_rows_have_not_drifted(rows):
    assert [found for seed in range(1, 6) if (found := drifted(table(rows, seed)))] == []


@pytest.mark.parametrize("name", ["centred", "skewed", "sparse", "count", "flag"])
def test_a_column_at_half_its_scale_is_named(name):
    X = table(600, 1)
    found = drifted(X.assign(**{name: X[name] / 2}))
    assert list(found) == [name]
    assert float(found[name].split()[4]) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("centred", lambda x: x + 0.5, "of its values are"),
        ("city", lambda x: x.replace("b", "a"), "against 3"),
        ("day", lambda x: x - pd.Timedelta(days=200), "2024-"),
        ("count", lambda x: x.mask(x.index % 3 == 0), "missing in 33%"),
    ],
)
def test_a_shift_other_labels_and_more_missing_values_are_named(name, change, words):
    X = table(600, 1)
    found = drifted(X.assign(**{name: change(X[name])}))
    assert list(found) == [name]
    assert words in found[name]


def test_later_dates_have_not_drifted():
    X = table(600, 1)
    assert drifted(X.assign(day=X["day"] + pd.Timedelta(days=2000))) == {}


@pytest.mark.parametrize("first", [1, 2015, 1.7e9])
def test_later_numbers_in_a_time_column_are_expected_but_another_unit_is_not(first):
    past = pd.DataFrame({"t": first + np.arange(500.0) % 10})

    def checked(X, times):
        checks = RowChecks(schema_of(past).columns, times)
        checks.add(X)
        with warnings.catch_warnings(record=True, action="always") as caught:
            checks.warn()
        return list(checks.drifted()), len(caught)

    assert checked(past + 50, ["t"]) == ([], 0)
    assert checked(past + 50, []) == (["t"], 1)
    assert checked(past * 1000, ["t"]) == (["t"], 1)
