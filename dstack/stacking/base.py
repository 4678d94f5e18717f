"""Stacking itself: what the classifier and the regressor have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
from sklearn.utils import Bunch

from dstack.data.lazy import gather_labels
from dstack.data.partitions import is_lazy
from dstack.data.rows import column_names, n_columns
from dstack.data.schema import schema_of
from dstack.partitioned.boosters.estimators import has_distributed
from dstack.plan.build import Pair
from dstack.plan.folds import Training
from dstack.scoring.metric import rarer_class
from dstack.stacking.lazy import lazy_on_dask
from dstack.stacking.parameters import Parameters
from dstack.stacking.prepare import Problem, prepare, settings_of
from dstack.stacking.shipping import Shipping
from dstack.stacking.train import Trained, train

# What a fit does not always set, and so must not keep from the fit before it.
_OPTIONAL_ATTRIBUTES = (
    *("n_features_in_", "feature_names_in_", "oof_indices_", "weights_", "threshold_"),
    *("contributions_", "_cross_fitted", "_passed", "_intervals", "_no_intervals", "_all_widths"),
)


# `set_output` would compute a lazy answer, so it wraps only the `transform` of `Responses`.
class BaseStacking(Shipping, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A stack. See `StackingClassifier` for the parameters."""

    refit: bool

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
        metadata = {"groups": groups, "sample_weight": sample_weight, **metadata}
        with self._prepared(X, y, metadata) as problem:
            training = Training.of(problem.folds, len(problem.target.y), refit=self.refit)
            trained = self._train(problem, [training])
        # Nothing is stored until here, so a fit that fails leaves the earlier one whole.
        self._store(problem, trained)
        self._keep_index(X)
        return self

    def _prepared(
        self, X: Any, y: Any, metadata: Mapping[str, Any]
    ) -> AbstractContextManager[Problem]:
        """Check the input and draw the folds, for `fit` and `evaluate`. AutoStack overrides it."""
        return prepared(self._parameters(), X, y, metadata)

    def _train(
        self, problem: Problem, trainings: Sequence[Training], also: Sequence[Pair] = ()
    ) -> Trained:
        """Train a stack for each of `trainings`. AutoStack overrides it to spend its budget."""
        return train(problem, trainings, also)

    def _store(self, problem: Problem, trained: Trained) -> None:
        """Set the fitted attributes."""
        (stack,), target = trained.stacks, problem.target
        for name in _OPTIONAL_ATTRIBUTES:
            self.__dict__.pop(name, None)
        self.estimators_ = trained.results.fitted(stack.models, stack.training, target.classes)
        by_name = dict(zip(stack.oof, self.estimators_, strict=True))
        names = [name for name, _ in problem.parameters.estimators]
        self.named_estimators_ = Bunch(**{name: by_name.get(name, "drop") for name in names})
        self.stack_method_ = [model.method for model in stack.models]
        self.final_estimator_, self._final_seen = stack.level2.final, stack.level2.seen
        if stack.level2.weights:
            self.weights_ = stack.level2.weights
        if stack.level2.threshold is not None:
            self.threshold_ = stack.level2.threshold
        self.oof_ = np.hstack(list(stack.oof.values()))
        self.errors_ = trained.errors
        self.fits_ = [] if problem.parameters.prefit else trained.records(problem.models)
        self.shortcuts_ = stack.shortcuts(problem.models)
        self._model_names = list(stack.oof)
        self._n_feature_outs = [block.shape[1] for block in stack.oof.values()]
        self._predict_routes = {m.name: m.predict_route for m in stack.models if m.predict_route}
        self._prefit = problem.parameters.prefit
        self._target_shape, self._rarer = target.y.shape[1:], rarer_class(target.y, target.classes)
        if target.classes is not None:
            self.classes_ = target.classes
        X = problem.X
        if problem.partitioned:
            X, self.oof_indices_ = X.header, X.indices
        self._schema = schema_of(X)
        if (width := n_columns(X)) is not None:
            self.n_features_in_ = width
        if (columns := column_names(X)) is not None:
            self.feature_names_in_ = columns
        self._store_held_out(problem, stack.beyond_oof(trained.results, target.classes))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Supply what stacks that were pickled by an earlier release lack."""
        if "estimators_" in state and "_rarer" not in state:
            y = state["_held_out"]["y"]
            rarer = rarer_class(y, state.get("classes_"))
            state = {"shortcuts_": {}, "_target_shape": y.shape[1:], "_rarer": rarer, **state}
        super().__setstate__(state)

    @lazy_on_dask
    def transform(self, X: Any) -> Any:
        """Return the base models' predictions, followed by X if `passthrough` is set."""
        return super().transform(X)

    def fit_transform(self, X: Any, y: Any = None, **metadata: Any) -> Any:
        """Fit, then transform the same rows. The features that do not leak y are `oof_`."""
        return self.fit(X, y, **metadata).transform(X)


@contextmanager
def prepared(
    parameters: Parameters, X: Any, y: Any, metadata: Mapping[str, Any]
) -> Iterator[Problem]:
    """Yield the problem for any input. Partitions can be read until the context is left."""
    settings = settings_of(parameters)
    given = {name: value for name, value in {"y": y, **metadata}.items() if value is not None}
    distributed = has_distributed(parameters.models, parameters.final_estimator)
    if y is not None and (is_lazy(X) or (distributed and not parameters.prefit)):
        from dstack.stacking.partitioned import prepare_partitioned

        with prepare_partitioned(parameters, settings, X, given) as problem:
            yield problem
    else:
        given = gather_labels(X, given)
        yield prepare(parameters, settings, X, given.pop("y", None), given)
