"""Level 1 for `cv="prefit"`: no fit and no plan, only the given models' predictions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dstack.models.columns import to_columns
from dstack.partitioned.layout import Partitioned
from dstack.plan.fit import Model, Result, Target, check_finite
from dstack.plan.folds import Split
from dstack.stacking.level1 import Level1, Options, fit_level1


def score_prefit(
    models: Sequence[Model], splits: Sequence[Split], X: Any, target: Target, options: Options
) -> Level1:
    """Have each model predict the caller's X, as it is, in the calling thread.

    Only partitioned rows need a plan, which predicts them where they are read.
    """
    level1, (split,) = Level1(options.drop_failed), splits
    if isinstance(X, Partitioned):
        level1 = fit_level1(models, splits, X, target, replace(options, cache=None))
        level1.fits.clear()
        for (model, _), result in level1.results.items():
            result["estimator"] = model.estimator
        return level1
    for model in models:
        try:
            output = getattr(model.estimator, model.method)(X)
            columns = check_finite(model, to_columns(output, model.method, target.classes))
        except Exception as error:
            level1.fail(model.name, "while predicting the training rows", error)
        else:
            result = Result(columns=columns, estimator=model.estimator, seen=None, tokens=[])
            level1.results[model, split] = result
    return level1
