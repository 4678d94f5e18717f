"""Lay out the jobs for some (model, split) pairs, with shared steps as jobs of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dstack.cache.own_code import OwnCode
from dstack.engine.job import Job, Plan
from dstack.plan.fit import Model, Target, fit_model, fit_steps
from dstack.plan.folds import Split
from dstack.plan.prefixes import prefix_ids, shared_depths

Pair = tuple[Model, Split]

# No model's name contains "__", so these keys, and those of shared steps, are never a model's.
ROWS, _TARGET = "__X", "__target"


def job_key(model: Model, split: Split) -> str:
    """Return the key of the job that fits `model` on `split`."""
    return f"{model.name}-{split.name}"


def build_plan(pairs: Sequence[Pair], X: Any, target: Target) -> Plan:
    """Return a plan with one gathered job per pair, and no barrier between any of them."""
    inputs = {ROWS: X, _TARGET: target}
    jobs: dict[str, Job] = {}
    by_split: dict[Split, list[Model]] = {}
    for model, split in pairs:
        by_split.setdefault(split, []).append(model)
    ids = prefix_ids(list(dict.fromkeys(model for model, _ in pairs)), by_split, target)
    probed = any(model.own_code is not None for model, _ in pairs)
    for split, models in by_split.items():
        rows = f"__{split.name}"
        inputs[rows] = split
        size = 1.0 if isinstance(split.train, slice) else len(split.train) / len(target.y)
        depths = shared_depths({m.name: ids[m.name] for m in models if m.name in ids})
        for model in models:
            source, start = ROWS, 0
            for stop in depths.get(model.name, []):
                steps = _name_of_steps(model, ids, stop)
                key, body = f"{steps}-{split.name}", partial(fit_steps, model, start, stop, probed)
                needs = (source, _TARGET, rows)
                jobs.setdefault(key, Job(key, body, needs, steps, size, gather=False))
                source, start = key, stop
            key, needs = job_key(model, split), (source, _TARGET, rows)
            jobs[key] = Job(key, partial(fit_model, model), needs, model.name, size)
    return Plan(tuple(jobs.values()), inputs)


def placed(
    plan: Plan, priorities: Mapping[Pair, int], suffix: str, *, in_caller: bool
) -> tuple[Plan, dict[str, frozenset[Pair]]]:
    """Fit a plan into a live run. Return it, with the pairs that each of its jobs serves.

    Every job's key gains the suffix. A job in a model's cost class holds that model's
    resources. A job that runs the user's own code first checks the worker's copy.
    """
    last = {job_key(*pair): pair for pair in priorities}
    models = {model.name: model for model, _ in priorities}
    serves: dict[str, frozenset[Pair]] = {key: frozenset([pair]) for key, pair in last.items()}
    for job in reversed(plan.jobs):
        served = serves.setdefault(job.key, frozenset())
        for need in job.needs:
            serves[need] = serves[need] | served if need in serves else served
    own_keys = {job.key for job in plan.jobs}

    def renamed(keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(key + suffix if key in own_keys else key for key in keys)

    jobs = []
    for job in plan.jobs:
        owner = models.get(job.cost_class)
        # A cost class that is named after no model is one of reads, which run no model's code.
        users = () if job.cost_class.startswith("__") else serves[job.key]
        codes = {model.own_code for model, _ in users if model.own_code is not None}
        jobs.append(
            replace(
                job,
                key=job.key + suffix,
                body=partial(_checked, codes, job.body) if codes else job.body,
                needs=renamed(job.needs),
                after=renamed(job.after),
                failure_group=job.failure_group and job.failure_group + suffix,
                priority=max((priorities[pair] for pair in serves[job.key]), default=0),
                resources=job.resources if owner is None else owner.resources,
                in_caller=job.in_caller or in_caller,
            )
        )
    return Plan(tuple(jobs), plan.inputs), {key + suffix: serves[key] for key in own_keys}


def _checked(codes: set[OwnCode], body: Callable[..., Any], *values: Any) -> Any:
    for code in codes:
        code.check()
    return body(*values)


def _name_of_steps(model: Model, ids: dict[str, list[str]], depth: int) -> str:
    """Name a shared prefix after the first model that has it, and its number of steps."""
    prefix = ids[model.name][depth - 1]
    first = next(name for name, path in ids.items() if prefix in path)
    return f"{first}__shared{depth}"
