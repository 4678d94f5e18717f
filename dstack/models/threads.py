"""Keep apart the fits that would draw from one process-wide random generator.

liblinear, and libsvm when it fits probabilities, seed a global generator and then release the
GIL. Two such fits on threads of one process disturb each other's draws, whatever their seeds.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from joblib import parallel_config

from dstack.engine.threads import current
from dstack.models.parts import declared, parts

TURN = threading.RLock()
_THREAD_PARAMETERS = {"n_jobs", "thread_count"}


def needs_turn(estimator: Any) -> bool:
    """Whether fitting the estimator must hold `TURN`, and keep to one thread."""
    found = list(parts(estimator))
    # A stack's own jobs take their turns, perhaps on other threads, which would wait for ever.
    if any("scheduler" in parameters for _, _, parameters in found):
        return False
    return any(_draws_globally(parameters) for _, _, parameters in found)


def _draws_globally(parameters: dict[str, Any]) -> bool:
    # Only the estimators built on liblinear have `dual`; some have other solvers too.
    liblinear = "dual" in parameters and parameters.get("solver", "liblinear") == "liblinear"
    return liblinear or parameters.get("probability") is True


@contextmanager
def capped(estimator: Any) -> Iterator[None]:
    """Lower the thread parameters of `estimator` and its parts to the budget, for one fit."""
    threads = current()
    with ExitStack() as stack:
        if threads is not None and needs_turn(estimator):
            threads = 1
            stack.enter_context(TURN)
            stack.enter_context(parallel_config(n_jobs=threads))
        for owner, name, value in [] if threads is None else list(_excess(estimator, threads)):
            owner.set_params(**{name: threads})
            stack.callback(_restore, owner, name, value)
        yield


def _restore(owner: Any, name: str, value: Any) -> None:
    # CatBoost refuses any change once fitted; its predictions ignore this parameter.
    with suppress(Exception):
        owner.set_params(**{name: value})


def within_limit(fitted: Any) -> Any:
    """Return a fitted model, or a shallow copy whose `n_jobs` is within the budget.

    Several threads may be predicting with the model, so `capped`, which edits it, will not do.
    """
    threads, changes = current(), {}
    if threads is None:
        return fitted
    state = getattr(fitted, "__dict__", {})
    if "n_jobs" in state and _exceeds(fitted, state["n_jobs"], threads):
        changes["n_jobs"] = threads
    if (
        "estimator_" in state
        and (inner := within_limit(state["estimator_"])) is not state["estimator_"]
    ):
        changes["estimator_"] = inner
    if not changes:
        return fitted
    twin = object.__new__(type(fitted))
    vars(twin).update(state, **changes)
    return twin


def _excess(estimator: Any, threads: int) -> Iterator[tuple[Any, str, Any]]:
    for _, owner, parameters in parts(estimator):
        for name in _THREAD_PARAMETERS & declared(owner):
            if _exceeds(owner, parameters.get(name), threads):
                yield owner, name, parameters.get(name)


def _exceeds(owner: Any, value: Any, threads: int) -> bool:
    """Whether a thread parameter of `owner` with this value may use more than `threads`."""
    if value is None:
        # scikit-learn's None follows joblib's configuration; to the boosters it means all cores.
        return not type(owner).__init__.__module__.startswith("sklearn.")
    return not 1 <= value <= threads
