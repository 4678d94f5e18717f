"""Apply a scikit-learn scorer to held-out rows, for the leaderboard and for `evaluate`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring, log_loss

from dstack.data.labels import Classes, decode_labels
from dstack.scoring.predictions import StandIn


@dataclass(frozen=True)
class Scorer:
    """A scorer, with the truth that it compares against."""

    name: str
    scorer: Any
    truth: np.ndarray
    weight: np.ndarray | None

    @classmethod
    def of(
        cls, scoring: Any, y: np.ndarray, classes: Classes, weight: Any, *, probabilities: bool
    ) -> Scorer:
        """Resolve `scoring`, whose default depends on whether all have `probabilities`."""
        if scoring is None and classes is None:
            scoring = "neg_root_mean_squared_error"
        elif scoring is None:
            scoring = "neg_log_loss" if probabilities else "accuracy"
        if not (isinstance(scoring, str) or callable(scoring)):
            raise ValueError(f"scoring must be one scorer or one scorer's name, got {scoring!r}.")
        name = scoring if isinstance(scoring, str) else getattr(scoring, "__name__", "score")
        own = scoring == "neg_log_loss" and classes is not None
        scorer = _neg_log_loss if own else check_scoring(scoring=scoring)
        return cls(name, scorer, y if classes is None else decode_labels(y, classes), weight)

    def score(self, who: str, stand_in: StandIn, X: Any, rows: np.ndarray) -> float:
        """Score the answers to X, which belongs to `rows`; NaN if those have no weight."""
        keywords = {} if self.weight is None else {"sample_weight": self.weight[rows]}
        if keywords and not keywords["sample_weight"].any():
            return np.nan
        try:
            return float(self.scorer(stand_in, X, self.truth[rows], **keywords))
        except Exception as error:
            given = " The scorer is given sample_weight." if keywords else ""
            error.add_note(
                f"Raised by scoring={self.name!r} on {who}, whose held-out predictions answer "
                f"only {sorted(stand_in.methods)}.{given}"
            )
            raise


def mean_and_std(scores: Sequence[float]) -> tuple[float, float]:
    """Summarise the folds on which the score is defined."""
    defined = [score for score in scores if not np.isnan(score)] or [np.nan]
    return float(np.mean(defined)), float(np.std(defined))


def _neg_log_loss(model: Any, X: Any, y: np.ndarray, sample_weight: Any = None) -> float:
    """scikit-learn's scorer refuses a fold that lacks a class, and misreads multilabel targets."""
    proba, labels = model.predict_proba(X), model.classes_
    if y.ndim == 2:
        sample_weight = None if sample_weight is None else sample_weight.repeat(y.shape[1])
        y, proba, labels = y.ravel() > 0, proba.ravel(), [False, True]
    return -log_loss(y, proba, labels=labels, sample_weight=sample_weight)
