"""Stacking itself: what the classifier and the regressor have in common."""

from __future__ import annotations

import copy
import time
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils import Bunch

from dstack.data.rows import column_names, n_columns
from dstack.partitioned.layout import Partitioned
from dstack.plan.folds import Split, splits_of
from dstack.stacking import oof
from dstack.stacking.checks import CONSTRAINTS
from dstack.stacking.features import join
from dstack.stacking.fitted import fitted_models
from dstack.stacking.lazy import lazy_on_dask
from dstack.stacking.level1 import Level1, Options, fit_level1
from dstack.stacking.level2 import fit_level2
from dstack.stacking.partitioned import posed
from dstack.stacking.prefit import score_prefit
from dstack.stacking.problem import Problem
from dstack.stacking.responses import Responses

_OPTIONAL_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "oof_indices_", "weights_")


# `set_output` would compute a lazy answer, so it wraps only the `transform` of `Responses`.
class BaseStacking(Responses, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A stack. See `StackingClassifier` for the parameters."""

    _parameter_constraints = CONSTRAINTS

    verbose: int
    scheduler: str | None
    refit: bool
    memory: Any
    on_error: str
    time_limit: float | None
    max_meta_rows: int
    random_state: Any

    def fit(
        self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None, **metadata: Any
    ) -> Self:
        """Fit the base models on the folds, and level 2 on their held-out predictions.

        Parameters
        ----------
        X : array, sparse matrix, data frame, list, or Dask array or DataFrame
            The rows, in whatever form the base models take.
        y : array-like
            The target.
        groups : array-like, optional
            Rows with the same label stay on one side of every fold.
        sample_weight : array-like, optional
            Given to the base models and to level 2.
        **metadata
            Routed to the models that request it. Needs `enable_metadata_routing=True`.

        Returns
        -------
        self
        """
        began = time.monotonic()
        metadata = {"groups": groups, "sample_weight": sample_weight, **metadata}
        with posed(self, X, y, metadata, began) as problem:
            options = Options.of(self, began)
            splits = splits_of(problem.folds, refit=self.refit)
            fit_models = score_prefit if self.cv == "prefit" else fit_level1
            level1 = fit_models(problem.models, splits, problem.X, problem.target, options)
        problem = replace(problem, models=level1.survivors(problem.models))
        blocks, rows = oof.assemble(level1, problem.models, splits, len(problem.target.y))
        held_out = {name: block[rows] for name, block in blocks.items()}
        final, seen = fit_level2(problem, join(self, held_out, problem.X, rows), rows)

        # Nothing is stored until here, so a fit that fails leaves the earlier one whole.
        for name in _OPTIONAL_ATTRIBUTES:
            self.__dict__.pop(name, None)
        self._store_data(problem)
        self._store_level1(problem, level1, splits, blocks)
        self.final_estimator_, self._final_seen = final, seen
        if problem.combiner is not None and hasattr(final, "weights_"):
            self.weights_ = dict(zip(blocks, map(float, final.weights_), strict=True))
        return self

    def _store_level1(
        self, problem: Problem, level1: Level1, splits: list[Split], blocks: dict[str, np.ndarray]
    ) -> None:
        models = problem.models
        fitted = fitted_models(level1, models, splits, problem.target.classes)
        by_name = dict(zip(blocks, fitted, strict=True))
        self.estimators_ = fitted
        self.named_estimators_ = Bunch(**{n: by_name.get(n, "drop") for n, _ in self.estimators})
        self.stack_method_ = [model.method for model in models]
        self.errors_ = level1.errors
        self.fits_ = level1.records(models)
        self.oof_ = np.hstack(list(blocks.values()))
        self._model_names = list(blocks)
        self._n_feature_outs = [block.shape[1] for block in blocks.values()]
        self._prefit = self.cv == "prefit"

    def _store_data(self, problem: Problem) -> None:
        # The leaderboard scores `oof_` against these, fold by fold.
        self._held_out = {
            "y": problem.target.y.copy(),
            "sample_weight": copy.copy(problem.target.metadata.get("sample_weight")),
            "tests": [test for _, test in problem.folds],
        }
        if problem.target.classes is not None:
            self.classes_ = problem.target.classes
        X = problem.X
        if isinstance(X, Partitioned):
            X, self.oof_indices_ = X.header, X.indices
        if (width := n_columns(X)) is not None:
            self.n_features_in_ = width
        if (columns := column_names(X)) is not None:
            self.feature_names_in_ = columns

    @lazy_on_dask
    def transform(self, X: Any) -> Any:
        """Return the base models' predictions, followed by X if `passthrough` is set."""
        return super().transform(X)

    def fit_transform(self, X: Any, y: Any = None, **metadata: Any) -> Any:
        """Fit, then transform the same rows. The features that do not leak y are `oof_`."""
        return self.fit(X, y, **metadata).transform(X)

    def leaderboard(self, scoring: Any = None) -> Any:
        """Score each base model on its out-of-fold predictions, with no new fit.

        Parameters
        ----------
        scoring : str or scorer, optional
            As in scikit-learn: greater is better. By default negative log loss (accuracy, if any
            model lacks probabilities), or negative RMSE.

        Returns
        -------
        pandas.DataFrame
            A row per model, best first, with `score`, `std` and `fit_seconds`.
        """
        from dstack.stacking.leaderboard import leaderboard

        return leaderboard(self, scoring)
