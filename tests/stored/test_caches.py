"""The promise that a cache written by any release is found by every later one."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dstack
from tests.stored import cached_fits

HERE = Path(__file__).parent
RELEASES = {"0.1.0": "ac8fc33", "0.2.0": "835384b"}
WRAPPERS = {"blockwise", "incremental", "sampled"}
REVISED = {"0.1.0": WRAPPERS, "0.2.0": WRAPPERS, "0.3.0": set()}
"""By release, the models whose own code has changed since."""

OWN_MODEL = """
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge

class Mine(DummyRegressor):
    def predict(self, X):
        return super().predict(X) + X[:, 0]

def fit(folder):
    import dstack, numpy as np
    X = np.arange(24.0).reshape(12, 2) % 5
    models = [("mine", Mine()), ("library", Ridge())]
    return dstack.StackingRegressor(models, cv=2, n_jobs=1, memory=folder).fit(X, X[:, 1])
"""


@pytest.fixture(scope="module", params=RELEASES)
def written_now(request, tmp_path_factory):
    """A release's name, and a folder of the caches that it writes with today's libraries."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASES[request.param], "dstack"]
    archive = shutil.which("git") and subprocess.run(
        command, cwd=HERE.parents[1], capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip("the release is not in this checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "code", filter="data")
    shutil.copy(cached_fits.__file__, folder / "code")
    for place in (folder, folder / "code"):
        (place / "own_model.py").write_text(OWN_MODEL)
    script = (
        "import cached_fits, dstack, own_model, pathlib;"
        "cached_fits.write(pathlib.Path('../cache')); own_model.fit('../own');"
        "assert pathlib.Path(dstack.__file__).is_relative_to(pathlib.Path.cwd())"
    )
    subprocess.run([sys.executable, "-c", script], cwd=folder / "code", check=True)
    return request.param, folder


def check_cache(folder, release):
    """Fits are found if the libraries are those that wrote them. Either way the answers hold."""
    written = json.loads((folder / "written.json").read_text())
    stacks = cached_fits.fit_all(folder)
    fitted_again = {fit.model for stack in stacks for fit in stack.fits_ if not fit.cached}
    if written["versions"] == cached_fits.versions():
        assert fitted_again == REVISED[release]
    else:
        assert fitted_again >= REVISED[release]
    shutil.rmtree(folder)
    for found in (cached_fits.answers(stacks), cached_fits.answers(cached_fits.fit_all(folder))):
        assert found == [pytest.approx(each, abs=1e-4) for each in written["answers"]]


@pytest.mark.parametrize("stored", sorted(HERE.glob("caches/*")), ids=lambda path: path.name)
def test_a_stored_cache_is_found_and_holds_what_a_new_fit_gives(stored, tmp_path):
    check_cache(shutil.copytree(stored, tmp_path / "cache"), stored.name)


@pytest.mark.slow
def test_so_is_one_that_a_release_writes_with_todays_libraries(written_now):
    release, folder = written_now
    check_cache(folder / "cache", release)


@pytest.mark.slow
def test_a_fit_of_the_users_code_is_found_only_with_proof_that_it_was_checked(
    written_now, monkeypatch
):
    release, folder = written_now
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "own_model", raising=False)
    import own_model

    first, second = (own_model.fit(folder / "own") for _ in range(2))
    # 0.2.0 checked every fit, but kept the proof only with the refit.
    unproven = [0, 1, None] if release == "0.1.0" else [0, 1]
    assert [fit[:2] for fit in first.fits_ if not fit.cached] == [("mine", f) for f in unproven]
    assert all(fit.cached for fit in second.fits_)
    np.testing.assert_array_equal(first.oof_, second.oof_)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")
@pytest.mark.parametrize("written_now", ["0.2.0"], indirect=True)
def test_a_model_that_the_release_fitted_with_time_is_cloned_and_fitted_again(written_now):
    code, rng = written_now[1] / "code", np.random.default_rng(0)
    table = pd.DataFrame({"Week": rng.permutation(60) / 2, "y": rng.normal(size=60)})
    table.to_csv(code / "t.csv", index=False)
    options = "fit t.csv --target y --time week --folds 2 --models linear --jobs 1 --out t.dstack"
    subprocess.run([sys.executable, "-m", "dstack", *options.split()], cwd=code, check=True)
    again = clone(dstack.load(code / "t.dstack")).fit(table[["Week"]], table["y"])
    assert again.predictions()["linear"].notna().equals(table["Week"] >= 10)
