from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import ensemble
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler, scale

from dstack import AutoStackClassifier, StackingClassifier
from dstack.auto.words import TermCounts
from dstack.engine.job_queue import JobQueue
from dstack.models.row_wise import is_fixed
from dstack.plan.build import build_plan
from dstack.plan.fit import Model, Target
from dstack.plan.folds import Split
from dstack.stacking.fit.costs import Costs

X, y = make_classification(300, 6, random_state=0)
TEXTS = [" ".join(f"w{i}x{int(value)}" for i, value in enumerate(row)) for row in X]
TABLE = pd.DataFrame(X, columns=list("abcdef")).assign(text=TEXTS)


class Encoder(TransformerMixin, BaseEstimator):
    """Notes the number of rows of each call in a file that all processes see."""

    def __init__(self, log=None, function=np.tanh):
        self.log, self.function = log, function

    def fit(self, X, y=None):
        self.fitted_ = True
        return self

    def transform(self, X):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{len(X)}\n")
        return self.function(np.asarray(X))


def frozen(log=None, **parameters):
    return FrozenEstimator(Encoder(log and str(log), **parameters).fit(X))


def calls(log):
    """Return the sizes of the calls since the last look, but for the checks on a few rows."""
    sizes = [int(size) for size in Path(log).read_text().split()]
    Path(log).write_text("")
    return [size for size in sizes if size > 16]


def assert_as_scikit_learn(stack, X):
    theirs = ensemble.StackingClassifier(stack.estimators, cv=stack.cv).fit(X, y)
    assert_allclose(stack.final_estimator_.coef_, theirs.final_estimator_.coef_, atol=1e-7)
    assert_allclose(stack.predict_proba(X), theirs.predict_proba(X), atol=1e-7)


def test_a_frozen_step_runs_once_for_all_folds_and_models(tmp_path, where):
    step = frozen(log := tmp_path / "log")
    models = [
        ("plain", make_pipeline(step, GaussianNB())),
        ("scaled", make_pipeline(step, StandardScaler(copy=False), GaussianNB())),
        ("linear", make_pipeline(step, StandardScaler(copy=False), LogisticRegression())),
    ]
    stack = StackingClassifier(models, cv=3, **where).fit(X, y)
    assert calls(log) == [300]
    assert_as_scikit_learn(stack, X)


def test_a_frozen_step_runs_once_in_a_race_and_once_to_predict(tmp_path, where):
    step = frozen(log := tmp_path / "log")
    models = [
        ("linear", make_pipeline(step, LogisticRegression())),
        ("useless", make_pipeline(frozen(function=np.sin), DummyClassifier())),
        ("bayes", GaussianNB()),
    ]
    stack = StackingClassifier(models, refit=False, shortcuts=["race"], **where).fit(X, y)
    assert calls(log) == [300]
    stack.predict(X[:50])
    assert calls(log) == [50]


def test_a_frozen_step_runs_once_under_a_budget(tmp_path):
    columns = make_column_transformer((frozen(log := tmp_path / "log"), list("abcdef")))
    own = [("own", make_pipeline(columns, LogisticRegression()))]
    auto = AutoStackClassifier(estimators=own, models=[], budget=100, n_jobs=1)
    auto.fit(TABLE.drop(columns="text"), y)
    assert calls(log) == [300]
    auto.predict(TABLE[:50].drop(columns="text"))
    assert calls(log) == [50]


def test_cached_fits_need_no_step_and_still_share_it_with_new_ones(tmp_path):
    step = frozen(log := tmp_path / "log")
    models = [("a", make_pipeline(step, GaussianNB())), ("b", make_pipeline(step, GaussianNB()))]
    models[1][1][-1].var_smoothing = 0.1
    settings = {"memory": str(tmp_path), "refit": False, "n_jobs": 1}
    for some, expected in [(models[:1], [300]), (models[:1], []), (models, [300])]:
        stack = StackingClassifier(some, **settings).fit(X, y)
        assert calls(log) == expected
    stack.predict(X)
    assert calls(log) == [300]


def test_frozen_steps_that_learnt_from_other_rows_are_kept_apart():
    steps = {"a": PCA(2).fit(X[:20]), "b": PCA(2).fit(X[20:40])}
    models = [(name, make_pipeline(FrozenEstimator(s), GaussianNB())) for name, s in steps.items()]
    assert_as_scikit_learn(StackingClassifier(models, cv=3, n_jobs=1).fit(X, y), X)


def lagged(X):
    return X + np.roll(X, 1, axis=0)


@pytest.mark.parametrize("function", [scale, lagged, partial(np.cumsum, axis=0)])
def test_a_frozen_step_that_reads_other_rows_runs_in_each_fold(function):
    steps = frozen(), frozen(function=function), frozen(), StandardScaler()
    ends = {"linear": LogisticRegression(), "bayes": GaussianNB()}
    models = [(name, make_pipeline(*steps, end)) for name, end in ends.items()]
    assert_as_scikit_learn(StackingClassifier(models, cv=3, n_jobs=1).fit(X, y), X)


@pytest.mark.parametrize(
    "step",
    [
        FunctionTransformer(scale),
        FrozenEstimator(make_pipeline(FunctionTransformer(scale)).fit(X)),
        make_column_transformer((frozen(), [0]), remainder=StandardScaler()),
        make_column_transformer((frozen(), lambda X: [X.std(axis=0).argmax()])),
    ],
)
def test_a_step_that_may_learn_or_read_other_rows_is_not_fixed(step):
    assert not is_fixed(step)


def test_hashed_columns_are_made_once_and_change_no_answer():
    columns = make_column_transformer(
        (HashingVectorizer(n_features=256), "text"), ("passthrough", ["a"])
    )
    models = [("linear", make_pipeline(columns, LogisticRegression()))]
    assert_as_scikit_learn(StackingClassifier(models, cv=3, n_jobs=1).fit(TABLE, y), TABLE)
    stack = StackingClassifier(models, cv=3, refit=False, n_jobs=1).fit(TABLE, y)
    assert len({id(fold[0]) for fold in stack.fitted_.predictor.estimators[0].estimators_}) == 1


def test_autostack_counts_terms_once(monkeypatch):
    sizes, transform = [], TermCounts.transform
    monkeypatch.setattr(
        TermCounts, "transform", lambda self, X: sizes.append(len(X)) or transform(self, X)
    )
    auto = AutoStackClassifier(models=["words"], types={"text": "text"}, n_jobs=1).fit(TABLE, y)
    auto.predict(TABLE[:50])
    assert sizes == [300, 50]


def test_a_fixed_step_holds_its_models_resources():
    model = Model("m", make_pipeline(frozen(), GaussianNB()), "predict", resources={"GPU": 1})
    plan = build_plan([(model, Split(None, slice(None), None))], X, Target(y, np.arange(2)))
    assert [job.resources for job in plan.jobs if job.lasting] == [{"GPU": 1}]


def test_a_fixed_step_that_fails_takes_only_its_model():
    models = [
        ("bad", make_pipeline(frozen(function=np.linalg.inv), GaussianNB())),
        ("good", GaussianNB()),
    ]
    with pytest.warns(UserWarning, match="'bad'"):
        stack = StackingClassifier(models, on_error="drop", n_jobs=1).fit(X, y)
    assert {fit.model for fit in stack.fits_} == {"good"}


def test_a_dropped_model_takes_its_steps_output_with_it(monkeypatch):
    freed, spent = [], JobQueue.spent

    def noting(queue):
        keys = spent(queue)
        freed.extend((key, len(queue)) for key in keys)
        return keys

    monkeypatch.setattr(JobQueue, "spent", noting)
    bad = make_pipeline(frozen(), LogisticRegression(C=-1))
    stack = StackingClassifier([("bad", bad), ("good", GaussianNB())], on_error="drop", n_jobs=1)
    with pytest.warns(UserWarning, match="'bad'"):
        stack.fit(X, y)
    ((key, jobs_left),) = freed
    assert key.startswith("__fixed") and jobs_left


def test_a_model_that_is_sampled_for_its_time_keeps_its_steps_output(tmp_path, monkeypatch):
    measured = Costs.mean_seconds
    monkeypatch.setattr(
        Costs,
        "mean_seconds",
        lambda self, name: (s := measured(self, name)) and (300 if name == "own" else s),
    )
    own = [("own", make_pipeline(frozen(log := tmp_path / "log"), LogisticRegression()))]
    auto = AutoStackClassifier(estimators=own, models=[], cv=5, budget=1000, n_jobs=1)
    with pytest.warns(UserWarning, match="'own' is too slow.*samples of 120 rows"):
        auto.fit(*make_classification(600, 6, n_redundant=0, random_state=0))
    assert auto.n_samples_ == {"own-120-rows": 120}
    assert calls(log) == [600]
