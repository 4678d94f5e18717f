"""Odd outputs become columns or are refused, and outputs are averaged over all the classes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB

from dstack import StackingClassifier
from dstack.models.average import mean_output
from dstack.models.columns import align, to_columns

X, y = make_classification(60, 4, random_state=0)
THREE = np.arange(3)


class OneColumn(GaussianNB):
    def predict_proba(self, X):
        return super().predict_proba(X)[:, 1:]


@pytest.mark.parametrize("refit", [True, False])
def test_one_probability_for_two_classes_is_the_seconds(refit):
    odd, plain = (
        StackingClassifier([("m", model)], cv=2, refit=refit, n_jobs=1).fit(X, y)
        for model in (OneColumn(), GaussianNB())
    )
    assert_allclose(odd.predict_proba(X), plain.predict_proba(X))
    assert_allclose(odd.estimators_[0].predict(X), plain.estimators_[0].predict(X))


@pytest.mark.parametrize("output", [[0.25], [[0.25]]])
def test_one_probability_is_spread_over_the_two_classes_that_a_fold_has(output):
    assert_allclose(align(output, "predict_proba", np.array([0, 2]), THREE), [[0.75, 0, 0.25]])


@pytest.mark.parametrize("output", [None, np.ones(3), np.ones((4, 0)), np.ones((4, 2, 2))])
def test_an_output_that_is_not_one_row_for_each_row_is_refused(output):
    with pytest.raises(ValueError, match="predict returned the shape"):
        to_columns(output, "predict", None, n_rows=4)


def test_columns_that_cannot_be_matched_to_classes_are_refused():
    with pytest.raises(ValueError, match=r"shape \(4, 3\) for 2 classes"):
        align(np.ones((4, 3)), "predict_proba", np.array([0, 2]), THREE)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sets(st.integers(0, 2), min_size=1), st.integers(1, 9)), min_size=1))
def test_a_class_gets_the_weighted_share_of_the_members_that_saw_it(members):
    seen, weights = [np.array(sorted(s)) for s, _ in members], [w for _, w in members]
    outputs = (np.full((2, len(codes)), 1 / len(codes)) for codes in seen)
    shares = [sum(w / len(s) for s, w in members if c in s) / sum(weights) for c in THREE]
    assert_allclose(mean_output(outputs, seen, THREE, "predict_proba", weights), [shares] * 2)
