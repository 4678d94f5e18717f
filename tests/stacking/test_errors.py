"""Refusals before any work, and what becomes of a model's warnings and exceptions."""

import threading
import traceback
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dstack import StackingClassifier, StackingRegressor
from tests.stacking.test_folds import MODELS, XC, MustNotRun, X, y, yc

NEVER = [("never", MustNotRun())]


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"scheduler": "thread"}, {}, "scheduler must be"),
        ({"scheduler": "127.0.0.1:8786"}, {}, "tcp://"),
        ({"n_jobs": 0}, {}, "n_jobs == 0"),
        ({"on_error": "ignore"}, {}, "'on_error' parameter"),
        ({"time_limit": 0}, {}, "'time_limit' parameter"),
        ({"random_state": "7"}, {}, "'random_state' parameter"),
        ({"final_estimator": "best"}, {}, "'final_estimator' parameter"),
        ({"final_estimator": "pool", "passthrough": True}, {}, "cannot use passthrough"),
        ({"final_estimator": "auto"}, {"y": X}, "one target, but y has 4"),
        ({"refit": False, "cv": "in-sample"}, {}, "has no folds"),
        ({"passthrough": True}, {"X": ["text"] * 90}, "two-dimensional"),
        ({"passthrough": True}, {"X": X.reshape(90, 2, 2)}, "two-dimensional"),
        ({"passthrough": True}, {"X": np.where(X > 1, np.nan, X)}, "only finite numbers"),
        ({"passthrough": True}, {"X": np.full((90, 2), "text")}, "only finite numbers"),
        ({"final_estimator": "pool"}, {"sample_weight": X[:, 0]}, "not negative"),
        ({"final_estimator": make_pipeline(Ridge(-1))}, {}, "'alpha' parameter"),
        ({"final_estimator": StackingRegressor(NEVER, "pool", passthrough=True)}, {}, "cannot use"),
        ({}, {"y": y[:-1]}, r"\[90, 89\]. y needs"),
        ({}, {"y": np.where(y > 0, y, np.nan)}, "y contains NaN"),
        ({}, {"y": None}, "requires y"),
        ({}, {"X": X[:0], "y": y[:0]}, "0 sample"),
        ({}, {"groups": np.arange(89)}, "groups needs"),
        ({}, {"groups": [None, *range(89)]}, "groups is missing in 1 rows"),
        ({}, {"sample_weight": np.ones(3)}, "sample_weight needs"),
        ({}, {"sample_weight": np.full(90, np.inf)}, "sample_weight contains infinity"),
        ({}, {"eval_set": []}, "enable_metadata_routing"),
    ],
)
def test_bad_input_is_refused_before_any_fit(options, data, message):
    with pytest.raises(ValueError, match=message):
        StackingRegressor(NEVER, **options).fit(**{"X": X, "y": y, **data})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"final_estimator": "pool"}, "'margin' gives margins"),
        ({"final_estimator": "greedy", "stack_method": "predict"}, "gives labels"),
        ({"refit": False, "stack_method": "predict"}, "cannot be averaged"),
    ],
)
def test_meta_features_that_cannot_be_averaged_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        StackingClassifier([("margin", RidgeClassifier())], **options).fit(XC, yc)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.eye(3)[yc], "final_estimator=OneVsRest"), (np.arange(90) < 20, "all of one class")],
)
def test_a_target_that_the_default_level_2_cannot_learn_is_refused_before_any_fit(labels, message):
    with pytest.raises(ValueError, match=message):
        StackingClassifier(NEVER, cv=TimeSeriesSplit(2)).fit(XC, labels)


def test_nan_in_rows_that_the_final_estimator_never_sees_may_be_passed_through():
    lagged = np.vstack([np.full(4, np.nan), X[:-1]])
    stack = StackingRegressor(MODELS[1:], cv=TimeSeriesSplit(2), passthrough=True, n_jobs=1)
    assert stack.fit(lagged, y).final_estimator_.n_features_in_ == 5


class Picky(LookupError):
    def __init__(self, row, reason):
        super().__init__(f"row {row} is {reason}")


class FailsInFoldOne(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        if len(X) == 60 and X[0, 0] == FIRST and X[-1, 0] == LAST:
            raise Picky(3, "odd")
        self.fitted_ = True
        return self

    def predict(self, X):
        return X[:, 0]


FIRST, LAST = X[0, 0], X[-1, 0]


def test_an_exception_keeps_its_type_and_traceback_and_names_the_model_and_fold(where):
    stack = StackingRegressor([("fine", Ridge()), ("my model", FailsInFoldOne())], cv=3, **where)
    with pytest.raises(Picky, match="row 3 is odd") as caught:
        stack.fit(X, y)
    assert caught.value.__notes__ == ["Raised by the base model 'my model' in fold 1."]
    assert 'raise Picky(3, "odd")' in "".join(traceback.format_exception(caught.value))


def test_a_failed_fit_leaves_the_earlier_one_whole():
    stack = StackingRegressor([("model", Ridge())], cv=3, n_jobs=1).fit(X, y)
    before = stack.predict(X)
    with pytest.raises(Picky):
        stack.set_params(model=FailsInFoldOne()).fit(X, y)
    assert_array_equal(stack.predict(X), before)


def test_an_exception_that_cannot_be_pickled_still_tells_its_story():
    def fail(X):
        raise ValueError("the cause", threading.Lock())

    models = [("piped", make_pipeline(FunctionTransformer(fail), Ridge()))]
    with pytest.raises(RuntimeError, match=r"ValueError.*the cause"):
        StackingRegressor(models, scheduler="processes", n_jobs=2).fit(X, y)


def test_warnings_arrive_once_per_model_and_message(where):
    def noisy(X):
        warnings.warn("a step's warning", DeprecationWarning, stacklevel=1)
        return X

    step = FunctionTransformer(noisy)
    models = [(n, make_pipeline(step, LogisticRegression(max_iter=1))) for n in ("one", "two")]
    stack = StackingClassifier([*models, ("quiet", RidgeClassifier())], **where)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stack.fit(XC, yc)
    found = [
        (w.category, str(w.message).rpartition("[")[2])
        for w in caught
        if "step's" in str(w.message) or w.category is ConvergenceWarning
    ]
    kinds = (DeprecationWarning, ConvergenceWarning)
    expected = [(kind, f"base model {name!r}]") for name in ("one", "two") for kind in kinds]
    assert sorted(found, key=str) == sorted(expected, key=str)


def test_the_callers_filters_decide_about_warnings_and_are_left_as_they_were(where):
    stack = StackingClassifier([("short", LogisticRegression(max_iter=1))], **where)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=ConvergenceWarning)
        with pytest.raises(ConvergenceWarning):
            stack.fit(XC, yc)
        before = list(warnings.filters), warnings.showwarning
        stack.set_params(short__max_iter=500).fit(XC, yc)
        assert (warnings.filters, warnings.showwarning) == before


def test_fits_lists_every_fit_with_its_place_and_time(where):
    stack = StackingRegressor([("a", Ridge()), ("b", "drop"), ("c", Ridge(2))], cv=2, **where)
    fits = stack.fit(X, y).fits_
    assert [(f.model, f.fold) for f in fits] == [(m, fold) for m in "ac" for fold in (0, 1, None)]
    assert all(f.seconds > 0 and f.worker and not f.cached for f in fits)
    assert stack.errors_ == {}
