import numpy as np
import pandas as pd
import pytest

from dstack.auto.encoders import table_encoder
from dstack.auto.features import TargetMeans
from dstack.auto.table import typed_table

N = 600


def means(codes, y, **metadata):
    encoder = TargetMeans(1, (0,), classify=False, random_state=0)
    return encoder.fit_transform(codes[:, None].astype(float), y, **metadata)[:, 1]


def test_a_rows_means_do_not_depend_on_the_targets_of_its_group():
    rng = np.random.default_rng(0)
    groups = rng.permutation(N) // 3
    codes, y = groups % 50, rng.normal(size=N)
    changed, own = y + 100 * (groups == 7), groups == 7
    before, after = (means(codes, each, groups=groups) for each in (y, changed))
    np.testing.assert_allclose(after[own], before[own], atol=1e-9)
    assert (after - before)[(codes == 7) & ~own].max() > 1


@pytest.mark.parametrize("groups", [None, np.arange(N) // 7, np.arange(N) % 4])
def test_in_time_order_a_rows_means_come_from_earlier_rows(groups):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 10, N)
    y = codes + rng.normal(size=N)
    changed = y + 100 * (np.arange(N) >= 350) * codes
    before, after = (means(codes, each, groups=groups, time_ordered=True) for each in (y, changed))
    np.testing.assert_allclose(after[:357], before[:357], atol=1e-9)
    assert np.corrcoef(before[100:], codes[100:])[0, 1] > 0.9


def test_numbers_near_two_billion_survive_single_precision():
    rng = np.random.default_rng(0)
    codes, small = rng.integers(0, 10, N), rng.integers(0, 60, N) * 1.0
    X = pd.DataFrame({"x": np.where(np.arange(N) % 7, 1.7e9 + small, 0)})
    table = typed_table(X, rng.normal(size=N), classify=False)
    matrix = table_encoder(table.columns).transform(table.X).astype(np.float32)
    assert len(np.unique(matrix)) == X["x"].nunique()
    y = 10 * codes + small / 10
    np.testing.assert_allclose(means(codes, 1.7e9 + y), means(codes, y), atol=1e-3)
