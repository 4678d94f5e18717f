"""Predict rows in memory: the base models, then level 2."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from dstack.data.labels import Classes
from dstack.data.rows import is_frame, take
from dstack.data.schema import Schema
from dstack.data.sklearn_private import wants_frames
from dstack.models.columns import Seen, align
from dstack.models.metadata import Route, consumed, routing_enabled
from dstack.scoring.predictions import above, score_method
from dstack.stacking.composition import Composition
from dstack.stacking.features import check_input_features, in_fitted_order, join, meta_names
from dstack.stacking.predict import Predictor


def final_has(method: str) -> Callable[[Responses], bool]:
    """Return a check, for `available_if`, that level 2 has a method."""

    def check(stack: Responses) -> bool:
        if isinstance(stack.final_estimator, str) and not hasattr(stack, "final_estimator_"):
            return method != "decision_function"
        return bool(getattr(stack._final_template(), method))

    return check


class Responses(TransformerMixin, Composition):
    """The half of a stack that uses what `fit` has stored."""

    n_jobs: int | None
    passthrough: bool

    estimators_: list[Any]
    stack_method_: list[str]
    final_estimator_: Any
    _final_seen: Seen
    _model_names: list[str]
    _n_feature_outs: list[int]
    _prefit: bool
    _target_shape: tuple[int, ...]
    """The shape of one row of y."""
    _rarer: int
    """The code of the rarer of two classes in training, for metrics that need a positive one."""
    _all_widths: Mapping[str, int] | None = None
    """In a slim stack, `_level2_widths`, which include those of the models that it has shed."""
    # Stacks that were pickled before these existed find them here.
    _predict_routes: Mapping[str, Route] = MappingProxyType({})
    _schema: Schema | None = None

    @property
    def _classes(self) -> Classes:
        return getattr(self, "classes_", None)

    def _check_fitted(self) -> None:
        """scikit-learn's check reads every model's tags, which is felt when predicting one row."""
        if not hasattr(self, "final_estimator_"):
            check_is_fitted(self)

    @property
    def _used(self) -> list[str]:
        """The models that level 2 has a use for: all but those with no weight."""
        weights = getattr(self, "weights_", {})
        return [n for n in self._model_names if weights.get(n) != 0] or self._model_names[:1]

    @property
    def _level2_widths(self) -> Mapping[str, int]:
        """The number of columns that level 2 takes from each model."""
        return self._all_widths or dict(zip(self._model_names, self._n_feature_outs, strict=True))

    def _level1(
        self, X: Any, names: Sequence[str], **metadata: Any
    ) -> tuple[dict[str, np.ndarray], Any]:
        """Return the columns of the named models, and X as it was given to them."""
        places = [self._model_names.index(name) for name in names]
        predictor = Predictor(
            [self.estimators_[i] for i in places],
            [self.stack_method_[i] for i in places],
            self._classes,
            [self._keywords(name, metadata) for name in names],
        )
        if self._schema is not None:
            X = self._schema.conform(X, type(self).__name__)
        if (ordered := in_fitted_order(self, X)) is not X:
            # Most models refuse reordered columns, and should; LightGBM would misread them.
            replace(predictor, keywords=()).columns(take(X, slice(1)), n_jobs=1)
            X = ordered
        found = predictor.as_given(X) if self._prefit else predictor.columns(X, self.n_jobs)
        return dict(zip(names, found, strict=True)), X

    def _join(self, blocks: Mapping[str, np.ndarray], X: Any) -> Any:
        """Return what level 2 is given. A model that was not run, having no weight, gives zeros."""
        n = len(next(iter(blocks.values())))
        every = {
            name: blocks[name] if name in blocks else np.zeros((n, width))
            for name, width in self._level2_widths.items()
        }
        return join(every, X, passthrough=self.passthrough, owner=type(self).__name__)

    def _keywords(self, model: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a base model has requested for its predictions, as far as it is given."""
        route = self._predict_routes.get(model, {})
        return {keyword: metadata[name] for keyword, name in route.items() if name in metadata}

    def _respond(self, method: str, X: Any, **params: Any) -> Any:
        """Return what level 2 makes of the rows, in terms of all the class codes."""
        self._check_fitted()
        routed = {name for route in self._predict_routes.values() for name in route.values()}
        metadata = {name: params[name] for name in routed & params.keys()}
        if params and routing_enabled():
            shared = consumed(self, metadata, method)
            params = {k: v for k, v in params.items() if k not in metadata or k in shared}
        if params and routing_enabled():
            params = process_routing(self, method, **params)["final_estimator_"][method]
        features = self._join(*self._level1(X, self._used, **metadata))
        cut = getattr(self, "threshold_", None) if method == "predict" else None
        method = method if cut is None else score_method(self.final_estimator_)
        output = getattr(self.final_estimator_, method)(features, **params)
        output = align(output, method, self._final_seen, self._classes)
        return output if cut is None else above(np.asarray(output), cut)

    def transform(self, X: Any) -> Any:
        """Return the base models' predictions, followed by X if `passthrough` is set."""
        self._check_fitted()
        blocks, X = self._level1(X, self._model_names)
        features = join(blocks, X, passthrough=self.passthrough, owner=type(self).__name__)
        return np.asarray(features) if is_frame(features) and not wants_frames(self) else features

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform`."""
        check_is_fitted(self)
        inputs = check_input_features(self, input_features)
        names = meta_names(type(self).__name__, self._model_names, self._n_feature_outs)
        return np.asarray([*names, *inputs] if self.passthrough else names, dtype=object)
