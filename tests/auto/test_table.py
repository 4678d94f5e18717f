import pickle
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dstack.auto.table import typed_table
from dstack.data.messages import DataError, DataWarning

N = 120
Y = np.arange(N) % 2


def raw():
    rng = np.random.default_rng(0)
    words = ["late", "fine", "broken", "kind", "slow", "cheap", "great", "again"]
    return pd.DataFrame(
        {
            "n": rng.integers(0, 9, N),
            "price": [f"{x:,.2f}" for x in rng.uniform(0, 3000, N)],
            "city": rng.choice(["Köln", "Oslo", None], N),
            "on": rng.random(N) < 0.3,
            "zip": pd.Categorical(rng.choice([1010, 2020], N)),
            "day": [f"{d}/03/2024" for d in rng.integers(1, 29, N)],
            "remark": [" ".join(rng.choice(words, 4)).title() for _ in range(N)],
        }
    )


@pytest.fixture(scope="module")
def table():
    with pytest.warns(DataWarning, match="Reading dates as day, month, year"):
        return typed_table(raw(), Y, classify=True)


def test_each_column_gets_its_type(table):
    types = ["number", "number", "category", "category", "category", "date", "text"]
    assert [column.type for column in table.columns] == types
    assert table.X["price"].tolist() == [float(x.replace(",", "")) for x in raw()["price"]]
    assert table.X["city"].isna().tolist() == raw()["city"].isna().tolist()
    assert typed_table(table, Y, classify=True) is table


@pytest.mark.filterwarnings("error")
def test_rows_are_converted_alike_alone_again_and_in_any_container(table):
    schema, X = pickle.loads(pickle.dumps(table.schema)), raw()
    messy = X.assign(city=X["city"].str.upper(), extra=1).iloc[:, ::-1].rename(columns=str.title)
    for rows in (X, table.X, messy, X.to_numpy(), X.to_numpy().tolist()):
        pd.testing.assert_frame_equal(schema.conform(rows), table.X)
    for i in range(6):
        row = pd.DataFrame([X.iloc[i].to_dict()], index=[i])
        pd.testing.assert_frame_equal(schema.conform(row), table.X.iloc[[i]])
    pl = pytest.importorskip("polars")
    pd.testing.assert_frame_equal(schema.conform(pl.from_pandas(X.astype({"zip": int}))), table.X)


def test_rows_that_do_not_fit_are_refused_or_warned_of(table):
    with pytest.raises(DataError, match="no column 'city'"):
        table.schema.conform(raw().drop(columns="city"))
    with pytest.raises(DataError, match="'n' has 'many' in row 0"):
        table.schema.conform(raw().assign(n="many"))
    with pytest.warns(DataWarning, match="does not know in 120 rows, such as 'Rome'") as caught:
        table.schema.conform(raw().assign(city="Rome"))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:Reading dates")
def test_a_dask_collection_is_converted_lazily_to_the_same(table):
    lazy = dd.from_pandas(raw().assign(y=Y), 3)
    found = typed_table(lazy.drop(columns="y"), lazy["y"], classify=True)
    assert (found.rows, found.in_memory) == (N, False)
    pd.testing.assert_frame_equal(found.X.compute(), table.X)
    numbers = np.random.default_rng(0).random((N, 2))
    found = typed_table(da.from_array(numbers, (50, 1)), da.from_array(Y, 50), classify=True)
    np.testing.assert_array_equal(found.X.compute(), found.schema.conform(numbers))


def test_the_checks_speak_of_python_and_not_of_flags():
    X = raw()[["n"]].assign(row=range(N), token=[f"c{n}x" for n in range(N)], same=1, leak=Y * 2.5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = typed_table(X, Y, classify=True)
    said = "\n".join(str(warning.message) for warning in caught)
    for words in (
        "Left out 'token'",
        "Left out 'same'",
        "Left out 'row'",
        "'leak' may give",
    ):
        assert words in said
    assert "--" not in said
    assert [column.name for column in table.columns] == ["n", "leak"]


@pytest.mark.parametrize(
    ("y", "classify", "message"),
    [
        (["a"] * N, True, "single class"),
        (["a", None, "b"] * 40, True, "'None' in row 1|'nan' in row 1"),
        (np.arange(N), True, "limit is 100 classes.*AutoStackRegressor"),
        (np.arange(N) / 7, True, "continuous"),
        ([1, np.inf] * 60, False, "finite"),
        (["a", "b"] * 60, False, "AutoStackClassifier"),
    ],
)
def test_a_bad_target_is_refused(y, classify, message):
    with pytest.raises(ValueError, match=message):
        typed_table(raw()[["n"]], y, classify=classify)


@pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")
def test_a_given_type_overrules_the_guess_and_keeps_the_column():
    X = raw().assign(row=range(N), same=1, code=[f"c{n}" for n in range(N)], step=range(N))
    types = {"n": "category", "row": "number", "same": "number", "code": "text", "zip": "number"}
    table = typed_table(X, Y, classify=True, types=types | {"remark": "category"}, time="step")
    found = {column.name: column.type for column in table.columns}
    assert found.items() >= (types | {"remark": "category", "step": "number"}).items()
    assert table.X["zip"].tolist() == X["zip"].tolist()
    by_position = typed_table(X[["n", "row"]].to_numpy(), Y, classify=True, types={0: "category"})
    assert [column.type for column in by_position.columns] == ["category"]


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"town": "category"}, "'town', which is not among the features: 'n', 'city'"),
        ({"n": "integer"}, "'integer'. Choose from 'number', 'category', 'text', 'date'"),
        ({"city": "number"}, "'city' has .* but it holds numbers"),
        ({"city": "date"}, "'city' has .* but it holds dates"),
        ("category", "must be a dict"),
    ],
)
def test_a_type_that_cannot_be_meant_is_refused(types, message):
    with pytest.raises(DataError, match=message):
        typed_table(raw()[["n", "city"]], Y, classify=True, types=types)


@pytest.mark.filterwarnings("error")
def test_a_dask_table_knows_the_labels_of_every_partition(monkeypatch):
    monkeypatch.setattr("dstack.auto.dask_sample.SAMPLE_CELLS", 400)
    X = pd.DataFrame({"shop": [f"s{n // 20}" for n in range(800)], "x": np.arange(800) % 7 / 3})
    X.loc[[13, 555], "shop"] = ["rare", "rarer"]
    y = X["x"] + np.random.default_rng(0).normal(size=800)
    for given in (y.to_numpy(), dd.from_pandas(y, 3), dd.from_pandas(y, 40)):
        table = typed_table(dd.from_pandas(X, 40), given, classify=False)
        assert len(table.sample) == len(table.sample_y) < 800
        pairs = set(zip(table.sample["x"], table.sample_y, strict=True))
        assert pairs <= set(zip(X["x"], y, strict=True))
    assert table.X.compute()["shop"].tolist() == X["shop"].tolist()


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (pd.DataFrame({"a": Y, "b": Y}), "2 columns, and AutoStack predicts one target. Fit one"),
        (pd.Series(pd.to_timedelta(Y, "h"), name="wait"), "'wait' holds durations.*total_seconds"),
        (pd.Series(pd.to_datetime(Y)), "holds dates"),
    ],
)
def test_a_target_that_is_no_single_number_is_refused_with_a_remedy(y, message):
    X = raw()[["n"]]
    for given in ((X, y), (dd.from_pandas(X, 2), dd.from_pandas(y, 2))):
        with pytest.raises(DataError, match=message):
            typed_table(*given, classify=False)


def test_long_texts_are_typed_by_their_starts_and_kept_whole():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["red", "green", "blue"], 200)) for _ in range(60)]
    X = pd.DataFrame({"text": texts, "label": texts[:3] * 20})
    table = typed_table(X, rng.normal(size=60), classify=False)
    assert [column.type for column in table.columns] == ["text", "category"]
    assert table.X.astype(str).equals(X.astype(str))
