import errno
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from dstack import StackingClassifier
from tests.cluster_support import wait_until

X, y = make_classification(60, 4, random_state=0)
TABLE = pd.DataFrame(X, columns=list("abcd"))
MODELS = [("bayes", GaussianNB()), ("linear", LogisticRegression(random_state=0))]
EVERYTHING = {"bayes": 4, "linear": 4}


@pytest.fixture
def make(tmp_path):
    def make(models=MODELS, **params):
        return StackingClassifier(models, **{"cv": 3, "n_jobs": 1, "memory": tmp_path, **params})

    return make


def fitted_anew(stack):
    return Counter(fit.model for fit in stack.fits_ if not fit.cached)


def assert_same(stack, other, X=X):
    assert_allclose(stack.oof_, other.oof_, atol=1e-9)
    assert_allclose(stack.predict_proba(X), other.predict_proba(X), atol=1e-9)


def test_fits_made_anywhere_are_not_repeated(make, where):
    first, second = make(**where).fit(X, y), make().fit(X, y)
    assert fitted_anew(first) == EVERYTHING and not fitted_anew(second)
    assert_same(first, second)


@pytest.mark.parametrize(
    ("params", "cost"),
    [
        ({"final_estimator": GaussianNB()}, {}),
        ({"final_estimator": "pool"}, {}),
        ({"passthrough": True}, {}),
        ({"models": MODELS[::-1]}, {}),
        ({"models": [("renamed", MODELS[1][1])]}, {}),
        ({"models": [*MODELS, ("new", GaussianNB(var_smoothing=1))]}, {"new": 4}),
        ({"models": [MODELS[0], ("linear", LogisticRegression(tol=0.01))]}, {"linear": 4}),
        ({"cv": KFold(3, shuffle=True, random_state=0)}, {"bayes": 3, "linear": 3}),
        ({"stack_method": "predict"}, {"bayes": 3, "linear": 3}),
        ({"refit": False}, {"bayes": 3, "linear": 3}),
        ({"cv": "in-sample"}, {"bayes": 1, "linear": 1}),
    ],
)
@pytest.mark.slow
def test_a_change_to_the_stack_costs_only_the_fits_that_it_touches(make, params, cost):
    make().fit(X, y)
    changed = make(**params).fit(X, y)
    assert fitted_anew(changed) == cost
    assert_same(changed, make(**params, memory=None).fit(X, y))


@pytest.mark.parametrize(
    "change",
    [
        {"X": TABLE + 1e-9 * np.eye(60, 4, -59)},
        {"X": TABLE.astype({"d": "float32"})},
        {"X": TABLE.rename(columns={"a": "z"})},
        {"y": np.array([1 - y[0], *y[1:]])},
        {"sample_weight": np.array([2.0] + [1.0] * 59)},
        {"sample_weight": None},
    ],
    ids=["cell", "dtype", "column name", "label", "weight", "no weights"],
)
@pytest.mark.slow
def test_changed_data_is_never_answered_from_the_cache(make, change):
    data = {"X": TABLE, "y": y, "sample_weight": np.ones(60)}
    make().fit(**data)
    assert fitted_anew(make().fit(**{**data, **change})) == EVERYTHING


def test_another_library_version_or_configuration_is_fitted_again(make, monkeypatch):
    make().fit(X, y)
    with sklearn.config_context(transform_output="pandas"):
        assert fitted_anew(make().fit(X, y)) == EVERYTHING
    monkeypatch.setattr(np, "__version__", np.__version__ + ".1")
    assert fitted_anew(make().fit(X, y)) == EVERYTHING


def test_unseeded_twins_stay_two_draws_and_each_is_reused(make):
    twins = [(name, ExtraTreesClassifier(2, max_depth=3)) for name in "ab"]
    make(twins[:1]).fit(X, y)
    both = make(twins).fit(X, y)
    assert fitted_anew(both) == {"b": 4}
    assert not np.array_equal(*both.oof_.T)
    assert_array_equal(make(twins).fit(X, y).oof_, both.oof_)


def test_a_pipeline_joins_cached_ones_that_begin_alike(make):
    models = [(name, make_pipeline(StandardScaler(), model)) for name, model in MODELS]
    models.append(("new", make_pipeline(StandardScaler(), GaussianNB(var_smoothing=1))))
    make(models[:2]).fit(X, y)
    stack = make(models).fit(X, y)
    assert fitted_anew(stack) == {"new": 4}
    assert_same(stack, make(models, memory=None).fit(X, y))


NOTEBOOK = """
import numpy as np
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
POWER = 1
class Mine(GaussianNB):
    def predict_proba(self, X):
        return super().predict_proba(X) ** POWER / 2
models = [
    ("class", Mine()),
    ("lambda", make_pipeline(FunctionTransformer(lambda X: np.tanh(X * 3)), GaussianNB())),
]
"""


@pytest.mark.parametrize(
    ("old", "new", "cost"),
    [
        ("POWER = 1", "\n\nPOWER = 1", {}),
        ("POWER = 1", "POWER = 2", {"class": 4}),
        ("/ 2", "/ 3", {"class": 4}),
        ("X * 3", "X * 4", {"lambda": 4}),
    ],
)
@pytest.mark.slow
def test_code_edited_in_main_is_fitted_again(make, old, new, cost):
    before, after = {"__name__": "__main__"}, {"__name__": "__main__"}
    exec(NOTEBOOK, before)
    make(before["models"], scheduler="processes", n_jobs=2).fit(X, y)
    exec(NOTEBOOK.replace(old, new), after)
    stack = make(after["models"]).fit(X, y)
    assert fitted_anew(stack) == cost
    assert type(stack.estimators_[0]) is after["Mine"]
    assert_same(stack, make(after["models"], memory=None).fit(X, y))


def test_a_model_that_cannot_be_fingerprinted_is_fitted_each_time_with_a_warning(make):
    lock = threading.Lock()
    locked = make_pipeline(FunctionTransformer(lambda X: lock and X), GaussianNB())
    for expected in ({**EVERYTHING, "locked": 4}, {"locked": 4}):
        with pytest.warns(UserWarning, match="'locked' are not cached"):
            assert fitted_anew(make([*MODELS, ("locked", locked)]).fit(X, y)) == expected


def test_a_cached_fits_warnings_are_given_again(make):
    for _ in range(2):
        with pytest.warns(sklearn.exceptions.ConvergenceWarning):
            stack = make([("short", LogisticRegression(max_iter=1))]).fit(X, y)
    assert not fitted_anew(stack)


def test_a_grid_search_fits_each_base_model_once_per_setting(make, tmp_path):
    grid = {"final_estimator__tol": [1e-4, 1e-3, 0.01], "linear__tol": [1e-4, 0.01]}
    fits = []

    def count(stack, X, y):
        fits.extend(fitted_anew(stack).elements())
        return stack.score(X, y)

    stack = make(final_estimator=LogisticRegression())
    GridSearchCV(stack, grid, cv=2, scoring=count, refit=False, error_score="raise").fit(X, y)
    assert Counter(fits) == {"bayes": 2 * 4, "linear": 2 * 2 * 4}


def test_a_damaged_entry_is_fitted_again_and_mended(make, tmp_path):
    first = make().fit(X, y)
    entry = next(tmp_path.rglob("*.fit"))
    entry.write_bytes(entry.read_bytes()[:100])
    second = make().fit(X, y)
    assert fitted_anew(second).total() == 1 and not fitted_anew(make().fit(X, y))
    assert_same(first, second)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_one_warning_and_loses_no_fit(make, tmp_path, monkeypatch):
    expected = make(memory=None).fit(X, y)
    real_open = Path.open

    def open_full(path, mode="r", *args, **kwargs):
        return real_open(*((Path("/dev/full"), "wb") if "x" in mode else (path, mode)))

    monkeypatch.setattr(Path, "open", open_full)
    with pytest.warns(UserWarning, match=os.strerror(errno.ENOSPC)) as caught:
        stack = make().fit(X, y)
    assert len(caught) == 1 and not list(tmp_path.rglob("*.fit"))
    assert_same(stack, expected)


SCRIPT = """
import json
import os, time
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB
from dstack import StackingClassifier

class Slow(GaussianNB):
    def fit(self, X, y):
        with open("started", "a") as log:
            log.write("x")
        hang = os.path.getsize("started") > 5 and os.path.exists("hang")
        time.sleep(600 if hang else 0.05)
        return super().fit(X, y)

models = [(f"m{i}", Slow(var_smoothing=i)) for i in range(3)]
stack = StackingClassifier(models, cv=3, n_jobs=1, memory="cache")
stack.fit(*make_classification(60, 4, random_state=0))
print(json.dumps([sum(fit.cached for fit in stack.fits_), stack.oof_.tolist()]))
"""


def start(folder):
    command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)


def cached_fits_of(process):
    """Wait for the script, check its answer, and return how many fits it found in the cache."""
    cached, oof = json.loads(process.communicate()[0])
    models = [(f"m{i}", GaussianNB(var_smoothing=i)) for i in range(3)]
    assert_allclose(oof, StackingClassifier(models, cv=3, n_jobs=1).fit(X, y).oof_)
    return cached


@pytest.mark.slow
def test_a_killed_fit_resumes_and_loses_only_what_was_running(tmp_path):
    (tmp_path / "hang").touch()
    (started := tmp_path / "started").touch()
    with start(tmp_path) as victim:
        wait_until(lambda: started.stat().st_size >= 6 or victim.poll() is not None)
        victim.kill()
    (tmp_path / "hang").unlink()
    assert cached_fits_of(start(tmp_path)) == 5
    assert started.stat().st_size == 12 + 1


@pytest.mark.slow
def test_two_processes_share_a_folder(tmp_path):
    for process in [start(tmp_path), start(tmp_path)]:
        cached_fits_of(process)
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) == 12
