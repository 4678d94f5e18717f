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
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fitted import lazy
from dstack.stacking.fitted.lazy import lazy_on_dask


@with_shared_text
class StackingRegressor(RegressorMixin, BaseStacking):
    """A regressor that combines several base models, which are fitted in parallel.

    Each base model is fitted on each cross-validation fold, and predicts the rows that the
    fold holds out. A final estimator then learns from these out-of-fold predictions. Every
    fit is a Dask task, on this machine's cores or on a cluster.

    It is a drop-in replacement for scikit-learn's class of the same name, and also accepts
    several targets.

    Parameters
    ----------
    $estimators
    final_estimator : estimator or {"pool", "greedy", "auto"}, default=None
        The regressor that combines the base models' predictions. None means `RidgeCV()` or,
        if `scoring` is given and a combiner can be used, "auto".
    $combiners
    cv : int, splitter, iterable, "prefit" or "in-sample", default=None
        The folds. A number gives that many folds, and None gives five. They are not
        shuffled, and they keep groups together if `fit` is given `groups`.
    $cv
    $stack_parameters

    Attributes
    ----------
    $stack_attributes

    See Also
    --------
    StackingClassifier : The same for classification.
    AutoStackRegressor : Chooses the base models and the preprocessing for you.
    evaluate : Tests whether the stack beats its best base model.

    Notes
    -----
    $refused

    Examples
    --------
    $diabetes_stack
    >>> stack.predict(X[:3]).round()
    array([201.,  70., 172.])
    >>> {name: round(weight, 1) for name, weight in stack.weights_.items()}
    {'ridge': 0.9, 'knn': 0.2}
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
    @with_shared_text
    def predict(self, X: Any, **predict_params: Any) -> Any:
        """Predict the target of each row.

        Parameters
        ----------
        $X
        $predict_params

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predicted values. Dask input gives a lazy Dask collection. For a Dask DataFrame,
            it is a Series named "prediction", or has a column `prediction_<i>` for each target.
        """
        return self._respond("predict", X, **predict_params)

    @with_shared_text
    def predict_interval(self, X: Any, confidence_level: float = 0.9) -> Any:
        """Predict a range that is likely to contain each row's target.

        The interval is prediction ± q * s (normalised conformal prediction). s is the size of
        the error that a small model expects, from the prediction and from how much the base
        models disagree. q is the `confidence_level` quantile of error / s on held-out rows. If
        neither the training targets nor the prediction are negative, the lower bound is not
        negative.

        New rows are covered at about `confidence_level` only if they are as hard to predict as
        the held-out rows. So give `fit` any groups, and check the coverage on recent rows if
        your data changes over time.

        Parameters
        ----------
        $X
        confidence_level : float, default=0.9
            The share of the targets that the intervals should contain, between 0 and 1.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and the upper bound. Dask input gives a lazy Dask collection. For a Dask
            DataFrame, its columns are "low" and "high".

        Raises
        ------
        ValueError
            If the stack has several targets, was fitted with `cv="in-sample"`, or has too few
            held-out rows for this `confidence_level`.

        Examples
        --------
        $diabetes_stack
        >>> low, high = stack.predict_interval(X, confidence_level=0.8).T
        >>> print(f"{((low <= y) & (y <= high)).mean():.1f}")
        0.8
        """
        self._fitted.intervals().check_level(confidence_level)
        if is_lazy(X):
            return lazy.interval(self.fitted_, X, confidence_level)
        return self.fitted_.interval(X, confidence_level, self.n_jobs)

    @with_shared_text
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the given rows, whatever `scoring` is.

        Parameters
        ----------
        $score_parameters

        Returns
        -------
        float
            The coefficient of determination. 1 is perfect, and predicting the mean gives 0.
        """
        return score_model(self, X, y, sample_weight)
