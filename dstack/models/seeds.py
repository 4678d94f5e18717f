"""Fill the seeds that are unset, from the stack's `random_state` or NumPy's global generator."""

from __future__ import annotations

import copy
import hashlib
import numbers
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import check_random_state

from dstack.models.parts import declared, is_sklearns, parts

# The boosters accept these for `random_state`, and refuse or ignore one if both are set.
_OTHER_NAMES = ("seed", "random_seed")


def as_seed(random_state: Any) -> int | None:
    """Return a `random_state` as an integer, or None if it is unset."""
    if random_state is None or isinstance(random_state, numbers.Integral):
        return None if random_state is None else int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def seed_or_draw(random_state: Any) -> int:
    """Return a `random_state` as an integer. An unset one follows `np.random.seed`."""
    seed = as_seed(random_state)
    return int(np.random.randint(2**31)) if seed is None else seed


def derive(random_state: int, path: str) -> int:
    """Return a seed that depends on the stack's seed and a parameter's path alone."""
    digest = hashlib.sha256(f"{random_state}/{path}".encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1


def seed(estimator: Any, random_state: int | None, name: str) -> None:
    """Fill, in place, every unset seed of the model called `name`."""
    if random_state is None:
        return
    for path, owner, parameter in list(_unset(estimator)):
        _fill(estimator, owner, parameter, derive(random_state, f"{name}__{path}{parameter}"))


@contextmanager
def drawing_from(seed: int | None, estimator: Any) -> Iterator[None]:
    """In this block, what the estimator would draw from NumPy's global generator follows `seed`.

    Threads share that generator, so estimators that are known to read an unset seed as the global
    generator get a seed temporarily. Others are left alone: a booster, for example, reads an unset
    seed as a fixed one, and would give another answer.
    """
    if seed is None:
        yield
        return
    # A stack seeds the models inside it.
    stacks = tuple(path for path, owner, _ in parts(estimator) if _is_from(owner, "stacking"))
    before = []
    for path, owner, parameter in list(_unset(estimator)):
        if (is_sklearns(owner) or _is_from(owner, "wrappers")) and not path.startswith(stacks):
            before.append((owner, parameter, copy.copy(getattr(owner, parameter))))
            _fill(estimator, owner, parameter, derive(seed, path + parameter))
    with _GLOBAL_GENERATOR.seeded(seed):
        yield
    for owner, parameter, value in reversed(before):
        setattr(owner, parameter, value)


class _GlobalGenerator:
    """Lets fits use NumPy's global generator, and restores the script's state afterwards."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._state: Any = None

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._state = np.random.get_state(legacy=False)
            self._users += 1
            np.random.seed(seed)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    np.random.set_state(self._state)


_GLOBAL_GENERATOR = _GlobalGenerator()


def _is_from(owner: Any, package: str) -> bool:
    return any(kind.__module__.startswith(f"dstack.{package}.") for kind in type(owner).__mro__)


def _fill(estimator: Any, owner: Any, parameter: str, value: int) -> None:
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
