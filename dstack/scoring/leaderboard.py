"""Compare models by predictions that they have already made."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import minimize_scalar

from dstack.data.labels import Classes, check_values, codes_of
from dstack.scoring.predictions import Precomputed, for_model
from dstack.scoring.scorer import Scorer, mean_and_std

_MOST_CONSTANT_CLASSES = 20


def by_fold_table(
    scorer: Scorer,
    by_fold: Mapping[str, tuple[Precomputed, Mapping[int, np.ndarray]]],
    tests: Sequence[np.ndarray],
    seconds: Mapping[str, float],
    retired: Collection[str],
) -> pd.DataFrame:
    """Return a row per model, best first, from its columns for each fold that it has run."""
    rows = []
    for name, (model, folds) in by_fold.items():
        scores = [
            scorer.score(repr(name), model, columns, tests[i])
            for i, columns in folds.items()
            if len(columns)
        ]
        mean, std = mean_and_std(scores)
        std = np.nan if len(folds) == 1 < len(tests) else std
        rows.append((mean, std, seconds[name], len(folds), name in retired))
    names = ["score", "std", "fit_seconds", "folds", "retired"]
    table = pd.DataFrame(rows, pd.Index(by_fold, name="model"), names)
    # A retired model's score comes from fewer folds, so it is not ranked among the rest.
    table = table.sort_values(["retired", "score"], ascending=[True, False], kind="stable")
    return _named(table if retired else table[names[:3]], scorer)


def new_rows_table(
    scorer: Scorer, answers: Mapping[str, tuple[Precomputed, np.ndarray]]
) -> pd.DataFrame:
    """Return a row per model, best first, from its columns for all the scorer's rows."""
    scores = [scorer.score(repr(name), *each, slice(None)) for name, each in answers.items()]
    table = pd.DataFrame({"score": scores}, pd.Index(answers, name="model"))
    return _named(table.sort_values("score", ascending=False, kind="stable"), scorer)


def constant_score(scorer: Scorer) -> float:
    """Return the score of the best constant prediction for the scorer's rows."""
    metric, y, weight, classes = scorer.metric, scorer.y, scorer.weight, scorer.metric.classes

    def loss(answer: Any) -> float:
        return metric.loss_of(np.repeat([answer], len(y), axis=0), y, weight)

    if isinstance(classes, list):
        shares = np.tile(np.average(y, axis=0, weights=weight), (len(y), 1))
        return scorer.score("a constant", for_model("probability", classes), shares, slice(None))
    if classes is not None:
        mass = np.bincount(y, weight, len(classes))
        if not metric.of_labels:
            return -loss(mass / mass.sum())
        # A metric such as F1, or a cost, may favour a rare class.
        codes = np.argsort(-mass)[:_MOST_CONSTANT_CLASSES]
        return -min(metric.loss_of_codes(np.full(len(y), code), y, weight) for code in codes)
    mean = np.average(y, axis=0, weights=weight)
    if y.ndim > 1 or metric.loss == "squared":
        return -min(loss(mean), loss(np.median(y, axis=0)))
    # For a quantile, percentage or logarithmic error, the best constant is far from the mean.
    values = np.sort(y).astype(float)

    def at(share: float) -> float:
        return min(loss(np.interp(share * (len(y) - 1), np.arange(len(y)), values)), 1e300)

    with np.errstate(all="ignore"):
        found = minimize_scalar(at, bounds=(0, 1), method="bounded", options={"maxiter": 30})
    return -min(loss(mean), at(0.5), at(0), float(found.fun))


def _named(table: pd.DataFrame, scorer: Scorer) -> pd.DataFrame:
    table.attrs.update(scoring=scorer.name, positive=scorer.metric.positive)
    return table


def checked_target(y: Any, classes: Classes, shape: tuple[int, ...]) -> np.ndarray:
    """Return the target of new rows as values or class codes. `shape` is that of a training row."""
    y = check_values(y) if classes is None else np.asarray(y.toarray() if sparse.issparse(y) else y)
    y = y[:, 0] if not shape and y.shape[1:] == (1,) else y
    if y.ndim == 0 or y.shape[1:] != shape:
        wanted = f"{shape[0]} columns" if shape else "one value per row"
        raise ValueError(f"y has the shape {y.shape}, but the stack was fitted on {wanted}.")
    if isinstance(classes, list):
        return np.column_stack([codes_of(*each) for each in zip(y.T, classes, strict=True)])
    return y if classes is None else codes_of(y, classes)


def correlation_table(errors: Mapping[str, np.ndarray], weight: np.ndarray | None) -> pd.DataFrame:
    """Return the correlations of the models' errors; NaN for a model whose errors never vary."""
    flat = np.array([each.ravel() for each in errors.values()])
    weight = None if weight is None else weight.repeat(flat.shape[1] // len(weight))
    covariance = np.atleast_2d(np.cov(flat, aweights=weight))
    spread = np.sqrt(covariance.diagonal())
    spread[spread == 0] = np.nan
    return pd.DataFrame(covariance / np.outer(spread, spread), list(errors), list(errors))


def contributions(
    respond: Callable[[dict[str, np.ndarray]], np.ndarray],
    blocks: Mapping[str, np.ndarray],
    weight: np.ndarray | None,
) -> dict[str, float]:
    """Return each model's share of the change in `respond(blocks)` as its rows are shuffled.

    The shares sum to 1, unless no model changes the prediction at all.
    """
    usual = np.asarray(respond(dict(blocks)), dtype=float)
    shuffled = np.random.default_rng(0).permutation(len(usual))
    changes = {}
    for name, block in blocks.items():
        change = np.abs(respond({**blocks, name: block[shuffled]}) - usual)
        changes[name] = np.average(change.reshape(len(usual), -1).sum(axis=1), weights=weight)
    total = sum(changes.values()) or 1.0
    return {name: float(change / total) for name, change in changes.items()}
