"""Fit the base models: run what the policy wants, and add the outcomes to the results."""

from __future__ import annotations

import math
import time
from contextlib import closing
from dataclasses import replace

from sklearn import config_context

from dstack.cache.own_code import CodeDiffers
from dstack.engine.job import Done, Failed, Notice, Started
from dstack.engine.run import Run, runs_on_cluster, start
from dstack.engine.warnings import warn
from dstack.plan.build import Pair, fixed_keys, job_key, placed
from dstack.plan.cached import CachedFits
from dstack.plan.fit import Model
from dstack.plan.probe import AnswersDiffer, agrees_here
from dstack.stacking.fit.policy import Policy, Underway
from dstack.stacking.fit.problem import Problem
from dstack.stacking.fit.progress import Progress
from dstack.stacking.fit.results import Results, pairs_of

_PREDICTS_DIFFERENTLY = (
    "predicts differently in another process than in this one, so a saved copy will too. A common "
    "cause is code that depends on the order of a set of strings: use sorted()"
)


def fit_level1(
    problem: Problem, policy: Policy, results: Results, progress: Progress | None = None
) -> None:
    """Add to `results` until the policy wants nothing more."""
    for pair, outcome in problem.rows.ready(policy.pairs, problem.target).items():
        if isinstance(outcome, Exception):
            results.failures[pair] = outcome
        else:
            results.done[pair] = outcome
    cache = None
    if problem.cache is not None and not problem.parameters.prefit:
        cache = CachedFits(problem.cache, problem.rows, problem.target)
        found = cache.recall(pair for pair in policy.pairs if pair not in results.done)
        results.done |= found
        results.cached |= found.keys()
    progress = progress or Progress(bool(problem.parameters.verbose))
    progress.costs = policy.costs
    for pair in results.done.keys() & policy.pairs:
        policy.costs.observe(pair[0].name, 1.0, results.done[pair].seconds)
    with start(problem.settings, policy.order) as run, closing(progress):
        fits = _Fits(problem, policy, run, results, cache, progress)
        run.meanwhile = fits.receive
        while True:
            decision = policy.decide(results, time.monotonic(), fits.running, run.slots)
            if decision.wanted is not None:
                fits.follow(decision.wanted)
                progress.show_retired({m for s in policy.standings.values() for m in s.retired})
            if not fits.keys:
                return
            fits.interrupt(decision.interrupt)
            seconds = max(0.0, decision.next_time - time.monotonic())
            for event in run.wait(None if seconds == math.inf else seconds):
                fits.receive(event)


class _Fits:
    """The jobs of a live run, and the (model, split) pairs that each one serves."""

    def __init__(
        self,
        problem: Problem,
        policy: Policy,
        run: Run,
        results: Results,
        cache: CachedFits | None,
        progress: Progress,
    ) -> None:
        self.keys: dict[Pair, str] = {}
        """For each unfinished pair, the job that gives its result. Shared steps come before it."""
        self.running: dict[str, Underway] = {}
        self._problem, self._policy, self._run, self._results = problem, policy, run, results
        self._cache, self._progress = cache, progress
        self._priorities: dict[Pair, int] = {}
        self._serves: dict[str, frozenset[Pair]] = {}
        self._needs: dict[str, tuple[str, ...]] = {}
        self._exclusive: set[str] = set()
        self._lasting: set[str] = set()
        self._notices: dict[str, tuple[Notice, ...]] = {}
        self._in_caller: set[Model] = set()
        self._n_plans = 0

    def follow(self, wanted: dict[Pair, int]) -> None:
        """Cancel, reorder and add jobs, so that exactly the wanted fits are under way."""
        self._cancel([pair for pair in self.keys if pair not in wanted])
        changed = [pair for pair in self.keys if wanted[pair] != self._priorities[pair]]
        self._run.prioritize({self.keys[pair]: wanted[pair] for pair in changed})
        self._priorities = wanted
        self._add([pair for pair in wanted if pair not in self.keys])
        if self._lasting:
            self._release()

    def interrupt(self, keys: list[str]) -> None:
        """Take running jobs off their workers, to be started again later."""
        self._run.interrupt(keys)
        for key in keys:
            self.running.pop(key, None)

    def receive(self, event: Started | Done | Failed) -> None:
        """Record an event of a job."""
        pairs = [pair for pair in self._serves.get(event.key, ()) if pair in self.keys]
        if not pairs:
            return
        if isinstance(event, Started):
            names = frozenset(model.name for model, _ in pairs)
            self.running[event.key] = Underway(names, event.at, event.key in self._exclusive)
            return
        self.running.pop(event.key, None)
        self._progress.end(event)
        if isinstance(event, Failed):
            self._fail(pairs, event)
            return
        # A fit's warnings include those of the shared steps before it.
        earlier = [n for key in self._needs[event.key] for n in self._notices.get(key, ())]
        notices = self._notices[event.key] = tuple(dict.fromkeys([*earlier, *event.notices]))
        if self.keys[pairs[0]] == event.key:
            self._finish(pairs[0], replace(event, notices=notices))

    def _add(self, pairs: list[Pair]) -> None:
        for in_caller in (False, True):
            if some := [pair for pair in pairs if (pair[0] in self._in_caller) == in_caller]:
                # A cancelled fit can be wanted again, while its old job is still ending.
                suffix = f"-again-{self._n_plans}" if self._n_plans else ""
                priorities = {pair: self._priorities[pair] for pair in some}
                plan = self._problem.rows.plan(priorities, self._problem.target)
                plan, serves = placed(plan, priorities, suffix, in_caller=in_caller)
                self._n_plans += 1
                # An earlier plan may have had the same fixed step.
                self._serves |= {
                    key: to.union(self._serves.get(key, ())) for key, to in serves.items()
                }
                self._needs |= {job.key: job.needs for job in plan.jobs}
                self._exclusive |= {job.key for job in plan.jobs if job.exclusive}
                self.keys |= {pair: job_key(*pair) + suffix for pair in some}
                self._progress.add([job for job in plan.jobs if job.key not in self._lasting])
                self._lasting |= {job.key for job in plan.jobs if job.lasting}
                self._run.add(plan)

    def _release(self) -> None:
        """Free the output of the fixed steps whose models are all complete, retired or dropped."""
        policy, done = self._policy, self._results.done
        models = {model for model, _ in self.keys} | {
            model
            for training, standing in policy.standings.items()
            for model in policy.models
            if not (model in standing.retired or model.name in policy.errors)
            and any(pair not in done for pair in pairs_of(model, training))
        }
        needed = tuple(key for model in models for key in fixed_keys(model))
        if spent := {key for key in self._lasting if not key.startswith(needed)}:
            self._run.cancel(spent)
            self._lasting -= spent

    def _cancel(self, pairs: list[Pair]) -> None:
        if not pairs:
            return
        now = time.monotonic()

        def stops(pair: Pair) -> bool:
            job = self.running.get(self.keys[pair])
            elapsed = now - job.since if job else 0.0
            return self._policy.is_worth_stopping(pair[0], elapsed, self._run.restart_seconds)

        stopped = set(filter(stops, pairs))
        for stop in (False, True):
            keys = [self.keys.pop(pair) for pair in pairs if (pair in stopped) == stop]
            self._run.cancel(keys, stop=stop)
        unneeded = [
            key for key, served in self._serves.items() if self.keys.keys().isdisjoint(served)
        ]
        self._progress.cancel(unneeded)
        for key in unneeded:
            del self._serves[key]
            self.running.pop(key, None)

    def _finish(self, pair: Pair, done: Done) -> None:
        model, split = pair
        # This may not be the calling thread, and scikit-learn's configuration is per thread.
        with config_context(**self._problem.target.config):
            agrees = model in self._in_caller or agrees_here(done.value)
        if not agrees:
            self._move_to_caller(model, _PREDICTS_DIFFERENTLY, always_warn=True)
            return
        if not split.keep:
            done.value.pop("probe", None)
        if self._cache is not None:
            self._cache.store(pair, done)
        done.value.pop("probe", None)
        if self._problem.parameters.prefit:
            done.value["estimator"] = model.estimator
        del self.keys[pair]
        self._results.done[pair] = done

    def _fail(self, pairs: list[Pair], failed: Failed) -> None:
        error = failed.error
        if isinstance(error, AnswersDiffer) and pairs[0][0] not in self._in_caller:
            self._move_to_caller(pairs[0][0], _PREDICTS_DIFFERENTLY, always_warn=True)
            return
        if isinstance(error, CodeDiffers):
            for model in {model for model, _ in pairs} - self._in_caller:
                self._move_to_caller(
                    model,
                    f"uses {', '.join(map(repr, error.args))}, whose code or global values differ "
                    "between a worker and this process. Give the workers the same file and "
                    "restart them, and pass settings as parameters of the model",
                )
            return
        # A shared step's error fails several fits. Sort, so its note always names the same one.
        for pair in sorted(pairs, key=lambda pair: job_key(*pair)):
            if self.keys[pair] == failed.key:
                self._results.failures[pair] = _noted(error, pair)
            else:
                self._results.failures[pair] = _noted(error, pair, f"in the job {failed.key}")
        self._cancel(pairs)

    def _move_to_caller(self, model: Model, why: str, *, always_warn: bool = False) -> None:
        """Run a model's remaining fits in the calling process, which has the caller's own code."""
        settings, code = self._problem.settings, model.own_code
        modules = ", ".join(sorted(code.modules)) if code else ""
        message = f"The base model {model.name!r} (from {modules}) {why}."
        if not self._problem.rows.reach_caller:
            raise RuntimeError(message)
        apart = settings.isolate or settings.deadline is not None or settings.scheduler is not None
        if always_warn or apart or runs_on_cluster(settings):
            warn(f"{message} It is fitted in the calling process, where a fit cannot be stopped.")
        pairs = [pair for pair in self.keys if pair[0] is model]
        self._cancel(pairs)
        self._in_caller.add(model)
        self._add(pairs)


def _noted(error: BaseException, pair: Pair, where: str | None = None) -> BaseException:
    """Return the error with a note of the model and the split, unless it names the model."""
    model, split = pair
    where = where or ("in the refit on all rows" if split.fold is None else f"in fold {split.fold}")
    named = f"Raised by the base model {model.name!r} "
    if not any(note.startswith(named) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{named}{where}.")
    return error
