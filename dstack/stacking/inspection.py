"""Names that have moved to `dstack.stacking.fitted.predictor`."""

from dstack.stacking.fitted.predictor import STACK, STACK_CODES

__all__ = ["STACK", "STACK_CODES"]
