"""Models that correct the first layer's pooled prediction, from its disagreements and from X.

The usual second layer learns from the other folds' held-out predictions. Those come from models
that have seen this fold's targets, and a flexible model can read the targets back out of them. Here
every member stays inside one fold: it learns from two thirds of that fold's rows and predicts the
rest, and no model behind any of its inputs has seen any of them. New rows get the members' mean.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from dstack.auto.encoders import DenseEncoder, TableEncoder
from dstack.auto.forest import Forest
from dstack.auto.learner import Learner
from dstack.auto.problem import AutoProblem
from dstack.auto.sizing import Shape
from dstack.combine.pool import FLOOR, PoolClassifier, PoolRegressor
from dstack.data.libraries import import_errors, remedy
from dstack.data.messages import record
from dstack.engine.job import Done, Failed, Job, Plan, Settings
from dstack.engine.run import run
from dstack.engine.threads import current
from dstack.engine.warnings import warn
from dstack.models.columns import to_columns
from dstack.plan.fit import Model
from dstack.plan.folds import Training
from dstack.scoring.losses import default_losses
from dstack.stacking.fit.results import Results
from dstack.stacking.fitted.predictor import LaterLayer

PREFIX = "layer2-"
PARTS = 3
LEAST_ROWS, MOST_ROWS = 1_000, 200_000
STANDARD_ERRORS = 2.5
"""By how many of these its gain must exceed nothing, for a second-layer model to be used."""

_MOST_CLASSES = 5
_SECONDS_PER_ROW = {"lightgbm": 1.2e-4, "extra-trees": 2.2e-4}


def kinds_for(shape: Shape) -> dict[str, float]:
    """Return the kinds of member that suit a table, each with the seconds of all its fits."""
    if not LEAST_ROWS <= shape.rows <= MOST_ROWS or shape.classes > _MOST_CLASSES:
        return {}
    outputs = shape.classes if shape.classes > 2 else 1
    size = shape.rows * outputs * (0.5 + (shape.one_hots + shape.numbers + 8 * outputs) / 70)
    suits = {"lightgbm": True, "extra-trees": outputs == 1}
    return {kind: size * seconds for kind, seconds in _SECONDS_PER_ROW.items() if suits[kind]}


def library_works(kind: str) -> bool:
    """Import the library that a kind of member needs. If that fails, say so in the notes."""
    if errors := import_errors([kind] if kind == "lightgbm" else []):
        record(f"The second layer has no LightGBM model. {remedy(errors)}")
    return not errors


class SecondLayer(LaterLayer, Learner):
    """The mean of members that each correct the pooled prediction.

    Its X is the columns of the models in `inputs`, followed by a `TableEncoder`'s matrix.
    """

    members_: list[Any]

    def __init__(self, classify: bool, inputs: Sequence[str], table: TableEncoder) -> None:
        self.classify = classify
        self.inputs = inputs
        self.table = table

    def matrix(self, blocks: Mapping[str, np.ndarray], rows: pd.DataFrame) -> np.ndarray:
        """Return X, from the first layer's columns and the converted rows."""
        return np.hstack([*(blocks[name] for name in self.inputs), self.table.transform(rows)])

    def learn_views(self, X: np.ndarray, width: int, y: np.ndarray, weight: np.ndarray) -> None:
        """Fit what all members share: the pool of the first `width` columns, and the encoding."""
        pool = (PoolClassifier if self.classify else PoolRegressor)(len(self.inputs))
        self.pool_, self.width_ = pool.fit(X[:, :width], y, weight), width
        self.encoder_ = DenseEncoder(len(self.table.categories)).fit(X[:, width:])
        self.centre_, self.spread_ = float(y.mean()), float(y.std()) or 1.0
        if self.classify:
            self.classes_ = pool.classes_

    def views(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pool's margins, and those with each model's distance to them and the rows."""
        Z = X[:, : self.width_]
        if self.classify:
            pooled = self.pool_.predict_proba(Z)
            pooled, binary = (pooled[:, 1:], True) if pooled.shape[1] == 2 else (pooled, False)
            base, each = (
                np.log(np.maximum(p, least) / (np.maximum(1 - p, least) if binary else 1))
                for p, least in [(pooled, 1e-12), (Z, FLOOR)]
            )
        else:
            pooled = self.pool_.predict(Z)[:, None]
            base, each = ((values - self.centre_) / self.spread_ for values in (pooled, Z))
        distances = each - np.tile(base, len(self.inputs))
        rows = self.encoder_.transform(X[:, self.width_ :])
        return base, np.concatenate([base, distances, rows], axis=1, dtype=np.float32)

    def columns_from(self, blocks: Mapping[str, np.ndarray], X: pd.DataFrame) -> np.ndarray:
        """Return the model's columns for level 2."""
        return self.as_columns(self._outputs(self.matrix(blocks, X)))

    def as_columns(self, output: np.ndarray) -> np.ndarray:
        """Return probabilities or values as the columns that level 2 takes."""
        if not self.classify:
            return output
        return to_columns(output, "predict_proba", self.classes_)

    def in_units(self, output: np.ndarray) -> np.ndarray:
        """Return members' output as probabilities, or as values in the target's unit."""
        return output if self.classify else self.centre_ + self.spread_ * output

    def _outputs(self, X: np.ndarray) -> np.ndarray:
        base, views = self.views(X)
        total = sum(_corrected(member, self.classify, base, views) for member in self.members_)
        return self.in_units(np.asarray(total) / len(self.members_))


def fit_second_layer(
    problem: AutoProblem,
    training: Training,
    models: Sequence[Model],
    results: Results,
    kinds: Sequence[str],
    settings: Settings,
) -> list[Model]:
    """Return the second-layer models that beat the pool of `models`, and add their results.

    Each counts as one fit, which holds every fold's predictions. Those that are late are left out.
    """
    target, rows = problem.target, training.among_all(np.arange(training.n_rows))
    y, tests = target.y[rows], [test for _, test in training.folds]
    weight = target.metadata.get("sample_weight", np.ones(len(target.y)))[rows]
    oof = {model.name: results.oof(model, training) for model in models}
    width = sum(block.shape[1] for block in oof.values())
    shared = SecondLayer(target.classes is not None, list(oof), problem.recipes.table_encoder())
    X = shared.matrix(oof, problem.X.iloc[rows])
    shared.learn_views(X, width, y, weight)
    base, views = shared.views(X)
    groups = target.metadata.get("groups")
    units = _units(X[:, width:] if groups is None else groups[rows])

    scaled = y if shared.classify else (y - shared.centre_) / shared.spread_
    inputs = {
        f"__layer2-{i}": [each[test] for each in (base, views, scaled, weight, units % PARTS)]
        for i, test in enumerate(tests)
    }
    body = partial(_fit_fold, shared.classify, problem.random_state or 0)
    jobs = [
        Job(f"{PREFIX}{kind}-fold-{i}", partial(body, kind), (key,), PREFIX + kind)
        for kind in kinds
        for i, key in enumerate(inputs)
    ]
    done: dict[str, Done] = {}
    with suppress(TimeoutError):
        for outcome in run(Plan(tuple(jobs), inputs), settings):
            if isinstance(outcome, Done):
                done[outcome.key] = outcome
            elif isinstance(outcome, Failed):
                warn(f"{outcome.key} is left out of the stack: {outcome.error!r}")

    pooled, found = _linked(base, shared.classify), []
    for name in (PREFIX + kind for kind in kinds):
        keys = [job.key for job in jobs if job.cost_class == name]
        if not done.keys() >= set(keys):
            continue
        fits, layer, output = [done[key] for key in keys], copy.copy(shared), pooled.copy()
        layer.members_ = [member for fit in fits for member in fit.value[0]]
        output[np.concatenate(tests)] = np.concatenate([fit.value[1] for fit in fits])
        if not _is_better(output, pooled, scaled, weight, units):
            continue
        outer = None
        if training.whole.test is not None:
            blocks = {model.name: results.outer_columns(model, training) for model in models}
            outer = layer.columns_from(blocks, problem.X.iloc[np.asarray(training.whole.test)])
        found.append(Model(name, layer, problem.parameters.stack_method, cross_fitted=True))
        held_out = layer.as_columns(layer.in_units(output))
        results.add_cross_fitted(found[-1], training, fits, held_out, outer)
    return found


def _units(keys: np.ndarray) -> np.ndarray:
    """Number the rows so that equal ones, or those of a group, share a number and stay together."""
    hashes = pd.util.hash_pandas_object(pd.DataFrame(keys), index=False)
    return pd.factorize(hashes, sort=True)[0]


def _is_better(
    output: np.ndarray, pooled: np.ndarray, y: np.ndarray, weight: np.ndarray, units: np.ndarray
) -> bool:
    """Whether going half way from the pooled output to this one clearly lowers the loss."""

    def losses(each: np.ndarray) -> np.ndarray:
        return default_losses(each[:, 0] if each.shape[1] == 1 else each, y)

    gains = np.bincount(units, weight * (losses(pooled) - losses((pooled + output) / 2)))
    return bool(gains.mean() > STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)))


def _fit_fold(
    classify: bool, seed: int, kind: str, fold: list[np.ndarray]
) -> tuple[list[Any], np.ndarray]:
    """Return a fold's members, and each row's output from the one that did not learn from it."""
    base, views, y, weight, parts = fold
    members, output = [], _linked(base, classify)
    for part in range(PARTS):
        train, test = (parts != part) & (weight > 0), parts == part
        if train.sum() > 1 and test.any():
            fit = _booster if kind == "lightgbm" else _forest
            members.append(
                fit(classify, seed + part, base[train], views[train], y[train], weight[train])
            )
            output[test] = _corrected(members[-1], classify, base[test], views[test])
    return members, output


def _booster(
    classify: bool, seed: int, base: np.ndarray, views: np.ndarray, y: np.ndarray, weight: Any
) -> Any:
    import lightgbm

    width = base.shape[1]
    settings = {
        "objective": "l2" if not classify else "binary" if width == 1 else "multiclass",
        "num_class": width, "learning_rate": 0.03, "num_leaves": 16, "lambda_l2": 10,
        "extra_trees": True, "feature_fraction": 0.5, "max_bin": 63, "force_col_wise": True,
        "seed": seed, "verbose": -1, "num_threads": 1,
    }  # fmt: skip
    start = base if width > 1 else base[:, 0]
    return lightgbm.train(settings, lightgbm.Dataset(views, y, weight=weight, init_score=start))


def _forest(
    classify: bool, seed: int, base: np.ndarray, views: np.ndarray, y: np.ndarray, weight: Any
) -> Forest:
    residuals = y - _linked(base, classify)[:, -1]
    return Forest(False, 20, 0.3, 5, random_state=seed).fit(views, residuals, weight)


def _corrected(member: Any, classify: bool, base: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Return a probability per class, or a column of standardised values."""
    if not isinstance(member, Forest):
        change = member.predict(views, raw_score=True, num_threads=current() or 0)
        return _linked(base + change.reshape(base.shape), classify)
    before = _linked(base, classify)[:, -1]
    after = before + member.predict(views)
    if not classify:
        return after[:, None]
    # A change in probability could make a class impossible.
    after = np.clip(after, before / 4, 1 - (1 - before) / 4)
    return np.column_stack([1 - after, after])


def _linked(margins: np.ndarray, classify: bool) -> np.ndarray:
    if not classify:
        return margins.copy()
    return softmax(margins if margins.shape[1] > 1 else np.c_[0 * margins, margins], axis=1)
