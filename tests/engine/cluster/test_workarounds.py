"""Each workaround does its job on this release of Dask, and a fit does without any of them."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, Status
from distributed.worker_state_machine import FreeKeysEvent, GatherDepNetworkFailureEvent
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstack import StackingRegressor
from dstack.engine.cluster import workarounds
from dstack.engine.job import Job, Settings
from dstack.engine.run import connected, identity, start
from tests.cluster_support import Cluster, wait_until
from tests.engine.support import (
    finish,
    follow,
    gated_job,
    holders,
    is_untied,
    meet,
    plan,
    starts,
    stream,
    sums,
    total,
    values,
)
from tests.faulty_models import Faulty, X, assert_undisturbed, begun, fit_in_background, hold, y

pytestmark = pytest.mark.slow


def test_the_scheduler_describes_all_that_is_read_of_its_workers(cluster):
    with connected(Settings(cluster.address)) as connection:
        workers = identity(connection)["workers"].values()
    assert len(workers) == 2
    for facts in workers:
        assert facts.keys() >= {"nthreads", "resources", "memory_limit"}
        assert facts["status"] == "running"
        assert "task_counts" in facts["metrics"]


def test_an_idle_worker_keeps_its_copy_of_an_input(cluster, gate):
    (room := gate / "meet").mkdir()
    jobs = [Job(name, partial(meet, room, name, 2), ("X",), "meet") for name in "ab"]
    jobs += [gated_job(gate, "slow", ("X",), after=("a", "b"))]
    jobs += [Job(f"last-{i}", total, ("X",), "last", after=("slow",)) for i in range(2)]
    with start(Settings(cluster.address)) as live:
        live.add(plan(*jobs, X=np.ones(100_000)))
        follow(live, until=lambda: starts(gate, "slow"))
        for _ in range(5):
            cluster.client.amm.run_once()
            time.sleep(0.05)
        assert holders(cluster, "X") == set(cluster.workers)


LEAVES = """
import pathlib, sys, time
from dstack.engine.job import Settings
from dstack.engine.run import run
from tests.engine.support import gated_job, plan

jobs = [gated_job(pathlib.Path(sys.argv[2]), key) for key in "ab"]
list(run(plan(*jobs), Settings(sys.argv[1], deadline=time.monotonic() + 1e6)))
"""


def test_endless_jobs_under_a_deadline_end_when_their_client_is_killed(cluster, gate):
    with subprocess.Popen([sys.executable, "-c", LEAVES, cluster.address, gate]) as client:
        try:
            wait_until(lambda: starts(gate, "a") and starts(gate, "b"))
        finally:
            client.kill()
    wait_until(lambda: not any(map(psutil.pid_exists, starts(gate, "a") + starts(gate, "b"))))
    assert values(finish(cluster.address, sums(2, needs=()), {})) == [0, 0]


def break_the_handlers(dask_scheduler):
    """Act as a release of Dask would that had changed them."""
    identity = dask_scheduler.handlers["identity"]

    def changed(n_workers=0):
        if n_workers < 0:
            raise TypeError("unexpected argument")
        return identity(n_workers=n_workers)

    dask_scheduler.handlers["identity"] = changed
    del dask_scheduler.handlers["set_restrictions"]


def test_a_fit_needs_none_of_the_workarounds():
    models = [(f"m{a}", make_pipeline(StandardScaler(), Faulty(a))) for a in (1, 9)]
    with Cluster(workers=1, forked=True) as cluster:
        cluster.client.run_on_scheduler(break_the_handlers)
        assert_undisturbed(StackingRegressor(models, cv=2, scheduler=cluster.address).fit(X, y))
    assert not workarounds.is_cancelled(object(), "key")


def test_a_value_made_and_lost_while_the_caller_is_busy_is_made_again(tmp_path):
    gate = hold(tmp_path)
    model = Faulty(folder=tmp_path)
    jobs = [
        Job("shared", lambda: model.fit(X, y).coef_, (), "shared", gather=False),
        *sums(1, needs=(), group="first"),
        *sums(1, needs=("shared",)),
    ]
    with Cluster(workers=1, threads=2, forked=True) as cluster:
        run = stream(cluster.address, jobs, {})
        assert next(run).key == "first-fold-0"
        gate.unlink()
        wait_until(lambda: is_untied(cluster, "shared") and holders(cluster, "report"))
        cluster.kill_worker("worker-0")
        cluster.wait_for_workers(0)
        cluster.add_worker()
        cluster.wait_for_workers(1)
        assert values(run)[-1] == pytest.approx(total(Faulty().fit(X, y).coef_))


def test_a_job_that_waits_on_a_paused_worker_goes_to_a_new_one(tmp_path):
    gate = hold(tmp_path)
    body = partial(Faulty(folder=tmp_path).fit, X, y)

    def both_are_checked():
        counts = cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)
        return sum(map(bool, counts.values())) == 2 and "check" not in str(cluster.tasks())

    with ThreadPoolExecutor() as pool, Cluster(workers=1, forked=True) as cluster:
        run = stream(cluster.address, [Job(key, body, (), "m") for key in "ab"], {})
        first = pool.submit(next, run)
        wait_until(lambda: begun(tmp_path))
        cluster.client.run(lambda dask_worker: setattr(dask_worker, "status", Status.paused))
        gate.unlink()
        assert first.result().worker == "worker-0"
        second = pool.submit(list, run)
        late = cluster.add_worker()
        wait_until(both_are_checked)
        with dask.config.set({"dstack.worker-timeout": "100ms"}):
            assert [outcome.worker for outcome in second.result()] == [late]


def lose_the_next_fetch(dask_worker):
    """Replay Dask's race: a fetch is cancelled, and then fails, while a task waits for it."""
    gather = dask_worker.gather_dep

    async def cancelled(worker, to_gather, total_nbytes, *, stimulus_id):
        dask_worker.gather_dep, dask_worker.lost_a_fetch = gather, True
        dask_worker.handle_stimulus(FreeKeysEvent(keys=list(to_gather), stimulus_id="race"))
        return GatherDepNetworkFailureEvent("race", worker, total_nbytes)

    dask_worker.gather_dep = cancelled


def test_a_worker_that_dask_leaves_waiting_for_a_value_is_freed(tmp_path):
    gate = hold(tmp_path)
    body = partial(Faulty(folder=tmp_path).fit, y=y)
    with ThreadPoolExecutor() as pool, Cluster(forked=True) as cluster:
        cluster.client.run(lose_the_next_fetch)
        run = stream(cluster.address, [Job(key, body, ("X",), "m") for key in "ab"], {"X": X})
        outcomes = pool.submit(values, run)
        try:
            wait_until(lambda: len(begun(tmp_path)) == 2)
        finally:
            gate.unlink()
        assert len(outcomes.result()) == 2
        lost = cluster.client.run(lambda dask_worker: hasattr(dask_worker, "lost_a_fetch"))
        assert any(lost.values())


def test_an_adaptive_cluster_grows_from_nothing(tmp_path):
    gate = hold(tmp_path)
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    empty = {"n_workers": 0, "threads_per_worker": 1}
    with LocalCluster(protocol="tcp", **empty, **quiet) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=3, interval="100ms", target_duration="500ms")
        fitted = fit_in_background(StackingRegressor([("m", Faulty(folder=tmp_path))], cv=7))
        wait_until(lambda: len(begun(tmp_path)) == 3)
        gate.unlink()
        assert_undisturbed(fitted.result())
        wait_until(lambda: not cluster.scheduler.workers)
