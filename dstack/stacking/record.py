"""The entries of `fits_`. Pickled stacks name this class, so it stays here."""

from __future__ import annotations

from typing import NamedTuple


class Fit(NamedTuple):
    """One fit of one base model."""

    model: str
    fold: int | tuple[int, ...] | None
    """None for the fit on all rows."""
    seconds: float
    """Fitting and predicting, without shared steps. For a cached fit, what it took at the time."""
    worker: str
    cached: bool
    started: float
    """Seconds since the epoch."""
