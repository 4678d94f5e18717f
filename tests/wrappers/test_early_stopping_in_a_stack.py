import numpy as np
import pytest
from sklearn import config_context
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dstack import EarlyStopping, StackingRegressor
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

    class Witness(type(plain)):
        def fit(self, X, y, sample_weight_eval_set=None, **given):
            self.learnt, self.stopped = (
                X[:, 0].astype(int),
                given["eval_set"][0][0][:, 0].astype(int),
            )
            self.weighed = np.r_[given["sample_weight"], sample_weight_eval_set[0]]
            return super().fit(X, y, sample_weight_eval_set=sample_weight_eval_set, **given)

    row = np.arange(N)
    X, y = row[:, None].astype(float), np.sin(row)
    groups = row % 40 if isinstance(cv, GroupKFold) else None
    model = PLACES[place](Witness(**plain.get_params()))
    stack = StackingRegressor([("booster", model)], "pool", cv=cv, refit=False, n_jobs=1)
    with config_context(enable_metadata_routing=routing):
        stack.fit(X, y, groups=groups, sample_weight=row + 1)

    members = stack.estimators_[0].estimators_
    for member, (train, _) in zip(members, cv.split(X, y, groups), strict=True):
        wrapper = member[-1] if place == "ending a pipeline" else member
        seen = wrapper.estimator_[-1] if place == "around a pipeline" else wrapper.estimator_
        rows = np.r_[seen.learnt, seen.stopped]
        assert sorted(rows) == train.tolist()
        assert seen.weighed.tolist() == (rows + 1).tolist()
        if groups is not None:
            assert not set(groups[seen.learnt]) & set(groups[seen.stopped])
        if isinstance(cv, TimeSeriesSplit):
            assert seen.learnt.max() < seen.stopped.min()
