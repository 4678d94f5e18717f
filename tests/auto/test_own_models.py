import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import make_pipeline

import dstack
from dstack import AsWritten, AutoStackClassifier, Subsample
from tests.cli.conftest import predictions, write

rng = np.random.default_rng(0)
y = rng.integers(0, 2, 200)
X = pd.DataFrame(
    {
        "note": [f"{'CALL' if loud else 'call'} me  about Straße {i}" for i, loud in enumerate(y)],
        "size": rng.normal(size=200),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(200), "D"),
    }
)
X.loc[3, "note"], y[3] = None, 0
SETTINGS = {"types": {"note": "text"}, "n_jobs": 1, "cv": 2}


class Reader(ClassifierMixin, BaseEstimator):
    """Predicts by the letter case, and fails on a table of another form than it expects."""

    def __init__(self, written=True):
        self.written = written

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        assert not self.written or (self.predict(X) == y).all()
        return self

    def predict_proba(self, X):
        assert X.shape[1] == (3 if self.written else 3 + 16) and X["day"].dtype.kind == "M"
        form = "(|(CALL|call) me  about Straße .*)" if self.written else "|call me about strasse .*"
        assert X["note"].str.fullmatch(form).all()
        loud = X["note"].str.startswith("CALL").to_numpy()
        return np.column_stack([~loud, loud]) * 0.8 + 0.1

    def predict(self, X):
        return self.predict_proba(X).argmax(axis=1)


def test_text_reaches_a_model_as_written_however_it_is_asked_to_predict(tmp_path):
    own = [("reader", AsWritten(Reader()))]
    stack = AutoStackClassifier(estimators=own, models=[], time="day", **SETTINGS).fit(X, y)
    dstack.save(stack, path := tmp_path / "model.dstack")
    assert (dstack.load(path).predict(X[["size", "day", "note"]]) == y).all()
    assert (stack.predict(dd.from_pandas(X, 2)).compute() == y).all()
    assert (predictions(path, write(X, tmp_path / "new.csv"))["prediction"].astype(int) == y).all()


@pytest.mark.parametrize("lazy", [False, True])
def test_a_model_that_asks_changes_nothing_for_the_others(lazy):
    plain = [("plain", make_pipeline(Reader(written=False)))]
    asking = [("a", AsWritten(make_pipeline(Reader()))), ("b", Subsample(AsWritten(Reader()), 50))]
    table = dd.from_pandas(X.assign(y=y), 3)
    data = (table[list(X)], table["y"]) if lazy else (X, y)
    without, beside = (
        AutoStackClassifier(estimators=own, models=["words", "linear"], **SETTINGS).fit(*data)
        for own in (plain, [*plain, *asking])
    )
    assert beside.oof_.shape[1] == 5
    assert_allclose(np.asarray(beside.oof_)[:, :3], without.oof_)
    assert (beside.predict(X) == y).all()
