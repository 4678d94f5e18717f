"""Combined features: each draw gives the plain loop's answer, or is refused before any fit."""

import os
import pickle
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, Normalizer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from benchmarks.tasks import logistic
from dstack import AutoStackClassifier, AutoStackRegressor, StackingClassifier, StackingRegressor
from dstack.combine import make_combiner
from dstack.scoring.metric import Metric, rarer_class
from dstack.scoring.splits import cross_fit_splits
from tests import by_hand

N = 72
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4))
SIGNAL = X @ [1, -2, 0.5, 0] + rng.normal(size=N)
GROUPS, WEIGHTS = np.arange(N) % 9, rng.uniform(0.2, 3, N)
WEIGHTS /= WEIGHTS.mean()  # as AutoStack would
TASKS = {
    "binary": np.where(SIGNAL > 0, "yes", "no"),
    "multiclass": np.array([5, 2, 9])[np.digitize(SIGNAL, [-1, 1])],
    "regression": SIGNAL,
    "several targets": np.column_stack([SIGNAL, X[:, 3]]),
}
FRAME = pd.DataFrame(X, columns=list("abcd"))
CONTAINERS = {
    "array": X,
    "sparse": sparse.csr_array(X),
    "pandas": FRAME.set_axis(range(2 * N, 0, -2)),
    "polars": pl.from_pandas(FRAME),
    "dask array": da.from_array(X, chunks=((30, 12, 30), 4)),
    "dask frame": dd.from_pandas(FRAME, npartitions=3),
}
SPLITTERS = {
    "plain": KFold(3),
    "grouped": GroupKFold(3),
    "ordered": TimeSeriesSplit(2),
    "repeated": RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    "hold-out": ShuffleSplit(1, test_size=0.5, random_state=0),
    "in-sample": "in-sample",
}
ALL = np.arange(N)


def linear(classify, strength=1.0):
    if classify:
        return logistic(strength, solver="newton-cg", tol=1e-10)
    return Ridge(strength, tol=1e-12)


def base_models(classify, shared, forest):
    tree = (DecisionTreeClassifier if classify else DecisionTreeRegressor)(
        max_depth=2, random_state=0
    )
    models = [("linear", linear(classify)), ("tree", tree)]
    if shared:
        models = [
            ("linear", make_pipeline(MaxAbsScaler(), Normalizer(), linear(classify))),
            ("strong", make_pipeline(MaxAbsScaler(), Normalizer(), linear(classify, 9))),
            ("tree", make_pipeline(MaxAbsScaler(), tree)),
        ]
    if forest:
        # With so few rows drawn, thirteen trees leave each row out of enough bags.
        kind = RandomForestClassifier if classify else RandomForestRegressor
        bag = kind(13, max_depth=2, max_samples=9, random_state=0)
        models.append(("forest", make_pipeline(MaxAbsScaler(), bag) if shared else bag))
    return [*models, ("constant", (DummyClassifier if classify else DummyRegressor)())]


def expected_answer(case, models, bagged, scoring, oof):
    """Check `oof`, and return the predictions for X. (Trees break ties otherwise if sparse.)"""
    y, cv, classify = TASKS[case.task], SPLITTERS[case.splitter], case.classify
    rows = CONTAINERS["sparse"] if case.container == "sparse" else X
    classes, weights = np.unique(y) if classify else None, WEIGHTS if case.weighted else None
    folds = [(ALL, ALL)] if cv == "in-sample" else list(cv.split(X, y, GROUPS))
    final = linear(classify)
    options = {"classes": classes, "weights": weights, "refit": case.refit, "bagged": bagged}
    matrix, features, _ = by_hand.stack(models, final, rows, y, folds, rows, **options)
    assert_allclose(oof, matrix, atol=1e-5)
    # Level 2 learns from the stack's own matrix, since rounding can change the splits of its trees.
    held = np.flatnonzero(~np.isnan(matrix[:, 0]))
    rows, y, weights = oof[held], y[held], None if weights is None else weights[held]
    if case.passthrough:
        rows, features = np.hstack([rows, X[held]]), np.hstack([features, X])
    if case.level2 == "nested":
        inner = list(KFold(2).split(rows))
        _, features, fitted = by_hand.stack(
            [("m", final)], final, rows, y, inner, features, classes=classes, weights=weights
        )
        return by_hand.columns(fitted, features, classes)
    if case.level2 != "linear":
        y_codes = np.searchsorted(classes, y) if classify else y
        # The combiners have tests of their own; here the question is what they are given.
        splits = [tuple(np.flatnonzero(np.isin(held, side)) for side in fold) for fold in folds]
        if scoring and len(folds) < 2:  # Level 2 then splits its own rows, to choose by the metric.
            splits = cross_fit_splits([] if cv == "in-sample" else [folds[0][1]], held, None, None)
        elif cv == "in-sample":
            splits = None
        default = (StackingClassifier if classify else StackingRegressor)._default_final()
        final = make_combiner(
            case.level2,
            classifier=classify,
            n_models=len(models),
            default=default,
            splits=splits,
            random_state=0,
            metric=scoring and Metric.of(scoring, classes, rarer_class(y_codes, classes)),
        )
    if classify:
        y, classes = np.searchsorted(classes, y), range(len(classes))
    fitted = by_hand.fit(final, rows, y, np.arange(len(y)), weights)
    return by_hand.columns(fitted, features, classes)


def draw_case(where, data):
    # Seeded by the scheduler too, so that each one meets other combinations.
    scheduler = [len(str(list(where))), len(str(where.get("scheduler"))[:8])]
    chance = np.random.default_rng([data.draw(st.integers(0, 2**30)), *scheduler])
    choices = {
        "task": list(TASKS),
        "container": list(CONTAINERS),
        "splitter": [*SPLITTERS, "plain", "plain"],
        "level2": ["linear", "nested", "pool", "greedy", "auto"],
        "shortcuts": [False, False, "race", "oob", True],
        "scoring": [None] * 5 + ["of values"] * 3 + ["of labels"] * 2,
    }
    switches = {"weighted": 0.5, "shared": 0.5, "refit": 0.6, "memory": 0.4, "passthrough": 0.2}
    switches |= {"resources": 0.2, "slim": 0.5, "auto": 0.25}
    case = SimpleNamespace(
        **{name: options[chance.integers(len(options))] for name, options in choices.items()},
        **{name: bool(chance.random() < share) for name, share in switches.items()},
    )
    case.classify = case.task in ("binary", "multiclass")
    if case.auto:  # AutoStack has none of these parameters, and gives pipelines the table itself.
        vars(case).update(shared=True, shortcuts=False, resources=False, passthrough=False)
        case.level2 = "auto"
    note(case)
    return case


def refusal(case, where):
    """Return a pattern for the message that refuses the case, or "" if it has a meaning."""
    named = case.level2 not in ("linear", "nested")
    reasons = {
        "passthrough": case.passthrough and (named or case.container.startswith("dask")),
        "parse": case.auto and case.container == "sparse",
        "'cv' parameter": case.auto and case.splitter == "in-sample",
        "one target|1d array": named and case.task == "several targets",
        "no folds": case.splitter == "in-sample" and not case.refit,
        "f1_macro": case.scoring == "of labels" and not case.classify,
        "GPU": case.resources and "://" in where.get("scheduler", ""),
    }
    return "|".join(reason for reason, applies in reasons.items() if applies)


def answer_of(stack, rows):
    found = stack.predict_proba(rows) if is_classifier(stack) else stack.predict(rows)
    return np.asarray(found).reshape(N, -1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@settings(
    max_examples=int(os.environ.get("DSTACK_DRAWS", 10)),
    deadline=None,
    phases=[Phase.generate],  # A draw is one seed, which cannot be made simpler.
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_every_combination_gives_the_plain_loops_answer_or_is_refused(where, data):
    case = draw_case(where, data)
    y, rows = TASKS[case.task], CONTAINERS[case.container]
    kind = StackingClassifier if case.classify else StackingRegressor
    models, final = base_models(case.classify, case.shared, case.shortcuts), linear(case.classify)
    finals = {"linear": final, "nested": kind([("m", final)], final, cv=KFold(2))}
    of_values = "neg_log_loss" if case.classify else "neg_mean_absolute_error"
    scoring = {"of values": of_values, "of labels": "f1_macro"}.get(case.scoring)
    stack = kind(
        models,
        finals.get(case.level2, case.level2),
        cv=SPLITTERS[case.splitter],
        refit=case.refit,
        passthrough=case.passthrough,
        shortcuts=case.shortcuts,
        scoring=scoring,
        resources={"tree": {"GPU": 1}} if case.resources else None,
        random_state=0,
        **where,
    )
    if case.auto:
        kind = AutoStackClassifier if case.classify else AutoStackRegressor
        same = {name: getattr(stack, name) for name in ("cv", "refit", "scoring", "random_state")}
        pipelines = [(f"own {name}", model) for name, model in models[:-1]]
        stack = kind(models=[], estimators=pipelines, **same, **where)
    keywords = {
        "sample_weight": WEIGHTS if case.weighted else None,
        "groups": GROUPS if case.splitter == "grouped" else None,
    }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "groups is ignored|Line Search|The line search")
        if reason := refusal(case, where):
            with pytest.raises((ValueError, TypeError), match=reason):
                stack.set_params(memory=folder).fit(rows, y, **keywords)
            assert not list(Path(folder).rglob("*.fit"))
            return
        stack.memory = folder if case.memory else None
        for again in range(1 + case.memory):
            stack.fit(rows, y, **keywords)
            assert {fit.cached for fit in stack.fits_} == {bool(again)}
            check_against_the_plain_loop(stack, case)


def check_against_the_plain_loop(stack, case):
    rows, kept = CONTAINERS[case.container], stack.named_estimators_
    models = [(name, model) for name, model in stack.estimators if kept[name] != "drop"]
    assert case.shortcuts in (True, "race") or len(models) == len(stack.estimators)
    may_bag = case.splitter == "plain" and case.task != "several targets"
    may_bag &= not (case.weighted or case.container.startswith("dask"))
    bagged = ["forest"] if case.shortcuts in (True, "oob") and may_bag else []
    assert [name for name, what in stack.shortcuts_.items() if "out of bag" in what] == bagged

    answer = expected_answer(case, models, bagged, stack.scoring, stack.oof_)
    shipped = pickle.loads(pickle.dumps(stack.slim())) if case.slim else stack
    found = answer_of(shipped, rows)
    assert_allclose(found[:, -answer.shape[1] :], answer, atol=1e-3)
    if case.container == "pandas":
        # The schema restores the types that a frame loses on its way through JSON.
        assert_allclose(answer_of(shipped, rows.astype(object)), found)
    if case.task == "binary" and case.scoring == "of labels" and case.splitter != "in-sample":
        is_second = np.asarray(shipped.predict(rows)) == "yes"
        clear = np.abs(found[:, 1] - stack.threshold_) > 1e-9
        assert_array_equal(is_second[clear], found[clear, 1] > stack.threshold_)
