"""Check that a model which was fitted in another process predicts the same in this one.

Equal code can still act differently in two processes: a set of strings, for example, has a
different order in each. So a fit of the user's own code also returns a probe: its predictions for a
few rows.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np

from dstack.data.rows import take
from dstack.engine.warnings import collecting

_ROWS = 16


class AnswersDiffer(RuntimeError):
    """A job's process does not reproduce the predictions in another job's probe."""


class Probe(TypedDict):
    """A call of a fitted model, and what it gave where the model was fitted."""

    estimator: Any
    method: str
    X: Any
    keywords: dict[str, Any]
    columns: np.ndarray


def probe_rows(train: np.ndarray | slice, n: int) -> np.ndarray:
    """Return the positions of a few of a split's training rows, evenly spread."""
    rows = np.arange(n)[train]
    return rows[:: -(-len(rows) // _ROWS)]


def answer(estimator: Any, method: str, X: Any, keywords: Mapping[str, Any]) -> np.ndarray:
    """Return a model's output for a probe's rows, as numbers. Its warnings would be repeats."""
    # Predicting can change a model, as when it draws from its own generator, so a copy predicts. If
    # the model cannot be copied, it is used itself.
    with suppress(Exception):
        estimator = copy.deepcopy(estimator)
    with collecting():
        output = getattr(estimator, method)(take(X), **keywords)
    columns = np.hstack(output) if isinstance(output, list) and np.ndim(output[0]) == 2 else output
    columns = np.asarray(columns.toarray() if hasattr(columns, "toarray") else columns)
    if columns.dtype.kind in "OUS":
        return np.array([sum(str(label).encode()) for label in columns.ravel()], dtype=float)
    return columns.astype(float)


def agrees_here(result: Mapping[str, Any]) -> bool:
    """Whether a fit's model reproduces its probe in this process; True if it has no probe."""
    probe: Probe | None = result.get("probe")
    if probe is None:
        return True

    def here() -> np.ndarray:
        return answer(probe["estimator"], probe["method"], probe["X"], probe["keywords"])

    try:
        first = here()
        # A model that predicts at random disagrees with itself too, which proves nothing.
        return _close(probe["columns"], first) or not _close(first, here())
    except Exception:
        return False


def _close(there: np.ndarray, here: np.ndarray) -> bool:
    """Allow for the rounding of another processor or number of threads, in single precision."""
    known = there[np.isfinite(there)]
    slack = 1e-3 * np.ptp(known) if known.size else 0
    return there.shape == here.shape and np.allclose(here, there, 1e-5, slack, equal_nan=True)
