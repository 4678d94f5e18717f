"""What predicting needs: the fitted base models, level 2, and the columns that they were given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from dstack.data.labels import Classes
from dstack.data.rows import column_names, take
from dstack.data.schema import Schema
from dstack.models.columns import Kind, kind_of, per_label
from dstack.models.metadata import Route
from dstack.scoring.metric import Metric
from dstack.scoring.predictions import in_codes, score_method
from dstack.stacking.fit.level2 import Level2, join, meta_names, on_one_thread
from dstack.stacking.fitted.base_models import BaseModels

STACK = "stack"
STACK_CODES = "stack__codes"  # No model's name can hold two underscores.

Blocks = dict[str, np.ndarray]
"""Each model's columns, by its name."""


class LaterLayer:
    """A base model that predicts from the columns of other base models, besides the rows."""

    inputs: Sequence[str]

    def columns_from(self, blocks: Mapping[str, np.ndarray], X: Any) -> np.ndarray:
        """Return the model's own columns, given those of its `inputs`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictor:
    """The part of a fitted stack that predicts rows in memory. It holds no training row."""

    owner: str
    """The name of the stack's class, for messages and the names of meta-features."""
    names: list[str]
    estimators: list[Any]
    methods: list[str]
    routes: dict[str, Route]
    """The metadata that each model has requested for its predictions."""
    listed: list[str]
    """The names of all the models that were given, with those that were dropped."""
    level2: Level2
    level2_widths: dict[str, int]
    """The columns that level 2 takes from each model, also from one that `slim` has left out."""
    passthrough: bool
    prefit: bool
    one_thread: bool = False
    """Whether `n_jobs=1` also holds the models to one thread, since dstack chose their settings."""
    scoring: Any
    target_shape: tuple[int, ...]
    """The shape of one row of y."""
    rarer: int
    """The code of the rarer of two classes in training, for metrics that need a positive one."""
    schema: Schema | None
    n_features: int | None
    feature_names: np.ndarray | None

    @property
    def classes(self) -> Classes:
        """The user's labels; None for regression."""
        return self.level2.classes

    @property
    def widths(self) -> dict[str, int]:
        """The number of each model's columns."""
        return {name: self.level2_widths[name] for name in self.names}

    @property
    def kinds(self) -> dict[str, Kind]:
        """What each model's columns hold."""
        return dict(zip(self.names, map(kind_of, self.estimators, self.methods), strict=True))

    @property
    def used(self) -> list[str]:
        """The models that level 2 uses: all except those whose weight is zero."""
        weights = self.level2.weights or {}
        return self._with_inputs([n for n in self.names if weights.get(n) != 0] or self.names[:1])

    def metric(self, scoring: Any = None, kinds: Sequence[Kind] = ()) -> Metric:
        """Resolve a method's `scoring`, for models of these kinds."""
        return Metric.of(
            self.scoring if scoring is None else scoring,
            self.classes,
            self.rarer,
            probabilities=all(kind == "probability" for kind in kinds),
        )

    def respond(
        self,
        method: str,
        X: Any,
        n_jobs: int | None,
        metadata: Mapping[str, Any],
        params: Mapping[str, Any],
    ) -> Any:
        """Return level 2's output. `metadata` is for the base models, and `params` for level 2."""
        features = self.features(*self.level1(X, self.used, n_jobs, metadata))
        with on_one_thread(self.one_thread, n_jobs):
            return self.level2.respond(method, features, **params)

    def transform(self, X: Any, n_jobs: int | None) -> Any:
        """Return the base models' columns, followed by X if it is passed through."""
        blocks, X = self.level1(X, self.names, n_jobs)
        return join(blocks, X, passthrough=self.passthrough, owner=self.owner)

    def level1(
        self,
        X: Any,
        names: Sequence[str],
        n_jobs: int | None,
        metadata: Mapping[str, Any] | None = None,
    ) -> tuple[Blocks, Any]:
        """Return the columns of the named models, and X as it was given to them."""
        layers, given = self._layers(names), metadata or {}
        first = [name for name in self._with_inputs(names) if name not in layers]
        places = [self.names.index(name) for name in first]
        models = BaseModels(
            [self.estimators[i] for i in places],
            [self.methods[i] for i in places],
            self.classes,
            [
                {key: given[name] for key, name in self.routes.get(n, {}).items() if name in given}
                for n in first
            ],
        )
        if self.schema is not None:
            X = self.schema.conform(X, self.owner)
        if (ordered := self._in_fitted_order(X)) is not X:
            # Most models refuse reordered columns, and should; LightGBM would misread them.
            replace(models, keywords=()).columns(take(X, slice(1)), n_jobs=1)
            X = ordered
        with on_one_thread(self.one_thread, n_jobs):
            found = models.as_given(X) if self.prefit else models.columns(X, n_jobs)
            blocks = dict(zip(first, found, strict=True))
            blocks |= {name: layer.columns_from(blocks, X) for name, layer in layers.items()}
        return {name: blocks[name] for name in names}, X

    def features(self, blocks: Mapping[str, np.ndarray], X: Any) -> Any:
        """Return what level 2 is given. A model that was not run, having no weight, gives zeros."""
        n = len(next(iter(blocks.values())))
        every = {
            name: blocks[name] if name in blocks else np.zeros((n, width))
            for name, width in self.level2_widths.items()
        }
        return join(every, X, passthrough=self.passthrough, owner=self.owner)

    def feature_names_out(self, given: Any) -> np.ndarray:
        """Return the names of the columns of `transform`, as scikit-learn's stack does."""
        known, count = self.feature_names, self.n_features
        if given is None:
            given = [f"x{i}" for i in range(count or 0)] if known is None else known
        elif known is not None and not np.array_equal(known, np.asarray(given, dtype=object)):
            raise ValueError("input_features is not equal to feature_names_in_")
        elif count is not None and len(given) != count:
            raise ValueError(
                f"input_features should have length equal to number of features ({count}), "
                f"got {len(given)}"
            )
        names = meta_names(self.owner, self.widths)
        return np.asarray([*names, *given] if self.passthrough else names, dtype=object)

    def outputs(self, X: Any, n_jobs: int | None) -> Blocks:
        """Return every model's output and the stack's, from one pass over the rows.

        Level 2's scores are under `STACK` and, for a classifier, its codes under `STACK_CODES`.
        """
        self.check_names()
        blocks, X = self.level1(X, self.names, n_jobs)
        scores = self.level2.scores(self.features(blocks, X))
        outputs = self.in_codes(blocks) | {STACK: scores}
        if self.classes is not None:
            codes = self.level2.respond("predict", self.features(blocks, X))
            outputs[STACK_CODES] = np.reshape(codes, (len(scores), -1))
        return outputs

    @property
    def output_widths(self) -> dict[str, int]:
        """The number of columns in each of the `outputs`, as Dask needs it beforehand."""
        classes, targets = self.classes, int(np.prod(self.target_shape))
        method, width = score_method(self.level2.final), targets
        if isinstance(classes, np.ndarray) and method != "predict":
            width = len(classes) if method == "predict_proba" or len(classes) > 2 else 1
        widths = self.widths | {STACK: width}
        return widths if classes is None else widths | {STACK_CODES: targets}

    def in_codes(self, blocks: Mapping[str, np.ndarray]) -> Blocks:
        """Return every model's columns with labels as codes."""
        return {
            name: in_codes(estimator, kind, blocks[name], self.classes)
            for estimator, (name, kind) in zip(self.estimators, self.kinds.items(), strict=True)
        }

    def shown(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the columns of a stack's `predictions`."""
        classes, blocks = self.classes, [outputs[name] for name in self.names]
        if isinstance(classes, list):
            blocks = [
                per_label(block, classes) if kind == "probability" else block
                for block, kind in zip(blocks, self.kinds.values(), strict=True)
            ]
        return np.hstack([*blocks, outputs[STACK][:, -1:] if self._binary else outputs[STACK]])

    def shown_names(self, widths: Mapping[str, int]) -> list[str]:
        """Return the names of the `shown` columns, given the widths of the outputs."""
        classes, names = self.classes, []
        for name in [*self.names, STACK]:
            width = len(classes) if isinstance(classes, list) else widths[name]
            if width == 1 or (name == STACK and self._binary):
                names.append(name)
            else:
                by_class = isinstance(classes, np.ndarray) and width == len(classes)
                labels = np.asarray(classes) if by_class else range(width)
                names += [f"{name}_{each}" for each in labels]
        return names

    def check_names(self) -> None:
        """Refuse a base model whose name is that of the stack's own column."""
        if STACK in self.names:
            raise ValueError(
                "A base model is called 'stack', which is reserved for the stack's own "
                "predictions. Give it another name."
            )

    @property
    def _binary(self) -> bool:
        return isinstance(self.classes, np.ndarray) and len(self.classes) == 2

    def _layers(self, names: Sequence[str]) -> dict[str, LaterLayer]:
        models = zip(self.names, self.estimators, strict=True)
        return {n: model for n, model in models if isinstance(model, LaterLayer) and n in names}

    def _with_inputs(self, names: Sequence[str]) -> list[str]:
        """Return these models and those whose columns they need, in the stack's order."""
        inputs = {name for layer in self._layers(names).values() for name in layer.inputs}
        return [name for name in self.names if name in names or name in inputs]

    def _in_fitted_order(self, X: Any) -> Any:
        """Return a frame that has the training columns in their order; any other X itself."""
        known, given = self.feature_names, column_names(X)
        if known is None or given is None or np.array_equal(known, given):
            return X
        return nw.from_native(X).select(*known).to_native() if sorted(known) == sorted(given) else X


def split_columns(matrix: np.ndarray, widths: Mapping[str, int]) -> Blocks:
    """Return the blocks of these widths that stand side by side in a matrix."""
    blocks = np.split(matrix, np.cumsum(list(widths.values()))[:-1], axis=1)
    return dict(zip(widths, blocks, strict=True))
