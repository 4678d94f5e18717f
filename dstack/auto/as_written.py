"""Give the typed table, with its text as written, to those of the user's models that ask.

If any model asks, the table that the stack holds has its text as written. Each of the user's
models that reads text then begins with a step that gives it the form that it expects.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from dstack.auto.table import TypedTable
from dstack.auto.text import TextSchema, in_lower_case, topic_names
from dstack.data.partitions import header
from dstack.data.rows import indexable, take
from dstack.models.parts import fresh, parts
from dstack.models.row_wise import FixedStep
from dstack.wrappers.wrapper import Wrapper


class AsWritten(Wrapper):
    """Ask AutoStack to give one of your models the table with its original text.

    AutoStack normally gives a pipeline its text in lower case, and any other model a matrix
    of numbers. A model in this wrapper gets a pandas DataFrame of floats, categories,
    datetimes and unchanged text, with no added columns. A missing text is "". Pretrained
    models usually need this. Outside AutoStack, the wrapper changes nothing.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor that accepts such a DataFrame. It need not be a pipeline.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`.
    classes_ : ndarray of shape (n_classes,)
        The class labels. Only for a classifier.

    See Also
    --------
    AutoStackClassifier : Takes the wrapped model in `estimators`.
    Subsample : Limits the rows, for a model that accepts only so many.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.compose import make_column_transformer
    >>> from sklearn.feature_extraction.text import CountVectorizer
    >>> from sklearn.naive_bayes import MultinomialNB
    >>> from sklearn.pipeline import make_pipeline
    >>> from dstack import AsWritten, AutoStackClassifier
    >>> X = pd.DataFrame({"note": [f"{w} {i}" for i in range(30) for w in ("NOW", "now")]})
    >>> words = make_column_transformer((CountVectorizer(lowercase=False), "note"))
    >>> own = [("cased", AsWritten(make_pipeline(words, MultinomialNB())))]
    >>> stack = AutoStackClassifier(estimators=own, models=[], types={"note": "text"}, n_jobs=1)
    >>> stack.fit(X, ["urgent", "calm"] * 30).predict(X[:2]).tolist()
    ['urgent', 'calm']
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, **metadata: Any) -> Self:
        """Fit a copy of `estimator`.

        Parameters
        ----------
        X : data frame or array-like
            The training rows.
        y : array-like of shape (n_samples,)
            The target.
        **metadata : dict
            Passed to the `fit` method of `estimator`.

        Returns
        -------
        self
            The fitted wrapper.
        """
        self.estimator_ = fresh(self.estimator).fit(X, y, **metadata)
        if is_classifier(self):
            self.classes_ = self.estimator_.classes_
        return self

    def _respond(self, method: str, X: Any) -> Any:
        return getattr(self.estimator_, method)(X)


def asks_as_written(model: Any) -> bool:
    """Whether the model is, or holds, an `AsWritten`."""
    return any(isinstance(part, AsWritten) for _, part, _ in parts(model))


def with_text_as_written(table: TypedTable, X: Any, positions: np.ndarray | None) -> TypedTable:
    """Return the table, which was made of the rows of X at `positions`, with their own text."""
    if not isinstance(table.schema, TextSchema) or isinstance(X, TypedTable):
        return table
    schema = replace(table.schema, as_written=True)
    if table.in_memory:
        rows = X if positions is None else take(indexable(X), positions)
        return replace(table, X=schema.restore_text(table.X, rows), schema=schema)
    written = table.X.map_partitions(
        schema.restore_text, X, meta=header(table.X), enforce_metadata=False, align_dataframes=False
    )
    return replace(table, X=written, schema=schema)


class _TextStep(FixedStep):
    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        """Learn nothing."""
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True


class WithoutTopics(_TextStep):
    """Leave out the columns that AutoStack has made of the texts."""

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the table's own columns."""
        return X.drop(columns=[name for text in self.texts for name in topic_names(text)])


class LowerCase(_TextStep):
    """Give text as written the form that it has in a typed table."""

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the table with its texts in lower case."""
        X = X.copy()
        for name in self.texts:
            X[name] = in_lower_case(X[name])
        return X
