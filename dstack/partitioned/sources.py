"""Make every partition of the user's collections something that a job can get at."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask

from dstack.data.partitions import Graph, Key, Recipe, futures_in, spill, take_apart
from dstack.data.text_gaps import gap_of
from dstack.engine.capacity import connected, identity
from dstack.engine.job import Job, Plan, Settings
from dstack.engine.run import count_cores, runs_on_cluster


@dataclass(frozen=True)
class Sources:
    """The partitions' recipes, and the values on a cluster that those start from."""

    recipes: list[Recipe]
    futures: dict[Key, Any]
    gap: Any
    """What models get for a gap in the text of X; see `dstack.data.text_gaps`."""

    def plan(self, jobs: list[Job], inputs: Mapping[str, Any]) -> Plan:
        """Return a plan that has the values which its jobs read among its inputs."""
        needed = {key for job in jobs for key in job.needs}
        resident = {_name(k): future for k, future in self.futures.items() if _name(k) in needed}
        return Plan(tuple(jobs), {**inputs, **resident})


def reading(key: str, recipe: Recipe, body: Callable[..., Any], group: str, **options: Any) -> Job:
    """Return a job that calls `body` with the pieces that the recipe makes."""
    needs = tuple(map(_name, recipe.resident))
    return Job(key, partial(_follow, recipe, body), needs, group, **options)


def open_sources(collections: Mapping[str, Any], settings: Settings, cleanup: ExitStack) -> Sources:
    """Return the sources. `cleanup` frees whatever had to be computed for them."""
    remote = runs_on_cluster(settings)
    # Of Dask's shuffles for a cluster, only this gives the same order again after a worker's loss.
    method = dask.config.get("dataframe.shuffle.method", None) or ("tasks" if remote else "disk")
    with dask.config.set({"dataframe.shuffle.method": method}):
        graph, keys, entangled = take_apart(collections)
    futures = futures_in(graph)
    if futures:
        _check_home(next(iter(futures.values())).client, settings)
    if entangled:
        wanted = list(dict.fromkeys(key for row in keys for key in row.values()))
        if remote:
            graph = futures = _persist(graph, wanted, settings, cleanup)
        else:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dstack-"))
            graph = spill(graph, wanted, folder, count_cores(settings.n_jobs))
    return Sources([Recipe.of(graph, row) for row in keys], futures, gap_of(collections["X"]))


def _name(key: Key) -> str:
    return f"__resident-{key}"


def _follow(recipe: Recipe, body: Callable[..., Any], *resident: Any) -> Any:
    return body(recipe(*resident))


def _check_home(client: Any, settings: Settings) -> None:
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
