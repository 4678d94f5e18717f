"""Sparse linear models that see the words and the characters of a table's texts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import normalize
from sklearn.utils import Tags

from dstack.auto.encoders import DenseEncoder, TableEncoder
from dstack.auto.text import MAX_CHARACTERS, TERMS, count_characters, hasher, in_lower_case
from dstack.models.row_wise import FixedStep

_DENSE_SCALE = 0.1  # of the other columns, beside a text's terms, whose length is 1


class TermCounts(FixedStep):
    """Turn a typed table into a sparse matrix: the counts of each text's terms, then the rest.

    Each text has a block for its words and pairs of words, and one for its characters.
    """

    def __init__(self, texts: Sequence[Any], table: TableEncoder) -> None:
        self.texts = texts
        self.table = table

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        """Learn nothing: terms are hashed."""
        return self

    def transform(self, X: pd.DataFrame) -> Any:
        """Return the counts, followed by the matrix of `table`."""
        blocks = []
        for name in self.texts:
            places, distinct = pd.factorize(in_lower_case(X[name]))
            texts = [text[:MAX_CHARACTERS] for text in distinct] or [""]
            words = hasher(ngram_range=(1, 2), token_pattern=r"\w+").transform(texts)
            blocks += [words[places], count_characters(texts, (2, 5))[places]]
        rest = sparse.csr_matrix(self.table.transform(X))
        return sparse.hstack([*blocks, rest], format="csr", dtype=float)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


class TermWeights(TransformerMixin, BaseEstimator):
    """Turn `TermCounts`' terms into TF-IDF, without those of one row, and encode the rest."""

    def __init__(self, n_texts: int, n_codes: int) -> None:
        self.n_texts = n_texts
        self.n_codes = n_codes

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the terms that recur, and how rare each is."""
        width = 2 * self.n_texts * TERMS
        rows = np.bincount(X.indices, minlength=X.shape[1])[:width]
        self.terms_ = np.flatnonzero(rows > 1).astype(np.int32)
        self.weights_ = np.log((1 + X.shape[0]) / (1 + rows[self.terms_]), dtype=np.float32) + 1
        self.rest_ = DenseEncoder(self.n_codes).fit(X[:, width:].toarray())
        return self

    def transform(self, X: Any) -> Any:
        """Return the weighted terms, each block of length 1, and the other columns."""
        width = 2 * self.n_texts * TERMS
        terms = X[:, self.terms_]
        terms.data = (1 + np.log(terms.data)) * self.weights_[terms.indices]
        ends = np.searchsorted(self.terms_, np.arange(0, width + 1, TERMS))
        blocks = [normalize(terms[:, a:b]) for a, b in pairwise(ends) if b > a]
        rest = _DENSE_SCALE * self.rest_.transform(X[:, width:].toarray())
        return sparse.hstack([*blocks, sparse.csr_matrix(rest)], format="csr", dtype=np.float32)
