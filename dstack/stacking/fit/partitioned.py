"""Prepare the problem for Dask input: a sample's target and folds, and rows `InPartitions`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from dask.utils import format_bytes
from sklearn.model_selection import KFold

from dstack.data.partitions import as_collection, is_lazy
from dstack.engine.job import Settings
from dstack.engine.run import runs_on_cluster
from dstack.models.metadata import takes_weights
from dstack.models.seeds import as_seed, derive
from dstack.partitioned.boosters import estimators as boosters
from dstack.partitioned.build import reading_of, reads_in_turn
from dstack.partitioned.layout import Sampling, by_list, by_rule, by_time
from dstack.partitioned.rows import InPartitions, no_columns
from dstack.partitioned.scan import Labels, Scan, scan_input
from dstack.partitioned.time_folds import TimeFolds
from dstack.plan.folds import DEFAULT_FOLDS, Fold, has_folds, is_count
from dstack.stacking.fit import input_checks
from dstack.stacking.fit.problem import Problem, prepare, without_shortcuts
from dstack.stacking.parameters import Parameters


@contextmanager
def prepare_partitioned(
    parameters: Parameters, settings: Settings, X: Any, given: Mapping[str, Any]
) -> Iterator[Problem]:
    """Like `prepare`. `given` has y and the metadata. Partitions can be read within the block."""
    plain, distributed = _check_models(parameters, settings)
    # The client does not see the rows, so it cannot tell whether a forest's bags are like folds.
    racing = "race" in parameters.shortcut_names
    parameters = replace(parameters, shortcuts="race" if racing else False)
    if not is_lazy(X):
        # Rows in memory are paired by position, whatever their index.
        given = {k: np.asarray(v) if hasattr(v, "iloc") else v for k, v in given.items()}
        X = as_collection(X)
    boosters.check_categories(parameters.models, X)
    with ExitStack() as cleanup:
        scan, others = scan_input(
            {"X": X, **given},
            [estimator for _, estimator in parameters.models],
            settings,
            cleanup,
            classifier=parameters.classifier,
            keep=parameters.max_meta_rows,
            digest=parameters.memory is not None,
            compare=racing or any(map(reads_in_turn, dict(parameters.models).values())),
        )
        _check_memory(plain, scan.n_bytes, scan.capacity.memory)
        boosters.check_memory(distributed, scan.n_bytes, scan.capacity.total_memory)
        if (weights := others.get("sample_weight")) is not None:
            others["sample_weight"] = input_checks.check_weights(weights, scan.n_rows)
        problem = _lay_out(parameters, settings, scan, scan.add_labels(others), gather=bool(plain))
        if problem.parameters.shortcut_names and _has_sorted_folds(problem, scan):
            problem = replace(problem, parameters=without_shortcuts(problem.parameters))
        yield problem


def _lay_out(
    parameters: Parameters,
    settings: Settings,
    scan: Scan,
    constants: dict[str, Any],
    *,
    gather: bool,
) -> Problem:
    """Draw the folds on the client where that needs every row's labels, or they are few."""

    def prepare_on(labels: Labels, folds: list[Fold] | None = None) -> Problem:
        y = labels.pop("y")
        return prepare(parameters, settings, no_columns(y), y, constants | labels, folds)

    cv, sampling = parameters.cv, _sampling(parameters)
    counted, timed = is_count(cv), isinstance(cv, TimeFolds)
    if scan.n_rows <= sampling.size or gather or not (counted or timed or not has_folds(cv)):
        problem = prepare_on(scan.labels())
        X = by_list(scan, problem.target, problem.folds, sampling)
        target = problem.target.take(X.indices)
    else:
        n_folds = KFold(DEFAULT_FOLDS if cv is None else cv).n_splits if counted else 0
        X, labels = by_rule(scan, n_folds, sampling)
        problem = prepare_on(labels, X.folds)
        target = problem.target
        if timed:
            X = by_time(X, target, {i: test for i, (_, test) in enumerate(problem.folds)})
            X = replace(X, folds=problem.folds, definition=X.layouts[0].cut)
    return problem.on(InPartitions(X, parameters.prefit), X.weighted(target), X.folds)


def _sampling(parameters: Parameters) -> Sampling:
    final, scoring = parameters.final_estimator, parameters.scoring
    known = final is None or isinstance(final, str)
    weighted = (known or takes_weights(final)) and not callable(scoring)
    seed = derive(as_seed(parameters.random_state) or 0, "max_meta_rows")
    return Sampling(parameters.max_meta_rows, seed, weighted)


def _has_sorted_folds(problem: Problem, scan: Scan) -> bool:
    """Whether the folds are runs of partitions whose columns differ. `prepare` has seen only y."""
    cv, metadata = problem.parameters.cv, problem.target.metadata
    runs = has_folds(cv) and (is_count(cv) or not getattr(cv, "shuffle", True))
    return runs and "groups" not in metadata and scan.columns_differ()


def _check_models(parameters: Parameters, settings: Settings) -> tuple[list[str], list[str]]:
    """Refuse what can be refused before any data is read.

    Return the names of the plain models, and of the distributed boosters.
    """
    models = [] if parameters.prefit else parameters.models
    distributed = [name for name, estimator in models if boosters.spans_cluster(estimator)]
    if distributed and not runs_on_cluster(settings):
        raise ValueError(
            f"The base models {distributed} are fitted across a Dask cluster, and this fit has "
            "none. Start one on this machine with `client = distributed.Client()` and leave n_jobs "
            "and scheduler at their defaults, or pass scheduler='tcp://host:8786'."
        )
    if parameters.passthrough:
        raise ValueError(
            "passthrough=True would bring X to the client, where the final estimator is fitted, "
            "so it cannot be used with a Dask collection or a distributed booster. Leave it off, "
            "or use X in memory with local models."
        )
    return [name for name, estimator in models if reading_of(estimator) is None], distributed


def _check_memory(plain: list[str], size: int, limit: int | None) -> None:
    if plain and limit is not None and 2 * size > limit:
        raise MemoryError(
            f"The base models {plain} need their training rows on one worker. X takes "
            f"{format_bytes(size)}, and a fit needs {format_bytes(2 * size)} for X and a copy of "
            f"its fold, but no worker has more than {format_bytes(limit)}. Wrap each model, with "
            "any pipeline inside the wrapper, in dstack.Subsample, dstack.Blockwise or "
            "dstack.Incremental; for LightGBM or XGBoost use their Dask estimators; or use larger "
            "workers."
        )
