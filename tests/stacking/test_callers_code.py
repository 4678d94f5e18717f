"""A worker is not the caller: the user's own code must mean the same wherever it is fitted."""

import importlib
import os
import subprocess
import sys
import textwrap
import uuid
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dstack import Blockwise, StackingRegressor
from dstack.cache.fingerprint import fingerprint
from dstack.cache.own_code import own_code
from tests.faulty_models import Faulty

X = np.random.default_rng(0).normal(size=(40, 3))
y = X.sum(axis=1)
SOURCE = """
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

SCALE = {scale}

class Scaled(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.scale_ = SCALE
        return self

    def predict(self, X):
        return np.full(len(X), float(self.scale_))
"""
ELSEWHERE = [{}, {"scheduler": "processes"}, {"time_limit": 200}]


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A module of the user's, with SCALE = 1 in its file."""
    name = f"mine_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(SOURCE.format(scale=1))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


def scales(model, rows=X, **options):
    stack = StackingRegressor([("m", model)], **{"n_jobs": 2} | options).fit(rows, y)
    return {*stack.oof_[:, 0], *stack.transform(X)[:, 0]}


def test_code_that_is_the_same_everywhere_is_fitted_on_the_workers(mine):
    stack = StackingRegressor([("m", mine.Scaled())], scheduler="processes", n_jobs=2)
    with warnings.catch_warnings(action="error"):
        assert all(fit.worker.startswith("process") for fit in stack.fit(X, y).fits_)


@pytest.mark.filterwarnings("ignore:The base model 'm'")
@pytest.mark.parametrize("options", ELSEWHERE, ids=str)
@pytest.mark.slow
def test_a_value_set_from_the_script_holds_in_every_fold_and_in_the_cache(mine, options, tmp_path):
    scales(Ridge(), scheduler="processes")  # so that workers are there to take part
    mine.SCALE = 5
    assert scales(mine.Scaled(), memory=tmp_path / "cache", **options) == {5}
    assert scales(mine.Scaled(), memory=tmp_path / "cache", n_jobs=1) == {5}


def test_so_does_one_that_a_scripts_function_reads_from_the_module(mine):
    scope = {"mine": mine, "__name__": "__main__"}
    exec("def scaled(X): return X * mine.SCALE", scope)
    mine.SCALE = 5
    models = [
        (n, make_pipeline(FunctionTransformer(scope["scaled"]), Ridge(a)))
        for n, a in (("a", 50), ("b", 9))
    ]
    with pytest.warns(UserWarning, match=mine.__name__):
        stack = StackingRegressor(models, scheduler="processes", n_jobs=2).fit(X, y)
    assert_allclose(stack.oof_, StackingRegressor(models, n_jobs=1).fit(X, y).oof_)


def test_a_file_edited_since_its_import_does_not_count(mine):
    with open(mine.__file__, "w") as file:
        file.write(SOURCE.format(scale=700))
    with pytest.warns(UserWarning, match=f"'m'.*uses '{mine.__name__}'.*calling process"):
        assert scales(mine.Scaled(), scheduler="processes") == {1}


def test_nor_does_another_file_of_that_name_on_a_changed_path(mine, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / f"{mine.__name__}.py").write_text(SOURCE.format(scale=9))
    monkeypatch.syspath_prepend(tmp_path / "other")
    with pytest.warns(UserWarning, match=mine.__name__):
        assert scales(mine.Scaled(), scheduler="processes") == {1}


def test_a_clusters_old_copy_of_a_module_is_named_and_never_used(mine, cluster, tmp_path):
    cluster.client.run(lambda folder=str(tmp_path): __import__("sys").path.append(folder))
    assert scales(mine.Scaled(), scheduler=cluster.address) == {1}
    cluster.client.run(lambda name=mine.__name__: __import__(name) and None)
    with open(mine.__file__, "w") as file:
        file.write(SOURCE.format(scale=30))
    importlib.reload(mine)
    options = {"scheduler": cluster.address, "memory": tmp_path / "cache"}
    with pytest.warns(UserWarning, match=mine.__name__):
        assert scales(mine.Scaled(), **options) == {30}
    with pytest.raises(RuntimeError, match=mine.__name__):
        scales(Blockwise(mine.Scaled()), da.from_array(X, chunks=(20, 3)), **options)


def test_a_model_of_libraries_alone_needs_no_check():
    from lightgbm import LGBMRegressor

    assert own_code(Blockwise(make_pipeline(FunctionTransformer(np.log), LGBMRegressor()))) is None
    assert own_code(make_pipeline(FunctionTransformer(lambda X: X), Ridge())) is not None


class Jittery(Faulty):
    def predict(self, X):
        return super().predict(X) + np.random.default_rng().normal(scale=9, size=len(X))


def test_a_model_that_predicts_at_random_is_not_taken_for_a_mismatch():
    stack = StackingRegressor([("m", Jittery())], scheduler="processes", n_jobs=2)
    with warnings.catch_warnings(action="error"):
        assert all(fit.worker.startswith("process") for fit in stack.fit(X, y).fits_)


class Drawing(Faulty):
    def fit(self, X, y):
        self.rng_ = np.random.default_rng(0)
        return self

    def predict(self, X):
        return self.rng_.normal(size=len(X))


def test_the_check_does_not_use_up_a_models_own_random_numbers():
    stack = StackingRegressor([("m", Drawing())], cv=2, scheduler="processes", n_jobs=2).fit(X, y)
    assert_allclose(stack.transform(X)[:, 0], Drawing().fit(X, y).predict(X))


SET_ORDER = """
import os, sys, warnings
import numpy as np, pandas as pd
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from dstack import StackingRegressor

os.environ["PYTHONHASHSEED"] = "99"  # for the workers
X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 9)), columns=list("abcdefghi"))
y = X.to_numpy() @ np.arange(9)
step = FunctionTransformer(lambda df: df[list(set(df.columns) - {"a"})].to_numpy())
models = [(f"m{i}", make_pipeline(step, Ridge(i + 1))) for i in range(2)]
for options in eval(sys.argv[1]):
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        stack = StackingRegressor(models, cv=2, random_state=0, **options).fit(X, y)
    assert stack.score(X, y) > 0.99, options
    assert any("'m0'" in str(w.message) for w in raised) == ("time_limit" in options), raised
"""


@pytest.mark.slow
def test_the_order_of_a_set_is_the_callers_on_workers_and_from_the_cache(tmp_path):
    runs = {
        "1": "{'time_limit': 200, 'n_jobs': 2, 'memory': 'fits'},",
        "2": "{'n_jobs': 1, 'memory': 'fits'},",
    }
    for seed, options in runs.items():
        command, variables = [sys.executable, "-c", SET_ORDER, options], {"PYTHONHASHSEED": seed}
        ran = subprocess.run(
            command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr


@pytest.mark.filterwarnings("ignore:registration of accessor")
@pytest.mark.slow
def test_code_behind_an_accessor_is_in_the_key_and_is_the_callers():
    def register(factor):
        source = f"""
        @pd.api.extensions.register_dataframe_accessor("mine_only")
        class Accessor:
            def __init__(self, frame): self.frame = frame
            def scaled(self): return self.frame * {factor}
        """
        exec(textwrap.dedent(source), {"pd": pd, "__name__": "__main__"})

    model = make_pipeline(FunctionTransformer(lambda frame: frame.mine_only.scaled()), Ridge(50))
    frame = pd.DataFrame(X, columns=list("abc"))
    try:
        register(1)
        first = fingerprint(model)
        register(9)
        assert fingerprint(model) != first
        with pytest.warns(UserWarning, match="'m'"):
            stack = StackingRegressor([("m", model)], scheduler="processes", n_jobs=2).fit(frame, y)
        assert_allclose(stack.oof_, StackingRegressor([("m", model)], n_jobs=1).fit(frame, y).oof_)
    finally:
        del pd.DataFrame.mine_only
