import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor
from threadpoolctl import threadpool_info

import dstack
from dstack import StackingRegressor
from tests.stacking.after_fit import CASES, VARIANTS, stack_for, task

NEW, TRUTH = task("values", 4000, seed=1)


def covered(ends):
    return ((ends[:, 0] <= TRUTH) & (ends[:, 1] >= TRUTH)).to_numpy()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_intervals_cover_small_and_large_predictions_alike(variant):
    stack = VARIANTS[variant]("values").fit(*task("values", 1500))
    ends, order = stack.predict_interval(NEW), np.argsort(stack.predict(NEW))
    assert ends.shape == (4000, 2) and (ends[stack.predict(NEW) >= 0] >= 0).all()
    assert 0.87 < covered(ends).mean() < 0.93
    assert all(fifth.mean() > 0.83 for fifth in np.split(covered(ends)[order], 5))
    widths = np.diff(ends)[order]
    assert widths[-800:].mean() > 2 * widths[:800].mean()
    assert covered(stack.predict_interval(NEW, 0.5)).mean() == pytest.approx(0.5, abs=0.05)


def test_an_interval_passes_zero_where_the_prediction_is_negative():
    rng = np.random.default_rng(0)
    X, new = rng.uniform(0, 5, (600, 1)), rng.uniform(-9, -6, (2000, 1))
    y, truth = (5 + each[:, 0] + rng.normal(size=len(each)) for each in (X, new))
    low, high = StackingRegressor([("m", Ridge())], n_jobs=1).fit(X, y).predict_interval(new).T
    assert y.min() > 0 and np.mean((low <= truth) & (truth <= high)) > 0.8


@pytest.mark.parametrize("final", [None, "pool", "greedy", "auto"])
def test_a_large_target_that_varies_little_loses_nothing(final):
    (X, y), models = task("values"), [("a", Ridge()), ("b", KNeighborsRegressor(15))]
    stack = StackingRegressor(models, final, cv=3, n_jobs=1)
    score, ends = stack.fit(X, 10 * y - 99).cv_score_, stack.predict_interval(NEW[:200])
    assert stack.fit(X, 10 * y + 1.7e9).cv_score_ == pytest.approx(score, rel=1e-4)
    assert_allclose(stack.predict_interval(NEW[:200]) - 1.7e9, ends + 99, atol=0.01)


def test_rows_without_weight_do_not_widen_intervals():
    X, y = task("values", 900)
    weight = np.arange(900) % 3 > 0
    stack = stack_for("values", "pool").fit(X, y + 99 * ~weight, sample_weight=weight * 1.0)
    assert 0.85 < covered(stack.predict_interval(NEW)).mean() < 0.94


def test_prefit_models_have_intervals_and_the_unused_ones_are_shed():
    old = task("values", 3000, seed=2)
    models = [("ridge", Ridge().fit(*old)), ("wrong", KNeighborsRegressor().fit(old[0], -old[1]))]
    stack = StackingRegressor(models, "greedy", cv="prefit").fit(*task("values", 900))
    assert 0.86 < covered(stack.slim().predict_interval(NEW)).mean() < 0.94
    assert b"KNeighbors" not in pickle.dumps(stack.slim())


def test_a_constant_target_has_intervals_of_no_width():
    X, _ = task("values", 60)
    assert_allclose(stack_for("values", "pool").fit(X, np.full(60, 3.0)).predict_interval(X), 3)


def test_intervals_for_dask_rows_are_lazy():
    stack = stack_for("values").fit(*task("values"))
    found = stack.predict_interval(dd.from_pandas(NEW, npartitions=2), 0.8)
    assert list(found.columns) == ["low", "high"]
    assert_allclose(found.compute(), stack.predict_interval(NEW, 0.8))


def test_intervals_that_cannot_be_had_are_refused_by_a_slim_stack_too():
    X, y = task("values", 60)
    for stack, level, message in [
        (stack_for("values").fit(X, y), 90, "between 0 and 1"),
        (stack_for("values").fit(X, y), 0.999, "This stack has 60, which allow"),
        (stack_for("values", cv="in-sample").fit(X, y), 0.9, "no folds"),
        (stack_for("values").fit(X, np.c_[y, y]), 0.9, "one target"),
    ]:
        for model in (stack, stack.slim(), stack.slim().slim()):
            with pytest.raises(ValueError, match=message):
                model.predict_interval(X, level)


@pytest.mark.parametrize(("variant", "kind"), CASES)
@pytest.mark.slow
def test_a_slim_stack_and_an_exported_one_answer_the_same(variant, kind, tmp_path):
    scoring = "balanced_accuracy" if kind == "two" else None
    stack = VARIANTS[variant](kind).set_params(scoring=scoring).fit(*task(kind))
    dstack.save(stack.slim(), tmp_path / "slim.dstack")
    slim, X = dstack.load(tmp_path / "slim.dstack"), NEW[:200]
    for method in ("predict", "predict_interval" if kind == "values" else "predict_proba"):
        assert_array_equal(getattr(slim, method)(X), getattr(stack, method)(X))
    assert_array_equal(slim.predict(X.astype(object)), stack.predict(X))
    assert 0 not in getattr(slim, "weights_", {}).values()
    assert slim.transform(X).shape[1] == len(slim.get_feature_names_out())
    assert hasattr(stack, "oof_") and not hasattr(slim, "oof_")
    with pytest.raises(ValueError, match="slim stack keeps none"):
        slim.predictions()
    assert slim.leaderboard().equals(stack.leaderboard()) and slim.cv_score_ == stack.cv_score_
    same = assert_allclose if kind == "values" else assert_array_equal
    same(slim.to_sklearn().predict(X), stack.predict(X))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_a_slim_stacks_size_does_not_grow_with_the_rows(variant):
    def size(n):
        X, y = task("values", n)
        stack = VARIANTS[variant]("values").set_params(cv=list(KFold(3).split(X)))
        slim = stack.fit(X, y, sample_weight=np.ones(n)).slim()
        # The model that "auto" may choose has a bounded size of its own.
        return len(pickle.dumps(slim)) - len(
            pickle.dumps(getattr(slim.final_estimator_, "parts_", 0))
        )

    assert size(6000) < size(600) + 4_000 < 25_000


def test_a_slim_stack_can_be_fitted_again():
    X, y = task("values")
    slim = stack_for("values", "greedy", useless=True).fit(X, y).slim()
    assert list(slim.weights_) == ["linear", "tree"]
    again = slim.set_params(tree="drop").fit(X, y)
    assert_allclose(again.predict(X), Ridge().fit(X, y).predict(X))


@pytest.mark.slow
def test_many_threads_get_their_own_answers_and_leave_blas_as_it_was():
    slim = VARIANTS["bagged"]("values").fit(*task("values")).slim().set_params(n_jobs=2)
    many = task("values", 12_000, seed=3)[0]
    requests = [many if i % 12 == 0 else many[i : i + 1 + i % 3].astype(object) for i in range(24)]
    before, state = threadpool_info(), pickle.dumps(slim)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(slim.predict_interval, requests))
    assert threadpool_info() == before and len(pickle.dumps(slim)) == len(state)
    for rows, ends in zip(requests, found, strict=True):
        assert_array_equal(ends, slim.predict_interval(rows))


@pytest.mark.slow
def test_loading_and_predicting_any_number_of_rows_imports_no_dask(tmp_path):
    X, y = task("values")
    dstack.save(stack_for("values", "auto").fit(X, y).slim().set_params(n_jobs=2), tmp_path / "m")
    script = (
        "import sys, dstack, numpy, pandas; model = dstack.load('m')\n"
        "for n in (1, 30_000):\n"
        "    X = pandas.DataFrame(numpy.ones((n, 3)), columns=list('uvw'))\n"
        "    model.predict(X), model.predict_interval(X), model.predictions(X)\n"
        "print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "dstack" in done.stdout.split(), done.stderr
    assert not {"dask", "distributed"} & set(done.stdout.split())
