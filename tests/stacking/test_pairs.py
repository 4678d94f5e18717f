"""Combined features: each draw gives the plain loop's answer, or is refused before any fit."""

import os
import tempfile
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, Normalizer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dstack import StackingClassifier, StackingRegressor
from dstack.combine import make_combiner
from tests import by_hand

N = 72
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4))
SIGNAL = X @ [1, -2, 0.5, 0] + rng.normal(size=N)
GROUPS, WEIGHTS = np.arange(N) % 9, rng.uniform(0.2, 3, N)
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
        return LogisticRegression(C=1 / strength, solver="newton-cg", tol=1e-10)
    return Ridge(strength, tol=1e-12)


def base_models(classify, shared):
    tree = (DecisionTreeClassifier if classify else DecisionTreeRegressor)(
        max_depth=2, random_state=0
    )
    if not shared:
        return [("linear", linear(classify)), ("tree", tree)]
    return [
        ("linear", make_pipeline(MaxAbsScaler(), Normalizer(), linear(classify))),
        ("strong", make_pipeline(MaxAbsScaler(), Normalizer(), linear(classify, 9))),
        ("tree", make_pipeline(MaxAbsScaler(), tree)),
    ]


def expected_answer(X, y, classes, models, cv, weights, refit, level2, passthrough):
    """The OOF matrix, and the predictions for X. (Trees break ties otherwise on sparse rows.)"""
    classify = classes is not None
    folds = [(ALL, ALL)] if cv == "in-sample" else list(cv.split(X, y, GROUPS))
    final = linear(classify)
    options = {"classes": classes, "weights": weights}
    matrix, features, _ = by_hand.stack(models, final, X, y, folds, X, refit=refit, **options)
    held = np.flatnonzero(~np.isnan(matrix[:, 0]))
    rows, y, weights = matrix[held], y[held], None if weights is None else weights[held]
    if passthrough:
        dense = CONTAINERS["array"]
        rows, features = np.hstack([rows, dense[held]]), np.hstack([features, dense])
    if level2 == "nested":
        inner = list(KFold(2).split(rows))
        _, features, fitted = by_hand.stack(
            [("m", final)], final, rows, y, inner, features, classes=classes, weights=weights
        )
        return matrix, by_hand.columns(fitted, features, classes)
    if level2 != "linear":
        # The combiners have tests of their own; here the question is what they are given.
        splits = [tuple(np.flatnonzero(np.isin(held, side)) for side in fold) for fold in folds]
        default = (StackingClassifier if classify else StackingRegressor)._default_final()
        final = make_combiner(
            level2,
            classifier=classify,
            n_models=len(models),
            default=default,
            splits=None if cv == "in-sample" else splits,
            random_state=0,
        )
    if classify:
        y, classes = np.searchsorted(classes, y), range(len(classes))
    fitted = by_hand.fit(final, rows, y, np.arange(len(y)), weights)
    return matrix, by_hand.columns(fitted, features, classes)


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@settings(
    max_examples=int(os.environ.get("DSTACK_DRAWS", 25)),
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_every_combination_gives_the_plain_loops_answer_or_is_refused(where, data):
    # Seeded by the scheduler too, so that each one meets other combinations.
    chance = np.random.default_rng(
        [
            data.draw(st.integers(0, 2**30)),
            len(str(list(where))),
            len(str(where.get("scheduler"))[:8]),
        ]
    )
    task, container, splitter, level2 = (
        str(chance.choice(list(options)))
        for options in (
            TASKS,
            CONTAINERS,
            SPLITTERS,
            ["linear", "nested", "pool", "greedy", "auto"],
        )
    )
    weighted, shared, refit, memory, passthrough = (
        chance.random(5) < [0.5, 0.5, 0.6, 0.4, 0.2]
    ).tolist()
    note((task, container, splitter, level2, weighted, shared, refit, memory, passthrough))

    y, cv, classify = TASKS[task], SPLITTERS[splitter], task in ("binary", "multiclass")
    kind = StackingClassifier if classify else StackingRegressor
    models, final = base_models(classify, shared), linear(classify)
    final = {"linear": final, "nested": kind([("m", final)], final, cv=KFold(2))}.get(
        level2, level2
    )
    weights, rows = WEIGHTS if weighted else None, CONTAINERS[container]
    keywords = {"sample_weight": weights, "groups": GROUPS if splitter == "grouped" else None}
    meaningless = (
        (isinstance(final, str) and (passthrough or y.ndim > 1))
        or (splitter == "in-sample" and not refit)
        or (container.startswith("dask") and passthrough)
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "groups is ignored|Line Search|The line search")
        stack = kind(
            models, final, cv=cv, refit=refit, passthrough=passthrough, random_state=0, **where
        )
        stack.memory = folder if memory or meaningless else None
        if meaningless:
            with pytest.raises(ValueError, match=r"passthrough|one target|no folds"):
                stack.fit(rows, y, **keywords)
            assert not [
                name
                for _, _, names in os.walk(folder)
                for name in names
                if not name.endswith(".TAG")
            ]
            return
        classes = np.unique(y) if classify else None
        matrix, answer = expected_answer(
            rows if container == "sparse" else X,
            y,
            classes,
            models,
            cv,
            weights,
            refit,
            level2,
            passthrough,
        )
        for again in range(1 + memory):
            stack.fit(rows, y, **keywords)
            assert {fit.cached for fit in stack.fits_} == {bool(again)}
            assert_allclose(stack.oof_, matrix, atol=1e-5)
            found = np.asarray(stack.predict_proba(rows) if classify else stack.predict(rows))
            assert_allclose(found.reshape(N, -1)[:, -answer.shape[1] :], answer, atol=1e-3)
