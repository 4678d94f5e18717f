"""Regressors that are slow or go wrong, and that leave a file for each fit that they begin."""

import os
import threading
import time
import uuid
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge

X, y = make_regression(60, 4, noise=5, random_state=0)
KILLED = "signal 9" if os.name == "posix" else "exited with status"


class Faulty(RegressorMixin, BaseEstimator):
    """Ridge regression that first sleeps, waits while `folder` holds it, and meets its `fault`."""

    def __init__(self, alpha=1.0, fault=None, seconds=0.0, folder=None):
        self.alpha = alpha
        self.fault = fault
        self.seconds = seconds
        self.folder = folder

    def fit(self, X, y):
        if self.folder is not None:
            trace = Path(self.folder) / f"began-{os.getpid()}-{uuid.uuid4().hex}"
            trace.write_text(str(np.sum(y)))
            while (Path(self.folder) / "hold").exists():
                time.sleep(0.01)
        time.sleep(self.seconds)
        if self.fault == "raise":
            raise ZeroDivisionError("a bug in the model")
        if self.fault == "crash":
            psutil.Process().kill()
        if self.fault == "hoard":
            hoard = [np.ones(2**21) for _ in range(50)]  # 800 MB
            time.sleep(30)
            del hoard
        self.coef_ = Ridge(self.alpha, fit_intercept=False).fit(X, y).coef_
        return self

    def predict(self, X):
        predictions = np.asarray(X) @ self.coef_
        return np.full_like(predictions, np.nan) if self.fault == "nan" else predictions


def begun(folder):
    """Return the process id of each fit that has begun."""
    return [int(path.name.split("-")[1]) for path in Path(folder).glob("began-*")]


def hold(folder):
    """Make fits wait until the returned file is unlinked."""
    (Path(folder) / "hold").touch()
    return Path(folder) / "hold"


def fit_in_background(stack):
    future = Future()

    def fit():
        try:
            future.set_result(stack.fit(X, y))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return future


def assert_undisturbed(stack, dropped=()):
    """Check a fitted stack against one that met no fault and never had the dropped models."""
    calm = clone(stack).set_params(scheduler=None, n_jobs=1, memory=None, time_limit=None)
    calm.set_params(**dict.fromkeys(dropped, "drop"))
    for value in calm.get_params().values():
        if isinstance(value, Faulty):
            value.set_params(seconds=0.0, folder=None)
    calm.fit(X, y)
    assert sorted(stack.errors_) == sorted(dropped)
    assert list(stack.get_feature_names_out()) == list(calm.get_feature_names_out())
    assert [fit[:2] for fit in stack.fits_] == [fit[:2] for fit in calm.fits_]
    np.testing.assert_allclose(stack.oof_, calm.oof_, rtol=1e-9)
    np.testing.assert_allclose(stack.predict(X), calm.predict(X), rtol=1e-7)
