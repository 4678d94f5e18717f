"""The local scheduler, through plans made by hand and through the stack."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import psutil
import pytest
import sklearn
from distributed import Client
from numpy.testing import assert_allclose
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_validate
from sklearn.svm import LinearSVR
from threadpoolctl import threadpool_info

from dstack import StackingRegressor
from dstack.engine import threads as thread_limits
from dstack.engine.job import Done, Job, Plan, Settings
from dstack.engine.local import process
from dstack.engine.run import count_cores, run
from tests.cluster_support import is_alive, wait_until
from tests.engine.models import HoldsALock, Reports
from tests.engine.support import mapping_of, meet

X = np.random.default_rng(0).normal(size=(40, 3))
y = X.sum(axis=1)
LOCAL = pytest.mark.parametrize("scheduler", ["threads", "processes"])


def values(plan, scheduler, n_jobs=2):
    outcomes = list(run(plan, Settings(scheduler, n_jobs)))
    assert all(isinstance(outcome, Done) for outcome in outcomes), outcomes
    return {outcome.key: outcome.value for outcome in outcomes}


@pytest.mark.parametrize(("scheduler", "here", "pids"), [("threads", 2, 1), ("processes", 0, 2)])
def test_jobs_run_side_by_side_where_the_scheduler_says(tmp_path, scheduler, here, pids):
    jobs = tuple(Job(name, partial(meet, tmp_path, name, 2), (), name) for name in "ab")
    found = list(values(Plan(jobs, {}), scheduler).values())
    assert (found.count(os.getpid()), len(set(found))) == (here, pids)


@pytest.mark.slow
def test_on_many_cores_every_slot_gets_a_process_and_the_next_run_reuses_them(tmp_path):
    def pids(folder, scheduler):
        folder.mkdir()
        jobs = tuple(Job(name, partial(meet, folder, name, 3), (), name) for name in "abc")
        return set(values(Plan(jobs, {}), scheduler, n_jobs=3).values())

    first = pids(tmp_path / "first", "processes")
    assert pids(tmp_path / "second", None) == first
    for pid in first:
        assert not psutil.Process(pid).net_connections("all")


@LOCAL
def test_each_job_gets_the_values_that_it_needs(scheduler):
    jobs = []
    for i in range(12):
        jobs.append(Job(f"times-{i}", partial(np.multiply, i), ("data",), "times", gather=False))
        jobs += [Job(f"{f.__name__}-{i}", f, (f"times-{i}",), f.__name__) for f in (np.sum, np.max)]
    found = values(Plan(tuple(jobs), {"data": np.ones(20_000)}), scheduler)
    assert [(found[f"sum-{i}"], found[f"max-{i}"]) for i in range(12)] == [
        (20_000 * i, i) for i in range(12)
    ]
    assert found["times-3"] is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_data_is_one_file_mapped_by_every_process_and_removed_afterwards():
    jobs = tuple(Job(f"look-{i}", mapping_of, ("data",), "look") for i in range(8))
    (file,) = set(values(Plan(jobs, {"data": np.ones((500, 500))}), "processes").values())
    assert "dstack-" in file
    assert not Path(file).parent.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_value_is_released_when_its_last_user_ends():
    def files_beside(array):
        return len(os.listdir(Path(mapping_of(array)).parent))

    jobs = []
    for i in range(20):
        jobs.append(Job(f"make-{i}", partial(np.ones, 50_000), (), "make", gather=False))
        jobs.append(Job(f"use-{i}", files_beside, (f"make-{i}",), "use"))
    found = values(Plan(tuple(jobs), {}), "processes")
    assert max(found[f"use-{i}"] for i in range(20)) <= 5


@LOCAL
@pytest.mark.parametrize("own", [None, -1, 8])
def test_with_many_jobs_a_model_gets_one_thread_and_keeps_its_parameter(scheduler, own):
    before = threadpool_info()
    models = [(name, Reports(own)) for name in "ab"]
    stack = StackingRegressor(models, refit=False, scheduler=scheduler, n_jobs=2).fit(X, y)
    fits = [fit for average in stack.estimators_ for fit in average.estimators_]
    # The very last job may find the other core free.
    assert sum(fit.threads_ == {1} for fit in fits) >= len(fits) - 1
    assert {fit.n_jobs for fit in fits} == {own}
    assert threadpool_info() == before


@LOCAL
def test_with_fewer_jobs_than_cores_a_model_gets_the_spare_ones(scheduler):
    stack = StackingRegressor([("a", Reports(-1))], cv="in-sample", scheduler=scheduler, n_jobs=2)
    assert stack.fit(X, y).estimators_[0].threads_ == {2}


@pytest.mark.parametrize("n_jobs", [1, None])
def test_one_job_runs_in_the_calling_thread_with_no_limit(n_jobs):
    fitted = StackingRegressor([("a", Reports(-1))], n_jobs=n_jobs).fit(X, y).estimators_[0]
    assert fitted.place_ == (os.getpid(), threading.get_ident())
    assert -1 in fitted.threads_
    assert thread_limits.current() is None


@pytest.mark.parametrize("n_jobs", [1, None])
def test_one_job_can_be_held_to_one_thread(n_jobs):
    job = Job("a", lambda: Reports().fit(X, y).threads_ - {None}, (), "a")
    (done,) = run(Plan((job,), {}), Settings(n_jobs=n_jobs, one_thread=True))
    assert done.value == {1}


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_a_fit_keeps_to_the_cores_of_its_slurm_job(variable, monkeypatch):
    monkeypatch.setattr("dstack.engine.run.cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setenv(variable, "4")
    assert [count_cores(n_jobs) for n_jobs in (-1, -2, 2, 16)] == [4, 3, 2, 4]
    monkeypatch.setenv(variable, "1")
    assert StackingRegressor([("a", Reports(-1))], cv=2).fit(X, y).estimators_[0].threads_ == {1}


def test_n_jobs_keeps_to_the_limit_of_a_container_but_may_exceed_a_whole_machine(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    for machine, cores in [(64, 4), (4, 16)]:
        monkeypatch.setattr("os.cpu_count", lambda count=machine: count)
        assert count_cores(16) == cores


@pytest.mark.slow
def test_inside_a_joblib_worker_a_stack_starts_no_processes_and_keeps_to_its_share():
    stack = StackingRegressor([("a", Reports(-1))], cv=2)
    found = cross_validate(stack, X, y, cv=2, n_jobs=-1, return_estimator=True)["estimator"]
    assert {fit.worker for fitted in found for fit in fitted.fits_} == {"caller"}
    assert [fitted.estimators_[0].threads_ for fitted in found] == [{1}, {1}]


def test_scikit_learns_configuration_travels_with_the_job(where):
    with sklearn.config_context(working_memory=77):
        stack = StackingRegressor([("a", Reports())], **where).fit(X, y)
    assert stack.estimators_[0].working_memory_ == 77


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_liblinears_global_generator_does_not_make_threads_differ():
    X, y = make_regression(2000, 50, noise=10, random_state=0)
    models = [("svm", LinearSVR(max_iter=100, C=100, random_state=0))]
    alone, threads = (
        StackingRegressor(models, n_jobs=n, scheduler=s).fit(X, y)
        for n, s in ((1, None), (2, "threads"))
    )
    assert_allclose(threads.oof_, alone.oof_)


def test_by_default_what_cannot_be_pickled_runs_in_the_calling_process(tmp_path):
    lock = threading.Lock()
    jobs = (
        Job("cannot go", lambda: (meet(tmp_path, "a", 2), lock)[0], (), "a"),
        Job("cannot return", lambda: (meet(tmp_path, "b", 2), threading.Lock())[0:2], (), "b"),
    )
    found = values(Plan(jobs, {}), None)
    assert found["cannot go"] == found["cannot return"][0] == os.getpid()
    with pytest.raises(Exception, match="cannot be pickled"):
        StackingRegressor([("a", HoldsALock())], scheduler="processes", n_jobs=2).fit(X, y)


@pytest.mark.slow
def test_a_reused_process_never_runs_an_old_version_of_a_module(tmp_path, monkeypatch):
    source = (
        "from sklearn.linear_model import Ridge\n"
        "class M(Ridge):\n"
        "    def predict(self, X): return X[:, 0] * {}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30):
        (tmp_path / "being_edited.py").write_text(source.format(factor))
        monkeypatch.delitem(sys.modules, "being_edited", raising=False)
        model = __import__("being_edited").M()
        stack = StackingRegressor([("m", model)], scheduler="processes", n_jobs=1).fit(X, y)
        assert_allclose(stack.oof_[:, 0], X[:, 0] * factor)


@LOCAL
def test_warnings_from_the_threads_that_a_job_starts_are_the_jobs(scheduler):
    def body():
        joblib.Parallel()(joblib.delayed(warnings.warn)(text) for text in "ab")
        return joblib.effective_n_jobs(None)

    (done,) = run(Plan((Job("job", body, (), "job"),), {}), Settings(scheduler, 2))
    assert done.value == 2
    assert sorted(done.notices) == [(UserWarning, "a"), (UserWarning, "b")]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_worker_that_dies_while_its_models_process_pool_lives_is_replaced(tmp_path):
    class DiesOnce(Ridge):
        def fit(self, X, y):
            if not (tmp_path / "helper").exists():
                pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
                (tmp_path / "helper").write_text(str(pool.submit(os.getpid).result()))
                os.kill(os.getpid(), signal.SIGKILL)
            return super().fit(X, y)

    stack = StackingRegressor([("a", DiesOnce())], cv=2, scheduler="processes", n_jobs=1)
    assert stack.fit(X, y).score(X, y) > 0.99
    with suppress(psutil.NoSuchProcess):
        helper = psutil.Process(int((tmp_path / "helper").read_text()))
        wait_until(lambda: not is_alive(helper))


@pytest.mark.slow
def test_what_python_prints_as_it_starts_does_not_reach_the_replies(
    tmp_path, monkeypatch, new_server
):
    (tmp_path / "sitecustomize.py").write_text("print('Hello\\nthere', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job = Job("a", lambda: sys.modules["sitecustomize"].__file__, (), "a")
    for forks in {False, process.FORKS}:
        monkeypatch.setattr(process, "FORKS", forks)
        assert values(Plan((job,), {}), "processes") == {"a": str(tmp_path / "sitecustomize.py")}
        process._idle.pop().end()


def test_on_one_cpu_the_default_still_uses_a_client_and_can_end_a_fit(cluster, monkeypatch):
    def places(**options):
        stack = StackingRegressor([("a", Ridge())], cv=2, **options).fit(X, y)
        return {fit.worker.partition("-")[0] for fit in stack.fits_}

    monkeypatch.setattr("dstack.engine.run.cpu_count", lambda: 1)
    assert places() == places(n_jobs=1, time_limit=1e6) == {"caller"}
    assert places(time_limit=1e6) == {"process"}
    with Client(cluster.address):
        assert places() == {"worker"}
        assert places(n_jobs=1) == places(n_jobs=None) == {"caller"}


def test_a_plan_that_is_not_over_at_the_deadline_raises():
    with pytest.raises(TimeoutError, match="time_limit was reached before the jobs of 'read'"):
        list(run(Plan((Job("a", int, (), "read"),), {}), Settings(n_jobs=1, deadline=0)))
