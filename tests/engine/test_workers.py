"""Local worker processes: how they start, what they share, and when they are replaced."""

import os
import signal
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator

from dstack import StackingRegressor
from dstack.engine import threads
from dstack.engine.job import Job, Settings
from dstack.engine.local import machine, process
from dstack.engine.run import start
from dstack.engine.serialize import Samples
from tests.cluster_support import is_alive, wait_until
from tests.engine.support import ended, finish, follow, gated, meet, plan, starts, values
from tests.faulty_models import X, y

pytestmark = pytest.mark.slow
FORKS = pytest.mark.skipif(not process.FORKS, reason="workers are forked on Linux only")


def on_two_workers(folder, body):
    """Return what `body()` gives in each of two worker processes."""
    folder.mkdir()

    def both(name):
        meet(folder, name, 2)
        return body()

    return values(finish("processes", [Job(n, partial(both, n), (), n) for n in "ab"], {}))


def test_unseeded_twins_draw_different_numbers(tmp_path, new_workers):
    def draw():
        import random

        return np.random.random(), random.random()

    first, second = on_two_workers(tmp_path / "met", draw)
    assert first[0] != second[0] and first[1] != second[1]


@FORKS
def test_workers_are_forks_of_one_server_which_imports_none_of_the_users_code(
    tmp_path, monkeypatch, new_workers
):
    (tmp_path / "notes_its_process.py").write_text(
        "import os\nIMPORTED_BY = os.getpid()\n"
        "def places(): return os.getppid(), IMPORTED_BY == os.getpid()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    ((server, by_itself),) = set(
        on_two_workers(tmp_path / "met", __import__("notes_its_process").places)
    )
    assert by_itself
    assert psutil.Process(server).ppid() == os.getpid()
    assert not psutil.Process(server).net_connections("inet")


def test_openmp_works_in_a_worker_that_starts_after_it_has_run_everywhere_else(new_workers):
    lightgbm = pytest.importorskip("lightgbm")
    models = [
        ("frozen", FrozenEstimator(lightgbm.LGBMRegressor(n_estimators=2, verbose=-1).fit(X, y))),
        ("booster", HistGradientBoostingRegressor(max_iter=2)),
    ]
    for name, model in models * 2:
        stack = StackingRegressor([(name, model)], cv="in-sample", scheduler="processes", n_jobs=2)
        assert stack.fit(X, y).fits_[0].worker.startswith("process")
        for each in process._idle:
            each.end()


def test_a_worker_is_not_reused_once_its_environment_has_changed(tmp_path, monkeypatch, new_server):
    def as_first_read():
        return vars(sys).setdefault("cards_read_once", os.environ.get("CUDA_VISIBLE_DEVICES"))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert on_two_workers(tmp_path / "before", as_first_read) == [None, None]
    old = [psutil.Process(pid) for pid in on_two_workers(tmp_path / "again", os.getpid)]
    servers = {each.parent() for each in old if process.FORKS}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert on_two_workers(tmp_path / "after", as_first_read) == ["3", "3"]
    assert not any(map(is_alive, old))
    for each in process._idle:
        each.end()
    wait_until(lambda: not any(map(is_alive, servers)))


@FORKS
def test_a_job_whose_server_is_killed_starts_again(tmp_path, new_server):
    def kill_the_server_once():
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        return 7

    assert values(finish("processes", [Job("a", kill_the_server_once, (), "a")], {})) == [7]


@pytest.mark.parametrize("forks", sorted({False, process.FORKS}))
def test_idle_workers_end_and_then_nothing_is_left(forks, monkeypatch, new_server):
    monkeypatch.setattr(process, "FORKS", forks)
    before, worker = set(psutil.Process().children(recursive=True)), process.Process()
    worker.prepare([], Samples(), idle_seconds=1e6)
    started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 1 + forks or sys.platform == "win32"  # which may add a launcher
    worker.prepare([], Samples(), idle_seconds=0.01)
    wait_until(lambda: not (worker.warm or any(map(is_alive, started))))
    worker.end()


def test_jobs_that_fill_the_memory_are_taken_back_and_then_run_one_at_a_time(
    gate, monkeypatch, new_workers
):
    def hoard(key):
        held = np.ones(10**7)
        gated(gate, key)
        return len(held), threads.current()

    def is_full():
        return len(starts(gate, "a") + starts(gate, "b")) == 2

    monkeypatch.setattr(machine, "available_memory", lambda: 0 if is_full() else 10**12)
    with start(Settings("processes", n_jobs=2)) as live:
        live.add(plan(*(Job(key, partial(hoard, key), (), "hoard") for key in "ab")))
        follow(live, until=lambda: is_full() and not psutil.pid_exists(*starts(gate, "b")))
        assert live.wait(0.2) == []
        (gate / "open").touch()
        assert values(ended(follow(live))) == [(10**7, 1), (10**7, 2)]
    assert [len(starts(gate, key)) for key in "ab"] == [1, 2]
