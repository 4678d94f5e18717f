"""Stacks with distributed boosters. These open ports, so they run in a network namespace.

`test_boosters` starts `serve` there, and names one case after another. They share one cluster.
"""

import gc
import inspect
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import xgboost
from lightgbm import DaskLGBMClassifier, DaskLGBMRegressor, LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import ShuffleSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier
from xgboost.dask import DaskXGBClassifier, DaskXGBRegressor

import dstack
from dstack import StackingClassifier, StackingRegressor, Subsample
from dstack.engine.base import Run
from dstack.stacking.fit.level1 import _Fits
from tests.cluster_support import Cluster, wait_until
from tests.partitioned.support import NUMBERS, Gate, divided, table

CASES, ENDED = {}, "The case has "
FRAME = table(1200)
BOUNDS = (0, 300, 300, 500, 900, None)
LAZY = divided(FRAME, BOUNDS)
LIGHT = {"n_estimators": 15, "num_leaves": 8, "learning_rate": 0.3, "verbose": -1}
XGB = {"n_estimators": 15, "max_depth": 3}
ROOMY = ("--memory-limit", "4GB")


def case(function):
    """List a case. One that takes `library` is listed for each."""
    if "library" not in inspect.signature(function).parameters:
        CASES[function.__name__] = function
        return
    for library in ("lightgbm", "xgboost"):
        CASES[f"{function.__name__}-{library}"] = partial(function, library=library)


def serve():
    """Run the case that each line of the input names, and print how it ended."""
    assert not [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
    Cluster.imports += (__name__, "dstack.partitioned.boosters.fit")
    with Cluster(workers=2, forked=True, options=ROOMY) as own:
        for line in sys.stdin:
            function, outcome = CASES[line.strip()], "passed"
            for _ in range(2 - len(own.client.nthreads())):
                own.add_worker(*ROOMY)
            own.wait_for_workers(2)
            with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
                offered = {"own": own, "monkeypatch": patch, "tmp_path": Path(folder)}
                wanted = offered.keys() & inspect.signature(function).parameters
                try:
                    function(**{name: offered[name] for name in wanted})
                except (Exception, pytest.fail.Exception):
                    traceback.print_exc()
                    outcome = "failed"
            print(f"\n{ENDED}{outcome}", flush=True)


def stack_of(kind, own, models, **options):
    return kind(models, **{"cv": 2, "scheduler": own.address, "random_state": 0, **options})


def assert_left_free(own):
    """No task is left, and every thread can run a plain LightGBM fit."""
    wait_until(lambda: not own.tasks())
    model, X, y = LGBMRegressor(**LIGHT), FRAME[NUMBERS], FRAME["value"]
    for worker in own.client.nthreads():
        assert own.client.submit(model.fit, X, y, workers=[worker], pure=False).result(60).fitted_


@case
def boosters_mix_with_other_models_and_leave_local_ones(own, tmp_path):
    # Sorted by class, with categories that differ by partition and say most about the label.
    frame = FRAME.assign(town=FRAME["label"].where(FRAME["row"] % 5 > 0, "elsewhere") + "-town")
    frame = frame.sort_values("label")
    lazy = divided(frame, BOUNDS).astype({"town": "category"})
    if xgboost.__version__.startswith("3.0."):
        lazy = lazy.categorize("town")
    X, rows = lazy[["a", "b", "town"]], frame[["a", "b", "town"]].astype({"town": "category"})
    numbers = make_column_transformer(("passthrough", ["a", "b"]))

    def models(light, xgb):
        return [
            ("light", light(class_weight="balanced", **LIGHT)),
            ("xgb", xgb(enable_categorical=True, **XGB)),
            ("sample", Subsample(make_pipeline(numbers, GaussianNB()), 200)),
            ("plain", make_pipeline(numbers, GaussianNB())),
        ]

    ours = stack_of(StackingClassifier, own, models(DaskLGBMClassifier, DaskXGBClassifier))
    ours.set_params(memory=tmp_path).fit(X, lazy["label"], sample_weight=lazy["weight"])
    theirs = StackingClassifier(models(LGBMClassifier, XGBClassifier), cv=2, n_jobs=1)
    theirs.fit(rows, frame["label"], sample_weight=frame["weight"])
    assert [type(each) for each in ours.estimators_[:2]] == [LGBMClassifier, XGBClassifier]
    assert np.abs(ours.oof_ - theirs.oof_)[:, :6].mean() < 0.02
    dstack.save(ours, tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(dstack.load(tmp_path / "model")))
    assert (loaded.predict(rows) == theirs.predict(rows)).mean() > 0.95
    again = clone(ours).fit(X, lazy["label"], sample_weight=lazy["weight"])
    assert all(fit.cached for fit in again.fits_)
    assert_left_free(own)


class Spy(DaskLGBMRegressor):
    """Records the groups of every fit's rows, which are in the first column of X."""

    fits = []  # noqa: RUF012

    def fit(self, X, y, sample_weight=None, **options):
        assert isinstance(X, da.Array) and X.npartitions == 2
        rows, weights = dask.compute(X, sample_weight)
        np.testing.assert_array_equal(rows[:, 1], weights)
        Spy.fits.append(rows[:, 0])
        return super().fit(X, y, sample_weight=sample_weight, **options)


@case
def each_fit_gets_its_own_rows_lazily_and_in_memory_rows_work_too(own):
    X = FRAME[["group", "weight", *NUMBERS]].to_numpy()
    stack = stack_of(
        StackingRegressor, own, [("spy", Spy(**LIGHT))], max_meta_rows=300, refit=False
    )
    stack.fit(X, FRAME["value"], groups=FRAME["group"], sample_weight=FRAME["weight"])
    first, second = Spy.fits
    assert len(first) + len(second) == len(X) and set(first).isdisjoint(second)
    assert len(stack.oof_) == 300 and stack.score(X, FRAME["value"]) > 0.8


@case
def a_pipeline_and_classes_that_a_fold_or_a_worker_lacks(own):
    label = np.where(FRAME["row"] == 7, "once", FRAME["label"])
    lazy = divided(FRAME.assign(label=label, text=FRAME["label"]), BOUNDS)
    encode = make_column_transformer((OneHotEncoder(), ["text"]), sparse_threshold=1)
    models = [("light", make_pipeline(encode, DaskLGBMClassifier(**LIGHT)))]
    models += [("xgb", make_pipeline(encode, DaskXGBClassifier(**XGB)))]
    with warnings.catch_warnings(action="ignore"):
        stack = stack_of(StackingClassifier, own, models, refit=False)
        stack.fit(lazy[["text"]], lazy["label"])
    assert stack.classes_.tolist() == ["maybe", "no", "once", "yes"]
    for columns in np.split(stack.oof_, 2, axis=1):
        assert columns[7, 2] == 0
        assert (stack.classes_[columns.argmax(axis=1)] == FRAME["label"]).all()


@case
def a_race_retires_a_booster_and_the_other_repeats_and_predicts_on_workers(own, monkeypatch):
    monkeypatch.setattr("lightgbm.Booster.predict", None)  # in the client only
    useless = DaskLGBMRegressor(n_estimators=1, learning_rate=1e-6, verbose=-1)
    models = [("light", DaskLGBMRegressor(subsample=0.5, subsample_freq=1, **LIGHT))]
    alone = stack_of(StackingRegressor, own, models, final_estimator="pool", refit=False)
    race = clone(alone).set_params(estimators=[*models, ("useless", useless)], shortcuts=True)
    for stack in (alone, race):
        stack.fit(LAZY[NUMBERS], LAZY["value"])
    np.testing.assert_allclose(race.oof_, alone.oof_, rtol=1e-6)
    assert race.shortcuts_ == {"useless": "retired after 1 of 2 folds"}


@case
def a_worker_with_no_rows_of_a_fold_and_nested_evaluation(own):
    first = min(own.client.nthreads())
    held = own.client.persist(divided(FRAME[:270], (0, 90, None)), workers=[first])
    stack = stack_of(StackingRegressor, own, [("light", DaskLGBMRegressor(**LIGHT))])
    stack.set_params(cv=ShuffleSplit(1, test_size=0.3, random_state=0))
    ours = dstack.evaluate(stack, held[NUMBERS], held["value"], scoring="r2")
    stack.set_params(light=LGBMRegressor(**LIGHT), scheduler=None, n_jobs=1)
    theirs = dstack.evaluate(stack, FRAME[NUMBERS][:270], FRAME["value"][:270], scoring="r2")
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=0.03)
    own.client.cancel(held)


@case
def an_objective_that_the_workers_have_otherwise_is_named(own, monkeypatch):
    monkeypatch.setattr("tests.partitioned.support.CRAWL_SECONDS", 0.0)
    stack = stack_of(StackingRegressor, own, [("m", endless("lightgbm", Gate(own.folder, 2)))])
    with pytest.raises(RuntimeError, match=r"'m'.*uses 'tests.partitioned.support'"):
        stack.fit(LAZY[NUMBERS], LAZY["value"])


@case
def a_booster_that_raises_is_named_or_dropped(own):
    models = [("bad", DaskLGBMRegressor(num_leaves=-3)), ("ridge", Ridge())]
    with pytest.warns(UserWarning, match="'bad' is left out"):
        stack = stack_of(StackingRegressor, own, models, on_error="drop")
        stack.fit(LAZY[NUMBERS], LAZY["value"])
    assert "num_leaves" in str(stack.errors_["bad"])
    assert_left_free(own)


@case
def what_a_failed_fit_leaves_on_the_workers_does_not_break_the_next(own):
    def collecting(y, predicted):
        gc.collect()
        return predicted - y, np.ones(len(y))

    bad, good = DaskLGBMRegressor(num_leaves=-3), DaskLGBMRegressor(objective=collecting)
    good.set_params(n_estimators=2, learning_rate=0.7, verbose=-1)
    own.client.run(gc.disable)
    try:
        with pytest.raises(Exception, match="num_leaves"):
            stack_of(StackingRegressor, own, [("bad", bad)]).fit(LAZY[NUMBERS], LAZY["value"])
        wait_until(lambda: not own.tasks())
        stack = stack_of(StackingRegressor, own, [("good", good)], refit=False)
        stack.fit(LAZY[NUMBERS], LAZY["value"])
    finally:
        own.client.run(gc.enable)
    assert stack.score(FRAME[NUMBERS], FRAME["value"]) > 0.5


def endless(library, gate):
    """Return a booster that is slow until the gate is opened, and says when it has begun."""
    if library == "lightgbm":
        return DaskLGBMRegressor(
            objective=lambda y, p: gate(y, p), **LIGHT | {"n_estimators": gate.rounds}
        )
    return DaskXGBRegressor(objective=gate, **XGB | {"n_estimators": gate.rounds})


@case
def an_endless_fit_gives_way_and_is_stopped_at_the_deadline(own, tmp_path, library, monkeypatch):
    gate, finish, done = Gate(tmp_path, rounds=10**6), _Fits._finish, []

    def counting(self, pair, outcome):
        done.append(pair)
        finish(self, pair, outcome)

    def clock():
        """Pass the endless model's share of the time once it is boosting, and then the deadline."""
        # The mark of its first fit is removed, so that the deadline finds it boosting again.
        if len(done) == 2 and not jumps[1:]:
            jumps.append((tmp_path / "reached").unlink(missing_ok=True))
        if gate.reached() and len(jumps) in (0, 2):
            jumps.append(None)
        return time.monotonic() + [0, 4e3, 4e3, 1e4][len(jumps)]

    jumps, wait = [], Run.wait
    monkeypatch.setattr(Run, "wait", lambda run, timeout=None: wait(run, 0.05))
    monkeypatch.setattr(_Fits, "_finish", counting)
    monkeypatch.setattr("dstack.stacking.fit.level1.time", SimpleNamespace(monotonic=clock))
    models = [("endless", endless(library, gate)), ("quick", DaskLGBMRegressor(**LIGHT))]
    stack = stack_of(StackingRegressor, own, models, time_limit=9e3, refit=False)
    with pytest.warns(UserWarning, match="'endless' is left out"):
        stack.fit(LAZY[NUMBERS], LAZY["value"])
    assert len(stack.estimators_) == 1
    assert isinstance(stack.errors_["endless"], TimeoutError)
    assert len(own.client.nthreads()) == 2
    assert_left_free(own)


@case
def a_fit_that_does_not_advance_is_given_up(own, tmp_path):
    gate = Gate(tmp_path, rounds=5, stuck=True)
    stack = stack_of(StackingRegressor, own, [("stuck", endless("lightgbm", gate))])
    with (
        dask.config.set({"dstack.booster-timeout": "1s"}),
        pytest.raises(TimeoutError, match=r"(?s)booster-timeout.*'stuck'"),
    ):
        stack.fit(LAZY[NUMBERS], LAZY["value"])
    gate.open()
    assert_left_free(own)


@case
def a_fit_that_loses_a_worker_is_made_again(own, tmp_path, library):
    gate, victim = (
        Gate(tmp_path, rounds=20, stuck=True),
        own.client.run(lambda dask_worker: dask_worker.name).popitem()[1],
    )

    def kill():
        wait_until(gate.reached)
        own.kill_worker(victim)
        own.add_worker(*ROOMY)
        gate.open()

    threading.Thread(target=kill, daemon=True).start()
    stack = stack_of(StackingRegressor, own, [("booster", endless(library, gate))], refit=False)
    stack.fit(LAZY[NUMBERS], LAZY["value"])
    assert stack.score(FRAME[NUMBERS], FRAME["value"]) > 0.8
    own.wait_for_workers(2)
    assert_left_free(own)


@case
def a_fit_that_keeps_losing_workers_ends_with_a_named_error(own, monkeypatch):
    monkeypatch.setattr("dstack.partitioned.boosters.fit.ATTEMPTS", 1)
    fatal = DaskLGBMRegressor(objective=lambda y, predicted: os._exit(1), **LIGHT)
    with pytest.raises(RuntimeError, match=r"(?s)lost a worker 1 times.*'fatal'"):
        stack_of(StackingRegressor, own, [("fatal", fatal)]).fit(LAZY[NUMBERS], LAZY["value"])
