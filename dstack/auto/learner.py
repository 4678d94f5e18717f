"""The base of the portfolio's own models, and wrappers that change a regression's target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags, Tags, check_random_state
from sklearn.utils.metaestimators import available_if

from dstack.models.metadata import plain_route
from dstack.models.parts import fresh
from dstack.wrappers.validation_rows import validation_mask
from dstack.wrappers.wrapper import Wrapper

_CHUNK_ROWS = 4096


def validation_fraction(rows: float) -> float:
    """Return the share of `rows` to validate on: enough to judge by, and no more."""
    return float(np.clip(800 / rows, 0.05, 0.12))


class Learner(BaseEstimator):
    """A classifier if `classify` is set, else a regressor, on a matrix from the encoders."""

    classify: bool
    random_state: Any
    learns_from_validation_rows = True
    """If not, it is never validated on the latest rows, since it must learn from those."""

    def fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        sample_weight: Any = None,
        groups: Any = None,
        time_ordered: bool = False,
    ) -> Self:
        """Learn from the rows that have weight. Any validation rows respect groups and time."""
        weight = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        rows = np.flatnonzero(weight)
        if self.classify:
            self.classes_, y = np.unique(y, return_inverse=True)
        y, rng = np.asarray(y)[rows], check_random_state(self.random_state)
        held = validation_mask(
            len(rows),
            validation_fraction(len(rows)),
            rng,
            labels=y if self.classify else None,
            groups=None if groups is None else np.unique(groups[rows], return_inverse=True)[1],
            time_ordered=time_ordered and self.learns_from_validation_rows,
        )
        weight = (weight[rows] / weight[rows].mean()).astype(np.float32)
        generator = np.random.default_rng(rng.randint(2**31))
        self.n_features_in_ = X.shape[1]
        self._fit(np.asarray(X[rows], dtype=np.float32), y, weight, held, generator)
        return self

    def _fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        held: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        """Learn class codes or values. `held` marks rows to validate on, and may mark none."""
        raise NotImplementedError

    def _output(self, X: np.ndarray) -> np.ndarray:
        """Return a column of probabilities per class, or one column of values."""
        raise NotImplementedError

    def _targets(self, y: np.ndarray) -> np.ndarray:
        """Return a column of 0 and 1 per class, or the values standardised."""
        if self.classify:
            return np.eye(len(self.classes_), dtype=np.float32)[y]
        self.centre_, self.spread_ = float(y.mean()), float(y.std()) or 1.0
        return ((y - self.centre_) / self.spread_).astype(np.float32)[:, None]

    def _outputs(self, X: np.ndarray) -> np.ndarray:
        X = np.asarray(X, dtype=np.float32)
        starts = range(0, max(1, len(X)), _CHUNK_ROWS)
        return np.concatenate([self._output(X[i : i + _CHUNK_ROWS]) for i in starts], dtype=float)

    @available_if(lambda self: self.classify)
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return each class's probability."""
        proba = self._outputs(X)
        return proba / proba.sum(axis=1, keepdims=True)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the most probable class, or the value."""
        outputs = self._outputs(X)
        return self.classes_[outputs.argmax(axis=1)] if self.classify else outputs[:, 0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        if self.classify:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def fit_copy(estimator: Any, X: Any, y: np.ndarray, metadata: Mapping[str, Any]) -> Any:
    """Return a fitted copy of an estimator, which is given the metadata that it takes."""
    names = [name for name, value in metadata.items() if value is not None]
    route, copy = plain_route("the estimator inside", estimator, names), fresh(estimator)
    copy.fit(X, y, **{keyword: metadata[name] for keyword, name in route.items()})
    return copy


class _ChangedTarget(Wrapper):
    """Fit a regressor to a function of y.

    Unlike scikit-learn's `TransformedTargetRegressor`, it passes groups and time order on.
    """

    def fit(
        self,
        X: Any,
        y: np.ndarray,
        sample_weight: Any = None,
        groups: Any = None,
        time_ordered: bool = False,
    ) -> Self:
        """Fit a copy of `estimator`, with the metadata that it takes."""
        given = {"sample_weight": sample_weight, "groups": groups, "time_ordered": time_ordered}
        self.estimator_ = fit_copy(self.estimator, X, self._change(X, np.asarray(y, float)), given)
        return self

    def _change(self, X: Any, y: np.ndarray) -> np.ndarray:
        """Return the new target, and keep what is needed to undo the change."""
        raise NotImplementedError


class LogTarget(_ChangedTarget):
    """Fit a regressor to log(y + shift), and keep its predictions near the range of y."""

    def __init__(self, estimator: Any, shift: float = 0.0) -> None:
        self.estimator = estimator
        self.shift = shift

    def _change(self, X: Any, y: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(y + self.shift, 1e-300))
        self.range_ = logs.min() - 1, logs.max() + 1
        return logs

    def _respond(self, method: str, X: Any) -> np.ndarray:
        return np.exp(np.clip(self.estimator_.predict(X), *self.range_)) - self.shift


class StandardTarget(_ChangedTarget):
    """Fit a regressor to the standardised y, for a y that single precision would spoil."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def _change(self, X: Any, y: np.ndarray) -> np.ndarray:
        self.centre_, self.spread_ = float(y.mean()), float(y.std()) or 1.0
        return (y - self.centre_) / self.spread_

    def _respond(self, method: str, X: Any) -> np.ndarray:
        return self.centre_ + self.spread_ * np.asarray(self.estimator_.predict(X), dtype=float)


class Detrended(_ChangedTarget):
    """Fit a regressor to y less a straight line in time, which goes on where trees would not."""

    def __init__(self, estimator: Any, column: int) -> None:
        self.estimator = estimator
        self.column = column

    def _change(self, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        dated = ~np.isnan(times := X[:, self.column])
        self.origin_ = times[dated].max() if dated.any() else 0.0
        since = times[dated] - self.origin_
        self.slope_ = np.polyfit(since, y[dated], 1)[0] if len(np.unique(since)) > 1 else 0.0
        return y - self._line(X)

    def _respond(self, method: str, X: np.ndarray) -> np.ndarray:
        return self.estimator_.predict(X) + self._line(X)

    def _line(self, X: np.ndarray) -> np.ndarray:
        return self.slope_ * np.nan_to_num(X[:, self.column] - self.origin_)
