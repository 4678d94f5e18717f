"""Shortcuts on partitions."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

from dstack import Blockwise, StackingRegressor, Subsample
from tests.partitioned.support import NUMBERS, divided, table

FRAME = table(900)
LAZY = divided(FRAME, (0, 200, 200, 500, None))


class Useless(DummyRegressor):
    """Raises in the fits that learn from the row `poison`."""

    def __init__(self, poison=None):
        super().__init__(strategy="constant", constant=50)
        self.poison = poison

    def fit(self, X, y):
        if self.poison in X.index:
            raise ZeroDivisionError
        return super().fit(X, y)


def racing(models, **options):
    options = {"cv": 3, "n_jobs": 1, "random_state": 0, "shortcuts": True, **options}
    return StackingRegressor(models, "pool", **options)


def test_every_scheduler_retires_the_same_models_as_in_memory(where):
    forest = RandomForestRegressor(8, max_depth=2)
    models = [("good", Subsample(Ridge(), 1.0)), ("blocks", Blockwise(Useless())), ("f", forest)]
    stack = racing(models, scoring="mae")
    ours = clone(stack).set_params(**where).fit(LAZY[NUMBERS], LAZY["value"])
    theirs = stack.fit(FRAME[NUMBERS], FRAME["value"])
    assert ours.shortcuts_ == theirs.shortcuts_
    assert ours.shortcuts_["blocks"] == "retired after 1 of 3 folds"
    np.testing.assert_allclose(ours.predict(FRAME[NUMBERS]), theirs.predict(FRAME[NUMBERS]))


@pytest.mark.parametrize("most", [600, 1000])
def test_a_retired_model_is_not_fitted_on_the_later_folds(most, monkeypatch):
    fits, fit = [], Useless.fit
    monkeypatch.setattr(Useless, "fit", lambda *given: fits.append(1) or fit(*given))
    stack = racing([("good", Blockwise(Ridge())), ("bad", Subsample(Useless(), 99))])
    stack.set_params(max_meta_rows=most).fit(LAZY[NUMBERS], LAZY["value"])
    assert list(stack.shortcuts_) == ["bad"] and len(fits) == 1


def test_the_failure_of_a_fit_that_ran_ahead_is_not_consulted():
    bad = Subsample(Useless(poison=FRAME.index[0]), 1.0)
    stack = racing([("good", Blockwise(Ridge())), ("bad", bad)], scheduler="threads", n_jobs=3)
    assert list(stack.fit(LAZY[NUMBERS], LAZY["value"]).shortcuts_) == ["bad"]
