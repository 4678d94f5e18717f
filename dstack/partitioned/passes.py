"""Passes over the partitions. In one pass each is read once, for all the jobs that use it.

Models share a pass wherever they can. Under a deadline each has its own, since a slow model holds
a shared pass back.

Where the partitions hold different kinds of row, as in a sorted table, a pass can shuffle the rows
into as many random shards as there are partitions, and go through those instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dstack.engine.job import Job
from dstack.engine.warnings import warn
from dstack.partitioned import bodies
from dstack.partitioned.layout import Partitioned
from dstack.partitioned.piecewise import Reading
from dstack.partitioned.sources import Reads, read_job
from dstack.plan.fit import Target

# A model that takes partitions in sequence works on one run, while the next two are being read.
_SEQUENCE_WINDOW = 3
# Small partitions are predicted together up to this many rows, as each call has a cost.
_BATCH_ROWS = 50_000
# A shuffle reads every partition, and keeps the shards that fit in this share of a thread's memory.
_SHARE_FOR_A_SHUFFLE = 1 / 8
_MOST_SHUFFLES = 16
# Even shards that fit in one shuffle are divided among a few, so that several threads have work.
_SHUFFLES_AT_ONCE = 4

Read = Callable[..., list[Job]]
"""Given a key, some partitions' numbers, `cost_class=` and `after=`, returns jobs to read them."""


class Pass:
    """Runs of partitions in some order, of which at most `window` are in memory at a time."""

    def __init__(self, name: str, read: Read, runs: list[list[int]], window: int):
        self.runs, self.window = runs, window
        self.after: list[str] = []
        """The jobs without which no partition could be used."""
        self._name, self._read = name, read
        self._wanted: set[int] = set()
        self._users: dict[int, list[Job]] = {}

    def read(self, step: int, numbers: Iterable[int]) -> str:
        """Have these partitions of a run read. Return the key of the job that reads the run."""
        self._wanted.update(numbers)
        self._users.setdefault(step, [])
        return self._key(step)

    def add_user(self, step: int, job: Job) -> None:
        """Add a job that needs a run. Later reads wait for it, so that runs do not pile up."""
        self._users[step].append(job)

    def jobs(self) -> list[Job]:
        """Return the reads, each followed by its users."""
        jobs: list[Job] = []
        steps = sorted(self._users)
        for i, step in enumerate(steps):
            after: Sequence[Any] = self.after
            if i >= self.window:
                earlier = steps[i - self.window]
                after = [self._key(earlier), *(job.key for job in self._users[earlier])]
            numbers = [number for number in self.runs[step] if number in self._wanted]
            place = {"cost_class": f"__{self._name}", "after": tuple(after)}
            jobs += [*self._read(self._key(step), numbers, **place), *self._users[step]]
        return jobs

    def _key(self, step: int) -> str:
        return f"__{self._name}_{step}"


class Passes:
    """The passes of one plan. `owner` is the name of the model that asks for one."""

    def __init__(self, X: Partitioned, target: Target, readings: list[Reading]) -> None:
        self._X, self._scan, self._slots = X, X.scan, X.scan.capacity.slots
        self._layouts = {each.partition.number: each for each in X.layouts}
        self.numbers = list(self._layouts)
        first = X.layouts[0].partition
        self.per_row = [name for name in (*first.given, *first.unknown) if name != "y"]
        """The names of the metadata that each partition has its own rows of."""
        own = {"sample_weight", *self.per_row}
        constants = {k: v for k, v in target.metadata.items() if k not in own}
        self.common = replace(target, y=target.y[:0], metadata=constants)
        self._share = X.scan.settings.deadline is None
        self._passes: dict[str, Pass] = {}
        # Models that take partitions in any order can share the pass of one that has its own
        # order. That pass holds few partitions at a time, so it keeps only a few threads busy.
        ordered = [each for each in readings if each.passes]
        few = self._slots <= _SEQUENCE_WINDOW and not any(each.sample for each in ordered)
        shared = ordered and few and self._share and not X.is_sorted
        self._shared_order = ordered[0] if shared else None

    def jobs(self) -> list[Job]:
        """Return the reads of all the passes, and their users."""
        return [job for each in self._passes.values() for job in each.jobs()]

    def any_order(self, owner: str) -> Pass:
        """Return a pass over the partitions, in whichever order costs the least."""
        if self._shared_order is not None:
            return self.shuffled(owner, self._shared_order, 0)
        runs = partial(self._scan.sources.runs, self.numbers, self._scan.run_length(kept=True))
        return self._pass(owner, "fit", self._read_blocks, runs)

    def shuffled(self, owner: str, reading: Reading, epoch: int) -> Pass:
        """Return a pass over the partitions in a random order."""
        seed, length = reading.seed or 0, self._scan.run_length(kept=True)

        def runs() -> list[list[int]]:
            order = np.random.default_rng((seed, epoch)).permutation(self.numbers).tolist()
            return [order[start : start + length] for start in range(0, len(order), length)]

        source = self._pass(owner, f"learn-{seed}-{epoch}", self._read_blocks, runs)
        source.window = min(source.window, _SEQUENCE_WINDOW)
        return source

    def sharded(self, owner: str, most: float, seed: tuple[int, int]) -> tuple[Pass, range]:
        """Return a pass over random shards, and the numbers of up to `most` of them."""
        scan, shards = self._scan, len(self.numbers)
        fitting = max(
            1, int(_SHARE_FOR_A_SHUFFLE * scan.thread_memory * shards / max(1, scan.n_bytes))
        )
        used = min(shards, _MOST_SHUFFLES * fitting)
        if used < min(most, shards):
            warn(
                f"The rows are sorted, so {owner!r} learns from random samples of them, and "
                f"there is memory for {used / shards:.0%} of the rows. To use them all, shuffle "
                "the rows across the files once."
            )
        shuffles = max(-(-used // fitting), min(used, self._slots, _SHUFFLES_AT_ONCE))

        def runs() -> list[list[int]]:
            return [run.tolist() for run in np.array_split(np.arange(used), shuffles)]

        read = partial(self._read_shards, seed)
        source = self._pass(owner, f"shuffle-{seed[0]}-{seed[1]}", read, runs)
        source.window = min(source.window, self._slots)
        return source, range(int(min(most, used)))

    def sampled(self, owner: str, purpose: str) -> Pass:
        """Return a pass over the rows of level 2, in batches that are predicted together."""
        return self._pass(owner, purpose, self._read_batch, self._batches)

    def n_sampled(self, numbers: Iterable[int]) -> int:
        """Return how many of level 2's rows are in these partitions."""
        return sum(len(self._layouts[i].sampled) for i in numbers)

    def block_reads(self, numbers: list[int]) -> Reads:
        """Return the reads that give these partitions as blocks."""
        layouts, facts = (self._layouts[i] for i in numbers), (self._X.fold_ids, self.common)
        return {
            each.partition.number: (each.partition.recipe, partial(bodies.read_block, each, *facts))
            for each in layouts
        }

    def _pass(self, owner: str, purpose: str, read: Read, runs: Callable[[], Any]) -> Pass:
        name = f"read-{purpose}" if self._share else f"read-{owner}__{purpose}"
        if name not in self._passes:
            window = self._slots * (2 if self._share else 1)
            self._passes[name] = Pass(name, read, runs(), window)
        return self._passes[name]

    def _read_blocks(self, key: str, numbers: list[int], **place: Any) -> list[Job]:
        return [read_job(key, self.block_reads(numbers), gather=False, **place)]

    def _read_shards(
        self, seed: tuple[int, int], key: str, shards: list[int], **place: Any
    ) -> list[Job]:
        reads, total = {}, len(self.numbers)
        for i, (recipe, read) in self.block_reads(self.numbers).items():
            start = self._layouts[i].partition.start
            reads[i] = recipe, partial(bodies.assign_shards, read, (*seed, i), start, total, shards)
        return self._read_and_join(
            key, reads, partial(bodies.join_shards, self.per_row, shards), place
        )

    def _read_batch(self, key: str, numbers: list[int], **place: Any) -> list[Job]:
        reads = {
            i: (each.partition.recipe.only(["X"]), partial(bodies.read_sampled, each))
            for i, each in zip(numbers, map(self._layouts.__getitem__, numbers), strict=True)
        }
        return self._read_and_join(key, reads, bodies.join_sampled, place)

    def _read_and_join(self, key: str, reads: Reads, join: Any, place: dict[str, Any]) -> list[Job]:
        """Return jobs that do the reads in runs, the last of which gives `join(*the runs)`."""
        jobs = [
            read_job(f"{key}-{run[0]}", {i: reads[i] for i in run}, gather=False, **place)
            for run in self._scan.sources.runs(reads, self._scan.run_length(kept=False))
        ]
        if len(jobs) == 1:
            return [replace(jobs[0], key=key, body=partial(_joined, join, jobs[0].body))]
        needs = tuple(job.key for job in jobs)
        return [*jobs, Job(key, join, needs, place["cost_class"], gather=False)]

    def _batches(self) -> list[list[int]]:
        """Group the partitions whose sampled rows are predicted together."""
        X, scan = self._X, self._scan
        most = min(_BATCH_ROWS, scan.run_bytes * scan.n_rows / max(1, scan.n_bytes))
        most = max(most, *(each.length for each in scan.partitions))
        most = min(most, len(X.indices) / (2 * self._slots))
        batches: list[list[int]] = []
        rows = math.inf
        for each in (each for each in X.layouts if len(each.sampled)):
            rows += len(each.sampled)
            if rows > most:
                batches.append([])
                rows = len(each.sampled)
            batches[-1].append(each.partition.number)
        return batches


def _joined(join: Callable[..., Any], read: Callable[..., Any], *persisted: Any) -> Any:
    return join(read(*persisted))
