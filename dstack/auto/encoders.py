"""From a typed table to the matrices that the portfolio's models learn from.

`TableEncoder` comes first in every pipeline. Its matrix has a code for each category in the first
columns, then numbers, and NaN for a missing value. Every later step is told how many codes it has.

scikit-learn's column transformers would do the same, but take most of the time to predict a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import Pipeline

from dstack import legacy
from dstack.auto.text import topic_names
from dstack.data.columns import Column
from dstack.models.average import FoldAverage

DATE_WIDTH, MAX_ONE_HOTS = 6, 48
_MIN_ROWS_PER_ONE_HOT = 3
_NARROW = 1e-3


class TableEncoder(TransformerMixin, BaseEstimator):
    """Turn the named columns of a converted table into codes and numbers.

    Parameters
    ----------
    categories, numbers, dates : sequence of str
    ranks : sequence of str
        Ordered categories, whose codes are numbers too.
    origins : sequence of float
        What to subtract from each of the numbers, if from any.
    """

    def __init__(
        self,
        categories: Sequence[Any] = (),
        numbers: Sequence[Any] = (),
        dates: Sequence[Any] = (),
        ranks: Sequence[Any] = (),
        origins: Sequence[float] = (),
    ) -> None:
        self.categories = categories
        self.numbers = numbers
        self.dates = dates
        self.ranks = ranks
        self.origins = origins

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        """Learn nothing: the schema has fixed the categories."""
        return self

    def transform(self, X: pd.DataFrame) -> np.ndarray:
        """Return the codes, the numbers, the parts of the dates, and the ranks."""
        codes = [X[name].array.codes for name in self.categories]
        matrix = np.column_stack(
            [
                *codes,
                X[list(self.numbers)].to_numpy(float),
                *(_date_parts(X[name].to_numpy("datetime64[s]")) for name in self.dates),
                *(X[name].array.codes for name in self.ranks),
            ]
        ).astype(float, order="C", copy=False)
        for coded in (matrix[:, : len(codes)], matrix[:, matrix.shape[1] - len(self.ranks) :]):
            coded[coded < 0] = np.nan
        matrix[:, len(codes) : len(codes) + len(self.origins)] -= self.origins
        return matrix

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy.upgraded(type(self), state))

    def __sklearn_is_fitted__(self) -> bool:
        return True


def table_encoder(columns: Sequence[Column]) -> TableEncoder:
    """Return the encoder for the columns of a typed table that has its texts' topics."""
    categories, numbers, dates, texts = (
        tuple(column.name for column in columns if column.type == kind)
        for kind in ("category", "number", "date", "text")
    )
    topics = tuple(name for text in texts for name in topic_names(text))
    ranks = tuple(column.name for column in columns if column.ordered)
    origins = tuple(_origin(column) for column in columns if column.type == "number")
    return TableEncoder(categories, numbers + topics, dates, ranks, origins if any(origins) else ())


def _origin(column: Column) -> float:
    """Return a number's middle value if it varies too little beside that, and else 0.

    Boosters work in single precision, in which all the numbers near 1.7e9 are 128 apart.
    """
    cuts = np.array(column.summary.get("cuts", [0.0]))
    middle = cuts[len(cuts) // 2]
    # A code for "none", such as 0, may be far from all the real values.
    near = np.abs(cuts - middle) < _NARROW * abs(middle)
    return float(middle) if near.mean() > 0.5 and abs(middle) > 1 / _NARROW else 0.0


def share_table_encoder(models: Sequence[Any]) -> None:
    """Give fitted pipelines and their fold averages one `TableEncoder`, so that it is run once."""
    shared = None
    for model in models:
        for member in model.estimators_ if isinstance(model, FoldAverage) else [model]:
            if isinstance(member, Pipeline) and isinstance(member[0], TableEncoder):
                member.steps[0] = shared = shared or member.steps[0]


def _date_parts(moments: np.ndarray) -> np.ndarray:
    """Return the time in days, the day of the year, the month, its day, the weekday and hour."""
    year, month, day = (moments.astype(f"datetime64[{unit}]") for unit in "YMD")
    one_day = np.timedelta64(1, "D")
    days = (day - np.datetime64("1970-01-05")) / one_day  # from a Monday
    time = (moments - day) / one_day
    months = (month - year) / np.timedelta64(1, "M")
    parts = [days + time, (day - year) / one_day, months, (day - month) / one_day, days % 7]
    return np.column_stack([*parts, 24 * time])


class DenseEncoder(TransformerMixin, BaseEstimator):
    """Make a matrix with no missing values and no codes, in which every column is of unit size.

    A common category gets a column of its own, as do the missing values of each number. Numbers
    are standardised, and their outliers drawn in.

    Parameters
    ----------
    n_codes : int
        How many of the first columns are codes.
    bins : int, default=0
        Each number also becomes up to this many ramps, which rise from one of its quantiles to
        the next. Sums of them are all the curves with corners at those quantiles.
    """

    def __init__(self, n_codes: int, bins: int = 0) -> None:
        self.n_codes = n_codes
        self.bins = bins

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        """Find the common categories, and each number's centre, spread and quantiles."""
        common = [_common(codes) for codes in X[:, : self.n_codes].T]
        self.hot_columns_ = np.repeat(np.arange(self.n_codes), list(map(len, common)))
        self.hot_codes_ = np.concatenate([[], *common])

        numbers = X[:, self.n_codes :]
        missing = np.isnan(numbers)
        self.gap_columns_ = np.flatnonzero(missing.any(axis=0))
        self.centre_, self.spread_ = np.zeros(missing.shape[1]), np.ones(missing.shape[1])
        ramps: list[Any] = []
        for j, column in enumerate(numbers.T):
            if len(known := np.sort(column[~missing[:, j]])):
                self.centre_[j], self.spread_[j] = known[len(known) // 2], _spread(known)
                edges = np.unique(known[np.linspace(0, len(known) - 1, self.bins + 1).astype(int)])
                if len(edges) > 2:
                    ramps += zip([j] * len(edges), edges, np.diff(edges), strict=False)
        self.ramps_ = np.reshape(ramps, (-1, 3)).T
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return the dense matrix, in single precision."""
        codes, numbers = X[:, : self.n_codes], X[:, self.n_codes :]
        missing = np.isnan(numbers)
        numbers = np.where(missing, self.centre_, numbers)
        scaled = np.clip((numbers - self.centre_) / self.spread_, -1e6, 1e6)
        columns, starts, widths = self.ramps_
        blocks = [
            np.nan_to_num(codes, nan=-1)[:, self.hot_columns_] == self.hot_codes_,
            missing[:, self.gap_columns_],
            scaled / np.sqrt(1 + (scaled / 4) ** 2),
            np.clip((numbers[:, columns.astype(int)] - starts) / widths, 0, 1) - 0.5,
        ]
        return np.concatenate(blocks, axis=1, dtype=np.float32)


def _common(codes: np.ndarray) -> np.ndarray:
    """Return the codes that get a column each, with -1 for a missing value."""
    values, counts = np.unique(np.nan_to_num(codes, nan=-1), return_counts=True)
    order = np.argsort(-counts, kind="stable")[: 1 if len(values) <= 2 else MAX_ONE_HOTS]
    return values[order[(counts[order] >= _MIN_ROWS_PER_ONE_HOT) | (order == order[0])]]


def _spread(ordered: np.ndarray) -> float:
    """Return a standard deviation that a few wild values cannot inflate."""
    tail = len(ordered) // 100
    for values in (np.clip(ordered, ordered[tail], ordered[-1 - tail]), ordered):
        if values[0] < values[-1]:
            return float(values.std()) or 1.0
    return 1.0
