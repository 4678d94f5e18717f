"""The "auto" combiner: the candidate with the least loss on the level-1 folds.

A candidate is the mean of one or more parts, so each part is fitted once per split.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from dstack.combine.base import ClassCombiner, Combiner, ValueCombiner, sample_rows, weight_params
from dstack.combine.corrected import CorrectedRegressor
from dstack.combine.pool import PoolClassifier, PoolRegressor

Splits = list[tuple[np.ndarray, np.ndarray]]

_MAX_ROWS = 50_000  # for the choice
_MAX_RIDGE_ROWS = 200_000  # RidgeCV makes several copies of its input


class _Auto(Combiner):
    """Choose a combiner by cross-validation, then fit it.

    `fit` lets go of `splits`, which are as long as the data. Where no split has rows on both
    sides, folds of our own could cut through groups or look ahead, so the default is kept.

    Attributes
    ----------
    choice_ : str
        The candidate that won.
    losses_ : dict
        Each candidate's cross-validated log loss or squared error; empty without usable splits.
    parts_ : list
        The fitted estimators whose predictions are averaged.
    weights_ : ndarray of shape (n_models,)
        Only where "pool" won.
    """

    _candidates: dict[str, tuple[str, ...]]
    _most_rows: ClassVar[dict[str, int]] = {}
    """The candidates that learn from a sample, and its size."""

    def __init__(
        self, n_models: int, default: Any, splits: Splits | None = None, random_state: int = 0
    ) -> None:
        self.n_models = n_models
        self.default = default
        self.splits = splits
        self.random_state = random_state

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose, and fit the winner."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        self.losses_ = self._cross_validate(Z, y, weight)
        self.choice_ = min(self.losses_, key=self.losses_.__getitem__, default="default")
        if len(y) > (most := self._most_rows.get(self.choice_, len(y))):
            rows = sample_rows(len(y), weight, most, self.random_state)
            Z, y, weight = Z[rows], y[rows], None if weight is None else weight[rows]
        parts = self._parts()
        self.parts_ = [
            parts[name].fit(Z, y, **weight_params(weight))
            for name in self._candidates[self.choice_]
        ]
        self.splits = None
        return self

    @property
    def weights_(self) -> np.ndarray:
        if self.choice_ != "pool":
            raise AttributeError(f'"auto" chose {self.choice_!r}, which has no weight per model.')
        return self.parts_[0].weights_

    def _cross_validate(self, Z: np.ndarray, y: np.ndarray, weight: Any) -> dict[str, float]:
        used = np.zeros(len(y), dtype=bool)
        used[sample_rows(len(y), weight, _MAX_ROWS, self.random_state)] = True
        sums, mass = dict.fromkeys(self._candidates, 0.0), 0.0
        for train, test in self.splits or ():
            train, test = train[used[train]], test[used[test]]
            test = test[self._can_judge(y[train], y[test])]
            if not len(test):
                continue
            params = weight_params(None if weight is None else weight[train])
            outputs = {
                name: self._output(part.fit(Z[train], y[train], **params), Z[test])
                for name, part in self._parts().items()
            }
            w = np.ones(len(test)) if weight is None else weight[test]
            mass += w.sum()
            for name, members in self._candidates.items():
                mean = np.mean([outputs[member] for member in members], axis=0)
                sums[name] += w @ self._losses(mean, y[test])
        return {name: float(total / mass) for name, total in sums.items()} if mass else {}

    def _mean_output(self, Z: Any) -> np.ndarray:
        Z = self._check_predict(Z)
        return np.mean([self._output(part, Z) for part in self.parts_], axis=0)

    def _parts(self) -> dict[str, Any]:
        raise NotImplementedError

    def _can_judge(self, y_train: np.ndarray, y_test: np.ndarray) -> np.ndarray:
        """Mark the test rows on which parts fitted to `y_train` can be compared."""
        raise NotImplementedError

    def _output(self, part: Any, Z: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _losses(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class AutoClassifier(_Auto, ClassCombiner):
    """Choose "pool", the default, or the mean of their probabilities, by log loss."""

    _candidates = {"pool": ("pool",), "default": ("default",), "mean": ("pool", "default")}  # noqa: RUF012

    def predict_proba(self, Z: Any) -> np.ndarray:
        """Return the winner's probabilities."""
        return self._mean_output(Z)

    def _parts(self) -> dict[str, Any]:
        return {"pool": PoolClassifier(self.n_models), "default": clone(self.default)}

    def _can_judge(self, y_train: np.ndarray, y_test: np.ndarray) -> np.ndarray:
        seen = np.unique(y_train)
        return np.isin(y_test, seen) & (len(seen) > 1)

    def _output(self, part: Any, Z: np.ndarray) -> np.ndarray:
        proba = np.zeros((len(Z), len(self.classes_)))
        proba[:, part.classes_] = part.predict_proba(Z)
        return proba

    def _losses(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum(output[np.arange(len(y)), y], 1e-15))


class AutoRegressor(_Auto, ValueCombiner):
    """Choose "pool", the default, or ridge regression with a correction, by squared error."""

    _candidates = {"pool": ("pool",), "default": ("default",), "corrected": ("corrected",)}  # noqa: RUF012
    _most_rows = dict.fromkeys(("default", "corrected"), _MAX_RIDGE_ROWS)

    def predict(self, Z: Any) -> np.ndarray:
        """Return the winner's predictions."""
        return self._mean_output(Z)

    def _parts(self) -> dict[str, Any]:
        return {
            "pool": PoolRegressor(self.n_models),
            "default": clone(self.default),
            "corrected": CorrectedRegressor(self.n_models, self.random_state),
        }

    def _can_judge(self, y_train: np.ndarray, y_test: np.ndarray) -> np.ndarray:
        return np.full(len(y_test), len(y_train) > 1)

    def _output(self, part: Any, Z: np.ndarray) -> np.ndarray:
        return part.predict(Z)

    def _losses(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (output - y) ** 2
