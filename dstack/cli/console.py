"""What the commands say to the user."""

from __future__ import annotations

import re
from collections.abc import Iterable

import click

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class Mistake(click.ClickException):
    """Something that the user can put right. The message names the cause and the remedy."""

    exit_code = 2

    def format_message(self) -> str:
        return _inert(self.message)


def say(text: str) -> None:
    """Print a result, on standard output."""
    click.echo(_inert(text))


def note(text: str) -> None:
    """Print progress, on standard error."""
    click.echo(_inert(text), err=True)


def warn(text: str) -> None:
    """Print a warning, on standard error."""
    note(f"Warning: {text}")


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


def _inert(text: str) -> str:
    """Keep a file's text from steering the terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
