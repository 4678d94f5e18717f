"""Libraries that are installed but fail at import, as the boosters do on macOS without libomp."""

import sys

import pytest
from sklearn.datasets import make_regression

import dstack
from dstack.auto import members, second_layer
from dstack.data import libraries
from dstack.data.messages import DataNote
from tests.cli import conftest as cli

FAULTS = {
    "lightgbm": "raise OSError('Library not loaded: @rpath/libomp.dylib')",
    "xgboost": "class XGBoostError(ValueError): ...\nraise XGBoostError('\\nNo library.\\nCauses')",
    "shap": "import a_module_that_shap_needs",
}


@pytest.fixture
def break_libraries(tmp_path, monkeypatch):
    def apply():
        for library, fault in FAULTS.items():
            (tmp_path / f"{library}.py").write_text(fault, "utf-8")
            monkeypatch.delitem(sys.modules, library, raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return apply


def test_a_note_gives_each_cause_and_the_remedy_for_this_system(break_libraries, monkeypatch):
    break_libraries()
    with pytest.warns(DataNote, match=r"OSError: .*libomp.*\(XGBoostError: No library.\)"):
        found = members.suited({"wide"}, set(), everything=True)
    assert not {"lightgbm", "xgboost"} & {each.family for each in found}
    assert not any("screen" in each.settings for each in found)
    errors = libraries.import_errors(FAULTS)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert libraries.remedy(errors).count("brew install libomp") == 2


def test_the_command_fits_with_scikit_learns_booster_instead(
    break_libraries, monkeypatch, tmp_path
):
    break_libraries()
    monkeypatch.setattr(members, "DEFAULT", ["lightgbm", "linear"])
    table, out = cli.write(cli.customers(), tmp_path / "table.csv"), tmp_path / "model.dstack"
    fit = ["fit", table, "--target", "income", "--out", out, "--jobs", "1", "--folds", "2"]
    assert "Skipped 1 model. lightgbm is installed but cannot" in cli.dstack(*fit).stderr
    assert [*dstack.load(out).named_estimators_] == ["histogram", "linear"]
    assert "OpenMP" in cli.refusal(*fit, "--models", "xgboost")


def test_the_second_layer_goes_on_without_lightgbm(break_libraries, monkeypatch):
    monkeypatch.setattr(second_layer, "LEAST_ROWS", 100)
    break_libraries()
    X, y = make_regression(100, 2, noise=1, random_state=0)
    stack = dstack.AutoStackRegressor(1e4, models=["linear"], cv=2, n_jobs=1).fit(X, y)
    assert sum("second layer has no LightGBM" in note for note in stack.notes_) == 1
    assert stack.score(X, y) > 0.9


def test_features_and_files_that_need_a_library_give_the_cause(break_libraries, tmp_path):
    booster = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=1, verbose=-1)
    dstack.save(booster.fit(*make_regression(50, 2)), tmp_path / "model.dstack")
    break_libraries()
    with pytest.raises(ValueError, match=r"needs lightgbm.*OpenMP"):
        dstack.load(tmp_path / "model.dstack")
    with pytest.raises(ImportError, match=r"installed but .*a_module_that_shap_needs"):
        dstack.explain(None, None)
