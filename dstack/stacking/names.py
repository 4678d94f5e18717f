"""Name the meta-features, as scikit-learn's stacks do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def meta_names(stack: Any, models: Sequence[str], widths: Sequence[int]) -> list[str]:
    """Return a name for each of each model's columns."""
    prefix = type(stack).__name__.lower()
    return [
        f"{prefix}_{model}{i if width > 1 else ''}"
        for model, width in zip(models, widths, strict=True)
        for i in range(width)
    ]


def check_input_features(stack: Any, given: Any) -> list[str]:
    """Return the names of the input columns: those given, those seen in `fit`, or x0, x1, ..."""
    known, count = getattr(stack, "feature_names_in_", None), getattr(stack, "n_features_in_", None)
    if given is None:
        return [f"x{i}" for i in range(count or 0)] if known is None else list(known)
    if known is not None and not np.array_equal(known, np.asarray(given, dtype=object)):
        raise ValueError("input_features is not equal to feature_names_in_")
    if count is not None and len(given) != count:
        raise ValueError(
            f"input_features should have length equal to number of features ({count}), "
            f"got {len(given)}"
        )
    return list(given)
