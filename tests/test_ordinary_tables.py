"""A draw from the matrix of ordinary tables. `python -m benchmarks.ordinary` runs all of it."""

import numpy as np
import pytest
from sklearn.model_selection import KFold

from benchmarks.ordinary import WAYS, by_autostack, judge
from benchmarks.ordinary_tables import TABLES, make

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def draw():
    """Return one table of each trait, with the ways in taken in turn."""
    rng, traits = np.random.default_rng(0), {}
    for name in rng.permutation(list(TABLES)):
        traits.setdefault(name.partition("-")[0], str(name))
    for special in ("text", "many_classes", "wide", "many_rows"):
        del traits[special]
    return [(name, list(WAYS)[i % len(WAYS)]) for i, name in enumerate(traits.values())]


@pytest.mark.parametrize(("name", "way"), draw())
def test_the_model_is_good_and_its_score_is_true(name, way):
    table = make(name)
    assert judge(WAYS[way](table), table).faults == []


def test_autostack_is_as_good_as_the_obvious_model_for_text():
    table = make("text-values")
    assert judge(by_autostack(table, n_jobs=1), table).faults == []


@pytest.mark.parametrize("name", ["repeats-classes", "date_order-values"])
def test_folds_that_leak_are_caught(name):
    table = make(name)
    stack = by_autostack(table, models=["lightgbm"], cv=KFold(3, shuffle=True, random_state=0))
    assert "its score is too good" in judge(stack, table).faults


def test_a_poor_model_is_caught():
    table = make("equal_by_chance-values")
    assert "worse than the booster" in judge(by_autostack(table, models=["linear"]), table).faults
