"""Models that note where they are fitted. Workers import this module, so it imports little."""

import os
import sys
import threading
from contextlib import suppress

import joblib
import sklearn
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_info

from tests.faulty_models import Faulty


class Reports(RegressorMixin, BaseEstimator):
    """Notes the surroundings of its fit."""

    def __init__(self, n_jobs=None):
        self.n_jobs = n_jobs

    def fit(self, X, y):
        native = {pool["num_threads"] for pool in threadpool_info()}
        self.threads_ = {self.n_jobs, joblib.effective_n_jobs(None), *native}
        self.place_ = os.getpid(), threading.get_ident()
        self.working_memory_ = sklearn.get_config()["working_memory"]
        return self

    def predict(self, X):
        return X[:, 0]


class HoldsALock(Ridge):
    def fit(self, X, y):
        self.lock_ = threading.Lock()
        return super().fit(X, y)


class OnACard(Faulty):
    """Notes the cards that it may use, and what is left of its worker's."""

    def fit(self, X, y):
        self.cards_ = os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")
        if "distributed" in sys.modules:
            with suppress(ValueError):
                worker = sys.modules["distributed"].get_worker()
                self.left_ = worker.state.available_resources.get("GPU")
        return super().fit(X, y)
