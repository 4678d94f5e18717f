"""Run a plan on a Dask cluster.

Dask's scheduler keeps no order across workers, piles tasks up where their data is, and after a
crash blames whatever was nearby. So the client decides: `dispatch` keeps one task in flight per
worker thread, in the agenda's order, and starts a job again when its worker is lost.

    link        the connection, which `dial` opens; nothing asked through it can block the caller
    crew        the workers that may be used, and their free threads
    packages    the check that a worker must pass first
    deadlock    frees a worker that Dask has left waiting
    inputs      the plan's inputs, sent once and in pieces
    backlog     tells the scheduler how much work is still to come
    flight      one job on one worker
    dispatch    the loop
    tasks       what runs on the workers; `quarantine` is its way of running a job that may crash
"""

from __future__ import annotations

from collections.abc import Generator

from dstack.engine.cluster.dispatch import Dispatch
from dstack.engine.cluster.link import open_link
from dstack.engine.job import Outcome, Plan, Settings


def run_on_cluster(plan: Plan, settings: Settings) -> Generator[Outcome, None, None]:
    """Yield outcomes as jobs end. Closing the generator releases every task and value."""
    with open_link(settings.scheduler) as link:
        yield from Dispatch(link, plan, settings).outcomes()
