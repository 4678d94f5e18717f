"""Give models the text of a Dask DataFrame as pandas would have read it.

Dask turns text into its `string` type, whose missing values are `pd.NA`. scikit-learn's encoders
refuse those. Before pandas 3, pandas marks missing text with NaN in a CSV file and with None in a
Parquet file. Encoders treat the two as different categories, so the source's own marker is used.
"""

from __future__ import annotations

from typing import Any

import numpy as np

KEEP = "keep"
"""Used in place of a marker: leave Dask's `string` columns as they are."""


def missing_marker_of(X: Any) -> Any:
    """Return None or NaN, whichever pandas would use for missing text in the source of X."""
    if not hasattr(X, "expr") or hasattr(X, "chunks"):
        return KEEP
    # Dask has no public way to ask where a DataFrame comes from.
    from dask.dataframe.dask_expr.io import FromPandas, ReadParquet

    for source in X.expr.find_operations((FromPandas, ReadParquet)):
        if isinstance(source, ReadParquet):
            return None
        for column in _columns(source.operand("frame").iloc[:]):
            if column.dtype == object and (missing := column.isna()).any():
                return None if column.iloc[missing.argmax()] is None else np.nan
    return np.nan


def as_pandas_reads(X: Any, marker: Any) -> Any:
    """Return a partition with its text in pandas' default type, and `marker` for missing text."""
    if isinstance(marker, str) or not (positions := _text_columns(X)):
        return X
    if X.ndim == 1:
        return _converted(X, marker)
    X = X.copy(deep=False)
    for i in positions:
        X.isetitem(i, _converted(X.iloc[:, i], marker))
    return X


def has_pandas_na(X: Any) -> bool:
    """Whether a partition has a `pd.NA` in its text."""
    return any(_columns(X)[i].hasnans for i in _text_columns(X))


def _columns(X: Any) -> list[Any]:
    return [X] if X.ndim == 1 else [column for _, column in X.items()]


def _text_columns(X: Any) -> list[int]:
    """Return the positions of the columns that hold Dask's strings, as values or as categories."""
    if not hasattr(X, "iloc"):
        return []
    import pandas as pd

    types = [X.dtype] if X.ndim == 1 else X.dtypes.tolist()
    types = [t.categories.dtype if isinstance(t, pd.CategoricalDtype) else t for t in types]
    return [i for i, t in enumerate(types) if isinstance(t, pd.StringDtype) and t.na_value is pd.NA]


def _converted(column: Any, marker: Any) -> Any:
    import pandas as pd

    default = pd.Index([""]).dtype
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = column.cat.categories.astype(default)
        values = pd.Categorical.from_codes(column.cat.codes, labels, column.cat.ordered)
        return pd.Series(values, column.index, name=column.name)
    return pd.Series(column.to_numpy(object, na_value=marker), column.index, default, column.name)
