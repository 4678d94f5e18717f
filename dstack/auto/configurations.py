"""The portfolio as plain data, in the order in which a budget is spent on it.

`benchmarks/portfolio.py` orders the list by gain per second, and measures the seconds. This module
imports nothing heavy, so that the command line can list the names.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Configuration(NamedTuple):
    """One model of the portfolio, before it is adapted to a table."""

    name: str
    family: str
    """The method of `portfolio.Recipes` that builds it."""
    seconds: float
    """Of one core, for one fit on 10,000 rows of 20 columns, with two classes or a value."""
    settings: dict[str, Any]
    """Besides the library's own parameters:

    - `arithmetic`, `crosses`: how many generated columns of each kind are added;
    - `means`: categories are replaced by the target's means, however few their values;
    - `leaves`: a multiple of the number that suits the table's size;
    - `ratios`: effects multiply, where the target is positive and skewed;
    - `bins`: see `DenseEncoder`;
    - `aggregates`: how many numbers are also given relative to a category's mean;
    - `screen`: how many columns of numbers are kept;
    - `trend`: the model learns what is left when a straight line in time is taken away.
    """
    needs: str | None = None
    """The trait, among `Recipes.traits`, of the only tables that the model is for."""


def _(name: str, seconds: float, needs: str | None = None, **settings: Any) -> Configuration:
    return Configuration(name, name.partition("-")[0], seconds, settings, needs)


# fmt: off
PORTFOLIO = (
    _("linear-plain", 0.015, "many classes", bins=0),
    _("words", 1.0, "text"),
    _("lightgbm-screened", 0.5, "wide", screen=40, rate=0.06, leaves=0.6, colsample_bytree=0.7, subsample=0.8),
    _("kernel-screened", 0.45, "wide", screen=8, landmarks=800, rounds=2, bandwidth=1.0, smooth=True),
    _("linear-penalised", 0.04, "wide", bins=0, penalised=True),
    _("lightgbm-trend", 0.5, "trend", trend=True, rate=0.06, leaves=0.7, colsample_bytree=0.7, subsample=0.8),
    _("lightgbm", 0.48, rate=0.06, leaves=1, colsample_bytree=0.7, subsample=0.8),
    _("kernel-quick", 0.41, landmarks=800, rounds=2, bandwidth=1.0, smooth=True),
    _("linear", 0.13),
    _("network-small", 0.69, hidden=(32, 32), epochs=40, learning_rate=0.01, weight_decay=0.3, bins=8),
    _("xgboost", 0.53, rate=0.05, max_depth=6, colsample_bynode=0.5, subsample=0.8),
    _("kernel-smooth", 1.7, landmarks=2000, rounds=1, bandwidth=0.5, smooth=True),
    _("extra-trees", 0.68, n_estimators=40, max_features=0.5, min_samples_leaf=2),
    _("catboost-arithmetic", 1.9, rate=0.08, depth=6, arithmetic=60, crosses=10, rsm=0.25, border_count=64),
    _("lightgbm-aggregates", 0.9, "categories", rate=0.05, leaves=0.7, colsample_bytree=0.3, subsample=0.8, aggregates=30, crosses=20, means=True, ratios=True),
    _("extra-trees-arithmetic", 2.6, n_estimators=80, max_features=0.2, arithmetic=60),
    _("lightgbm-arithmetic-greedy", 1.1, rate=0.05, leaves=0.35, colsample_bytree=0.15, subsample=0.8, arithmetic=150, max_bin=63, ratios=True),
    _("network-bins", 1.4, hidden=(128, 128), epochs=40, bins=12, dropout=0.1),
    _("network-ratios", 2.5, hidden=(128, 128, 128), epochs=60, bins=6, weight_decay=0.2, ratios=True),
    _("catboost-depthwise", 2.6, rate=0.06, depth=6, grow_policy="Depthwise", rsm=0.5),
    _("kernel", 0.13, landmarks=400, rounds=1),
    _("lightgbm-extra-shallow", 0.47, rate=0.1, num_leaves=8, extra_trees=True, min_child_samples=10, colsample_bytree=0.7, dense=True),
    _("lightgbm-arithmetic", 1.3, rate=0.06, leaves=0.7, extra_trees=True, colsample_bytree=0.4, arithmetic=100),
    _("network-arithmetic", 1.5, hidden=(128, 128), epochs=40, arithmetic=40, dropout=0.1),
    _("lightgbm-linear", 1.3, rate=0.05, leaves=0.3, linear_tree=True, linear_lambda=10, extra_trees=True, min_child_samples=30, dense=True),
    _("catboost-shallow", 0.91, rate=0.1, depth=4, ratios=True),
    _("extra-trees-deep", 2.1, n_estimators=100, max_features=0.6),
    _("kernel-narrow", 3.6, landmarks=3000, rounds=1, bandwidth=0.25, smooth=True),
    _("network-fine", 1.8, hidden=(128, 128), epochs=30, bins=32, dropout=0.15, weight_decay=0.2),
    _("network-crosses", 1.8, hidden=(128, 128), epochs=40, crosses=20, bins=4, dropout=0.1),
    _("kernel-large", 1.7, landmarks=2000, rounds=2),
    _("catboost", 1.8, rate=0.08, depth=6),
    _("network", 0.54, hidden=(64, 64), epochs=20, learning_rate=0.01, bins=4),
    _("catboost-quick", 0.57, rate=0.15, depth=5, border_count=64, rsm=0.5),
    _("kernel-plain", 1.7, landmarks=2000, rounds=0),
    _("lightgbm-shallow", 0.43, rate=0.1, num_leaves=8, max_depth=4, min_child_samples=5, colsample_bytree=0.5, ratios=True),
    _("network-deep", 5.6, hidden=(256, 256, 256), epochs=50, learning_rate=0.003, bins=4, dropout=0.1),
    _("forest", 1.1, n_estimators=60, max_features=0.33, min_samples_leaf=2, bootstrap=True),
    _("catboost-deep", 2.3, rate=0.06, depth=8, rsm=0.5, ratios=True),
    _("histogram", 1.9, rate=0.08, leaves=0.7, max_features=0.5),
    _("lightgbm-stumps", 0.25, rate=0.15, num_leaves=4, max_depth=2, colsample_bytree=0.5, max_bin=255),
    _("network-dropout", 4.3, hidden=(256, 256), epochs=60, dropout=0.3, bins=0, weight_decay=0.1),
    _("extra-trees-smooth", 1.7, n_estimators=80, max_features=0.9, min_samples_leaf=6, means=True),
    _("network-plain", 1.3, hidden=(128, 128), epochs=50),
    _("lightgbm-crosses", 0.6, rate=0.05, leaves=0.5, colsample_bytree=0.4, crosses=30, means=True, min_child_samples=20),
    _("kernel-bins", 1.3, landmarks=1500, rounds=2, bins=6),
    _("catboost-categories", 1.9, rate=0.1, depth=6, native=True),
    _("lightgbm-extra-slow", 2.4, rate=0.03, leaves=2, extra_trees=True, colsample_bytree=0.6, min_child_samples=2, means=True, ratios=True),
    _("lightgbm-extra", 1.1, rate=0.07, leaves=1, extra_trees=True),
    _("network-long", 6.9, hidden=(192, 192, 192), epochs=150, learning_rate=0.004, dropout=0.05, weight_decay=0.1),
    _("lightgbm-wide", 1.2, rate=0.04, leaves=2.5, min_child_samples=40, colsample_bytree=0.6, subsample=0.7, reg_lambda=10, ratios=True),
    _("lightgbm-small", 0.56, rate=0.05, num_leaves=12, min_child_samples=20, colsample_bytree=0.5, subsample=0.8, means=True),
    _("lightgbm-slow", 1.4, rate=0.03, leaves=1.5, colsample_bytree=0.45, subsample=0.75, min_child_samples=3, means=True, max_bin=255),
    _("xgboost-shallow", 0.49, rate=0.08, max_depth=3, colsample_bytree=0.6, subsample=0.8),
    _("xgboost-deep", 1.2, rate=0.04, max_depth=10, colsample_bytree=0.7, colsample_bynode=0.4, subsample=0.7, ratios=True),
    _("lightgbm-cautious", 2.1, rate=0.03, leaves=0.25, min_child_samples=50, colsample_bytree=0.4, subsample=0.7, extra_trees=True, reg_lambda=10),
    _("forest-smooth", 0.81, n_estimators=60, max_features=0.2, min_samples_leaf=10, bootstrap=True, means=True),
)
# fmt: on

DEFAULT = ("lightgbm", "lightgbm-shallow", "extra-trees", "linear", "kernel-quick", "network-small")
"""What is fitted when there is no budget, with the models for the table's `LEADING_TRAITS`."""

LEADING_TRAITS = ("many classes", "text", "wide", "trend")

_DISTRIBUTED = Configuration(
    "lightgbm-distributed", "distributed", 0.5, {"n_estimators": 400, "learning_rate": 0.08}
)
"""Learns from all the rows, on a cluster. It opens ports between workers, so it must be named."""

BY_NAME = {each.name: each for each in (*PORTFOLIO, _DISTRIBUTED)}
NAMES = tuple(BY_NAME)
_LIBRARIES = {"distributed": "lightgbm", **{n: n for n in ("lightgbm", "catboost", "xgboost")}}


def library_of(configuration: Configuration) -> str | None:
    """Return the optional library that a model needs."""
    screened = "screen" in configuration.settings
    return "lightgbm" if screened else _LIBRARIES.get(configuration.family)
