"""The verdict on a stack."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from dstack.stacking.docstrings import with_shared_text


@with_shared_text
class Evaluation:
    """The result of `evaluate`. Print it to read the verdict.

    "Inconclusive" means that `interval` includes zero. If even its upper end would not
    justify running several models, use one model. Otherwise, more rows will narrow the
    interval. If you try many stacks on the same rows, the best verdict is optimistic.

    `evaluate` creates this object, so you do not need the parameters below.

    Parameters
    ----------
    scores : pandas.DataFrame
        The scores on the outer folds.
    picks : pandas.Series
        The name of the base model that each outer fold's training rows would pick.
    overlap : float
        The number of test rows for each training row.
    scoring : str
        The name of the metric.

    Attributes
    ----------
    scores : pandas.DataFrame
        A row for each outer fold, with a column for each base model and one for "stack".
        Greater is better.
    gain : float
        The stack's mean score, minus the mean score of the base model that each outer
        fold's own training rows would pick. The best column of `scores` can look better
        than that, because it is picked with hindsight.
    interval : tuple of (float, float)
        An approximate 95% confidence interval for the gain. It is widened as Nadeau and
        Bengio (2003) propose, because the folds share training rows. With only one outer
        fold it is unbounded.

    See Also
    --------
    evaluate : Runs the nested cross-validation.

    Examples
    --------
    $diabetes_stack
    >>> from dstack import evaluate
    >>> result = evaluate(stack, X, y, scoring="r2")
    >>> result.scores.mean().round(2).to_dict()
    {'ridge': 0.48, 'knn': 0.38, 'stack': 0.48}
    >>> low, high = result.interval
    >>> low < 0 < high
    True
    """

    def __init__(
        self, scores: pd.DataFrame, picks: pd.Series, overlap: float, scoring: str
    ) -> None:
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
