import pickle
import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from dstack.combine.auto import AutoRegressor
from dstack.combine.drift import drifts
from tests.combine.support import KINDS, fitted, loss, output, predictions


@pytest.mark.parametrize("n_classes", KINDS)
@pytest.mark.parametrize("cv", [GroupKFold(3), TimeSeriesSplit(3)], ids=["groups", "time"])
@pytest.mark.filterwarnings("ignore:The groups parameter")
@pytest.mark.slow
def test_the_choice_is_cross_validation_on_the_given_splits(n_classes, cv):
    blocks, y = predictions(n_classes)
    Z, weight = np.hstack(blocks), np.random.default_rng(0).exponential(size=len(y))
    splits = list(cv.split(Z, y, np.arange(len(y)) % 7))
    outputs = {"pool": [], "default": []}
    for train, test in splits:
        pool = fitted("pool", [b[train] for b in blocks], y[train], n_classes, weight[train])
        default = LogisticRegression() if n_classes else RidgeCV()
        outputs["pool"].append(output(pool, [Z[test]]))
        outputs["default"].append(output(default.fit(Z[train], y[train], weight[train]), [Z[test]]))
    rows = np.concatenate([test for _, test in splits])
    auto = fitted("auto", blocks, y, n_classes, weight, splits)
    for name, parts in outputs.items():
        assert auto.losses_[name] == pytest.approx(
            loss(np.concatenate(parts), y[rows], weight[rows])
        )
    assert auto.losses_[auto.choice_] == min(auto.losses_.values())


@pytest.mark.slow
def test_grouped_splits_stop_the_correction_from_memorising_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(600) % 30
    blocks = [rng.normal(size=(30, 1))[groups] for _ in range(3)]
    y = blocks[0][:, 0] + rng.normal(size=30)[groups]
    leaky = fitted("auto", blocks, y, 0, splits=list(KFold(5).split(y)))
    honest = fitted("auto", blocks, y, 0, splits=list(GroupKFold(5).split(y, y, groups)))
    assert leaky.choice_ == "corrected"
    assert honest.choice_ != "corrected"


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.slow
def test_the_correction_wins_where_each_model_is_right_in_its_own_range(unit):
    rng = np.random.default_rng(0)
    y = rng.normal(size=1200)
    noise = rng.normal(size=(2, len(y))) * 0.5
    blocks = [unit * (y + noise[m] * (y * sign > 0))[:, None] for m, sign in enumerate([1, -1])]
    auto = fitted("auto", [b[:600] for b in blocks], unit * y[:600], 0)
    pool = fitted("pool", [b[:600] for b in blocks], unit * y[:600], 0)
    fresh = [b[600:] for b in blocks]
    assert auto.choice_ == "corrected"
    assert not hasattr(auto, "weights_")
    assert loss(output(auto, fresh) / unit, y[600:]) < 0.7 * loss(
        output(pool, fresh) / unit, y[600:]
    )


def test_the_default_wins_where_a_weight_must_be_negative():
    blocks, y = predictions(2)
    auto = fitted("auto", [1 - b for b in blocks], y, 2)
    assert auto.choice_ == "default"
    assert not hasattr(auto, "weights_")


def test_the_weights_are_the_pools_where_it_wins():
    blocks, y = predictions(4)
    assert fitted("auto", blocks, y, 4).weights_ == pytest.approx(
        fitted("pool", blocks, y, 4).weights_
    )


@pytest.mark.parametrize("n_classes", KINDS)
@pytest.mark.parametrize("splits", [None, [(np.arange(0), np.arange(300))]])
def test_with_no_split_to_judge_by_the_default_is_kept(n_classes, splits):
    auto = fitted("auto", *predictions(n_classes), n_classes, splits=splits)
    assert (auto.choice_, auto.losses_) == ("default", {})


def test_splits_that_lack_a_class_are_judged_on_the_classes_they_know():
    blocks, y = predictions(4)
    order = np.argsort(y, kind="stable")
    splits = [*TimeSeriesSplit(6).split(y)]
    auto = fitted("auto", [b[order] for b in blocks], y[order], 4, splits=splits)
    assert max(auto.losses_.values()) < 5


def test_a_fitted_combiner_holds_nothing_as_long_as_the_data():
    assert len(pickle.dumps(fitted("auto", *predictions(2, n=5000), 2))) < 3000


def test_a_ridge_candidate_learns_from_a_bounded_sample_of_many_rows():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(1_000_000, 8))
    y = Z[:, 0] - Z[:, 1] + rng.normal(size=len(Z))
    tracemalloc.start()
    auto = AutoRegressor(8, RidgeCV()).fit(Z, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * Z.nbytes
    assert auto.parts_[0].coef_ == pytest.approx([1, -1, 0, 0, 0, 0, 0, 0], abs=0.01)


def drift_found(seed, offsets, k):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=60 * k) + np.repeat(offsets, 60)
    tests = np.split(np.arange(len(y)), k)
    return drifts(tests, [np.delete(y, test).mean() - y[test] for test in tests])


@pytest.mark.parametrize("k", [2, 3, 5])
def test_drift_is_found_where_it_is_and_seldom_elsewhere(k):
    assert sum(drift_found(seed, np.zeros(k), k) for seed in range(300)) <= 2
    assert all(drift_found(seed, np.linspace(0, 1.5, k), k) for seed in range(20))


@pytest.mark.parametrize("seed", range(4))
def test_a_forecast_learns_no_intercept_or_slope_from_a_few_drifting_periods(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=1_000) + np.repeat(rng.normal(0, 3, 5), 200)
    Z = y[:, None] + np.repeat(rng.normal(0, 3, (5, 3)), 200, axis=0) + rng.normal(size=(1_000, 3))
    splits = list(TimeSeriesSplit(4).split(Z))
    auto = AutoRegressor(3, RidgeCV(), splits).fit(Z, y)
    assert auto.choice_ == "greedy"
    np.testing.assert_allclose(auto.predict(Z + 100), auto.predict(Z) + 100)
    moved = rng.permutation(len(y))
    splits, order = [(moved[train], moved[test]) for train, test in splits], moved.argsort()
    assert AutoRegressor(3, RidgeCV(), splits).fit(Z[order], y[order]).choice_ == "greedy"
