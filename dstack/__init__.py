"""Parallel, distributed stacking on Dask.

StackingClassifier, StackingRegressor      stack your own models, as in scikit-learn
AutoStackClassifier, AutoStackRegressor    build a stack for a raw table
BlendClassifier, BlendRegressor            combine predictions that were made elsewhere
evaluate                                   test whether a stack beats its best model
explain                                    show which columns led to a prediction
save, load                                 write and read model files
EarlyStopping                              stop a booster early, without a leak
Incremental, Blockwise, Subsample          fit models on data larger than memory
AsWritten                                  give a model in AutoStack the original text
plot, functional                           pictures, and a textbook's functions

`help(dstack.StackingClassifier)`, for example, gives the parameters and an example.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dstack import legacy as _legacy  # noqa: F401

if TYPE_CHECKING:
    from dstack.auto.as_written import AsWritten
    from dstack.auto.estimators import AutoStackClassifier, AutoStackRegressor
    from dstack.evaluation.nested import evaluate
    from dstack.evaluation.verdict import Evaluation
    from dstack.explanation import explain
    from dstack.stacking.blend import BlendClassifier, BlendRegressor
    from dstack.stacking.classifier import StackingClassifier
    from dstack.stacking.regressor import StackingRegressor
    from dstack.storage import load, save
    from dstack.wrappers.blockwise import Blockwise
    from dstack.wrappers.early_stopping import EarlyStopping
    from dstack.wrappers.incremental import Incremental
    from dstack.wrappers.subsample import Subsample

__version__ = "0.3.0"

__all__ = [
    "AsWritten",
    "AutoStackClassifier",
    "AutoStackRegressor",
    "BlendClassifier",
    "BlendRegressor",
    "Blockwise",
    "EarlyStopping",
    "Evaluation",
    "Incremental",
    "StackingClassifier",
    "StackingRegressor",
    "Subsample",
    "evaluate",
    "explain",
    "load",
    "save",
]

# Names are imported on first use, because every worker process and every run of the command line
# imports this package and needs little of it.
_HOMES = {
    "AsWritten": "auto.as_written",
    "AutoStackClassifier": "auto.estimators",
    "AutoStackRegressor": "auto.estimators",
    "BlendClassifier": "stacking.blend",
    "BlendRegressor": "stacking.blend",
    "Blockwise": "wrappers.blockwise",
    "EarlyStopping": "wrappers.early_stopping",
    "Evaluation": "evaluation.verdict",
    "evaluate": "evaluation.nested",
    "explain": "explanation",
    "Incremental": "wrappers.incremental",
    "load": "storage",
    "save": "storage",
    "StackingClassifier": "stacking.classifier",
    "StackingRegressor": "stacking.regressor",
    "Subsample": "wrappers.subsample",
}
_MODULES = ("functional", "plot")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES, "__version__"])
