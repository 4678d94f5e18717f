"""Build fitted scikit-learn estimators from numbers, among them one for each named combiner.

scikit-learn has no public way to make an estimator without fitting it, so this module alone sets
fitted attributes, a few of them private. Where there is a choice, it takes the classes that
skl2onnx converts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import TruncatedSVD
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    LabelEncoder,
    MinMaxScaler,
    PolynomialFeatures,
    PowerTransformer,
)
from sklearn.utils import Bunch

from dstack.combine.base import Combiner
from dstack.combine.corrected import CorrectedRegressor
from dstack.combine.for_metrics import LogRegressor
from dstack.combine.pool import FLOOR, PoolClassifier

_TINY = 1e-30  # A probability of 0 has no logarithm. This value has one, even in single precision.
# The logarithm is Box-Cox with a power of 0, which skl2onnx turns into NaN silently, and it
# converts no FunctionTransformer. These shares of four small powers give log(FLOOR) to 4e-8.
_POWERS = np.array([-0.004, -0.002, 0.002, 0.004])
_SHARES = np.array([-1, 4, 4, -1]) / 6


class NotExpressible(Exception):
    """Says why scikit-learn's classes cannot do what a part does."""


def fitted(estimator: Any, **attributes: Any) -> Any:
    """Return the estimator, with the attributes that a fit would have given it."""
    vars(estimator).update(attributes)
    return estimator


def stacking(
    models: Mapping[str, Any],
    contributions: Sequence[tuple[str, int]],
    final: Any,
    classes: np.ndarray | None,
    passthrough: bool = False,
) -> Any:
    """Return scikit-learn's stack of fitted models, given each one's method and column count."""
    kind = ensemble.StackingRegressor if classes is None else ensemble.StackingClassifier
    stack = fitted(
        kind(list(models.items()), final, passthrough=passthrough),
        estimators_=list(models.values()),
        named_estimators_=Bunch(**models),
        final_estimator_=final,
        stack_method_=[method for method, _ in contributions],
        _n_feature_outs=[width for _, width in contributions],
    )
    if classes is None:
        return stack
    return fitted(stack, classes_=classes.copy(), _label_encoder=LabelEncoder().fit(classes))


def voting(models: Mapping[str, Any], classes: np.ndarray | None, weights: Any = None) -> Any:
    """Return the mean of fitted regressors or, given classes, of classifiers' probabilities."""
    entries, weights = list(models.items()), None if weights is None else np.array(weights)
    if classes is None:
        mean = ensemble.VotingRegressor(entries, weights=weights)
    else:
        mean = ensemble.VotingClassifier(
            entries, voting="soft", weights=weights, flatten_transform=False
        )
        fitted(mean, classes_=classes.copy(), le_=LabelEncoder().fit(classes))
    return fitted(mean, estimators_=list(models.values()), named_estimators_=Bunch(**models))


def with_all_classes(model: Any, seen: np.ndarray, n_classes: int) -> Any:
    """Return a classifier that gives the model's probabilities to `seen`, and 0 to the others."""
    intercept = np.where(np.isin(np.arange(n_classes), seen), 0.0, -1000.0)
    final = _softmax_of_logs(np.eye(n_classes)[:, seen], intercept, False, _TINY)
    return stacking({"model": model}, [("predict_proba", len(seen))], final, np.arange(n_classes))


def combiner_in_sklearn(combiner: Any, used: Sequence[int]) -> Any:
    """Return the estimator that does with the columns of the `used` models what a combiner does.

    The two are compared on made-up columns, so that a combiner whose formula is not known here is
    refused, and never exported wrongly.
    """
    plain = _convert(combiner, used)
    rng, m = np.random.default_rng(0), combiner.n_models
    if is_classifier(combiner):
        k, method = len(combiner.classes_), "predict_proba"
        by_model = rng.dirichlet(np.full(k, 0.3), size=(64, m))[:, :, int(k == 2) :]
    else:
        sizes, method = 10.0 ** rng.integers(-2, 7, size=(64, 1, 1)), "predict"
        by_model = sizes * (rng.normal(size=(64, 1, 1)) + 0.1 * rng.normal(size=(64, m, 1)))
    expected = getattr(combiner, method)(by_model.reshape(64, -1))
    found = getattr(plain, method)(by_model[:, used].reshape(64, -1))
    if not np.allclose(found, expected, rtol=1e-5, atol=1e-7):
        raise NotExpressible(f"the formula of {_name(combiner)} has no counterpart in scikit-learn")
    return plain


def _name(combiner: Any) -> str:
    choice = getattr(combiner, "choice_", None)
    return type(combiner).__name__ if choice is None else f'the {choice!r} that "auto" chose'


def _convert(combiner: Any, used: Sequence[int]) -> Any:
    if not isinstance(combiner, Combiner):
        return combiner
    if hasattr(combiner, "parts_"):
        plain = _mean_of_parts(combiner, used)
    elif isinstance(combiner, PoolClassifier):
        plain = _pool(combiner.weights_[used], combiner.intercept_)
    elif isinstance(combiner, LogRegressor):
        steps = [partial(np.maximum, combiner.least_), np.log1p]
        logs = [fitted(FunctionTransformer(step), n_features_in_=len(used)) for step in steps]
        plain = _then(make_pipeline(*logs, _convert(combiner.combiner_, used)), np.expm1)
    elif isinstance(combiner, CorrectedRegressor):
        plain = _corrected(combiner)
    elif hasattr(combiner, "weights_") and not is_classifier(combiner):
        plain = _linear(combiner.weights_[used], getattr(combiner, "intercept_", 0.0))
    else:
        raise NotExpressible(f"the formula of {_name(combiner)} has no counterpart in scikit-learn")
    floor = getattr(combiner, "floor_", None)
    return plain if floor is None else _then(plain, partial(np.maximum, floor))


def _mean_of_parts(auto: Any, used: Sequence[int]) -> Any:
    classes = getattr(auto, "classes_", None)
    if classes is not None and any(len(part.classes_) < len(classes) for part in auto.parts_):
        raise NotExpressible("it does not know every class, because some class was never held out")
    members = {f"part{i}": _convert(part, used) for i, part in enumerate(auto.parts_)}
    return members["part0"] if len(members) == 1 else voting(members, classes)


def _pool(weights: np.ndarray, intercept: np.ndarray) -> Any:
    k = len(intercept)
    # With two classes, the columns are all the models' first class, then all the second.
    coef = np.kron(np.eye(2), weights) if k == 2 else np.kron(weights, np.eye(k))
    return _softmax_of_logs(coef, intercept, k == 2, FLOOR)


def _softmax_of_logs(coef: np.ndarray, intercept: np.ndarray, binary: bool, floor: float) -> Any:
    """Return the classifier softmax(coef @ log(max(p, floor)) + intercept).

    If `binary`, it is given only the second class's columns q, and p is 1 - q followed by q.
    """
    width = coef.shape[1]
    if binary:
        ones = np.ones(width // 2)
        sides = [("first", _affine(-ones, ones, floor)), ("second", _affine(ones, 0 * ones, floor))]
        floored: Any = FeatureUnion(sides)
    else:
        floored = _affine(np.ones(width), np.zeros(width), floor)
    log = FeatureUnion([(f"power{i}", _box_cox(power, width)) for i, power in enumerate(_POWERS)])
    coef = np.kron(_SHARES, coef)
    classes = np.arange(len(intercept))
    if len(classes) == 2:
        coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
    last = LogisticRegression()
    fitted(last, coef_=coef, intercept_=intercept, classes_=classes, n_features_in_=coef.shape[1])
    return make_pipeline(floored, log, last)


def _box_cox(power: float, width: int) -> Any:
    transformer = PowerTransformer("box-cox", standardize=False)
    return fitted(transformer, lambdas_=np.full(width, power), n_features_in_=width)


def _affine(scale: np.ndarray, offset: np.ndarray, floor: float | None = None) -> Any:
    """Return the transformer X * scale + offset; given a floor, kept between that and 2."""
    scaler = MinMaxScaler() if floor is None else MinMaxScaler((floor, 2), clip=True)
    return fitted(scaler, scale_=scale, min_=offset, n_features_in_=len(scale))


def _product(matrix: np.ndarray) -> Any:
    """Return the transformer X @ matrix.T."""
    return fitted(TruncatedSVD(len(matrix)), components_=matrix, n_features_in_=matrix.shape[1])


def _linear(coef: np.ndarray, intercept: float) -> Any:
    return fitted(LinearRegression(), coef_=coef, intercept_=intercept, n_features_in_=len(coef))


def _then(regressor: Any, function: Any) -> Any:
    """Return the regressor that applies a function to another's predictions."""
    transformer = FunctionTransformer(inverse_func=function, check_inverse=False)
    wrapped = TransformedTargetRegressor(regressor, transformer=transformer, check_inverse=False)
    return fitted(wrapped, regressor_=regressor, transformer_=transformer, _training_dim=1)


def _corrected(combiner: CorrectedRegressor) -> Any:
    """Return the sum of the linear prediction and the two learners' mean correction."""
    linear, n = combiner.linear_, combiner.n_models + 1
    signs = np.r_[1.0, -np.ones(n - 1)]
    views = [
        _product(np.outer(signs, linear.coef_) + np.eye(n, n - 1, k=-1)),
        _affine(
            1 / combiner.spread_, (signs * linear.intercept_ - combiner.centre_) / combiner.spread_
        ),
    ]
    disagreement = make_pipeline(
        FunctionTransformer(np.abs),
        _product(np.r_[0, np.full(n - 1, 1 / (n - 1))][None]),
        _affine(np.ones(1), np.array([-0.8])),
        _tanh(1),
    )
    factors = FeatureUnion([("views", "passthrough"), ("bent", _tanh(n)), ("apart", disagreement)])
    # Each of the smooth learner's inputs is one of these factors, or the product of two.
    products = PolynomialFeatures(2, include_bias=False).fit(np.zeros((1, 2 * n + 1)))
    view, bent, (apart,) = np.split(np.eye(2 * n + 1, dtype=int), [n, 2 * n])
    powers = np.vstack([view, bent, bent[0] + view, bent[0] + bent, apart + bent])
    place = {tuple(term): i for i, term in enumerate(products.powers_)}
    coef = np.bincount([place[tuple(t)] for t in powers], combiner.smooth_.coef_, len(place))
    learners = {
        "linear": linear,
        "smooth": make_pipeline(
            *views, factors, products, _linear(coef, combiner.smooth_.intercept_)
        ),
        "rough": make_pipeline(*views, combiner.rough_),
    }
    shift = getattr(combiner, "shift_", 0.0)
    total = _linear(np.array([1, combiner.unit_ / 2, combiner.unit_ / 2]), shift)
    return stacking(learners, [("predict", 1)] * 3, total, None)


def _tanh(width: int) -> Any:
    return fitted(FunctionTransformer(np.tanh), n_features_in_=width)
