"""Run a pipeline's fixed steps once, on all the rows, for all its splits.

A fixed step learns nothing and treats each row alone, as a frozen encoder does. So a fold's rows
after the step are the same whether they are taken before it or after it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import config_context

from dstack.data.frames import as_pandas
from dstack.data.rows import indexable, is_frame, n_rows, take
from dstack.engine.warnings import collecting
from dstack.models.parts import fresh
from dstack.models.row_wise import FixedStep
from dstack.models.threads import capped
from dstack.plan.fit import AllRows, Target
from dstack.plan.probe import probe_rows


def run_fixed_step(step: Any, place: int, token: str, source: Any, target: Target) -> AllRows:
    """Apply the step at `place` in a pipeline to X, or to the `AllRows` of the steps before it.

    A frozen step may hold any code. So a few rows are also transformed apart from the others. If
    they then come out differently, the rows are returned as they came, and each fit runs the step.
    """
    before = source if place else AllRows(source, [])
    if len(before.steps) < place:
        return before
    with config_context(**target.config), capped(fitted := fresh(step)):
        output = _transformed(fitted, take(before.X))
        if not (isinstance(step, FixedStep) or _treats_rows_alone(step, before.X, output)):
            return before
    return replace(before, X=indexable(output), steps=[*before.steps, (token, fitted)])


def _transformed(step: Any, X: Any) -> Any:
    if hasattr(step, "fit_transform"):
        return step.fit_transform(X, None)
    return step.fit(X, None).transform(X)


def _treats_rows_alone(step: Any, X: Any, output: Any) -> bool:
    """Whether a few rows, by themselves, give what they gave among all the rows."""
    rows = probe_rows(slice(None), n_rows(X))[::2]
    try:
        with collecting():
            alone = _transformed(fresh(step), take(X, rows))
        alike = type(alone) is type(output) and n_rows(output) == n_rows(X)
        return alike and _same(indexable(alone), take(indexable(output), rows))
    except Exception:  # The step needs more rows than these, or its output has no rows to take.
        return False


def _same(a: Any, b: Any) -> bool:
    """Whether two tables are equal, up to the rounding of a network in batches of another size."""
    if np.shape(a) != np.shape(b):
        return False
    if is_frame(a):
        a, b = as_pandas(a), as_pandas(b)
        if not a.dtypes.equals(b.dtypes):
            return False
        return all(_same(a.iloc[:, i], b.iloc[:, i]) for i in range(a.shape[1]))
    if sparse.issparse(a):
        used = np.union1d(a.nonzero()[1], b.nonzero()[1])
        a, b = a[:, used].toarray(), b[:, used].toarray()
    a, b = np.asarray(a), np.asarray(b)
    same = pd.isna(a) & pd.isna(b)
    if a.dtype.kind == "f":
        spread = np.ptp(np.nan_to_num(b, posinf=0, neginf=0), axis=0)
        same |= np.abs(a - b) <= 1e-4 * spread + 4 * np.spacing(np.abs(b))
    return a.dtype.kind == b.dtype.kind and bool(np.all(a[~same] == b[~same]))
