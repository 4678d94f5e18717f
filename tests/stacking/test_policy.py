"""The policy's decisions, with no process and no clock."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from dstack.engine.job import Done
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Training
from dstack.stacking.fit.outcome import report
from dstack.stacking.fit.policy import Policy, Underway
from dstack.stacking.fit.race import Race
from dstack.stacking.fit.results import Results

N = 900
rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, N))
y = A + B + rng.normal(scale=0.3, size=N)
PREDICTIONS = {"a": A, "b": B, "noisy a": A + rng.normal(scale=3, size=N), "noise": A[::-1]}
TRAINING = Training.of(list(KFold(3).split(y)), N, refit=True)
MODELS = {name: Model(name, Ridge(), "predict") for name in PREDICTIONS}
FOLDS = TRAINING.splits


def policy_of(*names, race=False, **options):
    if race:
        options["selector"] = Race(Target(y, None), "squared", pooled=True)
    return Policy([MODELS[name] for name in names or MODELS], [TRAINING], **options)


def finish(results, pairs):
    for model, split in pairs:
        columns = None if split.test is None else PREDICTIONS[model.name][split.test, None]
        results.done[model, split] = Done("", {"columns": columns}, 0, 1, "")
    return results


def wanted(policy, results, now=0):
    return policy.decide(results, now, {}, 2).wanted


def names(pairs):
    return {model.name for model, _ in pairs}


def kept(policy):
    return [model.name for model in policy.standings[TRAINING].models]


def test_every_fit_is_wanted_at_once_and_nothing_changes_until_the_last_has_ended():
    policy, results = policy_of("a", "b"), Results()
    pairs = list(wanted(policy, results))
    assert len(pairs) == 8
    assert wanted(policy, finish(results, pairs[:7])) is None
    assert wanted(policy, finish(results, pairs[7:])) == {}


def test_a_failure_is_raised_or_ends_its_models_other_fits():
    results = Results()
    results.failures[MODELS["a"], FOLDS[1]] = OSError("no")
    with pytest.raises(OSError, match="no"):
        wanted(policy_of("a", "b"), results)
    policy = policy_of("a", "b", drop_failed=True)
    assert names(wanted(policy, results)) == {"b"}
    assert list(policy.errors) == ["a"]


def test_at_the_deadline_incomplete_models_are_dropped():
    policy, results = policy_of("a", "b", deadline=10), Results()
    decision = policy.decide(results, 0, {}, 2)
    assert decision.next_time == 10
    assert wanted(policy, finish(results, list(decision.wanted)[:7]), now=10) == {}
    assert kept(policy) == ["a"]
    assert isinstance(policy.errors["b"], TimeoutError)


def test_a_job_gives_way_after_half_its_models_share_but_only_to_a_model_that_waits():
    policy, results = policy_of("a", "b", "noise", deadline=12), Results()
    pairs = wanted(policy, results)
    running = {name: Underway(frozenset([name]), 0) for name in ("a", "b")}
    assert policy.decide(results, 3.9, running, 2)[1:] == ([], 4)
    decision = policy.decide(results, 4, running, 2)
    assert decision.interrupt == ["a", "b"]
    assert names(pair for pair, priority in decision.wanted.items() if priority >= 0) == {"noise"}

    policy, results = policy_of("a", "b", "noise", deadline=12), Results()
    wanted(policy, results)
    finish(results, [pair for pair in pairs if pair[0].name == "noise"])
    assert policy.decide(results, 9, running, 2)[1:] == ([], 12)


def test_a_model_with_one_fit_has_its_whole_share_and_shares_shrink_with_lost_time():
    bagged = Model("bagged", Ridge(), "predict", out_of_bag=True)
    policy, results = Policy([bagged, *MODELS.values()], [TRAINING], deadline=100), Results()
    policy.decide(results, 0, {}, 1)

    def next_time(name, since):
        return policy.decide(
            results, since, {"job": Underway(frozenset([name]), since)}, 1
        ).next_time

    assert [next_time("bagged", 0), next_time("a", 0), next_time("a", 50)] == [20, 10, 55]


def test_a_job_that_holds_every_worker_uses_its_share_that_much_sooner():
    policy = policy_of("a", "b", deadline=100)
    policy.decide(Results(), 0, {}, 4)
    jobs = [{"job": Underway(frozenset("a"), 0, exclusive)} for exclusive in (False, True)]
    assert [policy.decide(Results(), 0, job, 4).next_time for job in jobs] == [100, 25]


def test_a_race_needs_one_round_at_a_time_and_lets_spare_workers_run_ahead():
    policy, results = policy_of(race=True), Results()
    first = wanted(policy, results)
    assert [first[MODELS["a"], split] for split in (*FOLDS, TRAINING.whole)] == [0, -1, -2, -3]
    second = wanted(policy, finish(results, [pair for pair in first if first[pair] == 0]))
    assert names(second) == {"a", "b"}
    assert second[MODELS["a"], FOLDS[1]] == 0


def test_near_the_first_rounds_end_spare_workers_turn_to_the_models_that_look_useful():
    policy, results = policy_of(race=True), Results()
    wanted(policy, results)
    finish(results, [(MODELS[name], FOLDS[0]) for name in ("a", "noise")])
    now = wanted(policy, results)
    assert now[MODELS["b"], FOLDS[0]] == 0
    assert 0 > now[MODELS["a"], TRAINING.whole] > now[MODELS["noise"], FOLDS[1]]
    assert kept(policy) == list(MODELS)


def test_the_failure_of_a_fit_that_ran_ahead_is_not_consulted():
    policy, results = policy_of(race=True), Results()
    results.failures[MODELS["noise"], FOLDS[2]] = OSError()
    finish(results, wanted(policy, results))
    assert wanted(policy, results) == {}
    assert (kept(policy), policy.errors) == (["a", "b"], {})


def test_a_model_comes_back_when_the_one_that_retired_it_fails():
    policy, results = policy_of(race=True, drop_failed=True), Results()
    finish(results, [(model, FOLDS[0]) for model in MODELS.values()])
    assert "noisy a" not in names(wanted(policy, results))
    results.failures[MODELS["a"], FOLDS[1]] = OSError()
    assert {"noisy a", "b"} <= names(wanted(policy, results))


def test_under_a_deadline_a_retired_model_is_the_fallback_until_another_is_complete():
    policy, results = policy_of("a", "noisy a", race=True, deadline=10), Results()
    finish(results, [(model, FOLDS[0]) for model in MODELS.values()])
    finish(results, [pair for pair in wanted(policy, results) if pair[0].name == "noisy a"])
    assert kept(policy) == ["a"]
    assert wanted(policy, results, now=10) == {}
    assert (kept(policy), list(policy.errors)) == (["noisy a"], ["a"])


def test_a_model_that_was_retired_in_time_is_not_called_late():
    policy, results = policy_of(race=True, deadline=10), Results()
    finish(results, [pair for pair in policy.pairs if pair[0].name == "b" or pair[1] is FOLDS[0]])
    wanted(policy, results)
    wanted(policy, results, now=10)
    assert (kept(policy), list(policy.errors)) == (["b"], ["a"])
    assert {model.name for model in policy.standings[TRAINING].retired} == {"noisy a", "noise"}


def test_a_retired_model_is_late_if_a_fit_that_is_needed_regardless_is_unfinished():
    also = [(MODELS["noisy a"], TRAINING.whole)]
    policy, results = policy_of("a", "noisy a", race=True, deadline=10, also=also), Results()
    finish(results, [pair for pair in policy.pairs if pair[0].name == "a" or pair[1] is FOLDS[0]])
    assert list(wanted(policy, results)) == also
    assert wanted(policy, results, now=10) == {}
    assert (kept(policy), list(policy.errors)) == (["a"], ["noisy a"])


def test_a_models_own_timeout_is_not_taken_for_the_time_limit():
    policy, results = policy_of("a", drop_failed=True), Results()
    results.failures[MODELS["a"], FOLDS[0]] = TimeoutError("The database did not answer.")
    wanted(policy, results)
    with pytest.raises(ValueError, match="Every base model failed"):
        report(policy, results)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.sets(st.integers(0, 15), max_size=2))
def test_the_outcome_does_not_depend_on_the_order_in_which_fits_end(random, failing):
    def play(choose):
        policy, results = policy_of(race=True, drop_failed=True), Results()
        doomed, todo = {policy.pairs[i] for i in failing}, {}
        while True:
            decision = policy.decide(results, 0, {}, 2)
            assert decision.next_time == math.inf
            todo = todo if decision.wanted is None else decision.wanted
            if not todo:
                return kept(policy), sorted(policy.errors), set(policy.needed)
            del todo[pair := choose(todo)]
            results.failures.update({pair: OSError()}) if pair in doomed else finish(
                results, [pair]
            )

    assert play(lambda todo: random.choice(list(todo))) == play(
        lambda todo: max(todo, key=todo.get)
    )
