"""Describe arrays and tables by their content, as parts for `fingerprint` to digest.

A description does not depend on how a table is chunked, or on what lies under a missing value,
and it never copies more than a slab or a column.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

Parts = Iterator[Any]

SLAB_ITEMS = 1 << 14
_SLAB_BYTES = 1 << 20


class Unfingerprintable(TypeError):
    """Something that could change a fit cannot be inspected, so no fingerprint is safe."""


class Raw(NamedTuple):
    """Contiguous bytes. The parts before them determine their length."""

    buffer: Any


def describer(cls: type) -> Callable[[Any], Parts] | None:
    """Return the function that describes instances of `cls`, if they are arrays or tables."""
    if issubclass(cls, np.ndarray):
        return _array
    if issubclass(cls, np.generic):
        return _scalar
    if issubclass(cls, np.dtype):
        return _dtype
    if issubclass(cls, sparse.spmatrix | sparse.sparray):
        return _sparse
    if hasattr(cls, "__dask_graph__"):
        return _lazy
    for library, name, describe in _TABLES:
        if library in sys.modules and issubclass(cls, getattr(sys.modules[library], name)):
            return describe
    return None


def _lazy(value: Any) -> Parts:
    raise Unfingerprintable(f"the content of a lazy {type(value).__name__} is not known yet")


def _dtype(dtype: np.dtype) -> Parts:
    yield repr(dtype)


def _scalar(value: np.generic) -> Parts:
    yield np.asarray(value)


def _array(array: np.ndarray) -> Parts:
    if type(array) not in (np.ndarray, np.memmap):
        yield type(array)
        yield getattr(array, "__dict__", None)
    array = np.asarray(array)
    strides = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    by_column = array.size > 0 and len(strides) > 1 and strides[0] < strides[-1]
    yield f"{array.dtype.str} {array.dtype.names} {array.shape} {by_column}"
    if array.dtype.names:
        # The padding between fields holds whatever was in memory.
        yield from (array[name] for name in array.dtype.names)
    elif array.dtype.hasobject:
        for start in range(0, array.size, SLAB_ITEMS):
            yield array.flat[start : start + SLAB_ITEMS].tolist()
    elif array.nbytes:
        yield from _slabs(array.T if by_column else array)


def _slabs(array: np.ndarray) -> Parts:
    if array.flags.c_contiguous:
        yield Raw(array.reshape(-1).view(np.uint8))
        return
    step = max(1, _SLAB_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), step):
        yield from _slabs(np.ascontiguousarray(array[start : start + step]))


def _sparse(matrix: Any) -> Parts:
    yield from (type(matrix), matrix.shape)
    if matrix.format in ("csr", "csc", "bsr"):
        yield from (matrix.data, matrix.indices, matrix.indptr)
    else:
        entries = matrix.tocoo()
        yield entries.data
        yield getattr(entries, "coords", None) or (entries.row, entries.col)


def _pandas_frame(frame: Any) -> Parts:
    yield from (type(frame), frame.columns, frame.index, frame.attrs)
    yield [getattr(frame, name, None) for name in frame._metadata]
    for _, column in frame.items():
        yield from _pandas_values(column)


def _pandas_series(series: Any) -> Parts:
    yield from (type(series), series.name, series.index, series.attrs)
    yield from _pandas_values(series)


def _pandas_index(index: Any) -> Parts:
    yield from (list(index.names), getattr(index, "freqstr", None))
    for level in range(index.nlevels):
        yield from _pandas_values(index.get_level_values(level))


def _pandas_values(values: Any) -> Parts:
    pd, dtype = sys.modules["pandas"], values.dtype
    if isinstance(dtype, np.dtype):
        yield values.to_numpy()
    elif isinstance(dtype, pd.CategoricalDtype):
        yield from ("category", dtype.categories, dtype.ordered, values.array.codes)
    elif isinstance(dtype, pd.DatetimeTZDtype):
        yield from (str(dtype), values.to_numpy(f"datetime64[{dtype.unit}]"))
    elif isinstance(dtype, pd.ArrowDtype):
        yield from ("arrow", sys.modules["pyarrow"].array(values.array))
    else:
        missing = np.asarray(values.isna())
        yield from (type(dtype), repr(dtype), missing, np.asarray(values.array[~missing]))


def _polars_frame(frame: Any) -> Parts:
    yield from ("polars", frame.height)
    yield from frame.get_columns()


def _polars_series(series: Any) -> Parts:
    dtype = series.dtype
    yield from ("polars", series.name, str(dtype), len(series))
    if isinstance(dtype, sys.modules["polars"].Enum):
        yield dtype.categories.to_list()
    for start in range(0, len(series), SLAB_ITEMS):
        slab = series.slice(start, SLAB_ITEMS)
        stored = slab.to_physical()
        if not (dtype.is_integer() or dtype.is_float() or dtype.is_temporal()):
            yield slab.to_list()
        if stored.dtype.is_float() or (stored.dtype.is_integer() and not dtype.is_decimal()):
            yield from (stored.is_null().to_numpy(), stored.drop_nulls().to_numpy())


def _arrow_table(table: Any) -> Parts:
    yield from (type(table), table.schema.names, table.schema.metadata, table.num_rows)
    yield from table.columns


def _arrow_column(column: Any) -> Parts:
    pa = sys.modules["pyarrow"]
    kind = column.type
    yield from ("arrow", str(kind), len(column))
    for start in range(0, len(column), SLAB_ITEMS):
        slab = column.slice(start, SLAB_ITEMS)
        if isinstance(slab, pa.ChunkedArray):
            slab = slab.combine_chunks()
        if pa.types.is_dictionary(kind):
            yield from (slab.dictionary, slab.indices)
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_timestamp(kind):
            yield slab.is_null().to_numpy(zero_copy_only=False)
            yield slab.drop_null().to_numpy(zero_copy_only=False)
        else:
            yield slab.to_pylist()


_TABLES: tuple[tuple[str, str, Callable[[Any], Parts]], ...] = (
    ("pandas", "DataFrame", _pandas_frame),
    ("pandas", "Series", _pandas_series),
    ("pandas", "Index", _pandas_index),
    ("polars", "DataFrame", _polars_frame),
    ("polars", "Series", _polars_series),
    ("polars", "LazyFrame", _lazy),
    ("pyarrow", "Table", _arrow_table),
    ("pyarrow", "RecordBatch", _arrow_table),
    ("pyarrow", "Array", _arrow_column),
    ("pyarrow", "ChunkedArray", _arrow_column),
    ("pyarrow.dataset", "Dataset", _lazy),
)
