import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from sklearn.tree import DecisionTreeClassifier

from dstack import StackingClassifier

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


def test_many_rows_go_in_bounded_chunks_two_at_a_time():
    sizes, pair = [], threading.Barrier(2, timeout=30)
    watched_stack(lambda X: (sizes.append(len(X)), pair.wait())).predict(MANY)
    assert sum(sizes) == len(MANY) and max(sizes) < len(MANY) / 2


def test_one_row_is_predicted_in_the_calling_thread():
    threads = []
    stack = watched_stack(lambda X: threads.append(threading.current_thread()))
    stack.set_params(scheduler="processes").predict(X[:1])
    assert threads == [threading.current_thread()]


def test_an_error_in_a_chunk_reaches_the_caller():
    rows = MANY.copy()
    rows[-1, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        watched_stack(len).predict(rows)


@pytest.mark.parametrize("rows", [MANY[:5], MANY], ids=["few", "many"])
def test_a_model_cannot_change_the_callers_rows(rows):
    given = rows.copy()
    watched_stack(lambda X: X.fill(0)).predict(given)
    assert_array_equal(given, rows)
