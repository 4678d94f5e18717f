"""The stack for classification."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from sklearn.base import ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.utils.metaestimators import available_if

from dstack.data.labels import decode_labels
from dstack.data.lazy import score_model
from dstack.stacking.base import BaseStacking, FittedAttribute, final_has
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fitted.lazy import lazy_on_dask


@with_shared_text
class StackingClassifier(ClassifierMixin, BaseStacking):
    """A classifier that combines several base models, which are fitted in parallel.

    Each base model is fitted on each cross-validation fold, and predicts the rows that the
    fold holds out. A final estimator then learns from these out-of-fold predictions. Every
    fit is a Dask task, on this machine's cores or on a cluster.

    It is a drop-in replacement for scikit-learn's class of the same name.

    Parameters
    ----------
    $estimators
    final_estimator : estimator or {"pool", "greedy", "auto"}, default=None
        The classifier that combines the base models' predictions. None means
        `LogisticRegression()` or, if `scoring` is given and a combiner can be used, "auto".
    $combiners
    cv : int, splitter, iterable, "prefit" or "in-sample", default=None
        The folds. A number gives that many stratified folds, and None gives five. They are
        not shuffled, and they keep groups together if `fit` is given `groups`.
    $cv
    stack_method : {"auto", "predict_proba", "decision_function", "predict"}, default="auto"
        The method whose output each base model contributes. "auto" takes the first of the
        three that the model has.
    $stack_parameters

    Attributes
    ----------
    $class_attributes
    $stack_attributes

    See Also
    --------
    StackingRegressor : The same for regression.
    AutoStackClassifier : Chooses the base models and the preprocessing for you.
    evaluate : Tests whether the stack beats its best base model.

    Notes
    -----
    With a multilabel target, `classes_` is a list with one array for each label.

    $refused

    Examples
    --------
    $iris_stack
    >>> stack.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> stack.leaderboard("accuracy")["score"].round(2).to_dict()
    {'knn': 0.97, 'bayes': 0.95}
    """

    _default_final = LogisticRegression

    classes_ = FittedAttribute("predictor.level2.classes")
    threshold_ = FittedAttribute("predictor.level2.rule.threshold")
    class_factors_ = FittedAttribute("predictor.level2.rule.factors")

    def __init__(
        self,
        estimators: list[tuple[str, Any]],
        final_estimator: Any = None,
        *,
        cv: Any = None,
        stack_method: str = "auto",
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
        self.stack_method = stack_method

    @available_if(final_has("predict"))
    @lazy_on_dask
    @with_shared_text
    def predict(self, X: Any, **predict_params: Any) -> Any:
        """Predict the class of each row.

        If the stack has `threshold_` or `class_factors_`, they decide the class.

        Parameters
        ----------
        $X
        $predict_params

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            The predicted labels. Dask input gives a lazy Dask collection. For a Dask DataFrame,
            it is a Series named "prediction".
        """
        return decode_labels(self._respond("predict", X, **predict_params), self.classes_)

    @available_if(final_has("predict_proba"))
    @lazy_on_dask
    @with_shared_text
    def predict_proba(self, X: Any, **predict_params: Any) -> Any:
        """Predict the probability of each class for each row.

        Parameters
        ----------
        $X
        $predict_params

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`. With a multilabel target, each column
            is the probability that one label is present. Dask input gives a lazy Dask
            collection. For a Dask DataFrame, its columns are `proba_<class>`.
        """
        return self._respond("predict_proba", X, **predict_params)

    @available_if(final_has("decision_function"))
    @lazy_on_dask
    @with_shared_text
    def decision_function(self, X: Any, **predict_params: Any) -> Any:
        """Return the final estimator's margins for each row.

        If `scoring` has made "auto" the final estimator, the margins are log-odds.

        Parameters
        ----------
        $X
        $predict_params

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, the margin of the second class. Otherwise, one column per class.
            Dask input gives a lazy Dask collection. For a Dask DataFrame, it is a Series named
            "margin", or has the columns `margin_<class>`.
        """
        return self._respond("decision_function", X, **predict_params)

    @with_shared_text
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the given rows, whatever `scoring` is.

        Parameters
        ----------
        $score_parameters

        Returns
        -------
        float
            The share of the rows whose class is predicted correctly.
        """
        return score_model(self, X, y, sample_weight)
