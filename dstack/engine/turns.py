"""Keep apart the fits that would draw from one process-wide random generator.

liblinear, and libsvm when it fits probabilities, seed a global generator and then release the
GIL. Two such fits on threads of one process disturb each other's draws, whatever their seeds.
"""

from __future__ import annotations

import threading
from typing import Any

from dstack.engine.parts import parts

TURN = threading.RLock()


def needs_turn(estimator: Any) -> bool:
    """Whether fitting the estimator must hold `TURN`, and keep to one thread."""
    found = list(parts(estimator))
    # A stack's own jobs take their turns, perhaps on other threads, which would wait for ever.
    if any("scheduler" in parameters for _, _, parameters in found):
        return False
    return any(_draws_globally(parameters) for _, _, parameters in found)


def _draws_globally(parameters: dict[str, Any]) -> bool:
    # Only the estimators built on liblinear have `dual`; some have other solvers too.
    liblinear = "dual" in parameters and parameters.get("solver", "liblinear") == "liblinear"
    return liblinear or parameters.get("probability") is True
