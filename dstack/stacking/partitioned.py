"""Prepare the problem for Dask input: a sample's target and folds, and a `Partitioned` X."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from dask.utils import format_bytes
from sklearn.model_selection import KFold

from dstack.data.partitions import header, is_lazy
from dstack.engine.capacity import capacity
from dstack.engine.job import Settings
from dstack.models.seeds import as_seed, derive
from dstack.partitioned.layout import Partitioned, by_list, by_rule
from dstack.partitioned.piecewise import Piecewise
from dstack.partitioned.sources import open_sources
from dstack.partitioned.survey import Labels, Survey
from dstack.plan.folds import has_folds
from dstack.stacking import input_checks
from dstack.stacking.parameters import Parameters
from dstack.stacking.prepare import Problem, prepare


@contextmanager
def prepare_partitioned(
    parameters: Parameters, settings: Settings, X: Any, given: Mapping[str, Any]
) -> Iterator[Problem]:
    """Like `prepare`. `given` has y and the metadata. Partitions can be read within the block."""
    lazy = {name: value for name, value in given.items() if is_lazy(value)}
    plain = _check_models(parameters)
    with ExitStack() as cleanup:
        survey = Survey(
            open_sources({"X": X, **lazy}, settings, cleanup),
            settings,
            classifier=parameters.classifier,
            keep=parameters.max_meta_rows,
            digest=parameters.memory is not None,
        )
        slots, memory, *_ = capacity(settings)
        _check_room(plain, survey.n_bytes, memory)
        others = {name: value for name, value in given.items() if name not in lazy}
        if "sample_weight" in others:
            others["sample_weight"] = input_checks.check_weights(
                others["sample_weight"], survey.n_rows
            )
        problem, spread = _lay_out(
            parameters, settings, survey, survey.share_out(others), gather=bool(plain)
        )
        spread = replace(spread, slots=slots, prefit=parameters.prefit, header=header(X))
        yield replace(problem, X=spread, folds=spread.folds, partitioned=True)


def _lay_out(
    parameters: Parameters,
    settings: Settings,
    survey: Survey,
    constants: dict[str, Any],
    *,
    gather: bool,
) -> tuple[Problem, Partitioned]:
    """Draw the folds on the client where that needs every row's labels, or they are few."""

    def prepare_on(labels: Labels, **options: Any) -> Problem:
        y = labels.pop("y")
        return prepare(
            parameters, settings, np.empty((len(y), 0)), y, {**constants, **labels}, **options
        )

    size, seed = (
        parameters.max_meta_rows,
        derive(as_seed(parameters.random_state) or 0, "max_meta_rows"),
    )
    counted = parameters.cv is None or isinstance(parameters.cv, numbers.Integral)
    if survey.n_rows > size and not gather and (counted or not has_folds(parameters.cv)):
        n_folds = KFold(5 if parameters.cv is None else parameters.cv).n_splits if counted else 0
        spread, labels = by_rule(survey, n_folds, size, seed)
        return prepare_on(labels, folds=spread.folds), spread
    whole = prepare_on(survey.labels())
    spread = by_list(survey, whole.target, whole.folds, size, seed)
    if survey.n_rows > size:
        # Out-of-bag predictions come for all the rows, and level 2 wants those of the sample.
        whole = replace(whole, models=[replace(m, out_of_bag=False) for m in whole.models])
    return replace(whole, target=whole.target.take(spread.indices)), spread


def _check_models(parameters: Parameters) -> list[str]:
    """Refuse what can be refused before any data is read. Return the names of the plain models."""
    if parameters.passthrough:
        raise ValueError(
            "passthrough=True would bring X to the client, where level 2 is fitted, so it cannot "
            "be used with a Dask collection. Leave it off, or compute X first."
        )
    plain = []
    for name, estimator in [] if parameters.prefit else parameters.models:
        if isinstance(estimator, Piecewise):
            estimator._reading()
        else:
            plain.append(name)
    return plain


def _check_room(plain: list[str], size: int, limit: int | None) -> None:
    if plain and limit is not None and 2 * size > limit:
        raise MemoryError(
            f"The base models {plain} need their training rows on one worker. X takes "
            f"{format_bytes(size)}, and a fit needs {format_bytes(2 * size)} for X and a copy of "
            f"its fold, but no worker has more than {format_bytes(limit)}. Wrap each model, with "
            "any pipeline inside the wrapper, in dstack.Subsample, dstack.Blockwise or "
            "dstack.Incremental; or use larger workers."
        )
