"""The "auto" combiner: the candidate with the least loss on the level-1 folds.

A candidate is the mean of one or more parts, so each part is fitted once per split.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_regressor

from dstack.combine.base import ClassCombiner, Combiner, ValueCombiner, sample_rows, weight_params
from dstack.combine.corrected import CorrectedRegressor
from dstack.combine.drift import drifts, surely_better
from dstack.combine.for_metrics import (
    CorrectedMedianRegressor,
    LogRegressor,
    MedianRegressor,
    TunedRegressor,
)
from dstack.combine.greedy import GreedyRegressor
from dstack.combine.pool import PoolClassifier, PoolRegressor
from dstack.scoring.losses import default_losses
from dstack.scoring.metric import Metric
from dstack.scoring.splits import Splits, fewer_splits, forward_order

_MAX_ROWS, _MAX_CELLS = 50_000, 4_000_000  # the most rows on which the candidates are compared
_MAX_RIDGE_ROWS = 200_000  # RidgeCV makes several copies of its input
_MAX_LOGISTIC_COLUMNS = 500  # with more, a weight per column and class is slow, and overfits


class _Auto(Combiner):
    """Choose a combiner by cross-validation, or take the given `choice`; then fit it.

    `fit` lets go of `splits`, which are as long as the data, and of `metric`, which may not
    pickle. Where no split has rows on both sides, folds of our own could cut through groups or
    look ahead, so the default is kept.

    Attributes
    ----------
    choice_ : str
        The candidate that won.
    losses_ : dict
        Each candidate's cross-validated log loss or squared error, or minus its score by another
        metric. Empty where there was nothing to choose by, or among.
    drifts_ : bool
        Whether the errors differ from one stretch of rows to the next. A candidate then has to
        beat the safe one clearly.
    parts_ : list
        The fitted estimators whose predictions are averaged.
    weights_ : ndarray of shape (n_models,)
        Only where the winner has one weight per model.
    """

    losses_: dict[str, float]

    def __init__(
        self,
        n_models: int,
        default: Any,
        splits: Splits | None = None,
        random_state: int = 0,
        metric: Metric | None = None,
        choice: str | None = None,
    ) -> None:
        self.n_models = n_models
        self.default = default
        self.splits = splits
        self.random_state = random_state
        self.metric = metric
        self.choice = choice

    def fit(self, Z: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose the best candidate, and fit it."""
        Z, y, weight = self._check_fit(Z, y, sample_weight)
        candidates = [self.choice] if self.choice else self._candidates(y)
        self.choice_, self.losses_, self.drifts_ = candidates[0], {}, False
        if len(candidates) > 1:
            candidates += ["greedy"] * (is_regressor(self) and _runs_forward(self.splits))
            self._choose(candidates, Z, y, weight)
        if len(y) > (most := self._most_rows(self.choice_) or len(y)):
            rows = sample_rows(len(y), weight, most, self.random_state)
            Z, y, weight = Z[rows], y[rows], None if weight is None else weight[rows]
        self.parts_ = [
            self._part(name).fit(Z, y, **weight_params(weight)) for name in _parts([self.choice_])
        ]
        self.splits = None
        self._release_metric()
        return self

    @property
    def weights_(self) -> np.ndarray:
        if len(self.parts_) > 1 or not hasattr(self.parts_[0], "weights_"):
            raise AttributeError(
                f'"auto" chose {self.choice_!r}, which has no weight per model. The stack\'s '
                "contributions_ says how much each model counts."
            )
        return self.parts_[0].weights_

    def _choose(self, candidates: list[str], Z: np.ndarray, y: np.ndarray, weight: Any) -> None:
        """Set `choice_`, `losses_` and `drifts_` by cross-validation."""
        most = min(_MAX_ROWS, _MAX_CELLS // Z.shape[1])
        used = np.zeros(len(y), dtype=bool)
        used[sample_rows(len(y), weight, most, self.random_state)] = True
        by_fold, masses, tests, errors = [], [], [], []
        for train, test in fewer_splits(self.splits or [], len(y)):
            train, test = train[used[train]], test[used[test]]
            test = test[self._comparable(y[train], y[test])]
            if not len(test):
                continue
            params = weight_params(None if weight is None else weight[train])
            outputs = {
                name: self._output(self._part(name).fit(Z[train], y[train], **params), Z[test])
                for name in _parts(candidates)
            }
            w = None if weight is None else weight[test]
            means = (np.mean([outputs[p] for p in _parts([name])], axis=0) for name in candidates)
            losses = [self._loss(mean, y[test], w) for mean in means]
            if np.isfinite(losses).any():
                by_fold.append(losses)
                masses.append(len(test) if w is None else w.sum())
                tests.append(test)
                errors.append(self._errors(outputs["default"], y[test]))
        self.choice_ = "default"
        if not by_fold:
            return
        folds = dict(zip(candidates, np.transpose(by_fold), strict=True))
        self.losses_ = {name: float(np.average(folds[name], weights=masses)) for name in folds}
        if _runs_forward(self.splits):  # Each fold is a stretch of time, wherever its rows lie.
            tests = np.split(np.arange(sum(sizes := [*map(len, tests)])), np.cumsum(sizes)[:-1])
        self.drifts_ = drifts(tests, errors)
        # The default is the safe choice only for its own loss. For another metric of values, the
        # best of the linear candidates is.
        linear = [name for name in candidates if not name.startswith("corrected")]
        safe = linear if self._own_metric() is not None and is_regressor(self) else ["default"]
        # In a forecast, an intercept or a free slope would be learnt from only a few periods.
        safest = "greedy" if "greedy" in candidates else min(safe, key=self.losses_.__getitem__)
        allowed = [
            name
            for name in candidates
            if not self.drifts_ or name == safest or surely_better(folds[name], folds[safest])
        ]
        self.choice_ = min(allowed, key=self.losses_.__getitem__)

    def _loss(self, output: np.ndarray, y: np.ndarray, weight: Any) -> float:
        if (metric := self._own_metric()) is not None:
            return metric.loss_of(output, y, weight)
        return float(np.average(default_losses(output, y), weights=weight))

    def _mean_output(self, Z: Any) -> np.ndarray:
        Z = self._check_predict(Z)
        return np.mean([self._output(part, Z) for part in self.parts_], axis=0)

    def _most_rows(self, candidate: str) -> int | None:
        """Return the size of the sample that a candidate learns from, if it takes one."""
        return None

    def _candidates(self, y: np.ndarray) -> list[str]:
        raise NotImplementedError

    def _part(self, name: str) -> Any:
        raise NotImplementedError

    def _comparable(self, y_train: np.ndarray, y_test: np.ndarray) -> np.ndarray:
        """Mark the test rows on which parts fitted to `y_train` can be compared."""
        raise NotImplementedError

    def _output(self, part: Any, Z: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return one value per row. Their mean is zero if the output is unbiased."""
        raise NotImplementedError


def _runs_forward(splits: Splits | None) -> bool:
    """Whether the splits each learn from earlier rows only, in whatever order the rows are."""
    usable = [(train, test) for train, test in splits or [] if len(train) and len(test)]
    return len(usable) > 1 and forward_order(usable) is not None


def _parts(candidates: Iterable[str]) -> list[str]:
    """Return the parts that the candidates average, each once."""
    names = (("pool", "default") if name == "mean" else (name,) for name in candidates)
    return list(dict.fromkeys(part for parts in names for part in parts))


class AutoClassifier(_Auto, ClassCombiner):
    """Choose "pool", the default, or the mean of their probabilities."""

    def predict_proba(self, Z: Any) -> np.ndarray:
        """Return the winner's probabilities."""
        means = self._mean_output(Z)
        # A part may work in single precision, and metrics warn if a sum is not exactly 1.
        return means / means.sum(axis=1, keepdims=True)

    def _candidates(self, y: np.ndarray) -> list[str]:
        wide = self.n_features_in_ > _MAX_LOGISTIC_COLUMNS
        return ["pool"] if wide else ["pool", "default", "mean"]

    def _part(self, name: str) -> Any:
        return PoolClassifier(self.n_models) if name == "pool" else clone(self.default)

    def _comparable(self, y_train: np.ndarray, y_test: np.ndarray) -> np.ndarray:
        seen = np.unique(y_train)
        return np.isin(y_test, seen) & (len(seen) > 1)

    def _output(self, part: Any, Z: np.ndarray) -> np.ndarray:
        proba = np.zeros((len(Z), len(self.classes_)))
        proba[:, part.classes_] = part.predict_proba(Z)
        return proba

    def _errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return output @ self.classes_ - y


class AutoRegressor(_Auto, ValueCombiner):
    """Choose among the default and the combiners that suit the metric."""

    def predict(self, Z: Any) -> np.ndarray:
        """Return the winner's predictions."""
        return self._floored(self._mean_output(Z))

    def _candidates(self, y: np.ndarray) -> list[str]:
        metric = self._own_metric()
        if metric is None:
            return ["pool", "default", "corrected"]
        if metric.loss in ("absolute", "percentage"):
            return ["median", "default", "corrected median"]
        if metric.loss == "squared_log":
            return ["log", "default", "corrected log"]
        return ["pool", "default", "corrected", "median", "tuned", *["log"] * int(y.min() >= 0)]

    def _part(self, name: str) -> Any:
        n, seed = self.n_models, self.random_state
        relative = self.metric is not None and self.metric.loss == "percentage"
        return {
            "pool": PoolRegressor(n),
            "default": clone(self.default),
            "corrected": CorrectedRegressor(n, seed),
            "median": MedianRegressor(n, relative),
            "corrected median": CorrectedMedianRegressor(n, seed, relative),
            "log": LogRegressor(n, PoolRegressor(n)),
            "corrected log": LogRegressor(n, CorrectedRegressor(n, seed)),
            "greedy": GreedyRegressor(n, self.metric),
            "tuned": TunedRegressor(n, self.metric),
        }[name]

    def _most_rows(self, candidate: str) -> int | None:
        return None if candidate in ("pool", "log") else _MAX_RIDGE_ROWS

    def _comparable(self, y_train: np.ndarray, y_test: np.ndarray) -> np.ndarray:
        return np.full(len(y_test), len(y_train) > 1)

    def _output(self, part: Any, Z: np.ndarray) -> np.ndarray:
        return part.predict(Z)

    def _errors(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return output - y
