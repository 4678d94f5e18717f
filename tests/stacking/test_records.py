"""Rows given as dicts, as they come from JSON."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

from dstack import AutoStackRegressor, StackingRegressor

X, y = load_diabetes(return_X_y=True, as_frame=True)
STACKS = [StackingRegressor([("ridge", Ridge())]), AutoStackRegressor(models=["linear"])]


@pytest.mark.parametrize("stack", STACKS, ids=["own", "auto"])
def test_a_dict_or_a_list_of_dicts_is_predicted_as_their_frame(stack):
    model, rows = stack.set_params(n_jobs=1).fit(X, y).slim(), X[:3].to_dict("records")
    np.testing.assert_allclose(model.predict(rows), stack.predict(X[:3]))
    np.testing.assert_allclose(model.predict(rows[1]), stack.predict(X[1:2]))


@pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")
def test_every_row_is_answered_in_order_even_a_total_or_one_with_no_values():
    table = pd.DataFrame({"brand": ["Esso", "Total"] * 30, "size": 1e-11 * X["bmi"][:60]})
    stack = AutoStackRegressor(models=["linear"], cv=2, n_jobs=1).fit(table, y[:60])
    rows = [{"brand": "Esso", "size": 1e-12}, {}, {"brand": "Total", "size": 1e-12}, {"size": None}]
    alone = [stack.predict(row).item() for row in rows]
    assert len(set(alone)) == 3
    for given in (rows, pd.DataFrame(rows), pl.DataFrame(rows)):
        np.testing.assert_allclose(stack.predict(given), alone, rtol=1e-5)
