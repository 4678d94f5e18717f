"""A progress bar whose time left allows for models of very different cost."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable
from statistics import fmean

from dstack.engine.job import Done, Outcome, Plan

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left"


def with_progress(outcomes: Iterable[Outcome], plan: Plan) -> Generator[Outcome, None, None]:
    """Pass the outcomes through, showing in a terminal or a notebook how far the plan is."""
    with warnings.catch_warnings():
        # In a notebook without ipywidgets, tqdm warns and then draws a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    jobs = {job.key: job for job in plan.jobs}
    left: dict[str, float] = {}
    for job in plan.jobs:
        left[job.cost_class] = left.get(job.cost_class, 0.0) + job.size
    rates: dict[str, list[float]] = {}
    fits, total, spent = 0, sum(job.gather for job in plan.jobs), 0.0
    with tqdm(total=1, desc=f"0/{total} fits", bar_format=_FORMAT, smoothing=0) as bar:
        for outcome in outcomes:
            job = jobs[outcome.key]
            if isinstance(outcome, Done):
                fits, spent = fits + job.gather, spent + outcome.seconds
                left[job.cost_class] = max(0.0, left[job.cost_class] - job.size)
                rates.setdefault(job.cost_class, []).append(outcome.seconds / job.size)
            else:
                left[job.cost_class] = 0.0
            known = {group: fmean(values) for group, values in rates.items()}
            usual = fmean(known.values()) if known else 1.0
            ahead = sum(size * known.get(group, usual) for group, size in left.items())
            bar.set_description_str(f"{fits}/{total} fits", refresh=False)
            bar.update(spent / (spent + ahead + 1e-12) - bar.n)
            yield outcome
