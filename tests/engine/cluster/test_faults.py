"""Workers come and go, and the answer stays the same."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstack import StackingRegressor
from dstack.engine.job import Job
from tests.cluster_support import Cluster, wait_until
from tests.engine.support import holders, is_untied, logged, stream, sums, total, values
from tests.faulty_models import (
    KILLED,
    Faulty,
    X,
    assert_undisturbed,
    begun,
    fit_in_background,
    hold,
    y,
)
from tests.namespaces import isolated_host

pytestmark = pytest.mark.slow


def stack_of(address, folder=None, seconds=0.0, **options):
    models = [(f"m{alpha}", Faulty(alpha, None, seconds, folder)) for alpha in (1, 30)]
    return StackingRegressor(models, cv=3, scheduler=address, **options)


def test_a_job_survives_losing_all_workers_and_the_only_copy_of_x_three_times(tmp_path):
    gate = hold(tmp_path)
    with Cluster(workers=0, forked=True) as cluster:
        stack = StackingRegressor([("m", Faulty(folder=tmp_path))], cv=2, scheduler=cluster.address)
        fitted = fit_in_background(stack)
        for attempt in (1, 2, 3):
            name = cluster.add_worker()
            wait_until(lambda: len(begun(tmp_path)) == attempt)  # noqa: B023
            assert [key[1] for key in cluster.tasks() if key[0] == "m"] == ["m-refit"]
            cluster.kill_worker(name)
        gate.unlink()
        last = cluster.add_worker()
        assert_undisturbed(fitted.result())
        assert {fit.worker for fit in stack.fits_} == {last}
        wait_until(lambda: not cluster.tasks())


def test_killing_one_of_two_workers_changes_nothing_in_a_stack_with_shared_steps(tmp_path):
    models = [
        (f"m{a}", make_pipeline(StandardScaler(), Faulty(a, folder=tmp_path))) for a in (1, 9)
    ]
    gate = hold(tmp_path)
    with Cluster(forked=True) as cluster:
        fitted = fit_in_background(StackingRegressor(models, cv=3, scheduler=cluster.address))
        wait_until(lambda: len(begun(tmp_path)) == 2)
        cluster.kill_worker(min(holders(cluster, "m1__shared1")))
        gate.unlink()
        assert_undisturbed(fitted.result())
        wait_until(lambda: not cluster.tasks())


def test_a_large_input_and_a_shared_value_are_made_again_when_their_only_holder_dies():
    large = np.arange(3_000_000.0)
    jobs = [
        Job("double", partial(np.multiply, 2), ("X",), "double", gather=False),
        *sums(3, needs=("double", "X")),
    ]
    with Cluster(workers=1, forked=True) as cluster:
        run = stream(cluster.address, jobs, {"X": large})
        assert next(run).key == "double"
        wait_until(lambda: is_untied(cluster, "double"))
        cluster.kill_worker("worker-0")
        cluster.add_worker()
        assert values(run) == [3 * total(large)] * 3
        wait_until(lambda: not cluster.tasks())


def test_a_chain_of_durable_values_is_not_replayed_when_their_holder_dies(tmp_path):
    def grow(x):
        return x + np.ones(1_200_000)

    step = partial(logged, tmp_path, grow)
    jobs = [Job(f"{i + 1}", step, (f"{i}",), "chain", gather=False, durable=True) for i in range(3)]
    jobs += sums(2, needs=("3",))
    with Cluster(workers=1, forked=True) as cluster:
        run = stream(cluster.address, jobs, {"0": 0})
        assert values(next(run) for _ in range(3)) == [None] * 3
        cluster.kill_worker("worker-0")
        cluster.add_worker()
        assert values(run) == [3 * 1_200_000] * 2
        wait_until(lambda: not cluster.tasks())
    assert len(list(tmp_path.iterdir())) == 3


def test_the_upload_starts_again_if_its_worker_dies():
    class Fatal:
        """Kills the first worker when its turn comes to be sent."""

        def __reduce__(self):
            cluster.kill_worker("worker-0")
            return np.zeros, (1,)

    large = np.arange(12_000_000.0)
    with Cluster(workers=1, forked=True) as cluster:
        run = stream(cluster.address, sums(1, needs=("X", "z")), {"X": large, "z": Fatal()})
        with ThreadPoolExecutor() as pool:
            found = pool.submit(values, run)
            cluster.wait_for_workers(0)
            cluster.add_worker()
        assert found.result() == [total(large)]


def test_a_fit_works_around_a_worker_that_an_abandoned_fit_still_holds(tmp_path):
    hold(tmp_path)
    with Cluster(forked=True) as cluster:
        job = Job("endless", partial(Faulty(folder=tmp_path).fit, X, y), (), "endless")
        run = stream(cluster.address, [job, *sums(1, needs=())], {})
        next(run)
        wait_until(lambda: begun(tmp_path))
        run.close()
        assert_undisturbed(fit_in_background(stack_of(cluster.address)).result())


def test_a_worker_that_joins_late_gets_work(tmp_path):
    gate = hold(tmp_path)
    with Cluster(workers=1, forked=True) as cluster:
        fitted = fit_in_background(stack_of(cluster.address, tmp_path))
        wait_until(lambda: begun(tmp_path))
        late = cluster.add_worker()
        wait_until(lambda: cluster.workers[late].pid in begun(tmp_path))
        gate.unlink()
        assert_undisturbed(fitted.result())


def test_two_clients_share_a_cluster_and_get_their_own_answers(cluster):
    stacks = [stack_of(cluster.address, seconds=0.05).set_params(m1__alpha=a) for a in (2, 200)]
    for fitted in [fit_in_background(stack) for stack in stacks]:
        assert_undisturbed(fitted.result())
    wait_until(lambda: not cluster.tasks())


def test_a_fit_does_not_wait_behind_the_long_task_of_another_client(tmp_path):
    gate = hold(tmp_path)
    with Cluster(forked=True) as cluster:
        fitted = fit_in_background(stack_of(cluster.address, tmp_path))
        wait_until(lambda: len(begun(tmp_path)) == 2)
        theirs = cluster.client.submit(time.sleep, 600, workers=["worker-0"])
        wait_until(lambda: theirs.key in cluster.tasks())
        gate.unlink()
        assert_undisturbed(fitted.result())
        assert not theirs.done()


CUT_OFF = """
import sys
from dstack import StackingRegressor
from tests.faulty_models import KILLED, Faulty, assert_undisturbed, X, y
from distributed import Client

with Client("tcp://10.9.0.1:8786") as client:
    client.wait_for_workers(2)
    models = [(f"m{a}", Faulty(a, folder=sys.argv[1])) for a in (1, 30)]
    stack = StackingRegressor(models, cv=3).fit(X, y)
assert_undisturbed(stack)
assert {fit.worker for fit in stack.fits_} == {"near"}
"""


def test_a_worker_cut_off_by_the_network_changes_nothing(tmp_path):
    command = [sys.executable, "-m", "dask"]
    # Dask gives up on a silent connection after this long, the least that it allows.
    impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}
    gate = hold(tmp_path)
    with isolated_host() as hub:
        hub.run("ip", "link", "add", "switch", "type", "bridge")
        hub.run("sh", "-c", "ip address add 10.9.0.1/24 dev switch && ip link set switch up")
        hub.start(*command, "scheduler", "--host", "10.9.0.1", "--no-dashboard", env=impatient)
        for number, name in enumerate(["near", "far"], start=2):
            host, address = hub.neighbour(), f"10.9.0.{number}"
            hub.run("ip", "link", "add", name, "type", "veth", "peer", "eth0", "netns", host.pid)
            hub.run("ip", "link", "set", name, "master", "switch", "up")
            host.run("sh", "-c", f"ip address add {address}/24 dev eth0 && ip link set eth0 up")
            options = ["--host", address, "--name", name, "--nthreads", 1, "--no-nanny"]
            host.start(*command, "worker", "tcp://10.9.0.1:8786", *options, env=impatient)
        client = hub.start(sys.executable, "-c", CUT_OFF, tmp_path)
        wait_until(lambda: len(begun(tmp_path)) == 2 or client.poll() is not None)
        hub.run("ip", "link", "set", "far", "down")
        gate.unlink()
        output = client.communicate()[0]
        assert client.returncode == 0, output


@pytest.mark.parametrize("on_error", ["raise", "drop"])
def test_a_crashing_model_is_named_and_not_its_neighbours(on_error):
    """The innocent model shares a worker with one that crashes."""
    brief = ["--preload", "from dstack.engine.cluster import child; child._IDLE_SECONDS = 1"]
    models = [("good", Faulty(seconds=0.3)), ("bad", Faulty(fault="crash", seconds=0.1))]
    with Cluster(workers=1, threads=2, forked=True, options=brief) as cluster:
        stack = StackingRegressor(models, cv=2, scheduler=cluster.address, on_error=on_error)
        if on_error == "drop":
            with pytest.warns(UserWarning, match=f"'bad' is left out.*{KILLED}"):
                stack.fit(X, y)
            assert_undisturbed(stack, dropped=["bad"])
        else:
            fitted = fit_in_background(stack)
            cluster.wait_for_workers(0)
            cluster.add_worker(*brief, threads=2)
            with pytest.raises(RuntimeError, match=f"(?s){KILLED}.*base model 'bad'"):
                fitted.result()
        assert len(cluster.client.nthreads()) == 1
        wait_until(lambda: not cluster.tasks())
        wait_until(lambda: not list(cluster.workers.values())[-1].children())


def test_a_model_that_outgrows_its_worker_is_dropped_and_the_worker_lives():
    models = [("good", Faulty()), ("greedy", Faulty(fault="hoard"))]
    with Cluster(workers=1, forked=True, options=["--memory-limit", "600MB"]) as cluster:
        stack = StackingRegressor(models, cv=2, scheduler=cluster.address, on_error="drop")
        with pytest.warns(UserWarning, match="'greedy' is left out.*memory limit"):
            stack.fit(X, y)
        assert isinstance(stack.errors_["greedy"], MemoryError)
        assert len(cluster.client.nthreads()) == 1
    assert_undisturbed(stack, dropped=["greedy"])
