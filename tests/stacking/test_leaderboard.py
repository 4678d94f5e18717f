import pickle

import numpy as np
import pytest
from sklearn.datasets import make_classification, make_multilabel_classification, make_regression
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import f1_score, log_loss, make_scorer, mean_squared_error
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from dstack import StackingClassifier, StackingRegressor, evaluate

CLASSIFIERS = [("nb", GaussianNB()), ("linear", LogisticRegression())]
REGRESSORS = [("knn", KNeighborsRegressor()), ("ridge", Ridge())]


def labelled(n_classes=2):
    X, y = make_classification(150, 6, n_informative=4, n_classes=n_classes, random_state=0)
    return X, np.array(["no", "yes", "maybe"])[y]


def assert_equals_cross_validation(stack, X, y, scoring, meaning=None):
    table = stack.set_params(n_jobs=1).fit(X, y).leaderboard(scoring)
    assert list(table) == ["score", "std", "fit_seconds"]
    assert table["score"].is_monotonic_decreasing
    for name, model in stack.estimators:
        scores = cross_val_score(
            model, X, y, cv=stack.cv, scoring=meaning or scoring, error_score="raise"
        )
        assert table.loc[name, ["score", "std"]].tolist() == pytest.approx(
            [scores.mean(), scores.std()]
        )


@pytest.mark.parametrize(
    ("n_classes", "scoring"),
    [
        (2, None),
        (2, "roc_auc"),
        (2, make_scorer(f1_score, pos_label="no")),
        (2, lambda model, X, y: (model.predict(X) == "yes").mean()),
        (3, None),
        (3, "roc_auc_ovr"),
        (3, "balanced_accuracy"),
    ],
)
@pytest.mark.slow
def test_class_scores_equal_cross_val_score(n_classes, scoring):
    stack = StackingClassifier(CLASSIFIERS)
    assert_equals_cross_validation(stack, *labelled(n_classes), scoring, scoring or "neg_log_loss")


@pytest.mark.parametrize("n_targets", [1, 2])
@pytest.mark.parametrize("scoring", [None, "r2"])
@pytest.mark.parametrize("cv", [None, TimeSeriesSplit(3)])
def test_regression_scores_equal_cross_val_score(n_targets, scoring, cv):
    X, y = make_regression(100, 4, n_targets=n_targets, noise=20, random_state=0)
    stack = StackingRegressor(REGRESSORS, cv=cv, refit=False)
    assert_equals_cross_validation(stack, X, y, scoring, scoring or "neg_root_mean_squared_error")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["auto", "predict"])
@pytest.mark.slow
def test_all_are_scored_by_accuracy_if_one_lacks_probabilities(n_classes, method):
    stack = StackingClassifier([*CLASSIFIERS, ("ridge", RidgeClassifier())], stack_method=method)
    assert_equals_cross_validation(stack, *labelled(n_classes), None, "accuracy")


def test_margins_serve_a_ranking_score_and_name_the_model_for_any_other():
    stack = StackingClassifier([*CLASSIFIERS, ("ridge", RidgeClassifier())])
    assert_equals_cross_validation(stack, *labelled(), "roc_auc")
    with pytest.raises(
        AttributeError, match=r"on 'ridge'.*only the methods \['decision_function', 'predict'\]"
    ):
        stack.leaderboard("neg_log_loss")


@pytest.mark.parametrize("scoring", ["f1_macro", "roc_auc", None])
def test_multilabel_scores_equal_cross_val_score(scoring):
    X, y = make_multilabel_classification(120, n_classes=3, random_state=0)

    def by_label(model, X, y):
        return -np.mean([log_loss(y[:, i], p) for i, p in enumerate(model.predict_proba(X))])

    knn = KNeighborsClassifier()
    stack = StackingClassifier([("knn", knn)], knn)
    assert_equals_cross_validation(stack, X, y, scoring, scoring or by_label)


def test_a_fold_that_lacks_a_class_still_has_a_log_loss():
    X, y = labelled(3)
    groups = np.where(y == "maybe", np.arange(150) % 2, np.arange(150) % 5)
    stack = StackingClassifier(CLASSIFIERS, cv=GroupKFold(5), n_jobs=1).fit(X, y, groups=groups)
    own = stack.oof_[np.arange(150), np.searchsorted(stack.classes_, y)]
    expected = np.mean([np.log(own[groups == group]).mean() for group in range(5)])
    assert stack.leaderboard().loc["nb", "score"] == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_single_precision_probabilities_are_scored_and_averaged_without_complaint():
    class Single(GaussianNB):
        def predict_proba(self, X):
            return super().predict_proba(X).astype(np.float32)

    X, y = labelled(3)
    stack = StackingClassifier([*CLASSIFIERS, ("single", Single())], "greedy", n_jobs=1)
    scores = stack.fit(X, y).leaderboard()["score"]
    assert scores["single"] == pytest.approx(scores["nb"])
    stack.set_params(nb="drop").fit(X, y)
    assert stack.predict_proba(X).sum(axis=1) == pytest.approx(1, abs=1e-12)


def test_weights_count_and_a_fold_with_none_does_not():
    X, y = make_regression(100, 4, noise=20, random_state=0)
    weight = np.r_[np.zeros(20), np.arange(1, 81)]
    stack = StackingRegressor(REGRESSORS[1:], "pool", n_jobs=1).fit(X, y, sample_weight=weight)
    tests = [test for _, test in KFold(5).split(X)][1:]
    losses = [mean_squared_error(y[t], stack.oof_[t], sample_weight=weight[t]) for t in tests]
    row = pickle.loads(pickle.dumps(stack)).leaderboard("neg_mean_squared_error").loc["ridge"]
    assert row["score"] == pytest.approx(-np.mean(losses))
    assert row["fit_seconds"] == pytest.approx(sum(fit.seconds for fit in stack.fits_))


def test_a_leaderboard_needs_a_fit_with_folds_and_one_scorer():
    stack = StackingClassifier(CLASSIFIERS, n_jobs=1)
    with pytest.raises(NotFittedError):
        stack.leaderboard()
    with pytest.raises(ValueError, match="one scorer"):
        stack.fit(*labelled()).leaderboard(["accuracy", "f1"])
    with pytest.raises(ValueError, match="a metric and not a scorer"):
        stack.leaderboard(f1_score)
    with pytest.raises(ValueError, match="no folds"):
        stack.set_params(cv="in-sample").fit(*labelled()).leaderboard()


def test_correlations_are_those_of_the_held_out_errors():
    X, y = make_regression(100, 4, noise=20, random_state=0)
    stack = StackingRegressor(REGRESSORS, cv=TimeSeriesSplit(4), n_jobs=1).fit(X, y)
    expected = np.corrcoef((stack.oof_ - y[:, None])[20:].T)
    assert stack.fitted_.error_correlation().to_numpy() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*treats the target as a number")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_models_of_every_kind_have_comparable_errors(n_classes):
    others = [("ridge", RidgeClassifier()), ("tree", DecisionTreeRegressor(random_state=0))]
    stack = StackingClassifier([*CLASSIFIERS, *others], n_jobs=1).fit(*labelled(n_classes))
    table = stack.fitted_.error_correlation()
    assert table.loc["ridge", "linear"] > 0.7
    assert (table > 0.1).all(axis=None)


def test_a_frozen_model_is_scored_by_the_numbers_that_it_knows_the_classes_by():
    X, words = labelled(3)
    y = np.array([1, 2, 7])[np.unique(words, return_inverse=True)[1]]
    models = [("frozen", FrozenEstimator(GaussianNB().fit(X, y)))]
    stack = StackingClassifier(models, stack_method="predict", cv=TimeSeriesSplit(2))
    assert_equals_cross_validation(stack, X, y, "accuracy")
    outer = evaluate(stack, X, y).scores["frozen"]
    assert outer.mean() == pytest.approx(stack.leaderboard()["score"].item())
