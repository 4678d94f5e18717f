"""Plans whose jobs tell where and how often they ran."""

import os
import time
import uuid
from functools import partial
from pathlib import Path

from dstack.engine.job import Done, Job, Plan, Settings
from dstack.engine.run import run


def total(*arrays, seconds=0.0):
    time.sleep(seconds)
    return sum(float(array.sum()) for array in arrays)


def logged(folder, body, *values):
    """Leave a file for this call, named after the process."""
    (Path(folder) / f"{os.getpid()}-{uuid.uuid4().hex}").touch()
    return body(*values)


def sums(count, seconds=0.0, needs=("X",), group="sum"):
    body = partial(total, seconds=seconds)
    return [Job(f"{group}-fold-{i}", body, needs, group) for i in range(count)]


def start(address, jobs, inputs, **settings):
    return run(Plan(tuple(jobs), inputs), Settings(address, **settings))


def finish(address, jobs, inputs, **settings):
    return {outcome.key: outcome for outcome in start(address, jobs, inputs, **settings)}


def values(outcomes):
    outcomes = list(outcomes.values() if isinstance(outcomes, dict) else outcomes)
    assert all(isinstance(outcome, Done) for outcome in outcomes), outcomes
    return [outcome.value for outcome in outcomes]
