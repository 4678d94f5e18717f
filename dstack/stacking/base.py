"""What the stacks' estimators have in common: parameters, `fit`, and methods that delegate."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, TransformerMixin, is_classifier
from sklearn.utils import Bunch, Tags, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, process_routing
from sklearn.utils.validation import check_is_fitted

from dstack import legacy
from dstack.data.lazy import gather_labels
from dstack.data.partitions import is_lazy
from dstack.data.rows import is_frame
from dstack.data.sklearn_private import visual_block, wants_frames
from dstack.models.average import separate
from dstack.models.metadata import consumed, routing_enabled
from dstack.partitioned.boosters.estimators import has_distributed
from dstack.plan.build import Pair
from dstack.plan.folds import Training
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fit.outcome import FitOutcome
from dstack.stacking.fit.problem import Problem, prepare, settings_of
from dstack.stacking.fit.routing import router_of
from dstack.stacking.fitted import lazy, notebook
from dstack.stacking.fitted.lazy import lazy_on_dask
from dstack.stacking.fitted.stack import FittedStack, Unavailable
from dstack.stacking.parameters import (
    CONSTRAINTS,
    Parameters,
    check_parameters,
    is_dropped,
    is_stack,
)
from dstack.stacking.train import fit_stack, train


class FittedAttribute:
    """An estimator's fitted attribute: a part of its `FittedStack`, absent while that is None."""

    def __init__(self, path: str, on_read: Callable[[Any], None] | None = None) -> None:
        self._path, self._read, self._on_read = path.split("."), attrgetter(path), on_read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, stack: Any, owner: type | None = None) -> Any:
        if stack is None:
            return self
        state = vars(stack)
        value = self._read(state["fitted_"]) if "fitted_" in state else state.get(self._name)
        if value is None:
            raise AttributeError(f"{type(stack).__name__!r} object has no attribute {self._name!r}")
        if self._on_read is not None:
            self._on_read(value)
        return value

    def __set__(self, stack: Any, value: Any) -> None:
        if "fitted_" in vars(stack):
            stack.fitted_ = stack.fitted_.with_part(self._path, value)
        else:  # A subclass may set it on its way to `fit`.
            vars(stack)[self._name] = value

    def __delete__(self, stack: Any) -> None:
        self.__set__(stack, None)


class Consumer(BaseEstimator):
    """Stands in for a stack in metadata routing, and requests groups and weights by default."""

    __metadata_request__fit = {"groups": True, "sample_weight": True}  # noqa: RUF012
    __metadata_request__score = {"sample_weight": True}  # noqa: RUF012

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> None: ...

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> None: ...


class _Transformer(TransformerMixin):
    """Has the `transform` that `set_output` wraps. That wrapper would compute a Dask result."""

    def transform(self: Any, X: Any) -> Any:
        features = self._fitted.predictor.transform(X, self.n_jobs)
        return np.asarray(features) if is_frame(features) and not wants_frames(self) else features


class BaseStacking(_Transformer, MetaEstimatorMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A stack. See `StackingClassifier` for the parameters."""

    estimators: list[tuple[str, Any]]
    final_estimator: Any
    cv: Any
    refit: Any
    n_jobs: int | None
    scoring: Any
    fitted_: FittedStack
    _default_final: Callable[[], Any]

    # Reading this unshares the pipelines' common steps, since the user could refit a pipeline.
    estimators_ = FittedAttribute("predictor.estimators", on_read=separate)
    stack_method_ = FittedAttribute("predictor.methods")
    final_estimator_ = FittedAttribute("predictor.level2.final")
    weights_ = FittedAttribute("predictor.level2.weights")
    schema_ = FittedAttribute("predictor.schema")
    n_features_in_ = FittedAttribute("predictor.n_features")
    feature_names_in_ = FittedAttribute("predictor.feature_names")
    oof_ = FittedAttribute("oof")
    oof_indices_ = FittedAttribute("oof_indices")
    fits_ = FittedAttribute("log.fits")
    errors_ = FittedAttribute("log.errors")
    shortcuts_ = FittedAttribute("log.shortcuts")

    @with_shared_text
    def fit(
        self, X: Any, y: Any, *, groups: Any = None, sample_weight: Any = None, **metadata: Any
    ) -> Self:
        """Fit the base models on the folds, and the final estimator on their predictions.

        If the fit fails, the result of an earlier fit is kept.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection
            The training rows, in any form that the base models accept: an array, a sparse
            matrix, a list, a pandas, polars or Arrow table, or a Dask array or DataFrame.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target. Like `groups` and `sample_weight`, it may be a Dask collection with the
            same partitions as X.
        $groups
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. It is passed to the base models (in a pipeline, to the last
            step) and to the final estimator.
        **metadata : dict
            Passed to the models that request it. This needs
            `sklearn.set_config(enable_metadata_routing=True)`.

        Returns
        -------
        self
            The fitted stack.
        """
        metadata = {"groups": groups, "sample_weight": sample_weight, **metadata}
        with self._prepared(X, y, metadata) as problem:
            fitted = self._fit(problem)
        # Nothing is stored until here, so a fit that fails leaves the earlier one whole.
        self.fitted_ = fitted.labelled_by(X)
        return self

    # AutoStack and the blends differ from a plain stack only in these steps.

    def _prepared(
        self, X: Any, y: Any, metadata: Mapping[str, Any]
    ) -> AbstractContextManager[Problem]:
        """Check the input and draw the folds, for `fit` and `evaluate`."""
        return prepared(self._parameters(), X, y, metadata)

    def _fit(self, problem: Problem) -> FittedStack:
        return fit_stack(problem)

    def _train(
        self, problem: Problem, trainings: Sequence[Training], also: Sequence[Pair] = ()
    ) -> FitOutcome:
        """Train the stacks of an evaluation."""
        return train(problem, trainings, also)

    # Predicting

    @lazy_on_dask
    @with_shared_text
    def transform(self, X: Any) -> Any:
        """Return the base models' predictions, which are the final estimator's input.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples, n_meta_features)
            The predictions, followed by X if `passthrough` is set. `get_feature_names_out`
            names the columns. Dask input gives a lazy Dask collection.
        """
        return super().transform(X)

    def fit_transform(self, X: Any, y: Any = None, **metadata: Any) -> Any:
        """Fit the stack, and return the base models' predictions for the training rows.

        The base models have seen these rows, so the result leaks y. To train another model on
        the predictions, use `oof_` instead.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection
            The training rows.
        y : array-like
            The target. It is required.
        **metadata : dict
            Passed to `fit`, such as `groups` and `sample_weight`.

        Returns
        -------
        ndarray of shape (n_samples, n_meta_features)
            The result of `transform(X)`.
        """
        return self.fit(X, y, **metadata).transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the columns of X, which appear in the result with `passthrough`. They
            must equal `feature_names_in_` if the stack has it.

        Returns
        -------
        ndarray of str
            A name for each column, such as "stackingregressor_ridge".
        """
        return self._fitted.predictor.feature_names_out(input_features)

    def _respond(self, method: str, X: Any, **params: Any) -> Any:
        """Split `params` between the base models and level 2, and return level 2's output."""
        predictor = self._fitted.predictor
        routed = {name for route in predictor.routes.values() for name in route.values()}
        metadata = {name: params[name] for name in routed & params.keys()}
        if params and routing_enabled():
            shared = consumed(self, metadata, method)
            params = {k: v for k, v in params.items() if k not in metadata or k in shared}
        if params and routing_enabled():
            params = process_routing(self, method, **params)["final_estimator_"][method]
        return predictor.respond(method, X, self.n_jobs, metadata, params)

    # Inspecting

    @with_shared_text
    def predictions(self, X: Any = None) -> Any:
        """Return a table of each base model's predictions and the stack's.

        Without X, the table has the out-of-fold predictions of the training rows. Each fold's
        values of "stack" then come from a copy of the final estimator that learnt from the
        other folds (in time order, from the earlier folds). They are slightly optimistic,
        because the base models behind those folds have seen this one.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection, default=None
            New rows to predict. None means the training rows. A slim stack does not keep those,
            and a model file keeps them only with `keep_rows=True`.

        Returns
        -------
        pandas.DataFrame
            The index of X, a column for each model, and a column "stack". They hold the
            predicted value, or the probability of the second class. With more classes or
            targets, each has a column `<name>_<class>`. A model without probabilities shows its
            margins, or its labels' positions in `classes_`. A row that no fold held out has
            NaN. Dask input gives a lazy Dask collection.

        Examples
        --------
        $diabetes_stack
        >>> stack.predictions(X[:2]).round()
           ridge    knn  stack
        0  200.0  181.0  201.0
        1   73.0   81.0   70.0
        """
        self._fitted.predictor.check_names()
        if is_lazy(X):
            return lazy.predictions(self.fitted_, X)
        return self.fitted_.predictions(X, self.n_jobs)

    @with_shared_text
    def leaderboard(
        self, scoring: Any = None, *, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> pd.DataFrame:
        """Score each base model on its out-of-fold predictions, or on new rows.

        No model is fitted. If the stack has tuned `threshold_` or `class_factors_`, each base
        model is tuned in the same way, so that the comparison is fair.

        Parameters
        ----------
        scoring : str or callable, default=None
            The metric. Greater is better, so errors are negative. None means the stack's own
            `scoring`. If that is None too, it is negative RMSE or negative log loss (accuracy,
            if any model has no probabilities).
        X : array-like, sparse matrix, data frame or Dask collection, default=None
            New rows to score on. None means the folds of the training rows.
        y : array-like or Dask collection, default=None
            The target of the new rows.
        sample_weight : array-like or Dask collection, default=None
            The weights of the new rows.

        Returns
        -------
        pandas.DataFrame
            A row for each model, best first. `attrs["scoring"]` names the metric, and
            `attrs["positive"]` its positive class.

            On the folds, the columns are `score` (the mean over the folds), `std` and
            `fit_seconds` (of all the model's fits). After a race there are also `folds` and
            `retired`, and the retired models come last. The stack has no row, because it has
            learnt from these predictions: see `cv_scores`.

            On new rows, the only column is `score`, and there is a row "stack".

        Examples
        --------
        $diabetes_stack
        >>> stack.leaderboard("r2")[["score", "std"]].round(2)
               score   std
        model
        ridge   0.48  0.05
        knn     0.38  0.04
        """
        fitted, scoring = self._fitted, self.scoring if scoring is None else scoring
        if X is None and y is None and sample_weight is None:
            return fitted.leaderboard(scoring)
        if X is None or y is None:
            raise ValueError("A leaderboard of new rows needs both X and y.")
        fitted.predictor.check_names()
        fitted.metric(scoring)  # Check the name first, so that a wrong one costs no predictions.
        if is_lazy(X):
            return lazy.leaderboard(fitted, X, y, scoring, sample_weight)
        given = gather_labels(X, {"y": y, "sample_weight": sample_weight})
        outputs = fitted.outputs(X, self.n_jobs)
        return fitted.score_outputs(outputs, given["y"], scoring, given["sample_weight"])

    @with_shared_text
    def cv_scores(self) -> pd.Series:
        """Compare the stack with its best base model and a constant, on held-out rows.

        All three are scored by the stack's metric, on the rows for which `predictions()` has a
        value of "stack". The rows are scored together and not fold by fold, so the figures
        differ a little from the leaderboard's. The stack's score is slightly optimistic;
        `evaluate` gives a stricter comparison.

        Returns
        -------
        pandas.Series
            The scores "stack", "single model" and "constant". Greater is better. `attrs` has
            the name of the metric ("scoring"), its positive class ("positive"), the name of the
            best base model ("model") and the number of rows ("rows").

        Examples
        --------
        $diabetes_stack
        >>> scores = stack.cv_scores()
        >>> scores.round().to_dict()
        {'stack': -55.0, 'single model': -55.0, 'constant': -77.0}
        >>> scores.attrs["scoring"], scores.attrs["model"]
        ('neg_root_mean_squared_error', 'ridge')
        """
        return self._fitted.cv_scores()

    @property
    @with_shared_text
    def cv_score_(self) -> float:
        """The stack's own score on held-out rows, which is computed when first read.

        Returns
        -------
        float
            `cv_scores()["stack"]`. Greater is better.

        Examples
        --------
        $diabetes_stack
        >>> round(stack.cv_score_)  # the RMSE, with a minus sign
        -55
        """
        with _absent_on_error("cv_score_"):
            return float(self.cv_scores()["stack"])

    @property
    @with_shared_text
    def contributions_(self) -> dict[str, float]:
        """How much the stack relies on each base model.

        A model's contribution is the change in the stack's prediction when that model's
        out-of-fold predictions are shuffled. It does not say what the stack would lose without
        the model, because a similar model could take its place.

        Returns
        -------
        dict
            Each model's share, by name. The shares sum to 1.

        Examples
        --------
        $diabetes_stack
        >>> {name: round(share, 1) for name, share in stack.contributions_.items()}
        {'ridge': 0.8, 'knn': 0.2}
        """
        with _absent_on_error("contributions_"):
            return self._fitted.contributions()

    @property
    def named_estimators_(self) -> Bunch:
        """The fitted base models, by name.

        Returns
        -------
        sklearn.utils.Bunch
            Each fitted model, or "drop" for one that was left out of the stack.
        """
        predictor = self._fitted.predictor
        models = dict(zip(predictor.names, self.estimators_, strict=True))
        return Bunch(**{name: models.get(name, "drop") for name in predictor.listed})

    @property
    def _repr_html_(self) -> Callable[[], str]:
        if get_config()["display"] != "diagram":
            raise AttributeError("_repr_html_ needs scikit-learn's display='diagram'.")
        return lambda: notebook.as_html(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        drawn = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": repr(self), **drawn}

    # Shipping

    @with_shared_text
    def slim(self) -> Self:
        """Return a small copy for serving, which predicts exactly as this stack does.

        The copy drops the training target, the out-of-fold predictions, and the base models
        whose weight is zero. It keeps the schema, the threshold, the intervals, `cv_score_` and
        the default leaderboard.

        Returns
        -------
        estimator
            A fitted stack of the same class. It shares the fitted models with this one.

        Examples
        --------
        $diabetes_stack
        >>> small = stack.slim()
        >>> bool((small.predict(X) == stack.predict(X)).all())
        True
        >>> hasattr(small, "oof_")
        False
        """
        twin, fitted = copy.copy(self), self._fitted.slim()
        # With cv="prefit" the parameters hold fitted models, and some splitters list the rows.
        estimators = [(n, m if n in fitted.predictor.names else "drop") for n, m in self.estimators]
        own: dict[str, Any] = {"estimators": estimators, "memory": None}
        own["cv"] = self.cv if isinstance(self.cv, int | str) else None
        if is_stack(self.final_estimator):
            own["final_estimator"] = fitted.predictor.level2.final
        twin.__dict__.update({name: own[name] for name in own.keys() & vars(twin)}, fitted_=fitted)
        return twin

    @with_shared_text
    def to_sklearn(self) -> Any:
        """Convert the stack to a scikit-learn estimator that does not need dstack.

        The result predicts the same, to rounding. It holds copies of the models without
        dstack's wrappers, and has no schema and no intervals. Give it columns of the same types
        as in `fit`, and do not fit it again.

        Returns
        -------
        estimator
            scikit-learn's `StackingClassifier`, `StackingRegressor` or `VotingClassifier`,
            already fitted. If the stack has `threshold_`, it is inside a
            `FixedThresholdClassifier`.

        Raises
        ------
        ValueError
            If scikit-learn's classes cannot express a part of the stack. The message names the
            part, such as a multilabel target, unequal `class_factors_`, margins or several
            targets with `refit=False`, or AutoStack's own encoders and models.

        Examples
        --------
        $diabetes_stack
        >>> plain = stack.to_sklearn()
        >>> type(plain).__module__.startswith("sklearn.")
        True
        >>> bool(abs(plain.predict(X) - stack.predict(X)).max() < 1e-6)
        True
        """
        from dstack.stacking.fitted.export import to_sklearn

        return to_sklearn(self._fitted.predictor)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), legacy.VERSION_KEY: legacy.STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy.upgraded(type(self), state))

    @property
    def _fitted(self) -> FittedStack:
        """The fitted stack. It avoids scikit-learn's check, which is slow for a single row."""
        if "fitted_" not in vars(self):
            check_is_fitted(self, "fitted_")
        return self.fitted_

    # What scikit-learn expects of an estimator that is made of named models

    # The stack only passes these on, so it has no requests of its own.
    __metadata_request__fit = {"groups": UNUSED, "sample_weight": UNUSED}  # noqa: RUF012

    _parameter_constraints = CONSTRAINTS

    def _parameters(self) -> Parameters:
        """Check all that can be checked without data, and return the parameters as a value."""
        self._validate_params()
        own = self.get_params(deep=False)
        names = [name for name in (*CONSTRAINTS, "scheduler", "memory") if hasattr(self, name)]
        parameters = Parameters(
            owner=type(self).__name__,
            classifier=is_classifier(self),
            default_final=self._default_final,
            **{name: getattr(self, name) for name in names},
        )
        check_parameters(parameters, set(own))
        return parameters

    @property
    def named_estimators(self) -> Bunch:
        """The unfitted base models, by name.

        Returns
        -------
        sklearn.utils.Bunch
            The entries of `estimators`.
        """
        return Bunch(**dict(self.estimators))

    def _named(self) -> dict[str, Any]:
        """Return the models by name, or nothing if `estimators`, which `fit` checks, is invalid."""
        try:
            return dict(self.estimators) if isinstance(self.estimators, list | tuple) else {}
        except (TypeError, ValueError):
            return {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the stack's parameters.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include each base model under its name, and the parameters of the models
            inside the stack as `<name>__<parameter>`.

        Returns
        -------
        dict
            The values, by name.
        """
        parameters = super().get_params(deep=deep)
        for name, model in self._named().items() if deep else ():
            parameters[name] = model
            if hasattr(model, "get_params") and not isinstance(model, type):
                parameters.update({f"{name}__{k}": v for k, v in model.get_params().items()})
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters of the stack, or of the models inside it.

        Parameters
        ----------
        **params : dict
            The new values. `<name>__<parameter>=value` sets a base model's parameter,
            `<name>=model` replaces a base model, and `<name>="drop"` leaves it out.

        Returns
        -------
        self
            This stack.
        """
        if "estimators" in params.keys() & vars(self):
            self.estimators = params.pop("estimators")
        if replaced := {name: params.pop(name) for name in self._named() if name in params}:
            self.estimators = [(name, replaced.get(name, old)) for name, old in self.estimators]
        return super().set_params(**params)

    def _final_template(self) -> Any:
        """Return the estimator that says what level 2 can do, fitted if there is one."""
        if hasattr(self, "final_estimator_"):
            return self.final_estimator_
        unnamed = self.final_estimator is None or isinstance(self.final_estimator, str)
        return self._default_final() if unnamed else self.final_estimator

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe where scikit-learn's metadata routing sends each argument.

        Returns
        -------
        MetadataRouter
            It sends the metadata of `fit` to the base models and the splitter, and that of
            `predict` to the final estimator.
        """
        return router_of(type(self).__name__, self.estimators, self.cv, self._final_template())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # `fit` reports an invalid model.
        with suppress(AttributeError, TypeError, ValueError):
            inputs = [get_tags(m).input_tags for _, m in self.estimators if not is_dropped(m)]
            tags.input_tags.allow_nan = all(each.allow_nan for each in inputs)
            tags.input_tags.sparse = all(each.sparse for each in inputs)
        return tags

    def _sk_visual_block_(self) -> Any:
        names, models = zip(*self.estimators, strict=True)
        final = self._default_final() if self.final_estimator is None else self.final_estimator
        levels = (
            visual_block("parallel", models, names=names, dash_wrapped=False),
            visual_block("parallel", [final], names=["final_estimator"], dash_wrapped=False),
        )
        return visual_block("serial", levels, dash_wrapped=False)


def final_has(method: str) -> Callable[[BaseStacking], bool]:
    """Return a check, for `available_if`, that level 2 has a method."""

    def check(stack: BaseStacking) -> bool:
        if stack.final_estimator is None:  # A stack's methods should not depend on its `scoring`.
            return True
        if isinstance(stack.final_estimator, str) and not hasattr(stack, "final_estimator_"):
            return method != "decision_function"
        return bool(getattr(stack._final_template(), method))

    return check


@contextmanager
def _absent_on_error(name: str) -> Iterator[None]:
    """Raise any error as an `AttributeError`, since notebooks read every attribute."""
    try:
        yield
    except AttributeError:
        raise
    except Exception as error:
        raise Unavailable(f"This stack has no {name}: {error}") from error


@contextmanager
def prepared(
    parameters: Parameters, X: Any, y: Any, metadata: Mapping[str, Any]
) -> Iterator[Problem]:
    """Yield the problem for any input. Partitions can be read until the context is left."""
    settings = settings_of(parameters)
    given = {name: value for name, value in {"y": y, **metadata}.items() if value is not None}
    distributed = has_distributed(parameters.models, parameters.final_estimator)
    if y is not None and (is_lazy(X) or (distributed and not parameters.prefit)):
        from dstack.stacking.fit.partitioned import prepare_partitioned

        with prepare_partitioned(parameters, settings, X, given) as problem:
            yield problem
    else:
        given = gather_labels(X, given)
        yield prepare(parameters, settings, X, given.pop("y", None), given)
