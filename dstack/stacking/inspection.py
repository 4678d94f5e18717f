"""What a fitted stack can say of itself: its models' predictions, their scores and their shares.

What takes further fits or predictions is worked out when it is first asked for, so that `fit`
does not pay for it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dstack.combine.base import sample_rows
from dstack.data.labels import decode_labels
from dstack.data.lazy import gather_labels
from dstack.data.partitions import is_lazy
from dstack.data.rows import indexable, is_per_row, n_columns, take
from dstack.engine.warnings import collecting
from dstack.models.columns import Kind, kind_of, per_label
from dstack.models.metadata import final_route
from dstack.partitioned.callers_code import respond_checked
from dstack.plan.folds import held_out
from dstack.scoring import predictions as precomputed
from dstack.scoring.leaderboard import (
    by_fold_table,
    checked_target,
    contributions,
    correlation_table,
    new_rows_table,
)
from dstack.scoring.metric import Metric
from dstack.scoring.scorer import Scorer
from dstack.stacking.input_checks import check_lengths, check_weights
from dstack.stacking.lazy import copy_for_workers
from dstack.stacking.level2 import Level2Data, cross_fit, has_own_folds
from dstack.stacking.prepare import Problem
from dstack.stacking.responses import Responses
from dstack.stacking.results import Fit

STACK = "stack"
STACK_CODES = "stack__codes"  # No model's name can hold two underscores.

_CONTRIBUTION_ROWS = 2_000
_CONTRIBUTION_ROWS_IN_FIT = 200
_MOST_CELLS_KEPT = 5_000_000


class Inspection(Responses):
    """The methods that read a stack's held-out predictions, or compare its models on new rows."""

    oof_: np.ndarray
    fits_: list[Fit]
    _held_out: dict[str, Any]
    """`y`, `sample_weight` and each fold's `tests`; the other keys are missing from 0.1.0."""
    _passed: Any = None
    """With `passthrough`, the rows of X that level 2 learnt from. They are never pickled."""

    def predictions(self, X: Any = None) -> Any:
        """Return each base model's predictions, and then the stack's.

        Parameters
        ----------
        X : optional
            New rows. By default the training rows, as they were predicted while held out. "stack"
            is then level 2 cross-fitted on the folds, which is slightly optimistic.

        Returns
        -------
        pandas.DataFrame
            With the index of X. A column per model, then "stack", of values or of the second
            class's probability; `<name>_<class>` with more classes or targets. A Dask collection
            is answered with one.
        """
        self._check_names()
        if is_lazy(X):
            columns = self._column_names(self._widths())
            return respond_checked(copy_for_workers(self), "_prediction_matrix", X, float, columns)
        if X is None:
            self._check_held_out("predictions() without X", allow_prefit=True)
            outputs = self._oof_blocks() | {STACK: self._cross_fitted}
            index = self._held_out.get("index", getattr(self, "oof_indices_", None))
        else:
            outputs, index = self._outputs(X), X.index if hasattr(X, "iloc") else None
        columns = self._column_names({name: block.shape[1] for name, block in outputs.items()})
        return pd.DataFrame(self._shown(outputs), index, columns)

    def leaderboard(
        self, scoring: Any = None, *, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> pd.DataFrame:
        """Score each base model on its out-of-fold predictions, or on new rows. Nothing is fitted.

        Parameters
        ----------
        scoring : str or scorer, optional
            Greater is better. By default the stack's own `scoring`; without one, negative log loss
            (accuracy, if any model lacks probabilities) or negative RMSE.
        X, y, sample_weight : optional
            New rows, which may be Dask collections. Only then is there a row "stack".

        Returns
        -------
        pandas.DataFrame
            A row per model, best first, with `score`; over the folds also `std` and `fit_seconds`.
            `attrs["scoring"]` names the metric, and `attrs["positive"]` its positive class.
        """
        if X is None and y is None and sample_weight is None:
            return self._leaderboard_of_folds(scoring)
        if X is None or y is None:
            raise ValueError("A leaderboard of new rows needs both X and y.")
        self._check_names()
        self._metric(scoring)  # A wrong name should cost no predictions.
        if not is_lazy(X):
            given = gather_labels(X, {"y": y, "sample_weight": sample_weight})
            return self._score_outputs(
                self._outputs(X), given["y"], scoring, given["sample_weight"]
            )
        widths = self._widths()
        names = [str(i) for i in range(sum(widths.values()))]
        lazy = respond_checked(copy_for_workers(self), "_output_matrix", X, float, names)
        given = gather_labels(None, {"X": lazy, "y": y, "sample_weight": sample_weight})
        outputs = _split(np.asarray(given["X"]), list(widths), list(widths.values()))
        return self._score_outputs(outputs, given["y"], scoring, given["sample_weight"])

    @cached_property
    def contributions_(self) -> dict[str, float]:
        """Each model's share of the change in the stack's answer as its columns are shuffled."""
        self._check_fitted()
        if self.passthrough or not hasattr(self, "oof_"):
            raise AttributeError(
                "contributions_ need the training rows, and were not measured while this stack had "
                "them: it was fitted by dstack 0.1.0, or its level 2 does not predict numbers."
            )
        return self._contributions(None, _CONTRIBUTION_ROWS)

    def _store_held_out(self, problem: Problem, by_fold: dict[str, Any]) -> None:
        """Keep, at the end of a fit, what the methods here need besides `oof_`."""
        target, X, tests = problem.target, problem.X, [test for _, test in problem.folds]
        rows = held_out(tests, len(target.y))
        self._held_out = {
            "y": target.y.copy(),
            "sample_weight": copy.copy(target.metadata.get("sample_weight")),
            "tests": tests,
            "by_fold": by_fold,
            # Others, such as callbacks or a validation set, may be large or may not pickle.
            "keywords": {
                name: value
                for name, value in target.routed(problem.final_route, rows).items()
                if np.isscalar(value) or is_per_row(name, value, len(rows))
            },
        }
        if not self.passthrough:
            return
        X = indexable(X)
        # What level 2 predicts is its own affair, and must not make a finished fit fail.
        with suppress(Exception), collecting():
            self.contributions_ = self._contributions(X, _CONTRIBUTION_ROWS_IN_FIT)
        cells = getattr(X, "nnz", len(target.y) * (n_columns(X) or 1))
        if cells <= _MOST_CELLS_KEPT and not has_own_folds(self.final_estimator_):
            self._passed = take(X, rows)

    def _keep_index(self, X: Any) -> None:
        """Keep the labels that the user's own table has for the rows of `oof_`."""
        if hasattr(X, "iloc") and not is_lazy(X):
            self._held_out["index"] = X.index[getattr(self, "oof_indices_", slice(None))]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_passed"}

    @property
    def _held_rows(self) -> np.ndarray:
        return held_out(self._held_out["tests"], len(self.oof_))

    @cached_property
    def _cross_fitted(self) -> np.ndarray:
        """Level 2's scores for the rows of `oof_`, each from a fit on other folds; else NaN."""
        held, rows, final = self._held_out, self._held_rows, self.final_estimator_
        features = None
        if not has_own_folds(final):
            if self.passthrough and self._passed is None:
                raise ValueError(
                    "With passthrough=True, the stack's held-out predictions need the training "
                    "rows, which this stack no longer has: it was pickled, or they had over "
                    f"{_MOST_CELLS_KEPT:,} cells. Store it with dstack.save or slim(); or put the "
                    "final estimator in a stack of its own, whose folds give those predictions."
                )
            features = self._join(self._blocks_of(rows), self._passed)
        keywords = held.get("keywords")
        if keywords is None:  # The stack is from 0.1.0.
            names = [] if held["sample_weight"] is None else ["sample_weight"]
            keywords = {key: held[name][rows] for key, name in final_route(final, names).items()}
        data = Level2Data(features, held["y"][rows], self._classes, keywords, rows, held["tests"])
        metric = None if self.scoring is None else self._metric(None)
        found = cross_fit(final, self._final_seen, data, metric)
        scores = np.full((len(self.oof_), found.shape[1]), np.nan)
        scores[rows] = found
        return scores

    def _contributions(self, X: Any, most: int) -> dict[str, float]:
        """Measure on at most `most` rows. X is needed only with `passthrough`."""
        rows, weight = self._held_rows, self._held_out["sample_weight"]
        some = sample_rows(len(rows), None if weight is None else weight[rows], most, seed=0)
        X = None if X is None else take(X, rows[some])

        def respond(blocks: dict[str, np.ndarray]) -> np.ndarray:
            features = self._join(blocks, X)
            final, seen = self.final_estimator_, self._final_seen
            return precomputed.scores_of(final, seen, self._classes, features)

        weight = None if weight is None else np.abs(weight[rows[some]])
        return contributions(respond, self._blocks_of(rows[some]), weight)

    def _blocks_of(self, rows: np.ndarray | slice) -> dict[str, np.ndarray]:
        """Return each model's columns of `oof_`, as level 2 was given them."""
        return _split(self.oof_[rows], self._model_names, self._n_feature_outs)

    def _oof_blocks(self) -> dict[str, np.ndarray]:
        """Return each model's columns of `oof_`, with labels as codes."""
        return self._in_codes(self._blocks_of(slice(None)))

    def _in_codes(self, blocks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: precomputed.in_codes(estimator, kind, blocks[name], self._classes)
            for estimator, (name, kind) in zip(self.estimators_, self._kinds.items(), strict=True)
        }

    @property
    def _kinds(self) -> dict[str, Kind]:
        kinds = map(kind_of, self.estimators_, self.stack_method_)
        return dict(zip(self._model_names, kinds, strict=True))

    def _outputs(self, X: Any) -> dict[str, np.ndarray]:
        """Return the matrices that `_score_outputs` takes, from one pass over rows in memory.

        They are each model's columns, level 2's `scores_of` under `STACK` and, for a classifier,
        the predicted codes under `STACK_CODES`.
        """
        self._check_names()
        blocks, X = self._level1(X, self._model_names)
        final, seen, classes = self.final_estimator_, self._final_seen, self._classes
        scores = precomputed.scores_of(final, seen, classes, self._join(blocks, X))
        outputs = self._in_codes(blocks) | {STACK: scores}
        if classes is not None:
            whole = precomputed.for_level2(final, seen, classes, getattr(self, "threshold_", None))
            codes = whole.methods["predict"](self._join(blocks, X))
            outputs[STACK_CODES] = np.reshape(codes, (len(scores), -1))
        return outputs

    def _score_outputs(
        self, outputs: Mapping[str, np.ndarray], y: Any, scoring: Any, sample_weight: Any
    ) -> pd.DataFrame:
        """Return the leaderboard of new rows, given their `_outputs` and their labels or values."""
        classes, method = self._classes, precomputed.score_method(self.final_estimator_)
        y = checked_target(y, classes, self._target_shape)
        weight = check_weights(sample_weight, len(y))
        check_lengths(outputs[STACK], y=y, sample_weight=weight)
        answers = {
            name: (precomputed.for_model(kind, classes), outputs[name])
            for name, kind in self._kinds.items()
        }
        whole = np.hstack([outputs[name] for name in (STACK, STACK_CODES) if name in outputs])
        answers[STACK] = precomputed.for_stack(method, outputs[STACK].shape[1], classes), whole
        kinds = [*self._kinds.values(), kind_of(self.final_estimator_, method)]
        return new_rows_table(Scorer(self._metric(scoring, kinds), y, weight), answers)

    def _labels(self, proba: np.ndarray) -> np.ndarray:
        """Return the labels for a probability per class: by `threshold_`, or the most probable."""
        cut = getattr(self, "threshold_", None)
        codes = proba.argmax(axis=1) if cut is None else precomputed.above(proba, cut)
        return decode_labels(codes, self.classes_)

    def _metric(self, scoring: Any, kinds: Sequence[Kind] = ()) -> Metric:
        """Resolve a method's `scoring`, for models of these kinds."""
        return Metric.of(
            self.scoring if scoring is None else scoring,
            self._classes,
            self._rarer,
            probabilities=all(kind == "probability" for kind in kinds),
        )

    def _leaderboard_of_folds(self, scoring: Any) -> pd.DataFrame:
        self._check_held_out("A leaderboard")
        held, kinds = self._held_out, self._kinds
        by_fold = {
            name: (kinds[name], {i: columns[test] for i, test in enumerate(held["tests"])})
            for name, columns in self._oof_blocks().items()
        } | held.get("by_fold", {})
        metric = self._metric(scoring, [kind for kind, _ in by_fold.values()])
        seconds = {name: sum(f.seconds for f in self.fits_ if f.model == name) for name in by_fold}
        scorer = Scorer(metric, held["y"], held["sample_weight"])
        return by_fold_table(scorer, by_fold, held["tests"], seconds, by_fold.keys() - kinds.keys())

    def _error_correlation(self) -> pd.DataFrame:
        """Return the correlations of the models' held-out errors; NaN for a model with none."""
        self._check_held_out("The correlation of errors")
        rows, held, kinds = self._held_rows, self._held_out, self._kinds
        errors = {
            name: precomputed.errors(kinds[name], columns[rows], held["y"][rows], self._classes)
            for name, columns in self._oof_blocks().items()
        }
        weight = held["sample_weight"]
        return correlation_table(errors, None if weight is None else weight[rows])

    def _widths(self) -> dict[str, int]:
        """Return the number of columns in each of the `_outputs`, as Dask needs it beforehand."""
        classes, targets = self._classes, int(np.prod(self._target_shape))
        method, width = precomputed.score_method(self.final_estimator_), targets
        if isinstance(classes, np.ndarray) and method != "predict":
            width = len(classes) if method == "predict_proba" or len(classes) > 2 else 1
        widths = dict(zip(self._model_names, self._n_feature_outs, strict=True)) | {STACK: width}
        return widths if classes is None else widths | {STACK_CODES: targets}

    def _output_matrix(self, X: Any) -> np.ndarray:
        return np.hstack(list(self._outputs(X).values()))

    def _prediction_matrix(self, X: Any) -> np.ndarray:
        return self._shown(self._outputs(X))

    def _shown(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the columns of `predictions`."""
        classes, blocks = self._classes, [outputs[name] for name in self._model_names]
        if isinstance(classes, list):
            blocks = [
                per_label(block, classes) if kind == "probability" else block
                for block, kind in zip(blocks, self._kinds.values(), strict=True)
            ]
        return np.hstack([*blocks, outputs[STACK][:, -1:] if self._binary else outputs[STACK]])

    def _column_names(self, widths: Mapping[str, int]) -> list[str]:
        """Return the names of the columns of `predictions`, given the widths of the `_outputs`."""
        classes, names = self._classes, []
        for name in [*self._model_names, STACK]:
            width = len(classes) if isinstance(classes, list) else widths[name]
            if width == 1 or (name == STACK and self._binary):
                names.append(name)
            else:
                by_class = isinstance(classes, np.ndarray) and width == len(classes)
                names += [
                    f"{name}_{each}" for each in (self.classes_ if by_class else range(width))
                ]
        return names

    @property
    def _binary(self) -> bool:
        return isinstance(self._classes, np.ndarray) and len(self._classes) == 2

    def _check_names(self) -> None:
        self._check_fitted()
        if STACK in self._model_names:
            raise ValueError(
                "'stack' names the stack's own predictions. Give that base model another name."
            )

    def _check_held_out(self, what: str, *, allow_prefit: bool = False) -> None:
        self._check_fitted()
        if not hasattr(self, "oof_"):
            raise ValueError(
                f"{what} needs held-out predictions, and a slim stack keeps none. Ask the stack "
                "that it was made from, or give it new rows."
            )
        if not (self._held_out["tests"] or (allow_prefit and self._prefit)):
            raise ValueError(
                f"{what} needs held-out predictions, and this stack was fitted with no folds "
                "(cv='prefit' or 'in-sample'). Fit it with a number or a splitter as cv."
            )


def _split(
    matrix: np.ndarray, names: Sequence[str], widths: Sequence[int]
) -> dict[str, np.ndarray]:
    return dict(zip(names, np.split(matrix, np.cumsum(widths)[:-1], axis=1), strict=True))
