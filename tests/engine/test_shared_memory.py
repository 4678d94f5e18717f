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
    assert not os.path.exists(Shared(1).path(folder))


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_what_a_killed_run_left_is_removed_and_what_a_live_one_has_is_not(roots):
    live, value = Folder(), Shared(1)
    path = value.path(live)
    orphan, foreign = roots[0] / "dstack-shared-dead", roots[0] / "dstack-models"
    for folder in (orphan, foreign):
        folder.mkdir()
        (folder / "X").touch()
    shared_memory._remove_orphans.cache_clear()
    Folder()
    assert (os.path.exists(path), orphan.exists(), foreign.exists()) == (True, False, True)
