"""Jobs hold the resources that they name. The cards here are only names: no GPU is used."""

import os
from functools import partial

import pytest
from distributed import get_worker

from dstack.engine.job import Job, Settings, Started
from dstack.engine.run import start
from tests.cluster_support import Cluster
from tests.engine.support import ended, finish, follow, gated_job, meet, plan, starts, values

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


@pytest.mark.slow
def test_each_job_sees_one_card_of_those_listed(tmp_path, monkeypatch):
    def body(name):
        return meet(tmp_path, name, 2), os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    jobs = [Job(name, partial(body, name), (), "m", resources=GPU) for name in "abcdef"]
    seen = set(values(finish(None, jobs, {})))
    # A process keeps its card, as CUDA would not notice a change.
    assert sorted(card for _, card in seen) == ["2", "5"]
    assert len({os.getpid(), *(pid for pid, _ in seen)}) == 3


def test_more_cards_than_are_listed_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(ValueError, match=r"needs 3 of the resource 'GPU'.* lists 2"):
        finish("threads", [Job("a", int, (), "a", resources={"GPU": 3})], {})


@pytest.mark.slow
def test_on_a_cluster_a_job_holds_what_its_worker_declares(gate):
    with Cluster(workers=1, forked=True) as cluster:
        with_gpu = cluster.add_worker("--resources", "GPU=1", threads=2)
        cluster.wait_for_workers(2)
        outcomes = assert_take_turns_beside_a_cpu_job(Settings(cluster.address), gate)
        assert outcomes["a"].worker == outcomes["b"].worker == with_gpu
        # Dask counts it too, so that the fits of other clients wait.
        free = lambda: get_worker().state.available_resources["GPU"]  # noqa: E731
        job = Job("free", free, (), "free", resources=GPU)
        assert values(finish(cluster.address, [job], {})) == [0]


def test_a_resource_that_no_worker_has_is_named_before_any_job(cluster, gate):
    jobs = [gated_job(gate, "cpu"), gated_job(gate, "xgb", resources=GPU)]
    with pytest.raises(ValueError, match="xgb needs the resources GPU=1, which no worker has"):
        finish(cluster.address, jobs, {})
    assert not starts(gate, "cpu")
