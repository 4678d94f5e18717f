import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from dstack import StackingClassifier, StackingRegressor
from tests import by_hand

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
y = X @ [1, 2, 3] + rng.normal(size=60)
WEIGHTS = rng.random(60)
FOLDS = list(KFold(3).split(X))
MIXED = pd.DataFrame(
    {
        "row": np.arange(60),
        "small": np.where(X[:, 0] > 1, np.nan, X[:, 0]).astype(np.float32),
        "kind": pd.Categorical(rng.choice(["b", "a"], 60), ["b", "a", "unused"]),
        "day": pd.date_range("2024-01-01", periods=60),
    }
)
FRAMES = {
    "pandas": MIXED.set_axis(rng.permutation(60) // 2),
    "pandas, two levels": MIXED.set_axis(pd.MultiIndex.from_product([list("xyz"), range(20)])),
    "polars": pl.from_pandas(MIXED),
    "arrow": pa.Table.from_pandas(MIXED),
}


class Witness(RegressorMixin, BaseEstimator):
    """Keeps what it was given, and predicts the column "row"."""

    def fit(self, X, y, sample_weight=None, eval_set=None):
        self.X_, self.y_, self.sample_weight_, self.eval_set_ = X, y, sample_weight, eval_set
        return self

    def predict(self, X):
        return np.asarray(X["row"], dtype=float)


def assert_frames_equal(found, expected):
    assert type(found) is type(expected)
    assert found.equals(expected)


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_reaches_the_base_models_untouched(kind, where):
    frame, target = FRAMES[kind], pd.Series(y, index=range(60, 0, -1))
    stack = StackingRegressor([("witness", Witness())], cv=3, refit=False, **where)
    last = stack.fit(frame, target).estimators_[0].estimators_[2]
    assert_frames_equal(last.X_, frame[:40])
    assert_array_equal(last.y_, y[:40])
    assert_array_equal(stack.oof_[:, 0], np.arange(60))
    assert stack.feature_names_in_.tolist() == list(MIXED)


@pytest.mark.parametrize("kind", FRAMES)
def test_with_passthrough_level_2_gets_a_frame_for_a_frame(kind):
    frame = FRAMES[kind]
    stack = StackingRegressor([("w", Witness())], Witness(), cv=3, passthrough=True, n_jobs=1)
    given = stack.fit(frame, y).final_estimator_.X_
    names = ["stackingregressor_w", *MIXED]
    assert stack.get_feature_names_out().tolist() == names
    assert_frames_equal(
        given.select(names[1:]) if kind in ("polars", "arrow") else given[names[1:]], frame
    )
    assert_array_equal(given[names[0]], np.arange(60))
    assert_array_equal(stack.predict(frame), np.arange(60))


def test_set_output_keeps_the_types_of_passed_columns():
    final = make_pipeline(make_column_transformer((OneHotEncoder(), ["kind"])), Ridge())
    stack = StackingRegressor([("w", Witness())], final, passthrough=True, n_jobs=1)
    out = stack.set_output(transform="pandas").fit_transform(FRAMES["pandas"], y)
    assert_frames_equal(out[list(MIXED)], FRAMES["pandas"])


def test_two_layers_may_both_pass_a_frame_through():
    frame = pd.DataFrame(X, columns=list("abc"))
    layer = StackingRegressor([("ridge", Ridge())], passthrough=True, n_jobs=1)
    stack = clone(layer).set_params(final_estimator=layer)
    assert_allclose(clone(stack).fit(frame, y).predict(frame), stack.fit(X, y).predict(X))


@pytest.mark.parametrize("container", [sparse.coo_array, sparse.lil_matrix, pd.DataFrame, tuple])
def test_other_containers_of_numbers_give_the_arrays_answer(container):
    stack = StackingRegressor(
        [("knn", KNeighborsRegressor())], Ridge(tol=1e-12), passthrough=True, n_jobs=1
    )
    expected = stack.fit(X, y).predict(X)
    assert_allclose(stack.fit(container(X), y).predict(container(X)), expected, atol=1e-6)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series])
def test_texts_are_rows_too(container):
    texts = [f"{'good' if value > 0 else 'bad'} film number{i % 7}" for i, value in enumerate(y)]
    models = [
        (type(last).__name__, make_pipeline(TfidfVectorizer(), last))
        for last in (MultinomialNB(), LogisticRegression())
    ]
    expected, _ = by_hand.out_of_fold(models, texts, y > 0, FOLDS, classes=[False, True])
    stack = StackingClassifier(models, cv=FOLDS, n_jobs=1).fit(container(texts), y > 0)
    assert_allclose(stack.oof_, expected)
    assert stack.predict(container(["good film", "bad film"])).tolist() == [True, False]
    assert len(stack.get_feature_names_out()) == 2


class Vandal(RegressorMixin, TransformerMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        for given in (y, sample_weight):
            if given is not None:
                given[:] = 0
        self.fitted_ = self.predict(X)
        return self

    def predict(self, X):
        if isinstance(X, list):
            for row in X:
                row[:] = [0] * len(row)
        else:
            getattr(X, "iloc", X.data if sparse.issparse(X) else X)[:] = 0
        return np.zeros(np.shape(X)[0])


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, sparse.csr_array, np.ndarray.tolist])
def test_a_model_that_writes_into_its_input_harms_nobody(container, where):
    def scaled(last):
        return make_pipeline(StandardScaler(copy=False, with_mean=False), last)

    honest = [("ridge", Ridge()), ("scaled", scaled(Ridge()))]
    vandals = [("vandal", Vandal()), ("scaled vandal", scaled(Vandal()))]
    expected = StackingRegressor(honest, cv=3, n_jobs=1).fit(container(X), y, sample_weight=WEIGHTS)
    data = container(X), y.copy(), WEIGHTS.copy()
    before = pickle.dumps(data)
    stack = StackingRegressor(vandals + honest, cv=3, **where).fit(*data[:2], sample_weight=data[2])
    assert_allclose(stack.oof_[:, 2:], expected.oof_)
    assert_allclose(stack.transform(data[0])[:, 2:], expected.transform(container(X)))
    assert pickle.dumps(data) == before


def test_a_prefit_model_gets_the_callers_own_object():
    class Checks(Witness):
        def predict(self, X):
            assert X is MIXED
            return super().predict(X)

    stack = StackingRegressor([("w", Checks().fit(None, None))], cv="prefit").fit(MIXED, y)
    assert_array_equal(stack.transform(MIXED)[:, 0], np.arange(60))


def test_weights_reach_a_pipelines_last_step_and_level_2():
    piped = make_pipeline(StandardScaler(), make_pipeline(StandardScaler(), Ridge()))
    search = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [1.0]}, cv=2)
    plain = [("piped", make_pipeline(StandardScaler(), Ridge()))] * 2
    final = make_pipeline(StandardScaler(), Ridge(alpha=9))
    _, features, fitted = by_hand.stack(plain, final, X, y, FOLDS, X, weights=WEIGHTS)
    stack = StackingRegressor([("piped", piped), ("search", search)], final, cv=3, n_jobs=1)
    stack.fit(X, y, sample_weight=pd.Series(WEIGHTS, index=range(60, 0, -1)))
    assert_allclose(stack.predict(X), fitted.predict(features))


def test_routed_weights_reach_shared_steps_too(where):
    with sklearn.config_context(enable_metadata_routing=True):
        models = [
            (
                f"model {i}",
                make_pipeline(
                    StandardScaler().set_fit_request(sample_weight=scaler),
                    Ridge(alpha=20).set_fit_request(sample_weight=ridge),
                ),
            )
            for i, (scaler, ridge) in enumerate([(True, True), (True, False), (False, True)])
        ]
        stack = StackingRegressor(models, **where).fit(X, y, sample_weight=WEIGHTS)
        expected = [clone(m).fit(X, y, sample_weight=WEIGHTS).predict(X) for _, m in models]
    assert_allclose(stack.transform(X).T, expected)
    first, second, third = (pipeline[0] for pipeline in stack.estimators_)
    assert_array_equal(first.mean_, second.mean_)
    assert not np.allclose(first.mean_, third.mean_)


def test_a_model_that_takes_no_weights_is_named_with_the_remedy():
    models = [("ridge", Ridge()), ("near", make_pipeline(StandardScaler(), KNeighborsRegressor()))]
    with pytest.raises(TypeError, match=r"'near'.*enable_metadata_routing=True.*set_fit_request"):
        StackingRegressor(models).fit(X, y, sample_weight=WEIGHTS)
    with sklearn.config_context(enable_metadata_routing=True):
        models[0][1].set_fit_request(sample_weight=True)
        models[1][1][0].set_fit_request(sample_weight=False)
        stack = StackingRegressor(models, n_jobs=1).fit(X, y, sample_weight=WEIGHTS)
    assert_allclose(stack.estimators_[0].coef_, Ridge().fit(X, y, sample_weight=WEIGHTS).coef_)


def test_metadata_that_is_not_per_row_arrives_whole(where):
    with sklearn.config_context(enable_metadata_routing=True):
        witness = Witness().set_fit_request(eval_set=True, sample_weight=True)
        stack = StackingRegressor([("w", witness)], cv=3, refit=False, **where)
        stack.fit(MIXED, y, eval_set=[(MIXED, y)], sample_weight=WEIGHTS)
    last = stack.estimators_[0].estimators_[2]
    assert_array_equal(last.eval_set_[0][1], y)
    assert_array_equal(last.sample_weight_, WEIGHTS[:40])


def count_after_appending(rows):
    records = rows["tokens"] if isinstance(rows, pd.DataFrame) else rows
    for record in records:
        record.append("end")
    return np.array([[len(record)] for record in records])


@pytest.mark.parametrize("container", [list, pd.Series, lambda t: pd.DataFrame({"tokens": t})])
def test_lists_in_cells_are_copied_too_and_are_not_columns(container):
    lengths = np.arange(60) % 4
    rows = container([["word"] * n for n in lengths])
    before = pickle.dumps(rows)
    model = make_pipeline(FunctionTransformer(count_after_appending), Ridge(1e-9))
    stack = StackingRegressor([("m", model)], cv=3, n_jobs=1).fit(rows, lengths)
    assert_allclose(stack.transform(rows)[:, 0], lengths, atol=1e-6)
    assert pickle.dumps(rows) == before
    assert hasattr(stack, "n_features_in_") == isinstance(rows, pd.DataFrame)


class Abstains(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return np.where(X[:, 0] > 0, X[:, 1], np.nan)


def test_a_model_may_predict_nan_for_a_search_over_a_final_estimator_that_takes_it():
    final = GridSearchCV(DecisionTreeRegressor(random_state=0), {"max_depth": [2]}, cv=2)
    ours, theirs = (
        kind([("m", Abstains())], final, cv=2, n_jobs=1).fit(X, y).predict(X)
        for kind in (StackingRegressor, ensemble.StackingRegressor)
    )
    assert_allclose(ours, theirs)


class Columns(dict):
    """A dict of arrays that slices by rows."""

    @property
    def shape(self):
        return (len(self["a"]),)

    def __getitem__(self, key):
        if isinstance(key, str):
            return super().__getitem__(key)
        return Columns({name: cells[key] for name, cells in self.items()})


class Records:
    """A data set that gives one row at a time."""

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return {"a": X[i, :2], "b": X[i, 2:]}


def side_by_side(rows):
    if isinstance(rows, Columns):
        return np.hstack([rows["a"], rows["b"]])
    return np.array([np.r_[rows[i]["a"], rows[i]["b"]] for i in range(len(rows))])


@pytest.mark.parametrize("rows", [Columns(a=X[:, :2], b=X[:, 2:]), Records()])
def test_any_object_that_slices_by_rows_reaches_the_models(rows, where):
    model = make_pipeline(FunctionTransformer(side_by_side), Ridge())
    stack = StackingRegressor([("m", model)], cv=2, **where).fit(rows, y)
    expected = StackingRegressor([("m", Ridge())], cv=2, n_jobs=1).fit(X, y).predict(X)
    assert_allclose(stack.predict(rows), expected)


def test_a_plain_dict_has_no_rows():
    with pytest.raises(TypeError, match="slices by rows, got dict"):
        StackingRegressor([("m", Ridge())]).fit({"a": X}, y)
