"""Calls that overlap on threads, as in a server, leave the process as they found it."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB
from threadpoolctl import threadpool_info, threadpool_limits

from dstack import StackingClassifier, StackingRegressor
from dstack.engine import threads
from tests.cluster_support import wait_until
from tests.faulty_models import Faulty, X, begun, hold, y


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def process_state():
    return blas_threads(), list(warnings.filters), warnings.showwarning


@pytest.fixture
def before():
    """The process's state. No limit is set here, as that would shut other threads' limits out."""
    if blas_threads() == {1}:
        pytest.skip("needs BLAS on several threads")
    return process_state()


@pytest.mark.parametrize(("scheduler", "n_jobs"), [(None, 1), (None, 2), ("threads", 2)])
def test_the_fit_that_began_first_may_end_first(scheduler, n_jobs, tmp_path, before):
    fits = []
    # A server's threads outlive their requests.
    with ThreadPoolExecutor(2) as server, ExitStack() as cleanup:
        for folder in (tmp_path / "first", tmp_path / "second"):
            folder.mkdir()
            cleanup.callback((gate := hold(folder)).unlink, missing_ok=True)
            models = [("a", Faulty(folder=folder))]
            stack = StackingRegressor(models, cv=2, scheduler=scheduler, n_jobs=n_jobs)
            fits.append((gate, server.submit(stack.fit, X, y)))
            wait_until(partial(begun, folder))
        for gate, fitted in fits:
            assert blas_threads() == (before[0] if n_jobs == 1 else {1})
            gate.unlink()
            fitted.result()
        assert process_state() == before


def test_a_servers_threads_fit_and_predict_at_once(before):
    X, labels = make_classification(10_050, 4, random_state=0)

    def serve(_):
        stack = StackingClassifier([("a", GaussianNB())], cv=2, scheduler="threads", n_jobs=2)
        return stack.fit(X[:99], labels[:99]).predict_proba(X)

    with ThreadPoolExecutor(3) as server:
        expected = serve(0)
        for answer in server.map(serve, range(6)):
            np.testing.assert_allclose(answer, expected)
        # scikit-learn's own uses of `catch_warnings` are not safe on threads.
        assert process_state()[0] == before[0]


def test_the_newest_limit_holds_and_what_others_did_meanwhile_is_undone(before):
    with threads.limit_blas(1), threads.limit_blas(3), threads.limit_blas(None):
        assert blas_threads() == {3}
    with threads.limit_blas(None):
        threadpool_limits(1)
    assert process_state() == before
