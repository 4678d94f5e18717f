import re
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstack.data.cells import tidy
from dstack.data.columns import Column, infer
from dstack.data.convert import Converter
from dstack.data.messages import DataError, DataWarning
from dstack.data.notation import Notation
from dstack.data.numbers import plain_numbers, read_numbers

pytestmark = pytest.mark.filterwarnings("ignore::dstack.data.messages.DataNote")


@contextmanager
def refused(pattern):
    """Expect an error whose wording for the command line matches."""
    with pytest.raises(DataError) as caught:
        yield
    assert re.search(pattern, caught.value.for_command_line)
    assert "--" not in str(caught.value)


def cells(*texts):
    index = pd.RangeIndex(2, 2 + len(texts), name="line")
    return pd.Series(texts, index, dtype=pd.StringDtype("pyarrow"), name="x")


def read(*texts, **notation):
    """Return the type and the values that `fit` would find in a column."""
    column, notation = cells(*texts), Notation(**{"sep": ",", **notation})
    notation.settle_decimal(column.to_frame())
    found = infer(column, notation)
    return found.type, Converter([found], notation)(column.to_frame())["x"].tolist()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1\xa0234,5", 1234.5), ("1'234.5", 1234.5),
        ("12,34,567", 1234567), ("1.234.567", 1234567), ("0,125", 0.125), ("1.234", 1.234),
        (" +1.5E3 ", 1500), ("\u22122", -2), ("(3.5)", -3.5), ("3.5-", -3.5),
        ("-$1,200.50", -1200.5), ("12,5 €", 12.5), ("12.5%", 0.125), ("\uff11\uff12", 12),
        ("007", 7), ("34.4%", 0.344), ("\u20132", -2), ("\u200e12", 12), ("$   3.00", 3),
    ],
)  # fmt: skip
def test_a_number_is_read_however_it_is_spelled(text, value):
    assert read(text, "1") == ("number", [value, 1])


@pytest.mark.parametrize(
    "mark", ["", " ", "NA", "n/a", "#N/A", "NULL", "None", "-", "?", "#DIV/0!", "inf"]
)
def test_a_mark_among_numbers_is_missing(mark):
    kind, values = read("1", mark, "2")
    assert kind == "number"
    np.testing.assert_array_equal(values, [1, np.nan, 2])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_numbers_survive_any_locale(cents, marks):
    texts = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    assert read(*texts, sep=";") == ("number", [n / 100 for n in cents])


@pytest.mark.parametrize(
    ("text", "sep", "point", "comma"), [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234)]
)
def test_a_mark_that_could_be_either_needs_the_option(text, sep, point, comma):
    with refused(r"line 3.*--decimal"):
        read("12", text, sep=sep)
    assert read("12", text, sep=sep, decimal=".")[1] == [12, point]
    assert read("12", text, sep=sep, decimal=",")[1] == [12, comma]


def test_both_decimal_marks_in_one_file_are_refused():
    with refused(r"'1,5' in line 2.*'2.5' in line 3"):
        read("1,5", "2.5")


def test_a_wrong_decimal_option_does_not_turn_numbers_into_labels():
    with refused(r"'1,5' in line 2.*decimal mark '\.'"):
        read("1,5", "2,25", "3,75", decimal=".")


def test_a_stray_word_among_numbers_is_refused_with_its_line():
    with refused(r"'x' has 'about 3' in line 4"):
        read("1", "2", "about 3")


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31", "2024/1/31", "31/01/2024", "1/31/2024", "31.01.2024", "31.01.24", "1/31/24",
        "31 Jan 2024", "31-JAN-24", "January 31, 2024", "2024-01-31T00:00:00+01:00",
        "1/31/2024 12:00 AM", "31.01.2024 00:00:00", "1/31/2024  12:00:00 AM", "20240131",
        "31Jan2024", "31. January 2024", "31. 01. 2024", "Jan-31-2024",
        "2024-Jan-31", "Jan 31 2024",
        "Wednesday, January 31st, 2024", "31/Jan/2024", "Wed Jan 31 00:00:00 2024",
    ],
)  # fmt: skip
def test_a_date_is_read_however_it_is_spelled(text):
    assert read(text, "") == ("date", [pd.Timestamp("2024-01-31"), pd.NaT])


def test_one_date_settles_the_order_of_day_and_month_for_all():
    assert read("01/02/2024", "13/02/2024")[1][0] == pd.Timestamp("2024-02-01")
    assert read("01/02/2024", "02/13/2024")[1][0] == pd.Timestamp("2024-01-02")
    with refused("'02/13/2024' in line 3"):
        read("13/02/2024", "02/13/2024")


def test_dates_that_could_be_either_need_the_option():
    with refused("--dates dmy or --dates mdy"):
        read("01/02/2024")
    assert read("01/02/2024", dates="mdy")[1] == [pd.Timestamp("2024-01-02")]
    assert read("01/02/2024", usual_dates="dmy")[1] == [pd.Timestamp("2024-02-01")]


def test_a_year_that_could_come_first_needs_the_option():
    days = ["24-03-23", "24-03-05", "23-11-17"]
    with refused("--dates ymd"):
        read(*days)
    expected = list(pd.to_datetime(["2024-03-23", "2024-03-05", "2023-11-17"]))
    assert read(*days, dates="ymd")[1] == read(*days, usual_dates="ymd")[1] == expected


def test_a_two_digit_year_has_one_century_in_every_spelling():
    assert read("31-Jan-70", "31/01/70")[1] == [pd.Timestamp("1970-01-31")] * 2


def test_eight_digits_are_a_date_only_if_all_of_them_are():
    assert read("20240131", "20241399") == ("number", [20240131, 20241399])


def test_a_dash_among_numbers_is_warned_of_since_it_may_be_zero():
    converter = Converter([Column("x", "number")], Notation())
    converter(cells("1", " - ", "", "-2").to_frame())
    with pytest.warns(DataWarning, match="has a dash in 1 row"):
        converter.warn()


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_a_duration_is_seconds_whatever_unit_parquet_stores(unit):
    stored = pd.Series(pd.to_timedelta(["1min", None])).astype(f"duration[{unit}][pyarrow]")
    np.testing.assert_array_equal(Notation().numbers(stored)[0], [60, np.nan])


def test_labels_take_their_commonest_spelling_and_none_is_a_label():
    kind, values = read("Köln", "Köln", " KÖLN ", "Ko\u0308ln", "Köln\u200b", "None", "N/A")
    assert (kind, values[:6]) == ("category", ["Köln"] * 5 + ["None"])
    assert np.isnan(values[6])


@pytest.mark.parametrize(
    "texts",
    [("18.00.00", "19.00.00"), ("10.05.12", "11.12.07", "18.45.00"), ("40-47-84", "20-00-00")],
)
def test_times_and_codes_in_the_shape_of_dates_are_labels(texts):
    assert read(*texts) == ("category", list(texts))


def test_an_added_mark_is_missing_however_it_is_spelled():
    values = read("-200", "-200,0", "1,5", "n.d.", sep=";", missing=("-200", "N.D."))[1]
    np.testing.assert_array_equal(values, [np.nan, np.nan, 1.5, np.nan])
    assert pd.isna(read("a", "b", "-200.0", missing=("-200",))[1]).tolist() == [False, False, True]


def test_an_exempt_mark_is_a_label_and_still_no_number():
    assert read("NA", "DE", not_missing=("na",)) == ("category", ["NA", "DE"])
    np.testing.assert_array_equal(read("NA", "1", not_missing=("NA",))[1], [np.nan, 1])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.text("019.,+-eEinfaxd_ ", max_size=5), st.sampled_from(".,"))
def test_the_quick_reading_of_numbers_agrees_with_the_full_one(text, mark):
    column = cells(text, "1")
    if (quick := plain_numbers(column, mark)) is not None:
        full = read_numbers(tidy(column), mark)
        np.testing.assert_array_equal(quick, full)
        assert full.isna().equals(tidy(column).isna())
