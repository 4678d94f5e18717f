"""The level-2 combiners that a stack's `final_estimator` can name.

Saved stacks refer to these classes by module and name, so neither may change.
"""

from __future__ import annotations

from typing import Any

from dstack.combine.auto import AutoClassifier, AutoRegressor, Splits
from dstack.combine.greedy import GreedyClassifier, GreedyRegressor
from dstack.combine.pool import PoolClassifier, PoolRegressor

__all__ = ["COMBINERS", "make_combiner"]

COMBINERS = ("pool", "greedy", "auto")


def make_combiner(
    name: str,
    *,
    classifier: bool,
    n_models: int,
    default: Any,
    splits: Splits | None,
    random_state: int | None,
) -> Any:
    """Return the unfitted combiner; only "auto" uses the last three arguments."""
    if name == "pool":
        return (PoolClassifier if classifier else PoolRegressor)(n_models)
    if name == "greedy":
        return (GreedyClassifier if classifier else GreedyRegressor)(n_models)
    if name == "auto":
        # Seeded models must give a repeatable stack even where the stack has no seed of its own.
        seed = random_state or 0
        return (AutoClassifier if classifier else AutoRegressor)(n_models, default, splits, seed)
    raise ValueError(
        f"final_estimator={name!r} is not a combiner. Use one of {COMBINERS}, or an estimator."
    )
