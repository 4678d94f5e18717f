"""No sample of the partitions may change what a model, or level 2, learns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from dstack import Blockwise, Incremental, StackingClassifier, StackingRegressor, Subsample
from dstack.engine.run import Capacity
from tests.partitioned.support import Recall, divided

pytestmark = pytest.mark.usefixtures("one_core")
N, COLUMNS = 1200, ["a", "b", "shop"]


def shops(seed):
    rng = np.random.default_rng(seed)
    a, b, shop = rng.normal(size=N), rng.normal(size=N), rng.permutation(N) % 6
    value = 2 * a + np.array([-3, 2, 0, 3, -2, 1])[shop] + rng.normal(size=N) / 2
    columns = {"a": a, "b": b, "shop": shop.astype(str), "value": value, "label": value > 1}
    return pd.DataFrame(columns).assign(row=np.arange(N))


TABLE, NEW = shops(0), shops(1)


def in_six(frame):
    return divided(frame, range(0, len(frame) + 1, len(frame) // 6))


def encoded(model):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_pipeline(
        make_column_transformer((encoder, ["shop"]), remainder="passthrough"), model
    )


@pytest.mark.parametrize("by", ["value", "shop", "a"])
@pytest.mark.parametrize(
    ("wrapper", "target"),
    [
        (Blockwise(encoded(DecisionTreeRegressor(random_state=0))), "value"),
        (Blockwise(encoded(LogisticRegression()), max_estimators=1), "label"),
        (Incremental(encoded(SGDRegressor(eta0=0.1, random_state=0)), random_state=0), "value"),
        (Incremental(encoded(SGDClassifier(alpha=0.01, random_state=0)), random_state=0), "label"),
    ],
    ids=["blockwise", "one block", "incremental", "incremental classes"],
)
def test_a_sorted_table_teaches_as_much_as_a_shuffled_one(wrapper, target, by):
    lazy = in_six(TABLE.sort_values(by))
    assert wrapper.fit(lazy[COLUMNS], lazy[target]).score(NEW[COLUMNS], NEW[target]) > 0.9


def test_a_target_in_memory_is_seen_to_be_sorted_too():
    frame = TABLE.sort_values("value")
    model = Blockwise(Ridge()).fit(in_six(frame)[["b"]], frame["value"])
    assert np.ptp([each.intercept_ for each in model.estimators_]) < 1


@pytest.mark.parametrize("cv", [3, KFold(3, shuffle=True, random_state=0), TimeSeriesSplit(2)])
def test_dealt_rows_stay_in_their_folds_and_are_each_learnt_once(cv):
    lazy = in_six(TABLE.sort_values("value").assign(weight=TABLE["row"] + 1.0))
    models = [("a", Incremental(Recall())), ("b", Blockwise(Recall()))]
    stack = StackingRegressor(models, Ridge(), cv=cv, n_jobs=1, max_meta_rows=300)
    stack.fit(lazy, lazy["value"], sample_weight=lazy["weight"])
    assert not np.nan_to_num(stack.oof_).any()
    a, b = stack.estimators_
    for spies in ([a.estimator_], b.estimators_):
        assert sorted(np.concatenate([rows for s in spies for rows in s.batches_])) == [*range(N)]
        assert all(spy.aligned_ for spy in spies)


def test_the_shards_do_not_depend_on_the_memory_until_it_runs_out(monkeypatch):
    lazy = in_six(TABLE.sort_values("value"))

    def hands(memory):
        room = Capacity(1, memory, memory, memory)
        monkeypatch.setattr("dstack.partitioned.scan.capacity", lambda _: room)
        model = Blockwise(Recall()).fit(lazy, lazy["value"])
        return [each.batches_[0].tolist() for each in model.estimators_]

    assert (every := hands(10**9)) == hands(10**4)
    monkeypatch.setattr("dstack.partitioned.passes._MOST_SHUFFLES", 3)
    with pytest.warns(UserWarning, match="memory for 50% of the rows"):
        assert hands(10**4) == every[:3]


RARE = TABLE.assign(label=TABLE["row"] >= N - 3)


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("model", [DummyClassifier(), KNeighborsClassifier(40)], ids=repr)
def test_a_subsample_does_not_make_a_rare_class_more_likely(model, lazily):
    rows = in_six(RARE) if lazily else RARE
    fitted = Subsample(model, 40, random_state=0).fit(rows[["a"]], rows["label"])
    assert fitted.predict_proba(NEW[["a"]])[:, 1] == pytest.approx(3 / N)
    assert not fitted.predict(NEW[["a"]]).any()


@pytest.mark.parametrize("cv", [2, StratifiedKFold(2, shuffle=True, random_state=0)])
@pytest.mark.parametrize("final", [None, "pool", KNeighborsClassifier(100)], ids=repr)
def test_nor_does_the_sample_of_level_2(final, cv):
    lazy = in_six(TABLE.assign(label=TABLE["row"] >= N - 12))
    models = [("m", Subsample(GaussianNB(), 1.0))]
    stack = StackingClassifier(models, final, cv=cv, n_jobs=1, max_meta_rows=100, random_state=0)
    share = stack.fit(lazy[["b"]], lazy["label"]).predict_proba(NEW[["b"]])[:, 1].mean()
    # A final estimator that takes no weights gets the nearest whole number of rows.
    assert share == pytest.approx(0.01, abs=0.002 if final in (None, "pool") else 0.011)
    assert stack.estimators_[0].estimator_.class_prior_[1] == pytest.approx(0.01)


def test_partitions_sorted_by_a_column_are_not_raced_on_unshuffled_folds():
    lazy = in_six(TABLE.sort_values("b"))
    models = [(name, Subsample(Ridge(), 99, random_state=0)) for name in "ab"]
    stack = StackingRegressor(models, shortcuts=True, n_jobs=1, cv=2)
    with pytest.warns(UserWarning, match="No shortcut is taken"):
        assert stack.fit(lazy[["a", "b"]], lazy["value"]).shortcuts_ == {}
    stack.set_params(cv=KFold(2, shuffle=True, random_state=0))
    assert list(stack.fit(lazy[["a", "b"]], lazy["value"]).shortcuts_) == ["b"]
