"""Stop a booster on rows taken from its own training rows."""

from __future__ import annotations

import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import check_is_fitted, check_scalar, column_or_1d

from dstack.data.labels import check_values, decode_labels, encode_labels
from dstack.data.rows import indexable, take
from dstack.models.cloning import fresh
from dstack.models.metadata import last_step
from dstack.models.relabel import relabel
from dstack.plan.fit import apply_step
from dstack.wrappers.boosters import Part, stopper_for
from dstack.wrappers.validation_rows import validation_mask
from dstack.wrappers.wrapper import Wrapper


class EarlyStopping(Wrapper):
    """Stop a booster when its loss on some of its own training rows stops falling.

    Stopping on a stack's held-out fold would make that fold's predictions look better than they
    are, and level 2 would trust the booster too much. Here the fold is never seen.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor from LightGBM, XGBoost or CatBoost, a HistGradientBoosting
        model, or a pipeline that ends in one. Its own number of rounds is the upper limit, so
        set that high. A pipeline's other steps do not learn from the validation rows.
    n_iter_no_change : int, default=50
        Stop after this many rounds without improvement, and keep the best round.
    validation_fraction : float, default=0.1
        The share of the rows to stop on: stratified by class, or whole groups, or the latest.
    random_state : int, RandomState or None, default=None
        Seeds the choice of those rows.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`. It knows classes by their positions in `classes_`.
    n_iter_ : int
        The number of rounds kept.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import HistGradientBoostingRegressor
    >>> from dstack import EarlyStopping
    >>> booster = HistGradientBoostingRegressor(max_iter=5000)
    >>> model = EarlyStopping(booster, random_state=0).fit(*load_diabetes(return_X_y=True))
    >>> model.n_iter_ < 500
    True
    """

    # Without these the validation rows would be wrong, so nobody should have to ask for them.
    __metadata_request__fit = {"sample_weight": True, "groups": True, "time_ordered": True}  # noqa: RUF012

    def __init__(
        self,
        estimator: Any,
        n_iter_no_change: int = 50,
        validation_fraction: float = 0.1,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_iter_no_change = n_iter_no_change
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        time_ordered: bool = False,
        **booster_params: Any,
    ) -> Self:
        """Set the validation rows aside, and boost on the others.

        Parameters
        ----------
        X, y : array-like
            Anything that `estimator` accepts.
        sample_weight : array-like of shape (n_samples,), optional
            Weighs the training loss and the validation loss alike.
        groups : array-like of shape (n_samples,), optional
            No group is on both sides, unless `time_ordered` leaves no gap between groups.
        time_ordered : bool, default=False
            Whether the rows run from oldest to newest. If so, the latest are stopped on.
        **booster_params
            For the booster's `fit`, unchanged, such as `eval_metric`.

        Returns
        -------
        self
        """
        check_scalar(self.n_iter_no_change, "n_iter_no_change", numbers.Integral, min_val=1)
        check_scalar(
            self.validation_fraction,
            "validation_fraction",
            numbers.Real,
            min_val=0,
            max_val=1,
            include_boundaries="neither",
        )
        stop = stopper_for(last_step(self.estimator))
        if y is None:
            raise ValueError("EarlyStopping requires y to be passed, but the target y is None.")
        X = indexable(X)
        # XGBoost takes only codes, and LightGBM 4.7 codes y but not the validation labels.
        y, classes = encode_labels(y) if is_classifier(self) else (check_values(y), None)
        weight = None if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        check_consistent_length(X, y, weight, groups)

        held = self._validation_mask(y, weight, groups, time_ordered)
        train, valid = (
            Part(take(X, rows), y[rows], None if weight is None else weight[rows])
            for rows in (np.flatnonzero(~held), np.flatnonzero(held))
        )
        estimator = fresh(self.estimator)
        if isinstance(classes, np.ndarray):
            relabel(estimator, classes)
        booster, train, valid = _through_steps(estimator, train, valid)
        if (by_class := getattr(booster, "class_weight", None)) is not None:
            # Judged without them, a booster that learns with class weights seems only to worsen.
            factor = compute_sample_weight(by_class, y)[held]
            valid = valid._replace(weight=factor if weight is None else factor * weight[held])
        self.n_iter_ = int(stop(booster, train, valid, self.n_iter_no_change, booster_params))
        self.estimator_, self._classes = estimator, classes
        return self

    def _validation_mask(self, y: np.ndarray, weight: Any, groups: Any, ordered: bool) -> Any:
        # A row of no weight cannot say when to stop, so the choice is among the others.
        counted = np.ones(len(y), dtype=bool) if weight is None else weight != 0
        labels = _codes(y[counted]) if is_classifier(self) and y.ndim == 1 else None
        groups = None if groups is None else _codes(np.asarray(groups)[counted])
        held = np.zeros(len(y), dtype=bool)
        if counted.sum() > 1:
            held[counted] = validation_mask(
                int(counted.sum()),
                self.validation_fraction,
                check_random_state(self.random_state),
                labels=labels,
                groups=groups,
                time_ordered=ordered,
            )
        if not held.any():
            among = "" if groups is None else f" in {len(np.unique(groups))} group(s)"
            raise ValueError(
                f"EarlyStopping can spare none of its {counted.sum()} sample(s) of non-zero weight"
                f"{among} to stop on, since every class must be left to learn from. Give it more "
                "rows or groups, or use the booster without the wrapper."
            )
        return held

    def _respond(self, method: str, X: Any) -> Any:
        check_is_fitted(self)
        output = getattr(self.estimator_, method)(X)
        labelled = method == "predict" and self._classes is not None
        return decode_labels(output, self.classes_) if labelled else output

    @property
    def classes_(self) -> Any:
        """The labels, in the order of the probabilities' columns."""
        if self._classes is None:
            raise AttributeError("A regressor has no classes_.")
        return self._classes

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in `fit`."""
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of those columns, where the booster records them."""
        return self.estimator_.feature_names_in_


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _through_steps(estimator: Any, train: Part, valid: Part) -> tuple[Any, Part, Part]:
    """Fit a pipeline's leading steps in place; return its booster and what that is given."""
    if not isinstance(estimator, Pipeline):
        return estimator, train, valid
    *steps, (name, last) = estimator.steps
    head = Pipeline([*steps, (name, "passthrough")], memory=estimator.memory)
    train = train._replace(X=head.fit_transform(train.X, train.y))
    estimator.steps = [*head.steps[:-1], (name, last)]
    for _, step in head.steps:
        valid = valid._replace(X=apply_step(step, valid.X))
    return _through_steps(last, train, valid)
