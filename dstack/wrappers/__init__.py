"""Ordinary scikit-learn estimators that change how another one is fitted."""

from dstack.wrappers.blockwise import Blockwise
from dstack.wrappers.early_stopping import EarlyStopping
from dstack.wrappers.incremental import Incremental
from dstack.wrappers.subsample import Subsample

__all__ = ["Blockwise", "EarlyStopping", "Incremental", "Subsample"]
