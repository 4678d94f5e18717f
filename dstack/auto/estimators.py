"""The two AutoStack estimators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import Tags, TransformerTags
from sklearn.utils.metadata_routing import get_routing_for_object

from dstack.auto.configurations import NAMES
from dstack.auto.problem import AutoProblem, Choices, prepared_table
from dstack.auto.train import fit_portfolio, train_portfolio
from dstack.data.messages import taking_notes
from dstack.data.sklearn_private import Interval
from dstack.plan.build import Pair
from dstack.plan.folds import Training
from dstack.stacking.base import BaseStacking, Consumer, FittedAttribute
from dstack.stacking.classifier import StackingClassifier
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fit.outcome import FitOutcome
from dstack.stacking.fit.problem import Problem
from dstack.stacking.fitted.stack import FittedStack
from dstack.stacking.parameters import CONSTRAINTS, Parameters, check_parameters
from dstack.stacking.regressor import StackingRegressor

_SHARED = ("scoring", "cv", "time_limit", "n_jobs", "random_state", "verbose", "resources")


class AutoStack(BaseStacking, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A stack that chooses its own models. See `AutoStackClassifier` for the parameters."""

    final_estimator, passthrough = "auto", False

    notes_ = FittedAttribute("log.notes")
    n_samples_ = FittedAttribute("log.rows_learnt")

    _parameter_constraints = {  # noqa: RUF012
        "budget": [None, Interval(Real, 0, None, closed="neither")],
        "models": [None, list, tuple],
        "estimators": [list, tuple],
        **{name: CONSTRAINTS[name] for name in _SHARED},
        "cv": ["cv_object"],
        "time": [None, str, Integral],
        "types": [None, Mapping],
        "refit": [None, "boolean"],
    }

    def __init__(
        self,
        budget: float | None = None,
        *,
        scoring: Any = None,
        models: Sequence[str] | None = None,
        estimators: Sequence[tuple[str, Any]] = (),
        cv: Any = None,
        time: Any = None,
        types: Mapping[str, str] | None = None,
        refit: bool | None = None,
        time_limit: float | None = None,
        scheduler: str | None = None,
        n_jobs: int | None = -1,
        memory: Any = None,
        random_state: int | None = None,
        verbose: int = 0,
        resources: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        self.budget = budget
        self.scoring = scoring
        self.models = models
        self.estimators = estimators  # type: ignore[assignment]
        self.cv = cv
        self.time = time
        self.types = types
        self.refit = refit
        self.time_limit = time_limit
        self.scheduler = scheduler
        self.n_jobs = n_jobs
        self.memory = memory
        self.random_state = random_state
        self.verbose = verbose
        self.resources = resources

    @with_shared_text
    def fit(self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Infer the columns' types, check the table, and fit a stack on it.

        Parameters
        ----------
        X : data frame, array-like, or Dask DataFrame or array
            A raw table, which may hold numbers, categories, text, dates and missing values.
        y : array-like of shape (n_samples,)
            The target: one class or one number for each row.
        $groups
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. Only the ratios of the weights matter. A model that accepts
            no weights learns from rows that are drawn in proportion to them.

        Returns
        -------
        self
            The fitted stack. Its `notes_` say what was decided about the table.
        """
        with taking_notes() as notes:
            super().fit(X, y, groups=groups, sample_weight=sample_weight)
        self.notes_ = notes
        return self

    def _parameters(self) -> Parameters:
        """Check all that can be checked without data. `estimators` are the user's own alone."""
        self._validate_params()
        if unknown := [name for name in self.models or () if name not in NAMES]:
            raise ValueError(
                f"models has {unknown[0]!r}, which is not in the portfolio. Choose from "
                f"{', '.join(NAMES)}; or pass a model of your own in estimators."
            )
        if self.models is not None and not (self.models or self.estimators):
            raise ValueError("models is empty. Name some, or leave it at None for the portfolio.")
        if self.time is True:
            raise ValueError(
                "time=True names no column. Give a column's name, or None to detect it."
            )
        parameters = Parameters(
            owner=type(self).__name__,
            classifier=is_classifier(self),
            default_final=self._default_final,
            estimators=list(self.estimators),
            final_estimator="auto",
            stack_method="predict_proba" if is_classifier(self) else "predict",
            on_error="drop",
            **{name: getattr(self, name) for name in (*_SHARED, "scheduler", "memory")},
        )
        any_model = DummyClassifier() if is_classifier(self) else DummyRegressor()
        portfolio = [(name, any_model) for name in NAMES if name not in self._named()]
        with_all = replace(parameters, estimators=[*self.estimators, *portfolio])
        check_parameters(with_all, set(self.get_params(deep=False)))
        return parameters

    @contextmanager
    def _prepared(self, X: Any, y: Any, metadata: Mapping[str, Any]) -> Iterator[Problem]:
        choices = Choices(self.budget, self.models, self.time, self.types, self.refit)
        # The portfolio's pipelines expect weights to reach the last step without any routing.
        with (
            config_context(enable_metadata_routing=False, transform_output="default"),
            prepared_table(self._parameters(), choices, X, y, metadata) as problem,
        ):
            yield problem

    def _train(
        self, problem: Problem, trainings: Sequence[Training], also: Sequence[Pair] = ()
    ) -> FitOutcome:
        assert isinstance(problem, AutoProblem)
        return train_portfolio(problem, trainings, also)

    def _fit(self, problem: Problem) -> FittedStack:
        assert isinstance(problem, AutoProblem)
        return fit_portfolio(problem)

    def get_metadata_routing(self) -> Any:
        """Describe the metadata that AutoStack requests.

        Returns
        -------
        MetadataRequest
            A request for `groups` and `sample_weight`, which AutoStack passes to its models
            itself.
        """
        return get_routing_for_object(Consumer())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan, inputs.string, inputs.sparse = True, True, False
        tags.target_tags.multi_output = False
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    _sk_visual_block_ = property()  # It is drawn as a single model.


@with_shared_text
class AutoStackClassifier(AutoStack, StackingClassifier, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A classifier that builds its own stack for a raw table, within a time budget.

    AutoStack infers each column's type, preprocesses the columns, chooses folds that do not
    leak, and stacks a set of built-in models. The table may hold numbers, categories, text,
    dates and missing values. A fitted AutoStack works with `evaluate`, `explain`, `save`
    and the plots, but not with `to_sklearn`.

    Parameters
    ----------
    $auto_parameters

    Attributes
    ----------
    $class_attributes
    $auto_attributes

    See Also
    --------
    AutoStackRegressor : The same for regression.
    StackingClassifier : Stacks the models that you choose.
    explain : Shows which columns led to a prediction.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dstack import AutoStackClassifier
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> y = y.map({0: "setosa", 1: "versicolor", 2: "virginica"})
    >>> stack = AutoStackClassifier(models=["linear", "kernel"], n_jobs=1).fit(X, y)
    >>> stack.predict(X.iloc[[0, 50, 100]]).tolist()
    ['setosa', 'versicolor', 'virginica']
    """


@with_shared_text
class AutoStackRegressor(AutoStack, StackingRegressor, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A regressor that builds its own stack for a raw table, within a time budget.

    AutoStack infers each column's type, preprocesses the columns, chooses folds that do not
    leak, and stacks a set of built-in models. The table may hold numbers, categories, text,
    dates and missing values. A fitted AutoStack works with `evaluate`, `explain`, `save`
    and the plots, but not with `to_sklearn`.

    If no training target is negative, no prediction is negative.

    Parameters
    ----------
    $auto_parameters

    Attributes
    ----------
    $auto_attributes

    See Also
    --------
    AutoStackClassifier : The same for classification.
    StackingRegressor : Stacks the models that you choose.
    explain : Shows which columns led to a prediction.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from dstack import AutoStackRegressor
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> stack = AutoStackRegressor(models=["linear"], scoring="r2", n_jobs=1).fit(X, y)
    >>> round(stack.cv_score_, 1)
    0.5
    """
