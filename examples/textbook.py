"""Reproduce section 3.3 of Kunapuli, "Ensemble Methods for Machine Learning" (Manning, 2023).

Prints the test error of each kind of stack over many seeds, and draws the section's figures.

    python examples/textbook.py [--seeds 20] [--out build/textbook]
"""

import argparse
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_moons
from sklearn.ensemble import RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from dstack import plot
from dstack.functional import fit_stacking, fit_stacking_with_CV, predict_stacking

MODELS = [
    ("tree", DecisionTreeClassifier(max_depth=5)),
    ("SVM", CalibratedClassifierCV(SVC(gamma=1.0, C=1.0), ensemble=False)),
    ("Gaussian process", GaussianProcessClassifier(RBF(1.0))),
    ("3-NN", KNeighborsClassifier(3)),
    ("forest", RandomForestClassifier(n_estimators=25, max_depth=3)),
    ("naive Bayes", GaussianNB()),
]
STACKS = {
    "Simple, labels": partial(fit_stacking, use_probabilities=False),
    "Simple, probabilities": partial(fit_stacking, use_probabilities=True),
    "Cross-validated, labels": partial(fit_stacking_with_CV, use_probabilities=False),
    "Cross-validated, probabilities": partial(fit_stacking_with_CV, use_probabilities=True),
}


def split(seed):
    """Set a quarter of the rows aside, as the book does, and test on a quarter of the rest."""
    X, y = make_moons(600, noise=0.25, random_state=13)
    X, _, y, _ = train_test_split(X, y, test_size=0.25, random_state=seed)
    return train_test_split(X, y, test_size=0.25, random_state=seed)


def fit_all(X, y, seed):
    return {
        name: fit(MODELS, LogisticRegression(), X, y, random_state=seed)
        for name, fit in STACKS.items()
    }


def print_errors(seeds):
    errors = {name: [] for name in STACKS}
    for seed in range(seeds):
        X, X_test, y, y_test = split(seed)
        for name, stack in fit_all(X, y, seed).items():
            errors[name].append(np.mean(predict_stacking(X_test, stack) != y_test))
    print(f"| stack | mean test error, {seeds} seeds | standard deviation | range |")
    print("|---|---|---|---|")
    for name, each in errors.items():
        spread = f"{np.std(each):.3f} | {min(each):.3f} to {max(each):.3f}"
        print(f"| {name} | {np.mean(each):.3f} | {spread} |")


def draw(folder):
    X, _, y, _ = split(0)
    stacks = fit_all(X, y, 0)
    level1 = dict(stacks["Simple, probabilities"]["level-1"])
    axes = plot.meta_features([(name, level1[name]) for name in ("3-NN", "naive Bayes")], X, y)
    figures = {"confidence": axes[0].figure}
    for points, title in ((True, "boundaries"), (False, "boundaries-without-points")):
        figures[title], axes = plt.subplots(2, 2, figsize=(8.4, 6), layout="constrained")
        for ax, (name, stack) in zip(axes.flat, stacks.items(), strict=True):
            model = partial(predict_stacking, stacked_model=stack)
            plot.decision_boundary(model, X, y, points=points, ax=ax).set_title(name)
    folder.mkdir(parents=True, exist_ok=True)
    for title, figure in figures.items():
        figure.savefig(folder / f"{title}.png", dpi=90)
    print(f"\nThe figures are in {folder}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20, help="how many splits to average over")
    parser.add_argument("--out", type=Path, default="build/textbook", help="folder for figures")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")
    print_errors(arguments.seeds)
    draw(arguments.out)
