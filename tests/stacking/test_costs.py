"""The cost model, and what it is told of a model's threads."""

import math

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVR
from xgboost import XGBRegressor

from dstack.engine.threads import limit
from dstack.models.threads import capped, most_threads
from dstack.stacking.fit.costs import Costs, Estimate, Scaling


def costs_after(*jobs, threads=math.inf):
    """Return the costs of a model whose jobs were (seconds, threads, CPU seconds)."""
    costs = Costs(threads={"m": threads})
    for job in jobs:
        costs.observe("m", 1.0, *job)
    return costs


def test_times_on_two_numbers_of_threads_give_the_work_and_the_serial_share():
    costs = costs_after((4 + 6 / 2, 2, 0), (4 + 6 / 6, 6, 0))
    assert costs.scaling("m") == pytest.approx((10, 0.4))
    assert costs.mean_seconds("m") == 6


@pytest.mark.parametrize(
    ("jobs", "serial"),
    [
        ([(5, 4, 5)], 1),  # One core was busy.
        ([(5, 4, 8)], 0.5),
        ([(5, 4, 20)], 0.1),  # Threads that spin look busy, so this proves no more than the usual.
        ([(5, 4, 0.1)], 0.1),  # It waited, as for a GPU.
        ([(5, 4, 20), (5, 1, 5)], 1),
        ([(5, 10, 0), (9, 11, 0)], 0.1),
    ],
)
def test_the_serial_share_follows_the_best_evidence(jobs, serial):
    costs = costs_after(*jobs)
    assert costs.scaling("m").serial == pytest.approx(serial)
    assert costs.most_threads("m") == (1 if serial == 1 else math.inf)


def test_a_model_with_no_thread_parameter_gets_threads_once_it_has_shown_a_gain():
    assert costs_after((5, 1, 5), threads=1).most_threads("m") == 1
    assert costs_after((5, 4, 15), threads=1).most_threads("m") == math.inf


def test_a_cached_fit_tells_its_seconds_and_nothing_of_threads():
    costs = costs_after((5,))
    assert (costs.mean_seconds("m"), costs.scaling("m")) == (5, None)


def test_the_fewest_threads_that_end_a_job_in_time():
    found = [Scaling(10, 0.2).threads_for(1, seconds) for seconds in (10, 6, 5.9, 3, 2)]
    assert found == [1, 2, 3, 8, math.inf]


def test_estimates_are_corrected_by_what_their_family_took_and_by_a_fit_that_runs_on():
    families = {"seen": "a", "sibling": "a", "other": "b", "overdue": "b"}
    costs = Costs({name: Estimate(1.0, family) for name, family in families.items()})
    costs.observe("seen", 1.0, 16.0)
    costs.observe_unfinished("overdue", 30)
    expected = costs.expected_seconds([*families, "own"])
    assert list(expected.values()) == pytest.approx([16, 8, 4, 30, 0], rel=0.01)


@pytest.mark.parametrize(
    ("model", "threads"),
    [
        (Ridge(), 1),
        (RandomForestRegressor(), math.inf),
        (RandomForestRegressor(n_jobs=3), 3),
        (HistGradientBoostingRegressor(), math.inf),
        (LGBMRegressor(num_threads=2), 2),
        (make_pipeline(ColumnTransformer([]), XGBRegressor()), math.inf),
        (make_pipeline(ColumnTransformer([]), GradientBoostingRegressor()), 1),
        (GridSearchCV(Ridge(), {}, n_jobs=-1), math.inf),
        (GridSearchCV(LinearSVR(), {}, n_jobs=-1), 1),
    ],
)
def test_a_model_says_how_many_threads_it_can_use(model, threads):
    assert most_threads(model) == threads


LIGHT = {"n_estimators": 12, "num_leaves": 4, "random_state": 0, "verbose": -1}


@pytest.mark.parametrize(
    "model",
    [
        LGBMRegressor(subsample=0.5, subsample_freq=1, **LIGHT),
        LGBMRegressor(data_sample_strategy="goss", **LIGHT),
        LGBMRegressor(use_quantized_grad=True, **LIGHT),
        XGBRegressor(n_estimators=3, subsample=0.5, random_state=0),
        XGBRegressor(n_estimators=3, booster="gblinear"),
        HistGradientBoostingRegressor(max_iter=3),
        RandomForestRegressor(4, max_depth=3, random_state=0),
        KNeighborsRegressor(algorithm="brute"),
    ],
    ids=["bagged", "goss", "quantized", "xgboost", "gblinear", "histogram", "forest", "ties"],
)
def test_an_answer_does_not_depend_on_the_threads_that_a_fit_gets(model):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, size=(3000, 6)).astype(float)
    y, answers = X.sum(axis=1) + rng.normal(size=len(X)), []
    for threads in (1, 4):
        with limit(threads, blas=True), capped(fitted := clone(model)):
            answers.append(fitted.fit(X, y).predict(X[:200]))
    assert_allclose(*answers, rtol=1e-6)
