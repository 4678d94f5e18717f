"""Make an unfitted copy of an estimator."""

from __future__ import annotations

from typing import Any

from sklearn.base import clone


def fresh(estimator: Any) -> Any:
    """Clone, also where a constructor keeps an equal copy of a parameter and not the object.

    CatBoost does that with lists and dicts, such as `cat_features`, and `clone` refuses it.
    """
    try:
        return clone(estimator, safe=False)
    except RuntimeError:
        if isinstance(estimator, list | tuple):
            return type(estimator)(map(fresh, estimator))
        parameters = {k: fresh(v) for k, v in estimator.get_params(deep=False).items()}
        twin = type(estimator)(**parameters)
        if repr(sorted(twin.get_params(deep=False).items())) != repr(sorted(parameters.items())):
            raise
        return twin
