"""Errors and warnings about a table's contents, and the phrases that they share.

Each has a remedy for Python, which is part of its text, and may have another for the command line.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from typing import Any


class DataMessage(Exception):
    """A statement about a table, followed by what to do about it."""

    def __init__(self, text: str, python: str = "", command: str | None = None) -> None:
        super().__init__(f"{text} {python}".rstrip())
        self.for_command_line = f"{text} {python if command is None else command}".rstrip()


class DataError(DataMessage, ValueError):
    """A table that cannot be used as it is."""


class DataWarning(DataMessage, UserWarning):
    """Something in a table that may be a mistake."""


class DataNote(DataWarning):
    """A choice that was made in reading a table."""


def warn(text: str, python: str = "", command: str | None = None) -> None:
    """Issue a `DataWarning`."""
    _issue(DataWarning(text, python, command))


def note(text: str, python: str = "", command: str | None = None) -> None:
    """Issue a `DataNote`."""
    _issue(DataNote(text, python, command))


def _issue(warning: DataWarning) -> None:
    """Warn at the nearest line that is not dstack's own."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("dstack."):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def place(cells: Any) -> str:
    """Say where the first cell of a Series is, and what it holds. The index's name is the unit."""
    return (
        f"Column {quoted(cells.name)} has {quoted(cells.iloc[0])} "
        f"in {cells.index.name or 'row'} {cells.index[0]}"
    )


def some(values: Iterable[object], most: int = 8) -> str:
    """Quote the first few values."""
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(quoted(value) for value in values[:most]) + more


def quoted(value: object) -> str:
    """Quote a cell or a name, cut to a length that fits in a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def count(n: int, thing: str) -> str:
    """Say "1 row" or "2,000 rows"."""
    return f"{n:,} {thing}{'' if n == 1 else 's'}"
