"""From a stack's parameters and the user's data to a checked problem. No model is fitted here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from dstack.data.labels import Classes, check_values, encode_labels
from dstack.data.rows import indexable
from dstack.engine.warnings import warn
from dstack.models.columns import seen_in
from dstack.models.metadata import Route, consumed, final_route, plain_route, routing_enabled
from dstack.models.parts import parts
from dstack.models.prepare import prepare_model
from dstack.models.relabel import relabel_metadata
from dstack.models.seeds import as_seed
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Fold, draw_folds, is_time_ordered
from dstack.stacking import checks, input_checks
from dstack.stacking.composition import Composition, is_dropped

if TYPE_CHECKING:
    from dstack.stacking.base import BaseStacking


@dataclass(frozen=True)
class Problem:
    """Everything that one fit of a stack works from."""

    X: Any
    """The rows; for Dask input a `Partitioned`, whose sample has the target and folds."""
    target: Target
    folds: list[Fold]
    models: list[Model]
    final: Any
    """The unfitted estimator for level 2; where a combiner is named, the default one."""
    combiner: str | None
    final_route: Route
    random_state: int | None


def pose(
    stack: BaseStacking,
    X: Any,
    y: Any,
    metadata: Mapping[str, Any],
    folds: list[Fold] | None = None,
) -> Problem:
    """Check everything, draw the folds unless they are given, and make the models ready.

    `metadata` holds all the keywords of `fit`, `groups` and `sample_weight` among them.
    """
    checks.check_parameters(stack)
    if y is None:
        raise ValueError(
            f"{type(stack).__name__} requires y to be passed, but the target y is None"
        )
    X = X if stack.cv == "prefit" and hasattr(X, "__len__") else indexable(X)
    y, classes = encode_labels(y) if is_classifier(stack) else (check_values(y), None)
    metadata = _check_metadata(stack, X, y, classes, metadata)
    random_state = as_seed(stack.random_state)
    final = _final_estimator(stack, classes, random_state)
    routes, split_route = _routes(stack, final, set(metadata))
    folds = folds or draw_folds(
        stack.cv,
        X,
        y,
        metadata.get("groups"),
        classifier=is_classifier(stack),
        random_state=random_state,
        metadata={keyword: metadata[name] for keyword, name in split_route.items()},
    )
    if is_time_ordered(folds):
        metadata["time_ordered"] = True
    finite = stack.on_error == "drop" or not _may_take_nan(final)
    models = [
        _model(stack, name, estimator, routes.get(name), metadata, classes, random_state, finite)
        for name, estimator in stack.estimators
        if not is_dropped(estimator)
    ]
    target = Target(y, classes, metadata)
    input_checks.check_shape(stack, models, X)
    input_checks.check_level2(stack, models, X, target, folds)
    route = final_route(final, list(metadata))
    _warn_of_missing_classes(y, classes, folds)
    combiner = stack.final_estimator if isinstance(stack.final_estimator, str) else None
    return Problem(X, target, folds, models, final, combiner, route, random_state)


def _check_metadata(
    stack: BaseStacking, X: Any, y: np.ndarray, classes: Classes, given: Mapping[str, Any]
) -> dict[str, Any]:
    extra = given.keys() - {"groups", "sample_weight"}
    if extra and not routing_enabled():
        raise ValueError(
            f"Passing extra keyword arguments to {type(stack).__name__}.fit is only supported if "
            "enable_metadata_routing=True, which you can set using `sklearn.set_config`. "
            f"Extra parameters passed are: {extra}"
        )
    groups = input_checks.check_groups(given.get("groups"))
    weights = input_checks.check_weights(given.get("sample_weight"), len(y))
    input_checks.check_lengths(X, y=y, groups=groups, sample_weight=weights)
    metadata = {**given, "groups": groups, "sample_weight": weights}
    metadata = {name: value for name, value in metadata.items() if value is not None}
    return relabel_metadata(metadata, classes) if isinstance(classes, np.ndarray) else metadata


def _final_estimator(stack: BaseStacking, classes: Classes, random_state: int | None) -> Any:
    given = stack.final_estimator
    template = stack._default_final() if given is None or isinstance(given, str) else given
    final = prepare_model(template, "final_estimator", classes, random_state)
    for _, layer, own in list(parts(final)):
        if isinstance(layer, Composition):
            unset = [name for name in ("scheduler", "memory") if own[name] is None]
            unset += ["n_jobs"] if own["n_jobs"] == -1 else []
            layer.set_params(**{name: getattr(stack, name) for name in unset})
    return final


def _routes(stack: BaseStacking, final: Any, names: set[str]) -> tuple[dict[str, Route], Route]:
    """With routing on, return the routes to the base models and to the splitter."""
    if not routing_enabled():
        return {}, {}
    # What only the stack or level 2 uses is no error, though no base model has asked for it.
    ours = {"groups", *final_route(final, names).values()}
    routed_names = names - (ours - consumed(stack, names).keys())
    if "sample_weight" in names and stack.cv != "prefit":
        stack.get_metadata_routing().route_params(caller="fit", params={"sample_weight": ""})
    routed = process_routing(stack, "fit", **{name: name for name in routed_names})
    return {name: dict(routed[name]["fit"]) for name, _ in stack.estimators}, routed["cv"]["split"]


def _model(
    stack: BaseStacking,
    name: str,
    estimator: Any,
    route: Route | None,
    metadata: Mapping[str, Any],
    classes: Classes,
    random_state: int | None,
    finite: bool,
) -> Model:
    method = checks.choose_method(name, estimator, getattr(stack, "stack_method", "predict"))
    if stack.cv == "prefit":
        check_is_fitted(estimator)
        return Model(name, estimator, method, finite=finite)
    if route is None:
        route = plain_route(f"the base model {name!r}", estimator, list(metadata))
    else:
        route = {**consumed(estimator, metadata.keys() & {"time_ordered"}), **route}
    return Model(name, prepare_model(estimator, name, classes, random_state), method, route, finite)


def _may_take_nan(final: Any) -> bool:
    """A pipeline's tags do not tell whether it imputes, nor a search's what its model takes."""
    return any(
        isinstance(part, Pipeline)
        or (hasattr(part, "__sklearn_tags__") and get_tags(part).input_tags.allow_nan)
        for _, part, _ in parts(final)
    )


def _warn_of_missing_classes(y: np.ndarray, classes: Classes, folds: list[Fold]) -> None:
    lacking = [i for i, (train, _) in enumerate(folds) if seen_in(y[train], classes) is not None]
    if not lacking:
        return
    which = "some labels have only one value"
    if isinstance(classes, np.ndarray):
        rare = [np.setdiff1d(np.arange(len(classes)), y[folds[i][0]]) for i in lacking]
        which = f"the classes {classes[np.unique(np.concatenate(rare))].tolist()} are missing"
    warn(
        f"Number of classes in training fold does not match total number of classes: in the "
        f"training rows of folds {lacking}, {which}. Those folds' models rule them out. "
        "Stratified folds, or merging the rarest classes, avoids this.",
        RuntimeWarning,
    )
