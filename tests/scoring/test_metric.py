import numpy as np
import pytest
from sklearn import metrics

from dstack.scoring.losses import as_least_squares, row_losses
from dstack.scoring.metric import PLAIN_NAMES, Metric, rarer_class
from dstack.scoring.scorer import check_scoring_suits, race_loss

rng = np.random.default_rng(0)
TWO, THREE = np.array(["bad", "good"]), np.array([1, 2, 3])
CODES = (rng.random(300) < 0.8).astype(int)
COUNTS = rng.poisson(2, 300)
SECOND = (0.4 * CODES + 0.6 * rng.random(300)).clip(0, 1)
PROBA = np.column_stack([1 - SECOND, SECOND])


@pytest.mark.parametrize(
    ("labels", "positive"), [(["bad", "good"], "bad"), ([2, 3], 2), ([0, 1], 1), ([1, 2], 1)]
)
def test_the_label_1_is_positive_and_without_one_the_rarer_class(labels, positive):
    classes = np.array(labels)
    metric = Metric.of("f1", classes, rarer_class(CODES, classes))
    expected = metrics.f1_score(classes[CODES], classes[PROBA.argmax(1)], pos_label=positive)
    assert metric.positive == positive
    assert -metric.loss_of(PROBA, CODES) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("auc", metrics.roc_auc_score(CODES, SECOND)),
        ("brier", -metrics.brier_score_loss(CODES, SECOND)),
        ("average_precision", metrics.average_precision_score(1 - CODES, 1 - SECOND)),
    ],
)
def test_scores_of_probabilities_take_text_labels(name, expected):
    assert -Metric.of(name, TWO, 0).loss_of(PROBA, CODES) == pytest.approx(expected)


def test_every_plain_name_stands_for_one_of_scikit_learns():
    assert set(PLAIN_NAMES.values()) <= set(metrics.get_scorer_names())
    assert Metric.of("auc", THREE).name == "roc_auc_ovr"


def test_a_made_scorer_is_named_after_its_function():
    scorer = metrics.make_scorer(metrics.mean_pinball_loss, greater_is_better=False, alpha=0.9)
    assert Metric.of(scorer, None).name == "neg_mean_pinball_loss"


@pytest.mark.parametrize(
    ("scoring", "of_labels"),
    [
        ("f1", True),
        (lambda model, X, y: (model.predict(X) == "bad").mean(), True),
        ("auc", False),
        (None, False),
    ],
)
def test_a_scorer_of_labels_is_told_by_what_it_asks_for(scoring, of_labels):
    assert Metric.of(scoring, TWO).of_labels == of_labels


def test_a_negative_prediction_counts_as_zero_where_a_metric_takes_logarithms():
    y = np.array([1.0, 2.0])
    expected = metrics.root_mean_squared_log_error(y, [0, 2])
    assert Metric.of("rmsle", None).loss_of(np.array([-5.0, 2.0]), y) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scoring", "y", "classes", "message"),
    [
        ("mae", CODES, np.array([0, 1]), "metric for regression"),
        ("accuracy", COUNTS, None, "metric for classes"),
        (metrics.make_scorer(metrics.accuracy_score), COUNTS, None, "does not suit"),
        ("f1", COUNTS % 3, THREE, "has 3 classes.*f1_macro"),
        ("roc_auc", COUNTS % 3, THREE, "roc_auc_ovr"),
        ("rmsle", np.r_[COUNTS, -3], None, "does not suit"),
        ("f2", CODES, TWO, "not a valid scoring"),
        ("acuracy", CODES, TWO, "Did you mean 'accuracy'"),
        (metrics.f1_score, CODES, TWO, "a metric and not a scorer"),
    ],
)
def test_a_scorer_that_does_not_suit_the_target_is_refused(scoring, y, classes, message):
    with pytest.raises(ValueError, match=message):
        check_scoring_suits(scoring, y, classes, None)


def test_a_scorer_must_take_the_weights_if_there_are_any():
    with pytest.raises(ValueError, match="given sample_weight"):
        check_scoring_suits(lambda model, X, y: 0, CODES, TWO, np.ones(300))


def test_each_name_suits_some_target():
    hinge = metrics.make_scorer(metrics.hinge_loss, response_method="decision_function")
    labels = np.column_stack([CODES, COUNTS % 2])
    targets = [(COUNTS + 1, None), (CODES, np.arange(2)), (labels, [np.arange(2)] * 2)]

    def suits(scoring, y, classes):
        try:
            check_scoring_suits(scoring, y, classes, None)
        except ValueError:
            return False
        return True

    names = [hinge, *metrics.get_scorer_names()]
    assert [name for name in names if not any(suits(name, *each) for each in targets)] == []


@pytest.mark.parametrize(
    ("scoring", "function"),
    [
        ("mse", metrics.mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("mape", metrics.mean_absolute_percentage_error),
        ("msle", metrics.mean_squared_log_error),
    ],
)
def test_row_losses_average_to_the_metric_and_least_squares_keeps_their_order(scoring, function):
    y = COUNTS + 1.0
    Z = y[:, None] * np.exp(np.random.default_rng(0).normal(size=(300, 3)) * [0.4, 0.1, 0.2])
    loss = race_loss(scoring, None)
    assert row_losses(loss, Z[:, 0], y).mean() == pytest.approx(function(y, Z[:, 0]))
    Z, y, weight = as_least_squares(loss, Z, y, None)
    assert np.average((Z - y[:, None]) ** 2, 0, weight).argsort().tolist() == [1, 2, 0]
