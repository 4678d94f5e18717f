"""Compare a fitted stack's base models by their out-of-fold predictions."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dstack.models.columns import Kind, kind_of
from dstack.scoring import predictions
from dstack.scoring.scorer import Scorer, mean_and_std


def leaderboard(stack: Any, scoring: Any = None) -> pd.DataFrame:
    """Return a row per base model, best first. `attrs["scoring"]` names the score."""
    models = _held_out_columns(stack, "A leaderboard")
    held: dict[str, Any] = stack._held_out
    by_fold = {
        name: (kind, {i: columns[test] for i, test in enumerate(held["tests"])})
        for name, (kind, columns) in models.items()
    } | held.get("by_fold", {})
    scorer = Scorer.of(
        scoring,
        held["y"],
        stack._classes,
        held["sample_weight"],
        probabilities=all(kind == "probability" for kind, _ in by_fold.values()),
    )
    rows = []
    for name, (kind, folds) in by_fold.items():
        model = predictions.for_model(kind, stack._classes)
        scores = [
            scorer.score(repr(name), model, columns, held["tests"][i])
            for i, columns in folds.items()
            if len(columns)
        ]
        seconds = sum(fit.seconds for fit in stack.fits_ if fit.model == name)
        rows.append((*mean_and_std(scores), seconds, len(folds), name not in models))
    names = ["score", "std", "fit_seconds", "folds", "retired"]
    table = pd.DataFrame(rows, pd.Index(by_fold, name="model"), names)
    # A retired model's score is of other folds, so it is not ranked among the rest.
    table = table.sort_values(["retired", "score"], ascending=[True, False], kind="stable")
    table = table if table["retired"].any() else table[names[:3]]
    table.attrs["scoring"] = scorer.name
    return table


def error_correlation(stack: Any) -> pd.DataFrame:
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


def _held_out_columns(stack: Any, what: str) -> dict[str, tuple[Kind, np.ndarray]]:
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
