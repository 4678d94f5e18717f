"""What the commands say to the user."""

from __future__ import annotations

import re
from importlib.util import find_spec

import click

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class Mistake(click.ClickException):
    """Something that the user can put right. The message names the cause and the remedy."""

    exit_code = 2

    def format_message(self) -> str:
        return _escaped(self.message)


def require(*libraries: str) -> None:
    """Refuse to go on without these libraries of the `cli` extra, or of `shap`."""
    if missing := [name for name in libraries if find_spec(name) is None]:
        extra = "cli,shap" if "shap" in missing else "cli"
        raise Mistake(
            f"This command needs {', '.join(missing)}. In dstack's source folder, run: "
            f'pip install ".[{extra}]"'
        )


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
    """Whether this command has not yet told the user something. From now on it has."""
    context = click.get_current_context(silent=True)
    told = set() if context is None else context.meta.setdefault("dstack.told", set())
    new = text not in told
    told.update([text, *text.split("\n- ")])  # A summary lists several notes.
    return new


def _escaped(text: str) -> str:
    """Escape control characters, so that a file's text cannot steer the terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
