"""Tables with a known truth, each with one trait that real tables have.

The signal is x0 + sin(2 x1) + x2 x3 + |x4| / 2 of six standard normal columns. A class is whether
the signal plus logistic noise passes a level. Each table comes with many new rows, drawn as the
rows that a model of it would meet.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

NEW_ROWS = 6_000


@dataclass(frozen=True)
class Table:
    """Training rows and new rows. Each frame has the target "y", and may have "weight"."""

    train: pd.DataFrame
    new: pd.DataFrame
    classify: bool
    independent: float | None = None
    """How many independent rows the training rows are worth, if fewer than there are."""
    cv: Any = None
    """The right folds for a plain stack, if shuffled ones are wrong."""
    groups: np.ndarray | None = None
    identifiers: list[str] = field(default_factory=list)
    """Columns that the user of a plain stack would leave out."""
    obvious: Any = None
    """For a special kind of table, the first model that anyone would try. It takes the features."""

    def splitter(self) -> Any:
        """Return the folds that the user of a plain stack should choose."""
        shuffled = (StratifiedKFold if self.classify else KFold)(5, shuffle=True, random_state=0)
        return self.cv or shuffled


@dataclass
class Draws:
    """Draws rows for one table."""

    rng: np.random.Generator
    classify: bool

    def rows(self, n: int, effect: Any = 0.0, level: float = 0.4) -> pd.DataFrame:
        """Return `n` rows, with `effect` added to the signal."""
        X = pd.DataFrame(self.rng.normal(size=(n, 6)), columns=[f"x{i}" for i in range(6)])
        signal = X.x0 + np.sin(2 * X.x1) + X.x2 * X.x3 + X.x4.abs() / 2 + effect
        return X.assign(y=self.target(signal.to_numpy(), level))

    def target(self, signal: np.ndarray, level: float = 0.4) -> np.ndarray:
        """Return the signal with noise, as a class or a value."""
        if self.classify:
            return (signal + self.rng.logistic(size=len(signal)) > level).astype(int)
        return signal + self.rng.normal(size=len(signal))

    def table(self, rows: pd.DataFrame, **more: Any) -> Table:
        """Return a table whose last `NEW_ROWS` rows are the new ones."""
        train, new = rows[:-NEW_ROWS], rows[-NEW_ROWS:].reset_index(drop=True)
        return Table(train, new, self.classify, **more)


def _sorted(table: Table, *by: str) -> Table:
    return replace(table, train=table.train.sort_values(list(by), ignore_index=True))


def plain(draw: Draws, n: int = 1_200) -> Table:
    return draw.table(draw.rows(n + NEW_ROWS))


def sorted_by_target(draw: Draws) -> Table:
    return _sorted(plain(draw), "y")


def sorted_by_column(draw: Draws) -> Table:
    return _sorted(plain(draw), "x0")


def few_rows(draw: Draws) -> Table:
    return plain(draw, 60)


def repeats(draw: Draws) -> Table:
    table, copies = plain(draw, 500), draw.rng.permutation(1_500) % 500
    train = table.train.iloc[copies].reset_index(drop=True)
    return replace(table, train=train, independent=500, cv=GroupKFold(5), groups=copies)


def equal_by_chance(draw: Draws) -> Table:
    codes = draw.rng.integers(4, size=(4_000 + NEW_ROWS, 3))
    signal = draw.rng.normal(0, 2, size=(4, 4, 4))[tuple(codes.T)]
    X = pd.DataFrame(np.array(["ash", "elm", "fir", "oak"])[codes], columns=["a", "b", "c"])
    return draw.table(X.assign(y=draw.target(signal)))


def row_number(draw: Draws) -> Table:
    table = sorted_by_target(draw)
    rows = pd.concat([table.train, table.new], ignore_index=True)
    return draw.table(rows.assign(row=rows.index), identifiers=["row"])


def many_categories(draw: Draws) -> Table:
    shop = draw.rng.integers(100, size=2_000 + NEW_ROWS)
    rows = draw.rows(len(shop), draw.rng.normal(0, 1.5, 100)[shop])
    return _sorted(draw.table(rows.assign(shop=[f"shop {i}" for i in shop])), "shop")


def date_order(draw: Draws) -> Table:
    """Eight shops report each day, and each day has an effect of its own."""
    day = np.arange(1_600 + NEW_ROWS) // 8
    rows = draw.rows(len(day), draw.rng.normal(0, 2, day.max() + 1)[day])
    rows["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D")
    rows["shop"] = [f"shop {i % 8}" for i in range(len(day))]
    return draw.table(rows, independent=200, cv=TimeSeriesSplit(4))


def date_order_by_shop(draw: Draws) -> Table:
    table = _sorted(date_order(draw), "shop", "date")
    order = np.argsort(table.train["date"].to_numpy(), kind="stable")
    return replace(table, cv=[(order[a], order[b]) for a, b in TimeSeriesSplit(4).split(order)])


def rare_class(draw: Draws) -> Table:
    return draw.table(draw.rows(4_000 + NEW_ROWS, level=5.5))


def weights(draw: Draws) -> Table:
    """The rows with the highest targets count as much as all the others."""
    rows = draw.rows(2_000 + NEW_ROWS, level=4.0)
    high = rows["y"] > (0 if draw.classify else 3.0)
    return draw.table(rows.assign(weight=np.where(high, 1 / high.mean(), 1.0)))


def skew(draw: Draws) -> Table:
    rows = draw.rows(1_200 + NEW_ROWS)
    return draw.table(rows.assign(y=np.exp(rows["y"] / 3), x0=np.exp(rows["x0"])))


def large_values(draw: Draws) -> Table:
    rows = draw.rows(1_200 + NEW_ROWS)
    return draw.table(rows.assign(y=1.7e9 + 10 * rows["y"]))


def text(draw: Draws) -> Table:
    """Each of 400 made-up words has an effect of its own."""
    words = np.array(["".join(each) for each in draw.rng.choice(list("aeioklmnst"), (400, 6))])
    chosen = draw.rng.integers(400, size=(1_500 + NEW_ROWS, 10))
    signal = draw.rng.normal(0, 0.7, 400)[chosen].sum(axis=1)
    rows = pd.DataFrame({"remark": list(map(" ".join, words[chosen])), "y": draw.target(signal)})
    terms = make_column_transformer((TfidfVectorizer(ngram_range=(1, 2)), "remark"))
    model = LogisticRegression(C=10) if draw.classify else Ridge()
    return draw.table(rows, obvious=make_pipeline(terms, model))


def many_classes(draw: Draws) -> Table:
    """A hundred classes of very unequal size, each around a centre of its own."""
    shares = 1 / np.arange(1, 101)
    y = draw.rng.choice(100, 20_000 + NEW_ROWS, p=shares / shares.sum())
    X = draw.rng.normal(0, 0.5, (100, 20))[y] + draw.rng.normal(size=(len(y), 20))
    rows = pd.DataFrame(X).add_prefix("x").assign(y=y)
    return draw.table(rows, obvious=LogisticRegression(max_iter=300))


def wide(draw: Draws) -> Table:
    rows = draw.rows(1_500 + NEW_ROWS)
    noise = pd.DataFrame(draw.rng.normal(size=(len(rows), 500)).round(3)).add_prefix("noise")
    best = SelectKBest(f_classif if draw.classify else f_regression)
    model = LogisticRegression() if draw.classify else Ridge()
    return draw.table(rows.join(noise), obvious=make_pipeline(best, model))


def many_rows(draw: Draws) -> Table:
    booster = HistGradientBoostingClassifier if draw.classify else HistGradientBoostingRegressor
    return replace(plain(draw, 300_000), obvious=booster(random_state=0))


_BOTH, _CLASSES, _VALUES = (True, False), (True,), (False,)
_TRAITS: dict[Callable[[Draws], Table], tuple[bool, ...]] = {
    **dict.fromkeys([plain, sorted_by_target, sorted_by_column, few_rows, repeats], _BOTH),
    **dict.fromkeys([equal_by_chance, row_number, many_categories, weights], _BOTH),
    **dict.fromkeys([date_order, date_order_by_shop], _BOTH),
    rare_class: _CLASSES,
    skew: _VALUES,
    large_values: _VALUES,
    text: _BOTH,
    many_classes: _CLASSES,
    wide: _BOTH,
    many_rows: _CLASSES,
}
TABLES = {
    f"{trait.__name__}-{'classes' if classify else 'values'}": (trait, classify)
    for trait, tasks in _TRAITS.items()
    for classify in tasks
}


def make(name: str, seed: int = 0) -> Table:
    """Return one of `TABLES`."""
    trait, classify = TABLES[name]
    return trait(Draws(np.random.default_rng([seed, *name.encode()]), classify))
