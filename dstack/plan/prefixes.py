"""Find the leading steps that pipelines have in common, and those that all splits have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.models.columns import seen_in
from dstack.models.metadata import Route
from dstack.models.row_wise import is_fixed
from dstack.models.seeds import is_seeded
from dstack.plan.fit import Model, Target, route_of
from dstack.plan.folds import Split

# A run asks at every plan, and a frozen network takes long to fingerprint.
_FIXED_IDS: WeakKeyDictionary[Model, list[str]] = WeakKeyDictionary()


def is_plain_pipeline(estimator: Any) -> bool:
    """Whether the steps can be run one by one. A subclass may do more, such as resample."""
    return type(estimator) is Pipeline


def _transforms_metadata(model: Model) -> bool:
    """Whether `transform_input` may apply, which needs the earlier steps at hand.

    From scikit-learn 1.10 it is set by default. Under an alias, any metadata could be meant.
    """
    wanted = set(model.estimator.transform_input or ())
    left_alone = {"sample_weight", "groups", "time_ordered"} - wanted
    return bool(wanted) and not left_alone.issuperset(model.route.values())


def _comes_apart(model: Model) -> bool:
    """Whether the steps can run without the metadata, which only the model's own job has."""
    plain = is_plain_pipeline(model.estimator)
    return plain and not (_transforms_metadata(model) or model.predict_route)


def _route_to(model: Model, name: str, step: Any) -> Route:
    end = model.estimator.steps[-1][0]
    return route_of(Pipeline([(name, step), (end, "passthrough")]), model.route)


def fixed_ids(model: Model) -> list[str]:
    """Name each prefix that can run once for all splits: equal names mean equal output."""
    if model not in _FIXED_IDS:
        ids: list[str] = []
        for name, step in model.estimator.steps[:-1] if _comes_apart(model) else ():
            if not is_fixed(step) or _route_to(model, name, step):
                break
            if get_tags(step).input_tags.pairwise:  # Its columns are a split's training rows.
                break
            try:
                ids.append(fingerprint(ids[-1:], step, dict(model.resources)))
            except Unfingerprintable:
                ids.append(fingerprint(ids[-1:], model.name))
        _FIXED_IDS[model] = ids
    return _FIXED_IDS[model]


def prefix_ids(
    models: Sequence[Model], splits: Iterable[Split], target: Target
) -> dict[str, list[str]]:
    """Name each prefix that a model could share: equal names mean equal steps, y and metadata."""
    pipelines = [m for m in models if _comes_apart(m) and not m.resources]
    if len(pipelines) < 2:
        return {}
    # Where a split lacks a class, classifiers are given other codes than regressors are.
    apart = (
        target.coded
        and len({model.learns_classes for model in pipelines}) > 1
        and any(seen_in(target.y[split.train], target.classes) is not None for split in splits)
    )
    return {model.name: _ids(model, apart and model.learns_classes) for model in pipelines}


def _ids(model: Model, recoded: bool) -> list[str]:
    ids = list(fixed_ids(model))
    for name, step in model.estimator.steps[len(ids) : -1]:
        if not is_seeded(step):
            break
        try:
            ids.append(fingerprint(ids[-1:], step, _route_to(model, name, step), recoded))
        except Unfingerprintable:
            break
    return ids


def shared_depths(ids: dict[str, list[str]]) -> dict[str, list[int]]:
    """Return the depths at which each model's path through the tree of prefixes forks."""
    users = Counter(prefix for path in ids.values() for prefix in path)
    depths = {}
    for name, path in ids.items():
        counts = [*(users[prefix] for prefix in path), 1]
        depths[name] = [i + 1 for i in range(len(path)) if counts[i] > counts[i + 1]]
    return depths
