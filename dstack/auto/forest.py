"""scikit-learn's forests, stored small.

scikit-learn keeps 64 bytes for each node, and 8 more for each class. Fully grown trees on 20,000
rows of 26 classes then take a gigabyte over five folds, which has to travel from the workers and
be saved. Here a node takes 12 bytes, and a leaf stores only the classes that it has.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import tree

from dstack.auto.learner import Learner


class Forest(Learner):
    """The mean of randomised trees. X has no missing values.

    Parameters
    ----------
    classify : bool
    n_estimators, max_features, min_samples_leaf, random_state
        As for scikit-learn's forests.
    bootstrap : bool, default=False
        True grows a random forest, and False extremely randomised trees.
    """

    def __init__(
        self,
        classify: bool,
        n_estimators: int = 100,
        max_features: float = 0.5,
        min_samples_leaf: int = 1,
        bootstrap: bool = False,
        random_state: Any = None,
    ) -> None:
        self.classify = classify
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.min_samples_leaf = min_samples_leaf
        self.bootstrap = bootstrap
        self.random_state = random_state

    def _fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        held: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        X = np.asfortranarray(X)
        # Trees stop splitting below an absolute variance, so the target's unit is taken out.
        target = y if self.classify else self._targets(y)[:, 0].astype(float)
        columns, thresholds, children, values, roots = [], [], [], [], []
        splits = leaves = 0
        for _ in range(self.n_estimators):
            nodes = self._grow(X, target, weight, rng)
            is_split = nodes.children_left >= 0
            # A split is known by its number, and a leaf by the complement of its own.
            names = np.where(
                is_split, splits + is_split.cumsum() - 1, -leaves - (~is_split).cumsum()
            )
            roots.append(names[0])
            columns.append(nodes.feature[is_split])
            thresholds.append(nodes.threshold[is_split])
            children.append(names[np.c_[nodes.children_left, nodes.children_right][is_split]])
            means = np.zeros(((~is_split).sum(), len(self.classes_) if self.classify else 1))
            means[:, np.unique(y) if self.classify else [0]] = nodes.value[~is_split, 0]
            values.append(sparse.csr_array(means.astype(np.float32)))
            splits, leaves = splits + is_split.sum(), leaves + len(means)
        self.roots_ = np.array(roots, dtype=np.int32)
        self.columns_ = np.concatenate(columns).astype(np.min_scalar_type(X.shape[1]))
        self.thresholds_ = _round_down(np.concatenate(thresholds))
        self.children_ = np.concatenate(children).astype(np.int32).ravel()
        stacked = sparse.vstack(values, format="csr")
        self.values_ = stacked if stacked.shape[1] > 2 else stacked.toarray()

    def _grow(
        self, X: np.ndarray, y: np.ndarray, weight: np.ndarray, rng: np.random.Generator
    ) -> Any:
        family = "DecisionTree" if self.bootstrap else "ExtraTree"
        one = getattr(tree, family + ("Classifier" if self.classify else "Regressor"))(
            criterion="entropy" if self.classify else "squared_error",
            max_features=self.max_features,
            min_samples_leaf=self.min_samples_leaf,
            random_state=int(rng.integers(2**31)),
        )
        if self.bootstrap:
            weight = weight * np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
        return one.fit(X, y, sample_weight=weight).tree_

    def _output(self, X: np.ndarray) -> np.ndarray:
        """Walk every row down every tree at once, a level at a time."""
        n, trees, cells = len(X), len(self.roots_), X.ravel()
        reached = np.repeat(self.roots_, n).astype(np.intp)
        walking = np.flatnonzero(reached >= 0)
        nodes, starts = reached[walking], walking % max(n, 1) * X.shape[1]
        while len(nodes):
            right = cells[starts + self.columns_[nodes]] > self.thresholds_[nodes]
            reached[walking] = nodes = self.children_[2 * nodes + right].astype(np.intp)
            onward = np.flatnonzero(nodes >= 0)
            walking, nodes, starts = walking[onward], nodes[onward], starts[onward]
        leaves = ~reached.reshape(trees, n).T.ravel()
        if sparse.issparse(self.values_):
            ones, ends = np.ones(len(leaves), np.float32), np.arange(n + 1) * trees
            chosen = sparse.csr_array((ones, leaves, ends), shape=(n, self.values_.shape[0]))
            return (chosen @ self.values_).toarray() / trees
        mean = self.values_[leaves.reshape(n, trees)].mean(axis=1, dtype=float)
        return mean if self.classify else self.centre_ + self.spread_ * mean


def _round_down(thresholds: np.ndarray) -> np.ndarray:
    """Return single-precision thresholds that part single-precision values just as these do."""
    near = thresholds.astype(np.float32)
    return np.where(near > thresholds, np.nextafter(near, np.float32(-np.inf)), near)
