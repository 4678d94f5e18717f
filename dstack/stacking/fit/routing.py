"""Work out which of a stack's metadata goes to each base model, and to the splitter."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from sklearn.model_selection import GroupKFold
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from dstack.models.metadata import Route, consumed, final_route, plain_route, routing_enabled
from dstack.stacking.parameters import Parameters, choose_method


def router_of(
    owner: str, estimators: Sequence[tuple[str, Any]], cv: Any, final: Any
) -> MetadataRouter:
    """Route `fit`'s metadata to the base models and the splitter, and `predict`'s to level 2."""
    router = MetadataRouter(owner=owner)
    for name, model in estimators:
        router.add(**{name: model}, method_mapping=_mapping("fit", "fit"))
    # With no splitter of the user's, the stack picks a group-aware one if it is given groups.
    splitter = cv if hasattr(cv, "get_n_splits") else GroupKFold()
    router.add(cv=splitter, method_mapping=_mapping("fit", "split"))
    return router.add(final_estimator_=final, method_mapping=_mapping("predict", "predict"))


def fit_routes(
    parameters: Parameters, final: Any, names: set[str]
) -> tuple[dict[str, Route], Route]:
    """With routing on, return the routes to the base models' `fit`, and to the splitter."""
    if not routing_enabled():
        return {}, {}
    router = router_of(parameters.owner, parameters.estimators, parameters.cv, final)
    # Metadata that no base model's `fit` requests is allowed, if something else uses it.
    others = {"groups", *final_route(final, names).values()}
    for name, model in parameters.models:
        method = choose_method(name, model, parameters.stack_method)
        others.update(predict_route(model, method, names).values())
    routed_names = names - (others - consumed(router, names).keys())
    if "sample_weight" in names and not parameters.prefit:
        router.route_params(caller="fit", params={"sample_weight": ""})
    routed = process_routing(router, "fit", **{name: name for name in routed_names})
    routes = {name: dict(routed[name]["fit"]) for name, _ in parameters.estimators}
    return routes, routed["cv"]["split"]


def model_route(name: str, estimator: Any, routed: Route | None, names: Collection[str]) -> Route:
    """Return the route to a base model's `fit`. `routed` is what `fit_routes` found for it."""
    if routed is None:
        return plain_route(f"the base model {name!r}", estimator, list(names))
    return {**consumed(estimator, {"time_ordered"}.intersection(names)), **routed}


def predict_route(estimator: Any, method: str, names: Collection[str]) -> Route:
    """Return the route of what a base model has requested for the method that it contributes."""
    if not routing_enabled() or not (wanted := consumed(estimator, set(names), method)):
        return {}
    router = MetadataRouter(owner="stack").add(
        model=estimator, method_mapping=_mapping("fit", method)
    )
    return dict(router.route_params(caller="fit", params=wanted)["model"][method])


def _mapping(caller: str, callee: str) -> MethodMapping:
    return MethodMapping().add(caller=caller, callee=callee)
