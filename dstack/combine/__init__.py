"""The level-2 combiners that a stack's `final_estimator` can name."""

from __future__ import annotations

from typing import Any

from sklearn.base import clone

from dstack.combine.auto import AutoClassifier, AutoRegressor
from dstack.combine.base import Combiner
from dstack.combine.greedy import GreedyClassifier, GreedyRegressor
from dstack.combine.pool import PoolClassifier, PoolRegressor
from dstack.scoring.metric import Metric
from dstack.scoring.splits import Splits

__all__ = ["COMBINERS", "POOL_WITH_PRIOR", "make_combiner", "unfitted"]

COMBINERS = ("pool", "greedy", "auto")
POOL_WITH_PRIOR = "pool with a prior"
"""The combiner that AutoStack uses when there are many classes. Users cannot name it."""


def make_combiner(
    name: str,
    *,
    classifier: bool,
    n_models: int,
    default: Any,
    splits: Splits | None,
    random_state: int | None,
    metric: Metric | None = None,
) -> Any:
    """Return the unfitted combiner. Only "auto" uses `default`, `splits` and `random_state`."""
    if name == "pool":
        return (PoolClassifier if classifier else PoolRegressor)(n_models)
    if name == POOL_WITH_PRIOR:
        return PoolClassifier(n_models, prior=True)
    if name == "greedy":
        return (GreedyClassifier if classifier else GreedyRegressor)(n_models, metric)
    if name == "auto":
        # Seeded models must give a repeatable stack even where the stack has no seed of its own.
        seed = random_state or 0
        auto = AutoClassifier if classifier else AutoRegressor
        return auto(n_models, default, splits, seed, metric)
    raise ValueError(
        f"final_estimator={name!r} is not a combiner. Use one of {COMBINERS}, or an estimator."
    )


def unfitted(combiner: Combiner, metric: Metric | None) -> Any:
    """Return a fitted combiner ready to learn from other rows. "auto" keeps its choice."""
    copy = clone(combiner)
    copy.floor_ = combiner.floor_
    given = {"metric": metric, "choice": getattr(combiner, "choice_", None)}
    return copy.set_params(**{name: given[name] for name in given.keys() & copy.get_params()})
