"""Stop a booster on rows taken from its own training rows."""

from __future__ import annotations

import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, check_scalar, column_or_1d

from dstack.data.labels import check_values, decode_labels, encode_labels
from dstack.data.lazy import gather_labels
from dstack.data.rows import Positions, indexable, take, take_metadata
from dstack.models.metadata import last_step, split_keywords
from dstack.models.parts import fresh
from dstack.models.relabel import relabel
from dstack.wrappers.boosters import Part, class_factors, library_of
from dstack.wrappers.validation_rows import validation_splits
from dstack.wrappers.wrapper import Wrapper


class EarlyStopping(Wrapper):
    """Stop a booster early, on validation rows taken from its own training rows.

    A booster that stops on a stack's held-out fold has seen that fold. Its predictions then
    look better than they are, and the final estimator trusts it too much. This wrapper
    never sees the held-out fold. A stack passes it the groups, the sample weights, and
    whether the folds are in time order.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor from LightGBM, XGBoost or CatBoost, a HistGradientBoosting
        model, or a pipeline that ends in one. The booster's own number of rounds is the
        upper limit, so set it high. If a step learns from y, as `TargetEncoder` does, wrap
        the whole pipeline, so that the step does not see the validation rows.
    n_iter_no_change : int, default=50
        Stop after this many rounds without improvement, and keep the best round.
    validation_fraction : float, default=0.1
        The share of the rows to validate on. They are random and stratified by class. With
        groups they are whole groups, and in time order they are the latest rows.
    random_state : int, RandomState or None, default=None
        Seeds the choice of the validation rows.
    n_splits : int, default=None
        None keeps the stopped booster, which never learns from the validation rows. (In
        time order, None is the same as 1.) A number stops the booster on that many separate
        validation sets, and then fits it on all the rows for the mean of the best rounds.
        That takes `n_splits + 1` fits, and is more accurate on small tables: try 3, with
        `validation_fraction=0.2`.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`. It knows each class by its position in `classes_`.
    n_iter_ : int
        The number of rounds that were kept.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for a classifier.
    feature_importances_ : ndarray
        The booster's feature importances, if it has them. In a pipeline, they describe the
        columns that reach the booster.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if the booster records them.

    See Also
    --------
    StackingClassifier : Takes the wrapped booster as a base model.

    Notes
    -----
    Class weights and `scale_pos_weight` count in the validation loss as they do in
    training. A HistGradientBoosting model cannot drop its last rounds, so it is fitted a
    second time, up to the best round.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import HistGradientBoostingRegressor
    >>> from dstack import EarlyStopping
    >>> X, y = load_diabetes(return_X_y=True)
    >>> booster = HistGradientBoostingRegressor(max_iter=5000)
    >>> model = EarlyStopping(booster, n_iter_no_change=10, random_state=0).fit(X, y)
    >>> model.n_iter_ < 100
    True
    """

    # Without these the validation rows would be wrong, so they are requested by default.
    __metadata_request__fit = {"sample_weight": True, "groups": True, "time_ordered": True}  # noqa: RUF012

    def __init__(
        self,
        estimator: Any,
        n_iter_no_change: int = 50,
        validation_fraction: float = 0.1,
        random_state: Any = None,
        *,
        n_splits: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.n_iter_no_change = n_iter_no_change
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.n_splits = n_splits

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
        """Set validation rows aside, and boost on the others until the loss stops falling.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The training rows, in any form that `estimator` accepts.
        y : array-like
            The target.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, in both the training loss and the validation loss.
        groups : array-like of shape (n_samples,), default=None
            A label for each row. No group is split between training and validation, unless
            `time_ordered` is set and the groups overlap in time.
        time_ordered : bool, default=False
            Whether the rows run from oldest to newest. If so, the latest rows are the
            validation rows, and the booster is then fitted again on all the rows for the best
            number of rounds.
        **booster_params : dict
            Passed unchanged to the booster's `fit`, such as `eval_metric`.

        Returns
        -------
        self
            The fitted wrapper.
        """
        self._check_parameters()
        library = library_of(last_step(self.estimator))
        if y is None:
            raise ValueError("EarlyStopping requires y to be passed, but the target y is None.")
        X = indexable(X)
        given = gather_labels(X, {"y": y, "sample_weight": sample_weight, "groups": groups})
        y, sample_weight, groups = given.values()
        # XGBoost takes only codes, and LightGBM 4.7 codes y but not the validation labels.
        y, classes = encode_labels(y) if is_classifier(self) else (check_values(y), None)
        weight = None if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        check_consistent_length(X, y, weight, groups)
        template = fresh(self.estimator)
        if isinstance(classes, np.ndarray):
            relabel(template, classes)
        factors = None if classes is None else class_factors(last_step(template), y)

        def part(rows: Positions, factors: np.ndarray | None = None) -> Part:
            scales = [take(each, rows) for each in (weight, factors) if each is not None]
            return Part(take(X, rows), take(y, rows), np.prod(scales, axis=0) if scales else None)

        related = {"groups": groups, "time_ordered": time_ordered or None}
        best = []
        for train_rows, valid_rows in self._splits(y, weight, groups, time_ordered):
            estimator, own = fresh(template), take_metadata(related, train_rows, len(y))
            booster, train, valid = _fit_steps(
                estimator, own, part(train_rows), part(valid_rows, factors)
            )
            best.append(library.stop(booster, train, valid, self.n_iter_no_change, booster_params))
        rounds = round(float(np.mean(best)))
        # In time order the validation rows are the newest, which say the most about the future.
        if self.n_splits is not None or time_ordered:
            fixed, estimator = library.fixed(booster, rounds), template
            booster, train = _fit_steps(estimator, related, part(None))
            booster.set_params(**fixed)
        elif not library.keeps_best and rounds < booster.n_iter_:
            # scikit-learn has no public way to drop the rounds after the best one.
            booster.set_params(**library.fixed(booster, rounds))
        else:
            train = None
        if train is not None:
            booster.fit(train.X, train.y, sample_weight=train.weight, **booster_params)
        self.estimator_, self.n_iter_, self._classes = estimator, rounds, classes
        return self

    def _check_parameters(self) -> None:
        check_scalar(self.n_iter_no_change, "n_iter_no_change", numbers.Integral, min_val=1)
        check_scalar(
            self.validation_fraction,
            "validation_fraction",
            numbers.Real,
            min_val=0,
            max_val=1,
            include_boundaries="neither",
        )
        if self.n_splits is None:
            return
        check_scalar(self.n_splits, "n_splits", numbers.Integral, min_val=1)
        if self.n_splits * self.validation_fraction > 1 + 1e-9:
            raise ValueError(
                f"n_splits={self.n_splits} validation sets of "
                f"validation_fraction={self.validation_fraction} would need more rows than there "
                "are. Lower one of the two."
            )

    def _splits(self, y: np.ndarray, weight: Any, groups: Any, ordered: bool) -> list[Any]:
        # A row with zero weight cannot show when to stop, so only the other rows are chosen.
        counted = np.ones(len(y), dtype=bool) if weight is None else weight != 0
        groups = None if groups is None else np.asarray(groups)
        splits = validation_splits(
            counted,
            self.n_splits or 1,
            self.validation_fraction,
            check_random_state(self.random_state),
            labels=y if is_classifier(self) and y.ndim == 1 else None,
            groups=groups,
            time_ordered=ordered,
        )
        if found := list(splits):
            return found
        among = "" if groups is None else f" in {len(np.unique(groups[counted]))} group(s)"
        raise ValueError(
            f"EarlyStopping cannot set aside any of its {counted.sum()} sample(s) of non-zero "
            f"weight{among} for validation, because every class must keep rows to learn from. Give "
            "it more rows or groups, or use the booster without the wrapper."
        )

    def _respond(self, method: str, X: Any) -> Any:
        # The check reads the tags, which is slower than predicting.
        if not hasattr(self, "estimator_"):
            check_is_fitted(self)
        output = getattr(self.estimator_, method)(X)
        labelled = method == "predict" and self._classes is not None
        return decode_labels(output, self.classes_) if labelled else output

    @property
    def classes_(self) -> Any:
        """The class labels of a classifier.

        Returns
        -------
        ndarray of shape (n_classes,)
            The labels, in the order of the columns of `predict_proba`.
        """
        if self._classes is None:
            raise AttributeError("A regressor has no classes_.")
        return self._classes

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in `fit`.

        Returns
        -------
        int
            The number that `estimator_` has recorded.
        """
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns seen in `fit`.

        Returns
        -------
        ndarray of str
            The names, if `estimator_` has recorded them.
        """
        return self.estimator_.feature_names_in_

    @property
    def feature_importances_(self) -> np.ndarray:
        """The booster's feature importances, if it has them.

        Returns
        -------
        ndarray
            A value for each column that reaches the booster.
        """
        return last_step(self.estimator_).feature_importances_


def _fit_steps(
    estimator: Any, related: dict[str, Any], train: Part, *others: Part
) -> tuple[Any, ...]:
    """Fit a pipeline's leading steps in place; return its booster, and the parts transformed."""
    if not isinstance(estimator, Pipeline):
        return estimator, train, *others
    *steps, (name, last) = estimator.steps
    head = Pipeline([*steps, (name, "passthrough")], memory=estimator.memory)
    train = train._replace(X=head.fit_transform(train.X, train.y, **split_keywords(head, related)))
    estimator.steps = [*head.steps[:-1], (name, last)]
    for _, step in head.steps:
        if step is not None and not isinstance(step, str):
            others = tuple(part._replace(X=step.transform(part.X)) for part in others)
    return _fit_steps(last, related, train, *others)
