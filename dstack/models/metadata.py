"""Work out which metadata (weights, groups, ...) each model's `fit` is given, and by what name.

A route maps a keyword of `fit` to the name under which the stack received the value. The values
themselves travel once, with the data. Besides the user's metadata there is `time_ordered`, which
the stack offers, like `groups`, to any model that can use it.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sklearn import get_config
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from dstack.models.parts import parts

Route = dict[str, str]

_FOR_SPLITS = ("groups", "time_ordered")


def routing_enabled() -> bool:
    """Whether the user has turned scikit-learn's metadata routing on."""
    return bool(get_config()["enable_metadata_routing"])


def uses_groups(splitter: Any) -> bool:
    """Whether a splitter asks for groups."""
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def consumed(estimator: Any, names: Collection[str], method: str = "fit") -> Route:
    """Return the route of those `names` that an estimator requests."""
    if not names:
        return {}
    return {
        name: name for name in sorted(get_routing_for_object(estimator).consumes(method, names))
    }


def plain_route(label: str, estimator: Any, names: Collection[str]) -> Route:
    """With routing off, weights go to the model itself, which in a pipeline is the last step.

    Groups and time order also go to each earlier step that takes them, for its own inner splits.
    """
    route: Route = {}
    for name in names:
        keywords = list(_keywords(estimator, name))
        route |= dict.fromkeys(keywords, name)
        if name == "sample_weight" and not keywords:
            raise TypeError(
                f"Underlying estimator {type(last_step(estimator)).__name__} does not support "
                f"sample weights. It is {label}. To fit it without them, call "
                "sklearn.set_config(enable_metadata_routing=True), and "
                "set_fit_request(sample_weight=True) on the base models that should get them."
            )
    return route


def final_route(estimator: Any, names: Collection[str], method: str = "fit") -> Route:
    """Route what level 2 requests and, as in scikit-learn, what it accepts and has not refused."""
    if not routing_enabled():
        return plain_route("the final estimator", estimator, names)
    request = get_routing_for_object(estimator)
    if isinstance(request, MetadataRequest):
        return _not_refused(request, names, method)
    # Some, such as RidgeCV, both use metadata and pass it on.
    own = dict(request).get("$self_request")
    route = {} if own is None else _not_refused(own.router, names, method)
    if "sample_weight" in names and "sample_weight" not in route:
        # This raises if a step could take the weights and nobody has said whether it should.
        request.route_params(caller=method, params={"sample_weight": "sample_weight"})
    passed_on = consumed(estimator, set(names) - set(route.values()), method)
    return {**passed_on, **route}


def fit_step(step: Any, X: Any, y: Any, metadata: Mapping[str, Any]) -> Any:
    """Fit and apply a transformer, with the groups and time order if it takes them."""
    keywords = split_keywords(step, metadata)
    if hasattr(step, "fit_transform"):
        return step.fit_transform(X, y, **keywords)
    return step.fit(X, y, **keywords).transform(X)


def split_keywords(estimator: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that tell an estimator's inner splits of groups and time order."""
    names = [name for name in _FOR_SPLITS if metadata.get(name) is not None]
    route = consumed(estimator, names) if routing_enabled() else plain_route("", estimator, names)
    return {keyword: metadata[name] for keyword, name in route.items()}


def takes_weights(estimator: Any) -> bool:
    """Whether an estimator, and every model inside it, can be given `sample_weight`."""
    if routing_enabled():
        try:
            return "sample_weight" in final_route(estimator, ["sample_weight"]).values()
        except UnsetMetadataPassedError:
            return False
    models = [part for _, part, _ in parts(estimator) if hasattr(part, "predict")]
    return all(any(_keywords(model, "sample_weight")) for model in models)


def _not_refused(request: MetadataRequest, names: Collection[str], method: str) -> Route:
    sources = {
        keyword: keyword if alias in (True, None) else alias
        for keyword, alias in getattr(request, method).requests.items()
    }
    return {keyword: name for keyword, name in sources.items() if name in names}


def last_step(estimator: Any) -> Any:
    """Return the estimator that makes the predictions, inside any pipelines."""
    return last_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def is_frozen(estimator: Any) -> bool:
    """Whether the predictions come from a model that was fitted outside the stack."""
    return isinstance(last_step(estimator), FrozenEstimator)


def _keywords(estimator: Any, name: str) -> Iterator[str]:
    """Yield the keywords by which `estimator.fit` takes `name`."""
    if isinstance(estimator, Pipeline):
        for step, part in estimator.steps[0 if name in _FOR_SPLITS else -1 :]:
            if hasattr(part, "fit"):
                yield from (f"{step}__{keyword}" for keyword in _keywords(part, name))
        return
    parameters = inspect.signature(estimator.fit).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if name in parameters:
        yield name
    elif takes_any and name == "sample_weight":
        # A search, or a transformed target, hands its keywords to the model inside.
        inner = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
        yield from _keywords(inner, name) if isinstance(inner, Pipeline) else [name]
    elif takes_any and name == "groups" and uses_groups(getattr(estimator, "cv", None)):
        yield name
