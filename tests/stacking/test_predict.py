import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.datasets import make_classification
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, scale
from sklearn.tree import DecisionTreeClassifier

from dstack import AutoStackRegressor, StackingClassifier
from dstack.models.row_wise import allows_chunks

X, y = make_classification(60, 4, random_state=0)
MANY = np.random.default_rng(0).normal(size=(100_003, 4))
CONTAINERS = {
    "array": np.array,
    "sparse": sparse.csr_array,
    "pandas": lambda X: pd.DataFrame(X, columns=list("abcd"), index=range(len(X), 0, -1)),
    "polars": lambda X: pl.DataFrame(X, schema=list("abcd"), orient="row"),
}


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.slow
def test_many_rows_get_scikit_learns_answers_in_order(container, n_jobs):
    models = [
        ("linear", make_pipeline(MaxAbsScaler(), LogisticRegression())),
        ("tree", make_pipeline(MaxAbsScaler(), DecisionTreeClassifier(random_state=0))),
    ]
    ours = StackingClassifier(models, cv=2, n_jobs=1).fit(container(X), y)
    theirs = ensemble.StackingClassifier(models, cv=2).fit(container(X), y)
    rows = container(MANY)
    assert_allclose(ours.set_params(n_jobs=n_jobs).predict_proba(rows), theirs.predict_proba(rows))


class Watched(GaussianNB):
    def predict_proba(self, X):
        self.watch(X)
        return super().predict_proba(X)

    def watch(self, X):
        pass


def watched_stack(watch):
    stack = StackingClassifier([("bayes", Watched())], cv=2, n_jobs=1).fit(X, y)
    stack.estimators_[0].watch = watch
    return stack.set_params(n_jobs=2)


def test_many_rows_go_to_a_librarys_model_in_bounded_chunks_two_at_a_time(monkeypatch):
    stack = StackingClassifier([("bayes", GaussianNB())], cv=2, n_jobs=1).fit(X, y)
    sizes, pair, usual = [], threading.Barrier(2, timeout=30), GaussianNB.predict_proba

    def watched(self, X):
        sizes.append(len(X))
        pair.wait()
        return usual(self, X)

    monkeypatch.setattr(GaussianNB, "predict_proba", watched)
    stack.set_params(n_jobs=2).predict(MANY)
    assert sum(sizes) == len(MANY) and max(sizes) < len(MANY) / 2


def test_a_model_of_the_users_gets_all_the_rows_in_one_call_in_the_calling_thread():
    calls = []
    watched_stack(lambda X: calls.append((len(X), threading.current_thread()))).predict(MANY)
    assert calls == [(len(MANY), threading.current_thread())]


def with_lag(X):
    return np.c_[X, np.r_[0, X[:-1, 0]]]


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(FunctionTransformer(with_lag), GaussianNB()),
        make_pipeline(FunctionTransformer(scale), GaussianNB()),
        GridSearchCV(make_pipeline(FunctionTransformer(with_lag), GaussianNB()), {}, cv=2),
        DummyClassifier(strategy="stratified", random_state=0),
    ],
    ids=["lag", "whole columns", "in a search", "random"],
)
def test_a_model_whose_rows_depend_on_each_other_gets_scikit_learns_answer(model):
    models = [("plain", LogisticRegression()), ("other", model), ("last", GaussianNB())]
    ours = StackingClassifier(models, cv=2, n_jobs=1).fit(X, y).set_params(n_jobs=2)
    theirs = ensemble.StackingClassifier(models, cv=2).fit(X, y)
    assert_allclose(ours.transform(MANY[:40_000]), theirs.transform(MANY[:40_000]))


@pytest.mark.slow
def test_autostacks_own_models_allow_chunks():
    rng, words = np.random.default_rng(0), ["red fox", "old dog", "big cat", "one owl"]
    table = pd.DataFrame(rng.normal(size=(150, 2)), columns=["a", "b"]).assign(
        side=rng.choice(list("lr"), 150),
        day=pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 900, 150), "D"),
        text=[" ".join(rng.choice(words, 5)) for _ in range(150)],
    )
    names = ["linear", "lightgbm", "extra-trees", "kernel"]
    stack = AutoStackRegressor(models=names, cv=2, n_jobs=1)
    stack.fit(table, np.exp(table["a"] + rng.normal(size=150)))
    assert [name for name, m in stack.named_estimators_.items() if not allows_chunks(m)] == []


def test_one_row_is_predicted_in_the_calling_thread():
    threads = []
    stack = watched_stack(lambda X: threads.append(threading.current_thread()))
    stack.set_params(scheduler="processes").predict(X[:1])
    assert threads == [threading.current_thread()]


def test_an_error_in_a_chunk_reaches_the_caller():
    rows = MANY.copy()
    rows[-1, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        StackingClassifier([("m", GaussianNB())], cv=2, n_jobs=1).fit(X, y).predict(rows)


@pytest.mark.parametrize("rows", [MANY[:5], MANY], ids=["few", "many"])
def test_a_model_cannot_change_the_callers_rows(rows):
    given = rows.copy()
    watched_stack(lambda X: X.fill(0)).predict(given)
    assert_array_equal(given, rows)
