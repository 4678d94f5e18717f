import dataclasses
import os
import threading
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from dask.utils import key_split
from distributed import Client, default_client

from dstack import StackingRegressor
from dstack.engine import threads as thread_limits
from dstack.engine.attempt import cancellation
from dstack.engine.job import Done, Failed, Job, Settings
from dstack.engine.run import start
from tests.cluster_support import Cluster, wait_until
from tests.engine.models import Reports
from tests.engine.support import (
    finish,
    follow,
    gated_job,
    logged,
    mapping_of,
    meet,
    plan,
    starts,
    stream,
    sums,
    total,
    values,
)
from tests.faulty_models import Faulty

X = np.arange(100_000.0)


def meeting(folder, needs):
    """Two jobs that end only when both workers have one."""
    return [Job(name, partial(meet, folder, name, 2), needs, "meet") for name in "ab"]


def test_every_job_gets_one_outcome_and_both_workers_work(cluster, tmp_path):
    outcomes = list(stream(cluster.address, [*meeting(tmp_path, ()), *sums(8)], {"X": X}))
    assert values(o for o in outcomes if "sum" in o.key) == [X.sum()] * 8
    assert {outcome.worker for outcome in outcomes} == set(cluster.workers)
    wait_until(lambda: not cluster.tasks())


def test_an_address_leaves_no_default_client_and_no_thread(cluster):
    finish(cluster.address, sums(1), {"X": X})
    with pytest.raises(ValueError, match="No clients found"):
        default_client()
    wait_until(lambda: "dstack-client" not in [thread.name for thread in threading.enumerate()])


def test_the_active_client_is_used_and_stays_open_with_nothing_on_it(cluster):
    with Client(cluster.address) as client:
        assert values(finish(None, sums(3), {"X": X})) == [X.sum()] * 3
        wait_until(lambda: not cluster.tasks())
        assert client.submit(abs, -1).result() == 1


def test_closing_the_generator_cancels_the_rest(cluster, tmp_path):
    body = partial(logged, tmp_path, total)
    with Client(cluster.address):
        run = stream(None, [Job(f"a-{i}", body, ("X",), "a") for i in range(30)], {"X": X})
        next(run)
        run.close()
        wait_until(lambda: not cluster.tasks())
    assert len(os.listdir(tmp_path)) <= 4
    wait_until(
        lambda: not any(cluster.client.run(lambda dask_worker: len(dask_worker.data)).values())
    )


def test_a_dashboard_groups_tasks_by_model(cluster, gate):
    job = dataclasses.replace(gated_job(gate, "forest-fold-0"), cost_class="forest")
    with start(Settings(cluster.address)) as live:
        live.add(plan(job))
        follow(live, until=lambda: starts(gate, job.key))
        assert [key[1] for key in cluster.tasks() if key_split(key) == "forest"] == [job.key]


@pytest.mark.parametrize(
    "value",
    [
        np.asfortranarray(np.arange(3_000_000.0).reshape(-1, 3)),
        np.arange(4_000_000)[::2],
        np.empty((0, 3)),
        pd.DataFrame({"a": np.arange(1_200_000), "b": pd.Categorical(["x", "y"] * 600_000)}),
        pd.Series(["some text" * 100, None] * 3, dtype=object),
        scipy.sparse.random(300, 300, density=0.2, format="csr", random_state=0),
    ],
    ids=["fortran", "strided", "empty", "frame", "text", "sparse"],
)
def test_inputs_arrive_unchanged_on_every_worker(cluster, value, tmp_path):
    def echo(name, x):
        meet(tmp_path, name, 2)
        return x

    jobs = [Job(name, partial(echo, name), ("X",), "echo") for name in "ab"]
    for echoed in values(finish(cluster.address, jobs, {"X": value})):
        assert type(echoed) is type(value)
        if isinstance(value, pd.DataFrame | pd.Series):
            assert echoed.equals(value)
        elif scipy.sparse.issparse(value):
            assert (echoed != value).nnz == 0
        else:
            np.testing.assert_array_equal(echoed, value, strict=True)


def test_an_input_reaches_each_worker_once(cluster, tmp_path):
    def fetches(dask_worker):
        log = [key for transfer in dask_worker.transfer_incoming_log for key in transfer["keys"]]
        return sum(key[:2] == ("input", "counted") for key in log)

    jobs = [*meeting(tmp_path, ("counted",)), *sums(10, needs=("counted",))]
    outcomes = finish(cluster.address, jobs, {"counted": X})
    assert {outcome.worker for outcome in outcomes.values()} == set(cluster.workers)
    assert sorted(cluster.client.run(fetches).values()) == [0, 1]


def test_a_shared_value_stays_on_the_workers_until_its_last_user_ends(cluster, gate):
    (calls := gate / "calls").mkdir()
    jobs = [
        Job("double", partial(logged, calls, lambda x: 2 * x), ("X",), "double", gather=False),
        *sums(3, needs=("double",)),
        gated_job(gate, "linger"),
    ]
    run = stream(cluster.address, jobs, {"X": X})
    outcomes = {}
    while not all(f"sum-fold-{i}" in outcomes for i in range(3)):
        outcome = next(run)
        outcomes[outcome.key] = outcome
    wait_until(lambda: not [key for key in cluster.tasks() if key[0] == "double"])
    run.close()
    assert outcomes["double"].value is None
    assert outcomes["sum-fold-2"].value == 2 * X.sum()
    assert len(os.listdir(calls)) == 1


def test_futures_of_another_client_are_used_and_left_alone(cluster):
    parts = {f"part-{i}": cluster.client.submit(np.full, 3, i) for i in range(4)}
    jobs = [Job(f"sum-{key}", total, (key, "X"), "sum") for key in parts]
    outcomes = finish(cluster.address, jobs, {"X": X, **parts})
    assert sorted(values(outcomes)) == [X.sum() + 3 * i for i in range(4)]
    wait_until(lambda: set(cluster.tasks()) == {part.key for part in parts.values()})
    assert parts["part-3"].result().sum() == 9
    for part in parts.values():
        part.release()


def test_an_error_keeps_its_type_and_traceback_and_is_not_retried(cluster, tmp_path):
    def explode(x):
        raise ZeroDivisionError("no")

    jobs = [
        Job("bad", partial(logged, tmp_path, explode), ("X",), "bad", gather=False),
        *sums(2, needs=("bad",), group="user"),
        *sums(1),
    ]
    outcomes = finish(cluster.address, jobs, {"X": X})
    assert isinstance(outcomes["sum-fold-0"], Done)
    assert isinstance(outcomes["user-fold-0"], Failed)
    with pytest.raises(ZeroDivisionError) as caught:
        raise outcomes["bad"].error
    assert caught.traceback[-1].name == "explode"
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize(
    "job",
    [
        Job("bad", partial(print, threading.Lock()), (), "bad"),
        Job("bad", print, ("lock",), "bad"),
        Job("bad", lambda: threading.Lock(), (), "bad"),
    ],
    ids=["body", "input", "value"],
)
def test_what_cannot_be_pickled_fails_its_job_alone(cluster, job):
    outcomes = finish(cluster.address, [job, *sums(1)], {"X": X, "lock": threading.Lock()})
    assert "cannot be pickled" in str(outcomes["bad"].error)
    assert outcomes["sum-fold-0"].value == X.sum()


def test_warnings_come_back_with_the_outcome(cluster):
    job = Job("a", partial(warnings.warn, "careful", FutureWarning), (), "a")
    assert finish(cluster.address, [job], {})["a"].notices == ((FutureWarning, "careful"),)


@pytest.mark.slow
def test_under_a_deadline_an_input_is_stored_once_for_all_jobs_and_removed_after(cluster):
    jobs = [Job(f"look-{i}", mapping_of, ("X",), "look") for i in range(6)]
    files = set(values(finish(cluster.address, jobs, {"X": X}, deadline=time.monotonic() + 1e6)))
    assert len(files) <= len(cluster.workers)
    wait_until(lambda: not any(map(os.path.exists, files)))


def test_a_job_in_the_caller_learns_that_the_run_is_over(cluster):
    began, seen = threading.Event(), []

    def body():
        began.set()
        seen.append(cancellation().wait(60))

    with start(Settings(cluster.address)) as live:
        live.add(plan(Job("a", body, (), "a", in_caller=True, exclusive=True)))
        follow(live, until=began.is_set)
    assert wait_until(lambda: seen) == [True]


@pytest.mark.slow
def test_jobs_get_a_workers_spare_threads_or_those_that_the_policy_gives():
    with Cluster(workers=1, threads=4, forked=True) as cluster:
        for count, threads in [(2, [2, 2]), (4, [1, 1, 1, 1])]:
            jobs = [Job(f"a-{i}", thread_limits.current, (), "a") for i in range(count)]
            assert values(finish(cluster.address, jobs, {})) == threads
        models = [("threaded", Reports(-1)), ("serial", Faulty())]
        stack = StackingRegressor(models, scheduler=cluster.address).fit(X.reshape(-1, 2), X[::2])
    # The refit is a model's first fit, and has the threads that the other model cannot use.
    assert 3 in stack.estimators_[0].threads_
