"""Scan Dask input for a stack or a wrapper, and fit a wrapper that is outside a stack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer, make_column_selector

from dstack.cache.own_code import CodeDiffers, own_code
from dstack.data.labels import check_values, encode_labels
from dstack.data.partitions import header, is_lazy
from dstack.data.text_gaps import KEEP, as_pandas_reads, gap_of
from dstack.engine.job import Settings
from dstack.engine.run import complete, runs_on_cluster
from dstack.engine.warnings import warn
from dstack.models.parts import fresh, parts
from dstack.models.seeds import is_seeded, seed_or_draw
from dstack.partitioned.build import plan_partitioned, reads_in_turn
from dstack.partitioned.callers_code import describe, verify
from dstack.partitioned.layout import Sampling, by_rule
from dstack.partitioned.scan import Scan
from dstack.partitioned.sources import open_sources
from dstack.plan.build import placed
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split
from dstack.plan.probe import AnswersDiffer


def scan_input(
    given: Mapping[str, Any],
    estimators: Sequence[Any],
    settings: Settings,
    cleanup: ExitStack,
    **options: Any,
) -> tuple[Scan, dict[str, Any]]:
    """Scan those of X, y and the metadata that are lazy. Return the others too.

    Partitions can be read until `cleanup` is closed. The `options` are those of `Scan`.
    """
    lazy = {name: value for name, value in given.items() if is_lazy(value)}
    others = {name: value for name, value in given.items() if name not in lazy}
    gap, selection_changes = _text_for(given["X"], estimators)
    scan = Scan(open_sources(lazy, settings, cleanup), settings, gap=gap, **options)
    scan.check_order(others)
    if selection_changes:
        scan.digests.append("text is selected by the type that pandas gives it")
    return scan, others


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


def _text_for(X: Any, estimators: Sequence[Any]) -> tuple[Any, bool]:
    """Return the mark for gaps in text, and whether converting it changes which columns are used.

    Models that ask for Dask's `string` columns by that type keep them as they are.
    """
    gap, raw = gap_of(X), header(X)
    selectors = [
        columns
        for _, part, _ in parts(list(estimators))
        if isinstance(part, ColumnTransformer) and hasattr(raw, "select_dtypes")
        for *_, columns in part.transformers
        if isinstance(columns, make_column_selector)
    ]
    picks = [(each, set(each(raw)), set(each(as_pandas_reads(raw, gap)))) for each in selectors]
    if any(each.dtype_include is not None and before - after for each, before, after in picks):
        return KEEP, False
    return gap, any(before != after for _, before, after in picks)
