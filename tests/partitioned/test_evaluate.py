"""`evaluate` and folds in time, on partitions, judged against the same in memory."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit

from dstack import Blockwise, Incremental, StackingRegressor, Subsample, evaluate
from dstack.partitioned.time_folds import TimeFolds
from tests.partitioned.support import NUMBERS, Recall, divided, table

FRAME = table().assign(time=lambda t: pd.Timestamp(2020, 1, 1) + pd.to_timedelta(t["group"], "D"))
LAZY = divided(FRAME)
FOLDS = {"count": 3, "splitter": KFold(2, shuffle=True, random_state=0), "time": TimeFolds(2)}


def stack_of(models, **options):
    return StackingRegressor(models, Ridge(), n_jobs=1, random_state=0, **options)


@pytest.mark.parametrize(("cv", "refit"), [("count", True), ("splitter", False), ("time", True)])
def test_the_scores_are_those_in_memory_by_the_stacks_own_metric(cv, refit):
    models = [("plain", Ridge(300)), ("all", Subsample(Ridge(), 1.0))]
    stack = stack_of(models, cv=FOLDS[cv], refit=refit, scoring="mae")
    ours, theirs = (
        evaluate(stack, t[NUMBERS], t["value"], groups=t["time"] if cv == "time" else None)
        for t in (LAZY, FRAME)
    )
    pd.testing.assert_frame_equal(ours.scores, theirs.scores)
    assert "neg_mean_absolute_error" in str(ours)


class Earliest(Recall):
    """Predicts 1 for a row that is no later than some row that it learnt from."""

    def predict(self, X):
        return (X[self.column] <= np.concatenate(self.batches_).max()).to_numpy(float)


@pytest.mark.parametrize(
    ("cv", "groups"), [("count", None), ("count", "group"), ("splitter", None), ("time", "time")]
)
def test_beyond_the_sample_no_nested_fit_sees_a_row_that_is_scored(cv, groups):
    spy, shown = Earliest("time") if cv == "time" else Recall(groups or "row"), []

    class Top(Ridge):
        def fit(self, X, y):
            shown.append(X)
            return super().fit(X, y)

    stack = stack_of([("a", Incremental(spy)), ("b", Blockwise(spy))], cv=FOLDS[cv])
    stack.set_params(
        final_estimator=Top(), max_meta_rows=90, scoring=lambda m, X, y: m.predict(X).sum()
    )
    found = evaluate(stack, LAZY, LAZY["value"], groups=groups and LAZY[groups])
    assert not found.scores[["a", "b"]].any(axis=None)
    assert shown and all(len(X) < 90 and not X.any() for X in shown)


@pytest.mark.parametrize("most", [90, 1000])
def test_folds_in_time_learn_from_all_the_earlier_rows_in_any_order(most):
    stack = stack_of([("spy", Incremental(Earliest("time")))], cv=TimeFolds(3), refit=False)
    stack.set_params(max_meta_rows=most).fit(LAZY, LAZY["value"], groups=LAZY["time"])
    assert not np.nansum(stack.oof_)
    times = FRAME["time"].to_numpy()
    for member, test in zip(
        stack.estimators_[0].estimators_, stack.fitted_.held_out.tests, strict=True
    ):
        learnt = np.concatenate(member.estimator_.batches_)
        assert len(learnt) == (times < times[stack.oof_indices_[test]].min()).sum()


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 30), min_size=8, max_size=40), st.integers(2, 4))
def test_folds_in_time_never_part_rows_of_one_time(times, k):
    times, splitter = np.array(times), TimeFolds(k)
    folds = list(splitter.split(times, groups=times))
    assert len(folds) == splitter.get_n_splits(groups=times)
    assert all(times[train].max() < times[test].min() for train, test in folds)
    rows = np.arange(len(times))
    ours, theirs = splitter.split(rows, groups=rows), TimeSeriesSplit(k).split(rows)
    np.testing.assert_equal(list(ours), list(theirs))
