"""Ordinary scikit-learn estimators that change how another one is fitted."""

from dstack.wrappers.early_stopping import EarlyStopping

__all__ = ["EarlyStopping"]
