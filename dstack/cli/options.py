"""The commands' options, as plain values."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

MODELS = (
    "lightgbm",
    "lightgbm-extra",
    "lightgbm-shallow",
    "extra-trees",
    "forest",
    "linear",
    "kernel",
)
# A random forest adds time and no accuracy beside the extra trees.
DEFAULT_MODELS = tuple(name for name in MODELS if name != "forest")


class Dialect(NamedTuple):
    """How a table is written. None leaves it to the file's own evidence."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    skip: int = 0
    dates: str | None = None


class Request(NamedTuple):
    """What `dstack fit` was asked to do."""

    table: str
    target: str
    out: Path
    group: str | None
    time: str | None
    weight: str | None
    drop: tuple[str, ...]
    category: tuple[str, ...]
    task: str
    models: tuple[str, ...]
    folds: int
    evaluate: bool
    time_limit: float | None
    cache: Path | None
    scheduler: str | None
    jobs: int
    seed: int
    report: Path | None
