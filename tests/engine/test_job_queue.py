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


def play(costs, slots, deadline=None, *, jobs=None, failing=(), patience=math.inf):
    """Run jobs that take their class's cost per unit of size.

    Jobs of a class that has never been interrupted are, after `patience` seconds.
    """
    jobs = jobs or [job for name in costs for job in stack_jobs(name)]
    queue = JobQueue(deadline)
    queue.add(jobs)
    run = SimpleNamespace(now=0.0, started=[], outcomes={}, spent=[], queue=queue)
    running, interrupted = [], set()
    with mock.patch("dstack.engine.job_queue.time", SimpleNamespace(monotonic=lambda: run.now)):
        while queue:
            while len(running) < slots and (job := queue.take(slots)):
                assert all(need in run.outcomes and need not in run.spent for need in job.needs)
                run.started.append(job.key)
                seconds = costs[job.cost_class] * job.size
                end = seconds if job.cost_class in interrupted else min(seconds, patience)
                heapq.heappush(running, (run.now + end, job.key, seconds, end < seconds))
            run.now, key, seconds, cut_short = heapq.heappop(running)
            if deadline is not None and run.now > deadline:
                break
            ended = Failed(key, OSError()) if key in failing else Done(key, 0, 0, seconds, "")
            if cut_short:
                interrupted.add(key.split("-")[0])
                queue.put_back(key, interrupted=True)
            elif key in queue:
                run.outcomes |= {outcome.key: outcome for outcome in queue.settle(ended)}
            run.spent += queue.spent()
    unfinished = {job.cost_class for job in jobs if not isinstance(run.outcomes.get(job.key), Done)}
    run.complete = set(costs) - unfinished
    return run


@pytest.mark.parametrize(("models", "slots"), [(6, 2), (10, 8), (100, 64)])
def test_unequal_models_end_close_to_the_ideal_time_in_any_order(models, slots):
    for seed in range(5 if models < 100 else 1):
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


def test_under_a_deadline_a_cheap_model_does_not_wait_for_those_that_share_its_step():
    costs = {"step": 0.1, "a": 2.5, "b": 2.5, "c": 2.5, "d": 2.5, "e": 2.5, "cheap": 0.2}
    jobs = stack_jobs("step", gather=False)
    jobs += [job for name in list(costs)[1:] for job in stack_jobs(name, "step")]
    assert "cheap" in play(costs, 2, deadline=10, jobs=jobs).complete


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 4), st.lists(st.floats(0.1, 30) | st.just(math.inf), max_size=7))
def test_a_model_is_complete_whenever_one_fits_an_equal_share_of_the_time(data, slots, others):
    share = 10 * slots / (len(others) + 1)
    others.insert(data.draw(st.integers(0, len(others))), min(share, 10) / 5.01)
    costs = {f"m{i}": cost for i, cost in enumerate(others)}
    assert play(costs, slots, deadline=10, patience=min(share, 10) / 2).complete


def taken(queue):
    return [job.key for job in iter(lambda: queue.take(99), None)]


def test_priority_comes_before_length_and_a_producer_has_the_best_of_its_users():
    queue = JobQueue()
    queue.add(
        [
            Job("first step", print, (), "steps", gather=False),
            Job("second step", print, ("first step",), "steps", gather=False),
            Job("low", print, ("second step",), "low", priority=-3),
            Job("high", print, ("second step",), "high", priority=2),
            Job("long", print, (), "long", size=100, priority=-1),
            Job("plain", print, (), "plain"),
        ]
    )
    assert taken(queue) == ["first step", "plain", "long"]
    for change, order in [
        (lambda: queue.prioritize({"high": -0.5}), ["plain", "first step", "long"]),
        (lambda: queue.cancel(["high"]), ["plain", "long", "first step"]),
    ]:
        for key in order:
            queue.put_back(key)
        change()
        assert taken(queue) == order


def test_a_long_chain_fails_to_its_end():
    queue = JobQueue()
    queue.add(Job(str(i), print, (str(i - 1),), "chain", gather=False) for i in range(3000))
    assert len(queue.settle(Failed(queue.take(1).key, OSError()))) == 3000


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True), st.sampled_from([None, math.inf]))
def test_any_sequence_of_changes_leaves_no_job_and_no_value_behind(chance, deadline):
    queue, running, held, keys = JobQueue(deadline), set(), set(), list("abcdefgh")

    def add():
        steps = [key for key in keys[:4] if key in queue]
        new = [key for key in chance.sample(keys, 3) if key not in queue]
        for key in sorted(new):
            needs = tuple(step for step in steps if step < key and chance.random() < 0.5)
            options = {"after": (chance.choice(keys),), "priority": chance.randrange(3)}
            options["failure_group"] = chance.choice([None, "g"])
            queue.add([Job(key, print, needs, chance.choice("xyz"), gather=key > "d", **options)])
            steps += [key] * (key <= "d")

    def take():
        if (job := queue.take(2)) is not None:
            assert job.key not in running
            assert held.issuperset(job.needs)
            running.add(job.key)

    def end():
        for key in sorted(running)[:1]:
            outcome = chance.choice([Failed(key, OSError()), *[Done(key, 0, 0, 1, "")] * 3])
            queue.settle(outcome)
            held.update([key] * (isinstance(outcome, Done) and key <= "d"))

    def cancel():
        queue.cancel([chance.choice(keys)])

    def prioritize():
        queue.prioritize({chance.choice(keys): chance.randrange(3)})

    changes = chance.choices([add, add, take, take, end, cancel, prioritize], k=30)
    for change in [*changes, *[take, end] * len(keys)]:
        change()
        running.difference_update(queue.closed())
        for key in queue.spent():
            held.remove(key)
        assert queue.unstarted == len(queue) - len(running)
    assert not (queue or held or queue.has_ready)


def test_a_job_is_preferred_whose_value_is_near():
    jobs = [*stack_jobs("step", gather=False)[:3], *stack_jobs("user", "step")[:3]]
    queue = JobQueue()
    queue.add(jobs)
    for job in [queue.take(9) for _ in range(3)]:
        queue.settle(Done(job.key, None, 0, 1, ""))
    assert queue.take(9, near=lambda job: "step-fold-1" in job.needs).key == "user-fold-1"


@settings(max_examples=50, deadline=None, derandomize=True)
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
