"""Time the work that dstack does not repeat: shared steps, cached fits, and prediction."""

from __future__ import annotations

import tempfile
import time
from functools import partial
from statistics import median

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from benchmarks import harness
from benchmarks.harness import (
    OURS,
    PEERS,
    WITH_SHORTCUTS,
    Race,
    Run,
    Target,
    in_fresh_process,
    timed,
)
from benchmarks.speed import fit_twice
from benchmarks.workloads import load

CACHED_PIPELINES = "sklearn-memory"
CONTENDERS = (*PEERS, CACHED_PIPELINES, OURS)


def sitting(quick: bool, contender: str, folder: str, restarted: bool) -> Run:
    """Time the afternoon's six fits before the restart, or the one after it."""
    six, X, y = load("afternoon", quick)
    five = six[:5]
    name, forest = six[0]
    changed = [(name, clone(forest).set_params(min_samples_leaf=3)), *six[1:]]
    finals = LogisticRegression(C=0.1), GaussianNB(), RandomForestClassifier(10, random_state=0)
    steps = [(five, None), *((five, final) for final in finals), (six, None), (changed, None)]
    harness.import_for(contender)
    began = time.perf_counter()
    with harness.stack_maker(contender, folder) as make:
        stacks = [make(*step).fit(X, y) for step in (steps[-1:] if restarted else steps)]
        seconds = time.perf_counter() - began
        return {"seconds": seconds, "answer": [s.predict_proba(X[:50]).tolist() for s in stacks]}


def afternoon(quick: bool, contender: str) -> Run:
    """Time the whole afternoon, in two processes."""
    with tempfile.TemporaryDirectory() as folder:
        one, two = (in_fresh_process(sitting, quick, contender, folder, r) for r in (False, True))
    return {"seconds": [one["seconds"] + two["seconds"]], "answer": one["answer"] + two["answer"]}


def predict(quick: bool, contender: str) -> Run:
    """Time the prediction of a million rows, and of one."""
    models, X, y = load("serving", quick)
    many = X[np.random.default_rng(0).integers(len(X), size=20_000 if quick else 1_000_000)]
    with harness.stack_maker(contender) as make:
        stack = make(models).fit(X, y)
        began = time.perf_counter()
        answer = stack.predict_proba(many)
        bulk = time.perf_counter() - began
        single = median(timed(stack.predict_proba, X[i : i + 1]) for i in range(100))
    return {"seconds": [bulk, single], "answer": answer[::1000].tolist()}


def cache_costs(quick: bool, runs: int) -> Run:
    """Time fits with no cache, an empty one and a full one, in turn, and fingerprinting."""
    from dstack import StackingClassifier
    from dstack.cache.fingerprint import fingerprint

    models, X, y = load("mix", quick)
    # The worker processes start during this fit, which is not timed.
    StackingClassifier(models).fit(X, y)
    rounds = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            stacks = [StackingClassifier(models, memory=m) for m in (None, folder, folder)]
            rounds.append([timed(stack.fit, X, y) for stack in stacks])
    array = np.random.default_rng(0).random((1_000 if quick else 25_000, 1_000))
    speed = array.nbytes / median(timed(fingerprint, array) for _ in range(3))
    return {"seconds": np.median(rounds, axis=0).tolist(), "speed": speed}


def main() -> None:
    cases = ("tfidf", "encoder", "afternoon", "predict", "cache")
    options = harness.start(__doc__, cases, CONTENDERS)
    quick, contenders, targets = options.quick, options.contenders, []

    def report(race: Race, what: str, at: int, least: float | None, scale: float = 1) -> None:
        times = [f"{scale * race.seconds(c, at):.2f}" if c in race.runs else "" for c in contenders]
        harness.print_row(what, *times, f"{race.speedup(at):.2f}x", race.agreement())
        if least is not None:
            targets.append(Target(f"{what}, against the best peer", race.speedup(at), least=least))

    if set(options.cases) - {"cache"}:
        harness.print_header("seconds", *contenders, "against the best peer", "answers")
    for name, least in (("tfidf", 4), ("encoder", None)):
        if name in options.cases:
            run = partial(in_fresh_process, fit_twice, name, quick)
            race = Race.of(run, contenders, options.runs)
            report(race, f"{name}: first fit", 0, least)
            report(race, f"{name}: later fit", 1, least)
    if "afternoon" in options.cases:
        race = Race.of(partial(afternoon, quick), [*contenders, WITH_SHORTCUTS], options.runs)
        report(race, "afternoon", 0, 4.5)
        what, speedup = "afternoon, with shortcuts", race.speedup(ours=WITH_SHORTCUTS)
        cells = [f"{race.seconds(WITH_SHORTCUTS):.2f}" * (c == OURS) for c in contenders]
        harness.print_row(what, *cells, f"{speedup:.2f}x", "")
        targets.append(Target(f"{what}, against the best peer", speedup, least=7))
    predictors = [name for name in contenders if name != CACHED_PIPELINES]
    if "predict" in options.cases and predictors:
        race = Race.of(partial(in_fresh_process, predict, quick), predictors, options.runs)
        report(race, "predict 1,000,000 rows", 0, 1.5)
        report(race, "predict one row (ms)", 1, 1, scale=1e3)
    if "cache" in options.cases:
        costs = in_fresh_process(cache_costs, quick, options.runs + 2)
        none, empty, full = costs["seconds"]
        targets += [
            Target("a fully cached fit, of the first", 100 * full / empty, most=10, unit="%"),
            Target("the cost of an empty cache", 100 * (empty / none - 1), most=5, unit="%"),
            Target("fingerprinting an array", costs["speed"] / 1e9, least=1, unit=" GB/s"),
        ]
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
