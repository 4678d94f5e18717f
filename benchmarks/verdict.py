"""Whether `evaluate` tells the truth, how fast it is, and how fast the combiners are."""

from __future__ import annotations

import tracemalloc
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.datasets import make_friedman1
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from threadpoolctl import threadpool_limits

import dstack
from benchmarks import harness, workloads
from benchmarks.harness import OURS, Race, Run, Target, in_fresh_process, timed
from dstack.combine import COMBINERS, make_combiner

CONTENDERS = ("sklearn-1", "sklearn-all", OURS)
ROWS, FRESH_ROWS = 250, 2_000


def _noise(n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 5)), rng.integers(2, size=n)


def _signal(n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    return make_friedman1(n, 6, noise=1, random_state=seed)


_GUESSERS = [("nb", GaussianNB()), ("knn", KNeighborsClassifier(15))]
_REGRESSORS = [
    ("ridge", Ridge()),
    ("knn", KNeighborsRegressor()),
    ("tree", DecisionTreeRegressor(min_samples_leaf=5)),
]
_BY_ACCURACY = _noise, [*_GUESSERS, ("tree", DecisionTreeClassifier())], "accuracy"
# Without the base rate among the models, a stack would truly gain, by ignoring them all.
_BY_LOG_LOSS = _noise, [*_GUESSERS, ("base rate", DummyClassifier())], "neg_log_loss"
WORLDS = {
    "noise, accuracy": (*_BY_ACCURACY, StratifiedKFold),
    "noise, accuracy, unstratified": (*_BY_ACCURACY, KFold),
    "noise, log loss": (*_BY_LOG_LOSS, StratifiedKFold),
    "signal, RMSE": (_signal, _REGRESSORS, "neg_root_mean_squared_error", KFold),
}


def trial(world: str, seed: int) -> tuple[float, float, float, float]:
    """Return the gain and interval that `evaluate` gives, and a gain measured on fresh rows.

    The fresh gain is that of a stack as large as an outer fold's. Its mean over many trials is
    the truth that the interval should cover.
    """
    make, models, scoring, splitter = WORLDS[world]
    kind = dstack.StackingClassifier if make is _noise else dstack.StackingRegressor
    stack = kind(models, cv=splitter(5), n_jobs=1, random_state=seed)
    X, y = make(ROWS + FRESH_ROWS, seed)
    found = dstack.evaluate(stack, X[:ROWS], y[:ROWS], scoring=scoring)
    stack.set_params(cv=splitter(4)).fit(X[: ROWS * 4 // 5], y[: ROWS * 4 // 5])
    single = stack.named_estimators_[stack.leaderboard(scoring).index[0]]
    score = partial(get_scorer(scoring), X=X[ROWS:], y_true=y[ROWS:])
    return found.gain, *found.interval, score(stack) - score(single)


def report_simulation(trials: dict[str, list[Any]]) -> list[Target]:
    harness.print_header(
        "data", "trials", "true gain", "mean gain found", "covered", '"better"', '"worse"'
    )
    targets = []
    for world, rows in trials.items():
        gain, low, high, fresh = np.array(rows).T
        means = [f"{v.mean():+.4f} ± {v.std(ddof=1) / len(v) ** 0.5:.4f}" for v in (fresh, gain)]
        events = [(low <= fresh.mean()) & (fresh.mean() <= high), low > 0, high < 0]
        harness.print_row(world, str(len(rows)), *means, *[f"{e.mean():.1%}" for e in events])
        if WORLDS[world][0] is _noise:
            targets.append(Target(f'{world}: "better"', 100 * np.mean(low > 0), most=5, unit="%"))
    return targets


def nested(quick: bool, inner: int, contender: str) -> Run:
    """Time five outer folds: 15 fits per model for us, 5 x (`inner` + 1) for scikit-learn.

    Five inner folds is the same stack as ours. Four are the other outer folds, as in `evaluate`,
    so the scores must be equal.
    """
    models, X, y = workloads.load("mix", quick)
    X, y, cv = X[:1_000], y[:1_000], KFold(5)
    if contender == OURS:
        stack, evaluate = dstack.StackingClassifier(models, cv=cv), dstack.evaluate

        def scores() -> Any:
            return evaluate(stack, X, y, scoring="roc_auc").scores["stack"]
    else:
        stack = StackingClassifier(models, cv=KFold(inner))
        n_jobs = -1 if contender == "sklearn-all" else 1
        scores = partial(cross_val_score, stack, X, y, cv=cv, scoring="roc_auc", n_jobs=n_jobs)
    answer: list[float] = []
    return {"seconds": [timed(lambda: answer.extend(scores()))], "answer": answer}


def report_combiners(n: int, n_models: int = 20) -> None:
    """Time each combiner on `n` rows; the memory is what it allocates beyond its input."""
    harness.print_header(f"{n:,} rows, {n_models} models", "input", *COMBINERS)
    for label, n_classes in (("regression", 0), ("2 classes", 2), ("3 classes", 3)):
        rng = np.random.default_rng(0)
        signal = rng.normal(size=(n, n_classes or 1))
        blocks = (signal + rng.normal(size=signal.shape) * (0.5 + m / 10) for m in range(n_models))
        if n_classes:
            y = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
            Z = np.hstack([softmax(block, axis=1)[:, n_classes == 2 :] for block in blocks])
        else:
            Z, y = np.hstack(list(blocks)), signal[:, 0] + rng.normal(size=n)
        cells = []
        for name in COMBINERS:
            combiner = make_combiner(
                name,
                classifier=bool(n_classes),
                n_models=n_models,
                default=LogisticRegression() if n_classes else RidgeCV(),
                splits=list(KFold(5).split(y)),
                random_state=0,
            )
            tracemalloc.start()
            seconds = timed(combiner.fit, Z, y)
            cells.append(f"{seconds:.1f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
            tracemalloc.stop()
        harness.print_row(label, f"{Z.nbytes / 1e6:.0f} MB", *cells)


def main() -> None:
    options = harness.start(__doc__, ("simulation", "nested", "combiners"), CONTENDERS)
    quick, targets = options.quick, []
    if "simulation" in options.cases:
        with threadpool_limits(1):
            seeds = range(3 if quick else 150)
            targets += report_simulation({w: [trial(w, seed) for seed in seeds] for w in WORLDS})
    if "nested" in options.cases:
        names = options.contenders
        harness.print_header("seconds", *names, "against the best peer", "scores")
        for inner, label in ((5, "the same stack"), (4, "the same inner folds")):
            race = Race.of(partial(in_fresh_process, nested, quick, inner), names, options.runs)
            times = [f"{race.seconds(name):.2f}" for name in names]
            scores = race.agreement() if inner == 4 else "not comparable"
            harness.print_row(label, *times, f"{race.speedup():.2f}x", scores)
            if inner == 5:
                targets.append(Target(f"evaluate, against {label}", race.speedup(), least=1.8))
    if "combiners" in options.cases:
        report_combiners(2_000 if quick else 1_000_000)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
