"""shortcuts="race": what is retired, what is kept, and what the user sees of it."""

import os
import pickle

import dask.array as da
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import KFold, LeaveOneOut, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dstack import Blockwise, StackingClassifier, StackingRegressor, evaluate
from dstack.stacking.fit.usefulness import choose_rows, useful_models
from tests.cluster_support import wait_until
from tests.faulty_models import Faulty, begun, hold

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 4))
y = 3 * X[:, 0] + X[:, 1] + rng.normal(size=len(X))


def seeing(columns, model=None):
    step = make_column_transformer(("passthrough", columns))
    return make_pipeline(step, Ridge() if model is None else model)


MODELS = [
    ("strong", seeing([0])),
    ("twin", seeing([0])),
    ("weak", seeing([1])),
    ("noise", seeing([2, 3], DecisionTreeRegressor(max_depth=3, random_state=0))),
    ("constant", DummyRegressor()),
]
KEPT = ["strong", "weak"]


def race(models=MODELS, final=None, **options):
    return StackingRegressor(models, final, **{"shortcuts": "race", "n_jobs": 1} | options)


def kept(stack):
    return [name for name, model in stack.named_estimators_.items() if model != "drop"]


@pytest.fixture(scope="module")
def raced():
    return race().fit(X, y)


def test_a_weak_model_that_errs_differently_stays_and_one_of_two_twins(raced):
    assert kept(raced) == KEPT
    assert raced.shortcuts_ == dict.fromkeys(
        ["twin", "noise", "constant"], "retired after 1 of 5 folds"
    )
    assert [fit.fold for fit in raced.fits_ if fit.model == "twin"] == [0]
    assert len(raced.fits_) == 2 * 6 + 3
    assert not raced.errors_


def test_a_retired_model_is_like_drop(raced):
    plain = race(shortcuts=False).set_params(**dict.fromkeys(raced.shortcuts_, "drop")).fit(X, y)
    assert_allclose(raced.oof_, plain.oof_)
    assert_allclose(pickle.loads(pickle.dumps(raced)).predict(X), plain.predict(X))
    assert list(raced.get_feature_names_out()) == list(plain.get_feature_names_out())
    assert plain.shortcuts_ == {}


def test_the_leaderboard_marks_retired_models_and_scores_their_folds_so_far(raced):
    board = raced.leaderboard("r2")
    assert list(board.index[~board["retired"]]) == list(board.index[:2]) == KEPT
    assert board["folds"].tolist() == [5, 5, 1, 1, 1]
    first = clone(MODELS[1][1]).fit(X[300:], y[300:]).score(X[:300], y[:300])
    assert board.at["twin", "score"] == pytest.approx(first)


def test_the_progress_bar_counts_retired_models(capsys):
    race(verbose=1).fit(X, y)
    assert "15/15 fits, 3 retired 100%" in capsys.readouterr().err


def test_one_answer_on_every_scheduler(where, raced):
    stack = race(**where).fit(X, y)
    assert stack.shortcuts_ == raced.shortcuts_
    assert [fit[:2] for fit in stack.fits_] == [fit[:2] for fit in raced.fits_]
    assert_allclose(stack.predict(X), raced.predict(X))


@pytest.mark.slow
def test_the_same_answer_with_a_worker_killed(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    models = [*MODELS, ("held", seeing([0, 3], Faulty(folder=tmp_path)))]
    calm, gate = race(models).fit(X, y), hold(tmp_path)
    with ThreadPoolExecutor() as pool:
        fitted = pool.submit(race(models, scheduler="processes", n_jobs=2).fit, X, y)
        try:
            psutil.Process(wait_until(lambda: set(begun(tmp_path)) - {os.getpid()}).pop()).kill()
        finally:
            gate.unlink()
        assert fitted.result().shortcuts_ == calm.shortcuts_
    assert_allclose(fitted.result().predict(X), calm.predict(X))


def test_with_memory_turning_shortcuts_off_fits_only_what_was_skipped(tmp_path):
    stack = race(memory=tmp_path, random_state=0).fit(X, y)
    done = {fit[:2] for fit in stack.fits_}
    stack.set_params(shortcuts=False).fit(X, y)
    assert {fit[:2] for fit in stack.fits_ if fit.cached} == done


@pytest.mark.parametrize("final", ["pool", "greedy"])
def test_a_model_with_no_weight_is_not_refitted(final):
    models = [("line", Ridge()), ("backwards", Backwards())]
    stack = race(models, final).fit(X[:30], y[:30])
    assert stack.shortcuts_ == {"backwards": "retired with no weight"}
    assert [fit.fold for fit in stack.fits_ if fit.model == "backwards"] == [0, 1, 2, 3, 4]
    assert list(stack.weights_) == ["line"]


def test_a_model_that_level_2_would_subtract_stays():
    models = [("weak", seeing([1])), ("backwards", Backwards()), ("constant", DummyRegressor())]
    assert "backwards" in kept(race(models).fit(X, y))
    assert kept(race(models, "pool").fit(X, y)) == ["weak"]


def test_with_many_rows_a_round_gives_up_less():
    """The second model lowers the error by 0.6%, which 20,000 held-out rows show clearly."""
    rng = np.random.default_rng(3)
    rows = rng.normal(size=(100_000, 2)) * [1, 0.11]
    target = rows.sum(axis=1) + rng.normal(size=len(rows))
    assert race([("a", Column(0)), ("b", Column(1))]).fit(rows, target).shortcuts_ == {}


def test_a_forest_that_is_out_of_bag_costs_nothing_more_and_stays():
    from sklearn.ensemble import BaggingRegressor

    models = [*MODELS, ("bag", seeing([3], BaggingRegressor(Ridge(), 12, max_samples=9)))]
    assert race(models, shortcuts=True).fit(X, y).shortcuts_["bag"] == "out of bag"


class Backwards(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return -3 * X[:, 0] - X[:, 1]


@pytest.mark.parametrize("shortcuts", ["fast", ["race", "OOB"], ("oob", None), 3])
def test_an_unknown_shortcut_is_refused_before_any_fit(shortcuts, tmp_path):
    with pytest.raises(ValueError, match="shortcuts"):
        race([("m", Faulty(folder=tmp_path))], shortcuts=shortcuts).fit(X, y)
    assert not begun(tmp_path)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_margins_labels_and_values_race_together(n_classes):
    labels = np.array(list("abc"))[
        np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    ]
    models = [
        ("strong", seeing([0], LogisticRegression())),
        ("margins", seeing([1], RidgeClassifier())),
        ("noise", seeing([2], GaussianNB())),
        ("constant", DummyClassifier()),
    ]
    final = DecisionTreeClassifier(max_depth=3, random_state=0)
    stack = StackingClassifier(models, final, shortcuts=True, n_jobs=1, passthrough=True)
    assert kept(stack.fit(X, labels)) == ["strong", "margins"]
    assert kept(stack.set_params(stack_method="predict").fit(X, labels)) == ["strong", "margins"]


def test_several_targets_race_and_dask_input_races():
    both = np.column_stack([3 * X[:, 0], X[:, 1]]) + rng.normal(size=(len(X), 2))
    assert kept(race().fit(X, both)) == KEPT
    lazy = da.from_array(X, chunks=(500, 4))
    assert kept(race().fit(lazy, y)) == KEPT
    assert (
        kept(race([(n, Blockwise(m)) for n, m in MODELS], max_meta_rows=1200).fit(lazy, y)) == KEPT
    )


def test_rows_count_by_their_weights():
    even = np.arange(len(X)) % 2 == 0
    target = np.where(even, 3 * X[:, 2], 3 * X[:, 0]) + X[:, 3]
    models = [("odd", seeing([0])), ("even", seeing([2]))]
    stack = race(models, "pool")
    assert kept(stack.fit(X, target)) == ["odd", "even"]
    assert kept(stack.fit(X, target, sample_weight=even * 1.0)) == ["even"]
    assert kept(stack.fit(X, target, sample_weight=~even * 1.0)) == ["odd"]


def test_in_time_order_the_latest_fold_goes_first():
    stack = race(cv=TimeSeriesSplit(4)).fit(X, y)
    assert [fit.fold for fit in stack.fits_ if fit.model == "constant"] == [3]


def test_many_folds_make_five_rounds():
    stack = race(MODELS[2::2], cv=KFold(20)).fit(X, y)
    assert stack.shortcuts_ == {"constant": "retired after 4 of 20 folds"}
    assert race(MODELS[2::2], cv=LeaveOneOut()).fit(X[:20], y[:20]).shortcuts_ == {}


def test_nothing_is_retired_on_few_rows_few_groups_or_few_rows_of_a_class():
    assert race().fit(X[:35], y[:35]).shortcuts_ == {}
    assert race().fit(X, y, groups=np.arange(len(X)) % 8).shortcuts_ == {}
    rare = (np.argsort(np.argsort(-y)) < 9).astype(int)
    models = [("line", LogisticRegression()), ("constant", DummyClassifier())]
    assert StackingClassifier(models, shortcuts=True, n_jobs=1).fit(X, rare).shortcuts_ == {}


def test_rows_of_one_group_are_not_taken_for_separate_evidence():
    """Copies of rows add no knowledge, so as groups they must leave as many models in doubt."""
    rng, counts = np.random.default_rng(1), []
    for _ in range(8):
        truth = rng.normal(size=60)
        columns = [(truth + rng.normal(size=60) + truth[::-1])[:, None] for _ in range(2)]
        columns += [rng.normal(size=(60, 1)) for _ in range(6)]
        copies, alone = np.tile(np.arange(60), 20), np.arange(1200)
        arguments = [c[copies] for c in columns], ["value"] * 8, truth[copies], None, np.ones(1200)
        counts.append(
            [useful_models(*arguments, units, tolerance=0.005).sum() for units in (copies, alone)]
        )
    as_groups, as_rows = np.sum(counts, axis=0)
    assert as_groups > as_rows


def test_the_rules_sample_keeps_a_rare_class_and_its_share():
    labels = (np.arange(400_000) % 2000 == 0).astype(int)
    rows, weight = choose_rows(labels, np.arange(2), np.ones(len(labels)), n_models=50)
    assert labels[rows].sum() == 200
    assert len(rows) < 30_000
    assert np.average(labels[rows], weights=weight) == pytest.approx(labels.mean(), rel=0.05)


def test_the_race_goes_by_the_scorer():
    """One model is for the rare, huge values that decide squared error; one for the rest."""
    rng = np.random.default_rng(2)
    usual, spikes = rng.normal(size=10_000), (rng.random(10_000) < 0.02) * 1000.0
    target = usual + spikes * rng.uniform(0, 2, 10_000) + 0.1 * rng.normal(size=10_000)
    rows, models = np.column_stack([usual, spikes]), [("usual", Column(0)), ("spikes", Column(1))]
    by_absolute_error = race(models, cv=2, scoring="neg_mean_absolute_error").fit(rows, target)
    assert kept(by_absolute_error) == ["usual", "spikes"]
    assert kept(race(models, cv=2).fit(rows, target)) == ["spikes"]


class Column(RegressorMixin, BaseEstimator):
    def __init__(self, index):
        self.index = index

    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return X[:, self.index]


def test_evaluate_races_inside_each_outer_fold_and_scores_every_model():
    found = evaluate(race(final=LinearRegression()), X, y)
    plain = evaluate(race([MODELS[0], MODELS[2]], LinearRegression(), shortcuts=False), X, y)
    assert list(found.scores) == [*dict(MODELS), "stack"]
    assert_allclose(found.scores["stack"], plain.scores["stack"])


@pytest.mark.slow
def test_on_noise_evaluate_is_no_more_hopeful_with_shortcuts():
    from sklearn.ensemble import BaggingRegressor

    models = [(f"m{i}", seeing([i], DecisionTreeRegressor(max_depth=2))) for i in range(3)]
    models.append(("bag", BaggingRegressor(Ridge(), n_estimators=12)))
    scores, better = [], 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows, noise = rng.normal(size=(240, 3)), rng.normal(size=240)
        verdicts = [
            evaluate(
                race(models, "pool", cv=3, shortcuts=each, random_state=seed),
                rows,
                noise,
                scoring="r2",
            )
            for each in (True, False)
        ]
        scores.append([each.scores["stack"].mean() for each in verdicts])
        better += verdicts[0].interval[0] > 0 >= verdicts[1].interval[0]
    with_shortcuts, without = np.mean(scores, axis=0)
    assert with_shortcuts < 0
    assert with_shortcuts < without + 0.01
    assert better <= 1
