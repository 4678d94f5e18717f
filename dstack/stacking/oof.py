"""Gather the folds' predictions into the out-of-fold (OOF) matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dstack.models.columns import Kind
from dstack.plan.fit import Model
from dstack.plan.folds import Split, held_out
from dstack.stacking.level1 import Level1


def assemble(
    level1: Level1, models: Sequence[Model], splits: Sequence[Split], n: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each model's columns of the matrix, and the rows that have been held out."""
    tests = {split: split.test for split in splits if split.test is not None}
    blocks = {}
    for model in models:
        parts: list[Any] = [level1.results[model, split]["columns"] for split in tests]
        blocks[model.name] = gather(list(tests.values()), parts, model.kind, n)
    return blocks, held_out(list(tests.values()), n)


def gather(
    tests: Sequence[np.ndarray | slice], blocks: Sequence[np.ndarray], kind: Kind, n: int
) -> np.ndarray:
    """Return one model's columns for all `n` rows, with NaN where a row was never held out.

    A row held out several times gets the mean, or for labels the most frequent (the least, of
    equally frequent ones).
    """
    if len(widths := {block.shape[1] for block in blocks}) > 1:
        raise ValueError(f"The folds gave different numbers of columns: {sorted(widths)}.")
    rows = np.concatenate([np.arange(n)[t] if isinstance(t, slice) else t for t in tests])
    values = np.concatenate(blocks)
    counts = np.bincount(rows, minlength=n)
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(float)
    columns = np.full((n, values.shape[1]), np.nan, dtype=dtype)
    if counts.max() == 1:
        columns[rows] = values
        return columns
    held = counts > 0
    for j, column in enumerate(values.T):
        if kind == "label":
            labels, codes = np.unique(column, return_inverse=True)
            votes = np.bincount(rows * len(labels) + codes, minlength=n * len(labels))
            columns[held, j] = labels[votes.reshape(n, -1).argmax(axis=1)[held]]
        else:
            columns[held, j] = np.bincount(rows, column, minlength=n)[held] / counts[held]
    return columns
