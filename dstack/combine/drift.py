"""Keep "auto" from choosing by luck where the rows drift.

With unshuffled folds of a table in time order, the errors of a fold share that period's offset.
The choice then rests on a handful of periods rather than on thousands of rows. A flexible
candidate wins by a percent on those, and loses several on the next period.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc, stdtrit

_IN_ORDER = 0.5  # the share of the variance of the rows' positions that lies between the folds
_CHANCE = 1e-3  # the chance of mistaking exchangeable rows for drifting ones
_LEAST_GAIN = 0.02


def drifts(tests: Sequence[np.ndarray], errors: Sequence[np.ndarray]) -> bool:
    """Whether the folds are stretches of rows, whose mean errors differ by more than chance."""
    k, n = len(tests), sum(map(len, tests))
    if not 1 < k < n or _share_between(tests) < _IN_ORDER:
        return False
    share = min(_share_between(errors), 1 - 1e-12)
    # The F test of a one-way analysis of variance. A fold is predicted from the others, whose
    # chance offset is the opposite of its own, so the means lie k / (k - 1) times further apart.
    ratio = share / (1 - share) * (n - k) / (k - 1) * ((k - 1) / k) ** 2
    return bool(fdtrc(k - 1, n - k, ratio) < _CHANCE)


def surely_better(losses: np.ndarray, default: np.ndarray) -> bool:
    """Whether, with 95% confidence and a fold as one observation, the loss is clearly lower."""
    if not (np.isfinite(losses).all() and np.isfinite(default).all()):
        return bool(np.isfinite(losses).all())
    gains = (default - losses) / np.maximum(np.abs(default), np.finfo(float).tiny)
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() - stdtrit(len(gains) - 1, 0.95) * error > _LEAST_GAIN)


def _share_between(groups: Sequence[np.ndarray]) -> float:
    """Return the share of the values' variance that the groups' means explain."""
    total = np.concatenate(groups).var()
    means = np.repeat([group.mean() for group in groups], [len(group) for group in groups])
    return float(means.var() / total) if total else 0.0
