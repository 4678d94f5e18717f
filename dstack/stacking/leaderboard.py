"""Compare a fitted stack's base models by their out-of-fold predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dstack.models.columns import Kind, kind_of
from dstack.scoring import predictions
from dstack.scoring.scorer import Scorer, mean_and_std

if TYPE_CHECKING:
    from dstack.stacking.base import BaseStacking


def leaderboard(stack: BaseStacking, scoring: Any = None) -> pd.DataFrame:
    """Return a row per base model, best first. `attrs["scoring"]` names the score."""
    models = _held_out_columns(stack, "A leaderboard")
    held: dict[str, Any] = stack._held_out
    judge = Scorer.of(
        scoring,
        held["y"],
        stack._classes,
        held["sample_weight"],
        probabilities=all(kind == "probability" for kind, _ in models.values()),
    )
    rows = []
    for name, (kind, columns) in models.items():
        stand_in = predictions.for_model(kind, stack._classes)
        scores = [judge.score(repr(name), stand_in, columns[t], t) for t in held["tests"] if len(t)]
        seconds = sum(fit.seconds for fit in stack.fits_ if fit.model == name)
        rows.append((*mean_and_std(scores), seconds))
    table = pd.DataFrame(rows, pd.Index(models, name="model"), ["score", "std", "fit_seconds"])
    table.attrs["scoring"] = judge.name
    return table.sort_values("score", ascending=False, kind="stable")


def error_correlation(stack: BaseStacking) -> pd.DataFrame:
    """Return the correlations of the models' held-out errors; NaN for a model with none."""
    models = _held_out_columns(stack, "The correlation of errors")
    held: dict[str, Any] = stack._held_out
    rows = np.unique(np.concatenate(held["tests"]))
    errors = np.array(
        [
            predictions.errors(kind, columns[rows], held["y"][rows], stack._classes).ravel()
            for kind, columns in models.values()
        ]
    )
    weight = held["sample_weight"]
    weight = None if weight is None else weight[rows].repeat(errors.shape[1] // len(rows))
    covariance = np.atleast_2d(np.cov(errors, aweights=weight))
    spread = np.sqrt(covariance.diagonal())
    spread[spread == 0] = np.nan
    return pd.DataFrame(covariance / np.outer(spread, spread), list(models), list(models))


def _held_out_columns(stack: BaseStacking, what: str) -> dict[str, tuple[Kind, np.ndarray]]:
    check_is_fitted(stack)
    if not stack._held_out["tests"]:
        raise ValueError(
            f"{what} needs held-out predictions, and this stack was fitted with no folds "
            "(cv='prefit' or 'in-sample'). Fit it with a number or a splitter as cv."
        )
    kinds = map(kind_of, stack.estimators_, stack.stack_method_)
    blocks = np.split(stack.oof_, np.cumsum(stack._n_feature_outs)[:-1], axis=1)
    models = zip(stack._model_names, stack.estimators_, kinds, blocks, strict=True)
    return {
        name: (kind, predictions.in_codes(estimator, kind, block, stack._classes))
        for name, estimator, kind, block in models
    }
