"""Fit a stack on a Dask cluster, and show what each worker did.

python examples/cluster.py tcp://127.0.0.1:8786
"""

import argparse
import os

import pandas as pd
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstack import StackingClassifier

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "scheduler",
    nargs="?",
    default=os.environ.get("DASK_SCHEDULER_ADDRESS", "tcp://127.0.0.1:8786"),
    help="the scheduler's address (default: %(default)s)",
)
parser.add_argument("--cache", help="a folder for finished fits, from which a rerun resumes")
arguments = parser.parse_args()

X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
stack = StackingClassifier(
    [
        ("forest", RandomForestClassifier(n_estimators=30)),
        ("extra", ExtraTreesClassifier(n_estimators=30)),
        ("linear", make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))),
        ("neighbors", KNeighborsClassifier()),
    ],
    scheduler=arguments.scheduler,
    memory=arguments.cache,
    random_state=0,
).fit(X_train, y_train)

fits = pd.DataFrame(stack.fits_)
print(f"{len(fits)} fits, of which {fits.cached.sum()} came from the cache")
for worker, seconds in fits[~fits.cached].groupby("worker").seconds:
    print(f"  {worker}: {len(seconds)} fits in {seconds.sum():.1f} s")
print(f"Test accuracy: {stack.score(X_test, y_test):.3f}")
