"""How scores, thresholds and slim stacks are put into words."""

import pytest
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB

import dstack
from dstack import storage
from dstack.cli import show


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-51487.3, "-51487"),
        (844.44, "844"),
        (-8.541e-5, "-0.0000854"),
        (-0.0, "0"),
        (1e30, "1e+30"),
    ],
)
def test_an_everyday_score_has_no_exponent(value, text):
    assert show.figure(value, 3) == text


def test_the_threshold_is_also_given_for_a_positive_class_that_comes_first():
    facts = {"classes": ["bad", "good"], "positive": "bad", "threshold": 0.7}
    assert "'bad' needs a probability above 0.3" in show.describe_positive(facts)
    assert "needs a probability" not in show.describe_positive(facts | {"positive": "good"})


def test_a_slim_stack_from_python_shows_its_models_and_threshold():
    X, y = make_classification(random_state=0)
    stack = dstack.StackingClassifier([("bayes", GaussianNB())], "pool", scoring="f1", n_jobs=1)
    text = show.describe_results(storage.describe(stack.fit(X, y).slim()))
    assert (
        "best single model (bayes)" in text and f"The threshold is {stack.threshold_:.3g}" in text
    )
