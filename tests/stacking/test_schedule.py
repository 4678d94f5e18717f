"""The order and the threads that the policy gives to fits, played out on simulated cores."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.simulation import play, stack_jobs


@pytest.mark.parametrize(("models", "slots"), [(6, 2), (10, 8), (100, 64)])
def test_unequal_models_end_close_to_the_ideal_time_in_any_order(models, slots):
    for seed in range(5 if models < 100 else 1):
        shuffled = np.random.default_rng(seed).permutation(np.geomspace(0.25, 6, models))
        run = play({f"m{i}": cost for i, cost in enumerate(shuffled)}, slots)
        assert run.now <= 1.15 * max(5 * shuffled.sum() / slots, shuffled.max())


def test_each_group_is_tried_once_and_then_the_longest_jobs_go_first():
    started = play({"quick": 1, "slow": 9}, cores=1).started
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


MANY_CORES = [
    [(16, 0.02), (0.1, 1)],
    [(16, 0.06), (3, 0.1), (2, 0.1)],
    [(12, 0.02), (4, 0.02), (3, 0.1), (3, 0.1), (0.2, 1)],
]


def play_threaded(models, cores, **options):
    """Play models given as (seconds on one thread, serial share)."""
    costs, serial = ({f"m{i}": model[k] for i, model in enumerate(models)} for k in (0, 1))
    return play(costs, cores, serial=serial, **options)


def in_turn_on_all_cores(models, cores):
    return sum(5 * work * (serial + (1 - serial) / cores) for work, serial in models)


@pytest.mark.parametrize("cores", [8, 16, 18, 64])
@pytest.mark.parametrize("models", MANY_CORES)
def test_threads_by_cost_match_the_better_of_one_thread_each_and_all_threads_in_turn(models, cores):
    one_thread_each = max(5 * sum(work for work, _ in models) / cores, models[0][0])
    seconds = play_threaded(models, cores).now
    assert seconds < 1.1 * min(one_thread_each, in_turn_on_all_cores(models, cores))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.floats(0.5, 20), st.sampled_from([0.02, 0.1, 0.4, 1])), min_size=1, max_size=6
    ),
    st.sampled_from([2, 3, 8, 16, 64]),
    st.integers(1, 3),
)
def test_any_models_end_within_the_workers_threads_and_not_much_later_than_in_turn(
    models, cores, workers
):
    # `play` asserts that no job gets more threads than its worker has free.
    run = play_threaded(models, cores, workers=workers)
    assert len(run.complete) == len(models)
    assert run.now <= 1.15 * in_turn_on_all_cores(models, cores)


def test_a_long_fit_gets_threads_on_a_clusters_workers():
    run = play_threaded(MANY_CORES[0], 8, workers=4)
    assert min(threads for key, threads in run.threads.items() if "m0" in key) >= 4
    assert run.now < 16 / 2


def test_models_that_cannot_use_threads_leave_the_cores_to_each_others_fits():
    run = play({"a": 10, "b": 10, "c": 10}, 18)
    assert (run.now, set(run.threads.values())) == (10, {1})


def test_a_model_that_says_it_can_use_threads_and_does_not_gets_one_from_then_on():
    run = play_threaded([(4, 1), (5, 1)], 4)
    assert [run.threads[key] for key in run.started if "m0" in key][:4] == [2, 1, 1, 1]


def test_a_model_gets_no_more_threads_than_it_asks_for():
    run = play_threaded(MANY_CORES[0], 64, threads={"m0": 3})
    assert {threads for key, threads in run.threads.items() if "m0" in key} == {3}


def test_with_far_more_fits_than_cores_all_but_the_last_get_one_thread():
    run = play_threaded([(4, 0.1)] * 12, 4)
    assert {run.threads[key] for key in run.started[:-4]} == {1}


def test_fits_that_would_not_fit_in_memory_together_run_fewer_at_once_on_more_threads():
    run = play_threaded([(16, 0.02)], 32, memory=10e9, needs={"m0": 4e9})
    assert run.most_at_once == 2
    assert min(run.threads[key] for key in run.started[1:]) >= 16
    assert play_threaded([(16, 0.02)], 32, memory=1e9, needs={"m0": 4e9}).most_at_once == 1
