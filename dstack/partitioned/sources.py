"""Turn the user's collections into jobs that read their partitions.

Starting a job costs the client several milliseconds, so where partitions are many a job reads a
run of them, one after another. It carries their part of the Dask graph.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask

from dstack.cache.own_code import own_code
from dstack.data.partitions import Graph, Key, Recipe, futures_in, spill, take_apart
from dstack.engine.job import Job, Plan, Settings
from dstack.engine.run import connected, count_cores, identity, runs_on_cluster

Reads = Mapping[int, tuple[Recipe, Callable[[dict[str, Any]], Any]]]
"""For each partition's number, its recipe and the function to call on what that makes."""


@dataclass(frozen=True)
class Sources:
    """The partitions' recipes, and the values on a cluster that those start from."""

    recipes: list[Recipe]
    futures: dict[Key, Any]
    holders: dict[int, str] = field(default_factory=dict)
    """The worker that has each persisted partition, as last found by `locate`."""

    def locate(self) -> None:
        """Find out which workers have the persisted partitions."""
        if self.futures:
            futures = list(self.futures.values())
            found = futures[0].client.who_has(futures)
            for number, recipe in enumerate(self.recipes):
                workers = [w for key in recipe.persisted for w in found.get(key, ())]
                # A partition that is still being computed gets a run to itself.
                self.holders[number] = workers[0] if workers else str(number)

    def runs(self, numbers: Iterable[int], length: int) -> list[list[int]]:
        """Divide partitions into runs of up to `length`, each of which is on a single worker."""
        runs: list[list[int]] = []
        last: dict[str | None, list[int]] = {}
        for number in numbers:
            holder = self.holders.get(number)
            if holder not in last or len(last[holder]) == length:
                runs.append([])
                last[holder] = runs[-1]
            last[holder].append(number)
        return runs

    def plan(self, jobs: list[Job], inputs: Mapping[str, Any]) -> Plan:
        """Return a plan that has the persisted values which its jobs read among its inputs."""
        needed = {key for job in jobs for key in job.needs}
        persisted = {_name(k): future for k, future in self.futures.items() if _name(k) in needed}
        return Plan(tuple(jobs), {**inputs, **persisted})


def read_job(key: str, reads: Reads, cost_class: str, **options: Any) -> Job:
    """Return a job that does the reads, and gives their results by the partitions' numbers."""
    needs = tuple(map(_name, persisted_keys(reads)))
    return Job(key, partial(read_each, reads), needs, cost_class, **options)


def persisted_keys(reads: Reads) -> list[Key]:
    """Return the keys of the values on the cluster that the reads start from."""
    return list(dict.fromkeys(key for recipe, _ in reads.values() for key in recipe.persisted))


def read_each(reads: Reads, *persisted: Any) -> dict[int, Any]:
    """Do the reads one at a time. `persisted` are the values of their `persisted_keys`."""
    values, found = dict(zip(persisted_keys(reads), persisted, strict=True)), {}
    for number, (recipe, function) in reads.items():
        try:
            found[number] = function(recipe(*(values[key] for key in recipe.persisted)))
        except Exception as error:
            error.add_note(f"Raised in partition {number}.")
            raise
    return found


def open_sources(collections: Mapping[str, Any], settings: Settings, cleanup: ExitStack) -> Sources:
    """Return the sources. `cleanup` frees whatever had to be computed for them."""
    remote = runs_on_cluster(settings)
    # Of Dask's shuffles for a cluster, only this gives the same order again after a worker's loss.
    method = dask.config.get("dataframe.shuffle.method", None) or ("tasks" if remote else "disk")
    with dask.config.set({"dataframe.shuffle.method": method}):
        graph, keys, share_work = take_apart(collections)
    futures = futures_in(graph)
    if futures:
        _check_same_cluster(next(iter(futures.values())).client, settings)
    if share_work:
        wanted = list(dict.fromkeys(key for row in keys for key in row.values()))
        if remote:
            graph = futures = _persist(graph, wanted, settings, cleanup)
        else:
            folder = cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="dstack-", ignore_cleanup_errors=True)
            )
            graph = spill(graph, wanted, folder, count_cores(settings.n_jobs))
    # On one machine Dask would read on threads, and so with the caller's copy of the user's code.
    code = None if remote else own_code(list(Recipe.of(graph, keys[0]).graph.values()))
    return Sources([Recipe.of(graph, row, code and code.check) for row in keys], futures)


def _name(key: Key) -> str:
    return f"__persisted-{key}"


def _check_same_cluster(client: Any, settings: Settings) -> None:
    if runs_on_cluster(settings):
        with connected(settings) as link:
            if link.client is client or identity(link)["id"] == client.scheduler_info()["id"]:
                return
    address = client.scheduler.address
    raise ValueError(
        f"The data is persisted on the Dask cluster at {address}, but this fit would run "
        f"elsewhere. Pass scheduler={address!r}, or data that is not persisted."
    )


def _persist(graph: Graph, keys: list[Key], settings: Settings, cleanup: ExitStack) -> Graph:
    # Only the client that owns a future may submit tasks that use it.
    owners = [future.client for future in futures_in(graph).values()]
    client: Any = owners[0] if owners else cleanup.enter_context(connected(settings)).client
    futures = client.get(graph, keys, sync=False)
    for future in futures:
        cleanup.callback(future.release)
    return dict(zip(keys, futures, strict=True))
