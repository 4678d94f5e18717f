"""Time dstack's fits, with default parameters, against scikit-learn's stack run three ways."""

from __future__ import annotations

import sys
import tempfile
import time
from functools import partial
from statistics import geometric_mean, median

import joblib
import numpy as np
from sklearn.dummy import DummyClassifier
from threadpoolctl import threadpool_limits

from benchmarks import harness
from benchmarks.harness import OURS, PEERS, Race, Run, Target, in_fresh_process, timed
from benchmarks.workloads import load

WORKLOADS = ("textbook", "mix", "slow", "gil", "wide")
FIRST, LATER = 0, 1
LATER_SECONDS = 2.5
"""Later fits are repeated until they have taken this long."""


def fit_twice(workload: str, quick: bool, contender: str) -> Run:
    """Time a first fit, with whatever must be started for it, and the median later one.

    For dstack, `"busy"` is the mean number of cores that were inside a base fit during a later one.
    """
    models, X, y = load(workload, quick)
    harness.import_for(contender)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with harness.stack_maker(contender, None if contender == OURS else folder) as make:
            stack = make(models).fit(X, y)
            first = time.perf_counter() - began
            later: list[float] = []
            busy: list[float] = []
            while sum(later) < (0.1 if quick else LATER_SECONDS):
                # A later fit stands for new work, which no cache would hold.
                joblib.Memory(folder).clear(warn=False)
                again = make(models)
                later.append(timed(again.fit, X, y))
                busy.append(sum(fit.seconds for fit in getattr(again, "fits_", ())) / later[-1])
            seconds = [first, median(later)]
            answer = stack.predict_proba(X[:200]).tolist()
            return {"seconds": seconds, "answer": answer, "busy": median(busy)}


def one_core(workload: str, quick: bool) -> Run:
    """Time each base fit alone on one core, with imports and caches already warm."""
    from dstack import StackingClassifier

    models, X, y = load(workload, quick)
    with threadpool_limits(1):
        StackingClassifier(models, n_jobs=1).fit(X[:200], y[:200])
        fits = StackingClassifier(models, n_jobs=1).fit(X, y).fits_
    return {"seconds": [fit.seconds for fit in fits]}


def per_task() -> Run:
    """Time whole fits of models that do next to nothing, per task."""
    from dstack import StackingClassifier

    X, y = np.zeros((100, 2)), np.arange(100) % 2
    stack = StackingClassifier([(f"model{i}", DummyClassifier()) for i in range(40)])
    # The worker processes start in the background, and must be there to be measured.
    deadline = time.monotonic() + 20
    while len({fit.worker for fit in stack.fit(X, y).fits_}) < min(2, joblib.cpu_count()):
        if time.monotonic() > deadline:
            raise TimeoutError("Only one worker ever took a task.")
    return {"seconds": [timed(stack.fit, X, y) / len(stack.fits_) for _ in range(5)]}


def race_workloads(names: list[str], options) -> list[Target]:
    """Print a row for each workload, and return the targets that follow from them."""
    contenders, targets, races, profile = options.contenders, [], [], []
    harness.print_header("seconds, first / later", *contenders, "limit", "answers")
    for name in names:
        run = partial(in_fresh_process, fit_twice, name, options.quick)
        races.append(race := Race.of(run, contenders, options.runs))
        fits = in_fresh_process(one_core, name, options.quick)["seconds"]
        limit = max(sum(fits) / joblib.cpu_count(), max(fits))
        times = [f"{race.seconds(c, FIRST):.2f} / {race.seconds(c, LATER):.2f}" for c in contenders]
        harness.print_row(name, *times, f"{limit:.2f}", race.agreement())
        if OURS in contenders:
            later = race.seconds(OURS, LATER)
            busy = median(run["busy"] for run in race.runs[OURS])
            share = busy / joblib.cpu_count()
            profile.append((name, f"{share:.0%}", f"{busy * later / sum(fits):.2f}x"))
            targets += [
                Target(f"{name}: first fit against the best peer", race.speedup(FIRST), least=1),
                Target(f"{name}: later fit against the best peer", race.speedup(LATER), least=1),
                Target(f"{name}: later fit / limit", later / limit, most=1.1),
            ]
    if profile:
        harness.print_header(
            "later fit", "cores' time in base fits", "their seconds, over one core's"
        )
        for row in profile:
            harness.print_row(*row)
    if set(names) == set(WORKLOADS) and not np.isnan(races[0].speedup()):
        for at, which, least in ((FIRST, "first", 1.3), (LATER, "later", 1.2)):
            mean = geometric_mean(race.speedup(at) for race in races)
            targets.append(Target(f"geometric mean, {which} fits", mean, least=least))
    return targets


def main() -> None:
    options = harness.start(__doc__, (*WORKLOADS, "overhead", "memory"), (*PEERS, OURS))
    names = [name for name in options.cases if name in WORKLOADS]
    targets = race_workloads(names, options) if names else []
    if "overhead" in options.cases:
        milliseconds = 1e3 * median(in_fresh_process(per_task)["seconds"])
        targets.append(Target("our own time per task", milliseconds, most=5, unit=" ms"))
    if "memory" in options.cases and sys.platform == "linux":
        theirs, ours = (
            in_fresh_process(fit_twice, "wide", options.quick, name, weigh=True)["peak"] / 1e6
            for name in ("sklearn-all", OURS)
        )
        what = "wide: peak PSS, against sklearn-all's"
        targets.append(Target(what, ours, most=round(theirs), unit=" MB"))
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
