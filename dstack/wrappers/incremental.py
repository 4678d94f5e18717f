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
    """Fit a model by `partial_fit`, a partition at a time, in a shuffled order.

    If the partitions hold different kinds of row, as in a sorted table, the model is given random
    batches of the same size instead. It would otherwise follow the last partition that it saw.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor with `partial_fit`, or a pipeline that ends in one. The steps
        before the last are fitted first, on up to 100,000 training rows drawn from all the
        partitions, and then stay fixed. So tell encoders to accept categories they have not seen.
    max_iter : int, default=1
        The number of passes over the data.
    random_state : int, RandomState or None, default=None
        Seeds the order of the partitions in each pass, and the sample. In a stack, models with
        the same seed are fed by the same reads.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`.
    n_iter_ : int
        The number of passes made.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from dstack import Incremental
    >>> X, y = load_iris(return_X_y=True)
    >>> Incremental(GaussianNB()).fit(X, y).score(X, y)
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
        # A partition of no weight cannot change the model, and some models refuse it.
        if np.any(keywords.get("sample_weight", 1)):
            keywords |= {} if classes is None else {"classes": classes}
            last.partial_fit(X, y, **keywords)
        self.n_iter_ = self.max_iter
