import json
import pickle
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import dstack
from dstack.storage import read_manifest
from tests.cli.conftest import dstack as command
from tests.cli.conftest import refusal

X, y = np.arange(20.0).reshape(10, 2), np.arange(10.0)
calls = []


@pytest.fixture
def path(tmp_path):
    stack = dstack.StackingRegressor([("ridge", Ridge())], "pool", cv=2, n_jobs=1).fit(X, y)
    dstack.save(stack, tmp_path / "m.dstack")
    return tmp_path / "m.dstack"


def rewrite(path, pickled=None, **changes):
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json")) | changes
        pickled = pickled or archive.read("model.pkl")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("model.pkl", pickled)


def test_the_manifest_tells_the_models_libraries_and_leaderboard(path):
    manifest, stack = read_manifest(path), dstack.load(path)
    assert {"dstack", "numpy", "scikit-learn"} <= set(manifest["libraries"])
    assert "cloudpickle" not in manifest["libraries"]
    assert manifest["leaderboard"][0]["score"] == pytest.approx(
        stack.leaderboard()["score"].iloc[0]
    )
    assert "ridge" in command("show", path).stdout


def test_a_stack_with_no_folds_is_saved_without_a_leaderboard(path):
    stack = dstack.StackingRegressor([("ridge", Ridge())], cv="in-sample", n_jobs=1).fit(X, y)
    dstack.save(stack, path)
    assert read_manifest(path)["leaderboard"] is None
    np.testing.assert_array_equal(dstack.load(path).predict(X), stack.predict(X))


SCRIPT = """
import sys, dstack
from sklearn.dummy import DummyRegressor

class Shifted(DummyRegressor):
    def predict(self, X):
        return self.scale(super().predict(X)) + SHIFT

SHIFT = 1
model = Shifted().fit([[0], [0]], [2, 4])
model.scale = lambda values: values * 10
dstack.save(model, sys.argv[1])
SHIFT = 2
print(dstack.load(sys.argv[1]).predict([[0]])[0], model.predict([[0]])[0])
"""


@pytest.mark.slow
def test_a_scripts_classes_and_lambdas_load_elsewhere_and_leave_the_live_class_alone(tmp_path):
    path = tmp_path / "m.dstack"
    done = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True)
    assert done.stdout.split() == ["31.0", "32.0"], done.stderr
    assert dstack.load(path).predict([[0]]) == [31]
    rewrite(path, python="3.1.0")
    with pytest.raises(ValueError, match=r"compiled by Python 3\.1\.0"):
        dstack.load(path)


def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(path):
    before, model = path.read_bytes(), DummyRegressor().fit(X, y)
    model.unpicklable = (n for n in ())
    with pytest.raises(TypeError):
        dstack.save(model, path)
    with pytest.raises(NotFittedError):
        dstack.save(Ridge(), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_replaced_file_keeps_its_permissions_and_its_links(path):
    path.chmod(0o600)
    (link := path.with_name("latest.dstack")).symlink_to(path)
    dstack.save(Ridge().fit(X, y), link)
    assert read_manifest(path)["model"] == "Ridge"
    assert path.stat().st_mode & 0o777 == 0o600


def test_damage_anywhere_is_a_clear_error_or_harmless(path):
    whole, expected, refused = path.read_bytes(), dstack.load(path).predict(X), 0
    places = [*range(0, len(whole) - 150, 41), *range(len(whole) - 150, len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in places]
    for content in [b"", pickle.dumps(Ridge()), whole[:-30], *flipped]:
        path.write_bytes(content)
        try:
            np.testing.assert_array_equal(dstack.load(path).predict(X), expected)
        except ValueError as error:
            assert "is damaged, or is not a dstack model file" in str(error)
            refused += 1
    assert refused > len(places) / 2


def test_a_newer_format_asks_for_an_upgrade(path):
    rewrite(path, format=2)
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        dstack.load(path)
    assert "Upgrade" in refusal("show", path)


def test_other_library_versions_are_one_warning_that_names_them(path):
    rewrite(path, libraries={"scikit-learn": "0.1", "numpy": np.__version__})
    with pytest.warns(UserWarning, match="scikit-learn was 0.1 and is 1") as caught:
        dstack.load(path)
    assert len(caught) == 1
    assert "numpy" not in str(caught[0].message)


def test_a_file_of_a_later_dstack_gives_that_warning_and_one_of_an_earlier_does_not(path):
    rewrite(path, libraries={"dstack": "0.1.0"})
    with warnings.catch_warnings(action="error"):
        dstack.load(path)
    rewrite(path, libraries={"dstack": "100.0.0"})
    with pytest.warns(UserWarning, match=r"dstack was 100\.0\.0"):
        dstack.load(path)


def test_a_missing_module_is_named(path):
    rewrite(path, b"cno_such_module\nModel\n.")
    with pytest.raises(ValueError, match="no_such_module"):
        dstack.load(path)


def record(text):
    calls.append(text)


def test_show_runs_no_code_from_the_file_and_load_does(path):
    rewrite(path, f"c{__name__}\nrecord\n(Vran\ntR.".encode(), model="\x1b]0;title\x07")
    assert command("show", path).stdout.startswith(r"\x1b]0;title\x07")
    assert calls == []
    dstack.load(path)
    assert calls == ["ran"]
