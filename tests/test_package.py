import subprocess
import sys
from numbers import Real

import pytest
from sklearn import config_context
from sklearn.preprocessing import StandardScaler

import dstack
from dstack.data import sklearn_private

EXTRAS = {
    "distributed",
    "dask.array",
    "dask.dataframe",
    "matplotlib",
    "lightgbm",
    "skrub",
}
FIT = (
    "from dstack import *; from sklearn.linear_model import Ridge; "
    "StackingRegressor([('a', Ridge())]).fit([[i] for i in range(9)], range(9)).predict([[1]])"
)


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [("import dstack", {*EXTRAS, "numpy", "sklearn", "dask"}), (FIT, EXTRAS)],
    ids=["import", "local fit"],
)
@pytest.mark.slow
def test_dstack_imports_no_more_than_it_needs(program, unwanted):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    imported = set(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    )
    assert "dstack" in imported
    assert not imported & unwanted


def test_the_public_names_are_the_promised_ones():
    assert {name: getattr(dstack, name).__name__ for name in dstack.__all__} == {
        name: name
        for name in (
            *("StackingClassifier", "StackingRegressor", "evaluate", "Evaluation", "save", "load"),
            *("AutoStackClassifier", "AutoStackRegressor", "AsWritten", "explain"),
            *("BlendClassifier", "BlendRegressor"),
            *("EarlyStopping", "Incremental", "Blockwise", "Subsample"),
        )
    }


def test_scikit_learns_private_names_still_do_what_we_use_them_for():
    assert sklearn_private.wants_frames(StandardScaler().set_output(transform="pandas"))
    assert not sklearn_private.wants_frames(StandardScaler())
    with config_context(transform_output="pandas"):
        assert sklearn_private.wants_frames(StandardScaler())
    assert sklearn_private.visual_block("serial", [StandardScaler()]).kind == "serial"
    assert sklearn_private.StrOptions({"a"}).is_satisfied_by("a")
    assert not sklearn_private.HasMethods("fit").is_satisfied_by("a")
    assert not sklearn_private.Interval(Real, 0, None, closed="left").is_satisfied_by(-1)
