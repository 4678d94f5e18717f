import numpy as np
import pandas as pd
import pytest

from dstack.auto.table import typed_table
from dstack.data.messages import DataError

pytestmark = pytest.mark.filterwarnings("ignore::dstack.data.messages.DataWarning")

rng = np.random.default_rng(0)
VALUES, Y = rng.integers(1, 9000, 60) / 4, rng.normal(size=60)
SPELLINGS = {
    "kg": lambda x: f"{x} kg",
    "USD": lambda x: f"USD {x:,.2f}",
    "EUR": lambda x: f"{x:.2f}\xa0EUR".replace(".", ","),
    "m²": lambda x: f"{x}m²",
    "km/h": lambda x: f" {x} km/h" if x > 200 else x,
    "year": lambda x: f"{x} year{'s' * int(x > 900)}",
}


def typed(cells, **options):
    return typed_table(pd.DataFrame({"v": cells, "y": Y}), Y, classify=False, **options)


@pytest.mark.parametrize("unit", SPELLINGS)
def test_numbers_with_one_unit_are_numbers_and_another_unit_is_refused(unit):
    table = typed([*map(SPELLINGS[unit], VALUES[:-2]), None, "n/a"])
    assert table.columns[0].unit == unit
    np.testing.assert_array_equal(table.X["v"], [*VALUES[:-2], np.nan, np.nan])
    later = [{"v": SPELLINGS[unit](300.5)}, {"v": 2.125}, {"v": None}]
    np.testing.assert_array_equal(table.schema.conform(later)["v"], [300.5, 2.125, np.nan])
    with pytest.raises(DataError, match="'3 lb' in row 0"):
        table.schema.conform({"v": "3 lb"})


@pytest.mark.parametrize("spellings", [["{} kg", "{} g"], ["{} mW", "{} MW"], ["SKU {}"], ["0{}x"]])
def test_mixed_units_and_codes_stay_labels(spellings):
    cells = [spellings[i % len(spellings)].format(i % 30) for i in range(60)]
    assert typed(cells).columns[0].type == "category"


def test_a_few_values_with_a_unit_are_labels_unless_they_are_said_to_be_numbers():
    cells = ["36 months", "60 months"] * 30
    assert typed(cells).columns[0].type == "category"
    assert typed(cells, types={"v": "number"}).X["v"].tolist() == [36, 60] * 30
