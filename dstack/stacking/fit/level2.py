"""Fit the final estimator on the out-of-fold predictions, on the client."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from dstack.combine import make_combiner, unfitted
from dstack.combine.base import ClassCombiner, Combiner
from dstack.data.labels import Classes
from dstack.data.rows import Positions, indexable, prepend_columns, take, take_metadata
from dstack.engine import threads as thread_limits
from dstack.engine.run import count_cores, worker_threads
from dstack.engine.warnings import collecting
from dstack.models.columns import Kind, Seen, align, kind_of, per_label
from dstack.models.parts import fresh, parts
from dstack.models.relabel import recode
from dstack.models.threads import capped
from dstack.plan.folds import Training, held_out, within
from dstack.scoring.decision_rule import DecisionRule, needs_rule, tuned_rule
from dstack.scoring.metric import Metric, rarer_class
from dstack.scoring.predictions import Precomputed, score_method
from dstack.scoring.splits import Splits, cross_fit_splits, forward_order
from dstack.stacking.fit.input_checks import check_level2
from dstack.stacking.fit.problem import LAST_LAYERS_SHARE, Problem
from dstack.stacking.parameters import is_stack


@dataclass(frozen=True, eq=False)
class Level2:
    """A fitted final estimator, whose output covers all the stack's class codes."""

    final: Any
    classes: Classes
    seen: Seen = None
    """The classes that it has learnt, if those are not all."""
    weights: dict[str, float] | None = None
    """Each model's weight, if a named combiner has one for each."""
    rule: DecisionRule = field(default_factory=DecisionRule)

    @property
    def kind(self) -> Kind:
        """What `scores` gives."""
        return kind_of(self.final, score_method(self.final))

    def respond(self, method: str, features: Any, **params: Any) -> Any:
        """Return the output of one of the final estimator's methods, with the rule applied."""
        if method == "predict" and self.rule:
            return self.rule.codes(self.scores(features, **params))
        if method == "decision_function" and isinstance(self.final, ClassCombiner):
            logs = np.log(np.maximum(self.scores(features, **params), np.finfo(float).tiny))
            return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs
        return self._output(method, features, **params)

    def _output(self, method: str, features: Any, **params: Any) -> Any:
        output = getattr(self.final, method)(features, **params)
        output = align(output, method, self.seen, self.classes)
        if isinstance(self.classes, list) and method == "predict_proba":
            return per_label(output, self.classes)
        return output

    def scores(self, features: Any, **params: Any) -> np.ndarray:
        """Return, as a matrix, the output of the final estimator's most informative method."""
        output = self._output(score_method(self.final), features, **params)
        return np.asarray(output, dtype=float).reshape(len(output), -1)

    def for_scorers(self) -> Precomputed:
        """Return an estimator that predicts as the whole stack does. Its X is the meta-features."""
        names = ("predict", "predict_proba", "decision_function")
        methods = {name: partial(self.respond, name) for name in names if hasattr(self.final, name)}
        return Precomputed(dict(methods), self.classes)


@dataclass(frozen=True)
class Level2Data:
    """What level 2 learns from: the rows that have been held out."""

    features: Any
    y: np.ndarray
    classes: Classes
    keywords: dict[str, Any]
    """The keywords of the final estimator's `fit`."""
    rows: np.ndarray
    """The rows' positions among all those of the stack."""
    tests: Sequence[np.ndarray]
    """Each fold's test rows, as such positions too."""
    groups: np.ndarray | None
    forward: Sequence[int] | None
    """The order of the folds, if they run in time order."""

    @property
    def splits(self) -> Splits:
        """The splits on which level 2 is cross-fitted, as positions among these rows."""
        return cross_fit_splits(self.tests, self.rows, self.groups, self.forward)


def fit_level2(problem: Problem, training: Training, oof: Mapping[str, np.ndarray]) -> Level2:
    """Fit level 2 on the rows of the models' OOF columns that have been held out."""
    target, data = problem.target, _held_out_data(problem, training, oof)
    metric, combiner = metric_of(problem), problem.parameters.combiner
    if metric is not None and problem.parameters.final_estimator is None:
        # The default final estimator would ignore the metric.
        combiner = "auto" if _allows_combiner(problem, oof) else None
    # The final estimator may write into its input, which a decision rule needs again.
    own = replace(data, features=take(data.features)) if needs_rule(metric) else data
    level2 = _fit_final(problem, training, own, combiner, len(oof), metric)
    if combiner is not None and hasattr(level2.final, "weights_"):
        weights = dict(zip(oof, map(float, level2.final.weights_), strict=True))
        level2 = replace(level2, weights=weights)
    binary = isinstance(data.classes, np.ndarray) and len(data.classes) == 2
    tunable = level2.kind == "probability" or (level2.kind == "margin" and binary)
    if metric is None or not (needs_rule(metric) and tunable):
        return level2
    weight = target.metadata.get("sample_weight")
    weight = None if weight is None else weight[training.among_all(data.rows)]
    scores = cross_fit(level2, data, metric)
    return replace(level2, rule=tuned_rule(metric, level2.kind, scores, data.y, weight))


def metric_of(problem: Problem) -> Metric | None:
    """Return the metric that the stack is fitted for, if it was given one."""
    scoring, target = problem.parameters.scoring, problem.target
    rarer = rarer_class(target.y, target.classes)
    return None if scoring is None else Metric.of(scoring, target.classes, rarer)


def _allows_combiner(problem: Problem, oof: Mapping[str, np.ndarray]) -> bool:
    """Whether the user could have named a combiner."""
    classes, parameters = problem.target.classes, problem.parameters
    models = [model for model in problem.models if model.name in oof]
    width = len(classes) if classes is not None and len(classes) > 2 else 1
    if parameters.passthrough or any(block.shape[1] != width for block in oof.values()):
        return False
    if classes is not None and any(model.kind != "probability" for model in models):
        return False
    named = replace(parameters, final_estimator="auto")
    try:
        check_level2(named, models, problem.X, problem.target, problem.folds)
    except ValueError:
        return False
    return True


def _held_out_data(
    problem: Problem, training: Training, oof: Mapping[str, np.ndarray]
) -> Level2Data:
    target, tests = problem.target, [test for _, test in training.folds]
    held = held_out(tests, training.n_rows)
    rows, groups = training.among_all(held), target.metadata.get("groups")
    return Level2Data(
        features_of(problem, {name: block[held] for name, block in oof.items()}, rows),
        target.y[rows],
        target.classes,
        target.routed(problem.final_route, rows),
        held,
        tests,
        None if groups is None else groups[rows],
        forward_order(training.folds),
    )


def _fit_final(
    problem: Problem,
    training: Training,
    data: Level2Data,
    combiner: str | None,
    n_models: int,
    metric: Metric | None,
) -> Level2:
    """Fit the final estimator or the named combiner."""
    final, y, keywords, seen = fresh(problem.final), data.y, data.keywords, None
    if combiner is not None:
        splits = within(training.folds, data.rows, training.n_rows)
        final = make_combiner(
            combiner,
            classifier=data.classes is not None,
            n_models=n_models,
            default=final,
            # With nothing to choose by, "auto" would keep the default, and so ignore the metric.
            splits=data.splits if metric is not None and len(splits) < 2 else splits or None,
            random_state=problem.random_state,
            metric=metric,
        )
    elif problem.target.coded:
        # Under ordered folds, a class can occur only among the rows that are never held out.
        y, keywords, seen = recode(final, y, keywords, data.classes)
    alone = on_one_thread(problem.settings.one_thread, problem.settings.n_jobs)
    with alone, _limited(final), _in_time(final, problem):
        try:
            final.fit(data.features, y, **keywords)
        except Exception as error:
            error.add_note(f"Raised by the final estimator, on {len(y)} rows of predictions.")
            if isinstance(training.whole.fold, int):
                error.add_note(f"In outer fold {training.whole.fold}.")
            raise
    return Level2(final, data.classes, seen)


def cross_fit(level2: Level2, data: Level2Data, metric: Metric | None) -> np.ndarray:
    """Return each row's `scores` by a copy of level 2 that learnt from the other folds.

    A row that no copy can predict, as in the first of folds in time order, has NaN.
    """
    final, seen, y, classes = level2.final, level2.seen, data.y, data.classes
    if isinstance(seen, np.ndarray):  # The final estimator's parameters name these classes only.
        y, classes = np.searchsorted(seen, y), seen
    if has_own_folds(final):
        scores = final.fitted_.cross_fitted()
    else:
        width = Level2(final, classes).scores(take(data.features, slice(1))).shape[1]
        scores = np.full((len(y), width), np.nan)
        for train, test in data.splits:
            if len(train) < 2 or (classes is not None and not np.ptp(y[train])):
                continue
            copy = _fit_copy(final, data, y, classes, train, metric)
            scores[test] = copy.scores(take(data.features, test))
    if not isinstance(seen, np.ndarray):
        return scores
    known = ~np.isnan(scores[:, 0])
    aligned = align(scores[known], score_method(final), seen, data.classes).reshape(known.sum(), -1)
    scores = np.full((len(y), aligned.shape[1]), np.nan)
    scores[known] = aligned
    return scores


def has_own_folds(final: Any) -> bool:
    """Whether a fitted final estimator is a stack with held-out predictions of its own."""
    return is_stack(final) and final.fitted_.has_folds


def _fit_copy(
    final: Any,
    data: Level2Data,
    y: np.ndarray,
    classes: Classes,
    rows: np.ndarray,
    metric: Metric | None,
) -> Level2:
    """Fit a copy of the final estimator on some rows."""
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
    return Level2(copy, classes, seen)


def features_of(problem: Problem, blocks: Mapping[str, np.ndarray], rows: np.ndarray) -> Any:
    """Return what level 2 is given for some of the problem's rows, from the models' columns."""
    parameters = problem.parameters
    return join(blocks, problem.X, rows, passthrough=parameters.passthrough, owner=parameters.owner)


def join(
    blocks: Mapping[str, np.ndarray],
    X: Any,
    rows: Positions = None,
    *,
    passthrough: bool,
    owner: str,
) -> Any:
    """Return each named model's columns, and with `passthrough` those `rows` of X beside them."""
    matrix = np.hstack(list(blocks.values()))
    if not passthrough:
        return matrix
    names = meta_names(owner, {name: block.shape[1] for name, block in blocks.items()})
    return prepend_columns(X if rows is None else take(indexable(X), rows), matrix, names)


def meta_names(owner: str, widths: Mapping[str, int]) -> list[str]:
    """Return scikit-learn's name for each of each model's columns. `owner` is the stack's class."""
    return [
        f"{owner.lower()}_{model}{i if width > 1 else ''}"
        for model, width in widths.items()
        for i in range(width)
    ]


def on_one_thread(wanted: bool, n_jobs: int | None) -> AbstractContextManager[None]:
    """If `wanted` and `n_jobs` asks for one core, limit the whole block to one thread."""
    alone = wanted and n_jobs != -1 and worker_threads() is None and count_cores(n_jobs) == 1
    return thread_limits.limit(1 if alone else None, blas=True)


@contextmanager
def _limited(final: Any) -> Iterator[None]:
    """Limit a fit of level 2 to the caller's share of the threads."""
    with thread_limits.limit(worker_threads(), blas=False), capped(final), _blas(final):
        yield


@contextmanager
def _in_time(final: Any, problem: Problem) -> Iterator[None]:
    """Limit any stack inside level 2 to what is left of `time_limit`, for one fit."""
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
