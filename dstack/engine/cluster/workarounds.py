"""Everything that overrules Dask's scheduler or relies on its internals, each with its reason.

If a release of Dask breaks one of these, fits still run and only the benefit named here is lost.
Each has a test in tests/engine/cluster/test_workarounds.py that then fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from distributed import Future

_NOWHERE = "dstack-backlog"
# Each placeholder costs the scheduler a little, so a long backlog is shown only this far ahead.
_MOST_PER_THREAD = 2
_MOST_AT_LEAST = 64
# Few enough at a time that no job waits for them.
_BATCH = 8
_ON_THE_WAY = ("fetch", "flight", "missing", "cancelled", "resumed")


async def describe(client: Any) -> dict[str, Any]:
    """Return the scheduler's description of itself and of every worker.

    `Client.scheduler_info` blocks, or gives an asynchronous client an old answer. Without this
    handler, only the workers' threads are known: not their resources, memory or pauses.
    """
    try:
        return await client.scheduler.identity(n_workers=-1)
    except (AttributeError, TypeError, ValueError):
        threads = await client.nthreads()
        return {"id": None, "workers": {at: {"nthreads": count} for at, count in threads.items()}}


class Backlog:
    """Placeholder tasks, which show the scheduler the jobs that the client is holding back.

    Jobs are submitted only as threads come free, so the scheduler would see none waiting. Then an
    adaptive cluster would not grow, and the memory manager would drop a worker's copy of X between
    two of its jobs. A placeholder needs the inputs, and is tied to a worker that does not exist.
    """

    def __init__(self, submit: Callable[..., Future], release: Callable[..., None]) -> None:
        self._submit, self._release = submit, release
        self._inputs: list[Future] = []
        self._placeholders: list[Future] = []

    def keep(self, inputs: Iterable[Future], *, workers: int) -> None:
        """From now on, have every worker keep its copies of these too."""
        self._inputs = [*self._inputs, *inputs]
        old, self._placeholders = self._placeholders, [self._new() for _ in range(workers)]
        self._release(*old)

    def show(self, jobs: int, *, workers: int, threads: int) -> None:
        """Show this many waiting jobs. The memory manager leaves one copy per waiting task."""
        most = max(_MOST_AT_LEAST, _MOST_PER_THREAD * threads)
        wanted = max(min(jobs, most), workers) if jobs else 0
        missing = min(_BATCH, wanted - len(self._placeholders))
        self._placeholders += [self._new() for _ in range(missing)]
        self._release(*self._placeholders[wanted:])
        del self._placeholders[wanted:]

    def _new(self) -> Future:
        return self._submit(("backlog", "job"), (len, self._inputs), _NOWHERE)


async def lift_restriction(future: Future, client: Any) -> None:
    """Let any worker make the value again, from the moment that it exists.

    `allow_other_workers` is not enough: once such a task has found no worker running, Dask offers
    it only to the workers that it names. Without this, a fit does not outlive all its workers.
    """
    await future.exception()
    if not future.cancelled():
        await client.scheduler.set_restrictions(worker={future.key: None})


def is_deadlocked(facts: dict[str, Any]) -> bool:
    """Whether a worker, as `describe` gives it, waits for a value that it has stopped fetching.

    A value's holder dies while a worker is fetching from it. If Dask cancels that fetch while it
    makes the value again, the worker can drop it for good, though a task there still needs it. The
    scheduler believes that task to be running, and so would wait for ever (distributed 2026.11).
    """
    tasks = _task_counts(facts)
    return bool(tasks.get("waiting")) and not any(tasks.get(state) for state in _ON_THE_WAY)


async def end_deadlock(address: str, run: str, client: Any) -> None:
    """Have the scheduler take back a run's idle tasks from the worker, and place them anew."""

    # A nested function travels by value, so the scheduler need not import dstack.
    def reschedule(address: str, run: str, dask_scheduler: Any) -> None:
        worker = dask_scheduler.workers[address]
        idle = [task.key for task in worker.processing if task not in worker.executing]
        ours = [key for key in idle if str(key[-1]).startswith(run)]
        dask_scheduler.transitions(dict.fromkeys(ours, "released"), f"dstack-{run}")

    await client.run_on_scheduler(reschedule, address, run)


def is_stalled(facts: dict[str, Any]) -> bool:
    """Whether Dask has paused a worker, and no task runs whose end could free its memory.

    Dask leaves a task that is tied to such a worker waiting for ever.
    """
    tasks = _task_counts(facts)
    # A cancelled task has a state of its own, though it still runs.
    working = tasks.get("executing") or tasks.get("cancelled")
    return facts.get("status", "running") not in ("init", "running") and not working


def _task_counts(facts: dict[str, Any]) -> dict[str, int]:
    return facts.get("metrics", {}).get("task_counts", {})


def is_cancelled(worker: Any, key: Any) -> bool:
    """On a worker, whether a running task was cancelled, or its client has gone.

    Dask notes that in the task's state and tells the task nothing. Without this, a cancelled fit
    keeps its thread until it ends.
    """
    try:
        return worker.state.tasks[key].state == "cancelled"
    except (AttributeError, KeyError):
        return False
