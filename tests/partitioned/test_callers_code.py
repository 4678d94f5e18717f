"""On partitions too, the user's own code means what it does in the caller, or is named."""

import os

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dstack import Blockwise, Incremental, StackingRegressor, Subsample
from tests.partitioned.support import NUMBERS, divided, table
from tests.stacking.test_callers_code import mine  # noqa: F401

FRAME = table(120)
X, y = FRAME[NUMBERS], FRAME["value"]
LAZY = divided(X, (0, 50, None))


def in_own_order(last):
    """Return a model whose columns have another order in other processes, as a set's would."""
    home = os.getpid()

    def columns(X):
        return np.asarray(X)[:, :: 1 if os.getpid() == home else -1]

    return make_pipeline(FunctionTransformer(columns), last)


MODELS = {
    "sample": Subsample(in_own_order(Ridge()), 60),
    "copies": Blockwise(in_own_order(Ridge())),
    "sequence": Incremental(in_own_order(SGDRegressor())),
    "prefit": in_own_order(Ridge()).fit(X, y),
}


def stack_of(name, **options):
    cv = "prefit" if name == "prefit" else 2
    models = [("m", MODELS[name]), ("other", MODELS[name] if cv != 2 else Blockwise(Ridge()))]
    return StackingRegressor(models, cv=cv, random_state=0, **options)


@pytest.mark.filterwarnings("ignore:The base model 'other'.*test_callers_code")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_model_that_acts_otherwise_in_a_process_is_fitted_in_the_caller(name):
    with pytest.warns(UserWarning, match="'m'.*predicts differently"):
        ours = stack_of(name, scheduler="processes", n_jobs=2).fit(LAZY, y)
    theirs = stack_of(name, n_jobs=1).fit(LAZY, y)
    np.testing.assert_allclose(ours.oof_, theirs.oof_)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X))


def test_on_a_cluster_it_is_named(cluster):
    with pytest.raises(RuntimeError, match=r"'m' \(from .*test_callers_code\) predicts diff"):
        stack_of("copies", scheduler=cluster.address).fit(LAZY, y)


def test_a_wrapper_outside_a_stack_is_checked_too(cluster):
    with cluster.client.as_current(), pytest.raises(RuntimeError, match="predicts differently"):
        clone(MODELS["sample"]).fit(LAZY, y)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("rows", [LAZY, da.from_array(X.to_numpy(), 50)], ids=["frame", "array"])
@pytest.mark.parametrize("model", [MODELS["copies"], stack_of("sample", n_jobs=1)], ids=type)
def test_lazy_predictions_are_the_callers_or_an_error(cluster, model, rows):
    model = clone(model).fit(X, y)
    answer = model.predict(rows)
    np.testing.assert_allclose(answer.compute(scheduler="threads"), model.predict(X))
    with pytest.raises(RuntimeError, match=r"test_callers_code.*predicts differently"):
        answer.compute(scheduler=cluster.client)


def test_lazy_predictions_name_a_module_that_the_workers_have_otherwise(mine, cluster, tmp_path):  # noqa: F811
    for run in (cluster.client.run, cluster.client.run_on_scheduler):
        run(lambda folder=str(tmp_path): __import__("sys").path.append(folder))
    stack = StackingRegressor([("m", mine.Scaled())], cv=2, n_jobs=1).fit(X, y)
    assert len(stack.predict(LAZY).compute(scheduler=cluster.client)) == len(X)
    mine.SCALE = 5
    with pytest.raises(RuntimeError, match=mine.__name__):
        stack.predict(LAZY).compute(scheduler=cluster.client)


@pytest.mark.filterwarnings("ignore:The base model 'm'")
def test_on_one_machine_partitions_are_made_by_the_callers_code(mine):  # noqa: F811
    scope = {"mine": mine, "__name__": "__main__"}
    exec("def scaled(X): return X * mine.SCALE", scope)
    mine.SCALE = 5
    stack = StackingRegressor([("m", Subsample(Ridge(99), 1.0))], cv=2, n_jobs=2)
    ours = (
        clone(stack).set_params(scheduler="processes").fit(LAZY.map_partitions(scope["scaled"]), y)
    )
    np.testing.assert_allclose(ours.oof_, stack.set_params(n_jobs=1).fit(5 * X, y).oof_)
