"""Fit the base models: take from the cache what is there, plan the rest, and read the outcomes."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from dstack.cache.folder import Cache, open_cache
from dstack.engine import serialize
from dstack.engine.job import Done, Expired, Failed, Notice, Plan, Settings
from dstack.engine.run import run
from dstack.engine.warnings import warn
from dstack.partitioned.build import plan_partitioned
from dstack.partitioned.layout import Partitioned
from dstack.plan.build import Pair, build_plan, job_key
from dstack.plan.fit import Model, Result, Target, is_acceptable
from dstack.plan.folds import Split
from dstack.plan.keys import cache_keys
from dstack.stacking.progress import with_progress
from dstack.stacking.record import Fit

if TYPE_CHECKING:
    from dstack.stacking.base import BaseStacking


@dataclass(frozen=True)
class Options:
    """How a stack wants its base models to be fitted."""

    settings: Settings
    cache: Cache | None = None
    drop_failed: bool = False
    verbose: bool = False

    @classmethod
    def of(cls, stack: BaseStacking, began: float) -> Options:
        """Read the options of a stack whose fit `began` at this `time.monotonic`."""
        deadline = None if stack.time_limit is None else began + stack.time_limit
        drop = stack.on_error == "drop"
        settings = Settings(stack.scheduler, stack.n_jobs, deadline, isolate=drop)
        return cls(settings, open_cache(stack.memory), drop, bool(stack.verbose))


@dataclass
class Level1:
    """What the fits of the base models have given."""

    drop_failed: bool
    results: dict[Pair, Result] = field(default_factory=dict)
    fits: dict[Pair, Fit] = field(default_factory=dict)
    errors: dict[str, BaseException] = field(default_factory=dict)
    notices: dict[tuple[str, Notice], None] = field(default_factory=dict)

    def add(self, pair: Pair, done: Done, *, cached: bool) -> None:
        """Record a finished fit."""
        model, split = pair
        self.results[pair] = done.value
        earlier = done.value.get("seconds", 0.0)
        seconds, started = done.seconds + earlier, done.started - earlier
        self.fits[pair] = Fit(model.name, split.fold, seconds, done.worker, cached, started)
        self.notices.update(dict.fromkeys((model.name, notice) for notice in done.notices))

    def fail(self, name: str, where: str, error: BaseException) -> None:
        """Raise a model's error, or keep it if failed models are to be dropped."""
        error.add_note(f"Raised by the base model {name!r} {where}.")
        if not self.drop_failed:
            raise error
        self.errors.setdefault(name, _storable(error))

    def survivors(self, models: Sequence[Model]) -> list[Model]:
        """Pass the models' warnings on, and return the models that neither failed nor ran late."""
        for name, (category, message) in self.notices:
            warn(f"{message} [base model {name!r}]", category)
        kept = [model for model in models if model.name not in self.errors]
        if not kept:
            raise self._nothing_left()
        for name, error in self.errors.items():
            warn(f"The base model {name!r} is left out of the stack: {error!r}")
        return kept

    def records(self, models: Sequence[Model]) -> list[Fit]:
        """Return the fits of `models`, model by model: the folds in order, then the refit."""
        place = {model.name: i for i, model in enumerate(models)}
        fits = [fit for fit in self.fits.values() if fit.model in place]
        return sorted(fits, key=lambda fit: (place[fit.model], fit.fold is None, fit.fold))

    def _nothing_left(self) -> Exception:
        errors = list(self.errors.values())
        causes = "".join(f"\n  {name}: {error!r}" for name, error in self.errors.items())
        if any(isinstance(error, TimeoutError) for error in errors):
            return TimeoutError(f"No base model was complete within time_limit:{causes}")
        problem = ValueError(f"Every base model failed, so there is nothing to stack:{causes}")
        problem.__cause__ = errors[0]
        return problem


def fit_level1(
    models: Sequence[Model], splits: Sequence[Split], X: Any, target: Target, options: Options
) -> Level1:
    """Fit every model on every split."""
    level1 = Level1(options.drop_failed)
    cache, pairs = options.cache, [(model, split) for model in models for split in splits]
    keys = {} if cache is None else cache_keys(pairs, X, target)
    for pair, key in keys.items():
        if cache is not None and (done := _recall(cache, key, pair)) is not None:
            level1.add(pair, done, cached=True)
    missing = {job_key(*pair): pair for pair in pairs if pair not in level1.results}
    plan = (plan_partitioned if isinstance(X, Partitioned) else build_plan)(
        list(missing.values()), X, target
    )
    for pair, done in finished_fits(plan, missing, level1, options):
        if cache is not None and pair in keys:
            entry = {name: value for name, value in vars(done).items() if name != "key"}
            cache.put(keys[pair], entry, pair[0].estimator)
        level1.add(pair, done, cached=False)
    return level1


def finished_fits(
    plan: Plan, pairs: dict[str, Pair], level1: Level1, options: Options
) -> Iterator[tuple[Pair, Done]]:
    """Run a plan. Yield each pair's outcome, with the warnings of the jobs that it needed.

    Failures and overruns go to `level1`.
    """
    needs = {job.key: job.needs for job in plan.jobs}
    groups = {job.key: job.cost_class for job in plan.jobs}
    names = {model.name for model, _ in pairs.values()}
    notices: dict[str, tuple[Notice, ...]] = {}
    with closing(run(plan, options.settings)) as outcomes:
        shown = with_progress(outcomes, plan) if options.verbose and plan.jobs else outcomes
        with closing(shown):
            for outcome in shown:
                if isinstance(outcome, Done):
                    earlier = [n for key in needs[outcome.key] for n in notices.get(key, ())]
                    notices[outcome.key] = tuple(dict.fromkeys([*earlier, *outcome.notices]))
                if (pair := pairs.get(outcome.key)) is None:
                    if isinstance(outcome, Failed) and groups[outcome.key] in names:
                        level1.fail(groups[outcome.key], f"in the job {outcome.key}", outcome.error)
                    continue
                if isinstance(outcome, Done):
                    yield pair, replace(outcome, notices=notices[outcome.key])
                else:
                    _record_loss(level1, pair, outcome)


def _record_loss(level1: Level1, pair: Pair, outcome: Failed | Expired) -> None:
    model, split = pair
    if isinstance(outcome, Expired):
        level1.errors.setdefault(model.name, TimeoutError("It was not complete at time_limit."))
    else:
        where = "in the refit on all rows" if split.fold is None else f"in fold {split.fold}"
        level1.fail(model.name, where, outcome.error)


def _recall(cache: Cache, key: str, pair: Pair) -> Done | None:
    model, split = pair
    entry: Any = cache.get(key, model.estimator)
    if entry is None or (split.keep and entry["value"]["estimator"] is None):
        return None
    usable = is_acceptable(model, entry["value"]["columns"])
    return Done(job_key(*pair), **entry) if usable else None


def _storable(error: BaseException) -> BaseException:
    """`errors_` must neither hold a fold's data alive nor stop the stack from being pickled."""
    traceback.clear_frames(error.__traceback__)
    try:
        serialize.unpack(serialize.pack(error))
    except pickle.PickleError:
        return RuntimeError("".join(traceback.format_exception(error)))
    return error
