import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dstack.engine.local import shared_memory
from dstack.engine.local.shared_memory import Folder, Shared
from tests.namespaces import isolated_host


@pytest.fixture
def roots(tmp_path, monkeypatch):
    """A RAM disk and a temporary directory of the test's own."""
    ram, disk = tmp_path / "ram", tmp_path / "disk"
    ram.mkdir()
    disk.mkdir()
    monkeypatch.setattr(shared_memory, "_RAM_DISK", str(ram))
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    return ram, disk


def test_a_value_too_large_for_the_ram_disk_goes_to_disk(roots, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    folder = Folder()
    small, large = Shared(np.ones(10_000)), Shared(np.ones(100_000))
    assert [Path(each.path(folder)).parent.parent for each in (small, large)] == list(roots)
    assert shared_memory.read(large.path(folder)).sum() == 100_000
    folder.remove()
    assert not [path for root in roots for path in root.iterdir()]


def test_a_file_goes_with_the_last_reference_to_its_value(roots):
    folder = Folder()
    value = Shared(1)
    path = value.path(folder)
    assert os.path.exists(path)
    del value
    assert not os.path.exists(path)


def test_what_a_killed_run_left_is_removed_and_what_a_live_one_has_is_not(roots):
    live, value = Folder(), Shared(1)
    path = value.path(live)
    orphan, foreign = roots[0] / "dstack-shared-dead", roots[0] / "dstack-models"
    for folder in (orphan, foreign):
        folder.mkdir()
        (folder / "X").touch()
    old, new = roots[1] / "dstack-shared-empty", roots[1] / "dstack-shared-not-locked-yet"
    for folder, when in [(old, (0, 0)), (new, None)]:
        folder.mkdir()
        os.utime(folder, when)
    shared_memory._remove_orphans.cache_clear()
    Folder()
    assert (old.exists(), new.exists()) == (False, True)
    assert (os.path.exists(path), orphan.exists(), foreign.exists()) == (True, False, True)


LARGER_THAN_THE_RAM_DISK = """
import os, numpy as np
from sklearn.dummy import DummyRegressor
from dstack import StackingRegressor

stack = StackingRegressor([("a", DummyRegressor())], cv=2, scheduler="processes", n_jobs=1)
assert stack.fit(np.ones((100, 5000)), range(100)).fits_[0].worker.startswith("process")
assert not os.listdir("/dev/shm")
"""


@pytest.mark.slow
def test_a_stack_fits_where_the_ram_disk_is_smaller_than_x(tmp_path):
    with isolated_host() as host:
        host.run("mount", "-t", "tmpfs", "-o", "size=1m", "none", "/dev/shm")
        host.run(sys.executable, "-c", LARGER_THAN_THE_RAM_DISK, env={"TMPDIR": str(tmp_path)})
    assert not os.listdir(tmp_path)
