"""Run a plan of which every job has to succeed."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from dstack.engine.job import Failed, Notice, Plan, Settings
from dstack.engine.run import run
from dstack.engine.warnings import warn


def complete(plan: Plan, settings: Settings) -> list[Any]:
    """Return the gathered jobs' values in the plan's order. Pass on warnings, and any error."""
    values: dict[str, Any] = {}
    notices: dict[Notice, None] = {}
    with closing(run(plan, settings)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                raise outcome.error
            values[outcome.key] = outcome.value
            notices.update(dict.fromkeys(outcome.notices))
    for category, message in notices:
        warn(message, category)
    return [values[job.key] for job in plan.jobs if job.gather]
