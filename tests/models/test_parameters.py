"""Seeds are filled and threads capped at any depth, and the fitted model is left whole."""

import json

import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.tree import ExtraTreeClassifier
from xgboost import XGBClassifier

from dstack.engine.threads import limit
from dstack.models.parts import fresh
from dstack.models.prepare import prepare_model
from dstack.models.seeds import derive, is_seeded
from dstack.models.threads import capped, within_limit

X, y = make_classification(60, 4, random_state=0)
QUIET = {"verbose": 0, "allow_writing_files": False}


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (XGBClassifier(n_estimators=2, eval_metric=["auc", "logloss"]), "n_jobs"),
        (XGBClassifier(n_estimators=2, nthread=3), "nthread"),
        (LGBMClassifier(n_estimators=2, verbose=-1, n_jobs=3), "n_jobs"),
        (LGBMClassifier(n_estimators=2, verbose=-1, num_threads=3), "num_threads"),
        (LGBMClassifier(n_estimators=2, verbose=-1, nthread=0), "nthread"),
        (CatBoostClassifier(iterations=2, **QUIET), "thread_count"),
        (RandomForestClassifier(2, n_jobs=-1, random_state=0), "n_jobs"),
    ],
)
def test_threads_are_capped_for_the_fit_and_the_model_is_as_if_fitted_alone(model, name):
    fitted = fresh(model)
    with limit(1, blas=False), capped(fitted):
        assert fitted.get_params()[name] == 1
        fitted.fit(X, y)
    assert repr(fitted.get_params()) == repr(model.get_params())
    assert_allclose(fitted.predict_proba(X), fresh(model).fit(X, y).predict_proba(X), rtol=1e-6)


def test_xgboost_predicts_with_its_own_threads_again():
    model = XGBClassifier(n_estimators=1, n_jobs=3)
    with limit(1, blas=False), capped(model):
        model.fit(X, y)
    config = json.loads(model.get_booster().save_config())
    assert config["learner"]["generic_param"]["nthread"] == "3"


def test_an_alias_within_the_share_is_not_overruled():
    model = LGBMClassifier(num_threads=1)
    with limit(2, blas=False), capped(model):
        assert (model.n_jobs, model.get_params()["num_threads"]) == (None, 1)


def test_an_alias_is_capped_on_a_copy_for_predicting():
    model = LGBMClassifier(num_threads=8)
    with limit(1, blas=False):
        assert within_limit(model).get_params()["num_threads"] == 1
    assert model.get_params()["num_threads"] == 8


@pytest.mark.parametrize("wrap", [dict, lambda grid: [grid]])
def test_models_in_a_search_grid_are_seeded_and_the_other_seeds_stay(wrap):
    option = ExtraTreeClassifier()
    search = GridSearchCV(Pipeline([("m", clone(option))]), wrap({"m": [option]}), cv=2)
    first, second = (prepare_model(search, "s", None, 0) for _ in range(2))
    assert is_seeded(first) and option.random_state is None
    assert first.estimator["m"].random_state == derive(0, "s__estimator__steps__m__random_state")
    assert_allclose(first.fit(X, y).predict_proba(-X), second.fit(X, y).predict_proba(-X))


def test_a_grid_with_a_model_that_clone_refuses_is_copied():
    option = CatBoostClassifier(cat_features=[0], **QUIET)
    (copied,) = fresh(GridSearchCV(Pipeline([("m", None)]), {"m": [option]})).param_grid["m"]
    assert copied is not option and copied.get_params() == option.get_params()
