"""What a model gives, and what it needs in order to predict."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, RepeatedKFold, ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from dstack import StackingRegressor, evaluate
from tests.faulty_models import Faulty, X, begun, y


class Quantiles(Faulty):
    def predict(self, X):
        return super().predict(X)[:, None] + [-1, 0, 1]


def test_a_model_with_several_columns_is_named_at_its_first_fold_under_a_combiner(tmp_path):
    models = [("quantiles", Quantiles(folder=tmp_path)), ("ridge", Ridge())]
    with pytest.raises(ValueError, match=r"(?s)3 columns.*named combiner.*'quantiles'"):
        StackingRegressor(models, "pool", n_jobs=1).fit(X, y)
    assert len(begun(tmp_path)) <= 2
    for shortcuts in (False, True):
        stack = StackingRegressor(models, n_jobs=1, shortcuts=shortcuts)
        assert stack.fit(X, y).oof_.shape == (len(y), 4)


@pytest.mark.parametrize("piped", [False, True])
def test_metadata_requested_for_predicting_reaches_held_out_and_new_rows(piped, tmp_path):
    from xgboost import XGBRegressor

    margin = np.linspace(100, 200, len(y))
    with sklearn.config_context(enable_metadata_routing=True):
        model = XGBRegressor(n_estimators=3).set_fit_request(base_margin=True)
        model = make_pipeline(StandardScaler(), model) if piped else model
        models = [("xgb", model), ("ridge", make_pipeline(StandardScaler(), Ridge()))]
        stack = StackingRegressor(models, cv=2, n_jobs=1, memory=tmp_path, random_state=0)
        stack.fit(X, y + margin, base_margin=margin)
        (model[-1] if piped else model).set_predict_request(base_margin=True)
        stack.fit(X, y + margin, base_margin=margin)
        for train, test in KFold(2).split(X):
            fitted = clone(model).fit(X[train], (y + margin)[train], base_margin=margin[train])
            assert_allclose(stack.oof_[test, 0], fitted.predict(X[test], base_margin=margin[test]))
        xgb, ridge = stack.estimators_
        features = np.column_stack([xgb.predict(X, base_margin=margin), ridge.predict(X)])
        expected = np.tile(stack.final_estimator_.predict(features), 200)
        assert_allclose(stack.predict(X, base_margin=margin), expected[: len(y)])
        many = stack.predict(np.tile(X, (200, 1)), base_margin=np.tile(margin, 200))
        assert_allclose(many, expected)


@pytest.mark.parametrize(
    "cv",
    [
        RepeatedKFold(n_splits=3, n_repeats=4, random_state=0),
        ShuffleSplit(8, test_size=0.5, random_state=0),
    ],
    ids=["repeated", "shuffled"],
)
def test_folds_that_overlap_are_scored_one_by_one(cv):
    models = [("tree", DecisionTreeRegressor(random_state=0)), ("ridge", Ridge(40))]
    stack = StackingRegressor(models, cv=cv, n_jobs=1).fit(X, y)
    board = stack.leaderboard("r2")
    for name, model in models:
        scores = cross_val_score(model, X, y, cv=cv)
        assert_allclose(board.loc[name, ["score", "std"]], [scores.mean(), scores.std()])


@pytest.mark.slow
def test_evaluate_picks_by_the_inner_folds_own_scores():
    cv = ShuffleSplit(6, test_size=0.4, random_state=0)
    models = [("tree", DecisionTreeRegressor(random_state=0)), ("ridge", Ridge(22))]
    found = evaluate(StackingRegressor(models, cv=cv, n_jobs=1), X, y, scoring="r2")
    gains = []
    for fold, (train, _) in enumerate(cv.split(X)):
        inner = {n: cross_val_score(m, X[train], y[train], cv=cv).mean() for n, m in models}
        gains.append(
            found.scores.at[fold, "stack"] - found.scores.at[fold, max(inner, key=inner.get)]
        )
    assert found.gain == pytest.approx(np.mean(gains))
