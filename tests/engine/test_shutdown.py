"""A program ends cleanly though a fit that it abandoned is still running on one of its threads."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import atexit, contextlib, hashlib, signal, sys, threading, time
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from dstack import StackingRegressor
from dstack.engine.job import Job, Plan, Settings
from dstack.engine.run import start

begun, exiting = threading.Event(), threading.Event()
# Registered last, so it runs first.
atexit.register(exiting.set)
rows = np.random.default_rng(0).normal(size=(200, 10))

def compiled_steps():
    while not exiting.is_set():
        cdist(rows, rows)
        begun.set()
    end = time.monotonic() + 1
    while time.monotonic() < end:
        cdist(rows, rows)
    print("the fit ended", file=sys.stderr)

def one_compiled_call():
    from catboost import CatBoostRegressor
    model = CatBoostRegressor(1000, thread_count=1, verbose=0, allow_writing_files=False)
    begun.set()
    model.fit(rows, rows[:, 0])

def endless_compiled_call():
    begun.set()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 2**12)

def sleep():
    begun.set()
    time.sleep(3600)

def abandon(work, scheduler="threads", ctrl_c=False):
    with start(Settings(scheduler, n_jobs=2)) as run:
        run.add(Plan((Job("job", work, (), "job", in_caller=True),), {}))
        while not begun.is_set():
            run.wait(0.01)
        time.sleep(0.2)
        if ctrl_c:
            signal.raise_signal(signal.SIGINT)

class Busy(Ridge):
    def fit(self, X, y):
        compiled_steps()

class Failing(Ridge):
    def fit(self, X, y):
        begun.wait()
        raise ArithmeticError
"""


@contextmanager
def running(ending):
    command = [sys.executable, "-c", PROGRAM + ending]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
        try:
            yield program
        finally:
            program.kill()


def end_of(ending):
    """The exit status, and what was written to standard error."""
    with running(ending) as program:
        _, errors = program.communicate(timeout=120)
    return program.returncode, errors


def test_a_script_keeps_its_exit_status_when_a_failed_stack_leaves_a_fit_running():
    ending = """
models = [("busy", Busy()), ("failing", Failing())]
with contextlib.suppress(ArithmeticError):
    StackingRegressor(models, scheduler="threads", n_jobs=2).fit(rows, rows[:, 0])
raise SystemExit(7)
"""
    assert end_of(ending)[0] == 7


def test_a_job_in_the_caller_ends_undisturbed_by_default_and_on_a_cluster(cluster):
    for scheduler in (None, cluster.address):
        status, errors = end_of(f"abandon(compiled_steps, {scheduler!r})")
        assert status == 0
        assert "the fit ended" in errors


def test_one_long_compiled_call_is_waited_for():
    pytest.importorskip("catboost")
    assert end_of("abandon(one_compiled_call)")[0] == 0


def test_a_job_that_only_sleeps_is_not_waited_for():
    assert end_of("abandon(sleep)") == (0, "")


def test_a_long_wait_is_explained_and_ctrl_c_ends_it():
    with running("abandon(endless_compiled_call)") as program:
        assert "Ctrl-C" in program.stderr.readline()
        program.send_signal(signal.SIGINT)
        assert program.stderr.read() == ""
        assert program.wait() == 0


def test_the_wait_has_a_bound():
    ending = """
from dstack.engine import shutdown
shutdown._WAIT_SECONDS = 1.0
abandon(endless_compiled_call)
"""
    assert end_of(ending)[0] == 0


def test_a_program_that_an_exception_ends_is_not_kept_waiting():
    status, errors = end_of("abandon(endless_compiled_call); raise ArithmeticError")
    assert status == 1
    assert errors.endswith("ArithmeticError\n")


def test_a_job_that_ctrl_c_abandoned_is_not_waited_for(cluster):
    # The command line catches Ctrl-C in this way.
    for scheduler in ("threads", cluster.address):
        ending = f"""
with contextlib.suppress(KeyboardInterrupt):
    abandon(endless_compiled_call, {scheduler!r}, ctrl_c=True)
"""
        status, errors = end_of(ending)
        assert status == 0
        assert "waiting" not in errors
