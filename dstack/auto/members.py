"""Choose the portfolio's models for a table, and make each ready with its sample and its cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstack.auto import sizing
from dstack.auto.configurations import (
    BY_NAME,
    DEFAULT,
    LEADING_TRAITS,
    PORTFOLIO,
    Configuration,
    library_of,
)
from dstack.auto.portfolio import Recipes
from dstack.data.libraries import import_errors, remedy
from dstack.data.messages import count, note
from dstack.stacking.fit.costs import Estimate
from dstack.wrappers.subsample import Subsample


def named(names: Sequence[str], replaced: set[str]) -> list[Configuration]:
    """Return the models that the user has named, or raise if one needs an unusable library."""
    wanted = [BY_NAME[name] for name in dict.fromkeys(names) if name not in replaced]
    if errors := _unusable_libraries(wanted):
        raise ImportError(f"Some of the models that you named cannot be used. {remedy(errors)}")
    return wanted


def suited(traits: set[str], replaced: set[str], *, everything: bool) -> list[Configuration]:
    """Return the models for a table with these traits, as far as their libraries work.

    That is the whole list for a budget, and otherwise a few quick ones.
    """
    wanted = [each for each in PORTFOLIO if each.needs is None or each.needs in traits]
    if not everything:
        special = [each for each in wanted if each.needs in LEADING_TRAITS]
        wanted = [*(BY_NAME[name] for name in DEFAULT), *special]
    wanted = [each for each in wanted if each.name not in replaced]
    missing = _unusable_libraries(wanted)
    found = [each for each in wanted if library_of(each) not in missing]
    if missing:
        skipped = count(len(wanted) - len(found), "model")
        note(f"Skipped {skipped}. {remedy(missing)}")
    if "lightgbm" in missing and not everything and "histogram" not in replaced:
        found.insert(0, BY_NAME["histogram"])
    return found


def _unusable_libraries(configurations: Sequence[Configuration]) -> dict[str, Exception]:
    return import_errors({*filter(None, map(library_of, configurations))})


@dataclass(frozen=True)
class Members:
    """Builds the models of one fit."""

    recipes: Recipes
    table_rows: int | None
    """None for Dask input, of which every model takes a sample."""
    memory: float | None
    """The bytes that one fit may use."""
    fit_seconds: float

    def rows(self, configuration: Configuration) -> int:
        """Return the most rows that a model has the memory and the time to learn from."""
        shape = self.recipes.shape
        in_time = sizing.rows_of_one_fit(configuration, shape, self.fit_seconds)
        return min(in_time, sizing.rows_in_memory(configuration, shape, self.memory))

    def build(self, configuration: Configuration) -> Any:
        """Return the model, on a sample if it must be."""
        rows = self.rows(configuration)
        model = replace(self.recipes, rows=rows).build(configuration)
        whole = configuration.family == "distributed" or rows == self.table_rows
        return model if whole else Subsample(model, rows)

    def estimate(self, configuration: Configuration) -> Estimate:
        """Return what a fit of the model is expected to take."""
        shape = self.recipes.shape._replace(rows=self.rows(configuration))
        return Estimate(sizing.fit_seconds(configuration, shape), configuration.family)
