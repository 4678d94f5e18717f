"""Rebuild a fitted stack from scikit-learn's own classes, so that it runs without dstack."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import FixedThresholdClassifier

from dstack.combine.base import Combiner
from dstack.combine.greedy import GreedyClassifier
from dstack.models.average import FoldAverage
from dstack.models.callables import WithLabels
from dstack.models.parts import parts
from dstack.stacking.fitted.export_parts import (
    NotExpressible,
    combiner_in_sklearn,
    fitted,
    stacking,
    voting,
    with_all_classes,
)
from dstack.stacking.fitted.predictor import Predictor
from dstack.wrappers import Blockwise, EarlyStopping
from dstack.wrappers.wrapper import Wrapper


def to_sklearn(predictor: Predictor) -> Any:
    """Return a fitted estimator that predicts as the stack does. It holds copies.

    Raises
    ------
    ValueError
        Naming the part that scikit-learn's classes cannot express.
    """
    final, classes, rule = predictor.level2.final, predictor.classes, predictor.level2.rule
    feature_names = predictor.feature_names
    if isinstance(classes, list):
        raise _refusal(
            "a multilabel stack",
            "scikit-learn's stack gives the probability that a label is absent, not that it is "
            "present",
        )
    if predictor.level2.seen is not None:
        raise _refusal(
            "the final estimator",
            "it does not know every class, because some class was never held out",
        )
    if rule.factors is not None and np.ptp(rule.factors):
        raise _refusal(
            "class_factors_",
            "scikit-learn's classifiers predict the most probable class. To export a model that "
            "does so, first set class_factors_ to None",
        )
    plain, contributions = {}, []
    for name in predictor.used:
        place, width = predictor.names.index(name), predictor.level2_widths[name]
        try:
            plain[name] = _base_model(predictor.estimators[place], predictor.methods[place], width)
        except NotExpressible as error:
            raise _refusal(f"the base model {name!r}", str(error)) from None
        contributions.append((predictor.methods[place], width))
    used = [list(predictor.level2_widths).index(name) for name in plain]

    winners = getattr(final, "parts_", [final]) if isinstance(final, Combiner) else [final]
    if [type(winner) for winner in winners] == [GreedyClassifier]:
        whole = voting(plain, classes, winners[0].weights_[used])
    else:
        try:
            named = isinstance(final, Combiner)
            level2 = _without_dstack(combiner_in_sklearn(final, used) if named else final)
            whole = stacking(plain, contributions, level2, classes, predictor.passthrough)
            if predictor.passthrough and feature_names is not None:
                _pass_frames(whole, feature_names)
        except NotExpressible as error:
            raise _refusal("the final estimator", str(error)) from None
    if feature_names is not None:
        whole.feature_names_in_ = feature_names.copy()
    if rule.threshold is None:
        return whole
    cut = fitted(FixedThresholdClassifier(whole, threshold=float(rule.threshold)), estimator_=whole)
    for name in ("n_features_in_", "feature_names_in_"):
        if hasattr(whole, name):
            setattr(cut, name, getattr(whole, name))
    return cut


def _refusal(what: str, why: str) -> ValueError:
    return ValueError(
        f"to_sklearn cannot express {what}: {why}. Save the stack or its slim() copy instead. "
        "Loading it then needs dstack."
    )


def _base_model(model: Any, method: str, width: int) -> Any:
    if method == "predict" and np.asarray(getattr(model, "classes_", 0)).dtype.kind in "OUS":
        raise NotExpressible("it contributes labels that are text")
    if isinstance(model, EarlyStopping) and method != "predict":
        model = model.estimator_  # Its scores are in the order of its classes, whatever they are.
    if isinstance(model, FoldAverage) and (
        method == "decision_function" or (method == "predict" and width > 1)
    ):
        raise NotExpressible(
            "scikit-learn cannot average its fold models' margins or several targets, so fit with "
            "refit=True"
        )
    plain = _without_dstack(model)
    if not hasattr(plain, method):
        raise NotExpressible(f"scikit-learn's average of its copies would have no {method}")
    return plain


def _pass_frames(whole: Any, feature_names: np.ndarray) -> None:
    """Give level 2 the named columns that it was fitted on. scikit-learn's stack gives an array."""
    final = whole.final_estimator_
    if any(own.get("enable_categorical") for _, _, own in parts(final)):
        raise NotExpressible("it reads the types of passed-through columns, which would be lost")
    whole.feature_names_in_ = feature_names
    whole.set_output(transform="pandas")
    known = getattr(final, "feature_names_in_", None)
    # LightGBM respells the names that it records, and does not check them.
    if "feature_names_in_" in vars(final) and list(known) != list(whole.get_feature_names_out()):  # type: ignore[arg-type]
        raise NotExpressible("its columns have names that scikit-learn's stack would not give")


def _without_dstack(value: Any) -> Any:
    """Return a deep copy in which each object of dstack's, at any depth, has been replaced.

    Pickling visits exactly what a saved copy would need, so nothing can be overlooked.
    """
    replacements: dict[int, tuple[Any, Any]] = {}

    class Writer(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if not _is_dstacks(part):
                return None
            if id(part) not in replacements:
                replacements[id(part)] = part, _replacement(part)
            return id(part)

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return replacements[key][1]

    stream = io.BytesIO()
    Writer(stream).dump(value)
    stream.seek(0)
    return Reader(stream).load()


def _is_dstacks(value: Any) -> bool:
    if isinstance(value, FunctionType):
        definitions: Sequence[Any] = [value]
    else:
        definitions = (value if isinstance(value, type) else type(value)).__mro__
    return any(str(each.__module__).partition(".")[0] == "dstack" for each in definitions)


def _replacement(part: Any) -> Any:
    """Return the plain estimator, or function, that takes the place of one of dstack's."""
    own = type(part).__module__.startswith("dstack.")  # A user's subclass may predict differently.
    if isinstance(part, WithLabels):
        return _without_dstack(part.function)  # Only fitting calls it.
    if own and isinstance(part, FoldAverage):
        return _mean(part.estimators_, part._seen, getattr(part, "classes_", None), None)
    if own and isinstance(part, Wrapper):
        return _unwrapped(part)
    if own and hasattr(part, "to_sklearn"):
        # An unfitted stack is only a template among the parameters of a fitted estimator.
        return part.to_sklearn() if hasattr(part, "final_estimator_") else None
    name = getattr(part, "__qualname__", type(part).__name__)
    raise NotExpressible(f"it holds {name}, which needs dstack")


def _unwrapped(wrapper: Any) -> Any:
    if isinstance(wrapper, Blockwise) and hasattr(wrapper, "estimators_"):
        if wrapper._target_shape:
            raise NotExpressible(
                "Blockwise's copies predict several targets, which scikit-learn cannot average"
            )
        classes = getattr(wrapper, "classes_", None)
        return _mean(wrapper.estimators_, wrapper._seen, classes, wrapper.weights_)
    if not hasattr(wrapper, "estimator_"):
        return _without_dstack(wrapper.estimator)
    if getattr(wrapper, "_prior_factors", None) is not None:
        raise NotExpressible(
            "Subsample corrects its probabilities for the oversampling of rare classes"
        )
    inner = wrapper.estimator_
    if is_classifier(wrapper) and not np.array_equal(wrapper.classes_, inner.classes_):
        raise NotExpressible(
            f"the model inside {type(wrapper).__name__} predicts class codes, not the labels"
        )
    return _without_dstack(inner)


def _mean(members: Sequence[Any], seen: Sequence[Any], classes: Any, weights: Any) -> Any:
    """Return the voting estimator that averages the members' values or probabilities."""
    complete = partial(_complete, n_classes=0 if classes is None else len(classes))
    named = {f"copy{i}": complete(*each) for i, each in enumerate(zip(members, seen, strict=True))}
    if classes is not None and not all(hasattr(m, "predict_proba") for m in named.values()):
        raise NotExpressible("scikit-learn can average classifiers only if they have probabilities")
    return voting(named, classes, weights)


def _complete(member: Any, seen: np.ndarray | None, n_classes: int) -> Any:
    """Return a member that has a probability for each class, of 0 for those it has not seen."""
    if seen is None or len(seen) == n_classes:
        return _without_dstack(member)
    if len(seen) == 1:
        constant = DummyClassifier(strategy="constant", constant=int(seen[0]))
        return constant.fit(np.zeros((n_classes, 1)), np.arange(n_classes))
    if not hasattr(member, "predict_proba"):
        raise NotExpressible("scikit-learn can average classifiers only if they have probabilities")
    return with_all_classes(_without_dstack(member), seen, n_classes)
