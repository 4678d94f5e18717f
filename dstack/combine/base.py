"""What the combiners share: the layout of the meta-features, and checks of their input.

The meta-features Z hold the models side by side: one column each for regression and for two
classes (the probability of class 1), K columns each for K > 2 classes. Classes are 0..K-1.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from dstack import legacy
from dstack.scoring.metric import Metric


def chunks(Z: np.ndarray, cells: int = 2**15) -> Iterator[slice]:
    """Yield slices of rows that cover Z, by default small enough for the processor's cache."""
    step = max(64, cells // Z.shape[1])
    return (slice(start, start + step) for start in range(0, len(Z), step))


def shares(sample_weight: np.ndarray | None, n: int) -> np.ndarray:
    """Return the rows' weights, scaled to sum to 1."""
    return np.full(n, 1 / n) if sample_weight is None else sample_weight / sample_weight.sum()


def sample_rows(n: int, sample_weight: np.ndarray | None, most: int, seed: int) -> np.ndarray:
    """Return the positions of at most `most` rows, none of zero weight, in order."""
    rows = np.arange(n) if sample_weight is None else np.flatnonzero(sample_weight)
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))


def weight_params(sample_weight: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the arguments of `fit` that pass the weights on, if there are any."""
    return {} if sample_weight is None else {"sample_weight": sample_weight}


def check_combiner_weights(sample_weight: np.ndarray) -> None:
    """Check that the weights of the held-out rows are not negative, and not all zero."""
    if sample_weight.min() < 0 or not sample_weight.any():
        raise ValueError(
            "A named combiner needs sample weights that are not negative, and that are not all "
            f"zero among the held-out rows. The weights range from {sample_weight.min():g} to "
            f"{sample_weight.max():g}."
        )


class Combiner(BaseEstimator):
    n_models: int
    metric: Metric | None
    floor_: float | None = None
    """The lower bound of the predictions, for a metric that is undefined below it."""

    # A combiner is chosen by name, so the user cannot call `set_fit_request` on it.
    __metadata_request__fit = {"sample_weight": True}  # noqa: RUF012

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy.upgraded(type(self), state))

    def _check_fit(
        self, Z: Any, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        Z, y = validate_data(self, Z, y, dtype=(np.float64, np.float32), y_numeric=True)
        if sample_weight is not None:
            sample_weight = check_array(
                sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
            )
            if sample_weight.shape != y.shape:
                raise ValueError(
                    f"sample_weight has shape {sample_weight.shape}, but there are {len(y)} rows."
                )
            check_combiner_weights(sample_weight)
        return Z, self._check_target(y), sample_weight

    def _check_target(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _own_metric(self) -> Metric | None:
        """Return the metric to optimise, or None for log loss or squared error.

        A metric of labels changes in steps, so with one the probabilities are still combined by log
        loss.
        """
        metric = self.metric
        if metric is None or metric.loss in ("log", "squared"):
            return None
        return metric if metric.classes is None or metric.of_probabilities else None

    def _release_metric(self) -> None:
        """Keep only the part of the metric that predicting needs, as its scorer may not pickle."""
        if self.metric is not None and self.metric.floor is not None:
            self.floor_ = self.metric.floor
        self.metric = None

    def _check_predict(self, Z: Any) -> np.ndarray:
        # scikit-learn's checks take longer than combining a few rows does.
        plain = type(Z) is np.ndarray and Z.dtype.char in "fd" and Z.size
        if plain and Z.shape[1:] == (getattr(self, "n_features_in_", 0),) and np.isfinite(Z.sum()):
            return Z
        check_is_fitted(self)
        return validate_data(self, Z, dtype=(np.float64, np.float32), reset=False)


class ClassCombiner(ClassifierMixin, Combiner):
    def _check_target(self, y: np.ndarray) -> np.ndarray:
        # The columns say how many classes there are: y lacks any that was never held out.
        width, spare = divmod(self.n_features_in_, self.n_models)
        if spare or width == 2:
            raise ValueError(
                f"{self.n_features_in_} columns are not the probabilities of {self.n_models} "
                "models. Give one column per model for two classes, and otherwise one per model "
                "and class."
            )
        self.classes_ = np.arange(max(width, 2))
        if not np.isin(y, self.classes_).all():
            raise ValueError(f"The classes must be coded 0 to {self.classes_[-1]}.")
        return y.astype(np.intp, copy=False)

    def _by_model(self, Z: np.ndarray) -> np.ndarray:
        """Return the probabilities with axes (class, row, model)."""
        Z = Z.astype(np.float64, copy=False)
        if len(self.classes_) == 2:
            return np.stack([1 - Z, Z])
        return Z.reshape(len(Z), self.n_models, -1).transpose(2, 0, 1)

    def predict_proba(self, Z: Any) -> np.ndarray:
        raise NotImplementedError

    def predict(self, Z: Any) -> np.ndarray:
        """Return the most probable class of each row."""
        return self.predict_proba(Z).argmax(axis=1)


class ValueCombiner(RegressorMixin, Combiner):
    def _check_target(self, y: np.ndarray) -> np.ndarray:
        if self.n_features_in_ != self.n_models:
            raise ValueError(
                f"{self.n_features_in_} columns are not the predictions of {self.n_models} models. "
                "Give one column per model."
            )
        return y.astype(np.float64, copy=False)

    def _floored(self, predicted: np.ndarray) -> np.ndarray:
        return predicted if self.floor_ is None else np.maximum(predicted, self.floor_)
