"""Lay out the jobs for some (model, split) pairs, with shared steps as jobs of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dstack.cache.own_code import OwnCode
from dstack.engine.job import Job, Plan
from dstack.plan.fit import Model, Target, fit_model, fit_steps
from dstack.plan.fixed import run_fixed_step
from dstack.plan.folds import Split
from dstack.plan.prefixes import fixed_ids, prefix_ids, shared_depths

Pair = tuple[Model, Split]

# No model's name contains "__", so these keys, and those of shared steps, are never a model's.
ROWS, _TARGET = "__X", "__target"


def job_key(model: Model, split: Split) -> str:
    """Return the key of the job that fits `model` on `split`."""
    return f"{model.name}-{split.name}"


def fixed_keys(model: Model) -> list[str]:
    """Return the keys of the jobs that run the model's fixed steps, the same in every plan."""
    return [f"__fixed-{prefix}" for prefix in fixed_ids(model)]


def _fixed_jobs(model: Model) -> Iterator[Job]:
    source = ROWS
    for place, key in enumerate(fixed_keys(model)):
        body = partial(run_fixed_step, model.estimator.steps[place][1], place, key)
        name, needs = f"{model.name}__fixed{place + 1}", (source, _TARGET)
        yield Job(key, body, needs, name, gather=False, lasting=True, resources=model.resources)
        source = key


def build_plan(pairs: Sequence[Pair], X: Any, target: Target) -> Plan:
    """Return a plan with one gathered job per pair, and no barrier between any of them."""
    inputs = {ROWS: X, _TARGET: target}
    jobs: dict[str, Job] = {}
    by_split: dict[Split, list[Model]] = {}
    for model, split in pairs:
        by_split.setdefault(split, []).append(model)
    everyone = list(dict.fromkeys(model for model, _ in pairs))
    ids = prefix_ids(everyone, by_split, target)
    probed = any(model.own_code is not None for model in everyone)
    for model in everyone:
        for job in _fixed_jobs(model):
            jobs.setdefault(job.key, job)
    for split, models in by_split.items():
        rows = f"__{split.name}"
        inputs[rows] = split
        size = 1.0 if isinstance(split.train, slice) else len(split.train) / len(target.y)
        depths = shared_depths({m.name: ids[m.name] for m in models if m.name in ids})
        for model in models:
            *_, source = ROWS, *(fixed := fixed_keys(model))
            raw = (ROWS,) if fixed and probed else ()
            for stop in (depth for depth in depths.get(model.name, []) if depth > len(fixed)):
                steps = _name_of_steps(model, ids, stop)
                key, body = f"{steps}-{split.name}", partial(fit_steps, model, stop, probed)
                needs = (source, _TARGET, rows, *raw)
                jobs.setdefault(key, Job(key, body, needs, steps, size, gather=False))
                source = key
            key, needs = job_key(model, split), (source, _TARGET, rows, *raw)
            jobs[key] = Job(key, partial(fit_model, model), needs, model.name, size)
    return Plan(tuple(jobs.values()), inputs)


def placed(
    plan: Plan, priorities: Mapping[Pair, int], suffix: str, *, in_caller: bool
) -> tuple[Plan, dict[str, frozenset[Pair]]]:
    """Fit a plan into a live run. Return it, with the pairs that each of its jobs serves.

    Every job's key gains the suffix, but for a lasting job's, which later plans must find. A job in
    a model's cost class holds that model's resources.
    A job that runs the user's own code first checks the worker's copy.
    """
    last = {job_key(*pair): pair for pair in priorities}
    models = {model.name: model for model, _ in priorities}
    serves: dict[str, frozenset[Pair]] = {key: frozenset([pair]) for key, pair in last.items()}
    for job in reversed(plan.jobs):
        served = serves.setdefault(job.key, frozenset())
        for need in job.needs:
            serves[need] = serves[need] | served if need in serves else served
    # A model moves to the caller when a worker's results cannot be trusted, so its fixed steps'
    # output cannot be trusted either.
    lasting = "-in-caller" if in_caller else ""
    new = {job.key: job.key + (lasting if job.lasting else suffix) for job in plan.jobs}

    def renamed(keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new.get(key, key) for key in keys)

    jobs = []
    for job in plan.jobs:
        owner = models.get(job.cost_class)
        # A cost class that is not named after a model holds reads, which run no model's code.
        users = () if job.cost_class.startswith("__") else serves[job.key]
        codes = {model.own_code for model, _ in users if model.own_code is not None}
        jobs.append(
            replace(
                job,
                key=new[job.key],
                body=partial(_checked, codes, job.body) if codes else job.body,
                needs=renamed(job.needs),
                after=renamed(job.after),
                failure_group=job.failure_group and job.failure_group + suffix,
                priority=max((priorities[pair] for pair in serves[job.key]), default=0),
                resources=job.resources if owner is None else owner.resources,
                in_caller=job.in_caller or in_caller,
            )
        )
    return Plan(tuple(jobs), plan.inputs), {new[key]: serves[key] for key in new}


def _checked(codes: set[OwnCode], body: Callable[..., Any], *values: Any) -> Any:
    for code in codes:
        code.check()
    return body(*values)


def _name_of_steps(model: Model, ids: dict[str, list[str]], depth: int) -> str:
    """Name a shared prefix after the first model that has it, and its number of steps."""
    prefix = ids[model.name][depth - 1]
    first = next(name for name, path in ids.items() if prefix in path)
    return f"{first}__shared{depth}"
