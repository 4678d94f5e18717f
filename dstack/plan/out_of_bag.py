"""Let a forest's out-of-bag predictions replace those of its folds.

Each tree of a forest that bootstraps leaves out about a third of the rows. The mean of the trees
that left a row out is as free of leaks as a fold's prediction, provided that nothing else has seen
the row's target: not a related row, and not an earlier step of the pipeline. Level 2 compares it
with the other models' folds, so it also has to be as easy, or as hard, as those are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dstack.engine.warnings import collecting, warn
from dstack.models.metadata import last_step
from dstack.models.parts import parts
from dstack.plan.folds import is_count
from dstack.plan.row_order import neighbours_are_related, rows_repeat

_ATTRIBUTES = ("oob_score_", "oob_decision_function_", "oob_prediction_")
_UNSUPERVISED = (
    *("sklearn.preprocessing", "sklearn.impute", "sklearn.decomposition", "sklearn.compose"),
    *("sklearn.feature_extraction", "sklearn.kernel_approximation", "sklearn.random_projection"),
    *("sklearn.pipeline", "sklearn.feature_selection._variance"),
)
"""Packages whose steps ignore y, unless their tags say that they need it."""
_LEAST_TREES = 11
"""A row must be out of this many bags on average, as in a forest of 30. Fewer are too noisy."""


def rows_allow(cv: Any, X: Any, y: np.ndarray, strata: np.ndarray, metadata: Any) -> bool:
    """Whether the rows are independent and equally likely to be drawn, so a bag is like a fold."""
    # Any other splitter may hide groups.
    plain = is_count(cv) or type(cv) in (KFold, StratifiedKFold)
    # A forest draws rows by their weights, so the heavy ones are in nearly every bag.
    weighted = np.ptp(metadata.get("sample_weight", 1)) > 0
    if not plain or weighted or "groups" in metadata or y.ndim > 1:
        return False
    # Unshuffled folds hold a row out with its neighbours, which a bag does not.
    shuffled = getattr(cv, "shuffle", False)
    return not rows_repeat(X, y) and (shuffled or not neighbours_are_related(X, y, strata))


def model_allows(estimator: Any, method: str, n_rows: int) -> bool:
    """Whether a model is a forest that bootstraps, after steps that cannot learn from y."""
    from sklearn import ensemble

    families = ("RandomForest", "ExtraTrees", "Bagging")
    kinds = [getattr(ensemble, f + kind) for f in families for kind in ("Classifier", "Regressor")]
    forest = last_step(estimator)
    # A subclass may resample or transform the rows in ways that the trees' draws do not show.
    if type(forest) not in kinds or not forest.bootstrap or forest.warm_start:
        return False
    if method != ("predict_proba" if is_classifier(forest) else "predict"):
        return False
    inside = [part for _, part, _ in parts(forest)]
    if any(getattr(part, "class_weight", None) is not None for part in inside):
        return False
    size = forest.max_samples or 1.0
    drawn = float(size) / (n_rows if isinstance(size, Integral) else 1)
    if forest.n_estimators * np.exp(-drawn) < _LEAST_TREES:
        return False
    before = [part for _, part, _ in parts(estimator) if not any(part is each for each in inside)]
    if get_tags(estimator).input_tags.pairwise or not all(map(_is_known, inside)):
        return False
    return all(_ignores_y(step) for step in before) and not _has_opaque_step(estimator)


def _is_known(part: Any) -> bool:
    return type(part).__module__.startswith(("sklearn.", "dstack."))


def _ignores_y(step: Any) -> bool:
    """Whether a step is known not to learn from y. Tags alone do not tell: SelectKBest has none."""
    known = type(step).__module__.startswith(_UNSUPERVISED)
    return type(step) is Pipeline or (known and not get_tags(step).target_tags.required)


def _has_opaque_step(value: Any) -> bool:
    """Whether there is a step that `parts` passes over: a frozen one, or one with no parameters."""
    if isinstance(value, list | tuple):
        return any(map(_has_opaque_step, value))
    if isinstance(value, type) or not hasattr(value, "fit"):
        return False
    own = next(parts(value), None)
    return own is None or _has_opaque_step(list(own[2].values()))


@contextmanager
def recording(estimator: Any, *, wanted: bool) -> Iterator[list[np.ndarray]]:
    """Make a fit in this block also put its out-of-bag output in the list that is yielded.

    The forest ends up as an ordinary fit would leave it. About one row in a million is in all of 30
    bags, and gets the mean output of the other rows.
    """
    found: list[np.ndarray] = []
    if not wanted:
        yield found
        return
    asked = last_step(estimator).oob_score
    last_step(estimator).oob_score = asked or True
    with collecting() as raised:
        yield found
    forest = last_step(estimator)
    name = "oob_decision_function_" if is_classifier(forest) else "oob_prediction_"
    output = np.array(getattr(forest, name), dtype=float)
    if (always_drawn := _always_drawn(forest, len(output))).size:
        output[always_drawn] = np.delete(output, always_drawn, axis=0).mean(axis=0)
    found.append(output)
    for category, message in raised:
        # scikit-learn warns of those rows, and NumPy of dividing by their count of trees.
        if not (always_drawn.size and category in (UserWarning, RuntimeWarning)):
            warn(message, category)
    if not asked:
        forest.oob_score = False
        for name in _ATTRIBUTES:
            vars(forest).pop(name, None)


def _always_drawn(forest: Any, n: int) -> np.ndarray:
    always = np.ones(n, dtype=bool)
    for drawn in forest.estimators_samples_:
        always &= np.bincount(drawn, minlength=n) > 0
        if not always.any():
            break
    return np.flatnonzero(always)
