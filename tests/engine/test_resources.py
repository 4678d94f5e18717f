"""Jobs hold the resources that they name. The cards here are only names: no GPU is used."""

import os
from itertools import pairwise

import dask.array as da
import psutil
import pytest
from dask.diagnostics import Profiler
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstack import Blockwise, Incremental, StackingRegressor, Subsample
from dstack.engine.job import Settings, Started
from dstack.engine.local import machine
from dstack.engine.run import start
from tests.cluster_support import Cluster, wait_until
from tests.engine.models import OnACard
from tests.engine.support import ended, follow, gated_job, plan, starts
from tests.faulty_models import X, assert_undisturbed, begun, fit_in_background, hold, y

GPU = {"GPU": 1}


def assert_take_turns_beside_a_cpu_job(settings, gate):
    """Two jobs want one GPU, and there are three slots. Return the outcomes."""
    jobs = [gated_job(gate, "cpu"), *(gated_job(gate, key, resources=GPU) for key in "ab")]
    with start(settings) as live:
        live.add(plan(*jobs))
        events = follow(live, until=lambda: starts(gate, "a") and starts(gate, "cpu"))
        events += live.wait(0.1)
        assert sorted(event.key for event in events) == ["a", "cpu"]
        (gate / "open").touch()
        events = [(event.key, type(event), event) for event in follow(live)]
    order = [(key, kind is Started) for key, kind, _ in events]
    assert order.index(("a", False)) < order.index(("b", True))
    return ended(event for _, _, event in events)


@pytest.mark.parametrize("cards", ["", "-1", "3", "0,1"])
def test_jobs_that_cannot_have_cards_of_their_own_take_turns(cards, gate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    assert_take_turns_beside_a_cpu_job(Settings("threads", 3), gate)


def stack_of(folder=None, **options):
    """Two models that need a GPU, with a first step in common, and one that does not."""
    models = [(name, make_pipeline(StandardScaler(), OnACard(folder=folder))) for name in "ab"]
    options = {"resources": {"a": GPU, "b": GPU}, "n_jobs": 2} | options
    return StackingRegressor([("cpu", OnACard(9)), *models], cv=2, refit=False, **options)


def fold_models(stack):
    return [model[-1] for name in "ab" for model in stack.named_estimators_[name].estimators_]


@pytest.mark.slow
def test_each_fit_sees_one_card_of_those_listed(tmp_path, monkeypatch, new_server):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    gate = hold(tmp_path)
    fitted = fit_in_background(stack_of(tmp_path))
    wait_until(lambda: len(begun(tmp_path)) == 2)
    gate.unlink()
    seen = {model.cards_ for model in fold_models(fitted.result())}
    # A process keeps its card, as CUDA would not notice a change.
    assert sorted(card for _, card in seen) == ["2", "5"]
    assert len({os.getpid(), *(pid for pid, _ in seen)}) == 3
    assert_undisturbed(fitted.result().set_params(resources=None))
    wait_until(lambda: not any(psutil.pid_exists(pid) for pid, _ in seen))


def test_with_no_cards_listed_the_fits_of_a_stack_take_turns(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stack = stack_of(scheduler="threads", n_jobs=3)
    stack.set_params(a__onacard__seconds=0.02, b__onacard__seconds=0.02)
    with Profiler() as profiler:
        stack.fit(X, y)
    spans = sorted((t.start_time, t.end_time) for t in profiler.results if "cpu" not in t.key)
    assert len(spans) == 4
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))


def test_more_cards_than_are_listed_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(ValueError, match=r"'b' needs 3 of the resource 'GPU'.* lists 2"):
        stack_of(resources={"b": {"GPU": 3}}).fit(X, y)


@pytest.mark.slow
def test_on_a_cluster_a_fit_holds_what_its_worker_declares(gate):
    with Cluster(workers=1, forked=True) as cluster:
        with_gpu = cluster.add_worker("--resources", "GPU=1", threads=2)
        cluster.wait_for_workers(2)
        outcomes = assert_take_turns_beside_a_cpu_job(Settings(cluster.address), gate)
        assert outcomes["a"].worker == outcomes["b"].worker == with_gpu
        stack = stack_of(scheduler=cluster.address).fit(X, y)
    assert {fit.worker for fit in stack.fits_ if fit.model != "cpu"} == {with_gpu}
    # Dask counts it too, so that the fits of other clients wait.
    assert {model.left_ for model in fold_models(stack)} == {0}


@pytest.mark.parametrize("on_error", ["raise", "drop"])
def test_a_resource_that_no_worker_has_is_named_before_any_fit(cluster, tmp_path, on_error):
    stack = stack_of(tmp_path, scheduler=cluster.address, resources={"b": GPU}, on_error=on_error)
    with pytest.raises(ValueError, match="'b' needs the resources GPU=1, which no worker has"):
        stack.fit(X, y)
    assert not begun(tmp_path)


@pytest.mark.parametrize("wrap", [Blockwise, Incremental, lambda model: Subsample(model, 30)])
def test_a_wrapped_model_on_partitions_asks_for_its_resources_too(cluster, wrap):
    options = {"scheduler": cluster.address, "resources": {"m": GPU}}
    stack = StackingRegressor([("m", wrap(SGDRegressor()))], cv=2, **options)
    with pytest.raises(ValueError, match="needs the resources GPU=1"):
        stack.fit(da.from_array(X, chunks=(30, -1)), y)


@pytest.mark.parametrize(
    "resources", [{"GPU": 1}, {"a": 1}, {"a": {"GPU": 0}}, {"a": {"GPU": "1"}}, ["a"]], ids=str
)
def test_resources_in_another_form_are_refused(resources):
    with pytest.raises(ValueError, match="resources"):
        stack_of(resources=resources).fit(X, y)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/step/memory.max": "max"}),
        ("0::/hidden", {"memory.max": 900}),
        ("3:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 900}),
    ],
)
def test_available_memory_keeps_to_the_limit_of_a_control_group(own, files, tmp_path, monkeypatch):
    use = "anon 200\nshmem 100\nfile 500\ntotal_rss 200\ntotal_shmem 100\ntotal_cache 500\n"
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
        (tmp_path / name).with_name("memory.stat").write_text(use)
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    assert machine.available_memory() == 600
