"""A name that has moved to `dstack.stacking.fit.level2`."""

from dstack.stacking.fit.level2 import fit_level2

__all__ = ["fit_level2"]
