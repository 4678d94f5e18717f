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
from dstack.stacking.fitted.lazy import lazy_on_dask


class StackingClassifier(ClassifierMixin, BaseStacking):
    """A classifier that learns from the out-of-fold predictions of several base models.

    A drop-in for scikit-learn's class of this name. Each fit of a base model on a fold is a Dask
    task, on this machine's cores or on a cluster.

    Parameters
    ----------
    estimators : list of (str, estimator)
        The base models. "drop" in place of a model leaves it out.
    final_estimator : estimator or {"pool", "greedy", "auto"}, optional
        Level 2, or the name of a combiner. By default `LogisticRegression()`; with `scoring`,
        "auto" wherever a combiner is allowed.
    cv : int, splitter, iterable of (train, test), "prefit" or "in-sample", optional
        By default five stratified folds, which keep groups whole if `fit` is given any.
    stack_method : {"auto", "predict_proba", "decision_function", "predict"}, default="auto"
        What the base models contribute. "auto" takes the first of these that each has.
    n_jobs : int or None, default=-1
        Cores of this machine to use, counted as joblib does. 1 fits in the calling thread.
    passthrough : bool, default=False
        Whether level 2 also gets X.
    verbose : int, default=0
        1 shows a progress bar with the time left.
    scheduler : str, optional
        "tcp://..." or "tls://..." for a cluster; "threads" or "processes" for this machine. By
        default the active `distributed.Client`, if there is one, and otherwise this machine.
    refit : bool, default=True
        False skips the fit on all rows, and predicts with the mean of the fold models.
    memory : str, Path or joblib.Memory, optional
        A folder in which finished fits are kept, so that none is done twice.
    on_error : {"raise", "drop"}, default="raise"
        "drop" warns of a model that fails or crashes, and goes on without it.
    time_limit : float, optional
        Seconds after which to go on with the models that are complete.
    max_meta_rows : int, default=2_000_000
        For Dask collections only: the most rows that level 2 learns from.
    random_state : int, optional
        Fills every seed that is unset. It never turns shuffling on.
    scoring : str or scorer, optional
        What the stack is judged by: a scikit-learn scorer, its name, or a plain name such as "auc".
        It is the default of `leaderboard`, `evaluate` and the race, and "greedy" and "auto" choose
        by it. A scorer of labels sets `threshold_` or, with more classes, `class_factors_`.
    shortcuts : bool, or some of "race" and "oob", default=False
        Less work, for an answer within noise. "race" retires, after each fold, the models that add
        nothing to the others. "oob" fits a forest once, and uses its out-of-bag predictions.
    resources : dict, optional
        What each fit of a model holds, as Dask's workers declare it: `{"xgb": {"GPU": 1}}`.

    Attributes
    ----------
    classes_ : ndarray, or a list of them for a multilabel target
    estimators_ : list
        The fitted base models, without the dropped ones. They know classes by their codes, the
        positions in `classes_`.
    named_estimators_ : Bunch
    final_estimator_ : estimator
    stack_method_ : list of str
    n_features_in_, feature_names_in_
        Where X has columns, and names for them.
    oof_ : ndarray
        The out-of-fold predictions: the columns of `transform` without X, and NaN for a row that
        was never held out.
    oof_indices_ : ndarray
        After a fit on a Dask collection, the position among all rows of each row of `oof_`.
    fits_ : list
        A record per fit, with `model`, `fold` (None for the refit), `seconds`, `worker`, `cached`
        and `started`.
    errors_ : dict
        Why each model that failed or ran late was dropped.
    shortcuts_ : dict
        What a shortcut did to each model that it touched. A retired model is like "drop".
    weights_ : dict
        Each model's weight, where the combiner has one weight per model.
    contributions_ : dict
        How much each model moves the stack's answer, as shares of 1, whatever level 2 is.
    threshold_ : float
        With two classes and a scorer of labels: `predict` gives `classes_[1]` from this
        probability, or else margin, upwards.
    class_factors_ : ndarray
        With more classes and a scorer of labels: `predict` gives the class with the greatest
        probability times factor.
    cv_score_ : float
        The stack's own held-out score, by its metric. `cv_scores()` compares it with others.
    schema_ : Schema
        The training table's columns and their types, if X was a table with named columns.
    fitted_ : FittedStack
        The value that holds all of the above.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> stack = StackingClassifier([("knn", KNeighborsClassifier()), ("nb", GaussianNB())])
    >>> stack.fit(X, y).oof_.shape
    (150, 6)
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
    def predict(self, X: Any, **predict_params: Any) -> Any:
        """Return the predicted labels. `predict_params` go to level 2, or as requested."""
        return decode_labels(self._respond("predict", X, **predict_params), self.classes_)

    @available_if(final_has("predict_proba"))
    @lazy_on_dask
    def predict_proba(self, X: Any, **predict_params: Any) -> Any:
        """Return each class's probability or, if multilabel, that of each label being present."""
        return self._respond("predict_proba", X, **predict_params)

    @available_if(final_has("decision_function"))
    @lazy_on_dask
    def decision_function(self, X: Any, **predict_params: Any) -> Any:
        """Return level 2's margins. Where `scoring` has made it "auto", they are log-odds."""
        return self._respond("decision_function", X, **predict_params)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, whatever `scoring` is. Any input may be a Dask collection."""
        return score_model(self, X, y, sample_weight)
