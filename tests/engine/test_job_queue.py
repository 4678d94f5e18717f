"""The queue's order, played out on a simulated clock."""

import heapq
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstack.engine.job import Done, Failed, Job
from dstack.engine.job_queue import JobQueue


def stack_jobs(name, source=None, *, folds=5, gather=True):
    sizes = {f"fold-{i}": 1 - 1 / folds for i in range(folds)} | {"refit": 1.0}
    return [
        Job(
            f"{name}-{split}",
            print,
            (f"{source}-{split}",) if source else (),
            name,
            size,
            gather,
            failure_group=name,
        )
        for split, size in sizes.items()
    ]


def play(costs, slots, deadline=None, *, jobs=None, failing=()):
    """Run jobs that take their group's cost per unit of size."""
    jobs = jobs or [job for name in costs for job in stack_jobs(name)]
    queue = JobQueue(deadline)
    queue.add(jobs)
    run = SimpleNamespace(now=0.0, started=[], outcomes={}, spent=[], queue=queue)
    running = []
    with mock.patch("dstack.engine.job_queue.time", SimpleNamespace(monotonic=lambda: run.now)):
        while queue:
            while len(running) < slots and (job := queue.take(slots)):
                assert all(need in run.outcomes and need not in run.spent for need in job.needs)
                run.started.append(job.key)
                seconds = costs[job.cost_class] * job.size
                heapq.heappush(running, (run.now + seconds, job.key, seconds))
            run.now, key, seconds = heapq.heappop(running)
            if deadline is not None and run.now > deadline:
                break
            ended = Failed(key, OSError()) if key in failing else Done(key, 0, 0, seconds, "")
            if key in queue:
                run.outcomes |= {outcome.key: outcome for outcome in queue.settle(ended)}
            run.spent += queue.spent()
    unfinished = {job.cost_class for job in jobs if not isinstance(run.outcomes.get(job.key), Done)}
    run.complete = set(costs) - unfinished
    return run


@pytest.mark.parametrize(("models", "slots"), [(6, 2), (10, 8), (100, 64)])
def test_unequal_models_end_close_to_the_ideal_time_in_any_order(models, slots):
    for seed in range(5):
        shuffled = np.random.default_rng(seed).permutation(np.geomspace(0.25, 6, models))
        run = play({f"m{i}": cost for i, cost in enumerate(shuffled)}, slots)
        assert run.now <= 1.15 * max(5 * shuffled.sum() / slots, shuffled.max())


def test_each_group_is_tried_once_and_then_the_longest_jobs_go_first():
    started = play({"quick": 1, "slow": 9}, slots=1).started
    assert started[:2] == ["quick-refit", "slow-refit"]
    assert [key.split("-")[0] for key in started[2:]] == ["slow"] * 5 + ["quick"] * 5


@pytest.mark.parametrize(
    ("costs", "slots", "complete"),
    [
        ({"endless": math.inf, "a": 0.1, "b": 0.2}, 2, {"a", "b"}),
        ({"endless": math.inf, "a": 0.1, "b": 0.2}, 8, {"a", "b"}),
        ({"a": 0.1, "endless": math.inf, "also": math.inf}, 2, {"a"}),
        ({"a": 0.1, "endless": math.inf}, 1, {"a"}),
        ({"endless": math.inf, "large": 1.8, "also": math.inf}, 2, {"large"}),
        ({"hopeless": 3, "a": 0.5, "b": 0.5}, 1, {"a", "b"}),
        ({"large": 1.9, "a": 0.4, "b": 0.4, "c": 0.4}, 1, {"a", "b", "c"}),
        ({"a": 1.5, "b": 1.5, "c": 1.5, "d": 1.5}, 2, {"a", "b"}),
    ],
)
def test_under_a_deadline_whole_models_complete_and_cheap_ones_first(costs, slots, complete):
    assert play(costs, slots, deadline=10).complete == complete


def test_an_endless_shared_step_does_not_starve_other_models():
    jobs = [*stack_jobs("step", gather=False), *stack_jobs("user", "step"), *stack_jobs("a")]
    run = play({"step": math.inf, "user": 1, "a": 1}, 2, deadline=10, jobs=jobs)
    assert run.complete == {"a"}


def test_a_job_is_preferred_whose_value_is_near():
    jobs = [*stack_jobs("step", gather=False)[:3], *stack_jobs("user", "step")[:3]]
    queue = JobQueue()
    queue.add(jobs)
    for job in [queue.take(9) for _ in range(3)]:
        queue.settle(Done(job.key, None, 0, 1, ""))
    assert queue.take(9, near=lambda job: "step-fold-1" in job.needs).key == "user-fold-1"


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 9), st.sampled_from([None, 1e6]))
def test_any_plan_ends_with_each_job_started_once_and_each_value_freed(data, slots, deadline):
    jobs, costs, steps = [], {}, [None]
    for i in range(data.draw(st.integers(0, 3))):
        jobs += stack_jobs(f"s{i}", data.draw(st.sampled_from(steps)), folds=2, gather=False)
        steps.append(f"s{i}")
    for i, source in enumerate(steps):
        jobs += stack_jobs(f"m{i}", source, folds=2)
    costs = {job.cost_class: data.draw(st.floats(0, 9)) for job in jobs}
    failing = data.draw(st.sets(st.sampled_from([job.key for job in jobs]), max_size=2))
    run = play(costs, slots, deadline, jobs=jobs, failing=failing)
    assert not run.queue
    assert len(run.started) == len(set(run.started))
    kept = [j.key for j in jobs if not j.gather and isinstance(run.outcomes.get(j.key), Done)]
    assert sorted(run.spent) == sorted(kept)
    # Every model is either complete or told why not.
    failed = {key.split("-")[0] for key, got in run.outcomes.items() if isinstance(got, Failed)}
    assert {name for name in costs if name[0] == "m"} <= run.complete | failed
    assert failing or not failed
