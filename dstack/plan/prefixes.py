"""Find the leading steps that pipelines have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sklearn.pipeline import Pipeline

from dstack.cache.fingerprint import Unfingerprintable, fingerprint
from dstack.models.columns import seen_in
from dstack.models.seeds import is_seeded
from dstack.plan.fit import Model, Target, route_of
from dstack.plan.folds import Split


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


def prefix_ids(
    models: Sequence[Model], splits: Iterable[Split], target: Target
) -> dict[str, list[str]]:
    """Name each prefix that a model could share: equal names mean equal steps, y and metadata."""
    pipelines = [
        m
        for m in models
        if is_plain_pipeline(m.estimator)
        # Such steps need what only the model's own job has: its metadata, or its resources.
        and not (_transforms_metadata(m) or m.predict_route or m.resources)
    ]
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
    ids: list[str] = []
    *steps, (end, _) = model.estimator.steps
    for name, step in steps:
        if not is_seeded(step):
            break
        route = route_of(Pipeline([(name, step), (end, "passthrough")]), model.route)
        try:
            ids.append(fingerprint(ids[-1:], step, route, recoded))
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
