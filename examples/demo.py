"""Fit one stack with dstack and with scikit-learn, and compare scores and times.

The data is the 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI).
"""

import time

from joblib import cpu_count
from sklearn import ensemble
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dstack

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
models = [
    ("forest", ensemble.RandomForestClassifier(100, random_state=0)),
    ("extra trees", ensemble.ExtraTreesClassifier(100, random_state=0)),
    ("linear", make_pipeline(StandardScaler(), LogisticRegression())),
    ("neighbours", KNeighborsClassifier()),
]
stacks = {
    "dstack": dstack.StackingClassifier(models),
    "scikit-learn": ensemble.StackingClassifier(models),
    "scikit-learn, n_jobs=-1": ensemble.StackingClassifier(models, n_jobs=-1),
}

print(f"Stacking {len(models)} models on {len(y):,} digits, with {cpu_count()} cores.\n")
print(f"{'':24}{'accuracy':>10}{'first fit':>12}{'second fit':>12}")
for name, stack in stacks.items():
    times = ""
    for _ in range(2):
        began = time.perf_counter()
        stack.fit(X, y)
        times += f"{time.perf_counter() - began:10.1f} s"
    print(f"{name:24}{stack.score(X_test, y_test):10.4f}{times}", flush=True)

print("\nA first fit includes starting the worker processes. Each model's test accuracy:\n")
print(stacks["dstack"].leaderboard("accuracy", X=X_test, y=y_test).round(4))
print("\nNext: docs/replace-scikit-learn.md")
