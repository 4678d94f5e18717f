"""Dask input means what the same input means through pandas, or is refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dstack import StackingRegressor, Subsample
from dstack.data.indexes import digest_index, join_digests
from dstack.data.lazy import score_model
from tests.partitioned.support import NUMBERS, table

SHUFFLED = table(90).sample(frac=1, random_state=0)
COLUMNS = {"X": NUMBERS, "y": "value", "groups": "group", "sample_weight": "weight"}
WRAPPER = Subsample(Ridge(), 1.0)
STACK = StackingRegressor([("all", WRAPPER)], Ridge(), cv=2, n_jobs=1)
OUT_OF_ORDER = "same index in different orders"


@pytest.fixture(autouse=True)
def in_this_thread(monkeypatch):
    monkeypatch.setattr("dstack.engine.run.cpu_count", lambda: 1)


def inputs(lazy=(), resorted=(), frame=SHUFFLED):
    """Return the arguments of `fit`. Those `resorted` are lazy too, and sorted by their index."""
    given = {name: frame[columns] for name, columns in COLUMNS.items()}
    for name in {*lazy, *resorted}:
        given[name] = dd.from_pandas(given[name], 3, sort=name in resorted)
    return given


@pytest.mark.parametrize("model", [STACK, WRAPPER], ids=["stack", "wrapper"])
@pytest.mark.parametrize("lazy", [(), ("X",), tuple(COLUMNS)], ids=str)
@pytest.mark.parametrize("resorted", COLUMNS)
def test_the_same_index_in_another_order_is_refused(model, lazy, resorted):
    with pytest.raises(ValueError, match=OUT_OF_ORDER):
        clone(model).fit(**inputs(lazy, [resorted]))


@pytest.mark.parametrize("model", [STACK, WRAPPER], ids=["stack", "wrapper"])
@pytest.mark.parametrize("name", ["y", "groups", "sample_weight"])
def test_one_input_in_memory_in_another_order_is_refused(model, name):
    given = inputs(["X"])
    with pytest.raises(ValueError, match=f"X and {name} have the {OUT_OF_ORDER}"):
        clone(model).fit(**given | {name: given[name].sort_index()})


@pytest.mark.parametrize("lazy", ["X", "y", "sample_weight"])
def test_a_score_refuses_another_order_and_takes_the_same(lazy):
    fitted = clone(WRAPPER).fit(**inputs())

    def score(given):
        return score_model(fitted, given["X"], given["y"], given["sample_weight"])

    assert score(inputs([lazy])) == pytest.approx(score(inputs()))
    with pytest.raises(ValueError, match=OUT_OF_ORDER):
        score(inputs(resorted=[lazy]))


@pytest.mark.parametrize("lazy", [("X",), ("y",), ("X", "y")], ids=str)
def test_unrelated_indexes_are_paired_by_position(lazy):
    other = inputs(lazy, frame=SHUFFLED.reset_index(drop=True))
    ours = clone(STACK).fit(inputs(lazy)["X"], other["y"])
    np.testing.assert_allclose(ours.oof_, clone(STACK).fit(inputs()["X"], inputs()["y"]).oof_)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9), min_size=1), st.randoms(), st.sampled_from([int, str, "M8[s]"]))
def test_a_digest_tells_the_order_whatever_the_partitions(labels, random, kind):
    series = pd.Series(0, index=np.array(labels).astype(kind))
    other, cut = series.sample(frac=1, random_state=random.getrandbits(16)), random.randrange(9)
    ours = digest_index(series)
    theirs = join_digests(map(digest_index, [other.iloc[:cut], other.iloc[cut:]]))
    assert ours.labels == theirs.labels
    assert (ours == theirs) == series.index.equals(other.index)


def with_gaps(source, path):
    """Return one table with gaps in its text, as pandas has it and as Dask has it."""
    frame = table(90)[["a", "label", "value"]].reset_index(drop=True)
    frame.loc[::7, "label"] = np.nan if source == "NaN" else None
    if source not in ("csv", "parquet"):
        return frame, dd.from_pandas(frame, 3)
    getattr(frame, f"to_{source}")(path, index=False)
    return getattr(pd, f"read_{source}")(path), getattr(dd, f"read_{source}")(path)


@pytest.mark.parametrize("source", ["csv", "parquet", "None", "NaN"])
@pytest.mark.parametrize("category", [False, True])
@pytest.mark.slow
def test_text_with_gaps_fits_and_predicts_as_through_pandas(tmp_path, source, category):
    frame, lazy = with_gaps(source, tmp_path / "file")
    if category:
        frame, lazy = (each.astype({"label": "category"}) for each in (frame, lazy))
    text = make_column_selector(dtype_include=frame["label"].dtype.name)
    model = make_pipeline(make_column_transformer((OneHotEncoder(), text)), Ridge())
    stack = clone(STACK).set_params(estimators=[("a", model), ("b", Subsample(model, 1.0))])
    ours, theirs = (clone(stack).fit(t[["a", "label"]], t["value"]) for t in (lazy, frame))
    np.testing.assert_allclose(ours.oof_, theirs.oof_)
    expected = theirs.predict(frame[["a", "label"]])
    for fitted in (ours, theirs):
        np.testing.assert_allclose(fitted.predict(frame[["a", "label"]]), expected)
        np.testing.assert_allclose(fitted.predict(lazy[["a", "label"]]).compute(), expected)
