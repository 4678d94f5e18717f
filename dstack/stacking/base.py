"""Stacking itself: what the classifier and the regressor have in common."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from dstack.data.labels import Classes
from dstack.data.rows import column_names, is_frame, n_columns, take
from dstack.data.sklearn_private import wants_frames
from dstack.plan.columns import align
from dstack.plan.folds import Split, splits_of
from dstack.plan.metadata import routing_enabled
from dstack.plan.spread.layout import Spread
from dstack.stacking import oof
from dstack.stacking.checks import CONSTRAINTS
from dstack.stacking.composition import Composition
from dstack.stacking.features import check_input_features, in_fitted_order, join, meta_names
from dstack.stacking.fitted import fitted_models
from dstack.stacking.lazy import lazy_on_dask
from dstack.stacking.level1 import Level1, Options, fit_level1
from dstack.stacking.level2 import fit_level2
from dstack.stacking.partitioned import posed
from dstack.stacking.predict import Predictor
from dstack.stacking.prefit import score_prefit
from dstack.stacking.problem import Problem

_OPTIONAL_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "oof_indices_", "weights_")


def final_has(method: str) -> Callable[[BaseStacking], bool]:
    """Return a check, for `available_if`, that level 2 has a method."""

    def check(stack: BaseStacking) -> bool:
        if isinstance(stack.final_estimator, str) and not hasattr(stack, "final_estimator_"):
            return method != "decision_function"
        return bool(getattr(stack._final_template(), method))

    return check


class BaseStacking(TransformerMixin, Composition):
    """A stack. See `StackingClassifier` for the parameters."""

    _parameter_constraints = CONSTRAINTS

    n_jobs: int | None
    passthrough: bool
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
        if isinstance(X, Spread):
            X, self.oof_indices_ = X.header, X.indices
        if (width := n_columns(X)) is not None:
            self.n_features_in_ = width
        if (columns := column_names(X)) is not None:
            self.feature_names_in_ = columns

    @property
    def _classes(self) -> Classes:
        return getattr(self, "classes_", None)

    def _check_fitted(self) -> None:
        """scikit-learn's check reads every model's tags, which is felt when predicting one row."""
        if not hasattr(self, "final_estimator_"):
            check_is_fitted(self)

    def _features(self, X: Any, *, for_level2: bool) -> Any:
        """Return the meta-features. Level 2 has no use for those of a model with no weight."""
        weights = getattr(self, "weights_", {}) if for_level2 else {}
        used = [i for i, name in enumerate(self._model_names) if weights.get(name) != 0] or [0]
        predictor = Predictor(
            [self.estimators_[i] for i in used],
            [self.stack_method_[i] for i in used],
            self._classes,
        )
        if (ordered := in_fitted_order(self, X)) is not X:
            # Most models refuse reordered columns, and should; LightGBM would misread them.
            predictor.columns(take(X, slice(1)), n_jobs=1)
            X = ordered
        found = predictor.as_given(X) if self._prefit else predictor.columns(X, self.n_jobs)
        by_place = dict(zip(used, found, strict=True))
        blocks = {
            name: by_place[i] if i in by_place else np.zeros((len(found[0]), width))
            for i, (name, width) in enumerate(
                zip(self._model_names, self._n_feature_outs, strict=True)
            )
        }
        return join(self, blocks, X)

    def _respond(self, method: str, X: Any, **params: Any) -> Any:
        """Return what level 2 makes of the rows, in terms of all the class codes."""
        self._check_fitted()
        if params and routing_enabled():
            params = process_routing(self, method, **params)["final_estimator_"][method]
        output = getattr(self.final_estimator_, method)(
            self._features(X, for_level2=True), **params
        )
        return align(output, method, self._final_seen, self._classes)

    def transform(self, X: Any) -> Any:
        """Return the base models' predictions, followed by X if `passthrough` is set."""
        self._check_fitted()
        features = self._features(X, for_level2=False)
        return np.asarray(features) if is_frame(features) and not wants_frames(self) else features

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`."""
        check_is_fitted(self)
        inputs = check_input_features(self, input_features)
        names = meta_names(self, self._model_names, self._n_feature_outs)
        return np.asarray([*names, *inputs] if self.passthrough else names, dtype=object)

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


# Outside the wrapper that `set_output` puts on `transform`, which would compute a lazy answer.
BaseStacking.transform = lazy_on_dask(BaseStacking.transform)  # type: ignore[method-assign]
