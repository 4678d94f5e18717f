"""What a live run does on every scheduler."""

import io
import os
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
from dask.diagnostics import Profiler, ProgressBar
from sklearn.linear_model import Ridge

from dstack import StackingRegressor
from dstack.engine.job import Done, Failed, Job, Settings, Started
from dstack.engine.run import start
from tests.cluster_support import wait_until
from tests.engine.support import ended, follow, gated_job, plan, starts, sums, total, values
from tests.faulty_models import Faulty, X, y

LOCAL = pytest.mark.parametrize("where", ["caller", "threads", "processes"], indirect=True)
POOLS = pytest.mark.parametrize("where", ["threads", "processes", "cluster"], indirect=True)
PROCESSES = pytest.mark.parametrize("where", ["processes", "cluster"], indirect=True)


def far_deadline(where):
    return Settings(**where, deadline=time.monotonic() + 1e6)


def test_jobs_added_later_use_earlier_inputs_and_a_key_can_be_used_again(where):
    with start(Settings(**where)) as live:
        assert live.finished
        assert live.wait() == []
        live.add(plan(*sums(1), X=np.ones(3)))
        started, done = follow(live)
        assert (type(started), done.value) == (Started, 3)
        assert started.at <= time.monotonic()
        live.add(plan(*sums(3, needs=("X", "Z")), X=np.zeros(3), Z=np.ones(2)))
        assert values(ended(follow(live))) == [5] * 3
        with pytest.raises(ValueError, match="needs 'W'"):
            live.add(plan(*sums(1, needs=("W",))))


def test_cancelled_jobs_and_the_producers_of_only_those_never_run(where, gate):
    (gate / "open").touch()
    jobs = [gated_job(gate, name, gather=False) for name in ("own", "shared")]
    jobs += [gated_job(gate, "unwanted", ("own", "shared")), gated_job(gate, "kept", ("shared",))]
    first = gated_job(gate / "never", "first")
    with start(Settings(**where)) as live:
        # A local pool starts at once, so the test's jobs are added and cancelled in one step.
        with live._lock:
            live.add(plan(first, *jobs))
            live.cancel(["first", "unwanted", "unknown"])
        assert list(ended(follow(live))) == ["shared", "kept"]
    assert not starts(gate, "own") + starts(gate, "unwanted")


def test_a_job_fails_alone_unless_it_has_a_failure_group(where):
    bad = partial(int, "x")
    jobs = [
        Job("alone", bad, (), "same", gather=False),
        Job("user", print, ("alone",), "same"),
        Job("classmate", int, (), "same", after=("alone",)),
        Job("member", bad, (), "same", failure_group="g"),
        Job("other member", int, (), "other", after=("member",), failure_group="g"),
    ]
    with start(Settings(**where)) as live:
        live.add(plan(*jobs))
        found = {key: type(outcome) for key, outcome in ended(follow(live)).items()}
    assert found == {"alone": Failed, "user": Failed, "classmate": Done, "member": Failed}


def test_with_one_job_each_wait_runs_the_one_of_highest_priority():
    with start(Settings(n_jobs=1)) as live:
        live.add(plan(*(Job(str(i), int, (), "a", priority=i) for i in range(3))))
        assert [event.key for event in live.wait(0)] == ["2", "2"]
        live.prioritize({"0": 5, "2": 9})
        assert [event.key for event in live.wait()] == ["0", "0"]
        assert (live.slots, live.finished) == (1, False)


@pytest.mark.slow
@PROCESSES
def test_an_interrupted_job_starts_again_and_a_cancelled_one_ends_at_once(where, gate):
    with start(far_deadline(where)) as live:
        live.add(plan(gated_job(gate, "a")))
        follow(live, until=lambda: starts(gate, "a"))
        live.interrupt(["a", "unknown"])
        events = follow(live, until=lambda: len(starts(gate, "a")) == 2)
        assert [type(event) for event in events] == [Started]
        live.cancel(["a"])
        assert live.finished
        wait_until(lambda: not any(map(psutil.pid_exists, starts(gate, "a"))))
        assert live.wait(0) == []


@POOLS
def test_a_job_cancelled_without_stop_runs_on_unheeded_and_keeps_its_slot(where, gate):
    with start(Settings(**where)) as live:
        live.add(plan(gated_job(gate, "a"), gated_job(gate, "b")))
        follow(live, until=lambda: starts(gate, "a") and starts(gate, "b"))
        live.cancel(["a"], stop=False)
        live.add(plan(Job("a", int, (), "a")))
        assert live.wait(0.1) == []
        assert psutil.pid_exists(*starts(gate, "a"))
        (gate / "open").touch()
        assert {key: done.value for key, done in ended(follow(live)).items()} == {"a": 0, "b": "b"}
        assert live.slots == 2


def test_a_job_in_the_caller_is_never_pickled_and_exchanges_values_with_others(where):
    lock = threading.Lock()
    jobs = [
        Job("there", np.negative, ("X",), "there", gather=False),
        Job(
            "here",
            lambda x, _: (lock, 2 * x)[1],
            ("there", "lock"),
            "here",
            gather=False,
            in_caller=True,
        ),
        Job("back", total, ("here",), "back"),
        Job("pid", lambda x: (os.getpid(), lock, total(x)), ("here",), "pid", in_caller=True),
    ]
    with start(Settings(**where, isolate=False)) as live:
        live.add(plan(*jobs, X=np.ones(3), lock=lock))
        found = ended(follow(live))
    assert (found["back"].value, found["pid"].value) == (-6, (os.getpid(), lock, -6))


@POOLS
def test_an_exclusive_job_goes_last_and_runs_alone(where, gate):
    alone = gated_job(gate, "alone", in_caller=True, exclusive=True)
    with start(Settings(**where)) as live:
        live.add(plan(alone, *sums(3), X=np.ones(3)))
        events = follow(live, until=lambda: starts(gate, "alone"))
        assert (events[-1].key, len(ended(events))) == ("alone", 3)
        live.add(plan(*sums(1)))
        assert live.wait(0.1) == []
        (gate / "open").touch()
        assert list(ended(follow(live))) == ["alone", "sum-fold-0"]


@LOCAL
def test_dasks_diagnostics_show_each_fit_with_its_own_time(where):
    stack = StackingRegressor([("slow", Faulty(seconds=0.02)), ("b", Ridge())], cv=2, **where)
    with ProgressBar(out=(bar := io.StringIO()), dt=0.005), Profiler() as profiler:
        stack.fit(X, y)
    tasks = sorted(profiler.results, key=lambda task: task.start_time)
    splits = ("fold-0", "fold-1", "refit")
    assert sorted(t.key for t in tasks) == [f"{m}-{s}" for m in ("b", "slow") for s in splits]
    assert all(t.end_time - t.start_time >= 0.02 for t in tasks if "slow" in t.key)
    # No time includes the wait for a slot: a worker's tasks do not overlap.
    free_at = {}
    for task in tasks:
        assert task.start_time >= free_at.get(task.worker_id, 0)
        free_at[task.worker_id] = task.end_time
    assert bar.getvalue().count("100% Completed") == 1


def test_dasks_diagnostics_see_a_run_that_grows_and_shrinks_as_one_computation():
    with (
        ProgressBar(out=(bar := io.StringIO()), dt=0.005),
        Profiler() as profiler,
        start(Settings(n_jobs=1)) as live,
    ):
        live.add(plan(*sums(2, needs=())))
        live.wait()
        live.cancel(["sum-fold-1"])
        live.add(plan(Job("late", int, (), "late")))
        follow(live)
    assert [task.key for task in profiler.results] == ["sum-fold-0", "late"]
    assert bar.getvalue().count("\n") == 1


def test_the_engine_imports_no_dask_until_it_runs_a_job():
    program = "import sys, dstack.engine.run; sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
