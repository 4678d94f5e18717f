"""What a fitted stack takes into production: its intervals, a slim copy, a scikit-learn one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.utils import Bunch

from dstack.data.partitions import is_lazy
from dstack.partitioned.callers_code import respond_checked
from dstack.scoring.intervals import Intervals
from dstack.stacking.inspection import Inspection
from dstack.stacking.lazy import PER_ROW_ATTRIBUTES, copy_for_workers
from dstack.stacking.parameters import is_stack


class Shipping(Inspection):
    """The methods that make something smaller of a fitted stack."""

    _no_intervals: str | None = None
    """In a slim stack, why the stack that it was made from had no intervals."""

    def slim(self) -> Self:
        """Return a copy that only predicts, and does not grow with the training rows.

        It holds no target, no out-of-fold predictions and no model without weight, and keeps the
        schema, the threshold and the intervals. The fitted models are shared with this stack.
        """
        self._check_fitted()
        with suppress(Exception):  # Level 2 need not give numbers.
            _ = self.contributions_
        reason = None
        try:
            _ = self._intervals if self._classes is None else None
        except Exception as error:  # A stack without intervals is still worth shipping.
            reason = str(error)
        twin = self._slimmed()
        twin._no_intervals = reason
        return twin

    def to_sklearn(self) -> Any:
        """Return a fitted estimator that predicts the same, with nothing of dstack in it.

        It has no schema and no intervals.

        Raises
        ------
        ValueError
            Naming the part that scikit-learn's classes cannot express.
        """
        from dstack.stacking.export import to_sklearn

        self._check_fitted()
        widths, names = self._level2_widths, self._model_names
        models = dict(zip(names, self.estimators_, strict=True))
        methods = dict(zip(names, self.stack_method_, strict=True))
        return to_sklearn(
            {name: models.get(name) for name in widths},
            [methods.get(name, "") for name in widths],
            list(widths.values()),
            self.final_estimator_,
            classes=self._classes,
            final_seen=self._final_seen,
            passthrough=self.passthrough,
            threshold=getattr(self, "threshold_", None),
            feature_names=getattr(self, "feature_names_in_", None),
        )

    def _slimmed(self) -> Self:
        twin, used = copy.copy(self), self._used
        state, kept = twin.__dict__, [self._model_names.index(name) for name in used]
        for name in PER_ROW_ATTRIBUTES:
            state.pop(name, None)
        for name in ("estimators_", "stack_method_", "_model_names", "_n_feature_outs"):
            state[name] = [state[name][i] for i in kept]
        for name in state.keys() & {"weights_", "contributions_"}:
            state[name] = {model: state[name][model] for model in used}
        twin.estimators_ = [_slim(model) for model in twin.estimators_]
        models = dict(zip(used, twin.estimators_, strict=True))
        state.update(
            named_estimators_=Bunch(**{n: models.get(n, "drop") for n in self.named_estimators_}),
            # With cv="prefit", the parameter holds the fitted models.
            estimators=[(n, model if n in used else "drop") for n, model in self.estimators],
            final_estimator_=_slim(self.final_estimator_),
            _all_widths=self._level2_widths,
            # Splits, and some splitters, list the rows.
            cv=self.cv if isinstance(self.cv, int | str) else None,
            memory=None,
            fits_=[],
            errors_={},
        )
        if is_stack(state.get("final_estimator")):
            twin.final_estimator = twin.final_estimator_
        return twin

    @cached_property
    def _intervals(self) -> Intervals:
        if self._no_intervals is not None:
            raise ValueError(self._no_intervals)
        self._check_held_out("predict_interval", allow_prefit=True)
        if self._target_shape:
            raise ValueError(
                f"predict_interval is for one target, and this stack has {self._target_shape[0]}. "
                "Fit a stack for each."
            )
        predicted, held = self._cross_fitted[:, 0], self._held_out
        columns, weight = self._compared(self._oof_blocks()), held["sample_weight"]
        rows = np.isfinite(predicted + columns.sum(axis=1) + held["y"])
        rows &= True if weight is None else weight > 0
        if not rows.any():
            raise ValueError("predict_interval needs more held-out rows than this stack has.")
        weight = None if weight is None else weight[rows]
        return Intervals(predicted[rows], columns[rows], held["y"][rows], weight)

    def _predict_interval(self, X: Any, level: float) -> Any:
        self._intervals.check_level(level)
        if is_lazy(X):
            twin = copy_for_workers(self)
            return respond_checked(_AtLevel(twin, level), "ends", X, float, ["low", "high"])
        blocks, X = self._level1(X, self._used)
        predicted = np.ravel(self.final_estimator_.predict(self._join(blocks, X)))
        return self._intervals.around(predicted, self._compared(blocks), level)

    def _compared(self, blocks: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the columns whose disagreement widens an interval: those of the models in use."""
        return np.hstack([blocks[name] for name in self._used])


class _AtLevel:
    """Gives a partition's intervals."""

    def __init__(self, stack: Shipping, level: float) -> None:
        self.stack, self.level = stack, level

    def ends(self, X: Any) -> np.ndarray:
        return self.stack._predict_interval(X, self.level)


def _slim(model: Any) -> Any:
    return model._slimmed() if is_stack(model) else model
