import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import dstack
from dstack.data.background import typical_rows
from dstack.data.messages import DataError
from dstack.data.schema import schema_of
from dstack.explanation import explain
from tests.auto.support import raw_table
from tests.data.containers import generated

pytest.importorskip("shap")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Left out")]

X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)), columns=list("abcd"))
Y = 3 * X.a + X.b * X.c


def own_stack(rows):
    model = make_pipeline(PolynomialFeatures(), LinearRegression())
    return dstack.StackingRegressor([("m", model)], LinearRegression(), n_jobs=1).fit(rows, Y)


def totals(found):
    return found.base_values + found.values.sum(axis=1)


@pytest.fixture(scope="module")
def raw():
    rows, y = raw_table(300)
    rows = rows.assign(id=range(300))
    return rows, y, dstack.AutoStackRegressor(models=["linear"], cv=2, n_jobs=1).fit(rows, y)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_the_shares_of_a_known_formula_are_found(container):
    rows = X[:5]
    found = explain(own_stack(container(X)), container(rows))
    half = rows.b * rows.c / 2
    assert found.feature_names == list("abcd")
    assert_allclose(found.values.T, [3 * (rows.a - X.a.mean()), half, half, 0 * half], atol=0.2)
    assert_array_equal(found.data, rows)


@pytest.mark.parametrize("container", [np.asarray, lambda rows: pd.DataFrame(rows.to_numpy())])
def test_a_model_with_no_figures_asks_for_a_background_and_uses_it(container):
    stack, rows = own_stack(container(X)), container(X[:3])
    with pytest.raises(DataError, match="Pass some training rows as background"):
        explain(stack, rows)
    with pytest.raises(DataError, match=r"background must have at least one row|no column"):
        explain(stack, rows, background=container(X[["a", "b"]]))
    found = explain(stack, rows, background=container(0 * X[:1]))
    half = X.b[:3] * X.c[:3] / 2
    assert_allclose(found.values.T, [3 * X.a[:3], half, half, 0 * half], atol=1e-9)


def test_categories_text_dates_and_missing_values_each_get_their_share(raw):
    rows, _, stack = raw
    rows = rows[:15]
    found = explain(stack, rows)
    assert found.feature_names == list(rows)
    assert_allclose(totals(found), stack.predict(rows), atol=1e-4)
    assert found.data[:, 3].tolist() == rows["remark"].tolist()
    days = (pd.to_datetime(rows["since"]) - pd.Timestamp("2020-01-01")).dt.days
    parts = [rows["size"].fillna(0), 2 * (rows["colour"] == "red"), days / 200]
    parts.append(2 * rows["remark"].str.startswith("splendid"))
    for shares, part in zip(found.values.T, parts, strict=False):
        assert (shares - part).std() < 0.45 * part.std()
    assert not found.values[:, 4].any()


def test_a_rows_shares_are_the_same_alone_as_a_dict_and_from_a_slim_file(raw, tmp_path):
    rows, _, stack = raw
    dstack.save(stack.slim(), tmp_path / "m.dstack")
    np.random.seed(1)
    together = explain(stack, rows[:3])
    alone = explain(dstack.load(tmp_path / "m.dstack"), rows.iloc[2, ::-1].to_dict())
    assert_allclose(alone.values[0], together.values[2], atol=1e-5)
    assert np.random.random() == np.random.RandomState(1).random()


def test_each_class_has_its_shares_and_shaps_plots_take_them(raw):
    import matplotlib.pyplot as plt
    import shap

    rows, y, _ = raw
    labels = pd.qcut(y, 3, ["low", "mid", "top"]).astype(str)
    stack = dstack.AutoStackClassifier(models=["linear"], cv=2, n_jobs=1).fit(rows, labels)
    found = explain(stack, rows[:4])
    assert_allclose(totals(found), stack.predict_proba(rows[:4]), atol=1e-5)
    assert_array_equal(found[:, :, "top"].values, found.values[:, :, 2])
    drawn = shap.plots.waterfall(found[0, :, "top"], show=False)
    assert any(rows["remark"][0] in text.get_text() for text in drawn.get_yticklabels())
    plt.close("all")


def test_the_users_own_models_get_the_dtypes_that_they_were_fitted_on():
    rows = X.assign(b=pd.Categorical((X.b > 0) * 10), c=X.c > 0, d=(X.d * 3).astype(int))
    model = LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1)
    stack = dstack.StackingRegressor([("m", model)], cv=2, n_jobs=1).fit(rows, Y)
    found = explain(stack, rows[:2].to_dict("records"))
    assert_allclose(totals(found), stack.predict(rows[:2]))


def test_made_up_rows_have_the_types_and_the_spread_of_the_training_table():
    rows = generated(0, 2000)[0].drop(columns=["opens", "remark"])
    rows = rows.assign(born=datetime.date(1990, 1, 1), rare=np.arange(2000) % 10 == 0, none=np.nan)
    schema = schema_of(rows)
    made = schema.conform(typical_rows(schema.columns, 100))
    assert made.dtypes.tolist() == rows.dtypes.tolist()
    assert_allclose(made.isna().mean(), rows.isna().mean(), atol=0.011)
    for name in ("size", "count", "rare", "day", "sent", "took"):
        assert abs(made[name].mean() - rows[name].mean()) < 0.05 * rows[name].std()
    for name in ("level", "band", "flag"):
        shares = [each[name].value_counts(normalize=True).sort_index() for each in (made, rows)]
        assert_allclose(*(each.to_numpy(float) for each in shares), atol=0.02)


def test_three_columns_that_act_only_together_share_alike():
    class Product(LinearRegression):
        def predict(self, rows):
            return rows[:, :3].prod(axis=1)

    model = Product().fit(np.eye(12), np.arange(12))
    found = explain(model, np.ones((1, 12)), background=np.zeros((100, 12)))
    assert_allclose(found.values[0], [1 / 3] * 3 + [0] * 9, atol=0.07)
