"""The base models that `dstack fit` stacks. They differ in kind, so that their errors differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import QuantileTransformer, SplineTransformer, StandardScaler

from dstack import EarlyStopping, Subsample
from dstack.cli.encoders import as_codes, as_dense, widths
from dstack.cli.options import Request
from dstack.cli.training import Training

_MATRIX_CELLS = 50_000_000
_FOREST_ROWS = 200_000
_LANDMARKS = 300


def base_models(request: Request, data: Training) -> list[tuple[str, Any]]:
    """Return the models that were asked for, set for this table."""
    maker = _Maker(request, data)
    leaves = int(np.clip(np.sqrt(data.table.rows) / 2, 24, 255))
    # Gamma loss makes effects multiply, as they do in prices and durations.
    ratios = {"objective": "gamma", "metric": "l2"} if maker.skewed else {}
    recipes = {
        "lightgbm": lambda: maker.booster(
            30, learning_rate=0.06, num_leaves=leaves, min_child_samples=10, max_bin=127,
            colsample_bytree=0.7, subsample=0.8, subsample_freq=1,
        ),
        "lightgbm-extra": lambda: maker.booster(
            100, learning_rate=0.07, num_leaves=leaves, min_child_samples=10, extra_trees=True
        ),
        "lightgbm-shallow": lambda: maker.booster(
            100, learning_rate=0.1, num_leaves=8, max_depth=4, min_child_samples=5,
            colsample_bytree=0.5, **ratios,
        ),
        "extra-trees": lambda: maker.forest("ExtraTrees", max_features=0.5),
        "forest": lambda: maker.forest("RandomForest", max_features=0.33),
        "linear": maker.linear,
        "kernel": maker.kernel,
    }  # fmt: skip
    return [(name, recipes[name]()) for name in request.models]


@dataclass
class _Maker:
    request: Request
    data: Training

    def __post_init__(self) -> None:
        data, self.seed = self.data, self.request.seed
        self.classes = len(data.target.classes or ())
        self.kind = "Classifier" if self.classes else "Regressor"
        self.skewed = (
            data.table.in_memory
            and not self.classes
            and data.y.min() > 0
            and pd.Series(data.y).skew() > 1
        )
        self.labels, self.one_hots, self.numbers = widths(data.table.columns)

    def booster(self, patience: int, **settings: Any) -> Any:
        import lightgbm

        if self.labels:
            settings["categorical_column"] = list(range(self.labels))
        booster = getattr(lightgbm, f"LGBM{self.kind}")(
            n_estimators=2000, reg_lambda=1, min_data_per_group=20, cat_smooth=20,
            max_cat_to_onehot=8, force_col_wise=True, verbose=-1, **settings,
        )  # fmt: skip
        steps = [as_codes(self.data.table.columns, self.seed), EarlyStopping(booster, patience)]
        return self._within(_MATRIX_CELLS // (self.labels + self.numbers), *steps)

    def forest(self, family: str, max_features: float) -> Any:
        forest = getattr(ensemble, family + self.kind)(
            # Without a refit, the five folds' forests predict together.
            n_estimators=100 if self.request.time else 40,
            criterion="entropy" if self.classes else "squared_error",
            max_features=max_features,
            # Larger leaves keep the model file from growing with the rows and the classes.
            min_samples_leaf=max(
                2, min(self.data.table.rows, _FOREST_ROWS) * (10 + self.classes) // 50_000
            ),
        )
        most = min(_FOREST_ROWS, _MATRIX_CELLS // (self.one_hots + self.numbers))
        return self._within(most, self._scaled(), forest)

    def linear(self) -> Any:
        ranks = QuantileTransformer(n_quantiles=50, random_state=self.seed)
        curves = as_dense(self.data.table.columns, self.seed, ranks, SplineTransformer(4, 2))
        most = _MATRIX_CELLS // (self.one_hots + 5 * self.numbers) // 4  # ridge makes copies
        return self._within(most, curves, self._ridge(1))

    def kernel(self) -> Any:
        gamma = 0.25 / (self.numbers + self.labels / 2)
        features = Nystroem(gamma=gamma, n_components=_LANDMARKS)
        most = _MATRIX_CELLS // (self.one_hots + self.numbers + _LANDMARKS) // 4
        return self._within(most, self._scaled(), features, self._ridge(20))

    def _scaled(self) -> Any:
        return as_dense(self.data.table.columns, self.seed, StandardScaler())

    def _ridge(self, C: float) -> Any:
        if self.classes:
            model = LogisticRegression(max_iter=1000, tol=1e-3)
            # scikit-learn 1.10 deprecates C for its inverse.
            penalty = {"alpha": 1 / C} if "alpha" in model.get_params() else {"C": C}
            return model.set_params(**penalty)
        ridge = RidgeCV(np.logspace(-3, 3, 13))
        if not self.skewed:
            return ridge
        return TransformedTargetRegressor(ridge, func=np.log, inverse_func=np.exp)

    def _within(self, most_rows: int, encoder: Any, *steps: Any) -> Any:
        """Return a pipeline that learns from a sample, where all the rows would be too many."""
        *middle, last = steps
        pipeline = Pipeline([("encode", encoder), *(("map", s) for s in middle), ("model", last)])
        fits = self.data.table.in_memory and self.data.table.rows <= most_rows
        return pipeline if fits else Subsample(pipeline, most_rows)
