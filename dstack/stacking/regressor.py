"""The stack for regression."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from sklearn.base import RegressorMixin
from sklearn.linear_model import RidgeCV
from sklearn.utils.metaestimators import available_if

from dstack.data.lazy import score_model
from dstack.data.partitions import is_lazy
from dstack.stacking.base import BaseStacking, final_has
from dstack.stacking.fitted import lazy
from dstack.stacking.fitted.lazy import lazy_on_dask


class StackingRegressor(RegressorMixin, BaseStacking):
    """A regressor that learns from the out-of-fold predictions of several base models.

    A drop-in for scikit-learn's class of this name, which also takes several targets. The
    parameters and attributes are those of `StackingClassifier`, without `stack_method` and
    `classes_`. By default level 2 is `RidgeCV()`, or "auto" with `scoring`, and the five folds
    are not stratified.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> stack = StackingRegressor([("knn", KNeighborsRegressor()), ("ridge", Ridge())])
    >>> stack.fit(X, y).oof_.shape
    (442, 2)
    """

    _default_final = RidgeCV

    def __init__(
        self,
        estimators: list[tuple[str, Any]],
        final_estimator: Any = None,
        *,
        cv: Any = None,
        n_jobs: int | None = -1,
        passthrough: bool = False,
        verbose: int = 0,
        scheduler: str | None = None,
        refit: bool = True,
        memory: Any = None,
        on_error: str = "raise",
        time_limit: float | None = None,
        max_meta_rows: int = 2_000_000,
        random_state: int | None = None,
        scoring: Any = None,
        shortcuts: bool | str | Collection[str] = False,
        resources: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        self.estimators = estimators
        self.final_estimator = final_estimator
        self.cv = cv
        self.n_jobs = n_jobs
        self.passthrough = passthrough
        self.verbose = verbose
        self.scheduler = scheduler
        self.refit = refit
        self.memory = memory
        self.on_error = on_error
        self.time_limit = time_limit
        self.max_meta_rows = max_meta_rows
        self.random_state = random_state
        self.scoring = scoring
        self.shortcuts = shortcuts
        self.resources = resources

    @available_if(final_has("predict"))
    @lazy_on_dask
    def predict(self, X: Any, **predict_params: Any) -> Any:
        """Return the predicted values. `predict_params` go to level 2, or as requested."""
        return self._respond("predict", X, **predict_params)

    def predict_interval(self, X: Any, confidence_level: float = 0.9) -> Any:
        """Return a low and a high end for each row, between which its target is likely to lie.

        The ends come from held-out errors, and are further apart where those were larger. New rows
        are covered at about `confidence_level` if they are like the training rows.

        Returns
        -------
        array of shape (rows, 2)
            A Dask collection is answered with one.
        """
        self._fitted.intervals().check_level(confidence_level)
        if is_lazy(X):
            return lazy.interval(self.fitted_, X, confidence_level)
        return self.fitted_.interval(X, confidence_level, self.n_jobs)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², whatever `scoring` is. Any input may be a Dask collection."""
        return score_model(self, X, y, sample_weight)
