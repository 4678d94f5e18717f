"""The commands' options, as plain values."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Dialect(NamedTuple):
    """How a table is written. None leaves it to the file's own evidence."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    skip: int = 0
    dates: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    sheet: str | None = None


class Request(NamedTuple):
    """What `dstack fit` was asked to do."""

    table: str
    target: str
    out: Path
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    drop: tuple[str, ...] = ()
    category: tuple[str, ...] = ()
    task: str = "auto"
    models: tuple[str, ...] | None = None
    metric: str | None = None
    budget: float | None = None
    refit: bool = False
    slim: bool = False
    folds: int = 5
    evaluate: bool = False
    time_limit: float | None = None
    cache: Path | None = None
    scheduler: str | None = None
    jobs: int = -1
    seed: int = 0
    report: Path | None = None

    @property
    def columns(self) -> list[str]:
        """The columns that the options name."""
        named = [self.target, self.group, self.time, self.weight, *self.drop, *self.category]
        return [name for name in named if name is not None]
