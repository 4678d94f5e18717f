"""The budget's policy, on a simulated clock: no process runs, and no test waits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstack.auto.budget import PATIENCE, Budget
from dstack.auto.own_time import OwnModel, OwnTime
from dstack.engine.job import Done
from dstack.plan.build import job_key
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.stacking.fit.costs import Estimate
from dstack.stacking.fit.policy import Policy, Underway
from dstack.stacking.fit.results import Results

FOLDS = [(np.array([(i + 1) % 5]), np.array([i])) for i in range(5)]


class Simulation:
    """Runs a policy on models named 0, 1, ... whose fits take the given seconds.

    `failing` holds models, or (model, fold) pairs.
    """

    def __init__(
        self,
        seconds,
        budget,
        slots=2,
        *,
        guesses=None,
        useless=(),
        failing=(),
        deadline=None,
        **more,
    ):
        self.models = [Model(str(i), None, "predict") for i in range(len(seconds))]
        self.training = Training.of(FOLDS, 40_000, refit=False)
        estimates = {str(i): Estimate(s, str(i)) for i, s in enumerate(guesses or seconds) if s}

        def useful(training, models, folds, results, tolerance):
            return [m for m in models if int(m.name) not in useless] or models[:1]

        rule = Budget(self.models, self.training, useful, end=budget, **more)
        options = {"deadline": deadline, "drop_failed": True, "estimates": estimates}
        policy = Policy(self.models, [self.training], selector=rule, **options)
        self.policy, self.results, self.now = policy, Results(), 0.0
        wanted, began, self.taken_back = {}, {}, set()
        while True:
            running = {job_key(*p): Underway(frozenset([p[0].name]), t) for p, t in began.items()}
            decision = policy.decide(self.results, self.now, running, slots)
            wanted = wanted if decision.wanted is None else decision.wanted
            if not wanted:
                return
            self.taken_back |= {int(pair[0].name) for pair in began if pair not in wanted}
            began = {pair: since for pair, since in began.items() if pair in wanted}
            waiting = sorted((p for p in wanted if p not in began), key=lambda p: -wanted[p])
            began |= dict.fromkeys(waiting[: slots - len(began)], self.now)
            ends = {pair: since + seconds[int(pair[0].name)] for pair, since in began.items()}
            self.now = min(decision.next_time, *ends.values())
            for pair in [pair for pair, end in ends.items() if end <= self.now]:
                took = self.now - began.pop(pair)
                if {int(pair[0].name), (int(pair[0].name), pair[1].fold)} & set(failing):
                    self.results.failures[pair] = ValueError("broken")
                else:
                    self.results.done[pair] = Done(job_key(*pair), None, 0, took, "")
                    policy.costs.observe(pair[0].name, 1, took, 1)

    @property
    def stacked(self):
        return [int(model.name) for model in self.policy.standings[self.training].models]

    def fits(self, model):
        return sum(each.name == str(model) for each, _ in self.results.done)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.floats(0.05, 30), st.floats(0.2, 5)), max_size=12),
    st.floats(3, 60),
    st.sampled_from([1, 2, 8, 64]),
)
def test_the_budget_is_kept_however_wrong_the_estimates_are(models, budget, slots):
    models = [(0.2, 1), *models]
    seconds, guesses = [s for s, _ in models], [s * error for s, error in models]
    run = Simulation(seconds, budget, slots, guesses=guesses, level2=lambda models: 1.0)
    assert run.now <= budget - 1 + 1e-9
    assert run.stacked
    assert all(run.fits(model) == 5 for model in run.stacked)


def test_a_budget_too_small_for_any_model_ends_with_the_quickest():
    run = Simulation([4, 1, 9], budget=0.5, slots=1)
    assert (run.stacked, run.now) == ([1], 5)


def test_time_limit_ends_the_fit_even_with_no_model():
    run = Simulation([4, 9], budget=1, deadline=2)
    assert (run.stacked, run.now) == ([], 2)
    assert isinstance(run.policy.errors["0"], TimeoutError)


def test_a_model_that_adds_nothing_runs_one_fold():
    run = Simulation([1] * 4, budget=100, slots=1, useless=[2])
    assert run.stacked == [0, 1, 3]
    assert run.fits(2) == 1


def test_a_model_with_no_time_to_end_is_passed_over_for_later_ones():
    run = Simulation([1, 50, 1], budget=20)
    assert run.stacked == [0, 2]
    assert run.fits(1) == 0


def test_it_ends_early_when_gains_stop_but_still_tries_the_users_model():
    guesses = [1] * 39 + [None]
    run = Simulation([1] * 40, 1000, slots=1, guesses=guesses, useless=range(1, 39))
    assert run.stacked == [0, 39]
    # The user's model comes last here, and its gain renews the patience once.
    assert sum(run.fits(model) for model in range(1, 39)) == 2 * PATIENCE


@pytest.mark.parametrize(("less", "more"), [((30, 2), (60, 2)), ((30, 2), (30, 8))])
def test_more_time_or_more_workers_reach_more_of_the_list(less, more):
    few, many = (Simulation([2] * 30, *each).stacked for each in (less, more))
    assert set(few) < set(many)


def test_a_failing_model_is_dropped():
    run = Simulation([1, 1], budget=20, failing=[0])
    assert run.stacked == [1]
    assert list(run.policy.errors) == ["0"]


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_a_model_that_lost_to_one_that_then_fails_comes_back(slots):
    run = Simulation([2, 0.1], budget=50, slots=slots, useless=[1], failing=[(0, 4)])
    assert run.stacked == [1]


def test_time_limit_is_blamed_although_the_first_model_failed():
    run = Simulation([0.1, 9], budget=1, deadline=2, failing=[0])
    assert run.policy.late
    assert isinstance(run.policy.errors["1"], TimeoutError)


@pytest.mark.parametrize("budget", range(14, 26))
def test_a_model_on_trial_takes_no_worker_from_one_that_has_proved_useful(budget):
    run = Simulation([0.2, 100, 3], budget, guesses=[0.2, 1, 3])
    assert run.stacked == [0, 2] and run.taken_back <= {1}


def with_own_model(seconds_per_fit, slots, portfolio=(1,) * 30):
    """Simulate 100 s. Model 0 is the user's, 1 to 3 its copies, and the time goes by the rows."""
    own = OwnModel({}, None)

    class Sampled(OwnTime):
        def review(self, moment, end, on_trial, live):
            if not own.rows:
                own.rows, own.current = {live[i]: 6400 // 4**i for i in range(4)}, live[0]
            super().review(moment, end, on_trial, live)

    seconds = [*(seconds_per_fit / 4**i for i in range(4)), *portfolio]
    return Simulation(seconds, 100, slots, guesses=[0] * 4 + [*portfolio], own=Sampled([own], 5))


@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize("seconds", [0.1, 9, 19, 60, 300, 10_000])
def test_the_users_model_leaves_the_portfolio_half_of_the_time(seconds, slots):
    run = with_own_model(seconds, slots)
    assert run.now <= 100
    assert sum(model < 4 for model in run.stacked) <= 1
    assert sum(model >= 4 for model in run.stacked) >= min(30, 9 * slots)


@pytest.mark.parametrize(("seconds", "stacked"), [(9, [0]), (19, [1]), (60, [2]), (10_000, [])])
def test_the_users_model_learns_from_as_many_rows_as_its_share_allows(seconds, stacked):
    assert [model for model in with_own_model(seconds, 1).stacked if model < 4] == stacked


def test_the_users_model_gets_the_time_that_the_portfolio_does_not_need():
    assert with_own_model(17, 1, portfolio=[1]).stacked == [0, 4]


def test_the_smallest_sample_is_completed_if_there_is_no_other_model():
    assert with_own_model(10_000, 1, portfolio=[]).stacked == [3]
