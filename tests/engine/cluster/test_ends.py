"""When a fit cannot go on, it says why, and does not hang."""

import _thread
import asyncio
import importlib
import logging
import os
import platform
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask
import numpy as np
import pandas as pd
import pytest
import sklearn
from distributed import Client
from lightgbm import LGBMRegressor
from sklearn.pipeline import make_pipeline
from xgboost import XGBRegressor

from dstack import StackingRegressor
from dstack.engine.cluster.connection import Connection
from dstack.engine.job import Job, Settings
from dstack.engine.run import start
from tests.cluster_support import ROOT, Cluster, free_port, is_alive, kill, wait_until
from tests.engine.support import ended, finish, follow, plan, sums, values
from tests.faulty_models import Faulty, X, assert_undisturbed, begun, fit_in_background, hold, y

pytestmark = pytest.mark.slow


def stack_of(address, folder=None, **options):
    return StackingRegressor([("m", Faulty(folder=folder))], cv=3, scheduler=address, **options)


@pytest.mark.parametrize("accepts", [False, True], ids=["refuses", "says nothing"])
def test_an_unreachable_scheduler_is_named(accepts):
    with socket.socket() as server, dask.config.set({"dstack.scheduler-timeout": "300ms"}):
        server.bind(("127.0.0.1", 0))
        if accepts:
            server.listen()
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"Cannot reach .* {address}"):
            stack_of(address).fit(X, y)


def test_a_malformed_address_is_named():
    with pytest.raises(ConnectionError, match=r"tcp://127\.0\.0\.1:port"):
        stack_of("tcp://127.0.0.1:port").fit(X, y)


def test_the_time_limit_bounds_the_wait_for_a_scheduler_too():
    with pytest.raises(TimeoutError, match="time_limit"):
        stack_of(f"tcp://127.0.0.1:{free_port()}", time_limit=0.3).fit(X, y)


def test_a_scheduler_that_freezes_is_named(tmp_path, monkeypatch):
    describe = Connection.describe

    def freeze_once_a_fit_has_begun(connection, then):
        # The short timeout holds only from the freeze on, so a slow scheduler does not meet it.
        if begun(tmp_path):
            cluster.scheduler.suspend()
            dask.config.set({"dstack.scheduler-timeout": "300ms"})
        describe(connection, then)

    monkeypatch.setattr(Connection, "describe", freeze_once_a_fit_has_begun)
    hold(tmp_path)
    with Cluster(workers=1, forked=True) as cluster:
        with (
            dask.config.set({"dstack.scheduler-timeout": "100s"}),
            pytest.raises(ConnectionError, match=f"{cluster.address}: it has not answered"),
        ):
            stack_of(cluster.address, tmp_path).fit(X, y)
        cluster.scheduler.resume()
        wait_until(lambda: not cluster.tasks())


def test_a_scheduler_that_dies_is_named_and_no_traceback_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("distributed.client"), "handlers", [caplog.handler])
    hold(tmp_path)
    with Cluster(workers=1, forked=True) as cluster:
        fitted = fit_in_background(stack_of(cluster.address, tmp_path))
        wait_until(lambda: begun(tmp_path))
        kill(cluster.scheduler)
        with pytest.raises(ConnectionError, match=f"Lost the Dask scheduler at {cluster.address}"):
            fitted.result()
        wait_until(lambda: "dstack-client" not in [each.name for each in threading.enumerate()])
    assert not [r for r in caplog.records if r.threadName == "dstack-client" and r.exc_info]


def test_a_fit_that_lost_its_scheduler_resumes_on_a_new_one(tmp_path):
    gate = hold(tmp_path)
    models = [("quick", Faulty()), ("held", Faulty(9, folder=tmp_path))]
    stack = StackingRegressor(models, cv=3, memory=str(tmp_path / "cache"), random_state=0)
    with Cluster(workers=1, threads=5, forked=True) as cluster, Client(cluster.address) as client:
        fitted = fit_in_background(stack)
        wait_until(lambda: len(begun(tmp_path)) == 4)
        wait_until(lambda: not [key for key in cluster.tasks() if key[0] == "quick"])
        kill(cluster.scheduler)
        with pytest.raises(ConnectionError, match=f"Lost the Dask scheduler at {cluster.address}"):
            fitted.result()
        wait_until(lambda: client.status != "running")
    gate.unlink()
    with Cluster(workers=1, forked=True) as cluster:
        stack.set_params(scheduler=cluster.address).fit(X, y)
    assert [fit.cached for fit in stack.fits_] == [True] * 4 + [False] * 4
    assert_undisturbed(stack)


def test_no_workers_for_too_long_is_an_error_that_leaves_nothing():
    with Cluster(workers=0, forked=True) as cluster, Client(cluster.address):
        with (
            dask.config.set({"dstack.worker-timeout": "500ms"}),
            pytest.raises(TimeoutError, match=f"{cluster.address} has had no usable worker"),
        ):
            stack_of(None).fit(X, y)
        wait_until(lambda: not cluster.tasks())


def test_workers_that_stay_paused_count_as_none():
    with Cluster(workers=1, forked=True, options=["--memory-limit", "1MB"]) as cluster:
        wait_until(lambda: "paused" in str(cluster.client.scheduler_info()["workers"]))
        with (
            Client(cluster.address),
            dask.config.set({"dstack.worker-timeout": "500ms"}),
            pytest.raises(TimeoutError, match=r"(?s)no usable worker.*is paused"),
        ):
            stack_of(None).fit(X, y)


def test_workers_that_stay_busy_for_others_count_as_none(tmp_path):
    hold(tmp_path)
    with Cluster(workers=1, forked=True) as cluster, Client(cluster.address):
        theirs = cluster.client.submit(Faulty(folder=tmp_path).fit, X, y)
        wait_until(lambda: begun(tmp_path))
        with (
            dask.config.set({"dstack.worker-timeout": "500ms"}),
            pytest.raises(TimeoutError, match=r"(?s)no usable worker.*busy with other tasks"),
        ):
            stack_of(None).fit(X, y)
        wait_until(lambda: cluster.tasks() == [theirs.key])


def test_workers_that_keep_dying_of_the_imports_end_the_fit():
    class Fatal:
        def __reduce__(self):
            return os._exit, (1,)

    with ThreadPoolExecutor() as pool, Cluster(workers=0, forked=True) as cluster:
        fitted = pool.submit(finish, cluster.address, [Job("a", Fatal(), (), "a")], {})
        for _ in range(4):
            worker = cluster.workers[cluster.add_worker()]
            wait_until(lambda: not is_alive(worker))  # noqa: B023
        with pytest.raises(RuntimeError, match=r"4 workers were lost.*importing the models"):
            fitted.result()


OTHER_SKLEARN = "import sklearn; sklearn.__version__ = '0.99.1'"
OTHER_PYTHON = "import platform; platform.python_version_tuple = lambda: ('3', '99', '0')"


def add_odd_worker(cluster, preload):
    (cluster.folder / "pretend.py").write_text(preload)
    return cluster.add_worker("--preload", str(cluster.folder / "pretend.py"))


@pytest.mark.parametrize(
    ("preload", "versions"),
    [
        (OTHER_SKLEARN, f"scikit-learn 0.99.1; this client has {sklearn.__version__}."),
        (OTHER_PYTHON, f"Python 3.99; this client has 3.{platform.python_version_tuple()[1]}."),
    ],
    ids=["scikit-learn", "Python"],
)
def test_another_version_on_one_worker_is_named_before_any_fit(
    preload, versions, tmp_path, monkeypatch
):
    # However slow it is to answer, the odd worker is not to count as a latecomer.
    monkeypatch.setattr("dstack.engine.cluster.workers._GRACE_SECONDS", 1e6)
    with Cluster(workers=1, forked=True) as cluster:
        add_odd_worker(cluster, preload)
        cluster.wait_for_workers(2)
        with pytest.raises(ImportError, match=re.escape(versions)):
            stack_of(cluster.address, tmp_path, on_error="drop").fit(X, y)
    assert not begun(tmp_path)


@pytest.fixture
def pretend(cluster):
    """Return a function that changes a module's version on the shared workers, for one test."""

    def change(module, version):
        found = importlib.import_module(module)
        before, found.__version__ = found.__version__, version
        return before

    with ExitStack() as cleanup:

        def on_workers(module, version):
            # Libraries read each other's versions while they are imported, so that comes first.
            cluster.client.run(exec, "import pandas, lightgbm, xgboost, dstack.plan.fit")
            (real,) = set(cluster.client.run(change, module, version).values())
            cleanup.callback(cluster.client.run, change, module, real)

        yield on_workers


@pytest.mark.parametrize("module", ["numpy", "pandas", "lightgbm", "xgboost"])
def test_another_version_of_a_library_that_the_jobs_use_is_named(cluster, pretend, module):
    class Mine(LGBMRegressor):
        """Travels by value, so that only its definition tells of LightGBM."""

    models = [("m", Mine()), ("x", make_pipeline(XGBRegressor()))]
    pretend(module, "0.99.1")
    ours = re.escape(sys.modules[module].__version__)
    with pytest.raises(ImportError, match=rf"has {module}\S* 0\.99\.1; this client has {ours}"):
        StackingRegressor(models, scheduler=cluster.address).fit(pd.DataFrame(X), y)


def test_a_library_is_checked_when_the_first_job_that_uses_it_is_added(cluster, pretend):
    pretend("lightgbm", "0.99.1")
    with start(Settings(cluster.address)) as live:
        live.add(plan(*sums(2), X=X))
        assert len(values(ended(follow(live)))) == 2
        live.add(plan(Job("late", LGBMRegressor, (), "late")))
        with pytest.raises(ImportError, match=r"has lightgbm 0\.99\.1"):
            follow(live)


def test_another_patch_release_of_numpy_is_one_warning(cluster, pretend):
    pretend("numpy", ".".join([*np.__version__.split(".")[:2], "99"]))
    with pytest.warns(RuntimeWarning, match=r"has numpy \S+\.99; this client") as caught:
        assert len(values(finish(cluster.address, sums(4), {"X": X}))) == 4
    assert len(caught) == 1


def test_a_latecomer_with_another_scikit_learn_is_left_out_with_a_warning(tmp_path, recwarn):
    gate = hold(tmp_path)
    with Cluster(workers=1, forked=True) as cluster:
        fitted = fit_in_background(stack_of(cluster.address, tmp_path))
        wait_until(lambda: begun(tmp_path))
        add_odd_worker(cluster, OTHER_SKLEARN)
        (warning,) = wait_until(lambda: [w for w in recwarn if "learn 0.99.1" in str(w.message)])
        assert warning.filename.endswith("faulty_models.py")
        gate.unlink()
        assert {fit.worker for fit in fitted.result().fits_} == {"worker-0"}


def test_a_package_missing_on_the_workers_is_named_before_any_fit(cluster, tmp_path, monkeypatch):
    source = "from tests.faulty_models import Faulty\n__version__ = '4.2'\nclass Model(Faulty): ..."
    (tmp_path / "only_here.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("only_here").Model()
    models = [("a", Faulty(folder=tmp_path)), ("b", model)]
    with pytest.raises(ImportError, match=r"lacks only_here; this client has 4\.2"):
        StackingRegressor(models, scheduler=cluster.address).fit(X, y)
    with pytest.raises(ImportError, match="lacks only_here"):
        finish(cluster.address, sums(1), {"X": model})
    del sys.modules["only_here"]
    assert not begun(tmp_path)


def test_dstack_missing_on_a_worker_is_named_and_the_scheduler_does_not_need_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dstack'] = None")
    with Cluster(workers=0) as cluster:
        cluster.add_worker(env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"})
        with pytest.raises(ImportError, match="lacks dask-stacking"):
            stack_of(cluster.address).fit(X, y)
        assert not cluster.client.run_on_scheduler(lambda: "dstack" in sys.modules)


def test_a_model_that_cannot_be_pickled_is_named(cluster):
    class Locked(Faulty):
        lock = threading.Lock()

    stack = StackingRegressor([("a", Faulty()), ("locked", Locked())], scheduler=cluster.address)
    with pytest.raises(Exception, match=r"(?s)cannot be pickled.*base model 'locked'"):
        stack.fit(X, y)


def test_no_job_is_blamed_for_data_that_failed_on_the_cluster(cluster):
    broken = cluster.client.submit(divmod, 1, 0)
    with pytest.raises(ZeroDivisionError, match="or a task before it"):
        finish(cluster.address, sums(1), {"X": broken})
    broken.release()
    wait_until(lambda: not cluster.tasks())


def test_an_exception_that_is_no_error_still_ends_the_fit(cluster):
    class Panic(BaseException):
        """As Rust extensions raise."""

    def panic():
        raise Panic

    with pytest.raises(Panic):
        for outcome in finish(cluster.address, [Job("a", panic, (), "a")], {}).values():
            raise outcome.error


def test_ctrl_c_leaves_nothing_on_the_cluster(cluster, tmp_path):
    gate = hold(tmp_path)

    def interrupt():
        wait_until(lambda: begun(tmp_path))
        _thread.interrupt_main()

    with ExitStack() as cleanup, Client(cluster.address):
        # Whatever happens, the shared workers must come free.
        cleanup.callback(gate.unlink)
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            stack_of(None, tmp_path).fit(X, y)
        wait_until(lambda: not cluster.tasks())
    assert len(begun(tmp_path)) <= 2


def test_tasks_cancelled_from_outside_end_the_fit(tmp_path):
    hold(tmp_path)
    with Cluster(workers=1, forked=True) as cluster:
        fitted = fit_in_background(stack_of(cluster.address, tmp_path))
        wait_until(lambda: begun(tmp_path))
        cluster.client.restart(wait_for_workers=False)
        with pytest.raises(RuntimeError, match=r"cancelled .* restarted"):
            fitted.result()


def test_a_fit_on_the_loop_of_an_asynchronous_client_is_refused(cluster):
    async def main():
        async with Client(cluster.address, asynchronous=True):
            with pytest.raises(RuntimeError, match="another thread"):
                stack_of(None).fit(X, y)
            return await asyncio.to_thread(stack_of(None).fit, X, y)

    assert {fit.worker for fit in asyncio.run(main()).fits_} <= set(cluster.workers)
