"""Give each text column some numbers: its main directions among letter sequences.

This is slow and never sees the target, so it is done once for the table, and not for each model on
each fold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from dstack.auto.table import TypedTable
from dstack.data.cells import contains, key, label, map_distinct, plain
from dstack.data.columns import UNSPACED
from dstack.data.convert import text_as_written
from dstack.data.partitions import header
from dstack.data.schema import Schema

TEXT_WIDTH = 16
TERMS = 1 << 18
"""The columns into which terms are hashed."""
MAX_CHARACTERS = 5_000
"""Only so much of a text is read."""
_MAX_SPELLED = 1_500  # of those characters: cutting words into sequences is the slow part

# The vocabulary and its directions are learnt from no more than this.
_MAX_TEXTS, _MAX_TOTAL_CHARACTERS = 10_000, 1_500_000
_VOCABULARY = 10_000


def hasher(**parameters: Any) -> Any:
    """Return a vectoriser that counts hashed terms."""
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(
        n_features=TERMS, alternate_sign=False, norm=None, dtype=np.float32, **parameters
    )


def count_characters(texts: Sequence[str], lengths: tuple[int, int]) -> Any:
    """Count the hashed sequences of characters within each text's words.

    Each distinct word is cut up once, which is far quicker than cutting up the texts.
    """
    from sklearn.feature_extraction.text import CountVectorizer

    words = CountVectorizer(analyzer=str.split, dtype=np.float32)
    # The added text keeps the vocabulary from being empty.
    counts = words.fit_transform([*(text[:_MAX_SPELLED] for text in texts), "-"])[:-1]
    pieces = hasher(analyzer="char_wb", ngram_range=lengths)
    return counts @ pieces.transform(words.get_feature_names_out())


def in_lower_case(texts: pd.Series) -> np.ndarray:
    """Return texts, which may be as written, in the form that they have in a typed table."""
    return map_distinct(texts, lambda text: key(label(text)), "")


def characters_per_row(table: TypedTable) -> float:
    """Return how many characters of a row's texts are read, on average."""
    some = table.sample.iloc[:: 1 + len(table.sample) // 1_000]
    texts = [column.name for column in table.columns if column.type == "text"]
    return float(sum(some[name].str.len().clip(upper=MAX_CHARACTERS).mean() for name in texts))


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The commonest sequences of characters, each with its inverse document frequency."""

    lengths: tuple[int, int]
    terms: np.ndarray
    weights: np.ndarray

    def transform(self, texts: Sequence[str]) -> Any:
        """Return the texts' TF-IDF."""
        return self.weigh(count_characters(texts, self.lengths))

    def weigh(self, counts: Any) -> Any:
        """Return the TF-IDF of hashed counts."""
        from sklearn.preprocessing import normalize

        return normalize(counts[:, self.terms].multiply(self.weights).tocsr())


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
    as_written: bool = False
    """Whether texts keep their letter case and spacing, as a model has asked."""

    def conform(self, X: Any, owner: str = "the model") -> Any:
        """Return the converted rows, with their topics."""
        converted = self.add_topics(super().conform(X, owner))
        return self.restore_text(converted, X) if self.as_written else converted

    def restore_text(self, converted: pd.DataFrame, X: Any) -> pd.DataFrame:
        """Return a converted table with the texts of the rows that it was made of."""
        cells, notation, converted = self.select(X), self.notation(), converted.copy(deep=False)
        for name in self.topics:
            converted[name] = text_as_written(plain(cells[name]), notation)
        return converted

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

    texts = np.array([t[:MAX_CHARACTERS] for t in pd.unique(texts) if t.strip()], dtype=object)
    if len(texts) < 2:
        return None, np.empty(0)
    texts = texts[
        :: 1 + max(len(texts) // _MAX_TEXTS, sum(map(len, texts)) // _MAX_TOTAL_CHARACTERS)
    ]
    # In Chinese or Japanese, one or two letters are a word.
    lengths = (1, 2) if contains(pd.Series(texts), UNSPACED).mean() > 0.5 else (3, 4)
    hashed = count_characters(list(texts), lengths)
    rows = np.bincount(hashed.indices, minlength=TERMS)
    terms = np.argsort(-rows, kind="stable")[: min(_VOCABULARY, np.count_nonzero(rows))]
    weights = np.log((1 + len(texts)) / (1 + rows[terms]), dtype=np.float32) + 1
    vocabulary = Vocabulary(lengths, terms.astype(np.int32), weights)
    counts = vocabulary.weigh(hashed)
    found = TruncatedSVD(min(TEXT_WIDTH, *counts.shape), random_state=0).fit(counts).components_
    return vocabulary, np.pad(found.T, [(0, 0), (0, TEXT_WIDTH - len(found))]).astype(np.float32)


def _topics(texts: np.ndarray, vocabulary: Any, directions: np.ndarray) -> np.ndarray:
    if vocabulary is None or not len(texts):
        return np.zeros((len(texts), TEXT_WIDTH))
    places, distinct = pd.factorize(texts)
    return (vocabulary.transform(distinct) @ directions)[places]
