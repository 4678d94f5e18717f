import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import TimeSeriesSplit, cross_val_predict

import dstack
from dstack import BlendClassifier, BlendRegressor
from tests.stacking.after_fit import stack_for, task

pytestmark = pytest.mark.filterwarnings("error")


def blend_for(kind, *arguments, **params):
    return (BlendRegressor if kind == "values" else BlendClassifier)(*arguments, **params)


def held_out(kind):
    X, y = task(kind)
    return stack_for(kind).fit(X, y).predictions(), y


@pytest.mark.parametrize("cv", [3, TimeSeriesSplit(3)], ids=["folds", "time"])
@pytest.mark.parametrize(("kind", "scoring"), [("values", "mae"), ("two", "f1"), ("three", None)])
@pytest.mark.slow
def test_a_blend_of_a_stacks_predictions_is_that_stacks_level_2(kind, scoring, cv, tmp_path):
    (X, y), (new, _), weight = task(kind), task(kind, 50, seed=1), np.arange(300.0) % 3 + 1
    stack = stack_for(kind, "auto", cv=cv, scoring=scoring).fit(X, y, sample_weight=weight)
    blend = clone(blend_for(kind, cv=cv, scoring=scoring, random_state=0))
    blend.fit(stack.predictions(), y, sample_weight=weight)
    pd.testing.assert_frame_equal(blend.predictions(), stack.predictions())
    dstack.save(blend, tmp_path / "m")
    test = stack.predictions(new).iloc[:, ::-1].assign(note="ignored")
    method = "predict_interval" if kind == "values" else "predict_proba"
    for model in (blend, blend.slim(), dstack.load(tmp_path / "m")):
        assert_allclose(getattr(model, method)(test), getattr(stack, method)(new))
        assert_allclose(model.leaderboard()["score"], stack.leaderboard()["score"])
        assert_allclose(model.cv_scores(), stack.cv_scores())
    assert blend.contributions_ == pytest.approx(stack.contributions_)
    assert getattr(blend, "threshold_", 0) == pytest.approx(getattr(stack, "threshold_", 0))


def test_it_is_drawn_shown_and_evaluated_like_a_stack():
    oof, y = held_out("values")
    blend = BlendRegressor("pool").fit(oof, y)
    assert list(blend.weights_) == ["linear", "tree"] and "Held-out" in blend._repr_html_()
    for plot in (dstack.plot.leaderboard, dstack.plot.correlation):
        assert {label.get_text() for label in plot(blend).get_yticklabels()} == {"linear", "tree"}
    assert dstack.evaluate(blend, oof, y).scores.shape == (5, 3)


def test_level_2_learns_from_rows_that_its_own_folds_never_hold_out():
    oof, y = held_out("values")
    blend = BlendRegressor(DummyRegressor(), cv=TimeSeriesSplit(3)).fit(oof, y)
    assert_allclose(blend.predict(oof), y.mean())
    assert_allclose(blend.predictions()["stack"].iloc[75:150], y.iloc[:75].mean())


def test_two_classes_may_be_laid_out_in_any_of_the_usual_ways():
    oof, y = held_out("two")
    linear, tree, codes = oof["linear"], oof["tree"], (y == "b").astype(int)
    expected = BlendClassifier("pool").fit(oof, y).predict_proba(oof)
    for columns, labels in [
        ({"linear_a": 1 - linear, "tree_b": tree, "linear_b": linear}, y),
        ({"linear_a": 1 - linear, "tree": tree}, y),
        ({"model_0": linear, "model_1": tree}, codes),
        ({"linear_0": 1 - linear, "linear_1": linear, "tree_1": tree}, codes.astype(float)),
    ]:
        table = pd.DataFrame(columns)
        for given in (table, pl.from_pandas(table)):
            blend = BlendClassifier("pool").fit(given, labels)
            assert_allclose(blend.predict_proba(given), expected, atol=1e-6)
    matrix = np.c_[linear, tree]
    assert_array_equal(BlendClassifier("pool").fit(matrix, y).predict_proba(matrix), expected)


def test_a_table_that_cannot_be_blended_is_refused_with_the_cause():
    (two, y), (three, labels) = held_out("two"), held_out("three")
    for table, target, message in [
        (two[:-1], y, "inconsistent numbers"),
        (two, y[::-1], "do not line up"),
        (two.set_axis(two.index + 1), y, "do not line up"),
        (two.assign(tree=two["tree"].mask(two.index == 9)), y, "missing in 1 row.*'tree'"),
        (two * np.nan, y, "Every prediction is missing"),
        (two.assign(tree=two["tree"] * 100), y, "'tree' must hold probabilities"),
        (two.assign(id="x"), y, "'id' does not hold numbers"),
        (two[["stack"]], y, "no column of a base model"),
        (three.assign(tree_low=0.9), labels, "add up to 1"),
        (three.drop(columns="tree_low"), labels, "no column 'tree_low'"),
        (two, labels, "'linear' does not end in one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            BlendClassifier().fit(table, target)
    blend = BlendClassifier("pool").fit(two, y.to_numpy())
    with pytest.raises(ValueError, match="no column 'linear'"):
        blend.predict(two[["tree"]])
    with pytest.raises(ValueError, match="'linear' has nan in row 0"):
        blend.predict(two.assign(linear=np.nan))


@pytest.mark.parametrize("kind", ["values", "two"])
@pytest.mark.slow
def test_predictions_that_look_in_sample_are_named(kind):
    (X, y), (oof, _) = task(kind), held_out(kind)
    forest = (RandomForestRegressor if kind == "values" else RandomForestClassifier)(30)
    method = "predict" if kind == "values" else "predict_proba"
    honest = cross_val_predict(forest.set_params(random_state=0), X, y, cv=3, method=method)
    seen = getattr(forest.fit(X, y), method)(X)
    blend_for(kind).fit(oof.assign(forest=honest.reshape(300, -1)[:, -1]), y)
    with pytest.warns(UserWarning, match="'forest' look in-sample") as caught:
        blend_for(kind).fit(oof.assign(forest=seen.reshape(300, -1)[:, -1]), y)
    assert len(caught) == 1


def test_the_other_classs_probability_and_shuffled_rows_get_a_warning():
    oof, y = held_out("two")
    with pytest.warns(UserWarning, match="'linear' are negatively correlated with y"):
        BlendClassifier().fit(oof.assign(linear=1 - oof["linear"]), y)
    with pytest.warns(UserWarning, match="same order"):
        BlendClassifier().fit(oof, y.to_numpy()[::-1])


def test_a_table_that_is_sorted_by_its_target_scores_as_a_shuffled_one_does():
    rng = np.random.default_rng(0)
    y = rng.normal(size=400)
    oof = pd.DataFrame({name: y + rng.normal(size=400) for name in "ab"})
    shuffled, ordered = (
        BlendRegressor().fit(oof.iloc[rows], y[rows]).cv_score_
        for rows in (slice(None), y.argsort())
    )
    assert ordered == pytest.approx(shuffled, rel=0.02)
