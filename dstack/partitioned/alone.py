"""Fit one wrapper on Dask collections, outside a stack."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sklearn.base import is_classifier

from dstack.data.labels import check_values, encode_labels
from dstack.data.partitions import is_lazy
from dstack.engine.capacity import capacity
from dstack.engine.job import Settings
from dstack.models.cloning import fresh
from dstack.partitioned.build import plan_partitioned
from dstack.partitioned.layout import by_rule
from dstack.partitioned.sources import open_sources
from dstack.partitioned.survey import Survey
from dstack.plan.complete import complete
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split


def fit_alone(wrapper: Any, X: Any, y: Any, metadata: Mapping[str, Any]) -> Any:
    """Return a fitted copy. The fit runs on the active client, or else on this machine's cores."""
    settings, classifier, given = Settings(), is_classifier(wrapper), {"X": X, "y": y, **metadata}
    with ExitStack() as cleanup:
        sources = open_sources({k: v for k, v in given.items() if is_lazy(v)}, settings, cleanup)
        survey = Survey(sources, settings, classifier=classifier, keep=0, digest=False)
        constants = survey.share_out({k: v for k, v in given.items() if not is_lazy(v)})
        # The smallest sample has one row of every class; `repeat` spares a warning about that.
        spread, labels = by_rule(survey, n_folds=0, size=1, seed=0)
        codes, classes = (
            encode_labels(labels["y"].repeat(2))
            if classifier
            else (check_values(labels["y"]), None)
        )
        model = Model("model", fresh(wrapper), "predict", {name: name for name in metadata})
        pair = model, Split(None, slice(None), None, keep=True)
        spread = replace(spread, slots=capacity(settings).slots)
        plan = plan_partitioned([pair], spread, Target(codes, classes, constants), coded=False)
        (result,) = complete(plan, settings)
    return result["estimator"]
