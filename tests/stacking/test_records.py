"""Rows given as dicts, as they come from JSON."""

import numpy as np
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
