"""Stacking written out as a plain loop, with none of dstack's code: the tests' second opinion."""

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing as rows_of


def fit(model, X, y, rows, weights=None):
    keywords = {}
    if weights is not None:
        prefix = f"{model.steps[-1][0]}__" if isinstance(model, Pipeline) else ""
        keywords[f"{prefix}sample_weight"] = np.asarray(weights)[rows]
    return clone(model).fit(rows_of(X, rows), np.asarray(y)[rows], **keywords)


def columns(fitted, X, classes=None):
    """Probabilities of `classes` (only the second, of two), or else predicted values."""
    if classes is None:
        values = fitted.predict(X)
        return values.reshape(len(values), -1)
    known = dict(zip(fitted.classes_, fitted.predict_proba(X).T, strict=True))
    zeros = 0 * next(iter(known.values()))
    full = np.column_stack([known.get(label, zeros) for label in classes])
    return full[:, 1:] if len(classes) == 2 else full


def out_of_fold(models, X, y, folds, classes=None, weights=None):
    """Return the matrix, and each model's fold fits."""
    blocks, fits = [], []
    for _, model in models:
        per_row = [[] for _ in range(len(y))]
        fits.append([fit(model, X, y, train, weights) for train, _ in folds])
        for fitted, (_, test) in zip(fits[-1], folds, strict=True):
            for row, values in zip(test, columns(fitted, rows_of(X, test), classes), strict=True):
                per_row[row].append(values)
        blocks.append([np.mean(got, axis=0) if got else values * np.nan for got in per_row])
    return np.hstack(blocks), fits


def out_of_bag(model, X, y, classes=None, weights=None):
    """Return a forest's columns for the rows that its trees left out, and its one fit."""
    key = f"{model.steps[-1][0]}__oob_score" if isinstance(model, Pipeline) else "oob_score"
    fitted = fit(clone(model).set_params(**{key: True}), X, y, np.arange(len(y)), weights)
    forest = fitted[-1] if isinstance(model, Pipeline) else fitted
    if classes is None:
        return forest.oob_prediction_[:, None], [[fitted]]
    return forest.oob_decision_function_[:, int(len(classes) == 2) :], [[fitted]]


def stack(models, final, X, y, folds, new, *, classes=None, weights=None, refit=True, bagged=()):
    """Return the OOF matrix, the meta-features of `new`, and the fitted final estimator."""
    blocks, features = [], []
    for name, model in models:
        if name in bagged:
            block, [fits] = out_of_bag(model, X, y, classes, weights)
        else:
            block, [fits] = out_of_fold([(name, model)], X, y, folds, classes, weights)
        if refit:
            fits = [fit(model, X, y, np.arange(len(y)), weights)]
        blocks.append(block)
        features.append(np.mean([columns(each, new, classes) for each in fits], axis=0))
    matrix = np.hstack(blocks)
    held = np.flatnonzero(~np.isnan(matrix[:, 0]))
    return matrix, np.hstack(features), fit(final, matrix, y, held, weights)
