"""The calling thread's part in a run, and how a run ends: no fit outlives `fit`."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from sklearn.linear_model import Ridge

from dstack import StackingRegressor
from dstack.cache.folder import Cache
from dstack.engine.job import Done, Job, Settings
from dstack.engine.local import process
from dstack.engine.run import start
from tests.cluster_support import wait_until
from tests.engine.models import Reports
from tests.engine.support import ended, follow, gated_job, plan, starts
from tests.faulty_models import Faulty, X, y


@pytest.fixture
def workers_may_start(monkeypatch):
    """An event. Until it is set, it is as if the worker processes were still importing."""
    may_start, prepare = threading.Event(), process.Process.prepare
    monkeypatch.setattr(process, "start_quickly", lambda: False)
    monkeypatch.setattr(process.Process, "prepare", lambda *a: may_start.wait() and prepare(*a))
    yield may_start
    may_start.set()


def test_small_work_is_done_by_the_calling_thread_while_the_workers_start(workers_may_start):
    stack = StackingRegressor([("a", Reports(-1))], cv=2, n_jobs=2).fit(X, y)
    assert {fit.worker for fit in stack.fits_} == {"caller"}
    assert stack.estimators_[0].place_ == (os.getpid(), threading.get_ident())
    assert stack.estimators_[0].threads_ == {1}  # The other core is doing the imports.


@pytest.mark.slow
def test_the_calling_thread_leaves_to_the_workers_what_may_be_cancelled(workers_may_start):
    jobs = [Job("sure", os.getpid, (), "a"), Job("unsure", os.getpid, (), "a", priority=-1)]
    with start(Settings(n_jobs=2)) as live:
        live.add(plan(*jobs))
        assert ended(live.wait())["sure"].value == os.getpid()
        assert live.wait(0) == []
        workers_may_start.set()
        assert ended(follow(live))["unsure"].value != os.getpid()
        live.add(plan(Job("later", os.getpid, (), "a")))
        assert ended(follow(live))["later"].value != os.getpid()


@pytest.mark.slow
def test_the_workers_fits_are_stored_while_the_calling_thread_is_in_a_long_one(
    workers_may_start, tmp_path, monkeypatch
):
    stored, put, fit, caller = [], Cache.put, Ridge.fit, threading.current_thread()

    def fit_once_the_others_are_stored(self, *arguments, **keywords):
        if threading.current_thread() is caller and not workers_may_start.is_set():
            workers_may_start.set()
            wait_until(lambda: len(stored) == 2)
        return fit(self, *arguments, **keywords)

    monkeypatch.setattr(Cache, "put", lambda *arguments: stored.append(put(*arguments)))
    monkeypatch.setattr(Ridge, "fit", fit_once_the_others_are_stored)
    stack = StackingRegressor([("a", Ridge())], cv=2, n_jobs=2, memory=tmp_path, random_state=0)
    assert [fit.worker == "caller" for fit in stack.fit(X, y).fits_] == [False, False, True]
    assert len(stored) == 3


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", [None, "processes"])
def test_a_run_that_is_left_has_ended_the_jobs_in_its_processes(scheduler, gate, monkeypatch):
    monkeypatch.setattr(process, "start_quickly", lambda: True)
    with start(Settings(scheduler, n_jobs=2)) as live:
        live.add(plan(*(gated_job(gate, key) for key in "abc")))
        follow(live, until=lambda: starts(gate, "a") and starts(gate, "b"))
    assert not any(map(psutil.pid_exists, starts(gate, "a") + starts(gate, "b")))
    assert not starts(gate, "c")


@pytest.mark.parametrize("where", ["threads", "processes", "cluster"], indirect=True)
@pytest.mark.parametrize("error", [ArithmeticError, KeyboardInterrupt])
def test_a_run_that_is_left_waits_for_the_jobs_on_its_threads_and_starts_no_other(where, error):
    began, may_end, log = threading.Event(), threading.Event(), []

    def body():
        began.set()
        log.append(may_end.wait(200))

    jobs = [Job(key, body, (), "a", in_caller=True, resources={"one": 1}) for key in "ab"]
    with pytest.raises(error), start(Settings(**where)) as live:
        live.add(plan(*jobs))
        follow(live, until=began.is_set)
        # However late this fires, the assertion holds. If the run does not wait, it fails.
        threading.Timer(0.1, may_end.set).start()
        raise error
    assert log == [True]


def test_on_threads_a_stack_that_fails_has_no_fit_left_running():
    both, running = threading.Barrier(2), []

    class Slow(Faulty):
        def fit(self, X, y):
            running.append(self)
            both.wait(200)
            try:
                return super().fit(X, y)
            finally:
                running.remove(self)

    models = [("slow", Slow(seconds=0.1)), ("bad", Slow(fault="raise"))]
    with pytest.raises(ZeroDivisionError):
        StackingRegressor(models, cv="in-sample", scheduler="threads", n_jobs=2).fit(X, y)
    assert not running


def test_any_thread_may_be_the_calling_one(workers_may_start):
    def fit():
        with start(Settings(n_jobs=2)) as live:
            live.add(plan(Job("a", threading.get_ident, (), "a")))
            return threading.get_ident(), live.wait()[-1]

    with ThreadPoolExecutor() as server:
        thread, done = server.submit(fit).result()
    assert isinstance(done, Done) and done.value == thread


CATBOOST = """
import os, signal, sys, threading, time
import numpy as np, psutil
from catboost import CatBoostRegressor
from dstack import StackingRegressor

signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.default_rng(0).normal(size=(200, 10))
for scheduler, iterations in [(None, 10**6), ("processes", 10**6), ("threads", 400)]:
    folder = os.path.abspath(str(scheduler))
    model = CatBoostRegressor(iterations, verbose=0, train_dir=folder)

    def press_ctrl_c_once_it_boosts():
        while not os.path.exists(os.path.join(folder, "learn_error.tsv")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_ctrl_c_once_it_boosts).start()
    try:
        StackingRegressor([("a", model)], scheduler=scheduler, n_jobs=2).fit(X, X[:, 0])
    except KeyboardInterrupt:
        frames = [frame.f_code.co_filename for frame in sys._current_frames().values()]
        print(scheduler, any("catboost" in name for name in frames))
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_during_catboost_leaves_no_fit_and_the_program_ends_cleanly(tmp_path):
    pytest.importorskip("catboost")
    command = [sys.executable, "-c", CATBOOST]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert ran.stdout.splitlines() == ["None False", "processes False", "threads False"], ran.stderr
    assert ran.returncode == 7
