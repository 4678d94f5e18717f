"""What model files and pickles hold of the training rows."""

import copy
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dstack
from dstack.storage import read_manifest
from tests.stacking.after_fit import stack_for, task

X, y = task("values", 120)
X.index = y.index = [f"person{i}@example.org" for i in range(120)]
GROUPS = np.array([f"clinic-{i % 12}" for i in range(120)], dtype=object)
WEIGHT = np.random.default_rng(0).uniform(1, 2, 120)


def fitted(stack):
    return stack.fit(X, y, groups=GROUPS, sample_weight=WEIGHT)


def saved(model, path, **options):
    """Return the model as it is loaded, and all the file's bytes."""
    dstack.save(model, path, **options)
    with zipfile.ZipFile(path) as archive:
        return dstack.load(path), b"".join(map(archive.read, archive.namelist()))


def found(values, content):
    return sum(value.tobytes() in content for value in np.ravel(values))


MODELS = {
    "plain": lambda: fitted(stack_for("values", "auto")),
    "fold models": lambda: fitted(stack_for("values", refit=False, passthrough=True)),
    "stack as level 2": lambda: fitted(stack_for("values", stack_for("values"))),
    "stack as base model": lambda: fitted(stack_for("values").set_params(tree=stack_for("values"))),
    "in a pipeline": lambda: make_pipeline(
        StandardScaler().set_output(transform="pandas"), stack_for("values")
    ).fit(X, y),
    "in a search": lambda: GridSearchCV(stack_for("values"), {}, cv=2).fit(X, y),
    "autostack": lambda: fitted(dstack.AutoStackRegressor(models=["linear"], cv=2, n_jobs=1)),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.slow
def test_a_file_holds_no_row_and_a_pickle_no_name(make, tmp_path):
    model = make()
    loaded, content = saved(model, tmp_path / "m")
    assert b"@example" not in content and b"clinic" not in content
    assert found(y, content) == found(WEIGHT, content) == 0
    # Only the first model's: a tree's predictions are the values of its leaves.
    assert found(getattr(model, "oof_", np.empty((0, 1)))[:, 0], content) == 0
    assert not read_manifest(tmp_path / "m")["holds_rows"]
    assert_array_equal(loaded.predict(X), model.predict(X))

    pickled = pickle.dumps(model)
    assert b"@example" not in pickled and b"clinic" not in pickled
    _, content = saved(model, tmp_path / "m", keep_rows=True)
    assert found(y, pickled) == found(y, content) == 120 and b"person7@example.org" in content


@pytest.mark.parametrize(
    ("kind", "scoring"), [("values", None), ("two", "f1"), ("three", "f1_macro")]
)
@pytest.mark.slow
def test_what_the_rows_showed_survives_any_number_of_saves(kind, scoring, tmp_path):
    X, y = task(kind)
    stack = stack_for(kind, scoring=scoring).fit(X, y)
    once, _ = saved(stack, tmp_path / "1")
    twice, _ = saved(once, tmp_path / "2")
    for model in (once, twice):
        pd.testing.assert_frame_equal(model.leaderboard(scoring), stack.leaderboard())
        assert model.leaderboard().attrs == stack.leaderboard().attrs
        assert model.cv_scores().equals(stack.cv_scores())
        assert model.contributions_ == stack.contributions_
        assert model.leaderboard(X=X, y=y).equals(stack.leaderboard(X=X, y=y))
        method = "predict_interval" if kind == "values" else "predict"
        assert_array_equal(getattr(model, method)(X), getattr(stack, method)(X))
    first, second = (read_manifest(tmp_path / name) | {"created": ""} for name in "12")
    assert first == second and first["cv_scores"]["stack"] == pytest.approx(stack.cv_score_)


def test_what_needs_the_rows_is_refused_with_the_remedy(tmp_path):
    model, _ = saved(MODELS["plain"](), tmp_path / "m")
    for call in (model.predictions, lambda: model.leaderboard("mae"), lambda: model.oof_):
        with pytest.raises(ValueError, match="keep_rows=True"):
            call()
    assert not hasattr(model, "oof_")


def test_a_file_with_rows_keeps_them_when_saved_again_unless_told_not_to(tmp_path):
    stack = MODELS["plain"]()
    model, _ = saved(stack, tmp_path / "m", keep_rows=True)
    assert saved(model, tmp_path / "m")[0].predictions().equals(stack.predictions())
    assert b"@example" not in saved(model, tmp_path / "m", keep_rows=False)[1]
    assert b"@example" not in saved(fitted(model), tmp_path / "m")[1]
    assert b"@example" not in saved(stack, tmp_path / "m")[1]


@pytest.mark.filterwarnings("error")
def test_a_pickle_is_indexed_by_position_and_warns_if_there_were_labels():
    stack = MODELS["plain"]()
    with pytest.warns(UserWarning, match="indexed by position"):
        held = pickle.loads(pickle.dumps(stack)).predictions()
    assert held.equals(stack.predictions().reset_index(drop=True))
    assert copy.deepcopy(stack).predictions().index.equals(X.index)
    pickle.loads(pickle.dumps(stack.fit(X.reset_index(drop=True), y))).predictions()
