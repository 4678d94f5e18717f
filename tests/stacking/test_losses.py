"""`on_error` and `time_limit`, on each kind of scheduler."""

import pickle

import psutil
import pytest

from dstack import StackingRegressor
from tests.clock import LIMIT, skip_waits
from tests.cluster_support import wait_until
from tests.faulty_models import (
    KILLED,
    Faulty,
    X,
    assert_undisturbed,
    begun,
    fit_in_background,
    hold,
    y,
)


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
    # Other folds may have begun before the failure was known, but none twice.
    folds = list(filter(None, (trace.read_text() for trace in tmp_path.glob("began-*"))))
    assert 1 <= len(folds) == len(set(folds)) <= (1 if where == {"n_jobs": 1} else 6)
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


@pytest.mark.slow
def test_a_model_that_crashes_its_local_process_is_dropped():
    models = [("crashes", Faulty(fault="crash")), ("good", Faulty())]
    stack = StackingRegressor(models, cv=2, n_jobs=2, on_error="drop")
    with pytest.warns(UserWarning, match=f"'crashes' is left out.*{KILLED}"):
        stack.fit(X, y)
    assert_undisturbed(stack, dropped=["crashes"])


@pytest.mark.slow
def test_killing_a_local_worker_process_changes_nothing(tmp_path):
    gate = hold(tmp_path)
    models = [("m", Faulty(folder=tmp_path))]
    fitted = fit_in_background(StackingRegressor(models, n_jobs=2, scheduler="processes"))
    psutil.Process(wait_until(lambda: begun(tmp_path))[0]).kill()
    gate.unlink()
    assert_undisturbed(fitted.result())


@pytest.fixture
def endless(tmp_path, monkeypatch):
    """A model whose fits never end. Time passes only while they hold both workers."""
    gate = hold(tmp_path)
    skip_waits(monkeypatch, lambda key: "endless" in key, lambda: len(running(tmp_path)) >= 2)
    yield Faulty(folder=tmp_path)
    gate.unlink()


def running(folder):
    return list(filter(psutil.pid_exists, begun(folder)))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["processes", "cluster"], indirect=True)
def test_endless_models_at_the_head_of_the_list_starve_no_other_and_are_ended(where, endless):
    models = [("endless", endless), ("also endless", endless), ("a", Faulty()), ("b", Faulty(9))]
    # With no scheduler named, it is the limit that puts the fits in processes.
    options = {"n_jobs": 2} if where["scheduler"] == "processes" else where
    stack = StackingRegressor(models, cv=2, time_limit=LIMIT, **options)
    with pytest.warns(UserWarning, match="endless' is left out.*time_limit"):
        stack.fit(X, y)
    assert isinstance(stack.errors_["endless"], TimeoutError)
    assert_undisturbed(stack, dropped=["endless", "also endless"])
    wait_until(lambda: not running(endless.folder))
    # The workers are free for the next fit.
    assert_undisturbed(StackingRegressor(models[2:], cv=2, **options).fit(X, y))


def test_no_complete_model_is_a_timeout_error(where):
    stack = StackingRegressor([("slow", Faulty(seconds=0.2))], time_limit=0.1, **where)
    with pytest.raises(TimeoutError, match="No base model was complete"):
        stack.fit(X, y)


@pytest.mark.slow
def test_a_second_layer_keeps_the_time_limit_too(endless):
    second = StackingRegressor([("b", Faulty()), ("endless", endless)], cv=2)
    stack = StackingRegressor([("a", Faulty())], second, cv=2, n_jobs=2, time_limit=LIMIT)
    with pytest.warns(UserWarning, match="'endless' is left out.*time_limit"):
        stack.fit(X, y)
    assert list(stack.final_estimator_.errors_) == ["endless"]
    assert stack.final_estimator_.time_limit is None
