import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dstack.partitioned.sampling import quotas, sample_rows

TABLES = arrays(
    np.int64, st.tuples(st.integers(1, 6), st.integers(1, 4)), elements=st.integers(0, 60)
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(TABLES, st.integers(4, 300), st.integers(1, 10))
def test_quotas_add_up_fit_their_cells_and_keep_every_class(counts, size, least):
    drawn = quotas(counts, size, np.random.default_rng(0), least)
    assert drawn.sum() == min(size, counts.sum())
    assert ((drawn >= 0) & (drawn <= counts)).all()
    assert (drawn.any(axis=0) == counts.any(axis=0)).all()


def test_quotas_do_not_overflow_on_a_trillion_rows():
    drawn = quotas(np.full((4, 1), 10**12), 10**9, np.random.default_rng(0))
    assert drawn.ravel().tolist() == [250_000_000] * 4


def test_a_sample_is_in_proportion_and_has_the_rarest_class():
    strata = np.repeat([0, 1, 2], [7500, 2499, 1])
    rows = sample_rows(strata, 101, np.random.default_rng(0))
    assert np.bincount(strata[rows]).tolist() == [75, 25, 1]
    assert (np.diff(rows) > 0).all()
