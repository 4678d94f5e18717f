"""Name each fit by everything that its result depends on.

Users' caches hold these keys, so what goes into the key of an existing kind of fit never changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dstack.cache.fingerprint import fingerprint
from dstack.models.seeds import is_seeded

_COSMETIC = ("display", "print_changed_only")


def data_key(X: Any, y: Any, classes: Any, config: Mapping[str, Any]) -> str:
    """Return the key of the rows, the target and scikit-learn's configuration."""
    return fingerprint(X, y, classes, {k: v for k, v in config.items() if k not in _COSMETIC})


def model_key(data: str, name: str, estimator: Any, metadata: Mapping[str, str]) -> str:
    """Return the key of a model on some data. `metadata` has the fingerprint of each keyword."""
    # Twins with no seed are two draws, and must stay two.
    return fingerprint(data, estimator, dict(metadata), None if is_seeded(estimator) else name)


def split_key(*sides: Any) -> str:
    """Return the key of a split's training rows, test rows, and whatever else tells it apart."""
    return fingerprint(["all" if isinstance(side, slice) else side for side in sides])


def fit_key(model: str, split: str, method: str | None) -> str:
    """Return the key of one fit. `method` is None where the split predicts nothing."""
    return fingerprint(model, split, method)
