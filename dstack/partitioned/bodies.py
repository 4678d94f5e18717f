"""The bodies of the jobs that fit a model a partition at a time. Nothing here knows of Dask.

One job does a model's work on a run of partitions for all its splits. It never changes a model that
it is given, so it can be run again. Values that are per partition travel in dicts, by the
partition's number, so that no result depends on how the partitions were divided into runs.
"""

from __future__ import annotations

import copy
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context

from dstack.data.labels import Classes, check_values, codes_of
from dstack.data.partitions import concatenate
from dstack.data.rows import n_rows, take
from dstack.models.columns import Seen, align, to_columns
from dstack.models.parts import fresh
from dstack.models.relabel import narrow, renumber
from dstack.models.seeds import drawing_from
from dstack.models.threads import capped, within_limit
from dstack.partitioned.callers_code import Steps, take_probe, verify
from dstack.partitioned.layout import FoldId, Layout
from dstack.partitioned.piecewise import leading_steps
from dstack.partitioned.sampling import class_weights, first_of_each
from dstack.plan.fit import Model, Result, Target, checked, strata_of
from dstack.plan.probe import Probe


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows, with the positions among them that each split learns from."""

    X: Any
    target: Target
    trains: dict[FoldId, np.ndarray | slice]

    def take(self, rows: np.ndarray) -> Block:
        """Return the block of some rows, which are in ascending order."""
        position = np.full(len(self.target.y), -1)
        position[rows] = np.arange(len(rows))
        moved = {fold: position[train] for fold, train in self.trains.items()}
        trains: dict[FoldId, Any] = {fold: train[train >= 0] for fold, train in moved.items()}
        return Block(take(self.X, rows), self.target.take(rows), trains)

    def teaches(self, fold: FoldId) -> bool:
        """Whether a split learns from any of the rows."""
        return len(self.target.y[self.trains[fold]]) > 0


@dataclass
class Timed:
    """One split's copy of a model, or its predictions, and the time that it has taken so far."""

    value: Any
    seconds: float = 0.0
    probe: Probe | None = None
    """What the user's own code answered where it first ran; see `callers_code`."""


Blocks = Mapping[int, Block]
ByFold = dict[FoldId, Timed]
Folds = Mapping[int, Sequence[FoldId]]
"""For each partition's number, the splits that learn from it."""


@dataclass(frozen=True, eq=False)
class Trainer:
    """Fits copies of a model, given the classes that each split's training rows have."""

    model: Model
    seen: Mapping[FoldId, Seen]
    classes: Classes
    config: dict[str, Any]
    coded: bool = True
    """Whether the model is to know classes by their codes, as in a stack."""

    @cached_property
    def _classifies(self) -> bool:
        return self.model.kind != "value"  # Reading the tags takes as long as a tiny fit.

    def unfitted(self, fold: FoldId) -> Any:
        """Return a copy of the model for one split."""
        estimator = fresh(self.model.estimator)
        if isinstance(seen := self.seen[fold], np.ndarray) and self.classes is not None:
            narrow(estimator, seen, np.arange(len(self.classes)))
        return estimator

    def arguments(self, fold: FoldId, block: Block) -> tuple[Any, np.ndarray, Any, dict[str, Any]]:
        """Return a split's training rows of a block: X, y, the classes of y, and the keywords."""
        rows, classes = block.trains[fold], self.classes
        y, keywords = take(block.target.y, rows), block.target.routed(self.model.route, rows)
        if isinstance(seen := self.seen[fold], np.ndarray):
            (y, keywords), classes = renumber(y, keywords, seen), seen
        if isinstance(classes, np.ndarray):
            y, classes = (y, np.arange(len(classes))) if self.coded else (classes[y], classes)
        return take(block.X, rows), y, classes if self._classifies else None, keywords

    def fit_partition(self, learner: Timed, fold: FoldId, number: int, block: Block) -> Timed:
        """Fit a wrapper, in place, on its training rows of a partition."""
        X, y, classes, keywords = self.arguments(fold, block)
        with self.fitting(learner, fold, number):
            learner.value._fit_partition(X, y, classes, **keywords)
        return learner

    @contextmanager
    def fitting(self, learner: Timed, fold: FoldId, part: int | str) -> Iterator[None]:
        """Time, limit and seed the fit of one split's model on one part of its rows."""
        seed = self.model.seed_for(self.model.name, fold, part)
        with self.timing(learner, fold), capped(learner.value), drawing_from(seed, learner.value):
            yield

    def probe(self, timed: Timed, X: Any, steps: Steps | None = None) -> None:
        """Probe the model, or only its first `steps`, if it has the user's code and no probe."""
        if self.model.own_code is not None and timed.probe is None:
            model, method = (
                (timed.value, self.model.method) if steps is None else (steps, "predict")
            )
            with config_context(**self.config):
                timed.probe = take_probe(model, method, X)

    def verify(self, timed: Timed) -> Timed:
        """Return a model from an earlier job, if it answers here as it did there."""
        with config_context(**self.config):
            verify(timed.probe)
        return timed

    @contextmanager
    def timing(self, timed: Timed, fold: FoldId) -> Iterator[None]:
        """Time some work, and say in any error which split it was for."""
        clock = time.perf_counter()
        try:
            with config_context(**self.config):
                yield
        except Exception as error:
            error.add_note("In the fit on all rows." if fold is None else f"In fold {fold}.")
            raise
        timed.seconds += time.perf_counter() - clock


def read_block(
    layout: Layout, fold_ids: Sequence[FoldId], common: Target, pieces: Mapping[str, Any]
) -> Block:
    """Return a partition. `common` has the classes, and the metadata that is not per row."""
    X, labels = layout.partition.rows(pieces), layout.partition.labels(pieces)
    y, classes = labels.pop("y"), common.classes
    if isinstance(classes, list):
        y = np.column_stack([codes_of(*each) for each in zip(y.T, classes, strict=True)])
    else:
        y = check_values(y) if classes is None else codes_of(y, classes)
    trains: dict[FoldId, np.ndarray | slice] = {None: slice(None)}
    found = layout.cut.trains(strata_of(y, classes), labels.get("groups"))
    for fold, rows in zip(fold_ids, found, strict=True):
        everything = len(rows) == len(y) and bool((np.diff(rows) == 1).all())
        trains[fold] = slice(None) if everything else rows
    return Block(X, replace(common, y=y, metadata={**common.metadata, **labels}), trains)


def read_sampled(layout: Layout, pieces: Mapping[str, Any]) -> Any:
    """Return the rows of a partition that level 2 learns from."""
    return layout.partition.rows(pieces, layout.sampled)


def in_order(*runs: Mapping[int, Any]) -> list[Any]:
    """Return the values of several runs, in the order of their partitions."""
    found = {number: value for run in runs for number, value in run.items()}
    return [found[number] for number in sorted(found)]


def join_sampled(*runs: Mapping[int, Any]) -> Any:
    """Return the sampled rows of several partitions as one table."""
    return concatenate(in_order(*runs))


def join_rows(*runs: Blocks) -> Any:
    """Return X as one table."""
    return concatenate([block.X for block in in_order(*runs)])


def draw(
    seed: int, quotas: Mapping[int, tuple[int, Mapping[FoldId, np.ndarray]]], blocks: Blocks
) -> Blocks:
    """Draw each split's sample. `quotas` has each partition's own seed, and its rows by class."""
    return {i: _draw(blocks[i], own, (seed, place)) for i, (place, own) in quotas.items()}


def _draw(block: Block, quotas: Mapping[FoldId, np.ndarray], seed: Sequence[int]) -> Block:
    target, n = block.target, len(block.target.y)
    # All the splits follow one order, so most of their rows are the same ones.
    strata, order = target.strata, np.random.default_rng(seed).permutation(n)
    drawn = {}
    for fold, quota in quotas.items():
        allowed = np.zeros(n, dtype=bool)
        allowed[block.trains[fold]] = True
        drawn[fold] = first_of_each(strata, order[allowed[order]], quota)
    rows = np.unique(np.concatenate(list(drawn.values())))
    trains: dict[FoldId, Any] = {fold: np.searchsorted(rows, own) for fold, own in drawn.items()}
    return Block(take(block.X, rows), target.take(rows), trains)


def join_samples(per_row: Sequence[str], *runs: Blocks) -> Block:
    """Put together the samples that were drawn from the partitions."""
    blocks = in_order(*runs)
    targets = [block.target for block in blocks]
    columns = {name: np.concatenate([t.metadata[name] for t in targets]) for name in per_row}
    y = np.concatenate([target.y for target in targets])
    starts = np.cumsum([0, *(len(target.y) for target in targets)])
    trains: dict[FoldId, Any] = {
        fold: np.concatenate([b.trains[fold] + at for b, at in zip(blocks, starts, strict=False)])
        for fold in blocks[0].trains
    }
    target = replace(targets[0], y=y, metadata={**targets[0].metadata, **columns})
    return Block(join_rows(*runs), target, trains)


def assign_shards(
    read: Callable[[Any], Block],
    seed: Sequence[int],
    start: int,
    n_shards: int,
    wanted: Sequence[int],
    pieces: Any,
) -> tuple[Block, np.ndarray]:
    """Put rows in random shards. Return the rows of the wanted shards, and each row's shard.

    Counting continues from the `start` rows before this partition, so the shards are equal in size.
    """
    block = read(pieces)
    shards = (start + np.random.default_rng(seed).permutation(len(block.target.y))) % n_shards
    rows = np.flatnonzero(np.isin(shards, wanted))
    return block.take(rows), shards[rows]


def join_shards(
    per_row: Sequence[str], wanted: Sequence[int], *runs: Mapping[int, tuple[Block, np.ndarray]]
) -> Blocks:
    """Put each shard together from what the partitions have assigned to it."""
    blocks, shards = zip(*(each for each in in_order(*runs) if len(each[1])), strict=True)
    whole, shard_of = join_samples(per_row, dict(enumerate(blocks))), np.concatenate(shards)
    return {shard: whole.take(np.flatnonzero(shard_of == shard)) for shard in wanted}


def fit_sample(trainer: Trainer, fold: FoldId, counts: np.ndarray, sample: Block) -> ByFold:
    """Fit a wrapper on one split's sample. `counts` are the split's training rows of each class."""
    learner = Timed(trainer.unfitted(fold))
    X, y, _, keywords = trainer.arguments(fold, sample)
    strata = sample.target.strata[sample.trains[fold]]
    weights = class_weights(counts, np.bincount(strata, minlength=len(counts)))
    with trainer.fitting(learner, fold, "sample"):
        learner.value._fit_sample(X, y, None if weights is None else weights[strata], **keywords)
    unfinished = learner.value._reading().passes
    steps = Steps(leading_steps(learner.value.estimator_)) if unfinished else None
    trainer.probe(learner, sample.X, steps)
    return {fold: learner}


def fit_next(trainer: Trainer, folds: Folds, blocks: Blocks, *before: ByFold) -> ByFold:
    """Go on fitting the splits that learn from a run, and pass the others on as they are."""
    learners, folds = dict(ChainMap(*before)), _with_rows(folds, blocks)
    for fold in {fold for own in folds.values() for fold in own}:
        begun = trainer.verify(learners.get(fold) or Timed(trainer.unfitted(fold)))
        learner = learners[fold] = replace(begun, value=copy.deepcopy(begun.value))
        for number in (number for number, own in folds.items() if fold in own):
            trainer.fit_partition(learner, fold, number, blocks[number])
        trainer.probe(learner, blocks[number].X)
    return learners


def fit_copies(trainer: Trainer, folds: Folds, blocks: Blocks) -> dict[int, ByFold]:
    """Fit new copies on each partition: a single one for all the splits that have all its rows."""
    found: dict[int, ByFold] = {}
    for number, own in _with_rows(folds, blocks).items():
        block, found[number] = blocks[number], {}
        whole = [f for f in own if isinstance(block.trains[f], slice) and trainer.seen[f] is None]
        for same in filter(None, [whole, *([fold] for fold in own if fold not in whole)]):
            fitted = trainer.fit_partition(Timed(trainer.unfitted(same[0])), same[0], number, block)
            found[number] |= dict.fromkeys(same, Timed(fitted.value, fitted.seconds / len(same)))
    if found:
        trainer.probe(found[number][own[0]], block.X)
    return found


def _with_rows(folds: Folds, blocks: Blocks) -> Folds:
    """Leave out the splits that have no row in a block, as can happen in a random shard."""
    found = {i: [fold for fold in own if blocks[i].teaches(fold)] for i, own in folds.items()}
    return {number: own for number, own in found.items() if own}


def merge(trainer: Trainer, folds: Sequence[FoldId], *runs: Mapping[int, ByFold]) -> ByFold:
    """Join each split's copies."""
    learners, by_partition = {}, in_order(*runs)
    probed = [trainer.verify(t) for each in by_partition for t in each.values() if t.probe]
    probe = probed[0].probe if probed else None
    for fold in folds:
        copies = [each[fold] for each in by_partition if fold in each]
        merged = trainer.unfitted(fold)._merge([each.value for each in copies])
        learners[fold] = Timed(merged, sum(each.seconds for each in copies), probe)
    return learners


def as_they_are(estimators: Mapping[FoldId, Any]) -> ByFold:
    """Return models that have nothing to learn."""
    return {fold: Timed(estimator) for fold, estimator in estimators.items()}


def predict(trainer: Trainer, tests: Mapping[FoldId, Any], X: Any, *fitted: ByFold) -> ByFold:
    """Return each split's columns for its test rows among the sampled rows of a batch.

    `tests` has each split's positions in the batch, and the keywords for predicting them.
    """
    model, learners, found = trainer.model, ChainMap(*fitted), {}
    for fold, (rows, keywords) in tests.items():
        learner, held = replace(trainer.verify(learners[fold])), take(X, rows)
        found[fold] = Timed(None)
        if learner.probe is None:  # No job has fitted it, as with cv="prefit".
            trainer.probe(learner, held)
            found[fold].probe = learner.probe and learner.probe | {"estimator": None}
        with trainer.timing(found[fold], fold):
            output = getattr(within_limit(learner.value), model.method)(held, **keywords)
            output = align(output, model.method, trainer.seen[fold], trainer.classes)
            columns = to_columns(output, model.method, trainer.classes, n_rows(held))
            found[fold].value = checked(model, columns)
    return found


def finish(
    trainer: Trainer, fold: FoldId, keep: bool, order: Any, fitted: ByFold, *predicted: ByFold
) -> Result:
    """Return one split's result, as a fit in a single job would.

    The predictions are of ascending rows, and `order` puts them in that of the split's test rows.
    """
    learner, pieces = fitted[fold], [each[fold] for each in predicted]
    result = Result(
        columns=np.concatenate([piece.value for piece in pieces])[order] if pieces else None,
        estimator=learner.value if keep else None,
        seen=trainer.seen[fold],
        tokens=[],
        seconds=learner.seconds + sum(piece.seconds for piece in pieces),
    )
    if learner.probe is not None:
        result["probe"] = learner.probe
    for probe in (piece.probe | {"estimator": learner.value} for piece in pieces if piece.probe):
        trainer.verify(Timed(None, probe=probe))
        result["probe"] = probe
    return result
