"""Every import from scikit-learn's private modules, each with its reason."""

from __future__ import annotations

import importlib
from typing import Any

from sklearn.utils import estimator_html_repr

# A drop-in must raise scikit-learn's own InvalidParameterError, with the same messages.
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions

# Nothing public tells what `set_output` has asked for.
from sklearn.utils._set_output import _get_output_config

__all__ = ["HasMethods", "Interval", "StrOptions", "visual_block", "wants_frames"]


def wants_frames(transformer: Any) -> bool:
    """Whether `set_output` or the global configuration asks `transform` for data frames."""
    return bool(_get_output_config("transform", transformer)["dense"] != "default")


def visual_block(*args: Any, **kwargs: Any) -> Any:
    """Build a box of the notebook diagram, which has no public class.

    Its module moves between releases, but it is always that of `estimator_html_repr`.
    """
    module = importlib.import_module(estimator_html_repr.__module__)
    return module._VisualBlock(*args, **kwargs)
