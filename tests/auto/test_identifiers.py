import numpy as np
import pandas as pd
import pytest

from dstack.auto.table import typed_table
from dstack.data.messages import taking_notes

pytestmark = pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")

N = 600
IDENTIFIERS = {
    "from zero": lambda rng: np.arange(N),
    "in tens": lambda rng: 5000 + 10 * np.arange(N),
    "with holes": lambda rng: np.sort(rng.choice(8 * N, N, replace=False)),
    "with missing values": lambda rng: np.where(rng.random(N) < 0.1, np.nan, np.arange(N)),
    "padded": lambda rng: [f"{n:06}" for n in range(N)],
    "codes": lambda rng: [f"C{n:05}" for n in range(N)],
    "codes of two words": lambda rng: [f"Order {n:05}" for n in range(N)],
    "account numbers": lambda rng: np.sort(rng.integers(10**11, 10**12, N)),
}
MEASUREMENTS = {
    "fractions": lambda rng: rng.normal(size=N),
    "whole and close": lambda rng: rng.integers(0, 10 * N, N),
    "whole and far apart": lambda rng: rng.lognormal(13, 1, N).round(),
    "seconds since 1970": lambda rng: 1_700_000_000 + 60 * np.arange(N),
    "dates": lambda rng: pd.date_range("2020-01-01", periods=N).to_numpy(),
    "dates as numbers": lambda rng: pd.date_range("2020", periods=N).strftime("%Y%m%d").map(int),
}


def kept(values, rng, *, name="v", order=slice(None), y=None):
    """Whether a column stays, in a table that is sorted by class unless `y` is given."""
    X = pd.DataFrame({name: values, "a": rng.normal(size=N), "b": rng.normal(size=N)})
    y = np.arange(N) >= N / 2 if y is None else y
    with taking_notes() as notes:
        table = typed_table(X.iloc[order], y[order], classify=True)
    assert not any(str(X[name][0]) in note for note in notes if name not in table.X)
    assert (name in table.X) != any(f"Left out {name!r}" in note for note in notes)
    return name in table.X


@pytest.mark.parametrize("kind", IDENTIFIERS)
def test_what_only_identifies_a_row_is_left_out_sorted_shuffled_or_repeated(kind):
    rng = np.random.default_rng(0)
    for order in (
        slice(None),
        rng.permutation(N),
        rng.permutation(3 * N) % N,
        np.arange(N + 20) % N,
    ):
        assert not kept(IDENTIFIERS[kind](rng), rng, order=order)


@pytest.mark.parametrize("kind", MEASUREMENTS)
def test_a_measurement_that_the_rows_are_sorted_by_stays(kind):
    for rng in map(np.random.default_rng, range(4)):
        y = np.arange(N) / N + rng.normal(0, 0.2, N) > 0.5
        assert kept(np.sort(MEASUREMENTS[kind](rng)), rng, y=y)


def test_keys_that_are_far_apart_are_known_by_their_name_or_by_the_sorted_target():
    rng = np.random.default_rng(0)
    keys = np.sort(rng.choice(10**7, N, replace=False))
    assert not kept(keys, rng)
    assert not kept(keys, rng, name="customerID", order=rng.permutation(N))


@pytest.mark.parametrize("name", ["day", "Age (days)", "week_number", "dose_mg"])
def test_a_count_that_is_named_as_a_time_or_a_quantity_stays(name):
    assert kept(np.arange(N), np.random.default_rng(0), name=name)


def test_a_count_stays_if_it_is_the_only_column():
    assert list(typed_table(np.arange(50)[:, None], np.arange(50), classify=False).X) == ["x0"]


def test_a_label_that_recurs_with_the_same_attributes_and_other_targets_stays():
    shop = np.arange(N) % 60
    X = pd.DataFrame({"shop": [f"s{n}" for n in shop], "region": shop % 3, "area": shop / 7})
    assert "shop" in typed_table(X, np.arange(N) / N, classify=False).X


@pytest.mark.parametrize("grid", [400 + 5 * np.arange(N), np.arange(N) - 90])
def test_a_measurement_on_a_grid_stays_if_the_target_depends_on_it(grid):
    rng = np.random.default_rng(0)
    y = np.sin(np.arange(N) / N * np.pi) + rng.normal(0, 0.3, N)
    assert kept(grid, rng, y=y > 0.6)
    assert "v" in typed_table(pd.DataFrame({"v": grid, "a": y}), y, classify=False).X
    assert not kept(grid, rng, y=rng.permutation(y) > 0.6)
    assert not kept(grid, rng, y=np.arange(N) // 100 % 2)


def test_sentences_from_a_few_templates_are_text():
    texts = [f"Job {n} has {'failed' if n % 2 else 'ended'}" for n in range(N)]
    assert kept(texts, np.random.default_rng(0))
