"""Check that the user's own code acts on a worker as it does in the caller.

A model that is fitted in several jobs passes through several processes. The first job records a
probe: the answers for a few rows. Each later job has to give the same answers, and so has the
caller. Lazy predictions are checked the other way round, against answers that the caller gave.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse

from dstack.cache.own_code import PROCESS, CodeDiffers, OwnCode, own_code
from dstack.data.dask_text import as_pandas_reads, missing_marker_of
from dstack.data.lazy import respond_lazily
from dstack.data.partitions import header
from dstack.data.rows import n_rows, take
from dstack.plan.probe import AnswersDiffer, Probe, agrees_here, answer, probe_rows

_MADE_UP_ROWS = 16


class Steps:
    """A pipeline's fitted first steps, as a model that can be probed."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = steps

    def transform(self, X: Any) -> Any:
        """Apply the steps."""
        for step in self.steps:
            X = step.transform(X)
        return X

    def predict(self, X: Any) -> Any:
        """Return the steps' output or, as a sparse one may be very wide, a weighted sum of it."""
        X = self.transform(X)
        return X @ np.sin(np.arange(X.shape[1])) if sparse.issparse(X) else X


def take_probe(estimator: Any, method: str, X: Any) -> Probe | None:
    """Return the model's answers for a few of the rows, or None if it cannot answer yet."""
    with suppress(Exception):
        X = take(X, probe_rows(slice(None), n_rows(X)))
        columns = answer(estimator, method, X, {})
        return Probe(estimator=estimator, method=method, X=X, keywords={}, columns=columns)
    return None


def verify(probe: Probe | None) -> None:
    """Raise `AnswersDiffer` unless this process gives the probe's answers."""
    if not agrees_here({"probe": probe}):
        raise AnswersDiffer


def describe(error: CodeDiffers | AnswersDiffer, code: OwnCode | None) -> str:
    """Say which of the user's modules a worker disagrees about, and what to do."""
    if isinstance(error, CodeDiffers):
        return (
            f"The model or its input uses {', '.join(map(repr, error.args))}, whose code or "
            "global values differ between a worker and this process. Give the workers the same "
            "file and restart them, and pass settings as parameters."
        )
    modules = ", ".join(sorted(code.modules if code else ()))
    return (
        f"The model (from {modules}) predicts differently on a worker than in this process. "
        "A common cause is code that depends on the order of a set of strings: use sorted()."
    )


def respond_checked(model: Any, method: str, X: Any, *layout: Any) -> Any:
    """Like `respond_lazily`, but a worker on which the user's code acts otherwise raises."""
    if (code := own_code(model)) is not None:
        probe = take_probe(model, method, _made_up_rows(X))
        model = SimpleNamespace(**{method: partial(_respond, model, method, code, probe)})
    return respond_lazily(model, method, X, *layout)


def _respond(model: Any, method: str, code: OwnCode, probe: Probe | None, X: Any) -> Any:
    if code.process != PROCESS:
        try:
            code.check()
            verify(probe)
        except (CodeDiffers, AnswersDiffer) as error:
            raise RuntimeError(describe(error, code)) from None
    return getattr(model, method)(X)


def _made_up_rows(X: Any) -> Any:
    """Return rows with the columns of a Dask collection, none of whose own rows may be read yet."""
    empty, rng = header(X), np.random.default_rng(0)

    def numbers(*shape: int) -> np.ndarray:
        return 10 ** rng.uniform(-1, 2, (_MADE_UP_ROWS, *shape))

    if not hasattr(empty, "iloc"):
        return numbers(*empty.shape[1:])
    from dask.dataframe.dispatch import meta_nonempty

    rows = meta_nonempty(empty).sample(_MADE_UP_ROWS, replace=True, random_state=0)
    for i, dtype in enumerate(rows.dtypes if rows.ndim == 2 else ()):
        if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
            rows.isetitem(i, numbers().astype(dtype))
    return as_pandas_reads(rows, missing_marker_of(X))
