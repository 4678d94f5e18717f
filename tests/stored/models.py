"""Base models whose pickles depend on no library's version. Stored files name these classes."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin


class Centroids(ClassifierMixin, BaseEstimator):
    def __init__(self, sharpness=1.0):
        self.sharpness = sharpness

    def fit(self, X, y, sample_weight=None):
        self.classes_ = np.unique(y)
        self.centres_ = np.array([np.asarray(X)[y == c].mean(axis=0) for c in self.classes_])
        return self

    def predict_proba(self, X):
        distance = np.abs(np.asarray(X)[:, None] - self.centres_).sum(axis=2)
        closeness = np.exp(-self.sharpness * distance)
        return closeness / closeness.sum(axis=1, keepdims=True)

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


class Line(RegressorMixin, BaseEstimator):
    """Also passes for an incremental model, and for one of LightGBM's."""

    n_estimators_ = 1

    def __init__(self, column=0):
        self.column = column

    def fit(self, X, y, sample_weight=None, eval_set=None, eval_sample_weight=None, callbacks=None):
        self.line_ = np.polyfit(np.asarray(X)[:, self.column], y, 1)
        return self

    def partial_fit(self, X, y):
        return self.fit(X, y)

    def predict(self, X):
        return np.polyval(self.line_, np.asarray(X)[:, self.column])


class Unweighted(Line):
    def fit(self, X, y):
        self.line_ = [np.mean(y)]
        return self


class Broken(Line):
    def fit(self, X, y):
        raise ArithmeticError("It never fits.")


def share_high(y, predicted):
    return np.mean(predicted[y == "high"] == "high")
