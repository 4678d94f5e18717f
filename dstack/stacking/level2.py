"""Fit the final estimator on the out-of-fold predictions, on the client."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from dstack.combine import make_combiner, unfitted
from dstack.combine.base import ClassCombiner, Combiner
from dstack.data.labels import Classes
from dstack.data.rows import take, take_metadata
from dstack.engine import threads as thread_limits
from dstack.engine.run import worker_threads
from dstack.engine.warnings import collecting
from dstack.models.columns import Seen, align
from dstack.models.parts import fresh, parts
from dstack.models.relabel import recode
from dstack.models.threads import capped
from dstack.plan.folds import Training, held_out, within
from dstack.scoring.metric import Metric, rarer_class
from dstack.scoring.predictions import score_method, scores_of
from dstack.scoring.splits import cross_fit_splits
from dstack.scoring.threshold import best_threshold
from dstack.stacking.features import join
from dstack.stacking.parameters import is_stack
from dstack.stacking.prepare import LAST_LAYERS_SHARE, Problem


@dataclass(frozen=True)
class Level2:
    """A fitted final estimator."""

    final: Any
    seen: Seen
    """The classes that it has learnt, if those are not all."""
    weights: dict[str, float]
    """Each model's weight; empty unless a named combiner has one for each."""
    threshold: float | None = None
    """Where to cut between two classes, for a scorer of labels."""


@dataclass(frozen=True)
class Level2Data:
    """What level 2 learns from: the rows that have been held out."""

    features: Any
    y: np.ndarray
    classes: Classes
    keywords: dict[str, Any]
    """Those of the final estimator's `fit`."""
    rows: np.ndarray
    """The rows' positions among all those of the stack."""
    tests: Sequence[np.ndarray]
    """Each fold's test rows, as such positions too."""


def fit_level2(problem: Problem, training: Training, oof: Mapping[str, np.ndarray]) -> Level2:
    """Fit level 2 on the rows of a stack's OOF matrix that have been held out."""
    target, data = problem.target, _held_out_data(problem, training, oof)
    metric = None
    if (scoring := problem.parameters.scoring) is not None:
        metric = Metric.of(scoring, data.classes, rarer_class(target.y, data.classes))
    cuts = metric is not None and metric.of_labels and len(np.asarray(data.classes)) == 2
    # The final estimator may write into its input, which a threshold needs again.
    own = replace(data, features=take(data.features)) if cuts else data
    final, seen = _fit_final(problem, training, own, len(oof), metric)
    threshold = None
    if metric is not None and cuts and (method := score_method(final)) != "predict":
        weight = target.metadata.get("sample_weight")
        threshold = best_threshold(
            metric,
            cross_fit(final, seen, data, metric)[:, -1],
            data.y,
            None if weight is None else weight[training.among_all(data.rows)],
            usual=0.5 if method == "predict_proba" else 0.0,
        )
    weights = getattr(final, "weights_", ()) if problem.parameters.combiner is not None else ()
    return Level2(final, seen, dict(zip(oof, map(float, weights), strict=False)), threshold)


def _held_out_data(
    problem: Problem, training: Training, oof: Mapping[str, np.ndarray]
) -> Level2Data:
    target, tests = problem.target, [test for _, test in training.folds]
    held = held_out(tests, training.n_rows)
    rows = training.among_all(held)
    features = features_of(problem, {name: block[held] for name, block in oof.items()}, rows)
    keywords = target.routed(problem.final_route, rows)
    return Level2Data(features, target.y[rows], target.classes, keywords, held, tests)


def _fit_final(
    problem: Problem, training: Training, data: Level2Data, n_models: int, metric: Metric | None
) -> tuple[Any, Seen]:
    """Fit the final estimator or the named combiner. Return it, and the classes that it saw."""
    final, y, keywords, seen = fresh(problem.final), data.y, data.keywords, None
    if (combiner := problem.parameters.combiner) is not None:
        final = make_combiner(
            combiner,
            classifier=data.classes is not None,
            n_models=n_models,
            default=final,
            splits=within(training.folds, data.rows, training.n_rows) or None,
            random_state=problem.random_state,
            metric=metric,
        )
    elif problem.target.coded:
        # Under ordered folds, a class can occur only among the rows that are never held out.
        y, keywords, seen = recode(final, y, keywords, data.classes)
    with _limited(final), _in_time(final, problem):
        try:
            final.fit(data.features, y, **keywords)
        except Exception as error:
            error.add_note(f"Raised by the final estimator, on {len(y)} rows of predictions.")
            if isinstance(training.whole.fold, int):
                error.add_note(f"In outer fold {training.whole.fold}.")
            raise
    return final, seen


def cross_fit(final: Any, seen: Seen, data: Level2Data, metric: Metric | None) -> np.ndarray:
    """Return each row's `scores_of` a copy of the fitted `final` that learnt from the other folds.

    A row that no copy can predict, as in the first of folds in time order, has NaN.
    """
    y, classes, method = data.y, data.classes, score_method(final)
    if isinstance(seen, np.ndarray):  # The final estimator's parameters name these classes only.
        y, classes = np.searchsorted(seen, y), seen
    if has_own_folds(final):
        scores = final._cross_fitted
    else:
        width = scores_of(final, None, classes, take(data.features, slice(1))).shape[1]
        scores = np.full((len(y), width), np.nan)
        for train, test in cross_fit_splits(data.tests, data.rows):
            if len(train) < 2 or (classes is not None and not np.ptp(y[train])):
                continue
            copy, own_seen = _fit_copy(final, data, y, classes, train, metric)
            scores[test] = scores_of(copy, own_seen, classes, take(data.features, test))
    if not isinstance(seen, np.ndarray):
        return scores
    known = ~np.isnan(scores[:, 0])
    aligned = align(scores[known], method, seen, data.classes).reshape(known.sum(), -1)
    scores = np.full((len(y), aligned.shape[1]), np.nan)
    scores[known] = aligned
    return scores


def has_own_folds(final: Any) -> bool:
    """Whether a fitted final estimator is a stack with held-out predictions of its own."""
    return is_stack(final) and bool(final._held_out["tests"])


def _fit_copy(
    final: Any,
    data: Level2Data,
    y: np.ndarray,
    classes: Classes,
    rows: np.ndarray,
    metric: Metric | None,
) -> tuple[Any, Seen]:
    """Fit a copy of the final estimator on some rows. Return it, and the classes that it saw."""
    y, keywords, seen = y[rows], take_metadata(data.keywords, rows, len(y)), None
    if isinstance(final, Combiner):
        copy = unfitted(final, metric)
    else:
        copy = fresh(final)
        y, keywords, seen = recode(copy, y, keywords, classes)
    try:
        with _limited(copy), collecting():  # The fit on all rows has given the warnings.
            copy.fit(take(data.features, rows), y, **keywords)
    except Exception as error:
        error.add_note(f"Raised by the final estimator, cross-fitted on {len(rows)} of its rows.")
        raise
    return copy, seen


def features_of(problem: Problem, blocks: Mapping[str, np.ndarray], rows: np.ndarray) -> Any:
    """Return what level 2 is given for some of the problem's rows, from the models' columns."""
    parameters = problem.parameters
    return join(blocks, problem.X, rows, passthrough=parameters.passthrough, owner=parameters.owner)


@contextmanager
def _limited(final: Any) -> Iterator[None]:
    """Hold a fit of level 2 to the caller's share of the threads."""
    with thread_limits.limit(worker_threads(), blas=False), capped(final), _blas(final):
        yield


@contextmanager
def _in_time(final: Any, problem: Problem) -> Iterator[None]:
    """Hold any stack inside level 2 to what is left of `time_limit`, for one fit."""
    deadline, limit = problem.settings.deadline, problem.parameters.time_limit
    layers = [(part, part.time_limit) for _, part, _ in parts(final) if is_stack(part)]
    if deadline is not None and limit is not None:
        left = max(0.0, deadline - time.monotonic()) + LAST_LAYERS_SHARE * limit
        for layer, own in layers:
            layer.time_limit = min(left, own or left)
    yield
    for layer, own in layers:
        layer.time_limit = own


def _blas(final: Any) -> AbstractContextManager[Any]:
    """Keep logistic regression to one BLAS thread: with more it is up to ten times slower.

    NumPy and SciPy each bring a pool, and the solver's small steps go from one to the other.
    The limit is the whole process's, so a worker, which may have other jobs, sets none.
    """
    slowed = isinstance(final, LogisticRegression | ClassCombiner) and worker_threads() is None
    return thread_limits.limit_blas(1) if slowed else nullcontext()
