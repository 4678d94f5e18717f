"""Stacks of scikit-learn's own models, to fill a cache and to find it again.

It runs under every release: `python -m tests.stored.cached_fits FOLDER`.
"""

import json
import platform
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import scipy
import sklearn
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dstack

ROWS = np.arange(48)
X = pd.DataFrame({"a": ROWS % 7 - 3.0, "b": ROWS * 5 % 11 / 4})
AMOUNTS = X["a"] + X["b"] * X["a"]
LABELS = np.select([AMOUNTS > 2, AMOUNTS > -2], ["high", "mid"], "low")


def versions():
    """Return the versions that are part of every key."""
    libraries = {each.__name__: each.__version__ for each in (np, pd, scipy, sklearn)}
    return {"python": platform.python_version(), **libraries}


def fit_all(folder):
    """Return stacks whose fits, between them, have every kind of key."""
    options = {"cv": 2, "n_jobs": 1, "memory": str(folder), "random_state": 0}
    classifiers = [
        ("weighted", make_pipeline(StandardScaler(), LogisticRegression(class_weight={"low": 2}))),
        ("tree", make_pipeline(StandardScaler(), DecisionTreeClassifier(max_depth=2))),
    ]
    regressors = [("line", Ridge()), ("tree", DecisionTreeRegressor(max_depth=2))]
    wrapped = [
        ("line", Ridge()),
        ("blockwise", dstack.Blockwise(Ridge())),
        ("incremental", dstack.Incremental(SGDRegressor())),
        ("sampled", dstack.Subsample(Ridge(), 12)),
    ]
    keywords = {"groups": ROWS % 6, "sample_weight": 1 + ROWS % 3}
    lazy = da.from_array(X.to_numpy(), chunks=(24, 2))
    return [
        dstack.StackingClassifier(classifiers, **options).fit(X, LABELS),
        dstack.StackingRegressor(regressors, refit=False, **options).fit(X, AMOUNTS, **keywords),
        dstack.StackingRegressor(wrapped, **options).fit(lazy, AMOUNTS.to_numpy()),
    ]


def answers(stacks):
    """Return each stack's OOF matrix and its features for some rows, as one list."""
    rows = [X if hasattr(stack, "feature_names_in_") else X.to_numpy() for stack in stacks]
    found = [(stack.oof_, stack.transform(own)) for stack, own in zip(stacks, rows, strict=True)]
    return [np.concatenate([block[::12].ravel() for block in each]).tolist() for each in found]


def write(folder):
    written = {"versions": versions(), "answers": answers(fit_all(folder))}
    (folder / "written.json").write_text(json.dumps(written) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
