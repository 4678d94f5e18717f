"""The verdict on a stack."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats


class Evaluation:
    """What `evaluate` found. It prints as a short verdict.

    Attributes
    ----------
    scores : pandas.DataFrame
        A row per outer fold; a column per base model, and "stack". Greater is better.
    gain : float
        The stack's mean score, less that of the single model which each outer fold's own
        training rows would pick.
    interval : tuple of two floats
        An approximate 95% interval for the gain; unbounded with only one outer fold.
    """

    def __init__(
        self, scores: pd.DataFrame, picks: pd.Series, overlap: float, scoring: str
    ) -> None:
        """`picks` names each fold's single model; `overlap` is test rows per training row."""
        single = pd.Series({fold: scores.at[fold, name] for fold, name in picks.items()})
        gains = (scores["stack"] - single).dropna()
        self.scores = scores
        self.gain = float(gains.mean())
        self.interval = _interval(gains.to_numpy(), overlap)
        self._single, self._picks, self._scoring = single[gains.index], picks[gains.index], scoring

    def __repr__(self) -> str:
        if self._picks.empty:
            return f"The verdict is inconclusive: {self._scoring} is undefined on every fold."
        low, high = self.interval
        verdict = "The verdict is inconclusive: the stack may be no better than one model."
        if low > 0:
            verdict = "The stack is better than the best single model."
        elif high < 0:
            verdict = "The stack is worse than the best single model."
        picks = ", ".join(f"{name} in {n}" for name, n in self._picks.value_counts().items())
        single = self._single.mean()
        return (
            f"{verdict}\n"
            f"Mean {self._scoring} over {len(self._picks)} outer fold(s); greater is better:\n"
            f"  stack         {single + self.gain: .5g}\n"
            f"  single model  {single: .5g}  (picked: {picks})\n"
            f"  gain          {self.gain:+.3g}  (95% interval {low:+.3g} to {high:+.3g})"
        )


def _interval(gains: np.ndarray, overlap: float) -> tuple[float, float]:
    """Folds share training rows, so Nadeau and Bengio (2003) add `overlap` to the usual 1 / k."""
    if len(gains) < 2:
        return -np.inf, np.inf
    error = np.sqrt((1 / len(gains) + overlap) * gains.var(ddof=1))
    reach = stats.t.ppf(0.975, len(gains) - 1) * error
    return float(gains.mean() - reach), float(gains.mean() + reach)
