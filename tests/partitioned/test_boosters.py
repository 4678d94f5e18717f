"""Distributed boosters. What is refused needs no cluster; the rest runs in a network namespace."""

import subprocess
import sys

import pytest
from lightgbm import DaskLGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from xgboost import XGBRegressor

from dstack import StackingRegressor, Subsample
from dstack.engine.run import Capacity
from tests.namespaces import isolated_host
from tests.partitioned.booster_cases import CASES, ENDED
from tests.partitioned.support import NUMBERS, divided, table

FRAME = table()
LAZY, BOOSTER = divided(FRAME), DaskLGBMRegressor()


@pytest.fixture(scope="module")
def server():
    with isolated_host() as host:
        script = "from tests.partitioned.booster_cases import serve; serve()"
        yield host.start(sys.executable, "-c", script, stdin=subprocess.PIPE)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_a_cluster(server, name):
    print(name, file=server.stdin, flush=True)
    output = ""
    while (line := server.stdout.readline()) and not line.startswith(ENDED):
        output += line
    assert line == f"{ENDED}passed\n", output


@pytest.mark.parametrize("rows", [FRAME, LAZY], ids=["in memory", "lazy"])
@pytest.mark.parametrize(
    ("model", "final", "message"),
    [
        (BOOSTER, None, r"\['m'\] are fitted across a Dask cluster.*distributed.Client\(\)"),
        (Subsample(BOOSTER, 9), None, "In the base model 'm', use LGBMRegressor"),
        (GridSearchCV(BOOSTER, {}), None, "can only be a base model"),
        (Ridge(), BOOSTER, "In the final estimator, use LGBMRegressor"),
        (DaskLGBMRegressor(client=object()), None, "Leave client= unset"),
        (DaskLGBMRegressor(class_weight={0: 2}), None, "cannot be cloned.*Use sample_weight"),
    ],
)
def test_a_booster_that_cannot_be_driven_is_refused(rows, model, final, message):
    with pytest.raises(ValueError, match=message):
        StackingRegressor([("m", model)], final, n_jobs=1).fit(rows[NUMBERS], rows["value"])


def test_rows_that_the_cluster_cannot_hold_are_refused_before_any_fit(monkeypatch):
    monkeypatch.setattr("dstack.stacking.fit.partitioned.runs_on_cluster", lambda _: True)
    monkeypatch.setattr("dstack.partitioned.scan.capacity", lambda _: Capacity(2, 20_000, 40_000))
    with pytest.raises(MemoryError, match=r"\['m'\].* 14\.\d+ kiB.* 39.06 kiB in all. Add workers"):
        StackingRegressor([("m", BOOSTER)], n_jobs=1).fit(LAZY[NUMBERS], LAZY["value"])


@pytest.mark.filterwarnings("error:.*differ between partitions")
def test_an_xgboost_that_reads_categories_by_code_gets_a_warning(monkeypatch):
    monkeypatch.setattr("xgboost.__version__", "3.0.5")
    model = Subsample(XGBRegressor(enable_categorical=True, n_estimators=2), 50)
    stack = StackingRegressor([("m", model)], cv=2, n_jobs=1)
    X = LAZY[["a", "label"]].astype({"label": "category"})
    with pytest.warns(UserWarning, match=r"\['m'\].*\['label'\] differ between partitions"):
        stack.fit(X, LAZY["value"])
    stack.fit(X.categorize(), LAZY["value"])
