"""`fresh` is in `dstack.models.parts`."""

from dstack.models.parts import fresh

__all__ = ["fresh"]
