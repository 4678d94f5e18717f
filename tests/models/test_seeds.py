"""`np.random.seed` makes a script repeat, as it does with scikit-learn."""

import dask.array as da
import numpy as np
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from sklearn.datasets import make_regression
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import GaussianRandomProjection
from sklearn.tree import ExtraTreeRegressor

from dstack import Blockwise, Incremental, StackingRegressor, Subsample

X, y = make_regression(60, 4, noise=1, random_state=0)
MODELS = [
    ("a", ExtraTreeRegressor()),
    ("twin", ExtraTreeRegressor()),
    ("steps", make_pipeline(GaussianRandomProjection(2), Ridge())),
    ("sample", Subsample(Ridge(), 20)),
]


class Noisy(DummyRegressor):
    def fit(self, X, y):
        return super().fit(X, y + np.random.normal())


def script(seed, models=MODELS, rows=X, **options):
    """Return all that a script could print: the stack's answers, and its own next number."""
    np.random.seed(seed)
    options = {"cv": KFold(2, shuffle=True), "n_jobs": 1} | options
    stack = StackingRegressor(models, SGDRegressor(max_iter=5, tol=None), **options).fit(rows, y)
    return np.c_[stack.oof_, stack.transform(X), stack.predict(X), np.full(60, np.random.rand())]


def test_a_script_repeats_on_every_scheduler(where):
    assert_array_equal(script(0, **where), script(0))


def test_another_seed_and_a_twin_are_other_draws():
    first, second = script(0), script(1)
    assert (first != second).any(axis=0)[[0, 1, 2, 3, 6, 7, 8, 9]].all()
    assert (first[:, 0] != first[:, 1]).any()


@pytest.mark.parametrize("scheduler", [None, "processes"])
def test_so_does_the_users_own_use_of_the_global_generator(scheduler):
    models = [("a", Noisy()), ("b", Noisy())]
    found = script(0, models, scheduler=scheduler, n_jobs=2 if scheduler else 1)
    assert_array_equal(found, script(0, models))
    assert found[0, 2] != found[0, 3]


def test_so_do_the_wrappers_on_partitions():
    models = [("a", Incremental(SGDRegressor())), ("b", Blockwise(ExtraTreeRegressor())), MODELS[3]]
    first, again, other = (script(s, models, da.from_array(X, (20, 4))) for s in (0, 0, 1))
    assert_array_equal(first, again)
    assert (first != other).any(axis=0).all()


def test_the_cache_finds_unseeded_fits_and_the_script_goes_on_alike(tmp_path):
    first = script(0, memory=tmp_path, cv=2)
    assert_array_equal(script(0, memory=tmp_path, cv=2), first)
    assert_array_equal(script(1, memory=tmp_path, cv=2)[:, :8], first[:, :8])


def test_seeds_stay_unset_and_a_booster_keeps_its_own_default():
    booster = LGBMRegressor(n_estimators=3, min_child_samples=2, colsample_bytree=0.5, verbose=-1)
    stack = StackingRegressor([MODELS[0], ("b", booster)], cv=2, n_jobs=1).fit(X, y)
    assert [model.random_state for model in stack.estimators_] == [None, None]
    assert_array_equal(stack.transform(X)[:, 1], booster.fit(X, y).predict(X))


def test_a_stack_with_nothing_to_draw_leaves_the_global_generator_alone():
    np.random.seed(0)
    StackingRegressor([("a", ExtraTreeRegressor(random_state=0))], cv=2, n_jobs=1).fit(X, y)
    assert np.random.rand() == np.random.RandomState(0).rand()
