"""Limit a model to its job's threads, and serialise the fits that share a random generator.

liblinear, and libsvm when it fits probabilities, seed a process-wide random generator and then
release the GIL. Two such fits on threads of one process disturb each other's draws, whatever
their seeds, so they run one at a time.

The threads that a fit gets depend on timing, but its result must not. So the few models whose
results change with their threads always get one.
"""

from __future__ import annotations

import math
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from dstack.engine.threads import current, limit
from dstack.models.parts import declared, is_sklearns, parts

_GENERATOR_LOCK = threading.RLock()
_THREAD_PARAMETERS = {"n_jobs", "thread_count"}
# LightGBM and XGBoost take these through **kwargs, and let them overrule `n_jobs`.
_ALIASES = {"num_threads", "num_thread", "nthread", "nthreads", "n_threads"}
# LightGBM then draws random numbers per thread, and XGBoost's threads race to update weights.
_DEPEND_ON_THREADS = {
    "data_sample_strategy": "goss",
    "boosting_type": "goss",
    "boosting": "goss",
    "use_quantized_grad": True,
    "booster": "gblinear",
}


@contextmanager
def capped(estimator: Any) -> Iterator[None]:
    """Lower the thread parameters of `estimator` and its parts to the job's share, for one fit."""
    if (threads := current()) is None:
        yield
        return
    found = [(owner, parameters) for _, owner, parameters in parts(estimator)]
    with ExitStack() as stack:
        if _any_part(found, _shares_a_generator):
            stack.enter_context(_GENERATOR_LOCK)
        if _any_part(found, _needs_one_thread):
            threads = 1
            stack.enter_context(limit(threads, blas=False))
        for owner, parameters in found:
            if excess := _excess(owner, parameters, threads):
                stack.enter_context(_lowered(owner, excess, threads))
        yield


def most_threads(estimator: Any) -> float:
    """Return the most threads that a model says it can use: infinity for all that it is given.

    A model with no thread parameter counts as using one, though BLAS may give it more.
    """
    # Imported here, as programs that only predict import this module too.
    from sklearn.compose import ColumnTransformer
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.pipeline import FeatureUnion

    found = [(owner, parameters) for _, owner, parameters in parts(estimator)]
    if _any_part(found, _needs_one_thread):
        return 1
    most = 1.0
    for owner, parameters in found:
        # These have no thread parameter, and use all the threads that OpenMP has.
        if isinstance(owner, HistGradientBoostingClassifier | HistGradientBoostingRegressor):
            return math.inf
        # These two run a few steps side by side, which is seldom most of a model's work.
        if not isinstance(owner, ColumnTransformer | FeatureUnion):
            names = (_THREAD_PARAMETERS | _ALIASES) & (parameters.keys() | declared(owner))
            given = [n for name in names if isinstance(n := parameters.get(name), numbers.Real)]
            unset = [math.inf] if names and not given else []
            most = max([most, *unset, *(float(n) if float(n) >= 1 else math.inf for n in given)])
    return most


def _any_part(found: list[tuple[Any, dict[str, Any]]], test: Callable[..., bool]) -> bool:
    # A stack's own jobs take the lock. They may run on other threads, so taking it here could
    # deadlock.
    is_stack = any("scheduler" in own for _, own in found)
    return not is_stack and any(test(owner, own) for owner, own in found)


def _shares_a_generator(owner: Any, own: dict[str, Any]) -> bool:
    """Whether an estimator with these parameters draws from a process-wide generator."""
    # Only the estimators built on liblinear have `dual`; some have other solvers too.
    liblinear = "dual" in own and own.get("solver", "liblinear") == "liblinear"
    return liblinear or own.get("probability") is True


def _needs_one_thread(owner: Any, own: dict[str, Any]) -> bool:
    """Whether an estimator's answer would change with its threads, beyond rounding."""
    # A search for neighbours breaks ties by how it splits the rows among threads.
    if hasattr(owner, "kneighbors") or _shares_a_generator(owner, own):
        return True
    return any(
        isinstance(own.get(name), str | int) and own[name] == value
        for name, value in _DEPEND_ON_THREADS.items()
    )


@contextmanager
def _lowered(owner: Any, excess: dict[str, Any], threads: int) -> Iterator[None]:
    """Set thread parameters, and afterwards put back the entries that were there.

    `set_params` cannot be used on a fitted model: XGBoost's rewrites all of the booster's settings,
    some wrongly, and CatBoost's refuses.
    """
    before = {key: store.copy() for key, store in _stores(owner).items()}
    owner.set_params(**dict.fromkeys(excess, threads))
    try:
        yield
    finally:
        for key, store in _stores(owner).items():
            for name in excess.keys() & store.keys() if key in before else ():
                if name in before[key]:
                    store[name] = before[key][name]
                else:
                    del store[name]
        if hasattr(owner, "get_booster") and owner.__sklearn_is_fitted__():
            # XGBoost predicts with the booster's own setting, where 0 means all cores.
            wanted = excess.get("nthread", excess.get("n_jobs"))
            owner.get_booster().set_param("nthread", wanted or 0)


def _stores(owner: Any) -> dict[str | None, dict[str, Any]]:
    """Return where parameters are kept: the attributes and, for **kwargs, dicts among them."""
    state = getattr(owner, "__dict__", {})
    return {None: state} | {k: v for k, v in state.items() if type(v) is dict and k[-1] != "_"}


def within_limit(fitted: Any) -> Any:
    """Return a fitted model, or a shallow copy whose thread parameters are within the job's share.

    Several threads may be predicting with the model, so `capped`, which edits it, cannot be used.
    """
    if (threads := current()) is None:
        return fitted
    stores, changes = _stores(fitted), {}
    state = stores.pop(None)
    if "n_jobs" in state or not _ALIASES.isdisjoint(state):
        changes = dict.fromkeys(_excess(fitted, state, threads).keys() & state.keys(), threads)
    for key, store in stores.items():
        if shared := changes.keys() & store.keys():
            changes[key] = store | dict.fromkeys(shared, threads)  # type: ignore[index,assignment]
    inner = state.get("estimator_")
    if inner is not None and (limited := within_limit(inner)) is not inner:
        changes["estimator_"] = limited
    if not changes:
        return fitted
    twin = object.__new__(type(fitted))
    vars(twin).update(state, **changes)
    return twin


def _excess(owner: Any, parameters: Mapping[str, Any], threads: int) -> dict[str, Any]:
    """Return the thread parameters that may use more than `threads`, with their values."""
    given = {
        name: parameters[name]
        for name in (_THREAD_PARAMETERS | _ALIASES) & parameters.keys()
        if isinstance(parameters[name], numbers.Real)
    }
    # scikit-learn's None follows joblib's configuration; to the boosters it means all cores.
    if not given and not is_sklearns(owner):
        return {n: None for n in _THREAD_PARAMETERS & declared(owner) if parameters.get(n) is None}
    return {name: value for name, value in given.items() if not 1 <= value <= threads}
