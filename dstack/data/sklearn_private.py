"""Every import from scikit-learn's private modules, each with its reason."""

from __future__ import annotations

import copy
import importlib
from typing import Any

from sklearn.utils import estimator_html_repr

# A drop-in must raise scikit-learn's own InvalidParameterError, with the same messages.
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions

# Nothing public tells what `set_output` has asked for.
from sklearn.utils._set_output import _get_output_config

__all__ = [
    "HasMethods",
    "Interval",
    "StrOptions",
    "metric_of",
    "visual_block",
    "wants_frames",
    "with_metric",
]


def wants_frames(transformer: Any) -> bool:
    """Whether `set_output` or the global configuration asks `transform` for data frames."""
    return bool(_get_output_config("transform", transformer)["dense"] != "default")


def visual_block(*args: Any, **kwargs: Any) -> Any:
    """Build a box of the notebook diagram, which has no public class.

    Its module moves between releases, but it is always that of `estimator_html_repr`.
    """
    module = importlib.import_module(estimator_html_repr.__module__)
    return module._VisualBlock(*args, **kwargs)


def metric_of(scorer: Any) -> tuple[Any, dict[str, Any], Any] | None:
    """Return the metric, keywords and response method given to `make_scorer`; None for a function.

    Nothing public reads them back.
    """
    if not hasattr(scorer, "_score_func"):
        return None
    return scorer._score_func, dict(scorer._kwargs), scorer._response_method


def with_metric(scorer: Any, metric: Any, keywords: dict[str, Any]) -> Any:
    """Return a copy of a scorer with another metric, and the same sign and metadata requests."""
    changed = copy.copy(scorer)
    changed._score_func, changed._kwargs = metric, keywords
    return changed
