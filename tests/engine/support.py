"""Jobs that wait at gates and leave traces, and ways to follow a run."""

import os
import time
import uuid
from functools import partial
from pathlib import Path

from dstack.engine.job import Done, Job, Plan, Settings, Started
from dstack.engine.run import run
from tests.cluster_support import wait_until


def total(*arrays, seconds=0.0):
    time.sleep(seconds)
    return sum(float(array.sum()) for array in arrays)


def logged(folder, body, *values):
    """Leave a file for this call, named after the process."""
    (Path(folder) / f"{os.getpid()}-{uuid.uuid4().hex}").touch()
    return body(*values)


def meet(folder, name, count, *_):
    """Return the process's id, but only once `count` jobs have come here."""
    (folder / name).touch()
    wait_until(lambda: len(list(folder.iterdir())) >= count)
    return os.getpid()


def gated(folder, key, *_):
    """Leave a trace, wait until the file `open` exists, and return the key."""
    (folder / f"{key}.{os.getpid()}.{uuid.uuid4().hex}").touch()
    wait_until((folder / "open").exists)
    return key


def gated_job(folder, key, needs=(), **options):
    return Job(key, partial(gated, folder, key), needs, key, **options)


def starts(folder, key):
    """Return the process id of each start of a gated job."""
    return [int(path.name.split(".")[1]) for path in folder.glob(f"{key}.*")]


def sums(count, seconds=0.0, needs=("X",), group="sum"):
    body = partial(total, seconds=seconds)
    return [Job(f"{group}-fold-{i}", body, needs, group) for i in range(count)]


def plan(*jobs, **inputs):
    return Plan(jobs, inputs)


def follow(live, until=None):
    """Return a live run's events, up to its end or until the condition holds."""
    events = []

    def step():
        # Ask first and collect afterwards, so that the events which led to
        # the condition are returned by this call and not left for the next.
        is_met = live.finished if until is None else until()
        events.extend(live.wait(0 if is_met else 0.02))
        return is_met

    wait_until(step, pause=0)
    return events


def ended(events):
    return {event.key: event for event in events if not isinstance(event, Started)}


def stream(scheduler, jobs, inputs, **settings):
    return run(Plan(tuple(jobs), inputs), Settings(scheduler, **{"n_jobs": 2, **settings}))


def finish(scheduler, jobs, inputs, **settings):
    return ended(stream(scheduler, jobs, inputs, **settings))


def values(outcomes):
    outcomes = list(outcomes.values() if isinstance(outcomes, dict) else outcomes)
    assert all(isinstance(outcome, Done) for outcome in outcomes), outcomes
    return [outcome.value for outcome in outcomes]


def mapping_of(array):
    """Return the file that holds the array's memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        if low <= array.ctypes.data < high:
            return line.split()[-1]


def holders(cluster, wanted):
    """Return the names of the workers that hold a value with this in its key."""
    names = cluster.client.run(lambda dask_worker: dask_worker.name)
    held = [found for key, found in cluster.client.who_has().items() if wanted in key[:2]]
    return {names[address] for found in held for address in found}


def is_untied(cluster, group):
    def ties(dask_scheduler):
        tasks = dask_scheduler.tasks
        return [tasks[key].worker_restrictions for key in tasks if key[0] == group]

    return cluster.client.run_on_scheduler(ties) == [None]
