import gc
import pickle
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context, ensemble
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel, SelectKBest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

from benchmarks.tasks import logistic
from dstack import StackingClassifier

X, y = make_classification(90, 6, random_state=0)
SPLITS = 4  # Three folds and the refit.


class Noted(TransformerMixin, BaseEstimator):
    """Shifts the rows, and notes each fit and transform in a file that all processes see."""

    def __init__(self, log, tag, random_state=0):
        self.log, self.tag, self.random_state = log, tag, random_state

    def fit(self, X, y=None):
        self.shift_ = np.mean(X) + len(self.tag)
        self._note(f"fit-{self.tag}")
        return self

    def transform(self, X):
        self._note(f"transform-{self.tag}")
        return np.tanh(X + self.shift_)

    def _note(self, event):
        with open(self.log, "a") as file:
            file.write(event + "\n")


def noted(log, verb):
    """Count the events since the last call."""
    events = [line.split("-") for line in Path(log).read_text().split()]
    Path(log).write_text("")
    return Counter(tag for event, tag in events if event == verb)


def tree_of_pipelines(log):
    paths = ["a bb ccc", "a bb ccc", "a bb dddd", "a eeeee", "ffffff bb"]
    return [
        (f"m{i}", make_pipeline(*(Noted(str(log), tag) for tag in path.split()), model))
        for i, path in enumerate(paths)
        for model in [logistic(1 / (i + 1))]
    ]


def first_steps(stack):
    """Return them as the stack holds them. Reading `estimators_` would separate them."""
    return [pipeline[0] for pipeline in stack.fitted_.predictor.estimators]


def assert_as_scikit_learn(stack, X, y, **metadata):
    theirs = ensemble.StackingClassifier(stack.estimators, cv=stack.cv).fit(X, y, **metadata)
    assert_allclose(stack.final_estimator_.coef_, theirs.final_estimator_.coef_, atol=1e-7)
    assert_allclose(stack.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    for ours, whole in zip(stack.estimators_, theirs.estimators_, strict=True):
        assert type(ours) is Pipeline and list(ours.named_steps) == list(whole.named_steps)
        assert_allclose(ours.predict_proba(X), whole.predict_proba(X), atol=1e-7)


def test_each_prefix_of_a_tree_is_fitted_once_per_split_and_run_once_to_predict(tmp_path, where):
    log = tmp_path / "log"
    stack = StackingClassifier(tree_of_pipelines(log), cv=3, **where).fit(X, y)
    once = {"a": 1, "bb": 2, "ccc": 1, "dddd": 1, "eeeee": 1, "ffffff": 1}
    assert noted(log, "fit") == {tag: SPLITS * count for tag, count in once.items()}
    assert len(stack.fits_) == 5 * SPLITS
    stack.predict(X)
    assert noted(log, "transform") == once
    assert_as_scikit_learn(stack, X, y)


@pytest.mark.parametrize(("seeds", "fits"), [((0, 0), 1), ((0, 1), 2), ((None, None), 2)])
def test_only_steps_with_the_same_seed_are_shared(tmp_path, seeds, fits):
    log = str(tmp_path / "log")
    steps = [Noted(log, "a", seed) for seed in seeds]
    models = [(f"m{i}", make_pipeline(step, GaussianNB())) for i, step in enumerate(steps)]
    StackingClassifier(models, cv=3, n_jobs=1).fit(X, y)
    assert noted(log, "fit") == {"a": SPLITS * fits}


def seeded_target_encoder():
    if TargetEncoder().random_state is None:
        return TargetEncoder(random_state=0)
    return TargetEncoder(cv=KFold(3, shuffle=True, random_state=0))


def test_supervised_steps_give_scikit_learns_answers():
    table = pd.DataFrame((X * 3).astype(int).astype(str), columns=list("abcdef"))
    steps = seeded_target_encoder(), SelectKBest(k=4)
    ends = {"linear": LogisticRegression(), "bayes": GaussianNB()}
    models = [(name, make_pipeline(*steps, end)) for name, end in ends.items()]
    stack = StackingClassifier(models, cv=3, n_jobs=1).fit(table, y)
    assert first_steps(stack)[0] is first_steps(stack)[1]
    assert_as_scikit_learn(stack, table, y)


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("by_name", [True, False])
def test_fitting_one_pipeline_again_changes_no_other(refit, by_name):
    steps = make_pipeline(StandardScaler())
    models = [(name, make_pipeline(steps, GaussianNB())) for name in "ab"]
    stack = StackingClassifier(models, cv=2, refit=refit, n_jobs=1).fit(X, y)
    stack, before = pickle.loads(pickle.dumps(stack)), stack.transform(X)
    first = stack.named_estimators_["a"] if by_name else stack.estimators_[0]
    (first if refit else first.estimators_[0]).fit(X * 3 + 1, y)
    (mine, other), (old_mine, old_other) = (np.hsplit(Z, 2) for Z in (stack.transform(X), before))
    assert_allclose(other, old_other)
    assert not np.allclose(mine, old_mine)


def test_texts_share_one_vectorizer():
    texts = [" ".join(f"w{i}x{int(value)}" for i, value in enumerate(row)) for row in X]
    ends = {"linear": LogisticRegression(), "bayes": MultinomialNB()}
    models = [(name, make_pipeline(TfidfVectorizer(), end)) for name, end in ends.items()]
    stack = StackingClassifier(models, cv=3, n_jobs=1).fit(texts, y)
    assert first_steps(stack)[0] is first_steps(stack)[1]
    assert_as_scikit_learn(stack, texts, y)


def test_steps_that_get_different_metadata_are_not_shared():
    weights = np.linspace(0.1, 5, len(y))
    with config_context(enable_metadata_routing=True):
        end = logistic(100).set_fit_request(sample_weight=True)
        scalers = [StandardScaler().set_fit_request(sample_weight=w) for w in (True, False, True)]
        models = [(f"m{i}", make_pipeline(scaler, end)) for i, scaler in enumerate(scalers)]
        stack = StackingClassifier(models, cv=3, n_jobs=1).fit(X, y, sample_weight=weights)
    weighted, plain, twin = first_steps(stack)
    assert weighted is twin
    assert_allclose(weighted.mean_, np.average(X, axis=0, weights=weights))
    assert_allclose(plain.mean_, X.mean(axis=0))


class Watched(LogisticRegression):
    def fit(self, X, y, X_val=None):
        self.X_val_ = X_val
        return super().fit(X, y)


@pytest.mark.parametrize("name", ["X_val", "alias"])
@pytest.mark.parametrize("transform_input", [["X_val"], None])
def test_metadata_is_transformed_just_where_the_pipeline_says(transform_input, name):
    with config_context(enable_metadata_routing=True):
        end = Watched().set_fit_request(X_val=name)
        pipelines = [
            make_pipeline(StandardScaler(), SelectKBest(k=k), end, transform_input=transform_input)
            for k in (2, 3)
        ]
        stack = StackingClassifier(list(zip("ab", pipelines, strict=True)), cv=3, n_jobs=1)
        stack.fit(X, y, **{name: X[:5]})
        for ours, plain in zip(stack.estimators_, pipelines, strict=True):
            assert_allclose(ours[-1].X_val_, plain.fit(X, y, **{name: X[:5]})[-1].X_val_)


def test_a_step_that_writes_into_its_input_harms_no_other_model(where):
    start = SelectKBest(k=4)
    models = [
        ("writer", make_pipeline(start, StandardScaler(copy=False), LogisticRegression())),
        ("reader", make_pipeline(start, LogisticRegression())),
    ]
    stack = StackingClassifier(models, cv=3, **where).fit(X * 5 + 3, y)
    assert_as_scikit_learn(stack, X * 5 + 3, y)


class Tracked(TransformerMixin, BaseEstimator):
    outputs, most_alive = [], 0

    def fit(self, X, y):
        self.fitted_ = True
        return self

    def fit_transform(self, X, y):
        gc.collect(1)
        Tracked.outputs.append(weakref.ref(output := self.fit(X, y).transform(X)))
        Tracked.most_alive = max(Tracked.most_alive, sum(r() is not None for r in Tracked.outputs))
        return output

    def transform(self, X):
        return X + 1


def test_transformed_rows_are_released_as_the_fit_goes():
    models = [(name, make_pipeline(Tracked(), GaussianNB())) for name in "ab"]
    StackingClassifier(models, cv=10, n_jobs=1).fit(X, y)
    assert len(Tracked.outputs) == 11
    assert Tracked.most_alive <= 3
    assert not any(output() is not None for output in Tracked.outputs)


class ScaledByTarget(TransformerMixin, BaseEstimator):
    def fit(self, X, y):
        self.scale_ = 1 + np.mean(y)
        return self

    def transform(self, X):
        return X * self.scale_


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.parametrize("refit", [True, False])
def test_sharing_changes_nothing_where_folds_lack_classes(refit):
    labels = np.r_[[0] * 30, [0, 2] * 15, [0, 1, 2] * 10]

    def fitted(*models):
        pairs = [(f"m{i}", model) for i, model in enumerate(models)]
        stack = StackingClassifier(pairs, cv=TimeSeriesSplit(2), refit=refit, n_jobs=1)
        stack.fit(X, labels)
        return np.vstack([stack.oof_, stack.transform(X)])

    select = SelectFromModel(LogisticRegression(random_state=0))
    models = [
        make_pipeline(ScaledByTarget(), Ridge()),
        make_pipeline(ScaledByTarget(), select, LogisticRegression()),
        make_pipeline(ScaledByTarget(), select, GaussianNB()),
    ]
    assert_allclose(fitted(*models), np.hstack([fitted(model) for model in models]))
