"""Make one fitted estimator per model out of the results of its fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dstack.data.labels import Classes
from dstack.plan.fit import Model, Result
from dstack.plan.folds import Split
from dstack.stacking.average import FoldAverage
from dstack.stacking.level1 import Level1


def fitted_models(
    level1: Level1, models: Sequence[Model], splits: Sequence[Split], classes: Classes
) -> list[Any]:
    """Return each model's refit or, where there is none, the average of its fold fits.

    Pipelines that shared a step's fit come back from the workers with a copy each. Here they get
    one object again, which is how prediction knows to run that step once.
    """
    kept = [split for split in splits if split.keep]
    steps: dict[str, Any] = {}

    def rejoined(result: Result) -> Any:
        estimator = result["estimator"]
        for i, token in enumerate(result["tokens"]):
            name, step = estimator.steps[i]
            estimator.steps[i] = name, steps.setdefault(token, step)
        return estimator

    def fitted(model: Model) -> Any:
        results = [level1.results[model, split] for split in kept]
        if kept[0].fold is None:
            return rejoined(results[0])
        members, seen = [rejoined(r) for r in results], [r["seen"] for r in results]
        return FoldAverage.of(members, seen, None if model.kind == "value" else classes)

    return [fitted(model) for model in models]
