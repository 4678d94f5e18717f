"""Apply a fitted model to a Dask collection, lazily, and score it on one."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import is_classifier

from dstack.data.dask_text import as_pandas_reads, missing_marker_of
from dstack.data.indexes import check_order, digest_index
from dstack.data.labels import Classes
from dstack.data.partitions import by_rows, header, is_lazy
from dstack.data.rows import n_rows


def gather_labels(X: Any, labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return y, groups and the like with the Dask ones computed, to go with an X in memory.

    A Dask one is refused if it has the index of X, or of another, in a different order.
    """
    found = _computed({"X": X, **labels})
    return {name: found[name] for name in labels}


def score_model(model: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Return the accuracy of a classifier, or the R² of a regressor. Any input may be Dask's."""
    from sklearn.metrics import accuracy_score, r2_score

    predicted = model.predict(X)
    # Lazy predictions have the index of X, so X itself need not be loaded here.
    found = _computed({"X": predicted if is_lazy(X) else X, "y": y, "sample_weight": sample_weight})
    predicted = np.asarray(found["X"]) if is_lazy(X) else predicted
    metric = accuracy_score if is_classifier(model) else r2_score
    y = np.asarray(found["y"]) if is_lazy(y) else y
    return metric(y, predicted, sample_weight=found["sample_weight"])


def _computed(values: dict[str, Any]) -> dict[str, Any]:
    lazy = {name: value for name, value in values.items() if is_lazy(value)}
    if not lazy:
        return values
    import dask

    values = values | dict(zip(lazy, dask.compute(*lazy.values()), strict=True))
    check_order({name: digest_index(value) for name, value in values.items()}, lazy)
    return values


def layout_of(
    method: str, classes: Classes, target_shape: tuple[int, ...]
) -> tuple[Any, list[str] | str]:
    """Return the type and the column names of what a method of a classifier or regressor gives."""
    prefix = {"predict": "prediction", "predict_proba": "proba"}.get(method, "margin")
    labels = classes[0] if isinstance(classes, list) else classes
    dtype = labels.dtype if method == "predict" and labels is not None else float
    if target_shape:
        return dtype, [f"{prefix}_{i}" for i in range(target_shape[0])]
    if labels is None or method == "predict" or (prefix == "margin" and len(labels) == 2):
        return dtype, prefix
    return dtype, [f"{prefix}_{label}" for label in labels]


def respond_lazily(
    model: Any, method: str, X: Any, dtype: Any, columns: Sequence[str] | str
) -> Any:
    """Return `model.method(X)` as a collection with the partitions, and the index, of X.

    `columns` names the columns of the output; a single name stands for a vector. A `dtype` of
    None takes the types of the columns that X has too from X, and floats for the others.
    """
    import dask

    X = by_rows("X", X)
    # As a task of its own the model goes to each worker once, and not with every partition.
    shared = dask.delayed(model, name=f"model-{uuid.uuid4().hex}", traverse=False)
    shape = () if isinstance(columns, str) else (len(columns),)
    if not hasattr(X, "chunks"):
        empty = _empty_frame(header(X), dtype, columns)
        return X.map_partitions(
            _on_frame, shared, _Call(method, empty, missing_marker_of(X)), meta=empty
        )
    import dask.array as da

    empty = np.empty((0, *shape), dtype or np.result_type(X.dtype, float))
    return da.blockwise(
        *(_on_array, "iZ"[: empty.ndim], X, "iabcdefg"[: X.ndim], shared, None),
        *(_Call(method, empty), None),
        new_axes=dict(zip("Z", shape, strict=False)),
        concatenate=True,
        meta=empty,
    )


class _Call:
    """What to do with each partition, in a form that Dask does not mistake for data."""

    def __init__(self, method: str, empty: Any, marker: Any = None) -> None:
        self.method, self.empty, self.marker = method, empty, marker
        # scikit-learn's configuration is per thread, so the caller's must be sent along.
        self.config = get_config()

    def output(self, model: Any, X: Any) -> Any:
        with config_context(**self.config):
            return getattr(model, self.method)(X)


def _empty_frame(X: Any, dtype: Any, columns: Sequence[str] | str) -> Any:
    import pandas as pd

    if dtype is not None and np.dtype(dtype).kind in "OU":
        dtype = "string"
    if isinstance(columns, str):
        return pd.Series(index=X.index, dtype=dtype, name=columns)
    own = dict(X.dtypes) if X.ndim == 2 else {}
    types = {name: own.get(name, float) if dtype is None else dtype for name in columns}
    return pd.DataFrame({name: pd.Series(index=X.index, dtype=types[name]) for name in columns})


def _on_array(X: Any, model: Any, call: _Call) -> np.ndarray:
    if not n_rows(X):
        return call.empty
    output = call.output(model, X)
    output = np.asarray(output.toarray() if hasattr(output, "toarray") else output)
    return output.astype(call.empty.dtype, copy=False).reshape(n_rows(X), *call.empty.shape[1:])


def _on_frame(X: Any, model: Any, call: _Call) -> Any:
    import pandas as pd

    empty = call.empty
    if not len(X):
        return empty
    output = call.output(model, as_pandas_reads(X, call.marker))
    if empty.ndim == 1:
        return pd.Series(np.ravel(output), index=X.index, name=empty.name).astype(empty.dtype)
    frame = pd.DataFrame(output).set_axis(empty.columns, axis=1).set_axis(X.index)
    types = {k: v for k, v in empty.dtypes.items() if not isinstance(v, pd.CategoricalDtype)}
    return frame.astype(types)
