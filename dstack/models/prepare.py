"""Make a user's estimator ready to be fitted inside a stack, and say where its meaning changes."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.feature_selection import f_regression, mutual_info_regression, r_regression
from sklearn.preprocessing import TargetEncoder

from dstack.data.labels import Classes, declared_order
from dstack.engine.warnings import warn
from dstack.models.parts import fresh, is_sklearns, parts
from dstack.models.relabel import parts_with_labels, relabel, translated
from dstack.models.seeds import seed

_NAMES_A_CLASS = re.compile(r"(^|_)(label|class|positive)$")
_COUNTS = re.compile(r"^(n|num|max|min)_|(^|_)per_")


def prepare_model(
    estimator: Any,
    name: str,
    classes: Classes,
    random_state: int | None,
    *,
    y: Any = None,
    final: bool = False,
) -> Any:
    """Return an unfitted copy that is seeded, and whose parameters name classes by their codes.

    Warns, by name, of a model that would mean something else outside a stack. `y` is the target
    as the user gave it, and `final` says that the estimator is level 2.
    """
    estimator = fresh(estimator)
    seed(estimator, random_state, name)
    if not isinstance(classes, np.ndarray):
        return estimator
    who = "The final estimator" if final else f"The base model {name!r}"
    _check_regressors(estimator, who, classes, declared_order(y))
    if classes.tolist() != list(range(len(classes))):
        _refuse_unlabelled(estimator, who, classes)
        if doubtful := list(_untranslated(estimator, classes.tolist())):
            warn(
                f"{who} is given the classes {_shown(classes.tolist())} as 0, 1, ..., and it is "
                f"not known whether {' or '.join(doubtful)} names classes. If it does, write each "
                "class there as its position, not its label. To avoid this warning, encode y as "
                "0, 1, ... yourself."
            )
        try:
            relabel(estimator, classes)
        except ValueError as error:
            error.add_note(f"{who} has that parameter.")
            raise
    return estimator


def _refuse_unlabelled(estimator: Any, who: str, classes: np.ndarray) -> None:
    """Refuse the label -1: a semi-supervised model reads it as unlabelled, a stack as a class."""
    if -1 not in classes.tolist():
        return
    from sklearn.semi_supervised import LabelPropagation, LabelSpreading, SelfTrainingClassifier

    for _, owner, _ in parts(estimator):
        if isinstance(owner, SelfTrainingClassifier | LabelPropagation | LabelSpreading):
            raise ValueError(
                f"{who} has a {type(owner).__name__}, for which the label -1 marks an unlabelled "
                "row, but a stack needs a label for every row. Remove those rows, or fit that "
                "model beforehand on other rows and pass it as a FrozenEstimator. If -1 is a "
                "class, give it another label."
            )


def _check_regressors(estimator: Any, who: str, classes: np.ndarray, order: list | None) -> None:
    """Warn if a regressor learns class positions that are not on the labels' own scale."""
    labels = classes.tolist()
    if order is not None:
        scale = [order.index(label) for label in labels]
    else:
        scale = labels if all(isinstance(label, numbers.Real) for label in labels) else []
    if len(labels) < 3 or (scale and np.ptp(np.diff(np.array(scale, dtype=float))) == 0):
        return
    if (regressor := next(_regressors(estimator), None)) is not None:
        meant = "" if order is None else f" The order of y is {_shown(order)}."
        warn(
            f"{who} treats the target as a number ({regressor}), and is given the classes "
            f"{_shown(labels)} as 0, 1, 2, ...: in that order, and evenly spaced.{meant} To choose "
            "the order, encode y as 0, 1, 2, ... yourself. For another spacing, wrap the model in "
            "a TransformedTargetRegressor that maps those codes to values."
        )


def _regressors(estimator: Any) -> Iterator[str]:
    """Yield the names of the parts that treat y as a number."""
    exempt: tuple[str, ...] = ()
    for path, owner, parameters, encoded in parts_with_labels(estimator):
        # An imputer's regressor learns X, and a mapped target is the user's own choice of scale.
        if "missing_values" in parameters or ("regressor" in parameters and parameters.get("func")):
            exempt += (path,)
        if encoded or path.startswith(exempt):
            continue
        score = parameters.get("score_func")
        if (
            (hasattr(owner, "__sklearn_tags__") and _is_regressor(owner))
            or (isinstance(owner, TargetEncoder) and owner.target_type == "continuous")
            or score in (f_regression, r_regression, mutual_info_regression)
        ):
            yield type(owner).__name__


def _is_regressor(owner: Any) -> bool:
    """Whether this is itself a regressor. A pipeline or a search only copies its model's tags."""
    return not (hasattr(owner, "steps") or hasattr(owner, "refit")) and is_regressor(owner)


def _untranslated(estimator: Any, labels: list[Any]) -> Iterator[str]:
    """Yield the parameters that seem to name classes, and that `relabel` knows nothing of."""
    for _, owner, parameters, encoded in parts_with_labels(estimator):
        # All such parameters of scikit-learn's are known, and its options may be spelt as labels.
        if encoded or is_sklearns(owner):
            continue
        for name in sorted(parameters.keys() - translated(owner)):
            value = parameters[name]
            own_sampler = hasattr(owner, "fit_resample") and name == "func" and callable(value)
            if own_sampler or _looks_like_classes(name, value, labels):
                yield f"{type(owner).__name__}'s {name}"


def _looks_like_classes(name: str, value: Any, labels: list[Any]) -> bool:
    items = list(value) if isinstance(value, Mapping | list | tuple | set) else [value]
    if not items or not all(
        isinstance(item, str | numbers.Real) and not isinstance(item, bool) and item in labels
        for item in items
    ):
        return False
    if isinstance(value, Mapping) or isinstance(items[0], str):
        return True
    singular = re.sub(r"(?<=label)s$|(?<=class)es$", "", name)
    return bool(_NAMES_A_CLASS.search(singular)) and not _COUNTS.search(name)


def _shown(labels: list[Any]) -> str:
    return str(labels) if len(labels) <= 10 else f"{str(labels[:10])[:-1]}, ...]"
