import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import f1_score, get_scorer, mean_absolute_error, r2_score, roc_auc_score
from sklearn.model_selection import (
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    LeaveOneOut,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dstack
from dstack import StackingClassifier, StackingRegressor
from tests.stacking.after_fit import CASES, VARIANTS, stack_for, task

KINDS = ("values", "two", "three")
SCORING = {"values": "r2", "two": "roc_auc", "three": "neg_log_loss"}


def answer(model, X):
    if not hasattr(model, "classes_"):
        return model.predict(X)[:, None]
    return model.predict_proba(X)[:, len(model.classes_) == 2 :]


@pytest.mark.parametrize(("variant", "kind"), CASES)
@pytest.mark.slow
def test_every_kind_of_stack_shows_and_scores_what_it_predicts(variant, kind):
    (X, y), (new, truth) = task(kind), task(kind, 100, seed=1)
    stack = VARIANTS[variant](kind).fit(X, y)
    names = [name for name, model in stack.named_estimators_.items() if model != "drop"]
    suffixes = ["_high", "_low", "_mid"] if kind == "three" else [""]
    columns = [name + suffix for name in [*names, "stack"] for suffix in suffixes]

    found = stack.predictions(new)
    assert list(found) == columns and found.index.equals(new.index)
    assert_allclose(found, np.hstack([answer(m, new) for m in [*stack.estimators_, stack]]))

    held = stack.predictions()
    assert list(held) == columns and held.index.equals(X.index)
    assert_array_equal(held.iloc[:, : stack.oof_.shape[1]], stack.oof_)
    assert np.corrcoef(held.iloc[:, -1], answer(stack, X)[:, -1])[0, 1] > 0.7

    weight, scorer = np.arange(100.0), get_scorer(SCORING[kind])
    board = stack.leaderboard(SCORING[kind], X=new, y=truth, sample_weight=weight)["score"]
    assert set(board.index) == {*names, "stack"} and board.is_monotonic_decreasing
    assert board["stack"] == pytest.approx(scorer(stack, new, truth, sample_weight=weight))
    assert "stack" not in stack.leaderboard().index

    shares = pickle.loads(pickle.dumps(stack)).contributions_
    assert list(shares) == names and sum(shares.values()) == pytest.approx(1)
    assert shares.get("useless", 0) < 0.02


@pytest.mark.parametrize("passthrough", [False, True])
def test_the_stacks_held_out_column_is_level_2_cross_fitted_on_the_folds(passthrough):
    X, y = task("values")
    groups, weight = np.arange(300) % 11, np.arange(300.0) % 7
    stack = stack_for("values", Ridge(50), cv=GroupKFold(3), passthrough=passthrough)
    stack.fit(X, y, groups=groups, sample_weight=weight)
    Z = np.hstack([stack.oof_, X]) if passthrough else stack.oof_
    params = {"sample_weight": weight}
    expected = cross_val_predict(Ridge(50), Z, y, groups=groups, cv=stack.cv, params=params)
    assert_allclose(stack.predictions()["stack"], expected)


@pytest.mark.parametrize("cv", [GroupShuffleSplit(1, test_size=0.5, random_state=0), GroupKFold(3)])
def test_copies_of_a_row_stay_together_when_level_2_is_cross_fitted(cv):
    X, y = (pd.concat([each] * 3) for each in task("values", 100))
    stack = stack_for("values", KNeighborsRegressor(1), cv=cv).fit(X, y, groups=X.index)
    held = stack.predictions()["stack"]
    assert held.count() >= 150 and not (held.to_numpy() == y.to_numpy()).any()


@pytest.mark.parametrize(
    "cv",
    [
        [(np.r_[:100], np.r_[100:300])],
        [(np.r_[:200], np.r_[200:300]), (np.r_[:100], np.r_[100:200])],
        [(np.r_[200:300], np.r_[100:200]), (np.r_[100:300], np.r_[:100])],
    ],
    ids=["one hold-out", "latest fold first", "latest row first"],
)
def test_level_2_never_learns_from_later_rows_whatever_the_order_of_the_folds(cv):
    X, _ = task("values")
    time = np.arange(300.0) if cv[0][0][0] == 0 else np.arange(300.0)[::-1]
    latest = DummyRegressor(strategy="quantile", quantile=1)
    held = stack_for("values", latest, cv=cv).fit(X, time).predictions()["stack"].to_numpy()
    assert np.isfinite(held).sum() >= 100 and not (held >= time).any()


@pytest.mark.parametrize(
    ("kind", "scoring"),
    [("values", "mae"), ("values", "r2"), ("two", "roc_auc"), ("two", "f1"), ("three", "f1_macro")],
)
@pytest.mark.slow
def test_the_stack_its_best_model_and_a_constant_are_scored_on_the_same_rows(kind, scoring):
    X, y = task(kind)
    stack = stack_for(kind, "pool", cv=TimeSeriesSplit(3), scoring=scoring).fit(X, y)
    held, scores = stack.predictions().dropna(), stack.cv_scores()
    y, own = y[held.index], held.filter(like="stack").to_numpy()
    if kind == "values":
        sign, score = (-1, mean_absolute_error) if scoring == "mae" else (1, r2_score)
        best = max(sign * score(y, held[name]) for name in ("linear", "tree"))
        constant = np.full(len(y), y.median() if scoring == "mae" else y.mean())
        expected = [sign * score(y, own), best, sign * score(y, constant)]
    elif scoring == "roc_auc":
        best = max(roc_auc_score(y, held[name]) for name in ("linear", "tree"))
        expected = [roc_auc_score(y, own), best, 0.5]
    elif scoring == "f1":
        expected = [f1_score(y == "a", own[:, 0] < stack.threshold_)]
        assert scores["constant"] == pytest.approx(f1_score(y == "a", y == y))
    else:
        labels = stack.classes_[(own * stack.class_factors_).argmax(axis=1)]
        expected = [f1_score(y, labels, average="macro")]
    assert scores.tolist()[: len(expected)] == pytest.approx(expected, abs=1e-6)
    assert stack.cv_score_ == scores["stack"] and scores.attrs["rows"] == len(held) == 150


@pytest.mark.slow
def test_the_held_out_score_costs_nothing_until_read_and_follows_an_assigned_threshold():
    stack = stack_for("two", scoring="recall").fit(*task("two"))
    assert stack.fitted_.held_out.stack_scores is None and stack.cv_score_ == 1
    stack.threshold_ = 0.0
    assert stack.cv_score_ == 0
    assert not hasattr(stack.set_params(cv="in-sample").fit(*task("two")), "cv_score_")


def test_a_level_2_that_remembers_its_rows_is_not_flattered():
    X, y = task("values")
    stack = stack_for("values", KNeighborsRegressor(1)).fit(X, y)
    assert not (stack.predictions()["stack"] == y).any()


def test_in_time_order_level_2_learns_only_from_the_past():
    X, y = task("values")
    stack = stack_for("values", Ridge(), cv=TimeSeriesSplit(4)).fit(X, y)
    found = stack.predictions()
    assert found.isna().sum().tolist() == [60, 60, 120]
    early = Ridge().fit(stack.oof_[60:120], y[60:120])
    assert_allclose(found["stack"].iloc[120:180], early.predict(stack.oof_[120:180]))


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_a_class_that_level_2_lacks_has_no_probability():
    X, y = task("two")
    y.iloc[:5], y.iloc[-5:] = "0 early", "late"
    final = LogisticRegression(class_weight={"0 early": 1, "a": 9, "b": 1, "late": 1})
    found = stack_for("two", final, cv=TimeSeriesSplit(4)).fit(X, y).predictions()
    own = found.filter(like="stack").iloc[120:]
    assert_allclose(own.sum(axis=1), 1)
    assert not own[["stack_0 early", "stack_late"]].any(axis=None)


def test_leave_one_out_takes_a_few_fits_of_level_2():
    class Counted(Ridge):
        def fit(self, X, y):
            fits.append(len(X))
            return super().fit(X, y)

    fits = []
    stack = StackingRegressor([("m", Ridge())], Counted(), cv=LeaveOneOut(), n_jobs=1)
    stack.fit(*task("values", 40))
    assert fits == [40]
    assert stack.predictions().notna().all(axis=None) and len(fits) == 11


def test_margins_labels_and_several_targets_have_their_columns():
    X, y = task("three")
    margins = StackingClassifier([("m", RidgeClassifier())], RidgeClassifier(), n_jobs=1).fit(X, y)
    assert_allclose(margins.predictions(X).iloc[:, 3:], margins.decision_function(X))
    assert margins.leaderboard(X=X, y=y).loc["stack", "score"] == margins.score(X, y)
    labels = stack_for("three", stack_method="predict").fit(X, y)
    assert list(labels.predictions())[:3] == ["linear", "tree", "stack_high"]

    Y, knn = X[["u", "v"]].to_numpy(), KNeighborsClassifier()
    several = stack_for("values").fit(X, Y), StackingClassifier([("m", knn)], knn, n_jobs=1)
    several[1].fit(X, Y > 0)
    for stack, truth, scoring in zip(several, (Y, Y > 0), ("r2", "accuracy"), strict=True):
        assert (
            list(stack.predictions())[-2:]
            == list(stack.predictions(X))[-2:]
            == ["stack_0", "stack_1"]
        )
        board = stack.leaderboard(scoring, X=X, y=truth)
        assert board.loc["stack", "score"] == pytest.approx(stack.score(X, truth))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_dask_rows_get_the_answers_of_rows_in_memory(kind):
    X, y = task(kind)
    lazy = dd.from_pandas(X.assign(y=y), npartitions=3)
    lazy_X, scoring = lazy[list(X)], "accuracy" if kind == "two" else None
    stack = stack_for(kind, "pool", scoring=scoring).fit(lazy_X, lazy["y"])
    assert stack.predictions().index.tolist() == stack.oof_indices_.tolist()
    pd.testing.assert_frame_equal(stack.predictions(lazy_X).compute(), stack.predictions(X))
    expected = stack.leaderboard(X=X, y=y)
    for given in ({"X": lazy_X, "y": lazy["y"]}, {"X": lazy_X, "y": y}, {"X": X, "y": lazy["y"]}):
        pd.testing.assert_frame_equal(stack.leaderboard(**given), expected)
        assert stack.score(**given) == pytest.approx(stack.score(X, y))
    with pytest.raises(ValueError, match="same index in different orders"):
        stack.leaderboard(X=lazy_X, y=y[::-1])


def test_arrays_and_polars_frames_are_numbered_from_zero():
    X, y = task("values")
    stack = stack_for("values").fit(X.to_numpy(), y)
    expected = stack.predictions(X.to_numpy())
    assert expected.index.equals(stack.predictions().index)
    assert_allclose(stack.predictions(da.from_array(X.to_numpy(), (100, 3))).compute(), expected)
    frame = pl.from_pandas(X)
    pd.testing.assert_frame_equal(stack.fit(frame, y).predictions(frame), expected)


def test_autostack_keeps_the_index_and_the_answers_of_a_raw_table():
    X, y = task("values", 80)
    X = X.assign(side=np.where(X["v"] > 0, "Left", "right"))
    stack = dstack.AutoStackRegressor(models=["linear"], cv=2, n_jobs=1).fit(X, y)
    held = stack.predictions()
    assert held.index.equals(X.index) and held["stack"].min() >= 0
    shouted = X.assign(side=X["side"].str.upper())
    assert_allclose(stack.slim().predict_interval(shouted[:1]), stack.predict_interval(X)[:1], 1e-6)
    with pytest.raises(ValueError, match=r"'linear'.*needs dstack"):
        stack.to_sklearn()


def test_new_rows_are_checked():
    X, y = task("two")
    stack = stack_for("two").fit(X, y)
    for given, message in [
        ({"X": X}, "both X and y"),
        ({"sample_weight": np.ones(300)}, "both X and y"),
        ({"X": X, "y": y[:9]}, "inconsistent numbers"),
        ({"X": X, "y": y.replace("a", "c")}, "'c' is not among the classes"),
        ({"X": X, "y": np.c_[y, y]}, "one value per row"),
        ({"X": X, "y": y, "scoring": "acuracy"}, "Did you mean 'accuracy'"),
    ]:
        with pytest.raises(ValueError, match=message):
            stack.leaderboard(**given)


def test_what_a_stack_cannot_show_is_refused_with_the_reason():
    X, y = task("values")
    stack = stack_for("values")
    assert not hasattr(stack, "contributions_")
    for call in (
        stack.predictions,
        stack.slim,
        stack.to_sklearn,
        lambda: stack.predict_interval(X),
    ):
        with pytest.raises(NotFittedError):
            call()
    stack.set_params(cv="in-sample").fit(X, y)
    assert sum(stack.contributions_.values()) == pytest.approx(1)
    with pytest.raises(ValueError, match="no folds"):
        stack.predictions()
    with pytest.raises(ValueError, match="another name"):
        StackingRegressor([("stack", Ridge())], n_jobs=1).fit(X, y).predictions(X)


def test_a_pickle_holds_no_passed_rows_and_a_model_file_does_not_need_them(tmp_path):
    X, y = task("values")
    stack = stack_for("values", passthrough=True).fit(X, y)
    pickled = pickle.dumps(stack)
    assert X["w"].to_numpy()[:4].tobytes() not in pickled
    with pytest.raises(ValueError, match=r"dstack\.save or slim"):
        pickle.loads(pickled).predictions()
    dstack.save(stack, tmp_path / "m.dstack", keep_rows=True)
    assert dstack.load(tmp_path / "m.dstack").predictions().equals(stack.predictions())


def test_a_new_fit_forgets_what_was_worked_out_from_the_last():
    stack, (X, y) = stack_for("values", cv=KFold(3)).fit(*task("values")), task("values", 90, 1)
    _ = stack.predictions(), stack.contributions_, stack.predict_interval(X)
    new = clone(stack).fit(X, y)
    assert stack.fit(X, y).contributions_ == new.contributions_
    assert_array_equal(stack.predict_interval(X), new.predict_interval(X))


def test_a_notebook_shows_the_scores_and_leaves_shared_steps_shared():
    models = [(name, make_pipeline(StandardScaler(), Ridge(len(name)))) for name in ("<b>", "a")]
    stack = StackingRegressor(models, "pool", cv=3, n_jobs=1)
    assert "Held-out" not in stack._repr_html_()
    page = stack.fit(*task("values"))._repr_mimebundle_()["text/html"]
    assert f"stack {stack.cv_score_:.4g}" in page and "<th>&lt;b&gt;</th>" in page
    assert (
        f"{stack.leaderboard()['score']['a']:.4g}" in page and "<b>" not in page.split("<style")[0]
    )
    first, second = stack.fitted_.predictor.estimators
    assert first[0] is second[0]
    assert "Held-out" not in stack.set_params(cv="in-sample").fit(*task("values"))._repr_html_()


def test_margins_several_labels_and_several_targets_have_a_held_out_score():
    X, y = task("three")
    Y, knn, ridge = X[["u", "v"]].to_numpy(), KNeighborsClassifier(), RidgeClassifier()
    for stack in (
        StackingClassifier([("m", ridge)], ridge, n_jobs=1).fit(X, y),
        StackingClassifier([("m", knn)], knn, n_jobs=1, scoring="f1_macro").fit(X, Y > 0),
        StackingClassifier([("m", knn)], knn, n_jobs=1, scoring="brier").fit(X, Y[:, 0] > 0),
        stack_for("values").fit(X, Y),
    ):
        own, single, constant = stack.cv_scores()
        assert min(own, single) > constant and own == pytest.approx(single, abs=0.1)
