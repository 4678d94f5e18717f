import numpy as np
import pytest
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dstack import EarlyStopping, Incremental, StackingRegressor, Subsample
from tests.wrappers.test_early_stopping import LIBRARIES, booster, data, one_thread  # noqa: F401

N = 200
PLACES = {
    "alone": EarlyStopping,
    "ending a pipeline": lambda model: make_pipeline(FunctionTransformer(), EarlyStopping(model)),
    "around a pipeline": lambda model: EarlyStopping(make_pipeline(FunctionTransformer(), model)),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_held_out_rows_target_cannot_change_its_prediction(library):
    X, y = data(0, N)
    model = EarlyStopping(booster(library, False), 5)
    stack = StackingRegressor([("booster", model)], cv=2, refit=False, n_jobs=1, random_state=0)
    before = stack.fit(X, y).oof_
    after = stack.fit(X, np.r_[-y[:100], y[100:]]).oof_
    assert (before[:100] == after[:100]).all()
    assert (before[100:] != after[100:]).any()


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("cv", [KFold(3), GroupKFold(3), TimeSeriesSplit(3)], ids=str)
def test_the_booster_is_given_its_folds_training_rows_and_no_others(cv, place, routing):
    plain = booster("xgboost", False, 3)

    calls = []

    class Witness(type(plain)):
        def fit(self, X, y, sample_weight_eval_set=None, **given):
            stopped = given["eval_set"][0][0][:, 0] if sample_weight_eval_set else []
            weights = np.r_[given["sample_weight"], *(sample_weight_eval_set or ())]
            calls.append((X[:, 0].astype(int), np.asarray(stopped, dtype=int), weights))
            return super().fit(X, y, sample_weight_eval_set=sample_weight_eval_set, **given)

    row = np.arange(N)
    X, y = row[:, None].astype(float), np.sin(row)
    groups = row % 40 if isinstance(cv, GroupKFold) else None
    model = PLACES[place](Witness(**plain.get_params()))
    stack = StackingRegressor([("booster", model)], "pool", cv=cv, refit=False, n_jobs=1)
    with config_context(enable_metadata_routing=routing):
        stack.fit(X, y, groups=groups, sample_weight=row + 1)

    ordered = isinstance(cv, TimeSeriesSplit)  # Then each booster is fitted a second time.
    trains = [train.tolist() for train, _ in cv.split(X, y, groups)] * (1 + ordered)
    assert sorted(sorted(np.r_[learnt, stopped]) for learnt, stopped, _ in calls) == sorted(trains)
    for learnt, stopped, weights in calls:
        assert weights.tolist() == (np.r_[learnt, stopped] + 1).tolist()
        assert groups is None or not set(groups[learnt]) & set(groups[stopped])
        assert not ordered or (learnt.max() < stopped).all()


class Told(TransformerMixin, BaseEstimator):
    """Records what it is told of its rows, whose first column holds their groups."""

    __metadata_request__fit = {"groups": True, "time_ordered": True}  # noqa: RUF012

    def fit(self, X, y=None, groups=None, time_ordered=False):
        self.told_ = np.array_equal(groups, X[:, 0]), time_ordered
        return self

    def transform(self, X):
        return X


@pytest.mark.filterwarnings("ignore:groups is ignored")
@pytest.mark.parametrize("routing", [False, True])
def test_every_step_that_splits_its_rows_is_told_of_groups_and_time(routing):
    booster = HistGradientBoostingRegressor(max_iter=2)
    inner = make_pipeline(Told(), Ridge())
    models = [
        ("plain", inner),
        ("stopped", EarlyStopping(make_pipeline(Told(), booster))),
        ("sample", Subsample(inner, 30)),
        ("stream", Incremental(make_pipeline(Told(), SGDRegressor()))),
    ]
    rows = np.c_[np.arange(90) // 3, np.sin(np.arange(90))]
    with config_context(enable_metadata_routing=routing):
        stack = StackingRegressor(models, cv=TimeSeriesSplit(2), n_jobs=1)
        stack.fit(rows, rows[:, 1], groups=rows[:, 0])
    assert [getattr(m, "estimator_", m)[0].told_ for m in stack.estimators_] == [(True, True)] * 4


def test_in_time_order_the_booster_also_learns_from_the_rows_that_stopped_it():
    x = np.sin(np.arange(400))
    rows = np.c_[x, np.arange(400) >= 365]
    model = EarlyStopping(HistGradientBoostingRegressor(max_iter=40))
    model.fit(rows, x + 10 * rows[:, 1], time_ordered=True)
    assert model.predict([[0, 1]]) > 9
