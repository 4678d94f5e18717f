"""Make a user's estimator ready to be fitted inside a stack."""

from __future__ import annotations

from typing import Any

import numpy as np

from dstack.data.labels import Classes
from dstack.models.cloning import fresh
from dstack.models.relabel import relabel
from dstack.models.seeds import seed


def prepare_model(estimator: Any, name: str, classes: Classes, random_state: int | None) -> Any:
    """Return an unfitted copy that is seeded, and whose parameters name classes by their codes."""
    estimator = fresh(estimator)
    seed(estimator, random_state, name)
    if isinstance(classes, np.ndarray) and classes.tolist() != list(range(len(classes))):
        relabel(estimator, classes)
    return estimator
