"""Find a column, such as a patient's number, whose many values each have several related rows.

Shuffled folds then score later rows of known patients. New patients are harder, and only the user
knows which will come.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from dstack.auto.table import TypedTable
from dstack.auto.time_order import key_codes

_LEAST_VALUES = 30
_MOST_OF_ONE = 0.1  # the share of the rows that the commonest value may have
_LEAST_SHARED = 0.05  # the share of the target's variance that a value's rows must have in common
_STANDARD_ERRORS = 3.0
_MOST_ROWS = 50_000


def recurring_key(table: TypedTable, classify: bool) -> str | None:
    """Return the column of that kind whose rows have most of the target in common, if any."""
    if table.sample_y is None:
        return None
    step = -(-len(table.sample) // _MOST_ROWS)
    rows, y = table.sample[::step], pd.Series(table.sample_y[::step])
    truth = (pd.get_dummies(y) if classify else y.rank().to_frame()).to_numpy(float)
    shared = {}
    for name, codes in key_codes(rows[[c.name for c in table.columns if not c.clock]]):
        known = codes >= 0
        sizes = np.bincount(codes[known])
        numbered = rows[name].dtype != "category"
        many = len(sizes) >= _LEAST_VALUES and sizes.max() <= _MOST_OF_ONE * len(rows)
        if many and not (numbered and _are_round(rows[name].dropna().unique())):
            shared[name] = _shared_variance(codes[known], truth[known], numbered=numbered)
    best = max(shared, key=shared.__getitem__, default=None)
    return best if best is not None and shared[best] >= _LEAST_SHARED else None


def _are_round(numbers: np.ndarray) -> bool:
    """Whether numbers are uneven multiples of a unit, as prices are and identifiers are not."""
    steps = np.diff(np.sort(numbers))
    return bool(np.ptp(steps) and not (steps % 5).any())


def _shared_variance(codes: np.ndarray, truth: np.ndarray, *, numbered: bool) -> float:
    """Return the share of the variance that lies between values, or 0 if chance could explain it.

    The means of a measurement, such as age, change little from one value to the next, and those of
    an identifier jump. So for numbers only the jumps between neighbours count.
    """
    sizes = np.bincount(codes)
    means = np.column_stack([np.bincount(codes, column) for column in truth.T]) / sizes[:, None]
    if len(codes) == len(sizes) or not (total := truth.var(axis=0).sum()):
        return 0.0
    noise = ((truth - means[codes]) ** 2).sum() / (len(codes) - len(sizes))
    if numbered:
        jumps = (np.diff(means, axis=0) ** 2).sum(axis=1)
        excess = (jumps - noise * (1 / sizes[1:] + 1 / sizes[:-1])) / 2
    else:
        excess = ((means - truth.mean(axis=0)) ** 2).sum(axis=1) - noise / sizes
    clear = excess.mean() > _STANDARD_ERRORS * excess.std() / np.sqrt(len(excess))
    return float(excess.mean() / total) if clear else 0.0
