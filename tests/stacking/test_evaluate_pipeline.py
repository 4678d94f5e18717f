import numpy as np
import pandas as pd
import pytest
from imblearn.pipeline import make_pipeline as with_samplers
from imblearn.under_sampling import RandomUnderSampler
from numpy.testing import assert_allclose
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from dstack import AutoStackRegressor, evaluate
from tests.stacking.after_fit import stack_for, task


def test_the_earlier_steps_never_see_the_test_rows():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 1500)), rng.integers(0, 2, 120)
    model = make_pipeline(SelectKBest(k=15), stack_for("two"))
    found = evaluate(model, X, y, scoring="accuracy").scores
    assert list(found) == ["linear", "tree", "stack"] and found["stack"].mean() < 0.62
    assert_allclose(found["stack"], cross_val_score(model, X, y, cv=StratifiedKFold(3)))
    assert not hasattr(model[0], "scores_") and not hasattr(model[1], "fitted_")


def test_steps_that_learn_nothing_change_nothing_with_fixed_folds_and_weights():
    X, y = task("values")
    stack, weight = stack_for("values", cv=list(KFold(3).split(X))), np.arange(300.0) % 5
    nested = make_pipeline("passthrough", make_pipeline(FunctionTransformer(), stack))
    ours, plain = (evaluate(each, X, y, sample_weight=weight) for each in (nested, stack))
    pd.testing.assert_frame_equal(ours.scores, plain.scores)
    assert ours.gain == pytest.approx(plain.gain)


def test_groups_reach_the_outer_folds_and_the_stack():
    (X, y), groups = task("values"), np.arange(300) % 9
    model = make_pipeline(StandardScaler(), stack_for("values"))
    found = evaluate(model, X, y, groups=groups, scoring="r2").scores["stack"]
    params = {"stackingregressor__groups": groups}
    expected = cross_val_score(model, X, y, groups=groups, cv=GroupKFold(3), params=params)
    assert_allclose(found, expected)


def test_a_sampler_acts_on_the_training_rows_alone():
    X, y = task("two")
    model = with_samplers(RandomUnderSampler(random_state=0), stack_for("two"))
    found = evaluate(model, X, y, scoring="accuracy").scores["stack"]
    assert_allclose(found, cross_val_score(model, X, y, cv=StratifiedKFold(3)))


def test_autostack_is_scored_on_later_rows_whatever_their_order():
    day = np.random.default_rng(0).permutation(240)
    X, seen = pd.DataFrame({"day": day, "x": np.sin(day)}), []

    def watch(rows):
        seen.append(rows["day"])
        return rows

    stack = AutoStackRegressor(models=["linear"], cv=2, time="day", n_jobs=1)
    noise = np.random.default_rng(1).normal(size=240)
    evaluate(make_pipeline(FunctionTransformer(watch), stack), X, X["x"] + noise)
    assert len(seen) == 5 and all(a.max() < b.min() for a, b in (seen[1:3], seen[3:]))
