"""The queue's bookkeeping, with no process and no clock."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from dstack.engine.job import Done, Failed, Job
from dstack.engine.job_queue import JobQueue
from dstack.engine.order import Order, Room
from dstack.stacking.fit.costs import Costs
from dstack.stacking.fit.schedule import Schedule
from tests.simulation import play, stack_jobs


def next_job(queue, cores, **options):
    running = queue.take(Room(cores, {"": 1}, 1), 0.0, **options)
    return running and running.job


def taken(queue):
    return [job.key for job in iter(lambda: next_job(queue, 99), None)]


def test_priority_comes_before_length_and_a_producer_has_the_best_of_its_users():
    queue = JobQueue(Order())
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
    queue = JobQueue(Order())
    queue.add(Job(str(i), print, (str(i - 1),), "chain", gather=False) for i in range(3000))
    assert len(queue.settle(Failed(next_job(queue, 1).key, OSError()))) == 3000


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.randoms(use_true_random=True), st.builds(Order) | st.builds(lambda: Schedule(Costs(), 1e6))
)
def test_any_sequence_of_changes_leaves_no_job_and_no_value_behind(chance, order):
    queue, running, held, keys = JobQueue(order), set(), set(), list("abcdefgh")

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
        if (job := next_job(queue, 2)) is not None:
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
    queue = JobQueue(Order())
    queue.add(jobs)
    for job in [next_job(queue, 9) for _ in range(3)]:
        queue.settle(Done(job.key, None, 0, 1, ""))
    assert next_job(queue, 9, near=lambda job: "step-fold-1" in job.needs).key == "user-fold-1"


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 9), st.sampled_from([math.inf, 1e6]))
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
