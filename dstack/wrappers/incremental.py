"""Learn a partition at a time."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from sklearn.utils.validation import check_scalar

from dstack.models.metadata import final_route, fit_step, last_step, routing_enabled
from dstack.models.parts import fresh
from dstack.models.seeds import as_seed
from dstack.partitioned.piecewise import STEP_SAMPLE_ROWS, Reading, leading_steps
from dstack.wrappers.base import PiecewiseWrapper


class Incremental(PiecewiseWrapper):
    """Fit a model with `partial_fit`, one partition at a time, in a shuffled order.

    Use it when the data is larger than memory. It also works outside a stack, where Dask
    input gives lazy predictions.

    If the partitions differ from each other, as in a sorted table, the model gets random
    batches of the same size instead. Otherwise it would mostly reflect the last partition
    that it saw.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor with `partial_fit`, or a pipeline that ends in one. Put
        the whole pipeline inside the wrapper. Its earlier steps are fitted first, on up to
        100,000 training rows from all the partitions, and then stay fixed. So set
        `handle_unknown="ignore"` on encoders.
    max_iter : int, default=1
        The number of passes over the data.
    random_state : int, RandomState or None, default=None
        Seeds the order of the partitions in each pass, and the sample for a pipeline's
        steps. In a stack, models with the same seed share their reads of the data.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`.
    n_iter_ : int
        The number of passes that were made.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for a classifier.

    See Also
    --------
    Blockwise : Fits a copy of a model on each partition.
    Subsample : Fits one model on a sample of the rows.

    Examples
    --------
    >>> import dask.array as da
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from dstack import Incremental
    >>> X, y = load_iris(return_X_y=True)
    >>> model = Incremental(GaussianNB()).fit(da.from_array(X, chunks=(50, -1)), y)
    >>> model.score(X, y)
    0.96
    """

    def __init__(self, estimator: Any, max_iter: int = 1, random_state: Any = None) -> None:
        self.estimator = estimator
        self.max_iter = max_iter
        self.random_state = random_state

    def _reading(self) -> Reading:
        check_scalar(self.max_iter, "max_iter", numbers.Integral, min_val=1)
        if not hasattr(last := last_step(self.estimator), "partial_fit"):
            raise TypeError(
                f"Incremental needs a model with partial_fit, and {last!r} has none. Wrap it in "
                "Blockwise or Subsample instead."
            )
        sample = STEP_SAMPLE_ROWS if leading_steps(self.estimator) else None
        return Reading(sample, self.max_iter, seed=as_seed(self.random_state))

    def _fit_sample(self, X: Any, y: np.ndarray, factors: Any, **metadata: Any) -> None:
        self.estimator_ = fresh(self.estimator)
        for step in leading_steps(self.estimator_):
            X = fit_step(step, X, y, metadata)

    def _fit_partition(self, X: Any, y: np.ndarray, classes: Any, **metadata: Any) -> None:
        if not hasattr(self, "estimator_"):
            self.estimator_ = fresh(self.estimator)
        self._record_input(X, y, classes)
        for step in leading_steps(self.estimator_):
            X = step.transform(X)
        last, names = last_step(self.estimator_), metadata.keys() & {"sample_weight"}
        if routing_enabled():
            names &= final_route(last, names, "partial_fit").keys()
        keywords = {name: metadata[name] for name in names}
        # A partition with zero weight cannot change the model, and some models refuse it.
        if np.any(keywords.get("sample_weight", 1)):
            keywords |= {} if classes is None else {"classes": classes}
            last.partial_fit(X, y, **keywords)
        self.n_iter_ = self.max_iter
