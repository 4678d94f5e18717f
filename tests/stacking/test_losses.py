"""`on_error` and `time_limit`, on each kind of scheduler."""

import os
import pickle
import signal
from contextlib import suppress

import psutil
import pytest

from dstack import StackingRegressor
from tests.cluster_support import wait_until
from tests.faulty_models import Faulty, X, assert_undisturbed, begun, fit_in_background, hold, y


def test_models_that_raise_or_predict_nan_are_dropped_and_not_retried(where, tmp_path):
    models = [
        ("raises", Faulty(fault="raise", folder=tmp_path)),
        ("good", Faulty()),
        ("nan", Faulty(fault="nan")),
    ]
    stack = StackingRegressor(models, on_error="drop", **where)
    with pytest.warns(UserWarning, match="left out") as warned:
        stack.fit(X, y)
    assert len(warned) == 2
    assert isinstance(stack.errors_["raises"], ZeroDivisionError)
    assert "NaN" in str(stack.errors_["nan"])
    assert stack.named_estimators_["raises"] == "drop"
    assert len(begun(tmp_path)) <= 2
    assert_undisturbed(pickle.loads(pickle.dumps(stack)), dropped=["raises", "nan"])


@pytest.mark.parametrize(("fault", "kind"), [("raise", ZeroDivisionError), ("nan", ValueError)])
def test_by_default_the_guilty_model_is_named_in_the_error(where, fault, kind):
    stack = StackingRegressor([("good", Faulty()), ("bad", Faulty(fault=fault))], **where)
    with pytest.raises(kind, match="base model 'bad'"):
        stack.fit(X, y)


def test_losing_every_model_is_an_error():
    stack = StackingRegressor([("bad", Faulty(fault="raise"))], on_error="drop", n_jobs=1)
    with pytest.raises(ValueError, match=r"(?s)Every base model failed.*a bug in the model"):
        stack.fit(X, y)


def test_a_model_that_crashes_its_local_process_is_dropped():
    models = [("crashes", Faulty(fault="crash")), ("good", Faulty())]
    stack = StackingRegressor(models, cv=2, n_jobs=2, on_error="drop")
    with pytest.warns(UserWarning, match="'crashes' is left out.*signal 9"):
        stack.fit(X, y)
    assert_undisturbed(stack, dropped=["crashes"])


def test_killing_a_local_worker_process_changes_nothing(tmp_path):
    gate = hold(tmp_path)
    models = [("m", Faulty(folder=tmp_path))]
    fitted = fit_in_background(StackingRegressor(models, n_jobs=2, scheduler="processes"))
    os.kill(wait_until(lambda: begun(tmp_path))[0], signal.SIGKILL)
    gate.unlink()
    assert_undisturbed(fitted.result())


def warm_up(scheduler):
    """Have the workers do their imports, which would otherwise use up a short limit."""
    StackingRegressor([("a", Faulty())], n_jobs=2, scheduler=scheduler or "processes").fit(X, y)


def fit_in_growing_time(stack, complete=lambda stack: True):
    """Fit under the first limit that this machine, however busy, needs for the quick models."""
    for limit in (3, 9, 27):
        with suppress(TimeoutError):
            if complete(stack.set_params(time_limit=limit).fit(X, y)):
                return stack
    return stack.set_params(time_limit=81).fit(X, y)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["processes", "cluster"])
def test_at_the_time_limit_the_stack_goes_on_with_the_complete_models(place, tmp_path, request):
    scheduler = request.getfixturevalue("cluster_address") if place == "cluster" else None
    warm_up(scheduler)
    gate = hold(tmp_path)
    models = [("endless", Faulty(folder=tmp_path)), ("a", Faulty()), ("b", Faulty(9))]
    stack = StackingRegressor(models, cv=2, n_jobs=2, scheduler=scheduler)
    try:
        with pytest.warns(UserWarning, match="'endless' is left out.*time_limit"):
            fit_in_growing_time(stack, lambda stack: len(stack.errors_) == 1 and begun(tmp_path))
        assert begun(tmp_path)
        wait_until(lambda: not any(map(psutil.pid_exists, begun(tmp_path))))
    finally:
        gate.unlink()
    assert isinstance(stack.errors_["endless"], TimeoutError)
    assert_undisturbed(stack, dropped=["endless"])


def test_no_complete_model_is_a_timeout_error(where):
    stack = StackingRegressor([("slow", Faulty(seconds=0.4))], time_limit=0.3, **where)
    with pytest.raises(TimeoutError, match="No base model was complete"):
        stack.fit(X, y)


@pytest.mark.slow
def test_endless_models_at_the_head_of_the_list_do_not_starve_the_rest(tmp_path):
    warm_up(None)
    gate = hold(tmp_path)
    models = [(name, Faulty(folder=tmp_path)) for name in ("endless", "also")] + [("a", Faulty())]
    try:
        with pytest.warns(UserWarning, match="left out.*time_limit"):
            stack = fit_in_growing_time(StackingRegressor(models, cv=2, n_jobs=2))
    finally:
        gate.unlink()
    assert_undisturbed(stack, dropped=["endless", "also"])


@pytest.mark.slow
def test_a_second_layer_keeps_the_time_limit_too(tmp_path):
    gate = hold(tmp_path)
    second = StackingRegressor([("endless", Faulty(folder=tmp_path)), ("b", Faulty())], cv=2)
    try:
        with pytest.warns(UserWarning, match="'endless' is left out.*time_limit"):
            stack = fit_in_growing_time(
                StackingRegressor([("a", Faulty())], second, cv=2, n_jobs=2)
            )
    finally:
        gate.unlink()
    assert list(stack.final_estimator_.errors_) == ["endless"]
    assert stack.final_estimator_.time_limit is None
