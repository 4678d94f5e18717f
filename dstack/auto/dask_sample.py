"""What typing needs of a Dask table: some rows of every partition, and the labels of all rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from dstack.data.cells import as_text
from dstack.data.columns import MAX_CATEGORIES
from dstack.data.partitions import header, is_lazy

SAMPLE_CELLS = 4_000_000


def labelled_sample(frame: Any, y: Any) -> tuple[pd.DataFrame, Any, int]:
    """Return some rows, their target if it can be had, and the number of all the rows."""
    import dask
    import dask.dataframe as dd

    paired = isinstance(y, dd.Series) and y.npartitions == frame.npartitions
    samples = [sample_of(rows, len(frame.columns)) for rows in ([frame, y] if paired else [frame])]
    sizes, cells, *targets = dask.compute(frame.map_partitions(len), *samples)
    target = next((t for t in targets if t.index.equals(cells.index)), None)
    if target is None:
        target = _at_sample(y, list(sizes), _rows_of_each(frame, len(frame.columns)))
    if target is not None and pd.isna(target).any():
        target = None
    return cells, target, sum(sizes)


def sample_of(frame: Any, width: int | None = None) -> Any:
    """Return, lazily, some rows from every partition of a Dask DataFrame or Series.

    Collections with the same partitions and the same `width`, in columns, give the same rows.
    """
    each = _rows_of_each(frame, width or len(frame.columns))
    return frame.map_partitions(_some_rows, each, meta=header(frame))


def _rows_of_each(frame: Any, width: int) -> int:
    return int(max(1, SAMPLE_CELLS // width // frame.npartitions))


def _some_rows(part: Any, most: int) -> Any:
    return part.iloc[_some_positions(len(part), most)]


def _some_positions(n: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(n, min(most, n), replace=False))


def _at_sample(y: Any, sizes: list[int], most: int) -> np.ndarray | None:
    """Return y at the rows that were sampled from partitions of these sizes, if it has as many."""
    if not is_lazy(y):
        y = np.asarray(y)
    else:
        y = y.to_dask_array() if hasattr(y, "to_dask_array") else y.copy()
        y = y.compute_chunk_sizes() if np.isnan(y.size) else y
    if y.shape not in ((sum(sizes),), (sum(sizes), 1)):
        return None
    starts = np.cumsum([0, *sizes])
    positions = [start + _some_positions(n, most) for start, n in zip(starts, sizes, strict=False)]
    return np.asarray(y[np.concatenate(positions)]).ravel()


def counts_of_labels(whole: Any, names: list[str]) -> dict[str, pd.Series]:
    """Count the labels of some columns in every partition, since a sample can miss a rare one."""
    import dask

    if not names:
        return {}
    parts = [dask.delayed(_label_counts)(part) for part in whole[names].to_delayed()]
    while len(parts) > 1:
        parts = [dask.delayed(_added)(parts[i : i + 16]) for i in range(0, len(parts), 16)]
    return dict(parts[0].compute())


def _label_counts(part: pd.DataFrame) -> dict[str, pd.Series]:
    return _added([{name: as_text(cells).value_counts() for name, cells in part.items()}])


def _added(parts: list[dict[str, pd.Series]]) -> dict[str, pd.Series]:
    """Add up the counts of each column's labels. Only the commonest are kept, to bound memory."""
    return {
        name: pd.concat([part[name] for part in parts])
        .groupby(level=0)
        .sum()
        .nlargest(2 * MAX_CATEGORIES)
        for name in parts[0]
    }
