"""Errors and warnings about a table's contents, and the phrases that they share.

Each has a remedy for Python, which is part of its text, and may have another for the command line.
"""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FEW_FINDINGS = 5


class DataMessage(Exception):
    """A statement about a table, followed by what to do about it."""

    def __init__(self, text: str, python: str = "", command: str | None = None) -> None:
        super().__init__(f"{text} {python}".strip())
        self.for_command_line = f"{text} {python if command is None else command}".strip()


class DataError(DataMessage, ValueError):
    """A table that cannot be used as it is."""


class DataWarning(DataMessage, UserWarning):
    """Something in a table that may be a mistake."""


class DataNote(DataWarning):
    """A choice that was made in reading a table."""


@dataclass
class Notes:
    """The sentences that have been said about a table, which a model keeps as `notes_`."""

    command_line: bool = False
    """Whether a remedy is worded for the command line."""
    sentences: list[str] = field(default_factory=list)


_notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextmanager
def taking_notes(*, command_line: bool = False) -> Iterator[list[str]]:
    """Yield a list that receives each note and warning, whatever the warning filters hide.

    An inner block starts with the sentences and the wording of the outer one. So a model that a
    command fits also keeps what was said while the file was read.
    """
    outer = _notes.get() or Notes(command_line)
    notes = Notes(outer.command_line, list(outer.sentences))
    token = _notes.set(notes)
    try:
        yield notes.sentences
    finally:
        _notes.reset(token)


def warn(text: str, python: str = "", command: str | None = None) -> None:
    """Issue a `DataWarning`, and keep it in the notes."""
    warn_user(_kept(DataWarning(text, python, command)))


def note(text: str, python: str = "", command: str | None = None) -> None:
    """Issue a `DataNote`, and keep it in the notes."""
    warn_user(_kept(DataNote(text, python, command)))


def record(text: str, python: str = "", command: str | None = None) -> None:
    """Keep an ordinary decision in the notes, with no warning."""
    _kept(DataNote(text, python, command))


class Finding(NamedTuple):
    """A message about one column. Findings of one `kind` differ only in their details."""

    kind: str
    column: str
    message: DataWarning


def report(findings: Iterable[Finding]) -> None:
    """Issue a warning for each of a few findings, and one summary for many."""
    kinds: dict[str, list[Finding]] = {}
    for finding in findings:
        kinds.setdefault(finding.kind, []).append(finding)
    every = [finding for found in kinds.values() for finding in found]
    if len(every) <= _FEW_FINDINGS:
        for finding in every:
            warn_user(_kept(finding.message))
        return
    lines = []
    for first, *others in kinds.values():
        more = (
            f"The same applies to {some((each.column for each in others), 20)}." if others else ""
        )
        texts = (f"{first.message} {more}", f"{first.message.for_command_line} {more}")
        lines.append(_kept(DataWarning("", *(text.rstrip() for text in texts))))
    head = f"Notes on {count(len({finding.column for finding in every}), 'column')}:"
    serious = not all(isinstance(finding.message, DataNote) for finding in every)
    summary = (DataWarning if serious else DataNote)(
        "",
        "\n- ".join([head, *map(str, lines)]),
        "\n- ".join([head, *(line.for_command_line for line in lines)]),
    )
    warn_user(summary)


def _kept(message: DataWarning) -> DataWarning:
    if (notes := _notes.get()) is not None:
        sentence = message.for_command_line if notes.command_line else str(message)
        if sentence not in notes.sentences:
            notes.sentences.append(sentence)
    return message


def warn_user(warning: Warning) -> None:
    """Warn at the line that called dstack, however deep inside it the cause was found."""
    frames = traceback.walk_stack(sys._getframe())
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    outside = (i for i, package in enumerate(packages) if package not in ("dstack", "contextlib"))
    warnings.warn(warning, stacklevel=1 + next(outside, 0))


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
