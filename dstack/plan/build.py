"""Lay out the jobs for some (model, split) pairs, with shared steps as jobs of their own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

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
    for split, models in by_split.items():
        rows = f"__{split.name}"
        inputs[rows] = split
        size = 1.0 if isinstance(split.train, slice) else len(split.train) / len(target.y)
        depths = shared_depths({m.name: ids[m.name] for m in models if m.name in ids})
        for model in models:
            source, start = ROWS, 0
            for stop in depths.get(model.name, []):
                group = _group_of(model, ids, stop)
                key, body = f"{group}-{split.name}", partial(fit_steps, model, start, stop)
                needs = (source, _TARGET, rows)
                jobs.setdefault(key, Job(key, body, needs, group, size, gather=False))
                source, start = key, stop
            key, needs = job_key(model, split), (source, _TARGET, rows)
            jobs[key] = Job(key, partial(fit_model, model), needs, model.name, size)
    return Plan(tuple(jobs.values()), inputs)


def _group_of(model: Model, ids: dict[str, list[str]], depth: int) -> str:
    """Name a shared prefix after the first model that has it, and its number of steps."""
    prefix = ids[model.name][depth - 1]
    first = next(name for name, path in ids.items() if prefix in path)
    return f"{first}__shared{depth}"
