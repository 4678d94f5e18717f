"""The bodies of the jobs that fit a wrapped model piece by piece. Nothing here knows of Dask.

One job does a model's work on a partition for all its splits. It never changes a model that it is
given, so it can be run again.
"""

from __future__ import annotations

import copy
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn import config_context

from dstack.data.labels import Classes, check_values, codes_of
from dstack.data.partitions import concatenate
from dstack.data.rows import take, take_metadata
from dstack.models.cloning import fresh
from dstack.models.columns import Seen, align, to_columns
from dstack.models.relabel import narrow
from dstack.models.threads import capped, within_limit
from dstack.partitioned.layout import Part, strata_of
from dstack.partitioned.sampling import first_of_each
from dstack.plan.fit import Model, OnlyClass, Result, Target, check_finite

FoldId = Any
"""A split's `fold`: a number, or None for the refit."""


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows, with the positions among them that each split learns from."""

    X: Any
    target: Target
    trains: dict[FoldId, np.ndarray | slice]


@dataclass
class Learner:
    """One split's copy of a model, or its predictions, and the time that it has taken so far."""

    value: Any
    seconds: float = 0.0


Learners = dict[FoldId, Learner]


@dataclass(frozen=True, eq=False)
class Course:
    """A model, and what it has to know of its splits."""

    model: Model
    seen: Mapping[FoldId, Seen]
    classes: Classes
    config: dict[str, Any]
    coded: bool = True
    """Whether the model is to know classes by their codes, as in a stack."""

    def begin(self, fold: FoldId) -> Learner:
        """Return an unfitted copy."""
        estimator = fresh(self.model.estimator)
        if isinstance(seen := self.seen[fold], np.ndarray) and self.classes is not None:
            narrow(estimator, seen, np.arange(len(self.classes)))
        return Learner(estimator)

    def teach(self, learner: Learner, fold: FoldId, block: Block, *, sample: bool = False) -> None:
        """Show a learner its training rows of a block."""
        rows, estimator = block.trains[fold], learner.value
        y, classes = take(block.target.y, rows), self.classes
        if isinstance(seen := self.seen[fold], np.ndarray):
            y, classes = np.searchsorted(seen, y), seen
        if isinstance(classes, np.ndarray):
            y, classes = (y, np.arange(len(classes))) if self.coded else (classes[y], classes)
        keywords = block.target.routed(self.model.route, rows)
        with self.working(learner, fold), capped(estimator):
            if sample:
                estimator._fit_sample(take(block.X, rows), y, **keywords)
            else:
                labels = None if self.model.kind == "value" else classes
                estimator._fit_part(take(block.X, rows), y, labels, **keywords)

    @contextmanager
    def working(self, learner: Learner, fold: FoldId) -> Iterator[None]:
        """Time some work, and say in any error which split it was for."""
        clock = time.perf_counter()
        try:
            with config_context(**self.config):
                yield
        except Exception as error:
            error.add_note("In the fit on all rows." if fold is None else f"In fold {fold}.")
            raise
        learner.seconds += time.perf_counter() - clock


def read_block(part: Part, common: Target, pieces: Mapping[str, Any]) -> Block:
    """Return a partition. `common` has the classes, and the metadata that is not per row."""
    X, labels = part.partition.rows(pieces), part.partition.labels(pieces)
    y, classes = labels.pop("y"), common.classes
    if isinstance(classes, list):
        y = np.column_stack([codes_of(*each) for each in zip(y.T, classes, strict=True)])
    else:
        y = check_values(y) if classes is None else codes_of(y, classes)
    trains: dict[FoldId, np.ndarray | slice] = {None: slice(None)}
    for fold, rows in enumerate(part.cut.trains(strata_of(y, classes), labels.get("groups"))):
        everything = len(rows) == len(y) and bool((np.diff(rows) == 1).all())
        trains[fold] = slice(None) if everything else rows
    return Block(X, replace(common, y=y, metadata={**common.metadata, **labels}), trains)


def read_sampled(part: Part, pieces: Mapping[str, Any]) -> Any:
    """Return the rows of a partition that level 2 learns from."""
    X = part.partition.rows(pieces)
    return X if len(part.sampled) == part.partition.length else take(X, part.sampled)


def join_sampled(*pieces: Any) -> Any:
    """Return the sampled rows of several partitions as one table."""
    return concatenate(pieces)


def join_rows(*blocks: Block) -> Any:
    """Return X as one table."""
    return concatenate([block.X for block in blocks])


def draw(quotas: Mapping[FoldId, np.ndarray], seed: Sequence[int], block: Block) -> Block:
    """Draw each split's sample. All follow one order, so most of their rows are the same ones."""
    target, n = block.target, len(block.target.y)
    strata, order = strata_of(target.y, target.classes), np.random.default_rng(seed).permutation(n)
    drawn = {}
    for fold, quota in quotas.items():
        allowed = np.zeros(n, dtype=bool)
        allowed[block.trains[fold]] = True
        drawn[fold] = first_of_each(strata, order[allowed[order]], quota)
    rows = np.unique(np.concatenate(list(drawn.values())))
    own = replace(target, y=target.y[rows], metadata=take_metadata(target.metadata, rows, n))
    return Block(take(block.X, rows), own, {f: np.searchsorted(rows, d) for f, d in drawn.items()})


def join_samples(per_row: Sequence[str], *blocks: Block) -> Block:
    """Put together the samples that were drawn from the partitions."""
    targets = [block.target for block in blocks]
    columns = {name: np.concatenate([t.metadata[name] for t in targets]) for name in per_row}
    y = np.concatenate([target.y for target in targets])
    starts = np.cumsum([0, *(len(target.y) for target in targets)])
    trains: dict[FoldId, Any] = {
        fold: np.concatenate([b.trains[fold] + at for b, at in zip(blocks, starts, strict=False)])
        for fold in blocks[0].trains
    }
    target = replace(targets[0], y=y, metadata={**targets[0].metadata, **columns})
    return Block(join_rows(*blocks), target, trains)


def fit_sample(course: Course, fold: FoldId, sample: Block) -> Learners:
    """Show one split its sample."""
    learner = course.begin(fold)
    course.teach(learner, fold, sample, sample=True)
    return {fold: learner}


def fit_next(course: Course, folds: Sequence[FoldId], block: Block, *before: Learners) -> Learners:
    """Show a partition to the splits that learn from it, and pass the others on as they are."""
    learners = dict(ChainMap(*before))
    for fold in folds:
        learners[fold] = copy.deepcopy(learners[fold]) if fold in learners else course.begin(fold)
        course.teach(learners[fold], fold, block)
    return learners


def fit_apart(course: Course, folds: Sequence[FoldId], block: Block) -> Learners:
    """Fit a new copy on a partition: a single one for all the splits that have the whole of it."""
    alike: dict[Any, list[FoldId]] = {}
    for fold in folds:
        whole = isinstance(block.trains[fold], slice) and course.seen[fold] is None
        alike.setdefault("whole" if whole else fold, []).append(fold)
    learners: Learners = {}
    for same in alike.values():
        learner = course.begin(same[0])
        course.teach(learner, same[0], block)
        learners |= {fold: Learner(learner.value, learner.seconds / len(same)) for fold in same}
    return learners


def merge(course: Course, folds: Sequence[FoldId], *apart: Learners) -> Learners:
    """Join each split's copies."""
    learners = {}
    for fold in folds:
        copies = [each[fold] for each in apart if fold in each]
        merged = course.begin(fold).value._merge([each.value for each in copies])
        learners[fold] = Learner(merged, sum(each.seconds for each in copies))
    return learners


def as_they_are(estimators: Mapping[FoldId, Any]) -> Learners:
    """Return models that have nothing to learn."""
    return {fold: Learner(estimator) for fold, estimator in estimators.items()}


def only_class() -> OnlyClass:
    """Return the stand-in for a model whose training rows are all of one class."""
    return OnlyClass().fit(None, None)


def predict(course: Course, tests: Mapping[FoldId, Any], X: Any, *fitted: Learners) -> Learners:
    """Return each split's columns for its test rows among the sampled rows of a batch."""
    model, learners, found = course.model, ChainMap(*fitted), {}
    for fold, rows in tests.items():
        found[fold] = Learner(None)
        with course.working(found[fold], fold):
            output = getattr(within_limit(learners[fold].value), model.method)(take(X, rows))
            output = align(output, model.method, course.seen[fold], course.classes)
            columns = to_columns(output, model.method, course.classes)
            found[fold].value = check_finite(model, columns)
    return found


def finish(fold: FoldId, seen: Seen, keep: bool, fitted: Learners, *predicted: Learners) -> Result:
    """Return one split's result, as a fit in a single job would."""
    pieces = [each[fold] for each in predicted]
    return Result(
        columns=np.concatenate([piece.value for piece in pieces]) if pieces else None,
        estimator=fitted[fold].value if keep else None,
        seen=seen,
        tokens=[],
        seconds=fitted[fold].seconds + sum(piece.seconds for piece in pieces),
    )
