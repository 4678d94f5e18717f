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
