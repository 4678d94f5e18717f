"""The race's rule: which models does a combiner need, judged on the rows held out so far?

The combiner has a weight for each model, as a rule not negative. Its loss is approximated by a
quadratic around the best weights, and that quadratic is perturbed as other samples of the rows
would perturb it (a multiplier bootstrap). Models are then taken away, the least weighted first, as
long as the loss that this adds, averaged over the perturbations, stays within a tolerance.

So a weak model that makes different errors stays, since the others cannot replace it. One of two
duplicate models is removed at no cost, after which the other is needed. And with few rows the
perturbations are large, so many models might help, and many stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from dstack.data.labels import Classes
from dstack.models.columns import Kind
from dstack.scoring.losses import Loss, as_least_squares

LEAST_ROWS = 40
LEAST_GROUPS = 10
LEAST_OF_A_CLASS = 10
"""With fewer rows, groups or rows of the second most common class, no model is retired."""

# Where classes are seldom confused, the few errors are all the evidence. So no model is retired
# until the log loss of the held-out rows adds up to this. A logistic regression needs more: its
# penalty then holds it back, and each further model, even a duplicate, lets it be more confident.
_LEAST_LOSS_POOLED, _LEAST_LOSS = 30, 60
# With few perturbations, chance decides which of several similar models stay. Each one costs a
# solve for every model, so a long list gets fewer.
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_SOLVES = 64, 16, 2_048
_MOST_ROWS, _FEWEST_ROWS = 20_000, 1_500
_MOST_PRODUCTS = 1e8  # rows x classes x models x models: what one Newton step multiplies
_STEPS = 6
_MOST_NEGATIVE, _STANDARD_ERRORS = 3, 3.0
_FLOOR = 1e-4


def round_tolerance(share_left: float, held_out: int, rows: int) -> float:
    """Return the share of the loss that a round may give up, to save `share_left` of some fits.

    By chance, a model that does not help seems to gain about 1 / `held_out`, which is allowed for.
    But on a table of few `rows`, chance and real gain cannot be told apart, so less is allowed.
    """
    most = 0.008 * min(1, rows / 2_000)
    return share_left**2 * max(0.0025, min(4 / held_out, most))


def choose_rows(
    y: np.ndarray, classes: Classes, weight: np.ndarray, n_models: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return as many rows as the rule has time for, in order, and the weights that they stand for.

    Rare classes are kept whole as far as possible, and weighted down to their share.
    """
    rows = np.flatnonzero(weight)
    single = isinstance(classes, np.ndarray)
    outputs = len(classes) if single else int(np.prod(y.shape[1:]))  # type: ignore[arg-type]
    most = max(_FEWEST_ROWS, int(min(_MOST_ROWS, _MOST_PRODUCTS / n_models**2) / outputs))
    if len(rows) <= most:
        return rows, weight[rows]
    strata = y[rows] if single else np.zeros(len(rows), dtype=np.intp)
    counts = np.bincount(strata)
    wanted = most * (counts / len(rows) + 1 / np.count_nonzero(counts)) / 2
    chance = np.minimum(1, wanted / np.maximum(counts, 1))[strata]
    drawn = np.random.default_rng(0).random(len(rows)) < chance
    return rows[drawn], weight[rows[drawn]] / chance[drawn]


def useful_models(
    columns: Sequence[np.ndarray],
    kinds: Sequence[Kind],
    y: np.ndarray,
    classes: Classes,
    weight: np.ndarray,
    units: np.ndarray,
    loss: Loss = "squared",
    *,
    tolerance: float,
    free: Sequence[bool] = (),
    pooled: bool = True,
) -> np.ndarray:
    """Mark the models to keep, given each one's held-out columns for the same rows.

    `tolerance` is the share of the loss that may be given up. `units` numbers the rows whose errors
    go together. One class per row is judged by log loss, and any other target by `loss`.

    A model that is `free` of further cost is kept, and so is one whose columns cannot be weighed
    against the others', such as several quantiles. If `pooled`, level 2 is taken to work like
    "pool". Otherwise it adds probabilities, not their logarithms, and may subtract a model.
    """
    single = isinstance(classes, np.ndarray)
    keep = np.ones(len(columns), dtype=bool)
    if not _is_enough(y, classes, weight, units):
        return keep
    width = len(classes) if single else int(np.prod(y.shape[1:]))  # type: ignore[arg-type]
    views = [
        _margins(block, kind, width, pooled) if single else block
        for block, kind in zip(columns, kinds, strict=True)
    ]
    known = [
        i for i, view in enumerate(views) if view.shape[1] == width and np.isfinite(view).all()
    ]
    if len(known) < 2:
        return keep
    F = np.ascontiguousarray(np.array([views[i] for i in known], dtype=float).T)
    share = weight / weight.sum()
    value, gradients, hessian, best = (
        _log_loss(F, y, share) if single else _error(F, y.reshape(len(y), -1), share, loss)
    )
    if single and value * _effective(weight) < (_LEAST_LOSS_POOLED if pooled else _LEAST_LOSS):
        return keep
    samples = np.clip(_MOST_SOLVES // len(known), _FEWEST_SAMPLES, _MOST_SAMPLES)
    noise = np.random.default_rng(0).choice([-1.0, 1.0], (samples // 2, units.max() + 1))[:, units]
    centred = gradients - np.outer(share, gradients.sum(axis=0))
    shifts = np.vstack([noise @ centred, -noise @ centred])
    linear, signs = hessian @ best - gradients.sum(axis=0), np.ones(len(known))
    if not pooled:
        signs = _signs(hessian, linear, np.mean(shifts**2) / hessian.diagonal().mean())
    factor = cholesky(hessian * np.outer(signs, signs))
    targets = solve_triangular(factor, (signs * (linear - shifts)).T, trans="T").T
    stays = np.array(free, dtype=bool)[known] if len(free) else np.zeros(len(known), dtype=bool)
    keep[known] = _eliminate(factor, targets, tolerance * value, stays)
    return keep


def _is_enough(y: np.ndarray, classes: Classes, weight: np.ndarray, units: np.ndarray) -> bool:
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all() or _effective(weight) < LEAST_ROWS:
        return False
    if _effective(np.bincount(units, weight)) < LEAST_GROUPS:
        return False
    if classes is None:
        return True
    sizes = np.bincount(y.ravel().astype(np.intp), minlength=2)
    return bool(np.sort(sizes)[-2] >= LEAST_OF_A_CLASS)


def _effective(weights: np.ndarray) -> float:
    """Return the number of equally weighted rows that carry as much information as these."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def _margins(columns: np.ndarray, kind: Kind, n_classes: int, pooled: bool) -> np.ndarray:
    """Return a model's score for each class, on a scale where models' scores can be added."""
    columns, codes = columns.astype(float), np.arange(n_classes)
    if kind in ("label", "value") and columns.shape[1] == 1:
        return (columns == codes) * 1.0 if kind == "label" else -((columns - codes) ** 2)
    if n_classes == 2 and columns.shape[1] == 1:
        columns = np.hstack([(kind == "probability") - columns, columns])
    return np.log(np.maximum(columns, _FLOOR)) if pooled and kind == "probability" else columns


Quadratic = tuple[float, np.ndarray, np.ndarray, np.ndarray]
"""The least loss, each row's part of its gradient in the weights, its Hessian, and the weights."""


def _log_loss(F: np.ndarray, y: np.ndarray, share: np.ndarray) -> Quadratic:
    """Fit softmax(F @ weights + biases) by Newton's method. F is classes x rows x models."""
    k, n, m = F.shape
    F -= F.mean(axis=0)
    F /= np.maximum(np.sqrt((share @ F**2).sum(axis=0)), 1e-12)
    truth = np.arange(k)[:, None] == y

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        margins = F @ point[:m] + point[m:, None]
        margins -= margins.max(axis=0)
        total = (p := np.exp(margins)).sum(axis=0)
        return float(share @ (np.log(total) - margins[y, np.arange(n)])), p / total

    point = np.r_[np.zeros(m), np.log(np.maximum(truth @ share, 1e-6))]
    value, p = evaluate(point)
    for step in range(_STEPS + 1):
        mass, errors = p * share, (p - truth) * share
        if k == 2:  # One product in place of three, for the most common case.
            spread = mass[0] * p[1]
            scaled = F[1] * (2 * np.sqrt(spread))[:, None]
            across = np.outer([-2, 2], spread @ F[1])
        else:
            apart = F - np.einsum("kn,knm->nm", p, F)
            scaled = (apart * np.sqrt(mass)[:, :, None]).reshape(-1, m)
            across = (mass[:, None] @ apart)[:, 0]
        by_classes = np.diag(mass.sum(axis=1)) - mass @ p.T + 1e-6 * np.eye(k)
        # The biases are free, so they are solved for, and leave a problem in the weights alone.
        follow = np.linalg.solve(by_classes, across)
        hessian = _definite(scaled.T @ scaled - across.T @ follow)
        if step == _STEPS:
            break
        slope = errors.ravel() @ F.reshape(-1, m) - errors.sum(axis=1) @ follow
        change = _least(hessian, hessian @ point[:m] - slope) - point[:m]
        change = np.r_[change, -np.linalg.solve(by_classes, errors.sum(axis=1)) - follow @ change]
        trials = ((scale, *evaluate(point + scale * change)) for scale in (1, 0.5, 0.1))
        better = next((trial for trial in trials if trial[1] < value * (1 - 1e-3)), None)
        if better is None:
            break
        scale, value, p = better
        point = point + scale * change
    return value, np.einsum("kn,knm->nm", errors, F) - errors.T @ follow, hessian, point[:m]


def _error(F: np.ndarray, y: np.ndarray, share: np.ndarray, loss: Loss) -> Quadratic:
    """Fit F @ weights + biases by least squares. F is targets x rows x models."""
    k, n, m = F.shape
    flat: Any = as_least_squares(loss, F.reshape(-1, m), y.T.ravel() * 1.0, np.tile(share, k))
    F, y, mass = flat[0].reshape(k, n, m), flat[1].reshape(k, n), flat[2].reshape(k, n)
    within = mass / mass.sum(axis=1, keepdims=True)
    F = F - within[:, None] @ F
    y = y - (within * y).sum(axis=1, keepdims=True)
    scaled = (F * np.sqrt(mass)[:, :, None]).reshape(-1, m)
    hessian = scaled.T @ scaled
    # Columns of one size make weights comparable. What rounding leaves of a constant is not scaled.
    sizes = np.sqrt(np.maximum(hessian.diagonal(), 1e-18 * hessian.diagonal().max() + 1e-300))
    F, hessian = F / sizes, _definite(hessian / np.outer(sizes, sizes))
    best = _least(hessian, (mass * y).ravel() @ F.reshape(-1, m))
    errors = F @ best - y
    # The quadratic is that of half the squared error, whose rise is also the root's, relatively.
    value = float((mass * errors**2).sum())
    return value, np.einsum("kn,knm->nm", mass * errors, F), hessian, best


def _definite(hessian: np.ndarray) -> np.ndarray:
    """Add a small ridge, so that duplicate and constant models leave the matrix invertible."""
    return hessian + (1e-9 * hessian.diagonal().max() + 1e-300) * np.eye(len(hessian))


def _least(hessian: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Minimise x'Hx / 2 - c'x over x >= 0."""
    factor = cholesky(hessian)
    return _solve(factor, solve_triangular(factor, linear, trans="T"))[0]


def _signs(hessian: np.ndarray, linear: np.ndarray, variance: float) -> np.ndarray:
    """Return -1 for each model that clearly earns a negative weight, and 1 for the others.

    `variance` is that of the gradient, per unit of the Hessian. If every weight could be negative,
    each model would seem to help by chance, and none would be retired.
    """
    signs = np.ones(len(linear))
    for _ in range(_MOST_NEGATIVE):
        weights = signs * _least(hessian * np.outer(signs, signs), signs * linear)
        used, slope = weights != 0, hessian @ weights - linear
        explained = hessian[used] * np.linalg.solve(hessian[used][:, used], hessian[used])
        own = np.maximum(hessian.diagonal() - explained.sum(axis=0), 1e-6 * hessian.diagonal())
        evidence = np.where(used | (signs < 0), 0, slope / np.sqrt(own * variance + 1e-300))
        if evidence.max() < _STANDARD_ERRORS:
            break
        signs[evidence.argmax()] = -1
    return signs


def _solve(factor: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """Minimise |Rx - b|^2 / 2 over x >= 0; return x and that least value."""
    weights, norm = nnls(factor, target, maxiter=100 * len(factor))
    return weights, norm**2 / 2


def _eliminate(
    factor: np.ndarray, targets: np.ndarray, tolerance: float, stays: np.ndarray
) -> np.ndarray:
    """Mark the models that remain after removing as many as the tolerance allows."""
    weights = np.array([_solve(factor, target)[0] for target in targets])
    keep = weights.any(axis=0) | stays
    # The other models are already removed, so the problem shrinks to the span of these.
    basis = np.linalg.qr(factor[:, keep])[0]
    factor, targets = basis.T @ factor, targets @ basis
    losses = ((weights @ factor.T - targets) ** 2).sum(axis=1) / 2
    allowed = losses.mean() + tolerance
    # In a tie the last model is removed first, so that the first of two duplicates stays.
    importance = np.round(weights.mean(axis=0) / (weights.mean(axis=0).max() or 1), 3)
    for model in np.lexsort((-np.arange(len(keep)), importance)):
        if stays[model] or not keep[model] or keep.sum() == 1:
            continue
        keep[model] = False
        new_weights, new_losses = weights.copy(), losses.copy()
        others = factor[:, keep]
        for sample in np.flatnonzero(weights[:, model]):
            new_weights[sample] = 0
            new_weights[sample, keep], new_losses[sample] = _solve(others, targets[sample])
            if new_losses.mean() > allowed:
                keep[model] = True
                break
        else:
            weights, losses = new_weights, new_losses
    keep[0] |= not keep.any()
    return keep
