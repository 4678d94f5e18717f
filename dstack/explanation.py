"""Explain a model's predictions by each column's share of each of them.

The `shap` library does the arithmetic, but takes only a matrix of numbers. So it is given, for each
column, the position of the row to explain, and hides a column by writing `_HIDDEN` there. The
function that it calls looks the values up, and puts a background row's values in the hidden places.

shap reveals the columns one by one in a random order, and hides them again in the same order. That
is exact where no more than two columns interact. Each background row is a separate output, with its
own shuffle of the columns, so that many orders are averaged for the cost of one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted
from tqdm import trange

from dstack.data.background import has_figures, typical_rows
from dstack.data.frames import as_pandas
from dstack.data.libraries import require
from dstack.data.messages import DataError, some
from dstack.data.partitions import is_lazy
from dstack.data.rows import is_frame
from dstack.data.schema import Schema

if TYPE_CHECKING:
    import shap

TYPICAL_ROWS, MAX_BACKGROUND_ROWS = 24, 100
_HIDDEN = -1
_BATCH_CELLS = 2_000_000
_PREDICTIONS = 500  # for each row: with fewer than this, more orders are tried
_PROGRESS: dict[str, Any] = {"delay": 3, "mininterval": 1}


def explain(model: Any, X: Any, *, background: Any = None) -> shap.Explanation:
    """Return each column's share of each row's prediction.

    The shares are Shapley values. Each says how far a column's value moves the
    prediction away from the mean prediction for some typical rows, called the background.
    That mean and a row's shares add up to the row's prediction. This function needs
    the `shap` extra.

    Parameters
    ----------
    model : estimator
        A fitted stack, which may be slim or loaded from a file, or any other fitted
        estimator.
    X : data frame, array-like, dict or list of dicts
        The rows to explain, as `predict` takes them. They must be in memory.
    background : data frame or array-like, default=None
        The rows to compare with, of which up to 100 are used. None makes up 24 rows from
        the statistics that a stack keeps of each training column: its deciles, its common
        labels and how often it is missing. In those rows the columns are independent, and
        free text is empty.

        A model without such statistics needs `background`. That is a stack of your own
        models that was fitted on an array, on Dask input or on free text; a model that is
        not a stack; or a file from dstack 0.1.0.

    Returns
    -------
    shap.Explanation
        The object that shap's plots take.

        - `values` has the shares, in the target's units, with the shape (n_samples,
          n_features). A classifier has a third axis for the probability of each class, in
          the order of `classes_`.
        - `base_values` has the mean prediction for the background.
        - `data` has the rows' own values.

    See Also
    --------
    StackingClassifier.predictions : What each base model predicts for a row.

    Notes
    -----
    A text or a date is one column with one share. A column that AutoStack left out
    has a share of 0. A row's explanation does not depend on the other rows in X.

    A share says what the model did, not what would happen if you changed the value
    in the real world. Two columns with the same information split their share
    according to how the model happens to use them.

    The values are exact for the background if no more than two columns interact. Otherwise
    they are a mean over one order of the columns for each background row. Each explained
    row costs about 2 * columns * background rows predictions, so a model with `refit=True`
    is explained several times faster. The first call also waits a few seconds for shap to
    compile.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from dstack import AutoStackRegressor, explain
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> X = X[["age", "bmi", "bp"]]
    >>> stack = AutoStackRegressor(models=["linear"], n_jobs=1).fit(X, y)
    >>> reasons = explain(stack, X[:1])
    >>> reasons.feature_names[abs(reasons.values[0]).argmax()]
    'bmi'
    >>> total = reasons.base_values[0] + reasons.values[0].sum()
    >>> bool(abs(total - stack.predict(X[:1])[0]) < 0.001)
    True
    """
    require("shap", "dstack.explain")
    check_is_fitted(model)
    if is_lazy(X) or is_lazy(background):
        raise DataError("explain takes rows that are in memory. Pass some, such as X.head(30).")
    schema: Schema | None = getattr(model, "schema_", None)
    rows, shown = _model_input(schema, X), _as_given(schema, X)
    if not len(rows):
        raise DataError("X has no rows to explain.")
    others = _background(schema, background, rows)
    method = next(m for m in ("predict_proba", "decision_function", "predict") if hasattr(model, m))

    def respond(table: pd.DataFrame) -> np.ndarray:
        return np.asarray(getattr(model, method)(_like(X, table, schema)), dtype=float)

    shares, base = _shares(respond, rows, others)
    import shap

    # A column that the model left out has no share.
    values = np.zeros((len(rows), shown.shape[1], *shares.shape[2:]))
    values[:, shown.columns.get_indexer(rows.columns)] = shares
    classes: Any = getattr(model, "classes_", [None])
    per_class = values.ndim == 3 and np.isscalar(classes[0])  # Multilabel targets have a list.
    numeric = all(dtype.kind in "iuf" for dtype in shown.dtypes)
    return shap.Explanation(
        values,
        base,
        shown.to_numpy(float if numeric else object, na_value=np.nan),
        feature_names=list(shown.columns),
        output_names=[str(label) for label in classes] if per_class else None,
    )


def _as_given(schema: Schema | None, X: Any) -> pd.DataFrame:
    """Return the user's own values of the model's inputs, under the model's names for them."""
    if schema is None or not schema.inferred:
        return _model_input(schema, X)
    frame = schema.select(X)
    return frame[[name for name in schema.inputs if name in frame.columns]]


def _model_input(schema: Schema | None, X: Any) -> pd.DataFrame:
    """Return rows with the columns that the model uses, converted once and for all."""
    if schema is None:
        return as_pandas(X)
    names, frame = [column.name for column in schema.columns], as_pandas(schema.conform(X))
    if not (schema.inferred or is_frame(X)) and frame.shape[1] == len(names):
        return frame if set(names) == set(frame.columns) else frame.set_axis(names, axis=1)
    if absent := [name for name in names if name not in frame.columns]:
        raise DataError(f"The rows have no column {some(absent)}, which the model needs.")
    return frame[names]


def _background(schema: Schema | None, given: Any, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows to compare with, which have the columns of `rows`."""
    if given is None:
        lacking = [] if schema is None else [c.name for c in schema.columns if not has_figures(c)]
        if schema is None or lacking:
            raise DataError(
                f"The model has no statistics of {some(lacking) or 'its training table'}, so it "
                "cannot make up typical rows to compare with.",
                "Pass some training rows as background.",
                "Fit it again, or call dstack.explain in Python with some rows as background.",
            )
        made_up = typical_rows(schema.columns, TYPICAL_ROWS)
        return _model_input(schema, schema.in_library(made_up))
    frame = _model_input(schema, given)
    if not is_frame(given) and frame.shape[1] == rows.shape[1]:
        frame = frame.set_axis(rows.columns, axis=1)
    if not len(frame) or set(frame.columns) != set(rows.columns):
        raise DataError(
            f"background must have at least one row, and the columns {some(rows.columns, 20)}."
        )
    chosen = np.random.default_rng(0).permutation(len(frame))[:MAX_BACKGROUND_ROWS]
    return frame.iloc[np.sort(chosen)][rows.columns]


def _like(X: Any, table: pd.DataFrame, schema: Schema | None) -> Any:
    """Return a table in the container that the model was fitted on, or else in that of X."""
    if schema is not None and (schema.named or schema.inferred):
        return schema.in_library(table)
    if not is_frame(X):
        return table.to_numpy()
    if isinstance(X, pd.DataFrame):
        labels = {str(label): label for label in X.columns}
        return table.set_axis([labels[name] for name in table.columns], axis=1)
    return nw.from_arrow(nw.from_native(table), backend=nw.get_native_namespace(X)).to_native()


def _shares(
    respond: Callable[[pd.DataFrame], np.ndarray], rows: pd.DataFrame, others: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' shares, and the mean response to the `others` for each of the rows."""
    import shap

    n, width = others.shape
    columns = {
        name: pd.concat([others[name], rows[name]], ignore_index=True).array for name in rows
    }

    shuffles = np.random.default_rng(0).random((n, width)).argsort(axis=1)
    shape = respond(others[:1]).shape[1:]

    def responses(positions: np.ndarray) -> np.ndarray:
        positions = positions.astype(int)[:, shuffles]
        places = np.where(positions == _HIDDEN, np.arange(n)[:, None], n + positions)
        places = places.reshape(-1, width).T
        table = {name: cells[at] for (name, cells), at in zip(columns.items(), places, strict=True)}
        return respond(pd.DataFrame(table)).reshape(len(positions), -1)

    def hide(mask: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray]:
        return (np.where(mask, positions, _HIDDEN)[None],)

    steps = 2 * width + 1
    options = {
        "max_evals": steps * int(np.clip(_PREDICTIONS // (steps * n), 1, 8)),
        "batch_size": max(1, _BATCH_CELLS // others.size),
    }
    shares, base = np.empty((len(rows), width, *shape)), np.empty((len(rows), *shape))
    with _own_random_state():
        explainer = shap.PermutationExplainer(responses, hide)
        for i in trange(len(rows), desc="Explaining", unit="row", **_PROGRESS):
            np.random.seed(0)  # A row's shares must not depend on the rows before it.
            found = explainer(np.full((1, width), i), silent=True, **options)
            values = found.values.reshape(width, n, *shape)
            shares[i] = values[shuffles, np.arange(n)[:, None]].mean(axis=0)
            base[i] = found.base_values.reshape(n, *shape).mean(axis=0)
    return shares, base


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Put NumPy's global generator back as it was: shap seeds it, and draws from it."""
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)
