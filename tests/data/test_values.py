"""A value means one thing, whatever holds it and whichever rows come with it."""

import datetime
import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dstack.auto.encoders import table_encoder
from dstack.auto.table import type_columns, typed_table
from dstack.data.messages import DataError, DataWarning, taking_notes
from dstack.data.notation import Notation
from dstack.data.schema import schema_of
from tests.data.containers import CONTAINERS, generated

pytestmark = pytest.mark.filterwarnings("ignore::dstack.data.messages.DataNote")


def typed(X, **types):
    X = X if hasattr(X, "shape") or isinstance(X, list) else pd.DataFrame(X)
    y = np.random.default_rng(0).normal(size=len(X))
    return typed_table(X, y, classify=False, types=types)


def later(table, *values):
    """Return what new values of a table's one column become, each alone and all together."""
    (name,) = table.X
    together = table.schema.conform(pd.DataFrame({name: pd.Series(values, dtype=object)}))[name]
    alone = pd.concat([table.schema.conform({name: value})[name] for value in values])
    pd.testing.assert_series_equal(alone.reset_index(drop=True), together)
    return [None if pd.isna(value) else value for value in together]


def in_memory(X):
    return X.compute() if isinstance(X, dd.DataFrame) else X


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "source"), list(enumerate(CONTAINERS)))
def test_a_table_means_the_same_in_every_container(seed, source):
    X, types = generated(seed)
    table = typed(CONTAINERS[source](X), **types)
    found, schema = in_memory(table.X), pickle.loads(pickle.dumps(table.schema))
    assert sorted(found) == sorted(X)
    np.testing.assert_array_equal(found["size"], X["size"])
    np.testing.assert_array_equal(found["took"], X["took"].dt.total_seconds())
    np.testing.assert_array_equal(found["sent"], X["sent"].dt.tz_localize(None))
    hours = [np.nan if time is None else time.hour for time in X["opens"]]
    np.testing.assert_array_equal(found["opens"] // 3600, hours)
    for name in ("flag", "ean", "account", "zip", "genotype", "band", "level"):
        assert found[name].factorize()[0].tolist() == X[name].factorize()[0].tolist()

    rng = np.random.default_rng(seed)
    elsewhere = X.assign(sent=X["sent"].dt.tz_convert("Asia/Tokyo"))
    choices = [np.arange(len(X)), rng.choice(len(X), 1), [len(X) - 1]]
    for i, container in enumerate(CONTAINERS.values()):
        for rows in choices if source == "pandas" else [choices[(i + seed) % 3]]:
            given = elsewhere.iloc[rows, rng.permutation(X.shape[1])].reset_index(drop=True)
            expected = found.iloc[rows].reset_index(drop=True)
            pd.testing.assert_frame_equal(schema.conform(in_memory(container(given))), expected)


@pytest.mark.parametrize("seed", range(2))
def test_what_pandas_reads_from_a_file_of_the_table_means_the_same(seed, tmp_path):
    X, types = generated(seed)
    X, types = X.drop(columns="account"), {"ean": "category", "zip": "category"}
    X.to_csv(tmp_path / "x.csv", index=False)
    read = pd.read_csv(tmp_path / "x.csv")
    for first, second in ((X, read), (read, X)):
        table = typed(first, **types)
        pd.testing.assert_frame_equal(table.schema.conform(second), table.X)


def test_true_and_one_are_the_same_value():
    flags = typed({"x": [True, False] * 10})
    assert later(flags, 1, 0.0, "1", "TRUE", True) == ["true", "false", "true", "true", "true"]
    assert typed({"x": pd.Series([True, 1, 0, False] * 5, dtype=object)}).X["x"].nunique() == 2
    assert later(typed({"x": [1, 0] * 10}), True, "false", 1) == [1, 0, 1]
    assert later(typed({"x": [1, 0] * 10}, x="category"), True, False) == ["1", "0"]


@pytest.mark.parametrize("marks", [",.", ".,"])
def test_a_model_remembers_its_decimal_mark_and_numbers_do_not_pass_through_text(marks):
    def written(text):
        return text.translate(str.maketrans(",.", marks))

    table = typed({"x": [written("3,221.11"), written("7.5")] * 10})
    assert later(table, written("1,234"), written("1.234"), 1.234, "12") == [1234, 1.234, 1.234, 12]


def test_a_table_that_can_only_be_read_otherwise_is_read_so_with_a_note():
    table = typed({"x": ["3.221,11", "7,5"] * 10, "day": ["01/31/2024", "02/01/2024"] * 10})
    with taking_notes() as notes:
        found = table.schema.conform({"x": "2.5", "day": "31/01/2024"})
    assert found.iloc[0].tolist() == [2.5, pd.Timestamp("2024-01-31")]
    assert ["unlike in the training table" in note for note in notes] == [True, True]


def test_a_batch_with_no_decimal_mark_settles_nothing_for_the_next():
    notation = typed({"x": ["3.221,11", "7,5"] * 10}).schema.notation(",")
    for text in ("12", "2.5"):
        notation.settle_decimal(batch := pd.DataFrame({"x": [text]}))
        assert notation.numbers(batch["x"])[0].tolist() == [float(text)]


@pytest.mark.parametrize(
    ("order", "day"), [("mdy", "2012-02-11"), ("dmy", "2012-11-02"), ("ymd", "2002-11-12")]
)
def test_a_model_remembers_its_order_of_day_and_month(order, day):
    cells = pd.DataFrame({"x": ["01/02/03", "04/05/06"] * 10})
    table = type_columns(cells, ["x"], Notation(dates=order))
    assert later(table, "02.11.12", "02/11/12", "02-11-12") == [pd.Timestamp(day)] * 3


def test_the_whole_column_decides_how_it_is_read():
    X = pd.DataFrame({"x": [str(n % 900) for n in range(25_000)], "band": ["1", "2"] * 12_500})
    X.iloc[-2:] = [["1.234", "Over 100"], ["1.234.567", "2"]]
    table = typed(X)
    assert table.X["x"].tail(2).tolist() == [1234, 1234567]
    assert table.X["band"].tail(2).tolist() == ["Over 100", "2"]


def test_any_column_can_show_the_order_of_day_and_month():
    table = typed({"a": ["01.02.2024", "03/04/2024"] * 5, "b": ["01/31/2024", "02/01/2024"] * 5})
    assert table.X["a"][0] == pd.Timestamp("2024-01-02")


def test_a_time_with_no_zone_is_on_the_clock_of_the_training_column():
    times = pd.date_range("2024-01-01 09:00", periods=12, freq="30D", tz="Europe/Oslo")
    given = ["2024-07-01 09:00", "2024-07-01T07:00Z", pd.Timestamp("2024-07-01 09:00")]
    for column in (times, times.astype(str)):
        assert later(typed({"x": column}), *given) == [pd.Timestamp("2024-07-01 09:00")] * 3
    own = schema_of(pd.DataFrame({"x": times}))
    for value in given:
        assert own.conform({"x": value})["x"][0] == pd.Timestamp("2024-07-01 07:00", tz="UTC")


def test_times_from_many_zones_each_keep_their_local_hour():
    table = typed({"x": [f"2024-01-0{n + 1}T09:00{n - 3:+03}:00" for n in range(8)]})
    assert set(table.X["x"].dt.hour) == {9}


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["1:04:35", "59:12"], [3875, 3552]),
        (["3:05.5", "45.25"], [185.5, 45.25]),
        (["18:30", "09:05:10"], [66_600, 32_710]),
        (["12:15 AM", "6:30 pm"], [900, 66_600]),
        (["-1 days +23:00:00", "3 days"], [-3600, 259_200]),
        (["P1DT1H4M35S", "PT0.5S"], [90_275, 0.5]),
        ([datetime.timedelta(1, 5), datetime.timedelta(0, -5)], [86_405, -5]),
    ],
)
def test_durations_and_times_of_day_are_seconds(texts, seconds):
    table = typed({"x": pd.Series(texts * 5, dtype=object)})
    assert table.X["x"].tolist() == seconds * 5
    assert later(table, *texts) == seconds


def test_a_stack_of_the_users_own_models_gets_its_durations_back():
    X = pd.DataFrame({"x": pd.to_timedelta(["1:04:35", None])})
    pd.testing.assert_frame_equal(schema_of(X).conform([{"x": "1:04:35"}, {}]), X)


@pytest.mark.parametrize(
    ("sizes", "labels"),
    [
        ({"AA": 80, "Aa": 18, "aa": 2}, ["AA", "Aa", "aa"]),
        ({"O": 30, "o": 20, "x": 9}, ["O", "o", "x"]),
        ({"Apple": 30, "apple": 20, "pear": 9}, ["Apple", "apple", "pear"]),
        ({"M": 60, "F": 50, "m": 1}, ["M", "F"]),
        ({"Oslo": 30, "Rome": 9, "OSLO": 3, " Rome ": 8}, ["Oslo", "Rome"]),
        ({"Oslo": 30, "OSLO": 25, "Rome": 20, "rome": 19}, ["Oslo", "Rome"]),
        ({"yes": 30, "no": 20, "NO": 9}, ["yes", "no"]),
    ],
)
def test_spellings_are_merged_only_where_they_look_like_slips(sizes, labels):
    cells = np.repeat(list(sizes), list(sizes.values()))
    table = typed({"x": cells})
    assert (table.columns[0].categories, table.X["x"].hasnans) == (labels, False)
    assert typed({"x": pd.Categorical(cells)}).X["x"].tolist() == cells.tolist()
    assert typed({"x": cells}, x="category").X["x"].tolist() == [text.strip() for text in cells]


def test_another_spelling_matches_only_where_one_label_fits():
    table = typed({"x": ["AA", "Aa", "aa", "Oslo"] * 5})
    with pytest.warns(DataWarning, match="does not know in 1 row, such as 'aA'"):
        assert later(table, " Aa", "OSLO", "aA") == ["Aa", "Oslo", None]


def test_a_declared_label_is_never_a_mark_of_a_missing_value():
    cells = ["NA", "EU", None] * 5
    for table in (typed({"x": pd.Categorical(cells)}), typed({"x": cells}, x="category")):
        assert later(table, "NA", None, "n/a") == ["NA", None, None]
    assert later(typed({"x": cells}), "NA", "EU") == [None, "EU"]


def test_models_are_given_the_order_of_an_ordered_category_and_of_bands_that_pandas_cut():
    ages = np.array([50, 5, 90, 50, np.nan] * 4)
    table = typed({"x": pd.cut(ages, [0, 18, 40, 65, 120])})
    ranks = table_encoder(table.columns).transform(table.X)[:, -1]
    np.testing.assert_array_equal(ranks, [2, 0, 3, 2, np.nan] * 4)
    assert later(table, pd.Interval(18, 40), "(18.0, 40.0]") == ["(18, 40]"] * 2


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "2", "3", "4+"],
        ["1", "2", "3", "Studio"],
        ["<1", "1", "2", "3 or more"],
        ["9:00", "9:30", "10:00", "closed"],
    ],
)
def test_a_few_numbers_beside_bands_or_a_recurring_word_are_labels(labels):
    assert typed({"x": labels * 5}).X["x"].tolist() == labels * 5


def test_text_without_spaces_is_text_and_names_without_spaces_are_not():
    rng = np.random.default_rng(0)
    letters = list("质量很好差物流快慢服务态度价格便宜贵推荐")
    X = {name: list(map("".join, rng.choice(letters, (99, n)))) for name, n in [("a", 9), ("b", 4)]}
    assert [(column.name, column.type) for column in typed(X).columns] == [("a", "text")]


@pytest.mark.parametrize(
    "names", [[0, 1, 2], [2, 0, 1], ["a", 2020, 2021], [("a", 1), ("a", 2), ("b", 1)]]
)
def test_columns_are_matched_by_name_even_if_the_names_are_not_text(names):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=pd.Index(names))
    for schema in (typed(X).schema, schema_of(X)):
        for rows in (X.iloc[:, [1, 2, 0]], X.iloc[:, ::-1], X.to_numpy()):
            np.testing.assert_array_equal(schema.conform(rows), X)


def test_an_absent_key_is_missing_unless_an_unknown_key_stands_beside_it():
    X = pd.DataFrame({"age": [1.5, 2.5] * 5, "city": ["a", "b"] * 5})
    for schema in (typed(X).schema, schema_of(X)):
        for rows in ({"city": "a"}, [{"city": "a"}], [{"city": "a", "age": None, "id": 7}]):
            found = schema.conform(rows)
            assert (list(found)[:2], found["age"].isna().tolist()) == (["age", "city"], [True])
        with pytest.raises(DataError, match=r"Row 1 has no key 'age'.* has 'aeg'"):
            schema.conform([{"age": 1, "city": "a"}, {"aeg": 1, "city": "a"}])
    found = typed(X).schema.conform([{"age": 1, "city": "a"}, {"Age": 2, "city": "a"}])
    assert found["age"].tolist() == [1, 2]


def test_a_dict_gets_the_categorical_dtype_that_a_dask_header_did_not_spell_out():
    lazy = dd.from_pandas(pd.DataFrame({"c": ["a", "b"]}), 2).astype("category")
    assert schema_of(lazy._meta).conform({"c": "b"})["c"].dtype == "category"


def test_many_odd_columns_get_one_summary():
    X = {f"same{i}": [1] * 20 for i in range(30)} | {f"c{i}": ["a", "?"] * 10 for i in range(4)}
    with warnings.catch_warnings(record=True, action="always") as caught, taking_notes() as notes:
        table = typed(X)
        table.schema.conform(pd.DataFrame(X))
    (summary,) = (str(each.message) for each in caught)
    assert summary.splitlines() == ["Notes on 34 columns:", *(f"- {note}" for note in notes)]
    assert len(notes) == 2
    assert "'same0'" in notes[0]
    assert notes[1].endswith("The same applies to 'c1', 'c2', 'c3'.")
