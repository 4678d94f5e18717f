"""Small tasks and stacks for the tests of what a stack does after its fit."""

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dstack import StackingClassifier, StackingRegressor


def task(kind, n=300, seed=0):
    """Return a frame with an index of its own, and values, or "two" or "three" classes.

    The noise grows with the value, and "a" is the rare one of two classes.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), np.arange(n) * 2 + 7, list("uvw"))
    y = np.exp(1 + 0.5 * X["u"] + 0.4 * (X["v"] > 0) + 0.4 * rng.normal(size=n))
    if kind == "values":
        return X, y
    cuts, labels = ([7], ["b", "a"]) if kind == "two" else ([2.5, 4.5], ["low", "mid", "high"])
    return X, pd.Series(np.array(labels)[np.digitize(y, cuts)], X.index)


def stack_for(kind, final=None, *, useless=False, **params):
    """Return an unfitted stack of a linear model and a tree, and perhaps a `useless` model."""
    if kind == "values":
        make, linear, tree, dummy = StackingRegressor, Ridge, DecisionTreeRegressor, DummyRegressor
    else:
        make, linear = StackingClassifier, LogisticRegression
        tree, dummy = DecisionTreeClassifier, DummyClassifier
    models = [("linear", linear()), ("tree", tree(max_depth=3, min_samples_leaf=10))]
    models[1:1] = [("useless", dummy())] * useless
    return make(models, final, **{"cv": 3, "n_jobs": 1, "random_state": 0, **params})


VARIANTS = {
    "plain": lambda kind: stack_for(kind),
    "auto": lambda kind: stack_for(kind, "auto"),
    "raced": lambda kind: stack_for(kind, "pool", useless=True, shortcuts="race"),
    "bagged": lambda kind: stack_for(kind, "greedy", useless=True, refit=False),
    "passthrough": lambda kind: stack_for(kind, passthrough=True),
    "two layers": lambda kind: stack_for(kind, stack_for(kind, "pool"), passthrough=True),
}


# Every variant with values, and with one or the other number of classes.
CASES = [
    (variant, kind)
    for i, variant in enumerate(VARIANTS)
    for kind in ("values", "three" if i % 2 else "two")
]
