"""Build the portfolio's models for a table: their encoders, sizes, losses and samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from dstack.auto.aggregates import Aggregates
from dstack.auto.configurations import Configuration
from dstack.auto.encoders import DATE_WIDTH, MAX_ONE_HOTS, DenseEncoder, TableEncoder, table_encoder
from dstack.auto.features import MAX_ENCODED_CLASSES, Arithmetic, TargetMeans
from dstack.auto.forest import Forest
from dstack.auto.kernel import Kernel
from dstack.auto.learner import Detrended, LogTarget, StandardTarget, validation_fraction
from dstack.auto.network import Network
from dstack.auto.screen import Screen, first_columns
from dstack.auto.seasons import Seasons
from dstack.auto.sizing import Shape
from dstack.auto.table import TypedTable
from dstack.auto.text import TEXT_WIDTH, characters_per_row
from dstack.auto.words import TermCounts, TermWeights
from dstack.data.partitions import is_lazy
from dstack.scoring.losses import Loss
from dstack.scoring.scorer import race_loss
from dstack.wrappers.early_stopping import EarlyStopping

Steps = list[tuple[str, Any]]

_MANY_VALUES = 20  # a category with more is also given as the target's means
# Factors on the learning rate and the trees, so that one fit matches the mean of five fold models.
_SLOWER_ALONE, _MORE_TREES_ALONE = 0.6, 3
_WIDE = 200  # columns of numbers
_MANY_CLASSES = 10
_PENALISED = 10.0  # divided by the number of columns, the C of a wide logistic regression
_MAX_ROUNDS = 3000
_FEW_ROWS = 1_000  # with no more, one validation set is too small to stop a booster by


@dataclass(frozen=True)
class Recipes:
    """What is known of a table, and how each family of models is set for it."""

    columns: Sequence[Any]
    rows: int
    classes: int
    """0 for a regression."""
    skewed: bool = False
    """Whether the target is positive and has a long tail."""
    loss: Loss = "squared"
    """What a regressor minimises."""
    badly_scaled: bool = False
    """Whether the target's variation would be lost in single precision, as boosters use."""
    characters: float = 0
    """Of a row's texts."""
    time: str | None = None
    """The column that the folds follow. One fit then predicts, so it is made steadier."""

    @classmethod
    def of(cls, table: TypedTable, y: Any, classify: bool, scoring: Any = None) -> Recipes:
        """Describe a table and its target, which may be a Dask collection."""
        if classify:
            if is_lazy(y):
                distinct: Any = y.drop_duplicates() if hasattr(y, "index") else np.unique(y)
                y = distinct.compute()
            classes = max(2, len(pd.unique(np.asarray(y).ravel())))
            return cls(table.columns, table.rows, classes, characters=characters_per_row(table))
        loss = race_loss(scoring, None)
        # The least value of a lazy target is not known, and logarithms need it.
        values = pd.Series([] if is_lazy(y) else np.asarray(y).ravel(), dtype=float)
        skewed = bool(values.min() > 0 and values.skew() > 1)
        known = pd.Series([] if table.sample_y is None else table.sample_y, dtype=float)
        spread = known.std()
        badly = bool(spread > 0 and (abs(known.mean()) > 1e3 * spread or not 1e-3 < spread < 1e9))
        loss = "absolute" if loss == "percentage" else loss
        return cls(
            table.columns,
            table.rows,
            0,
            skewed and not badly,
            loss,
            badly,
            characters_per_row(table),
        )

    @property
    def shape(self) -> Shape:
        """The table's size, as the models see it."""
        one_hots = sum(min(size, MAX_ONE_HOTS) for size in self._sizes)
        return Shape(
            self.rows, self.n_codes, one_hots, self.n_numbers, self.classes, self.characters
        )

    @property
    def traits(self) -> set[str]:
        """What sets the table apart, and so which of the specialised models suit it."""
        has = {
            "text": bool(self._texts),
            "wide": self.n_numbers > _WIDE,
            "many classes": self.classes > _MANY_CLASSES,
            "categories": bool(self.n_codes and self.n_numbers),
            "trend": self.time is not None and not self.classes,
        }
        return {trait for trait in has if has[trait]}

    def build(self, configuration: Configuration) -> Pipeline:
        """Return the configuration's pipeline, which takes the converted table."""
        settings = dict(configuration.settings)
        steps: Steps = [("table", self.table_encoder())]
        if configuration.family == "words":
            steps = [("terms", TermCounts(self._texts, self.table_encoder()))]
        trend = settings.pop("trend", False) and "trend" in self.traits
        # The steps before a distributed booster are fitted on rows that it then learns from.
        steps += (
            [] if configuration.family in ("distributed", "words") else self._generated(settings)
        )
        if "rate" in settings:
            rate = settings["rate"] * (1 if self.time is None else _SLOWER_ALONE)
            settings["rate"] = min(0.25, rate * self._rate_factor)
        *more, model = getattr(self, configuration.family)(**settings)
        if trend:
            model = Detrended(model, self._time_position)
        if configuration.family != "distributed":
            model = StandardTarget(model) if self.badly_scaled else model
            model = LogTarget(model, shift=1.0) if self.loss == "squared_log" else model
        return Pipeline([*steps, *(("encode", step) for step in more), ("model", model)])

    def lightgbm(
        self,
        rate: float,
        leaves: float = 1,
        ratios: bool = False,
        means: bool = False,
        dense: bool = False,
        **settings: Any,
    ) -> list[Any]:
        import lightgbm

        defaults: dict[str, Any] = {
            "n_estimators": self._rounds, "learning_rate": rate, "num_leaves": self._leaves(leaves),
            "min_child_samples": 10, "reg_lambda": 1, "max_bin": 127, "subsample_freq": 1,
            "force_col_wise": True, "verbose": -1,
        }  # fmt: skip
        if self.n_codes and not means and not dense:
            defaults |= {"categorical_column": list(range(self.n_codes)), "max_cat_to_onehot": 8}
            defaults |= {"min_data_per_group": 20, "cat_smooth": 20}
        if self.loss == "absolute":
            defaults["objective"] = "l1"
            settings.pop("linear_tree", None)  # LightGBM refuses linear leaves under this loss
        elif self._multiplies(ratios):
            defaults |= {"objective": "gamma", "metric": "l2"}
        booster = getattr(lightgbm, f"LGBM{self._kind}")(**defaults | settings)
        slow = settings.get("extra_trees") or "max_depth" in settings
        stopped = self._stopped(booster, (6 if slow else 2) / rate)
        return [DenseEncoder(self.n_codes), stopped] if dense else [stopped]

    def distributed(self, **settings: Any) -> list[Any]:
        import lightgbm

        # Early stopping can hang a fit that spans workers, so the rounds are fixed.
        if self.loss == "absolute":
            settings["objective"] = "l1"
        booster = getattr(lightgbm, f"DaskLGBM{self._kind}")
        return [booster(num_leaves=self._leaves(1), verbose=-1, **settings)]

    def catboost(
        self, rate: float, ratios: bool = False, native: bool = False, **settings: Any
    ) -> list[Any]:
        import catboost

        defaults: dict[str, Any] = {
            "iterations": self._rounds // 2, "learning_rate": rate, "border_count": 128,
            "allow_writing_files": False, "verbose": False,
        }  # fmt: skip
        if self.loss == "absolute":
            defaults["loss_function"] = "MAE"
        steps = []
        if native and self.n_codes:
            defaults |= {"cat_features": tuple(range(self.n_codes)), "one_hot_max_size": 8}
            defaults |= {"max_ctr_complexity": 2}
            steps = [FunctionTransformer(whole_codes, kw_args={"n_codes": self.n_codes})]
        booster = getattr(catboost, f"CatBoost{self._kind}")(**defaults | settings)
        return [*steps, self._stopped(booster, 6 / rate)]

    def xgboost(self, rate: float, ratios: bool = False, **settings: Any) -> list[Any]:
        import xgboost

        if self.loss == "absolute":
            settings["objective"] = "reg:absoluteerror"
        elif self._multiplies(ratios):
            settings |= {"objective": "reg:gamma", "eval_metric": "rmse"}
        booster = getattr(xgboost, f"XGB{self._kind}")(
            n_estimators=self._rounds, learning_rate=rate, max_bin=128, **settings
        )
        return [self._stopped(booster, 2 / rate)]

    def histogram(self, rate: float, leaves: float, **settings: Any) -> list[Any]:
        if self.loss == "absolute":
            settings["loss"] = "absolute_error"
        booster = getattr(ensemble, f"HistGradientBoosting{self._kind}")(
            max_iter=self._rounds // 3, learning_rate=rate, max_leaf_nodes=self._leaves(leaves),
            min_samples_leaf=10, l2_regularization=1, **settings,
        )  # fmt: skip
        return [DenseEncoder(self.n_codes), self._stopped(booster, 1.5 / rate)]

    def forest(self, min_samples_leaf: int = 1, means: bool = False, **settings: Any) -> list[Any]:
        # Larger leaves keep the model from growing with the rows.
        least = max(min_samples_leaf, min_samples_leaf * self.rows // 12_000)
        settings["n_estimators"] *= 1 if self.time is None else _MORE_TREES_ALONE
        model = Forest(bool(self.classes), min_samples_leaf=least, **settings)
        return [DenseEncoder(self.n_codes), model]

    extra = forest

    def network(self, bins: int = 0, ratios: bool = False, **settings: Any) -> list[Any]:
        model: Any = Network(bool(self.classes), absolute=self.loss == "absolute", **settings)
        if self._multiplies(ratios):
            model = LogTarget(model)
        return [DenseEncoder(self.n_codes, self._bins(bins)), model]

    def kernel(self, bins: int = 0, **settings: Any) -> list[Any]:
        return [
            DenseEncoder(self.n_codes, self._bins(bins)),
            Kernel(bool(self.classes), **settings),
        ]

    def linear(self, bins: int = 5, penalised: bool = False) -> list[Any]:
        # A column and its ramps nearly cancel. Under a weak penalty they get large weights, and
        # later rows, which lie past the last ramp, then get wild predictions.
        dated = self.time is not None or any(column.type == "date" for column in self.columns)
        model: Any = RidgeCV(np.logspace(0.5 if dated else -2, 5 if penalised else 3, 11))
        if self.classes:
            C = _PENALISED / (self.n_numbers + self.n_codes) if penalised else 1.0
            model = LogisticRegression(C=C, max_iter=300, tol=1e-3 / max(1, self.classes / 10))
        elif self._multiplies(True):
            model = LogTarget(model)
        return [DenseEncoder(self.n_codes, self._bins(bins)), model]

    def words(self) -> list[Any]:
        model: Any = Ridge(1.0, solver="sparse_cg", tol=1e-3)
        if self.classes:
            model = LogisticRegression(C=4, max_iter=300)
        elif self._multiplies(True):
            model = LogTarget(model)
        return [TermWeights(len(self._texts), self.n_codes), model]

    @property
    def _texts(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns if column.type == "text")

    @property
    def _time_position(self) -> int:
        """Where the time is in the encoded table. The first part of a date counts its days."""
        table = self.table_encoder()
        if self.time in table.numbers:
            return self.n_codes + table.numbers.index(self.time)
        return self.n_codes + len(table.numbers) + DATE_WIDTH * table.dates.index(self.time)

    @cached_property
    def _sizes(self) -> list[int]:
        """The number of values of each category."""
        return [len(column.categories) for column in self.columns if column.type == "category"]

    @property
    def n_codes(self) -> int:
        """The number of categories, whose codes are the first columns of every matrix."""
        return len(self._sizes)

    @cached_property
    def n_numbers(self) -> int:
        """The number of columns that the numbers, dates and texts become."""
        widths = {"number": 1, "date": DATE_WIDTH, "text": TEXT_WIDTH}
        return sum(widths.get(column.type, 0) + column.ordered for column in self.columns)

    @property
    def _kind(self) -> str:
        return "Classifier" if self.classes else "Regressor"

    @property
    def _rate_factor(self) -> float:
        """A booster grows a tree for each class in every round, so it takes fewer, longer steps."""
        return float(np.sqrt(max(self.classes, 3) / 3))

    @property
    def _rounds(self) -> int:
        return round(_MAX_ROUNDS / self._rate_factor**3) + 100

    def table_encoder(self) -> TableEncoder:
        return table_encoder(self.columns)

    def _generated(self, settings: dict[str, Any]) -> Steps:
        """Return the steps that add columns, and take their entries out of `settings`."""
        steps: Steps = []
        if self.time in self.table_encoder().dates:
            steps.append(("seasons", Seasons(self._time_position)))
        if kept := settings.pop("screen", 0):
            first = FunctionTransformer(first_columns, kw_args={"n": self.n_codes + kept})
            steps += [("screen", Screen(self.n_codes, bool(self.classes))), ("leading", first)]
        if size := settings.pop("aggregates", 0):
            steps.append(("aggregates", Aggregates(self.n_codes, size)))
        if size := settings.pop("arithmetic", 0):
            steps.append(("arithmetic", Arithmetic(self.n_codes, size)))
        least = 2 if settings.get("means") else _MANY_VALUES
        columns = tuple(j for j, size in enumerate(self._sizes) if size > least)
        width = min(self.classes, MAX_ENCODED_CLASSES) if self.classes > 2 else 1
        if (crosses := settings.pop("crosses", 0) // width) or columns:
            steps.append(("means", TargetMeans(self.n_codes, columns, bool(self.classes), crosses)))
        return steps

    def _leaves(self, multiple: float) -> int:
        return round(multiple * np.clip(np.sqrt(self.rows) / 2, 24, 255))

    def _bins(self, wanted: int) -> int:
        return min(wanted, 600 // max(1, self.n_numbers))

    def _multiplies(self, ratios: bool) -> bool:
        return ratios and self.skewed and self.loss == "squared"

    def _stopped(self, booster: Any, patience: float) -> EarlyStopping:
        if self.rows <= _FEW_ROWS:
            return EarlyStopping(booster, round(patience), 0.2, n_splits=3)
        return EarlyStopping(booster, round(patience), validation_fraction(0.8 * self.rows))


def whole_codes(X: np.ndarray, n_codes: int) -> pd.DataFrame:
    """Return the matrix with its codes as integers, as CatBoost wants them."""
    codes = pd.DataFrame(np.nan_to_num(X[:, :n_codes], nan=-1).astype(np.int32))
    return pd.concat([codes, pd.DataFrame(X[:, n_codes:])], axis=1, ignore_index=True)
