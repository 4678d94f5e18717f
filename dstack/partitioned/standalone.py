"""Fit a wrapper on Dask input, outside a stack."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from sklearn.base import is_classifier

from dstack.cache.own_code import CodeDiffers, own_code
from dstack.data.labels import check_values, encode_labels
from dstack.engine.job import Settings
from dstack.engine.run import complete, runs_on_cluster
from dstack.engine.warnings import warn
from dstack.models.parts import fresh
from dstack.models.seeds import is_seeded, seed_or_draw
from dstack.partitioned.build import plan_partitioned, reads_in_turn
from dstack.partitioned.callers_code import describe, verify
from dstack.partitioned.layout import Sampling, by_rule
from dstack.partitioned.scan import scan_input
from dstack.plan.build import placed
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split
from dstack.plan.probe import AnswersDiffer


def fit_wrapper(wrapper: Any, X: Any, y: Any, metadata: Mapping[str, Any]) -> Any:
    """Return a fitted copy. The fit runs on the active client, or else on this machine's cores."""
    settings, classifier, given = Settings(), is_classifier(wrapper), {"X": X, "y": y, **metadata}
    with ExitStack() as cleanup:
        options = {"keep": 0, "digest": False, "compare": reads_in_turn(wrapper)}
        scan, others = scan_input(
            given, [wrapper], settings, cleanup, classifier=classifier, **options
        )
        constants = scan.add_labels(others)
        # The smallest sample has one row of every class; `repeat` spares a warning about that.
        partitioned, labels = by_rule(scan, n_folds=0, sampling=Sampling(size=1, seed=0))
        y = labels["y"]
        codes, classes = encode_labels(y.repeat(2)) if classifier else (check_values(y), None)
        route, code = {name: name for name in metadata}, own_code(unfitted := fresh(wrapper))
        seed = None if is_seeded(unfitted) and code is None else seed_or_draw(None)
        model = Model("model", unfitted, "predict", route, own_code=code, seed=seed)
        pairs = {(model, Split(None, slice(None), None, keep=True)): 0}
        plan = plan_partitioned(pairs, partitioned, Target(codes, classes, constants, coded=False))
        try:
            (result,) = complete(placed(plan, pairs, "", in_caller=False)[0], settings)
            verify(result.get("probe"))
        except (CodeDiffers, AnswersDiffer) as error:
            if runs_on_cluster(settings):
                raise RuntimeError(describe(error, code)) from None
            warn(f"{describe(error, code)} It is fitted in the calling process.")
            (result,) = complete(plan, Settings(n_jobs=1))
    return result["estimator"]
