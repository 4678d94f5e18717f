"""Make further models near those that a stack relies on, for the rest of a budget."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dstack.auto.configurations import BY_NAME, Configuration
from dstack.auto.problem import AutoProblem
from dstack.models.prepare import prepare_model
from dstack.models.seeds import derive
from dstack.plan.fit import Model
from dstack.stacking.fit.costs import Estimate
from dstack.stacking.fit.routing import model_route

_MOST_PARENTS, _LEAST_WEIGHT = 5, 0.04
_SHARES = ("colsample_bytree", "colsample_bynode", "rsm", "max_features")
_SCALES = ("leaves", "bandwidth", "weight_decay", "learning_rate")
_SPREAD = 0.3  # of the logarithm of a setting
_NOT_VARIED = ("linear", "words")


def parent_of(name: str) -> str:
    """Return the name in the portfolio of a model, or of the one that it is a variant of."""
    return re.sub(r"-\d+$", "", name)


def variants(
    problem: AutoProblem, weights: Mapping[str, float], number: int
) -> dict[Model, Estimate]:
    """Return a variant, with `number` in its name, of each model that has much of the weight."""
    members, total = problem.members, sum(weights.values()) or 1.0
    shares: dict[str, float] = {}
    for name, weight in weights.items():
        if (parent := parent_of(name)) in problem.estimates:
            shares[parent] = shares.get(parent, 0.0) + weight / total
    parents = [name for name in shares if BY_NAME[name].family not in _NOT_VARIED]
    models, found = {model.name: model for model in problem.models}, {}
    for parent in sorted(parents, key=lambda name: -shares[name])[:_MOST_PARENTS]:
        name = f"{parent}-{number}"
        if members is None or shares[parent] < _LEAST_WEIGHT or name in models:
            continue
        rng = np.random.default_rng(derive(problem.random_state or 0, name))
        near = _near(BY_NAME[parent], rng)
        estimator = prepare_model(members.build(near), name, None, problem.random_state)
        route = model_route(name, estimator, None, problem.target.metadata)
        model = replace(models[parent], name=name, estimator=estimator, route=route)
        found[model] = members.estimate(near)
    return found


def _near(configuration: Configuration, rng: np.random.Generator) -> Configuration:
    """Return the configuration with twice the effort, and with its settings moved a little."""
    settings = dict(configuration.settings)
    for name in sorted(settings.keys() & {*_SHARES, *_SCALES}):
        moved = settings[name] * rng.lognormal(0, _SPREAD)
        settings[name] = min(1.0, moved) if name in _SHARES else moved
    if "rate" in settings:
        settings["rate"] /= 2
    for name, factor in {"epochs": 2, "n_estimators": 2, "landmarks": 1.4}.items():
        if name in settings:
            settings[name] = round(settings[name] * factor)
    return configuration._replace(settings=settings, seconds=2 * configuration.seconds)
