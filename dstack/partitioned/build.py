"""Lay out the jobs for some (model, split) pairs whose rows are spread over partitions.

    a plain model    partitions -> one table -> the jobs of a fit in memory
    a sample         partitions -> draws -> the sample -> a fit per split
    in turn          each partition, with the model so far -> the model after it
    apart            each partition -> a copy; the copies -> their union
    then, if wrapped the sampled rows, in batches -> predictions -> a result per split

Models share a pass wherever they can. Under a deadline each has its own, since a slow model holds
a shared pass back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from dstack.engine.job import Job, Plan
from dstack.partitioned import bodies
from dstack.partitioned.bodies import Course, FoldId
from dstack.partitioned.layout import Part, Partitioned
from dstack.partitioned.passes import Pass
from dstack.partitioned.piecewise import Piecewise, Reading
from dstack.partitioned.sampling import quotas
from dstack.partitioned.sources import reading
from dstack.plan.build import ROWS, Pair, build_plan, job_key
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split

# A model that takes partitions in turn works on one, while the next two are being read.
_IN_TURN_WINDOW = 3
# A fold may leave a sliver of a partition, from which no copy of a model could learn.
_SLIVER = 0.1


def plan_partitioned(
    pairs: Sequence[Pair], X: Partitioned, target: Target, *, coded: bool = True
) -> Plan:
    """Return a plan with one gathered job per pair. `target` and the splits are the sample's."""
    by_model: dict[Model, list[Split]] = {}
    plain = []
    for model, split in pairs:
        if X.prefit or isinstance(model.estimator, Piecewise):
            by_model.setdefault(model, []).append(split)
        else:
            plain.append((model, split))
    readings = {m: Reading() if X.prefit else m.estimator._reading() for m in by_model}
    builder = _Builder(X, target, list(readings.values()), coded=coded)
    for model, splits in by_model.items():
        builder.add_wrapped(model, splits, readings[model])
    inputs = builder.add_plain(plain) if plain else {}
    return X.survey.sources.plan(builder.jobs(), inputs)


class _Builder:
    def __init__(
        self, X: Partitioned, target: Target, readings: list[Reading], *, coded: bool
    ) -> None:
        self._X, self._target, self._coded = X, target, coded
        first = X.parts[0].partition
        self._per_row = [name for name in (*first.given, *first.unknown) if name != "y"]
        constants = {k: v for k, v in target.metadata.items() if k not in self._per_row}
        self._common = replace(target, y=target.y[:0], metadata=constants)
        self._counts = np.array([part.counts for part in X.parts])
        self._batches = _batches(X)
        self._share = X.survey.settings.deadline is None
        # Drawn here, so that a job gives the same again, and the unseeded can share their reads.
        self._unseeded = int(np.random.default_rng().integers(2**31))
        self._passes: dict[Any, Pass] = {}
        self._jobs: list[Job] = []
        # Work in any order can ride along with work in turn, where that leaves no worker idle.
        chains = [each for each in readings if each.passes]
        rides = self._share and X.slots <= _IN_TURN_WINDOW and all(not c.sample for c in chains)
        self._host = chains[0] if chains and rides else None

    def jobs(self) -> list[Job]:
        """Return all the jobs, each after those that it waits for."""
        todo = [*(job for each in self._passes.values() for job in each.jobs()), *self._jobs]
        return _in_order(todo)

    def add_plain(self, pairs: list[Pair]) -> dict[str, Any]:
        """Add the models that need their rows in one table. Return the inputs of their jobs."""
        assert self._X.whole is not None
        (target, folds), indices = self._X.whole, self._X.indices

        def widened(split: Split) -> Split:
            train = split.train if split.fold is None else folds[split.fold][0]  # type: ignore[index]
            return replace(
                split, train=train, test=None if split.test is None else indices[split.test]
            )

        splits = {split: widened(split) for split in dict.fromkeys(split for _, split in pairs)}
        plan = build_plan([(model, splits[split]) for model, split in pairs], None, target)
        source = self._any_order("__table")
        keys = [source.key(step) for step in self._steps(source)]
        self._add(ROWS, bodies.join_rows, keys, "__table")
        self._jobs += plan.jobs
        return {key: value for key, value in plan.inputs.items() if key != ROWS}

    def add_wrapped(self, model: Model, splits: list[Split], wants: Reading) -> None:
        """Add the jobs of a model that never has all its rows at once."""
        seen = {split.fold: self._seen(model, split.fold) for split in splits}
        course = Course(model, seen, self._target.classes, self._target.config, self._coded)
        ready = {f: bodies.only_class() for f, s in seen.items() if s is not None and len(s) == 1}
        ready |= dict.fromkeys(seen, model.estimator) if self._X.prefit else {}
        fitted: dict[FoldId, str] = {}
        if folds := [fold for fold in seen if fold not in ready]:
            if wants.sample is not None:
                fitted = self._on_sample(course, folds, wants)
            if wants.passes:
                fitted = dict.fromkeys(folds, self._in_turn(course, folds, wants, fitted))
            if wants.apart:
                fitted = dict.fromkeys(folds, self._apart(course, folds))
        if ready:
            body = partial(bodies.as_they_are, ready)
            fitted |= dict.fromkeys(ready, self._add(f"{model.name}__ready", body, [], model.name))
        predicted = self._predictions(course, splits, fitted)
        for split in splits:
            finish = partial(bodies.finish, split.fold, seen[split.fold], split.keep)
            needs = (fitted[split.fold], *predicted[split.fold])
            self._jobs.append(Job(job_key(model, split), finish, needs, model.name))

    def _on_sample(self, course: Course, folds: list[FoldId], wants: Reading) -> dict[FoldId, str]:
        name, seed, shares = course.model.name, self._seed(wants), {}
        for fold in folds:
            counts = self._training(fold)
            size = wants.sample_size(int(counts.sum()))
            shares[fold] = quotas(counts, size, np.random.default_rng(seed))
        # Drawing is quick. In the model's own group, it would make a slow model look cheap.
        source, draws, group = self._any_order(name), [], f"{name}__sample"
        for i, step in enumerate(self._steps(source)):
            own = {fold: shares[fold][i] for fold in folds}
            if any(quota.any() for quota in own.values()):
                body = partial(bodies.draw, own, (seed, i))
                draws.append(source.feed(step, f"{name}__draw-{i}", body, group))
        sample = self._add(group, partial(bodies.join_samples, self._per_row), draws, group)
        return {
            f: self._add(
                f"{name}__on-sample-{f}", partial(bodies.fit_sample, course, f), [sample], name
            )
            for f in folds
        }

    def _in_turn(
        self, course: Course, folds: list[FoldId], wants: Reading, begun: dict[FoldId, str]
    ) -> str:
        name, before = course.model.name, list(begun.values())
        for epoch in range(wants.passes):
            source = self._shuffled(name, wants, epoch)
            source.after += before
            for step, i in enumerate(source.order):
                if here := [fold for fold in folds if self._training(fold)[i].any()]:
                    key, body = f"{name}__learn-{epoch}-{i}", partial(bodies.fit_next, course, here)
                    before = [source.feed(step, key, body, name, *before, durable=True)]
        return before[0]

    def _apart(self, course: Course, folds: list[FoldId]) -> str:
        name, rows = course.model.name, {f: self._training(f).sum(axis=1) for f in (*folds, None)}
        least = {f: np.minimum(rows[None], _SLIVER * rows[f][rows[f] > 0].mean()) for f in folds}
        source, copies = self._any_order(name), []
        for i, step in enumerate(self._steps(source)):
            if here := [fold for fold in folds if rows[fold][i] >= least[fold][i]]:
                body = partial(bodies.fit_apart, course, here)
                copies.append(source.feed(step, f"{name}__copy-{i}", body, name, durable=True))
        return self._add(f"{name}__merge", partial(bodies.merge, course, folds), copies, name)

    def _predictions(
        self, course: Course, splits: list[Split], fitted: dict[FoldId, str]
    ) -> dict[FoldId, list[str]]:
        name, sizes = course.model.name, (sum(len(p.sampled) for p in b) for b in self._batches)
        starts = np.cumsum([0, *sizes])
        tests: list[dict[FoldId, Any]] = [{} for _ in self._batches]
        for split in splits:
            if split.test is not None:
                rows = np.arange(starts[-1])[split.test]
                for i, piece in enumerate(np.split(rows, np.searchsorted(rows, starts[1:-1]))):
                    tests[i] |= {split.fold: piece - starts[i]} if len(piece) else {}
        source = self._pass(name, "predict", self._read_batch, range(len(tests)))
        source.after += dict.fromkeys(fitted[s.fold] for s in splits if s.test is not None)
        predicted: dict[FoldId, list[str]] = {split.fold: [] for split in splits}
        for i, own in enumerate(tests):
            if own:
                body, models = partial(bodies.predict, course, own), {fitted[fold] for fold in own}
                key = source.feed(
                    i, f"{name}__predict-{i}", body, name, *sorted(models), durable=True
                )
                for fold in own:
                    predicted[fold].append(key)
        return predicted

    def _add(self, key: str, body: Any, needs: Sequence[str], group: str) -> str:
        self._jobs.append(Job(key, body, tuple(needs), group, gather=False))
        return key

    def _training(self, fold: FoldId) -> np.ndarray:
        """Return the counts of a split's training rows: partitions by classes."""
        return self._counts[:, -1 if fold is None else fold]

    def _seen(self, model: Model, fold: FoldId) -> np.ndarray | None:
        present = self._training(fold).any(axis=0)
        whole = present.all() or model.kind == "value" or self._X.prefit
        return None if whole else np.flatnonzero(present)

    def _seed(self, wants: Reading) -> int:
        return self._unseeded if wants.seed is None else wants.seed

    def _any_order(self, owner: str) -> Pass:
        if self._host is not None:
            return self._shuffled(owner, self._host, 0)
        return self._pass(owner, "fit", self._read_block, range(len(self._X.parts)))

    def _shuffled(self, owner: str, wants: Reading, epoch: int) -> Pass:
        seed = self._seed(wants)
        order = np.random.default_rng((seed, epoch)).permutation(len(self._X.parts)).tolist()
        source = self._pass(owner, f"learn-{seed}-{epoch}", self._read_block, order)
        source.window = min(source.window, _IN_TURN_WINDOW)
        return source

    def _pass(self, owner: str, purpose: str, read: Any, order: Any) -> Pass:
        name = f"read-{purpose}" if self._share else f"read-{owner}__{purpose}"
        if name not in self._passes:
            window = self._X.slots * (2 if self._share else 1)
            self._passes[name] = Pass(name, read, order, window)
        return self._passes[name]

    def _steps(self, source: Pass) -> list[int]:
        """Return the step at which each partition is read."""
        return np.argsort(source.order).tolist()

    def _read_block(self, key: str, i: int, **place: Any) -> list[Job]:
        part = self._X.parts[i]
        body = partial(bodies.read_block, part, self._common)
        return [reading(key, part.partition.recipe, body, gather=False, **place)]

    def _read_batch(self, key: str, i: int, **place: Any) -> list[Job]:
        parts, jobs = self._batches[i], []
        for part in parts:
            own = key if len(parts) == 1 else f"{key}-{part.partition.number}"
            body, recipe = partial(bodies.read_sampled, part), part.partition.recipe.only(["X"])
            jobs.append(reading(own, recipe, body, gather=False, **place))
        if len(parts) > 1:
            needs = tuple(job.key for job in jobs)
            jobs.append(Job(key, bodies.join_sampled, needs, place["group"], gather=False))
        return jobs


def _batches(X: Partitioned) -> list[list[Part]]:
    """Group the partitions whose sampled rows are predicted together, as each call has a cost."""
    total = sum(len(part.sampled) for part in X.parts)
    room = min(max(part.partition.length for part in X.parts), total / (2 * X.slots))
    batches: list[list[Part]] = []
    rows = math.inf
    for part in (part for part in X.parts if len(part.sampled)):
        rows += len(part.sampled)
        if rows > room:
            batches.append([])
            rows = len(part.sampled)
        batches[-1].append(part)
    return batches


def _in_order(jobs: list[Job]) -> list[Job]:
    by_key = {job.key: job for job in jobs}
    graph = {job.key: [key for key in (*job.needs, *job.after) if key in by_key] for job in jobs}
    return [by_key[key] for key in TopologicalSorter(graph).static_order()]
