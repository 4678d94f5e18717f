"""Which of a table's columns a model depends on, measured by shuffling each in turn."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.inspection import permutation_importance

from dstack.auto.configurations import NAMES
from dstack.auto.folds import choose_folds
from dstack.auto.sample import Sample
from dstack.auto.table import TypedTable
from dstack.auto.variants import parent_of
from dstack.data.labels import codes_of
from dstack.data.messages import taking_notes
from dstack.plan.folds import is_count
from dstack.scoring.metric import Metric

MOST_ROWS = 2_000
MOST_COLUMNS = 300
_LEADING_MODELS = 3
_MOST_ROWS_TO_FIT = 50_000


def held_out_importances(
    stack: Any, table: TypedTable, metadata: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Return the columns' importances for an AutoStack's leading models, on rows set aside.

    The stack itself has learnt from every row, and would seem to need a column that it memorised.
    The rows are set aside as AutoStack holds them out, so that copies and later rows do not leak.
    `metadata` is that of the table's sample.
    """
    sample = replace(table, X=table.sample, rows=len(table.sample))
    cv = 4 if is_count(stack.cv) else stack.cv
    rows = Sample(sample, {"y": table.sample_y, **metadata}, cv, 0, is_classifier(stack))
    model = clone(stack).set_params(budget=None, models=_leading(stack), refit=True)
    model.set_params(cv=2 if is_count(stack.cv) else stack.cv)
    rng, metric = np.random.default_rng(0), stack.fitted_.metric()
    with warnings.catch_warnings(action="ignore"), taking_notes():  # The fit itself gave them.
        choose_folds(rows, stack.time, sample.rows)
        *_, (train, test) = rows.cv.split(rows.X.X, rows.given["y"], rows.given.get("groups"))
        test = rng.permutation(test)[:MOST_ROWS]
        X, given = rows.X.X.iloc[test], {name: v[test] for name, v in rows.given.items()}
        rows.take(np.sort(rng.permutation(train)[:_MOST_ROWS_TO_FIT]))
        model.fit(rows.X, rows.given["y"], **{name: rows.given[name] for name in metadata})
    y = given["y"] if metric.classes is None else codes_of(given["y"], metric.classes)
    return column_importances(model, X, y, given.get("sample_weight"), metric)


def _leading(stack: Any) -> Sequence[str]:
    shares = getattr(stack, "weights_", None) or stack.contributions_
    ranked = sorted(stack.leaderboard().index, key=lambda name: -shares.get(name, 0))
    names = [name for name in dict.fromkeys(map(parent_of, ranked)) if name in NAMES]
    return names[:_LEADING_MODELS]


def column_importances(
    model: Any,
    X: pd.DataFrame,
    y: np.ndarray,
    weight: np.ndarray | None,
    metric: Metric,
    prepare: Callable[[pd.DataFrame], Any] = lambda X: X,
) -> pd.DataFrame:
    """Return how much the score falls when each column is shuffled, the greatest `mean` first.

    y holds values or class codes. The model is given what `prepare` makes of X.
    """
    classes: Any = metric.classes

    def score(model: Any, X: pd.DataFrame, y: np.ndarray) -> float:
        if classes is None:
            output = np.ravel(model.predict(prepare(X)))
        elif metric.of_labels or not hasattr(model, "predict_proba"):
            output = np.eye(len(classes))[codes_of(np.ravel(model.predict(prepare(X))), classes)]
        else:
            # A model that was fitted on some of the rows may lack a rare class.
            output = np.zeros((len(X), len(classes)))
            output[:, codes_of(model.classes_, classes)] = model.predict_proba(prepare(X))
        return -metric.loss_of(output, y, weight)

    repeats = int(np.clip(100 // X.shape[1], 2, 5))
    with np.errstate(invalid="ignore"):
        found = permutation_importance(
            model, X, y, scoring=score, n_repeats=repeats, random_state=0
        )
    table = pd.DataFrame({"mean": found.importances_mean, "std": found.importances_std}, X.columns)
    return table.sort_values("mean", ascending=False, kind="stable")
