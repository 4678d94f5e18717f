"""Find the seeds that are unset, and fill them from the stack's `random_state`."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Iterator
from typing import Any

from sklearn.base import is_classifier
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import check_random_state

from dstack.models.parts import declared, parts

# The boosters accept these for `random_state`, and refuse or ignore one if both are set.
_OTHER_NAMES = ("seed", "random_seed")


def as_seed(random_state: Any) -> int | None:
    """Return a `random_state` as an integer, or None if it is unset."""
    if random_state is None or isinstance(random_state, numbers.Integral):
        return None if random_state is None else int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def derive(random_state: int, path: str) -> int:
    """Return a seed that depends on the stack's seed and a parameter's path alone."""
    digest = hashlib.sha256(f"{random_state}/{path}".encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1


def seed(estimator: Any, random_state: int | None, name: str) -> None:
    """Fill, in place, every unset seed of the model called `name`."""
    if random_state is None:
        return
    for path, owner, parameter in list(_unset(estimator)):
        value = derive(random_state, f"{name}__{path}{parameter}")
        if parameter == "random_state":
            owner.set_params(random_state=value)
        elif _shuffles_unseeded(getattr(owner, parameter)):
            getattr(owner, parameter).random_state = value
        else:
            # The splitter that TargetEncoder would make for itself, but seeded.
            kind = StratifiedKFold if is_classifier(estimator) else KFold
            owner.set_params(cv=kind(owner.cv, shuffle=True, random_state=value))


def seed_splitter(splitter: Any, random_state: int | None, path: str) -> None:
    """Seed, in place, a splitter that shuffles and has no seed."""
    if random_state is not None and _shuffles_unseeded(splitter):
        splitter.random_state = derive(random_state, path)


def is_seeded(estimator: Any) -> bool:
    """Whether every seed in the estimator is set, so that fitting it again gives the same."""
    return next(_unset(estimator), None) is None


def _unset(estimator: Any) -> Iterator[tuple[str, Any, str]]:
    for path, owner, parameters in parts(estimator):
        seeds = [parameters.get(name) for name in ("random_state", *_OTHER_NAMES)]
        if "random_state" in declared(owner) and all(value is None for value in seeds):
            yield path, owner, "random_state"
        for name, value in parameters.items():
            if _shuffles_unseeded(value):
                yield path, owner, name
        if _has_unseeded_folds(owner, parameters):
            yield path, owner, "cv"


def _shuffles_unseeded(value: Any) -> bool:
    unseeded = hasattr(value, "split") and getattr(value, "random_state", 0) is None
    return unseeded and bool(getattr(value, "shuffle", True))


def _has_unseeded_folds(owner: Any, parameters: dict[str, Any]) -> bool:
    """From scikit-learn 1.9, TargetEncoder's seed is deprecated but its default folds shuffle."""
    return (
        isinstance(owner, TargetEncoder)
        and isinstance(parameters.get("random_state", "gone"), str)
        and isinstance(parameters["cv"], numbers.Integral)
        and bool(parameters.get("shuffle", True))
    )
