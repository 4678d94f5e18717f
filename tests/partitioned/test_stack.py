"""Fits on Dask collections, judged against the same fits in memory."""

import pickle
import subprocess
import sys

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dstack import (
    Blockwise,
    EarlyStopping,
    Incremental,
    StackingClassifier,
    StackingRegressor,
    Subsample,
)
from dstack.engine.run import Capacity
from dstack.partitioned.build import plan_partitioned
from tests.clock import LIMIT, skip_waits
from tests.faulty_models import Faulty, hold
from tests.partitioned.support import NUMBERS, AliveCounter, Recall, divided, most_reads, table

FRAME = table()
LAZY = divided(FRAME)
X, LAZY_X = FRAME[NUMBERS], LAZY[NUMBERS]
BAYES = GaussianNB(var_smoothing=0)
# Wrappers that give exactly what their model gives on all the rows.
EXACT = [("stream", Incremental(BAYES)), ("sample", Subsample(BAYES, 1.0))]


def classifier(models=EXACT, **options):
    return StackingClassifier(models, **{"cv": 3, "n_jobs": 1, "random_state": 0, **options})


def regressor(models, **options):
    return StackingRegressor(models, **{"cv": 3, "n_jobs": 1, "random_state": 0, **options})


def assert_same(ours, theirs, rows=X):
    np.testing.assert_allclose(ours.oof_, theirs.oof_[ours.oof_indices_], atol=1e-9)
    np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows), atol=1e-9)
    if len(ours.oof_) == len(theirs.oof_):
        respond = "predict_proba" if hasattr(ours, "classes_") else "predict"
        answers = [getattr(stack, respond)(rows) for stack in (ours, theirs)]
        np.testing.assert_allclose(*answers, atol=1e-6)


def test_every_scheduler_gives_the_answer_of_the_fit_in_memory(where):
    stack = classifier([*EXACT, ("plain", LogisticRegression(class_weight={"no": 3}))])
    ours = clone(stack).set_params(**where).fit(LAZY_X, LAZY["label"], sample_weight=LAZY["weight"])
    theirs = stack.fit(X, FRAME["label"], sample_weight=FRAME["weight"])
    assert_same(ours, theirs)
    assert list(ours.feature_names_in_) == NUMBERS
    assert [fit[:2] for fit in ours.fits_] == [fit[:2] for fit in theirs.fits_]
    pd.testing.assert_series_equal(
        ours.leaderboard()["score"], theirs.leaderboard()["score"], check_like=True
    )


@pytest.mark.parametrize(
    "cv",
    [
        KFold(3, shuffle=True, random_state=0),
        ShuffleSplit(3, test_size=0.3, random_state=0),
        TimeSeriesSplit(3),
        GroupKFold(3),
        "in-sample",
    ],
    ids=lambda cv: type(cv).__name__,
)
@pytest.mark.parametrize("most", [100, 1000])
@pytest.mark.slow
def test_with_any_splitter_a_plain_model_gets_the_same_rows_in_the_same_order(cv, most):
    models = [("sgd", SGDRegressor(max_iter=3, tol=None)), ("all", Subsample(Ridge(), 1.0))]
    stack, grouped = regressor(models, cv=cv, max_meta_rows=most), isinstance(cv, GroupKFold)
    ours = clone(stack).fit(LAZY_X, LAZY["value"], groups=LAZY["group"] if grouped else None)
    assert len(ours.oof_) == min(most, 360)
    assert_same(ours, stack.fit(X, FRAME["value"], groups=FRAME["group"] if grouped else None))


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.slow
def test_above_max_meta_rows_level_2_gets_a_seeded_sample_with_every_class(in_memory, refit):
    frame = FRAME.sort_values("label")
    frame.loc[frame["row"] < 6, "label"] = "rare"
    lazy, stack = divided(frame), classifier(max_meta_rows=50, refit=refit)
    y = frame["label"] if in_memory else lazy["label"]
    ours, again = (clone(stack).fit(lazy[NUMBERS], y) for _ in range(2))
    assert len(np.unique(ours.oof_indices_)) == len(ours.oof_) == 50
    assert frame["label"].iloc[ours.oof_indices_].nunique() == 4
    np.testing.assert_array_equal(ours.oof_indices_, again.oof_indices_)
    assert_same(ours, stack.fit(frame[NUMBERS], frame["label"]))
    assert not hasattr(stack, "oof_indices_")


@pytest.mark.parametrize("most", [100, 1000])
@pytest.mark.parametrize("grouped", ["no", "lazily", "in memory"])
@pytest.mark.slow
def test_no_model_predicts_a_row_or_a_group_that_it_learnt_from(grouped, most):
    spy = Recall("row" if grouped == "no" else "group")
    models = [("a", Incremental(spy)), ("b", Blockwise(spy)), ("c", Subsample(spy, 150))]
    groups = {"no": None, "lazily": LAZY["group"], "in memory": FRAME["group"]}[grouped]
    stack = regressor(models, final_estimator=Ridge(), max_meta_rows=most)
    stack.fit(LAZY, LAZY["value"], groups=groups, sample_weight=LAZY["weight"])
    assert not stack.oof_.any()
    assert stack.transform(FRAME).any(axis=0).all()
    a, b, c = stack.estimators_
    assert all(each.aligned_ for each in [a.estimator_, *b.estimators_, c.estimator_])


@pytest.mark.parametrize("most", [100, 1000])
def test_a_class_that_a_fold_never_sees_is_ruled_out_as_in_memory(most):
    frame = FRAME.assign(label=np.where(FRAME["group"] == 0, "alone", FRAME["label"]))
    lazy, stack = divided(frame), classifier(max_meta_rows=most)
    with pytest.warns(RuntimeWarning, match=r"\['alone'\] are missing"):
        stack.fit(lazy[NUMBERS], lazy["label"], groups=lazy["group"])
    alone = frame["label"].to_numpy()[stack.oof_indices_] == "alone"
    assert alone.any() and not stack.oof_[alone, 0].any() and stack.oof_[~alone, 0].any()


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.slow
def test_files_with_text_and_categories_go_in_and_parquet_comes_out(tmp_path, kind):
    frame = FRAME.assign(town=[f"t{i // 100}" for i in range(360)], note=FRAME["label"] + " said")
    if kind == "csv":
        frame.to_csv(tmp_path / "in", index=False)
        lazy = dd.read_csv(tmp_path / "in", blocksize=15_000)
    else:
        divided(frame).to_parquet(tmp_path / "in")
        lazy = dd.read_parquet(tmp_path / "in")
    lazy = lazy[lazy["row"] != 5].astype({"town": "category"})
    rows, y = lazy[["a", "town", "note"]], lazy["label"]
    encode = make_column_transformer((OneHotEncoder(), ["town"]), (CountVectorizer(), "note"))
    no_text = make_column_transformer(("passthrough", ["a", "town"])).set_output(transform="pandas")
    encode.transformers[0][1].set_params(handle_unknown="ignore")
    models = [
        ("words", Incremental(make_pipeline(encode, MultinomialNB()))),
        ("trees", make_pipeline(no_text, HistGradientBoostingClassifier(max_iter=2))),
    ]
    ours, held = classifier(models).fit(rows, y), rows.compute()
    assert_same(ours, classifier(models).fit(held, y.compute()), held)
    assert ours.estimators_[1][-1].is_categorical_.tolist() == [False, True]
    ours.predict_proba(rows).assign(prediction=ours.predict(rows)).to_parquet(tmp_path / "out")
    out = pd.read_parquet(tmp_path / "out")
    assert list(out) == ["proba_maybe", "proba_no", "proba_yes", "prediction"]
    assert out.index.tolist() == held.index.tolist()
    assert out["prediction"].tolist() == ours.predict(held).tolist()


@pytest.mark.parametrize("form", ["column chunks", "unknown lengths", "sparse"])
def test_dask_arrays_with_several_targets(form):
    rows, Y = X.to_numpy(), FRAME[["value", "a"]].to_numpy()
    lazy, targets = da.from_array(rows, chunks=(100, 3)), da.from_array(Y, chunks=100)
    if form == "unknown lengths":
        keep = da.arange(360, chunks=100) >= 100
        lazy, targets, rows, Y = lazy[keep], targets[keep], rows[100:], Y[100:]
    if form == "sparse":
        lazy, rows = lazy.rechunk((100, 4)).map_blocks(sparse.csr_matrix), sparse.csr_matrix(rows)
    stack = regressor([("plain", Ridge()), ("all", Subsample(Ridge(), 1.0))])
    ours = clone(stack).fit(lazy, targets)
    assert_same(ours, stack.fit(rows, Y), rows)
    np.testing.assert_allclose(ours.predict(lazy).compute(), stack.predict(rows), atol=1e-6)


def test_a_multilabel_target_and_prefit_models_work_as_in_memory():
    stack = classifier([("knn", KNeighborsClassifier())], final_estimator=KNeighborsClassifier())
    ours = clone(stack).fit(LAZY_X, (LAZY[["a", "b"]] > 0).astype(int))
    assert_same(ours, stack.fit(X, (FRAME[["a", "b"]] > 0).astype(int)))
    np.testing.assert_array_equal(ours.predict(LAZY_X).compute(), stack.predict(X))
    stack = classifier([("nb", model := GaussianNB().fit(X, FRAME["label"]))], cv="prefit")
    ours = clone(stack).set_params(nb=model, max_meta_rows=90).fit(LAZY_X, LAZY["label"])
    assert_same(ours, stack.fit(X, FRAME["label"]))
    assert ours.estimators_[0] is model


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function", "transform"])
def test_answers_are_lazy_keep_the_index_and_outlive_a_later_fit(tmp_path, method):
    stack = classifier().fit(X, FRAME["label"] == "no")
    expected = getattr(stack, method)(X)
    with sklearn.config_context(transform_output="pandas"):
        answer = getattr(stack, method)(divided(X, log=tmp_path / "log"))
    assert not (tmp_path / "log").exists()
    stack.fit(X, FRAME["label"])
    found = pickle.loads(cloudpickle.dumps(answer)).compute()
    assert found.index.equals(X.index)
    np.testing.assert_allclose(found.to_numpy(), expected)


@pytest.mark.parametrize("as_array", [False, True])
def test_the_model_is_in_the_graph_once_and_without_its_training_rows(as_array):
    stack = classifier([("bayes", BAYES)], final_estimator=BAYES)
    stack.fit(np.tile(X, (300, 1)), np.tile(FRAME["value"] > 0, 300))
    stack.estimators_[0].ballast_ = np.random.rand(10**5)
    assert stack.oof_.nbytes > 8e5
    lazy = da.ones((360, 4), chunks=30) if as_array else divided(X, range(0, 361, 30))
    answer = stack.predict(lazy)
    graph = (answer if as_array else answer.optimize()).__dask_graph__()
    assert 8e5 < sum(len(cloudpickle.dumps(task)) for task in graph.values()) < 16e5


def test_one_pass_feeds_every_fold_and_model_that_can_share_it(tmp_path):
    lazy = divided(X, log=tmp_path / "log")
    models = [
        *((f"stream{i}", Incremental(GaussianNB(), random_state=0)) for i in range(2)),
        ("blocks", Blockwise(GaussianNB())),
        ("sample", Subsample(GaussianNB(), 99)),
        ("plain", GaussianNB()),
    ]
    classifier(models).fit(lazy, LAZY["label"])
    assert most_reads(tmp_path / "log") == 3  # To look, to fit and to predict.


@pytest.mark.slow
def test_reads_stay_a_few_partitions_ahead_of_a_slow_model():
    counter = AliveCounter()
    lazy = dd.from_map(
        lambda i: counter.watch(FRAME[i : i + 12]),
        range(0, 360, 12),
        meta=FRAME[:0],
        enforce_metadata=False,
    )
    models = [("slow", Incremental(Recall(seconds=0.005))), ("fast", Blockwise(Recall()))]
    regressor(models, scheduler="threads", n_jobs=2).fit(lazy, FRAME["value"])
    assert 2 <= counter.most <= 6


class Counted(StandardScaler):
    fits = 0

    def fit(self, X, y=None):
        Counted.fits += 1
        return super().fit(X, y)


def test_plain_pipelines_share_their_first_steps():
    Counted.fits = 0
    models = [(f"m{alpha}", make_pipeline(Counted(), Ridge(alpha))) for alpha in (1, 2, 3)]
    regressor(models).fit(LAZY_X, LAZY["value"])
    assert Counted.fits == 4


@pytest.mark.parametrize("most", [100, 1000])
@pytest.mark.slow
def test_the_cache_goes_by_content_and_not_by_the_name_of_the_files(tmp_path, most):
    stack = classifier(memory=tmp_path / "cache", max_meta_rows=most)

    def cached(frame, name):
        divided(frame).to_parquet(tmp_path / name, overwrite=True)
        lazy = dd.read_parquet(tmp_path / name)
        stack.fit(lazy[NUMBERS], lazy["label"], sample_weight=frame["weight"])
        return {fit.cached for fit in stack.fits_}

    assert cached(FRAME, "here") == {False}
    first = stack.oof_
    assert cached(FRAME, "there") == {True}
    np.testing.assert_array_equal(stack.oof_, first)
    unsampled = FRAME["row"] == np.setdiff1d(range(360), stack.oof_indices_[:100])[1]
    for column in ("a", "weight"):
        assert cached(FRAME.assign(**{column: FRAME[column] + unsampled}), "here") == {False}


@pytest.mark.parametrize("wrap", [Incremental, Blockwise, lambda model: Subsample(model, 50)])
def test_a_failing_model_raises_with_its_name_or_is_dropped(wrap):
    models = [("bad", wrap(Recall(fault="raise"))), ("good", Incremental(Recall()))]
    with pytest.raises(ZeroDivisionError, match=r"(?s)In (fold|the fit).*base model 'bad'"):
        regressor(models).fit(LAZY, LAZY["value"])
    with pytest.warns(UserWarning, match="'bad' is left out"):
        stack = regressor(models, on_error="drop").fit(LAZY, LAZY["value"])
    assert list(stack.errors_) == ["bad"]
    assert sum(map(len, stack.estimators_[0].estimator_.batches_)) == 360


@pytest.mark.parametrize("wrap", [Blockwise, lambda model: Subsample(model, 50)])
@pytest.mark.slow
def test_at_the_time_limit_a_slow_model_has_not_held_the_others_back(wrap, tmp_path, monkeypatch):
    gate = hold(tmp_path)
    skip_waits(monkeypatch, lambda key: "slow" in key)
    models = [("slow", wrap(Faulty(folder=tmp_path))), ("fast", Incremental(Recall()))]
    stack = regressor(models, scheduler="processes", n_jobs=2, time_limit=LIMIT)
    try:
        with pytest.warns(UserWarning, match="'slow' is left out"):
            stack.fit(divided(FRAME, range(0, 361, 45)), FRAME["value"])
    finally:
        gate.unlink()
    assert isinstance(stack.errors_["slow"], TimeoutError)
    assert [fit.model for fit in stack.fits_] == ["fast"] * 4


def test_a_plain_model_that_fits_no_worker_is_refused_before_any_fit(monkeypatch):
    monkeypatch.setattr("dstack.partitioned.scan.capacity", lambda _: Capacity(1, 20_000))
    models = [("plain", Recall(fault="raise")), ("wrapped", Blockwise(Recall(fault="raise")))]
    with pytest.raises(MemoryError, match=r"\['plain'\].* 14\.\d+ kiB.* 19.53 kiB.*Subsample"):
        regressor(models).fit(LAZY_X, LAZY["value"])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (divided(FRAME, (0, 100, None))["label"], {}, "X has 5 and y has 2"),
        (divided(FRAME, (0, 1, 2, 3, 4, None))["label"], {}, r"line up: one has \d+ rows in X"),
        (LAZY["label"].map_partitions(lambda p: p[::-1]), {}, "same index in different orders"),
        (FRAME["label"][1:], {}, r"inconsistent numbers of samples: \[360, 359\]"),
        (LAZY["label"].where(LAZY["row"] != 99), {}, "labels are missing"),
        (LAZY["label"].where(LAZY["row"] != 99), {"max_meta_rows": 50}, "labels are missing"),
        (LAZY["value"], {"max_meta_rows": 50}, "Unknown label type"),
        (LAZY["label"], {"max_meta_rows": 3, "cv": 5}, "Raise max_meta_rows"),
        (LAZY["label"], {"passthrough": True}, "passthrough=True would bring X to the client"),
    ],
)
def test_bad_input_is_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        classifier(**options).fit(LAZY_X, y)


def test_data_that_differs_from_read_to_read_is_an_error_and_not_a_leak():
    lazy = LAZY.map_partitions(lambda piece: piece.sample(frac=1))
    with pytest.raises(RuntimeError, match="has changed since it was first read"):
        classifier().fit(lazy[NUMBERS], lazy["label"])


def test_a_shuffle_upstream_is_done_once_and_keeps_x_and_y_together(tmp_path, where):
    lazy = divided(FRAME, log=tmp_path / "log").shuffle("group")
    stack = regressor([("spy", Incremental(Recall()))], **where)
    spy = stack.fit(lazy[["row", "value"]], lazy["value"]).estimators_[0].estimator_
    assert spy.aligned_ and sum(map(len, spy.batches_)) == 360
    assert not stack.oof_.any()
    assert most_reads(tmp_path / "log") == 1


@pytest.mark.slow
def test_a_fit_in_memory_imports_no_dask_collection_and_a_wrappers_no_dask():
    script = """
import sys, dstack
from sklearn.linear_model import Ridge
dstack.Blockwise(Ridge()).fit([[1], [2]], [1, 2]).score([[1], [2]], [1, 2])
assert "dask" not in sys.modules
model = dstack.StackingRegressor([("a", dstack.Blockwise(Ridge()))], cv=2, n_jobs=1)
model.fit([[1], [2], [3], [4]], [1, 2, 3, 4]).predict([[1]])
print({"dask.array", "dask.dataframe", "distributed"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_lazy_answers_follow_the_callers_configuration():
    by_name = make_column_transformer(("passthrough", NUMBERS[:2]))
    model = make_pipeline(StandardScaler(), by_name, BAYES)
    with sklearn.config_context(transform_output="pandas"):
        stack = classifier([("by name", model)]).fit(X, FRAME["label"])
        lazy, expected = stack.predict_proba(LAZY_X), stack.predict_proba(X)
    np.testing.assert_allclose(lazy.compute(scheduler="threads"), expected)


def test_fit_transform_is_lazy_whatever_set_output_asks_for():
    stack = classifier().set_output(transform="pandas")
    lazy = stack.fit_transform(LAZY_X, LAZY["label"])
    assert isinstance(lazy, dd.DataFrame)
    np.testing.assert_allclose(lazy.compute(scheduler="sync"), stack.transform(X))


def test_what_works_only_in_memory_says_so():
    with pytest.raises(TypeError, match="in memory, got a Dask DataFrame"):
        EarlyStopping(HistGradientBoostingClassifier()).fit(LAZY_X, FRAME["label"])


def test_the_cache_tells_apart_folds_that_differ_only_outside_the_sample(tmp_path):
    first, second, test = np.array_split(np.arange(len(FRAME)), 3)
    folds = [(first, test), (second, test)]
    stack = classifier(EXACT[:1], cv=folds, max_meta_rows=30, memory=tmp_path)
    fresh, cached = (stack.fit(LAZY_X, LAZY["label"]).oof_ for _ in range(2))
    assert all(fit.cached for fit in stack.fits_)
    np.testing.assert_array_equal(cached, fresh)


def test_many_partitions_go_in_runs_that_change_no_answer(monkeypatch):
    lazy, counts = divided(FRAME, range(0, 361, 15)), []
    stack = regressor(
        [("a", Incremental(SGDRegressor())), ("b", Blockwise(DummyRegressor()))], cv=2
    )

    def counting(*arguments, **options):
        counts.append(len((plan := plan_partitioned(*arguments, **options)).jobs))
        return plan

    monkeypatch.setattr("dstack.partitioned.rows.plan_partitioned", counting)
    answers = []
    for runs in (2, 12):
        monkeypatch.setattr("dstack.partitioned.scan._RUNS_PER_THREAD", runs)
        answers.append(stack.fit(lazy[NUMBERS], FRAME["value"]).oof_)
    np.testing.assert_array_equal(*answers)
    assert counts[0] < 30 < counts[1]
