"""Choose where a plan runs."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Generator
from typing import Any

from joblib import cpu_count
from joblib.parallel import get_active_backend

from dstack.engine import threads as thread_limits
from dstack.engine.agenda import Agenda
from dstack.engine.attempt import attempt
from dstack.engine.job import Done, Outcome, Plan, Settings
from dstack.engine.local.pool import run_locally

LOCAL_SCHEDULERS = ("threads", "processes")
ADDRESS_SCHEMES = ("tcp://", "tls://")


def run(plan: Plan, settings: Settings) -> Generator[Outcome, None, None]:
    """Yield outcomes as jobs end. Closing the generator cancels what is left."""
    if not plan.jobs:
        return
    if runs_on_cluster(settings):
        from dstack.engine.cluster import run_on_cluster

        yield from run_on_cluster(plan, settings)
    elif _runs_here(settings):
        yield from _run_here(plan, settings.deadline)
    else:
        yield from run_locally(plan, settings, count_cores(settings.n_jobs))


def runs_on_cluster(settings: Settings) -> bool:
    """Whether a plan with these settings goes to a cluster."""
    if settings.scheduler is not None:
        return settings.scheduler not in LOCAL_SCHEDULERS
    return not _runs_here(settings) and _active_client() is not None


def _runs_here(settings: Settings) -> bool:
    alone = count_cores(settings.n_jobs) == 1 or worker_threads() is not None
    return settings.scheduler is None and alone


def count_cores(n_jobs: int | None) -> int:
    """Read `n_jobs` as joblib does: None follows its configuration, -1 is every core."""
    if n_jobs is None:
        n_jobs = get_active_backend()[1] or 1
    return max(1, cpu_count() + 1 + n_jobs) if n_jobs < 0 else n_jobs


def worker_threads() -> int | None:
    """Return the threads that the caller may use if it is itself a worker, else None."""
    if (threads := thread_limits.current()) is not None:
        return threads
    if get_active_backend()[0].nesting_level or _distributed("get_worker") is not None:
        # joblib and Dask both tell a worker process its share through this variable.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return int(share) if share.isdigit() else 1
    return None


def _active_client() -> Any:
    return _distributed("default_client")


def _distributed(getter: str) -> Any:
    """There is no client and no worker unless distributed is imported, which is slow."""
    if "distributed" not in sys.modules:
        return None
    import distributed

    try:
        return getattr(distributed, getter)()
    except ValueError:
        return None


def _run_here(plan: Plan, deadline: float | None) -> Generator[Outcome, None, None]:
    """Run the jobs one by one in the calling thread, where a debugger can follow."""
    agenda = Agenda(plan, deadline)
    values = dict(plan.inputs)
    threads = worker_threads()
    while (job := agenda.take(slots=1)) is not None:
        if deadline is not None and time.monotonic() >= deadline:
            yield from agenda.expire()
            return
        with warnings.catch_warnings():
            outcome = attempt(
                job, [values[key] for key in job.needs], "caller", threads, blas=False
            )
        if isinstance(outcome, Done) and not job.gather:
            values[job.key], outcome = outcome.value, outcome.without_value()
        yield from agenda.settle(outcome)
        for key in agenda.spent():
            del values[key]
