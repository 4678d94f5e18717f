"""The losses of single rows that common regression metrics average, for fitting weights by."""

from __future__ import annotations

from typing import Literal

import numpy as np

Loss = Literal["log", "squared", "absolute", "percentage", "squared_log"]


def row_losses(loss: Loss, predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the regression loss of each prediction. The two arrays broadcast."""
    if loss == "squared_log":
        return (to_log(predicted) - np.log1p(y)) ** 2
    errors = np.abs(predicted - y)
    if loss == "percentage":
        return errors / np.maximum(np.abs(y), np.finfo(float).eps)
    return errors if loss == "absolute" else errors**2


def to_log(predicted: np.ndarray) -> np.ndarray:
    """Return log(1 + prediction), counting a negative prediction as zero."""
    return np.log1p(np.maximum(predicted, 0))


def as_least_squares(
    loss: Loss, Z: np.ndarray, y: np.ndarray, weight: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return predictions, target and weights whose squared error approximates `loss`.

    Z has a column per model. An absolute error is a squared error divided by its own size, for
    which the models' typical error on that row is used.
    """
    if loss == "squared_log":
        return to_log(Z), np.log1p(y), weight
    if loss not in ("absolute", "percentage"):
        return Z, y, weight
    own = inverse_sizes(np.abs(Z - y[:, None]).mean(axis=1))
    if loss == "percentage":
        own *= inverse_sizes(y)
    return Z, y, own / own.mean() * (1 if weight is None else weight)


def inverse_sizes(values: np.ndarray, least: float = 0.01) -> np.ndarray:
    """Return weights of one over each value's size, taken as at least `least` of the mean size."""
    sizes = np.abs(values)
    return 1 / np.maximum(sizes / (sizes.mean() or 1.0), least)


def default_losses(output: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's squared error, or its log loss if `output` has a column per class."""
    if output.ndim == 1:
        return (output - y) ** 2
    return -np.log(np.maximum(output[np.arange(len(y)), y], 1e-15))
