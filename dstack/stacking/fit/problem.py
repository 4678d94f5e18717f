"""From a stack's parameters and the user's data to a checked problem. No model is fitted here."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from dstack.cache.folder import Cache, open_cache
from dstack.cache.own_code import has_own_code, own_code
from dstack.data.labels import Classes, check_values, encode_labels
from dstack.data.rows import indexable
from dstack.engine.job import Settings
from dstack.engine.warnings import warn
from dstack.models.columns import seen_in
from dstack.models.metadata import Route, final_route, routing_enabled
from dstack.models.parts import parts
from dstack.models.prepare import prepare_model
from dstack.models.relabel import relabel_metadata
from dstack.models.seeds import as_seed, is_seeded, seed_or_draw
from dstack.plan import out_of_bag, row_order
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Fold, Training, draw_folds, is_time_ordered
from dstack.plan.rows import InMemory, Rows
from dstack.scoring.metric import rarer_class, scoring_for_codes
from dstack.scoring.scorer import check_scoring_suits
from dstack.stacking.fit import input_checks
from dstack.stacking.fit.routing import fit_routes, model_route, predict_route
from dstack.stacking.parameters import Parameters, choose_method, is_stack

LAST_LAYERS_SHARE = 0.25
"""The share of `time_limit` that is kept for a final estimator which is a stack itself."""


@dataclass(frozen=True)
class Problem:
    """Everything that one fit of a stack works from."""

    parameters: Parameters
    rows: Rows
    target: Target
    """Like the folds, it covers the rows that level 2 sees: for Dask input, a sample."""
    folds: list[Fold]
    models: list[Model]
    final: Any
    """The unfitted estimator for level 2; where a combiner is named, the default one."""
    final_route: Route
    random_state: int | None
    settings: Settings
    cache: Cache | None

    @classmethod
    def of_level1(
        cls, parameters: Parameters, X: Any, target: Target, models: list[Model], settings: Settings
    ) -> Problem:
        """Return a problem of base models alone, with no level 2 and no cache."""
        return cls(parameters, InMemory(X), target, [], models, None, {}, None, settings, None)

    @property
    def X(self) -> Any:
        """The table as the client has it. For Dask input, it has the columns and no rows."""
        return self.rows.X

    def on(self, rows: Rows, target: Target, folds: list[Fold]) -> Self:
        """Return the same problem on other rows."""
        route = final_route(self.final, list(target.metadata))
        return replace(self, rows=rows, target=target, folds=folds, final_route=route)

    def nested(self, draw: Callable[[Problem], list[Training]]) -> tuple[Self, list[Training]]:
        """Draw the trainings of several stacks. Return their problem and the trainings."""
        rows, target, folds, trainings = self.rows.nested(
            self.target, self.folds, lambda X, *rest: draw(self.on(InMemory(X), *rest))
        )
        return self.on(rows, target, folds), trainings


def settings_of(parameters: Parameters) -> Settings:
    """Return where and how the base models are fitted. `time_limit` counts from this call."""
    seconds = parameters.time_limit
    if seconds is not None and any(is_stack(p) for _, p, _ in parts(parameters.final_estimator)):
        seconds *= 1 - LAST_LAYERS_SHARE
    deadline = None if seconds is None else time.monotonic() + seconds
    isolate = parameters.on_error == "drop"
    return Settings(parameters.scheduler, parameters.n_jobs, deadline, isolate=isolate)


def prepare(
    parameters: Parameters,
    settings: Settings,
    X: Any,
    y: Any,
    metadata: Mapping[str, Any],
    folds: list[Fold] | None = None,
) -> Problem:
    """Check the data, draw the folds unless they are given, and make the models ready.

    `metadata` holds all the keywords of `fit`, `groups` and `sample_weight` among them.
    """
    if y is None:
        raise ValueError(f"{parameters.owner} requires y to be passed, but the target y is None")
    X = X if parameters.prefit and hasattr(X, "__len__") else indexable(X)
    given_y, own_final = y, parameters.final_estimator is not None and not parameters.combiner
    y, classes = (
        encode_labels(y) if parameters.classifier else (check_values(y, strict=not own_final), None)
    )
    metadata = _check_metadata(parameters, X, y, classes, metadata)
    if parameters.scoring is not None:
        check_scoring_suits(parameters.scoring, y, classes, metadata.get("sample_weight"))
    random_state = as_seed(parameters.random_state)
    final = parameters.final_estimator if own_final else parameters.default_final()
    final = prepare_model(final, "final_estimator", classes, random_state, y=given_y, final=True)
    _share_settings(final, parameters)
    _keep_positive_class(final, y, classes)
    routes, split_route = fit_routes(parameters, final, set(metadata))
    folds = folds or draw_folds(
        parameters.cv,
        X,
        y,
        metadata.get("groups"),
        classifier=parameters.classifier,
        random_state=random_state,
        metadata={keyword: metadata[name] for keyword, name in split_route.items()},
    )
    if is_time_ordered(folds):
        metadata["time_ordered"] = True
    target, models = Target(y, classes, metadata), []
    finite = parameters.on_error == "drop" or not _may_take_nan(final)
    for name, estimator in parameters.models:
        model = _model(parameters, name, estimator, target, finite=finite)
        if parameters.prefit:
            check_is_fitted(estimator)
        else:
            route = model_route(name, estimator, routes.get(name), metadata)
            estimator = prepare_model(estimator, name, classes, random_state, y=given_y)
            _keep_positive_class(estimator, y, classes)
            model = replace(model, estimator=estimator, route=route)
        models.append(model)
    models = _with_seeds([with_own_code(model, parameters) for model in models], random_state)
    parameters = _with_safe_shortcuts(parameters, X, target, folds)
    if "oob" in parameters.shortcut_names:
        models = _with_bags(models, parameters.cv, X, target)
    input_checks.check_shape(parameters, models, X)
    input_checks.check_level2(parameters, models, X, target, folds)
    route = final_route(final, list(metadata))
    _warn_of_missing_classes(y, classes, folds)
    rows, cache = InMemory(X, parameters.prefit), open_cache(parameters.memory)
    return Problem(
        parameters, rows, target, folds, models, final, route, random_state, settings, cache
    )


def with_own_code(model: Model, parameters: Parameters) -> Model:
    """Return the model with a record of the user's code in it, if another process may fit it."""
    here = parameters.scheduler == "threads" or (parameters.scheduler, parameters.n_jobs) == (
        None,
        1,
    )
    if here and parameters.memory is None:
        return model
    return replace(model, own_code=own_code(model.estimator))


def _with_seeds(models: list[Model], random_state: int | None) -> list[Model]:
    """Give a seed to the models that may draw from NumPy's global generator.

    One number is drawn whether or not the fits are cached, so the rest of a script repeats too.
    """
    random = [not is_seeded(m.estimator) or has_own_code(m.estimator) for m in models]
    seed = seed_or_draw(random_state) if any(random) else None
    return [replace(m, seed=seed) if own else m for m, own in zip(models, random, strict=True)]


def _with_safe_shortcuts(
    parameters: Parameters, X: Any, target: Target, folds: list[Fold]
) -> Parameters:
    """Leave the shortcuts out if one fold says little about the others.

    The race makes its own allowance for groups and for time order.
    """
    related = target.metadata.keys() & {"groups", "time_ordered"}
    if not parameters.shortcut_names or related or len(folds) < 2:
        return parameters
    if not row_order.folds_differ(X, target.y, [test for _, test in folds]):
        return parameters
    return without_shortcuts(parameters)


def without_shortcuts(parameters: Parameters) -> Parameters:
    """Return the parameters for folds that differ from one another, and say why."""
    warn(
        "No shortcut is taken, because the rows are sorted and each fold holds out a different "
        "kind of row. If the order does not matter, shuffle: cv=KFold(5, shuffle=True, "
        "random_state=0)."
    )
    return replace(parameters, shortcuts=False)


def _with_bags(models: list[Model], cv: Any, X: Any, target: Target) -> list[Model]:
    """Mark the forests whose out-of-bag predictions can stand for those of the folds."""
    y = target.y
    forests = [m for m in models if out_of_bag.model_allows(m.estimator, m.method, len(y))]
    if not forests or not out_of_bag.rows_allow(cv, X, y, target.strata, target.metadata):
        return models
    return [replace(m, out_of_bag=True) if m in forests else m for m in models]


def _model(
    parameters: Parameters, name: str, estimator: Any, target: Target, *, finite: bool
) -> Model:
    method, classes = choose_method(name, estimator, parameters.stack_method), target.classes
    width = len(classes) if classes is not None and len(classes) > 2 else 1
    return Model(
        name,
        estimator,
        method,
        finite=finite,
        predict_route=predict_route(estimator, method, target.metadata),
        width=width if parameters.combiner else None,
        resources=dict((parameters.resources or {}).get(name, {})),
    )


def _check_metadata(
    parameters: Parameters, X: Any, y: np.ndarray, classes: Classes, given: Mapping[str, Any]
) -> dict[str, Any]:
    extra = given.keys() - {"groups", "sample_weight"}
    if extra and not routing_enabled():
        raise ValueError(
            f"Passing extra keyword arguments to {parameters.owner}.fit is only supported if "
            "enable_metadata_routing=True, which you can set using `sklearn.set_config`. "
            f"Extra parameters passed are: {extra}"
        )
    groups = input_checks.check_groups(given.get("groups"))
    weights = input_checks.check_weights(given.get("sample_weight"), len(y))
    input_checks.check_lengths(X, y=y, groups=groups, sample_weight=weights)
    metadata = {**given, "groups": groups, "sample_weight": weights}
    metadata = {name: value for name, value in metadata.items() if value is not None}
    return relabel_metadata(metadata, classes) if isinstance(classes, np.ndarray) else metadata


def _share_settings(final: Any, parameters: Parameters) -> None:
    """Have any stack inside level 2 run where this one does, unless it says otherwise."""
    for _, layer, own in list(parts(final)):
        if is_stack(layer):
            unset = [name for name in ("scheduler", "memory") if own[name] is None]
            unset += ["n_jobs"] if own["n_jobs"] == -1 else []
            layer.set_params(**{name: getattr(parameters, name) for name in unset})


def _keep_positive_class(estimator: Any, y: np.ndarray, classes: Classes) -> None:
    """Keep the positive class of any stack inside an estimator, when labels become codes."""
    if isinstance(classes, np.ndarray) and len(classes) == 2 and classes[1] != 1:
        for layer in [part for _, part, _ in parts(estimator) if is_stack(part)]:
            layer.scoring = scoring_for_codes(layer.scoring, classes, rarer_class(y, classes))


def _may_take_nan(final: Any) -> bool:
    """Whether level 2 may accept NaN. Tags do not tell that of a pipeline, nor of a search."""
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
        "Number of classes in training fold does not match total number of classes: in the "
        f"training rows of folds {lacking}, {which}. The models of those folds never predict a "
        "missing class. To avoid this, use stratified folds or merge the rarest classes.",
        RuntimeWarning,
    )
