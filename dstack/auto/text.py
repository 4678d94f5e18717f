"""Give each text column some numbers: its main directions among letter sequences.

This is slow and never sees the target, so it is done once for the table, and not for each model on
each fold.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from dstack.auto.table import TypedTable
from dstack.data.cells import contains
from dstack.data.columns import UNSPACED
from dstack.data.partitions import header
from dstack.data.schema import Schema

TEXT_WIDTH = 16
_MAX_TEXTS = 10_000  # from which the vocabulary and its directions are learnt


def topic_names(column: str) -> list[str]:
    """Return the names of the columns that are made of a text column."""
    return [f"{column}__topic{i}" for i in range(TEXT_WIDTH)]


def with_topics(table: TypedTable) -> TypedTable:
    """Return the table with its texts' topics, and a schema that gives them to new rows too."""
    texts = [column.name for column in table.columns if column.type == "text"]
    if not texts:
        return table
    learnt = {name: _learn(table.sample[name].to_numpy()) for name in texts}
    schema = TextSchema(**vars(table.schema), topics=learnt)
    if table.in_memory:
        return replace(table, X=schema.add_topics(table.X), schema=schema)
    meta = schema.add_topics(table.sample.iloc[:0]).set_axis(header(table.X).index)
    X = table.X.map_partitions(schema.add_topics, meta=meta, enforce_metadata=False)
    return replace(table, X=X, schema=schema)


@dataclass(frozen=True)
class TextSchema(Schema):
    """The schema of a table with text."""

    topics: dict[str, tuple[Any, np.ndarray]] = field(default_factory=dict, compare=False)
    """Each text column's vocabulary and its main directions."""

    def conform(self, X: Any, owner: str = "the model") -> Any:
        """Return the converted rows, with their topics."""
        return self.add_topics(super().conform(X, owner))

    def add_topics(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return a converted table with the topics after its own columns."""
        added = [
            pd.DataFrame(_topics(X[name].to_numpy(), *learnt), X.index, topic_names(name))
            for name, learnt in self.topics.items()
        ]
        return pd.concat([X, *added], axis=1)


def _learn(texts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return a vocabulary and its main directions. With too few texts there is no vocabulary."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = np.array([text for text in pd.unique(texts) if text.strip()], dtype=object)
    if len(texts) < 2:
        return None, np.empty(0)
    texts = texts[:: 1 + len(texts) // _MAX_TEXTS]
    # In Chinese or Japanese, one or two letters are a word.
    lengths = (1, 2) if contains(pd.Series(texts), UNSPACED).mean() > 0.5 else (3, 4)
    vocabulary = TfidfVectorizer(analyzer="char_wb", ngram_range=lengths, max_features=10_000)
    counts = vocabulary.fit_transform(texts)
    found = TruncatedSVD(min(TEXT_WIDTH, *counts.shape), random_state=0).fit(counts).components_
    return vocabulary, np.pad(found.T, [(0, 0), (0, TEXT_WIDTH - len(found))]).astype(np.float32)


def _topics(texts: np.ndarray, vocabulary: Any, directions: np.ndarray) -> np.ndarray:
    if vocabulary is None or not len(texts):
        return np.zeros((len(texts), TEXT_WIDTH))
    places, distinct = pd.factorize(texts)
    return (vocabulary.transform(distinct) @ directions)[places]
