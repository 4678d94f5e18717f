"""From typed columns to matrices. Models whose encoders are equal share their fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from dstack.data.columns import Column

_ONE_HOTS = 32
_WIDTHS = {"number": 1, "date": 5, "text": 16}


def widths(columns: Sequence[Column]) -> tuple[int, int, int]:
    """Return about how many codes, one-hot columns and numbers the columns become."""
    one_hots = [min(len(c.categories), _ONE_HOTS) for c in columns if c.type == "category"]
    return len(one_hots), sum(one_hots), sum(_WIDTHS.get(str(c.type), 0) for c in columns)


def as_codes(columns: Sequence[Column], seed: int) -> ColumnTransformer:
    """For LightGBM: a code for each category, in the first columns, and gaps left as they are."""
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    return _by_type(columns, codes, "passthrough", seed)


def as_dense(columns: Sequence[Column], seed: int, *steps: Any) -> ColumnTransformer:
    """For the others: a column for each common category, and numbers filled, then `steps`."""
    one_hot = OneHotEncoder(
        max_categories=_ONE_HOTS,
        min_frequency=5,
        handle_unknown="infrequent_if_exist",
        sparse_output=False,
    )
    fill = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    return _by_type(columns, one_hot, make_pipeline(fill, *steps), seed)


def _by_type(columns: Sequence[Column], labels: Any, numbers: Any, seed: int) -> ColumnTransformer:
    def names(*types: str) -> list[str]:
        return [column.name for column in columns if column.type in types]

    if names("date", "text"):
        numbers = make_pipeline(_as_numbers(columns, seed), numbers)
    return ColumnTransformer(
        [
            ("labels", labels, names("category")),
            ("numbers", numbers, names("number", "date", "text")),
        ]
    )


def _as_numbers(columns: Sequence[Column], seed: int) -> ColumnTransformer:
    import skrub  # takes a second, which most tables need not pay

    encoders = {
        "date": skrub.DatetimeEncoder(add_weekday=True),
        "text": skrub.StringEncoder(n_components=_WIDTHS["text"], random_state=seed),
    }
    return ColumnTransformer(
        [
            (f"{column.type}{i}", encoders[column.type], column.name)
            for i, column in enumerate(columns)
            if column.type in encoders
        ],
        remainder="passthrough",
    )
