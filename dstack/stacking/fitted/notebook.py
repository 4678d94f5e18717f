"""Show a fitted stack's scores in a notebook."""

from __future__ import annotations

import copy
import html
from contextlib import suppress
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils import estimator_html_repr

from dstack.engine.warnings import collecting
from dstack.models.average import FoldAverage
from dstack.stacking.fitted.stack import FittedStack


def as_html(stack: Any) -> str:
    """Return scikit-learn's diagram of a stack's estimator and, if it is fitted, its scores."""
    if not hasattr(stack, "fitted_"):
        return estimator_html_repr(stack)
    # The diagram reads `estimators_`, which would end the sharing of steps that speeds predicting.
    twin = copy.copy(stack)
    twin.estimators_ = [_shell(model) for model in stack.fitted_.predictor.estimators]
    with collecting():
        return _scores(stack.fitted_) + estimator_html_repr(twin)


def _scores(fitted: FittedStack) -> str:
    shown = ""
    # A stack with no folds, or whose scorer fails, is still shown.
    with suppress(Exception):
        scores = fitted.cv_scores()
        said = (
            f"Held-out {scores.attrs['scoring']} (greater is better): stack {scores['stack']:.4g}, "
            f"best single model {scores['single model']:.4g} ({scores.attrs['model']}), "
            f"constant answer {scores['constant']:.4g}."
        )
        shown += f"<p>{html.escape(said)}</p>"
    with suppress(Exception):
        table = fitted.leaderboard()
        if weights := fitted.predictor.level2.weights:
            table["weight"] = [weights.get(name, 0.0) for name in table.index]
        table = table if fitted.log.fits else table.drop(columns="fit_seconds")
        shown += table.rename_axis(None).to_html(float_format="{:.4g}".format)
    return shown


def _shell(model: Any) -> Any:
    """Return a copy with its own list of steps. The steps themselves are shared."""
    if type(model) is Pipeline:
        return copy.copy(model).set_params(steps=list(model.steps))
    if type(model) is FoldAverage:
        model = copy.copy(model)
        model.estimators_ = list(map(_shell, model.estimators_))
    return model
