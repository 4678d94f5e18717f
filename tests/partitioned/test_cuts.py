import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedKFold

from dstack.partitioned.cuts import N_BUCKETS, buckets_of, by_group, by_rank


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 3), min_size=1), min_size=1, max_size=5), st.integers(2, 5))
def test_partitions_work_out_scikit_learns_stratified_folds_on_their_own(pieces, n_folds):
    classes, first, y = np.unique(np.concatenate(pieces), return_index=True, return_inverse=True)
    assume(np.bincount(y).max() >= n_folds)
    pieces = [np.searchsorted(classes, piece) for piece in pieces]
    counts = np.array([np.bincount(piece, minlength=len(classes)) for piece in pieces])
    rules = by_rank(counts, first, n_folds)
    fold = np.concatenate([r.fold_of(piece, None) for r, piece in zip(rules, pieces, strict=True)])
    with warnings.catch_warnings(action="ignore"):
        for i, (_, test) in enumerate(StratifiedKFold(n_folds).split(y, y)):
            np.testing.assert_array_equal(np.flatnonzero(fold == i), test)


@pytest.mark.parametrize("kind", [float, np.float32, np.uint8, object])
def test_a_group_has_one_bucket_whatever_type_a_partition_holds_it_as(kind):
    groups = np.arange(50)
    np.testing.assert_array_equal(buckets_of(groups.astype(kind)), buckets_of(groups))


def test_consecutive_huge_ids_are_told_apart():
    assert len(set(buckets_of(2**60 + np.arange(20)))) == 20


def test_few_groups_are_balanced_over_the_folds_and_too_few_are_refused():
    groups = np.repeat(list("abcdef"), [60, 30, 30, 20, 20, 20])
    sizes = np.bincount(buckets_of(groups), minlength=N_BUCKETS)
    assert sorted(np.bincount(by_group(sizes, 3).fold_of(None, groups))) == [50, 60, 70]
    with pytest.raises(ValueError, match="n_splits=7 greater than the number of groups: 6"):
        by_group(sizes, 7)
