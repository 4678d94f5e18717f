"""Lay out the jobs for some (model, split) pairs whose rows are held in partitions.

    a plain model   partitions -> one table -> the jobs of a fit in memory
    on a sample     partitions -> draws -> the sample -> a fit per split
    in sequence     each partition, with the model so far -> the model after it
    copies          each partition -> a copy; the copies -> their union
    a booster       a fit per split on all the workers, which the client drives
    then, for all but plain models
                    the sampled rows, in batches -> predictions -> a result per split

Each round of a race has its own pass for predicting, so that the round can be
judged before the later folds are fitted.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from dstack.engine.job import Job, Plan
from dstack.partitioned import bodies
from dstack.partitioned.bodies import Trainer
from dstack.partitioned.boosters import libraries
from dstack.partitioned.boosters.estimators import spans_cluster
from dstack.partitioned.layout import FoldId, Partitioned
from dstack.partitioned.passes import Pass, Passes
from dstack.partitioned.piecewise import Piecewise, Reading
from dstack.partitioned.sampling import quotas
from dstack.plan.build import ROWS, Pair, build_plan, job_key
from dstack.plan.fit import Model, OnlyClass, Target
from dstack.plan.folds import Split

# A fold may leave only a few rows of a partition, from which no copy of a model could learn.
_LEAST_SHARE_FOR_A_COPY = 0.1
# A model's jobs fail together, but for those of only some splits: a race may never need those.
_APART: dict[str, Any] = {"failure_group": None}


def reading_of(estimator: Any) -> Reading | None:
    """Return how a model reads partitions, or None if it needs its rows in one table."""
    if isinstance(estimator, Piecewise):
        return estimator._reading()
    return libraries.reading_of(estimator) if spans_cluster(estimator) else None


def reads_in_turn(estimator: Any) -> bool:
    """Whether a model takes each partition for a random sample of all the rows."""
    reading = estimator._reading() if isinstance(estimator, Piecewise) else Reading()
    return bool(reading.passes or reading.copies)


def plan_partitioned(
    pairs: Mapping[Pair, int], X: Partitioned, target: Target, *, prefit: bool = False
) -> Plan:
    """Return a plan with one gathered job per pair. `target` and the splits are the sample's.

    `pairs` has the priority of each. No pair waits for the fit of one with another priority,
    unless one pass fits both.
    """
    splits: dict[Model, dict[Split, int]] = {}
    for (model, split), priority in pairs.items():
        splits.setdefault(model, {})[split] = priority
    readings = {m: Reading() if prefit else reading_of(m.estimator) for m in splits}
    # The models of a stack have one `seed`, so those with none of their own share their reads.
    piecewise = {
        model: reading._replace(seed=model.seed) if reading.seed is None else reading
        for model, reading in readings.items()
        if reading is not None
    }
    builder = _Builder(X, target, list(piecewise.values()), prefit=prefit)
    for model, reading in piecewise.items():
        builder.add_piecewise(model, splits[model], reading)
    plain = [(model, split) for model, split in pairs if model not in piecewise]
    inputs = builder.add_plain(plain) if plain else {}
    return X.scan.sources.plan(builder.jobs(), inputs)


class _Builder:
    def __init__(
        self, X: Partitioned, target: Target, readings: list[Reading], *, prefit: bool
    ) -> None:
        self._X, self._target, self._prefit = X, target, prefit
        self._passes = Passes(X, target, readings)
        self._numbers = self._passes.numbers
        self._jobs: list[Job] = []

    def jobs(self) -> list[Job]:
        """Return all the jobs, each after those that it waits for."""
        todo = [*self._passes.jobs(), *self._jobs]
        by_key = {job.key: job for job in todo}
        graph = {job.key: [k for k in (*job.needs, *job.after) if k in by_key] for job in todo}
        return [by_key[key] for key in TopologicalSorter(graph).static_order()]

    def add_plain(self, pairs: list[Pair]) -> dict[str, Any]:
        """Add the models that need their rows in one table. Return the inputs of their jobs."""
        everything, indices = self._X.gathered, self._X.indices
        assert everything is not None

        def among_all_rows(split: Split) -> Split:
            train = split.train if split.fold is None else everything.trains[split.fold]
            test = None if split.test is None else indices[split.test]
            return replace(split, train=train, test=test)

        splits = {split: among_all_rows(split) for split in dict.fromkeys(s for _, s in pairs)}
        plan = build_plan([(m, splits[split]) for m, split in pairs], None, everything.target)
        source = self._passes.any_order("__table")
        keys = [source.read(step, run) for step, run in enumerate(source.runs)]
        self._jobs += [
            Job(ROWS, bodies.join_rows, tuple(keys), "__table", gather=False),
            *plan.jobs,
        ]
        return {key: value for key, value in plan.inputs.items() if key != ROWS}

    def add_piecewise(self, model: Model, splits: Mapping[Split, int], reading: Reading) -> None:
        """Add the jobs of a model that never has all its rows in one place."""
        seen = {split.fold: self._seen(model, split.fold) for split in splits}
        trainer = Trainer(
            model, seen, self._target.classes, self._target.config, self._target.coded
        )
        single = [fold for fold, codes in seen.items() if codes is not None and len(codes) == 1]
        ready = dict.fromkeys(single, OnlyClass().fit(None, None))
        ready |= dict.fromkeys(seen, model.estimator) if self._prefit else {}
        fitted: dict[FoldId, str] = {}
        if folds := [fold for fold in seen if fold not in ready]:
            fitted = self._fits(trainer, folds, reading)
        if ready:
            key = self._add(model, "ready", partial(bodies.as_they_are, ready), [], **_APART)
            fitted |= dict.fromkeys(ready, key)
        rows = np.arange(len(self._X.indices))
        for priority in set(splits.values()):
            own = [split for split in splits if splits[split] == priority]
            tests = {split.fold: rows[split.test] for split in own if split.test is not None}
            predicted = self._predictions(trainer, tests, fitted, f"predict{priority or ''}")
            for split in own:
                fold, ranks = split.fold, _ranks(tests.get(split.fold))
                finish = partial(bodies.finish, trainer, fold, split.keep, ranks)
                needs = (fitted[fold], *predicted.get(fold, ()))
                self._jobs.append(Job(job_key(model, split), finish, needs, model.name))

    def _fits(self, trainer: Trainer, folds: list[FoldId], reading: Reading) -> dict[FoldId, str]:
        """Add the jobs that fit the model. Return the key of each split's fitted copy."""
        model, fitted = trainer.model, {}
        booster = spans_cluster(model.estimator)
        if reading.sample is not None:
            sample = self._sample(model, folds, reading)
            fit = libraries.fit_leading_steps if booster else bodies.fit_sample
            for fold in folds:
                body = partial(fit, trainer, fold, self._X.training(fold).sum(axis=0))
                fitted[fold] = self._add(model, f"on-sample-{fold}", body, [sample], **_APART)
        if booster:
            return {fold: self._booster(trainer, fold, fitted.get(fold)) for fold in folds}
        if reading.passes:
            return dict.fromkeys(folds, self._in_sequence(trainer, folds, reading, fitted))
        if reading.copies:
            return dict.fromkeys(folds, self._copies(trainer, folds, reading.copies))
        return fitted

    def _sample(self, model: Model, folds: list[FoldId], reading: Reading) -> str:
        seed, shares = reading.seed or 0, {}
        for fold in folds:
            counts = self._X.training(fold)
            size = reading.sample_size(int(counts.sum()))
            shares[fold] = quotas(counts, size, np.random.default_rng(seed))
        work = {
            number: (i, {fold: shares[fold][i] for fold in folds})
            for i, number in enumerate(self._numbers)
            if any(shares[fold][i].any() for fold in folds)
        }
        # Drawing is quick. In the model's own cost class, it would make a slow model look cheap.
        source, cost = self._passes.any_order(model.name), f"{model.name}__sample"
        draws = self._map(source, work, model, "draw", partial(bodies.draw, seed), cost_class=cost)
        join = partial(bodies.join_samples, self._passes.per_row)
        return self._add(model, "sample", join, draws, cost_class=cost)

    def _in_sequence(
        self, trainer: Trainer, folds: list[FoldId], reading: Reading, begun: dict[FoldId, str]
    ) -> str:
        model, before = trainer.model, list(begun.values())
        has_rows: dict[FoldId, Any] = {fold: self._X.training(fold).any(axis=1) for fold in folds}
        work = self._by_partition(has_rows)
        for epoch in range(reading.passes):
            if self._X.is_sorted:
                source, shards = self._passes.sharded(
                    model.name, math.inf, (reading.seed or 0, epoch)
                )
                work = dict.fromkeys(shards, folds)
            else:
                source = self._passes.shuffled(model.name, reading, epoch)
            source.after += before
            for step, run in enumerate(source.runs):
                if own := {number: work[number] for number in run if number in work}:
                    body, needs = partial(bodies.fit_next, trainer, own), [source.read(step, own)]
                    # Durable, or the loss of a worker would cost every step so far.
                    job = self._job(
                        model, f"learn-{epoch}-{step}", body, needs + before, durable=True
                    )
                    source.add_user(step, job)
                    before = [job.key]
        return before[0]

    def _copies(self, trainer: Trainer, folds: list[FoldId], most: float) -> str:
        model, body = trainer.model, partial(bodies.fit_copies, trainer)
        if self._X.is_sorted:
            source, shards = self._passes.sharded(model.name, most, (0, 0))
            work = dict.fromkeys(shards, folds)
        else:
            source, work = self._passes.any_order(model.name), self._with_enough_rows(folds, most)
        copies = self._map(source, work, model, "copies", body)
        return self._add(model, "merge", partial(bodies.merge, trainer, folds), copies)

    def _with_enough_rows(self, folds: list[FoldId], most: float) -> dict[int, list[FoldId]]:
        """Return the splits that fit a copy on each partition, for at most `most` partitions."""
        used, lengths = {}, self._X.training(None).sum(axis=1)
        chosen = _evenly_spaced(np.ones(len(lengths), dtype=bool), most)
        for fold in folds:
            rows = self._X.training(fold).sum(axis=1)
            enough = rows >= np.minimum(lengths, _LEAST_SHARE_FOR_A_COPY * rows[rows > 0].mean())
            used[fold] = enough & chosen if (enough & chosen).any() else _evenly_spaced(enough, 1)
        return self._by_partition(used)

    def _booster(self, trainer: Trainer, fold: FoldId, steps: str | None) -> str:
        # This imports distributed, which only a fit on a cluster should pay for.
        from dstack.partitioned.boosters.fit import fit_on_cluster

        reads = self._passes.block_reads(self._numbers)
        body = partial(fit_on_cluster, trainer, fold, self._X, reads, self._passes.common.metadata)
        needs, place = [steps] if steps else [], {"in_caller": True, "exclusive": True, **_APART}
        return self._add(trainer.model, f"fit-{fold}", body, needs, **place)

    def _predictions(
        self, trainer: Trainer, tests: Mapping[FoldId, Any], fitted: dict[FoldId, str], name: str
    ) -> dict[FoldId, list[str]]:
        model, predicted = trainer.model, {fold: list[str]() for fold in tests}
        source = self._passes.sampled(model.name, name)
        starts = np.cumsum([0, *map(self._passes.n_sampled, source.runs)])
        work: list[dict[FoldId, Any]] = [{} for _ in source.runs]
        for fold, test in tests.items():
            rows = np.sort(test)
            for i, piece in enumerate(np.split(rows, np.searchsorted(rows, starts[1:-1]))):
                if len(piece):
                    work[i][fold] = (
                        piece - starts[i],
                        self._target.routed(model.predict_route, piece),
                    )
        source.after += dict.fromkeys(fitted[fold] for fold in tests)
        for step, own in enumerate(work):
            if own:
                needs = [source.read(step, source.runs[step]), *sorted({fitted[f] for f in own})]
                body = partial(bodies.predict, trainer, own)
                job = self._job(model, f"{name}_{step}", body, needs, **_APART)
                source.add_user(step, job)
                for fold in own:
                    predicted[fold].append(job.key)
        return predicted

    def _job(self, model: Model, what: str, body: Any, needs: Sequence[str], **options: Any) -> Job:
        """Return one of a model's jobs, whose value stays with the workers."""
        options = {"cost_class": model.name, "failure_group": model.name, **options}
        return Job(f"{model.name}__{what}", body, tuple(needs), gather=False, **options)

    def _add(self, model: Model, what: str, body: Any, needs: Sequence[str], **options: Any) -> str:
        self._jobs.append(self._job(model, what, body, needs, **options))
        return self._jobs[-1].key

    def _map(
        self, source: Pass, work: dict[int, Any], model: Model, what: str, body: Any, **options: Any
    ) -> list[str]:
        """Add a job for each run that has `work`, to call `body(that work, the run)`."""
        keys = []
        for step, run in enumerate(source.runs):
            if own := {number: work[number] for number in run if number in work}:
                needs = [source.read(step, own)]
                job = self._job(model, f"{what}-{step}", partial(body, own), needs, **options)
                source.add_user(step, job)
                keys.append(job.key)
        return keys

    def _by_partition(self, used: Mapping[FoldId, np.ndarray]) -> dict[int, list[FoldId]]:
        """Turn each split's mask over the partitions into each partition's splits."""
        folds = ([f for f, mask in used.items() if mask[i]] for i in range(len(self._numbers)))
        return {number: own for number, own in zip(self._numbers, folds, strict=True) if own}

    def _seen(self, model: Model, fold: FoldId) -> np.ndarray | None:
        present = self._X.training(fold).any(axis=0)
        whole = present.all() or model.kind == "value" or self._prefit
        return None if whole else np.flatnonzero(present)


def _evenly_spaced(mask: np.ndarray, most: float) -> np.ndarray:
    """Return a mask that keeps at most `most` of the true entries, evenly spaced."""
    allowed, kept = np.flatnonzero(mask), np.zeros_like(mask)
    count = int(min(most, len(allowed)))
    kept[allowed[(2 * np.arange(count) + 1) * len(allowed) // (2 * count)]] = True
    return kept


def _ranks(rows: np.ndarray | None) -> np.ndarray | slice:
    """Return the index that turns values for the sorted rows into values for `rows`."""
    if rows is None or (np.diff(rows) >= 0).all():
        return slice(None)
    return np.argsort(np.argsort(rows, kind="stable"))
