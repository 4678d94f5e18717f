"""Play a queue of jobs out on simulated cores, with no process and no clock."""

import math
from types import SimpleNamespace

from dstack.engine.job import Done, Failed, Job
from dstack.engine.job_queue import JobQueue
from dstack.engine.order import Room
from dstack.stacking.fit.costs import Costs
from dstack.stacking.fit.schedule import Schedule

_LOOK_SECONDS = 0.1


def stack_jobs(name, source=None, *, folds=5, gather=True):
    sizes = {f"fold-{i}": 1 - 1 / folds for i in range(folds)} | {"refit": 1.0}
    return [
        Job(
            f"{name}-{split}",
            print,
            (f"{source}-{split}",) if source else (),
            name,
            size,
            gather,
            failure_group=name,
        )
        for split, size in sizes.items()
    ]


def play(
    costs,
    cores,
    deadline=math.inf,
    *,
    jobs=None,
    failing=(),
    patience=math.inf,
    serial=None,
    threads=None,
    workers=1,
    memory=math.inf,
    needs=None,
):
    """Run jobs that take their class's cost per unit of size, on `workers` of `cores` each.

    A class with a `serial` share gains from threads by Amdahl's law. It says that it can use any
    number, unless `threads` says otherwise. Jobs of a class that has never been interrupted are,
    after `patience` seconds. A job shows what it `needs` of the `memory` as soon as it starts.
    """
    jobs, serial = jobs or [job for name in costs for job in stack_jobs(name)], serial or {}
    threads = dict.fromkeys(serial, math.inf) if threads is None else threads
    queue = JobQueue(Schedule(Costs(threads=threads), deadline))
    queue.add(jobs)
    run = SimpleNamespace(now=0.0, started=[], threads={}, outcomes={}, spent=[], queue=queue)
    run.most_at_once = 0
    free, running, interrupted = dict.fromkeys(map(str, range(workers)), cores), {}, set()

    def start():
        room = Room(cores * workers, free, cores, memory)
        if not (any(free.values()) and (taken := queue.take(room, run.now))):
            return False
        job, taken.worker = taken.job, max(free, key=free.get)
        assert all(need in run.outcomes and need not in run.spent for need in job.needs)
        assert 1 <= taken.threads <= free[taken.worker]
        free[taken.worker] -= taken.threads
        run.started.append(job.key)
        run.threads[job.key] = taken.threads
        queue.note_memory(job, (needs or {}).get(job.cost_class, 0))
        share = serial.get(job.cost_class, 1)
        seconds = costs[job.cost_class] * job.size * (share + (1 - share) / taken.threads)
        lasts = seconds if job.cost_class in interrupted else min(seconds, patience)
        running[taken] = (run.now + lasts, job.key, seconds, lasts < seconds)
        run.most_at_once = max(run.most_at_once, len(running))
        return True

    while queue:
        while start():
            pass
        taken = min(running, key=running.get)
        end, key, seconds, cut_short = running[taken]
        if queue.has_ready and any(free.values()) and end > run.now + _LOOK_SECONDS:
            run.now += _LOOK_SECONDS
            continue
        if (now := end) > deadline:
            break
        run.now, name = now, taken.job.cost_class
        del running[taken]
        free[taken.worker] += taken.threads
        done = Done(key, 0, 0, seconds, "", cpu_seconds=costs[name] * taken.job.size)
        if cut_short:
            interrupted.add(name)
            queue.put_back(key, interrupted_at=now)
        elif key in queue:
            ended = Failed(key, OSError()) if key in failing else done
            run.outcomes |= {outcome.key: outcome for outcome in queue.settle(ended)}
        run.spent += queue.spent()
    unfinished = {job.cost_class for job in jobs if not isinstance(run.outcomes.get(job.key), Done)}
    run.complete = set(costs) - unfinished
    return run
