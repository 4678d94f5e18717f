"""The promise that a cache written by any release is found by every later one."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.stored import cached_fits

HERE = Path(__file__).parent
FIRST_RELEASE = "ac8fc33"


def check_all_fits_are_found(folder):
    written = json.loads((folder / "written.json").read_text())
    if written["versions"] != cached_fits.versions():
        pytest.skip("a fit by another version of Python or a library is made again")
    stacks = cached_fits.fit_all(folder)
    assert [fit[:2] for stack in stacks for fit in stack.fits_ if not fit.cached] == []
    shutil.rmtree(folder)
    for found in (cached_fits.answers(stacks), cached_fits.answers(cached_fits.fit_all(folder))):
        assert found == [pytest.approx(each) for each in written["answers"]]


@pytest.mark.parametrize("stored", sorted(HERE.glob("caches/*")), ids=lambda path: path.name)
def test_a_stored_cache_is_found_and_holds_what_a_new_fit_gives(stored, tmp_path):
    check_all_fits_are_found(shutil.copytree(stored, tmp_path / "cache"))


@pytest.mark.slow
def test_so_is_one_that_the_first_release_writes_with_todays_libraries(tmp_path):
    command = ["git", "archive", FIRST_RELEASE, "dstack"]
    archive = shutil.which("git") and subprocess.run(
        command, cwd=HERE.parents[1], capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip("the first release is not in this checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    script = shutil.copy(cached_fits.__file__, tmp_path)
    subprocess.run([sys.executable, script, tmp_path / "cache"], check=True)
    check_all_fits_are_found(tmp_path / "cache")
