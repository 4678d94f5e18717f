"""Join the models' columns into what level 2 sees, and name them as scikit-learn does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from dstack.data.rows import Rows, column_names, indexable, prepend_columns, take


def join(
    blocks: Mapping[str, np.ndarray], X: Any, rows: Rows = None, *, passthrough: bool, owner: str
) -> Any:
    """Return each named model's columns, and with `passthrough` those `rows` of X beside them."""
    matrix = np.hstack(list(blocks.values()))
    if not passthrough:
        return matrix
    names = meta_names(owner, list(blocks), [block.shape[1] for block in blocks.values()])
    return prepend_columns(X if rows is None else take(indexable(X), rows), matrix, names)


def in_fitted_order(stack: Any, X: Any) -> Any:
    """Return a frame with the columns that the stack was fitted on in their order, if it has them.

    Any other X is returned itself.
    """
    known, given = getattr(stack, "feature_names_in_", None), column_names(X)
    if known is None or given is None or np.array_equal(known, given):
        return X
    return nw.from_native(X).select(*known).to_native() if sorted(known) == sorted(given) else X


def meta_names(owner: str, models: Sequence[str], widths: Sequence[int]) -> list[str]:
    """Return a name for each of each model's columns. `owner` is the name of the stack's class."""
    prefix = owner.lower()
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
