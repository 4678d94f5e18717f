"""What the commands say to the user."""

from __future__ import annotations

import re

import click

from dstack.data.libraries import import_errors, remedy

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class Mistake(click.ClickException):
    """An error that the user can fix. The message names the cause and the remedy."""

    exit_code = 2

    def format_message(self) -> str:
        return _escaped(self.message)


def require(*libraries: str) -> None:
    """Stop the command, with the remedy, unless these libraries can be imported."""
    if errors := import_errors(libraries):
        raise Mistake(f"This command needs {', '.join(errors)}. {remedy(errors)}")


def say(text: str) -> None:
    """Print a result, on standard output."""
    click.echo(_escaped(text))


def note(text: str) -> None:
    """Print progress, on standard error."""
    click.echo(_escaped(text), err=True)


def warn(text: str) -> None:
    """Print a warning, on standard error."""
    note(f"Warning: {text}")


def is_new(text: str) -> bool:
    """Return whether this command has not yet shown `text`, and mark it as shown."""
    context = click.get_current_context(silent=True)
    told = set() if context is None else context.meta.setdefault("dstack.told", set())
    new = text not in told
    told.update([text, *text.split("\n- ")])  # A summary lists several notes.
    return new


def _escaped(text: str) -> str:
    """Escape control characters, so that a file's text cannot steer the terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
