"""Free a worker that waits for a value which it has stopped fetching.

A value's holder dies while a worker is fetching from it. If Dask cancels that fetch while it
makes the value again, the worker can drop it for good, though a task there still needs it. The
scheduler believes that task to be running, and so would wait for ever (distributed 2026.11).
"""

from __future__ import annotations

from typing import Any

from dstack.engine.cluster.link import Link

_ON_THE_WAY = ("fetch", "flight", "missing", "cancelled", "resumed")


def is_deadlocked(facts: dict[str, Any]) -> bool:
    """Whether a worker, as the scheduler describes it, waits with nothing on the way."""
    tasks = facts["metrics"].get("task_counts", {})
    return bool(tasks.get("waiting")) and not any(tasks.get(state) for state in _ON_THE_WAY)


def free(link: Link, address: str) -> None:
    """Have the scheduler take back this run's idle tasks from the worker, and place them anew."""

    # A nested function travels by value, so the scheduler need not import dstack.
    def reschedule(address: str, run: str, dask_scheduler: Any) -> None:
        worker = dask_scheduler.workers[address]
        idle = [task.key for task in worker.processing if task not in worker.executing]
        ours = [key for key in idle if str(key[-1]).startswith(run)]
        dask_scheduler.transitions(dict.fromkeys(ours, "released"), f"dstack-{run}")

    link.ask(lambda client: client.run_on_scheduler(reschedule, address, link.run), lambda _: None)
