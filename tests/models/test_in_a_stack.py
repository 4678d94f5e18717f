"""What the other tests here show of single models holds for a whole stack, on capped threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import RandomUnderSampler
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline
from sklearn.tree import ExtraTreeClassifier
from threadpoolctl import threadpool_info, threadpool_limits
from xgboost import XGBClassifier

from dstack import StackingClassifier

X, CODES = make_classification(150, 6, n_informative=4, n_classes=3, random_state=0)


def fit(model, y, **params):
    params = {"cv": 2, "scheduler": "threads", "n_jobs": 2, **params}
    return StackingClassifier([("m", model)], **params).fit(X, y)


def test_a_sampler_cuts_the_users_class_in_every_fit():
    sampler = RandomUnderSampler(sampling_strategy={1: 10}, random_state=0)
    model = make_pipeline(sampler, GaussianNB())
    stack = fit(model, CODES + 1)
    assert stack.estimators_[0][-1].class_count_.tolist() == [10, *np.bincount(CODES)[1:]]
    for train, test in StratifiedKFold(2).split(X, CODES):
        alone = clone(model).fit(X[train], CODES[train] + 1)
        assert_allclose(stack.oof_[test], alone.predict_proba(X[test]))


def test_xgboost_with_two_metrics_predicts_as_it_does_alone():
    model, y = XGBClassifier(n_estimators=2, eval_metric=["auc", "logloss"]), CODES == 1
    assert_allclose(fit(model, y).transform(X)[:, 0], clone(model).fit(X, y).predict_proba(X)[:, 1])


@pytest.mark.parametrize("alias", ["num_threads", "nthread"])
def test_another_name_for_the_threads_is_capped_and_given_back(alias):
    class Watched(LGBMClassifier):
        def fit(self, X, y):
            seen.append(self.get_params()[alias])
            return super().fit(X, y)

    seen = []
    stack = fit(Watched(n_estimators=2, verbose=-1, **{alias: 8}), CODES)
    assert len(seen) == 3 and max(seen) <= 2
    assert stack.estimators_[0].get_params()[alias] == 8


def test_the_stacks_seed_reaches_a_model_in_a_search_grid():
    search = GridSearchCV(Pipeline([("m", GaussianNB())]), {"m": [ExtraTreeClassifier()]}, cv=2)
    assert_array_equal(*(fit(search, CODES, random_state=0).oof_ for _ in range(2)))


def test_calls_that_overlap_leave_blas_as_they_found_it():
    """The first call to begin is the first to end, so limits do not unwind as a stack would."""
    began, ended = ([threading.Event() for _ in range(2)] for _ in range(2))

    class Waiting(GaussianNB):
        def predict_proba(self, X):
            if len(X) > 1000:
                call = int(X[0, 0])
                began[call].set()
                assert (ended[0] if call else began[1]).wait(30)
            return super().predict_proba(X)

    def serve(call):
        assert not call or began[0].wait(30)
        stack.predict(np.full((12_000, 6), call))
        ended[call].set()

    stack = fit(Waiting(), CODES)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before = threadpool_info()
        list(pool.map(serve, range(2)))
        assert threadpool_info() == before
