"""Blend predictions that were made elsewhere: a stack's level 2, with no level 1 to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import KFold
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import get_routing_for_object

from dstack.data.labels import encode_labels
from dstack.data.lazy import gather_labels
from dstack.data.schema import as_pandas
from dstack.engine.job import Done
from dstack.models.columns import to_columns
from dstack.plan.build import Pair, job_key
from dstack.plan.fit import Result
from dstack.plan.folds import DEFAULT_FOLDS, Fold, Training, draw_folds, held_out, is_count
from dstack.stacking import given_predictions as given
from dstack.stacking.base import BaseStacking, Consumer
from dstack.stacking.classifier import StackingClassifier
from dstack.stacking.docstrings import with_shared_text
from dstack.stacking.fit.outcome import FitOutcome
from dstack.stacking.fit.problem import Problem, prepare, settings_of
from dstack.stacking.fit.results import Results, pairs_of
from dstack.stacking.fitted.assemble import assemble
from dstack.stacking.fitted.stack import FitLog, FittedStack
from dstack.stacking.parameters import CONSTRAINTS, Parameters, check_parameters
from dstack.stacking.regressor import StackingRegressor
from dstack.stacking.train import combine, on_all_rows

_SHARED = ("final_estimator", "scoring", "random_state")


class Blend(BaseStacking):
    """A stack whose base models have run elsewhere. See `BlendClassifier` for the parameters."""

    estimators: Any = ()
    n_jobs = 1

    _parameter_constraints = {name: CONSTRAINTS[name] for name in _SHARED} | {"cv": ["cv_object"]}

    def __init__(
        self,
        final_estimator: Any = "auto",
        *,
        scoring: Any = None,
        cv: Any = None,
        random_state: int | None = None,
    ) -> None:
        self.final_estimator = final_estimator
        self.scoring = scoring
        self.cv = cv
        self.random_state = random_state

    @with_shared_text
    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit the final estimator on out-of-fold predictions.

        Parameters
        ----------
        X : data frame
            The base models' predictions, laid out as a stack's `predictions()` gives them. For
            regression, there is one column per model. For classification, there is a column
            `<name>_<class>` for each model and class. With two classes, one column per model is
            enough: the probability of the second class. The columns of "stack" are ignored, and
            so are rows in which every prediction is missing.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target of the same rows, in the same order. A regression may have several
            targets, with a column `<name>_<i>` for each in X, if `final_estimator` is an
            estimator.
        $groups
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, for the final estimator and the scores.

        Returns
        -------
        self
            The fitted blend.

        Raises
        ------
        ValueError
            If the length or the index of X does not match y, if a row has only some of its
            predictions, or if probabilities are outside 0 to 1 or do not sum to 1.

        Warns
        -----
        UserWarning
            If a model's predictions look in-sample or are negatively correlated with y, or if
            no model's are related to y. The check for in-sample predictions finds a forest or a
            booster, but not a model that overfits only a little, such as k-NN.
        """
        return super().fit(X, y, groups=groups, sample_weight=sample_weight)

    def _parameters(self) -> Parameters:
        self._validate_params()
        classify = is_classifier(self)
        parameters = Parameters(
            owner=type(self).__name__,
            classifier=classify,
            default_final=self._default_final,
            estimators=[("model", DummyClassifier() if classify else DummyRegressor())],
            stack_method="predict_proba" if classify else "predict",
            cv="prefit",
            n_jobs=1,
            **{name: getattr(self, name) for name in _SHARED},
        )
        check_parameters(parameters, set())
        return parameters

    @contextmanager
    def _prepared(self, X: Any, y: Any, metadata: Mapping[str, Any]) -> Iterator[Problem]:
        parameters = self._parameters()
        if y is None:
            raise ValueError(
                f"{parameters.owner} requires y to be passed, but the target y is None"
            )
        metadata = gather_labels(None, {"X": X, "y": y, **metadata})
        X, y = metadata.pop("X"), metadata.pop("y")
        given.check_aligned(X, y=y, **metadata)
        classes = encode_labels(y)[1] if parameters.classifier else None
        if isinstance(classes, list):
            raise ValueError(
                "BlendClassifier takes one label per row. For a multilabel y, fit a separate "
                "blend for each label."
            )
        table = as_pandas(X)
        models = given.models_of(table, classes, int(np.prod(np.shape(y)[1:])))
        names = {name for _, model in models for name in model.columns}
        table = table[[name for name in table.columns if name in names]]
        parameters = replace(parameters, estimators=list(models))
        with config_context(enable_metadata_routing=False):
            problem = prepare(parameters, settings_of(parameters), table, y, metadata)
        folds = _folds(self.cv, problem, given.filled_rows(table))
        yield replace(problem, folds=folds, parameters=replace(parameters, cv=folds))

    def _fit(self, problem: Problem) -> FittedStack:
        fitted = assemble(problem, self._train(problem, [on_all_rows(problem)]))
        return replace(fitted, log=FitLog())

    def _train(
        self, problem: Problem, trainings: Sequence[Training], also: Sequence[Pair] = ()
    ) -> FitOutcome:
        pairs = [pair for m in problem.models for each in trainings for pair in pairs_of(m, each)]
        results = _as_results(problem, pairs)
        ensembles = [combine(problem, each, problem.models, results) for each in trainings]
        return FitOutcome(ensembles, results, pairs, {})

    def get_metadata_routing(self) -> Any:
        """Describe the metadata that a blend requests.

        Returns
        -------
        MetadataRequest
            A request for `groups` and `sample_weight`, which the blend uses itself.
        """
        return get_routing_for_object(Consumer())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = False
        return tags

    _sk_visual_block_ = property()  # It is drawn as a single model.


def _folds(cv: Any, problem: Problem, filled: np.ndarray) -> list[Fold]:
    """Return the folds on which level 2 is chosen and scored. They hold out every filled row."""
    target, n = problem.target, len(problem.target.y)
    # A splitter may be the one that made the predictions, so it must count the empty rows too.
    rows, groups = filled if is_count(cv) else np.arange(n), target.metadata.get("groups")
    if is_count(cv) and groups is None and target.classes is None and _is_sorted(target.y[rows]):
        # Each unshuffled fold would hold out a range of y that level 2 has never seen.
        cv = KFold(cv or DEFAULT_FOLDS, shuffle=True, random_state=problem.random_state or 0)
    drawn = draw_folds(
        cv,
        problem.X.iloc[rows],
        target.y[rows],
        None if groups is None else groups[rows],
        classifier=target.classes is not None,
        random_state=problem.random_state,
    )
    folds = [(np.intersect1d(rows[a], filled), np.intersect1d(rows[b], filled)) for a, b in drawn]
    folds = [(train, test) for train, test in folds if len(test)]
    # Level 2 learns only from held-out rows. Rows that no fold holds out, such as the earliest in
    # time, have out-of-fold predictions too, so they get a fold of their own.
    rest = np.setdiff1d(filled, np.concatenate([filled[:0], *(test for _, test in folds)]))
    return [(rest[:0], rest), *folds] if len(rest) else folds


def _is_sorted(y: np.ndarray) -> bool:
    steps = np.diff(y, axis=0)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _as_results(problem: Problem, pairs: Sequence[Pair]) -> Results:
    """Return the given predictions as the results that fits on these splits would have had."""
    y, classes = problem.target.y, problem.target.classes
    rows = held_out([test for _, test in problem.folds], len(y))
    table = problem.X.iloc[rows]
    outputs = {m.name: getattr(m.estimator, m.method)(table) for m in problem.models}
    truth = y[rows] if classes is None else np.eye(len(classes))[y[rows]]
    given.warn_of_doubtful({n: np.reshape(own, truth.shape) for n, own in outputs.items()}, truth)
    results = Results()
    for model, split in pairs:
        columns = None
        if split.test is not None:
            own = outputs[model.name][np.searchsorted(rows, np.asarray(split.test))]
            columns = to_columns(own, model.method, classes)
        result = Result(columns=columns, estimator=model.estimator, seen=None, tokens=[])
        results.done[model, split] = Done(job_key(model, split), result, 0.0, 0.0, "elsewhere")
    return results


@with_shared_text
class BlendClassifier(Blend, StackingClassifier):
    """A classifier that combines out-of-fold probabilities which were made elsewhere.

    A blend is the final estimator of a stack, without the base models. Its X is a table of
    the models' predictions: out-of-fold ones for `fit`, and the same models' predictions of
    new rows for `predict`. Columns are matched by name. A fitted blend works with
    `evaluate`, `save` and the plots of scores.

    Parameters
    ----------
    $blend_parameters

    Attributes
    ----------
    $class_attributes
    $final_attributes

    See Also
    --------
    BlendRegressor : The same for regression.
    StackingClassifier : Fits the base models too.

    Notes
    -----
    If the classes are the numbers 0 and 1, columns such as `model_0` and `model_1` count as
    one model's two probabilities only if one falls as the other rises. Otherwise they count
    as two models.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.model_selection import cross_val_predict
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from dstack import BlendClassifier
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> oof = pd.DataFrame()
    >>> for name, model in [("bayes", GaussianNB()), ("knn", KNeighborsClassifier())]:
    ...     oof[name] = cross_val_predict(model, X, y, method="predict_proba")[:, 1]
    >>> blend = BlendClassifier("pool").fit(oof, y)
    >>> blend.predict(pd.DataFrame({"bayes": [0.1, 0.9], "knn": [0.2, 1.0]}))
    array([0, 1])
    """


@with_shared_text
class BlendRegressor(Blend, StackingRegressor):
    """A regressor that combines out-of-fold predictions which were made elsewhere.

    A blend is the final estimator of a stack, without the base models. Its X is a table of
    the models' predictions: out-of-fold ones for `fit`, and the same models' predictions of
    new rows for `predict`. Columns are matched by name. A fitted blend works with
    `evaluate`, `save` and the plots of scores.

    Parameters
    ----------
    $blend_parameters

    Attributes
    ----------
    $final_attributes

    See Also
    --------
    BlendClassifier : The same for classification.
    StackingRegressor : Fits the base models too.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import cross_val_predict
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> from dstack import BlendRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> oof = pd.DataFrame()
    >>> for name, model in [("ridge", Ridge(0.1)), ("knn", KNeighborsRegressor())]:
    ...     oof[name] = cross_val_predict(model, X, y)
    >>> blend = BlendRegressor("pool").fit(oof, y)
    >>> blend.predict(pd.DataFrame({"ridge": [100, 200], "knn": [120, 180]})).round()
    array([101., 201.])
    """
