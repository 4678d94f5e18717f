"""A table with its target and metadata, which are sampled and sorted together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import PredefinedSplit

from dstack.auto.table import TypedTable
from dstack.data.lazy import gather_labels
from dstack.data.partitions import is_lazy
from dstack.data.rows import indexable, n_rows, take
from dstack.models.seeds import derive
from dstack.plan.folds import is_count, within
from dstack.stacking.fit import input_checks
from dstack.stacking.fit.usefulness import LEAST_OF_A_CLASS


class Sample:
    """The rows that AutoStack learns from: all of them, until a budget limits them."""

    def __init__(self, X: Any, given: dict[str, Any], cv: Any, seed: int, classify: bool) -> None:
        self.X, self.cv, self.seed, self.classify = X, cv, seed, classify
        self.given = {name: value for name, value in given.items() if value is not None}
        """The target as "y", and the metadata."""
        self.positions: np.ndarray | None = None
        """Where each row was in the user's table, if any was moved or left out."""
        self.total = 0
        """The number of rows before the first sample was taken."""
        if not is_lazy(self._frame):
            self.given = gather_labels(self._frame, self.given)

    @property
    def _frame(self) -> Any:
        return self.X.X if isinstance(self.X, TypedTable) else self.X

    def limit(self, most: int) -> None:
        """Keep about `most` random rows in their order.

        A rare class keeps more than its share, and weights then give it its true share again.
        """
        if is_lazy(self._frame) or "y" not in self.given:
            return
        if (n := n_rows(indexable(self._frame))) <= most:
            return
        self._check()
        codes = np.zeros(n, dtype=np.intp)
        if self.classify:
            codes = pd.factorize(np.ravel(self.given["y"]), use_na_sentinel=False)[0]
        sizes = np.bincount(codes)
        chance = np.clip(2 * LEAST_OF_A_CLASS / sizes, most / n, 1)
        # The plain seed could be the very one that drew, sorted or split the user's rows.
        rng = np.random.default_rng(derive(self.seed, "sample"))
        kept = np.flatnonzero(rng.random(n) < chance[codes])
        self.total = self.total or n
        self.take(kept)
        if np.ptp(chance):
            stands_for = sizes / np.maximum(1, np.bincount(codes[kept], minlength=len(sizes)))
            weight = self.given.get("sample_weight", 1.0)
            self.given["sample_weight"] = weight * stands_for[codes[kept]]

    def take(self, rows: np.ndarray) -> None:
        """Keep the rows at these positions, in this order."""
        self._check()
        n = n_rows(frame := indexable(self._frame))
        if isinstance(self.cv, PredefinedSplit):
            self.cv = self.cv.split()
        if not (is_count(self.cv) or hasattr(self.cv, "split")):
            self.cv = within([(np.arange(n)[a], np.arange(n)[b]) for a, b in self.cv], rows, n)
        frame = take(frame, rows)
        self.given = {name: take(indexable(value), rows) for name, value in self.given.items()}
        self.positions = rows if self.positions is None else self.positions[rows]
        if isinstance(self.X, TypedTable):
            y = np.ravel(self.given["y"])
            frame = replace(self.X, X=frame, rows=len(rows), sample=frame, sample_y=y)
        self.X = frame

    def metadata(self) -> dict[str, Any]:
        """Return the metadata, with weights of mean 1, which the models' penalties are set for."""
        metadata = {name: value for name, value in self.given.items() if name != "y"}
        if (weight := metadata.get("sample_weight")) is None:
            return metadata
        if is_lazy(weight):
            return metadata | {"sample_weight": weight / float(weight.mean().compute())}
        weight = input_checks.check_weights(weight, self.X.rows)
        assert weight is not None
        return metadata | {"sample_weight": weight / (weight.mean() or 1.0)}

    def _check(self) -> None:
        """Refuse labels of the wrong length, which taking rows from them would hide."""
        frame = indexable(self._frame)
        if "sample_weight" in self.given:
            weight = self.given["sample_weight"]
            self.given["sample_weight"] = input_checks.check_weights(weight, n_rows(frame))
        input_checks.check_lengths(frame, **self.given)
