"""How much each base model moves a stack's answer, whatever its level 2 is."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np


def contributions(
    respond: Callable[[dict[str, np.ndarray]], np.ndarray],
    blocks: Mapping[str, np.ndarray],
    weight: np.ndarray | None,
) -> dict[str, float]:
    """Return each model's share of the change in `respond(blocks)` as its rows are shuffled.

    The shares sum to 1, unless no model moves the answer at all.
    """
    usual = np.asarray(respond(dict(blocks)), dtype=float)
    shuffled = np.random.default_rng(0).permutation(len(usual))
    changes = {}
    for name, block in blocks.items():
        change = np.abs(respond({**blocks, name: block[shuffled]}) - usual)
        changes[name] = np.average(change.reshape(len(usual), -1).sum(axis=1), weights=weight)
    total = sum(changes.values()) or 1.0
    return {name: float(change / total) for name, change in changes.items()}
