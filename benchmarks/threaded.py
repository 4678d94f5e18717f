"""Time a first fit of models that use threads of their own, against scikit-learn's stack."""

from __future__ import annotations

from functools import partial
from statistics import geometric_mean

from benchmarks import harness
from benchmarks.harness import OURS, PEERS, Race, Run, Target, in_fresh_process, timed
from benchmarks.workloads import THREADED, load


def first_fit(workload: str, quick: bool, contender: str) -> Run:
    """Time one fit, with whatever must be started for it."""
    models, X, y = load(workload, quick)
    harness.import_for(contender)
    with harness.stack_maker(contender) as make:
        stack = make(models)
        return {
            "seconds": [timed(stack.fit, X, y)],
            "answer": stack.predict_proba(X[:200]).tolist(),
        }


def main() -> None:
    # On Dask's workers scikit-learn is the slowest of the peers, by far, and so is left out.
    options = harness.start(__doc__, THREADED, (*PEERS[:2], OURS), runs=1)
    harness.print_header("seconds", *options.contenders, "speed-up", "answers")
    speedups = []
    for name in options.cases:
        run = partial(in_fresh_process, first_fit, name, options.quick)
        race = Race.of(run, options.contenders, options.runs)
        speedups.append(race.speedup())
        times = [f"{race.seconds(each):.2f}" for each in options.contenders]
        harness.print_row(name, *times, f"{speedups[-1]:.2f}x", race.agreement())
    harness.print_targets(
        [
            Target("against the best peer, geometric mean", geometric_mean(speedups), least=1.15),
            Target("against the best peer, worst", min(speedups), least=0.95),
        ]
    )


if __name__ == "__main__":
    main()
