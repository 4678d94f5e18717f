"""What a stack held out: a target and predictions for each training row, and what they show.

Anything that needs further fits or predictions is computed on demand, so that `fit` does not pay
for it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dstack.combine.base import sample_rows
from dstack.data.rows import take
from dstack.engine.warnings import warn
from dstack.models.columns import Kind
from dstack.plan.folds import held_out
from dstack.scoring import leaderboard
from dstack.scoring.decision_rule import DecisionRule, needs_rule, tuned_rule
from dstack.scoring.intervals import Intervals
from dstack.scoring.predictions import errors, for_model, for_stack, score_method
from dstack.scoring.scorer import Scorer
from dstack.stacking.fit.level2 import Level2Data, cross_fit, has_own_folds
from dstack.stacking.fitted.predictor import STACK, Blocks, Predictor, split_columns

MOST_CELLS_KEPT = 5_000_000

ByFold = dict[str, tuple[Kind, dict[int, np.ndarray]]]
"""By model, what its columns hold, and its columns for each fold that it has run."""


def group_codes(groups: Any) -> np.ndarray:
    """Return a number for each row's group, in the order of the groups' names."""
    return pd.factorize(np.ravel(groups), sort=True)[0]


@dataclass(eq=False, repr=False, kw_only=True)
class HeldOut:
    """All that a fitted stack holds for each of its training rows, in the order of the fit."""

    y: np.ndarray
    weight: np.ndarray | None
    groups: np.ndarray | None
    """A code for each row's group. The names are never kept."""
    tests: list[np.ndarray]
    """Each fold's test rows."""
    forward: list[int] | None
    """The order of the folds, if they run in time order."""
    oof: np.ndarray
    by_fold: ByFold
    """The predictions that `oof` does not show: those of retired models or overlapping folds."""
    keywords: dict[str, Any]
    """The keywords that the final estimator's `fit` was given."""
    positions: np.ndarray | None = None
    """Where each row is in the user's X, if they are a sample or in another order."""
    sampled: bool = False
    labels: pd.Index | None = None
    """The user's index, unless it is the default one. It may name people, so it is not pickled."""
    had_labels: bool = False
    passed: Any = None
    """With `passthrough`, the rows of X that level 2 learnt from. They are not pickled."""
    stack_scores: np.ndarray | None = None
    """The cached result of `cross_fitted`."""
    from_file: bool = False
    """Whether these rows were read from storage, so that `save` keeps them unless told not to."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"labels": None, "passed": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> HeldOut:
        return HeldOut(**copy.deepcopy(vars(self), memo))

    @property
    def rows(self) -> np.ndarray:
        """The rows that level 2 learnt from."""
        return held_out(self.tests, len(self.y))

    @property
    def order(self) -> np.ndarray | slice:
        """The index that puts the rows in the order of the user's X."""
        positions = self.positions
        in_order = positions is None or (np.diff(positions) > 0).all()
        return slice(None) if in_order else np.argsort(np.asarray(positions))

    def blocks(self, predictor: Predictor) -> Blocks:
        """Return each model's columns of `oof`, with labels as codes."""
        return predictor.in_codes(split_columns(self.oof, predictor.widths))

    def cross_fitted(self, predictor: Predictor) -> np.ndarray:
        """Return level 2's scores for each row, from a fit on other folds; NaN if there is none."""
        if self.stack_scores is not None:
            return self.stack_scores
        rows, features = self.rows, None
        if not has_own_folds(predictor.level2.final):
            if predictor.passthrough and self.passed is None:
                raise ValueError(
                    "With passthrough=True, the stack's held-out predictions need the training "
                    "rows, which this stack no longer has: it was pickled, or they had over "
                    f"{MOST_CELLS_KEPT:,} cells. Store it with dstack.save or slim(); or put the "
                    "final estimator in a stack of its own, whose folds give those predictions."
                )
            blocks = split_columns(self.oof[rows], predictor.widths)
            features = predictor.features(blocks, self.passed)
        data = Level2Data(
            features,
            self.y[rows],
            predictor.classes,
            self.keywords,
            rows,
            self.tests,
            None if self.groups is None else self.groups[rows],
            self.forward,
        )
        metric = None if predictor.scoring is None else predictor.metric()
        found = cross_fit(predictor.level2, data, metric)
        scores = np.full((len(self.y), found.shape[1]), np.nan)
        scores[rows] = found
        self.stack_scores = scores
        return scores

    def predictions(self, predictor: Predictor) -> pd.DataFrame:
        """Return each model's held-out predictions and the stack's, in the order of X."""
        outputs = self.blocks(predictor) | {STACK: self.cross_fitted(predictor)}
        names = predictor.shown_names({name: block.shape[1] for name, block in outputs.items()})
        if self.had_labels and self.labels is None:
            warn(
                "predictions() is indexed by position, because a pickle does not keep the training "
                "rows' index labels. To keep them, use dstack.save(stack, path, keep_rows=True)."
            )
        index = self.positions if self.labels is None else self.labels
        index = None if index is None else index[self.order]
        return pd.DataFrame(predictor.shown(outputs)[self.order], index, names)

    def model_rules(self, predictor: Predictor) -> dict[str, DecisionRule]:
        """Return a decision rule for each base model, if the stack has tuned one for itself."""
        if not (predictor.level2.rule and predictor.scoring is not None):
            return {}
        if not needs_rule(metric := predictor.metric()):
            return {}
        rules = {}
        for name, (kind, folds) in self._folds(predictor).items():
            rows = np.concatenate([self.tests[i] for i in folds] or [self.rows])
            columns = np.concatenate(list(folds.values()) or [self.blocks(predictor)[name]])
            rules[name] = tuned_rule(metric, kind, columns, self.y[rows], self._weight_of(rows))
        return rules

    def leaderboard(
        self,
        predictor: Predictor,
        scoring: Any,
        rules: Mapping[str, DecisionRule],
        seconds: Mapping[str, float],
    ) -> pd.DataFrame:
        """Return each base model's score over the folds, best first."""
        by_fold = self._folds(predictor)
        metric = predictor.metric(scoring, [kind for kind, _ in by_fold.values()])
        answers = {
            name: (rules.get(name, DecisionRule()).for_model(kind, metric), folds)
            for name, (kind, folds) in by_fold.items()
        }
        scorer, retired = Scorer(metric, self.y, self.weight), by_fold.keys() - predictor.names
        return leaderboard.by_fold_table(scorer, answers, self.tests, seconds, retired)

    def scores(self, predictor: Predictor, rules: Mapping[str, DecisionRule]) -> pd.Series:
        """Return the scores of the stack, its best model and a constant, on the same rows."""
        level2, kinds, classes = predictor.level2, predictor.kinds, predictor.classes
        own, blocks = self.cross_fitted(predictor), self.blocks(predictor)
        rows = np.flatnonzero(np.isfinite(own).all(axis=1))
        if not len(rows):
            raise ValueError("A held-out score needs more held-out rows than this stack has.")
        metric = predictor.metric(None, [*kinds.values(), level2.kind])
        scorer, every = Scorer(metric, self.y[rows], self._weight_of(rows)), slice(None)
        single = {
            name: scorer.score(
                repr(name), rules.get(name, DecisionRule()).for_model(kind, metric), found, every
            )
            for name, kind in kinds.items()
            if np.isfinite(found := blocks[name][rows]).all()
        }
        best = max(single, key=lambda name: np.nan_to_num(single[name], nan=-np.inf), default=None)
        own = own[rows]
        whole = for_stack(score_method(level2.final), own.shape[1], classes)
        if classes is not None:
            own = np.column_stack([own, self._codes(predictor, own)])
        scores = pd.Series(
            {
                "stack": scorer.score("the stack", whole, own, every),
                "single model": np.nan if best is None else single[best],
                "constant": leaderboard.constant_score(scorer),
            },
            name="score",
        )
        scores.attrs.update(scoring=metric.name, positive=metric.positive)
        scores.attrs.update(model=best, rows=len(rows))
        return scores

    def contributions(self, predictor: Predictor, most: int, X: Any = None) -> dict[str, float]:
        """Measure on at most `most` rows. X is needed only with `passthrough`."""
        rows = self.rows
        rows = rows[sample_rows(len(rows), self._weight_of(rows), most, seed=0)]
        X, weight = None if X is None else take(X, rows), self._weight_of(rows)
        return leaderboard.contributions(
            lambda blocks: predictor.level2.scores(predictor.features(blocks, X)),
            split_columns(self.oof[rows], predictor.widths),
            None if weight is None else np.abs(weight),
        )

    def error_correlation(self, predictor: Predictor) -> pd.DataFrame:
        """Return the correlations of the models' errors; NaN for a model with none."""
        rows, kinds = self.rows, predictor.kinds
        found = {
            name: errors(kinds[name], columns[rows], self.y[rows], predictor.classes)
            for name, columns in self.blocks(predictor).items()
        }
        return leaderboard.correlation_table(found, self._weight_of(rows))

    def intervals(self, predictor: Predictor) -> Intervals:
        """Learn how large the stack's errors are."""
        predicted, blocks = self.cross_fitted(predictor)[:, 0], self.blocks(predictor)
        columns = np.hstack([blocks[name] for name in predictor.used])
        rows = np.isfinite(predicted + columns.sum(axis=1) + self.y)
        rows &= True if self.weight is None else self.weight > 0
        if not rows.any():
            raise ValueError("predict_interval needs more held-out rows than this stack has.")
        return Intervals(predicted[rows], columns[rows], self.y[rows], self._weight_of(rows))

    def _folds(self, predictor: Predictor) -> ByFold:
        kinds = predictor.kinds
        return {
            name: (kinds[name], {i: columns[test] for i, test in enumerate(self.tests)})
            for name, columns in self.blocks(predictor).items()
        } | self.by_fold

    def _weight_of(self, rows: np.ndarray | Sequence[int]) -> np.ndarray | None:
        return None if self.weight is None else self.weight[rows]

    @staticmethod
    def _codes(predictor: Predictor, scores: np.ndarray) -> np.ndarray:
        """Return the classes that level 2 predicts where it gives these scores."""
        level2, classes = predictor.level2, predictor.classes
        rule = level2.rule or (level2.final.fitted_.rule if has_own_folds(level2.final) else None)
        if rule or (level2.kind == "probability" and isinstance(classes, np.ndarray)):
            return (rule or DecisionRule()).codes(scores)
        return for_model(level2.kind, classes).methods["predict"](scores)
