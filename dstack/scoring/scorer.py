"""Apply a metric to rows of a known target, and check that it suits that target."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names

from dstack.data.labels import Classes
from dstack.engine.warnings import collecting
from dstack.scoring.losses import Loss
from dstack.scoring.metric import Metric, ScorerReadsX, rarer_class
from dstack.scoring.predictions import Precomputed, for_model, perfect_columns

_REGRESSION_NAME = re.compile("r2|explained_variance|.*_(error|error_score|deviance)")
_TRIAL_ROWS = 200


@dataclass(frozen=True)
class Scorer:
    """A metric, with the target that it compares against: values, or class codes."""

    metric: Metric
    y: np.ndarray
    weight: np.ndarray | None

    @classmethod
    def of(
        cls, scoring: Any, y: np.ndarray, classes: Classes, weight: Any, *, probabilities: bool
    ) -> Scorer:
        """Resolve `scoring`, whose default depends on whether all have `probabilities`."""
        metric = Metric.of(scoring, classes, rarer_class(y, classes), probabilities=probabilities)
        return cls(metric, y, weight)

    @property
    def name(self) -> str:
        """The metric's name."""
        return self.metric.name

    def score(self, who: str, model: Precomputed, X: Any, rows: np.ndarray | slice) -> float:
        """Score the predictions for X, which belongs to `rows`; NaN if those have no weight."""
        weight = None if self.weight is None else self.weight[rows]
        if weight is not None and not weight.any():
            return np.nan
        try:
            return self.metric.score(model, X, self.y[rows], weight)
        except Exception as error:
            given = "" if weight is None else " The scorer is given sample_weight."
            error.add_note(
                f"Raised by scoring={self.name!r} on {who}, whose held-out predictions support "
                f"only the methods {sorted(model.methods)}.{given}"
            )
            raise


def mean_and_std(scores: Sequence[float]) -> tuple[float, float]:
    """Summarise the folds on which the score is defined."""
    defined = [score for score in scores if not np.isnan(score)] or [np.nan]
    return float(np.mean(defined)), float(np.std(defined))


def check_scoring_suits(scoring: Any, y: np.ndarray, classes: Classes, weight: Any) -> None:
    """Raise a ValueError unless the scorer can score good predictions of y (values or codes)."""
    if scoring is None:
        return
    metric = Metric.of(scoring, classes, rarer_class(y, classes))
    # A regression metric can be computed from numeric labels, but that is seldom intended.
    named = isinstance(scoring, str)
    if named and bool(_REGRESSION_NAME.fullmatch(metric.name)) != (classes is None):
        kind, example = (
            ("regression", "'f1_macro'") if classes is not None else ("classes", "'mae'")
        )
        raise ValueError(
            f"scoring={scoring!r} is a metric for {kind}, and y {_described(classes)}. Use one "
            f"such as {example}."
        )
    rows = _trial_rows(y, classes, weight)
    columns = perfect_columns("probability", y[rows], classes)
    model = for_model("probability", classes)
    if classes is None:  # Whole numbers would be mistaken for labels.
        columns += (columns.std() or 1) * np.linspace(0.001, 0.01, len(rows))[:, None]
    elif not (named or metric.of_probabilities):  # The scorer may want margins.
        margins = for_model("margin", classes).methods["decision_function"]
        model = Precomputed({**model.methods, "decision_function": margins}, classes)
    try:
        with collecting(), suppress(ArithmeticError):
            metric.score(model, columns, y[rows], None if weight is None else weight[rows])
    except ScorerReadsX:
        raise
    except Exception as error:
        variants = [name for name in get_scorer_names() if name.startswith(f"{metric.name}_")]
        hint = f" Its variants are {', '.join(variants)}." if variants else ""
        if weight is not None:
            hint += " The scorer is given sample_weight."
        raise ValueError(
            f"scoring={metric.name!r} does not suit y, which {_described(classes)}: "
            f"{str(error).rstrip('.')}.{hint}"
        ) from error


def race_loss(scoring: Any, classes: Classes) -> Loss:
    """Return the loss of a row that is nearest to the scorer: log loss for any classifier."""
    if classes is not None:
        return "log"
    metric = Metric.of(scoring, classes)
    return metric.loss or ("absolute" if "absolute" in metric.name else "squared")


def _described(classes: Classes) -> str:
    if isinstance(classes, list):
        return f"has {len(classes)} labels per row"
    return "holds values" if classes is None else f"has {len(classes)} classes"


def _trial_rows(y: np.ndarray, classes: Classes, weight: Any) -> np.ndarray:
    """Return a few rows, among them each class, each column's extremes and one with weight."""
    rows = [np.arange(min(len(y), _TRIAL_ROWS)), y.argmin(axis=0), y.argmax(axis=0)]
    if isinstance(classes, np.ndarray):
        rows.append(np.unique(y, return_index=True)[1])
    if weight is not None:
        rows.append(weight.argmax())
    return np.unique(np.hstack(rows))
