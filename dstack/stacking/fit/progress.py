"""A progress bar whose time left allows for models of very different cost."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

from dstack.engine.job import Done, Failed, Job
from dstack.stacking.fit.costs import Costs

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left"


class Progress:
    """Shows, in a terminal or a notebook, how far a live run is. It appears with the first job."""

    def __init__(self, shown: bool) -> None:
        self.costs = Costs()
        """The run's cost model, which says what each job takes."""
        self._shown = shown
        self._bar: Any = None
        self._open: dict[str, Job] = {}
        self._left: dict[str, float] = defaultdict(float)
        self._done: dict[str, float] = defaultdict(float)
        self._fits = self._total = self._retired = 0

    def add(self, jobs: Iterable[Job]) -> None:
        """Count more jobs."""
        if not self._shown:
            return
        for job in jobs:
            self._open[job.key] = job
            self._left[job.cost_class] += job.size
            self._total += job.gather
        self._draw()

    def cancel(self, keys: Iterable[str]) -> None:
        """Stop counting jobs that will not run."""
        for job in filter(None, map(self._close, keys)):
            self._total -= job.gather
        self._draw()

    def end(self, outcome: Done | Failed) -> None:
        """Count a job as done, or as one that will not be."""
        if isinstance(outcome, Failed):
            self.cancel([outcome.key])
        elif (job := self._close(outcome.key)) is not None:
            self._fits += job.gather
            self._done[job.cost_class] += job.size
            self._draw()

    def show_retired(self, models: Collection[Any]) -> None:
        """Show how many models have left the race."""
        self._retired = len(models)
        self._draw()

    def close(self) -> None:
        """Leave the bar as it stands."""
        if self._bar is not None:
            self._bar.close()

    def _close(self, key: str) -> Job | None:
        if (job := self._open.pop(key, None)) is not None:
            self._left[job.cost_class] -= job.size
        return job

    def _text(self) -> str:
        retired = f", {self._retired} retired" if self._retired else ""
        return f"{self._fits}/{self._total} fits{retired}"

    def _share_done(self) -> float:
        rates = {name: rate for name in self._left if (rate := self.costs.rate(name)) is not None}
        usual = fmean(rates.values() or [1.0])
        spent = sum(size * rates.get(name, usual) for name, size in self._done.items())
        ahead = sum(max(0, size) * rates.get(name, usual) for name, size in self._left.items())
        return spent / (spent + ahead + 1e-12)

    def _draw(self) -> None:
        if not (self._open or self._bar is not None):
            return
        text = self._text()
        bar = self._bar = _new_bar(text) if self._bar is None else self._bar
        bar.set_description_str(text, refresh=False)
        bar.update(self._share_done() - bar.n)


def _new_bar(text: str) -> Any:
    with warnings.catch_warnings():
        # In a notebook without ipywidgets, tqdm warns and then draws a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(total=1, desc=text, bar_format=_FORMAT, smoothing=0, miniters=0)
