"""What the wrappers for partitioned data have in common."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags, check_consistent_length, column_or_1d, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from dstack.data.lazy import gather_labels, layout_of
from dstack.data.partitions import is_lazy
from dstack.data.rows import column_names, indexable, n_columns, take, take_metadata
from dstack.models.metadata import final_route, plain_route, routing_enabled
from dstack.models.seeds import seed_or_draw
from dstack.models.threads import within_limit
from dstack.partitioned.callers_code import respond_checked
from dstack.partitioned.piecewise import Reading
from dstack.partitioned.sampling import class_weights, sample_rows
from dstack.wrappers.wrapper import Wrapper


class PiecewiseWrapper(Wrapper):
    """Implements `Piecewise`, and fits in-memory data as a single partition."""

    # These are only passed on, to an estimator that can take them.
    __metadata_request__fit = {"sample_weight": True, "groups": True, "time_ordered": True}  # noqa: RUF012

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time_ordered: bool = False,
    ) -> Self:
        """Fit one or more copies of `estimator`.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or Dask collection
            The training rows. Data in memory counts as one partition.
        y : array-like or Dask collection
            The target.
        sample_weight : array-like of shape (n_samples,), default=None
            Passed to `estimator`; in a pipeline, to the last step.
        groups : array-like of shape (n_samples,), default=None
            Passed to an `estimator` that accepts groups, such as `EarlyStopping`.
        time_ordered : bool, default=False
            Whether the rows run from oldest to newest. Passed on in the same way as `groups`.

        Returns
        -------
        self
            The fitted wrapper.
        """
        reading = self._reading()
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        given = {"sample_weight": sample_weight, "groups": groups}
        metadata = {name: value for name, value in given.items() if value is not None}
        metadata |= {"time_ordered": True} if time_ordered else {}
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        if is_lazy(X):
            from dstack.partitioned.standalone import fit_wrapper

            fitted = vars(fit_wrapper(self, X, y, metadata))
            self.__dict__.update(
                {k: fitted[k] for k in fitted.keys() - self.get_params(deep=False)}
            )
        else:
            metadata = gather_labels(X, {"y": y, **metadata})
            self._fit_in_memory(reading, indexable(X), np.asarray(metadata.pop("y")), metadata)
        return self

    def _fit_in_memory(self, reading: Reading, X: Any, y: Any, metadata: dict[str, Any]) -> None:
        metadata |= {k: np.asarray(metadata[k]) for k in metadata.keys() - {"time_ordered"}}
        check_consistent_length(X, y, metadata.get("sample_weight"), metadata.get("groups"))
        if not np.any(metadata.get("sample_weight", 1)):
            raise ValueError("Sample weights must contain at least one non-zero number.")
        if not len(y):
            raise ValueError("Found array with 0 sample(s): X has no rows to learn from.")
        classes, strata = None, np.zeros(len(y), dtype=np.intp)
        if is_classifier(self):
            y = column_or_1d(y, warn=True)
            check_classification_targets(y)
            classes, strata = np.unique(y, return_inverse=True)
        if reading.sample is not None:
            rng = np.random.default_rng(seed_or_draw(reading.seed))
            rows = sample_rows(strata, reading.sample_size(len(y)), rng)
            weights = class_weights(np.bincount(strata), np.bincount(strata[rows]))
            factors = None if weights is None else weights[strata[rows]]
            own = take_metadata(metadata, rows, len(y))
            self._fit_sample(take(X, rows), y[rows], factors, **own)
        for _ in range(1 if reading.copies else reading.passes):
            self._fit_partition(take(X), y, classes, **metadata)

    def _reading(self) -> Reading:
        raise NotImplementedError

    def _fit_sample(self, X: Any, y: np.ndarray, factors: Any, **metadata: Any) -> None:
        raise NotImplementedError

    def _fit_partition(self, X: Any, y: np.ndarray, classes: Any, **metadata: Any) -> None:
        raise NotImplementedError

    def _merge(self, copies: Sequence[Any]) -> Self:
        raise NotImplementedError

    def _fit_inner(self, estimator: Any, X: Any, y: np.ndarray, metadata: dict[str, Any]) -> Any:
        """Fit `estimator` with as much of the metadata as it takes."""
        if routing_enabled():
            route = final_route(estimator, list(metadata))
        else:
            route = plain_route(f"the estimator of {type(self).__name__}", estimator, metadata)
        return estimator.fit(X, y, **{keyword: metadata[name] for keyword, name in route.items()})

    def _record_input(self, X: Any, y: np.ndarray, classes: Any) -> None:
        """Record what scikit-learn's estimators record of their training data."""
        if isinstance(classes, list):
            raise ValueError(f"{type(self).__name__} takes one label per row, got {len(classes)}.")
        self._target_shape = y.shape[1:]
        if classes is not None:
            self.classes_ = classes
        if (width := n_columns(X)) is not None:
            self.n_features_in_ = width
        if (names := column_names(X)) is not None:
            self.feature_names_in_ = names

    def _output(self, method: str, X: Any) -> Any:
        return getattr(within_limit(self.estimator_), method)(X)

    def _respond(self, method: str, X: Any) -> Any:
        check_is_fitted(self)
        if not is_lazy(X):
            return self._output(method, X)
        layout = layout_of(method, getattr(self, "classes_", None), self._target_shape)
        return respond_checked(copy.copy(self), method, X, *layout)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if tags.classifier_tags is None:
            tags.target_tags.multi_output = get_tags(self.estimator).target_tags.multi_output
        else:
            tags.classifier_tags.multi_label = False
        return tags
