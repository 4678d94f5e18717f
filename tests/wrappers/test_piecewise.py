import dask.array as da
import numpy as np
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from dstack import Blockwise, Incremental, Subsample
from tests.partitioned.support import NUMBERS, Recall, divided, one_core, table  # noqa: F401

FRAME = table()
X, y = FRAME[NUMBERS], FRAME["label"]
MIXED = FRAME.sample(frac=1, random_state=0)
# Weights that are as good as repeated rows cannot be promised of a sample, or of SGD.
WEIGHTS = {f"check_sample_weight_equivalence_on_{kind}_data": "" for kind in ("dense", "sparse")}
pytestmark = pytest.mark.usefixtures("one_core")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrapper",
    [Blockwise(GaussianNB()), Subsample(Ridge(), 150), Incremental(GaussianNB())],
    ids=repr,
)
def test_scikit_learns_estimator_checks_pass(wrapper):
    results = check_estimator(wrapper, expected_failed_checks=WEIGHTS, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize(
    "wrap", [Blockwise, lambda model: Subsample(model, 1.0), lambda model: Subsample(model, 9999)]
)
def test_with_all_the_rows_in_memory_a_wrapper_is_its_model(wrap):
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight={"no": 5}))
    wrapped = wrap(model).fit(X, y, FRAME["weight"])
    alone = clone(model).fit(X, y, logisticregression__sample_weight=FRAME["weight"])
    np.testing.assert_allclose(wrapped.predict_proba(X), alone.predict_proba(X))
    np.testing.assert_array_equal(wrapped.predict(X), alone.predict(X))


def test_blockwise_is_the_mean_of_a_copy_per_partition_weighed_by_rows():
    lazy = divided(FRAME)
    model = Blockwise(Ridge()).fit(lazy[NUMBERS], lazy["value"])
    blocks = [FRAME.iloc[a:b] for a, b in [(0, 70), (70, 150), (150, 290), (290, 360)]]
    each = [Ridge().fit(block[NUMBERS], block["value"]).predict(X) for block in blocks]
    expected = np.average(each, axis=0, weights=[70, 80, 140, 70])
    np.testing.assert_allclose(model.predict(lazy[NUMBERS]).compute(), expected)


@pytest.mark.parametrize("model", [GaussianNB(), LinearSVC()], ids=repr)
def test_blockwise_whose_partitions_mostly_have_one_class_warns_and_knows_every_class(model):
    labels = np.where(FRAME["row"].isin([0, 1]), FRAME["row"].map({0: "maybe", 1: "yes"}), "no")
    lazy = divided(FRAME.assign(label=labels), range(0, 361, 60))
    with pytest.warns(UserWarning, match="only one class"):
        fitted = Blockwise(model).fit(lazy[NUMBERS], lazy["label"])
    scores = getattr(fitted, "predict_proba", None) or fitted.decision_function
    assert fitted.classes_.tolist() == ["maybe", "no", "yes"]
    assert scores(X).shape == (360, 3)
    np.testing.assert_array_equal(fitted.predict(X), fitted.classes_[scores(X).argmax(axis=1)])


def test_incremental_over_partitions_that_lack_classes_equals_one_fit():
    lazy = divided(FRAME.sort_values("label"))
    model = Incremental(GaussianNB(var_smoothing=0)).fit(lazy[NUMBERS], lazy["label"])
    expected = GaussianNB(var_smoothing=0).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert model.score(lazy[NUMBERS], lazy["label"]) == expected.score(X, y)


def test_incremental_shuffles_the_partitions_by_its_seed_anew_for_each_pass():
    lazy = divided(MIXED, range(0, 361, 40))

    def order(seed):
        model = Incremental(Recall(), 2, seed).fit(lazy, lazy["value"])
        return [batch[0] for batch in model.estimator_.batches_]

    first = order(0)
    assert sorted(first[:9]) == sorted(first[9:]) == sorted(MIXED["row"].iloc[::40])
    assert first[:9] != first[9:]
    assert first == order(0) != order(1)


def test_incremental_fits_leading_steps_on_a_sample_from_all_the_partitions(monkeypatch):
    monkeypatch.setattr("dstack.wrappers.incremental.STEP_SAMPLE_ROWS", 90)
    rows = da.arange(900.0, chunks=100)
    model = Incremental(make_pipeline(StandardScaler(), SGDRegressor()), random_state=0)
    scaler = model.fit(rows[:, None], rows).estimator_[0]
    assert scaler.n_samples_seen_ == 90
    assert scaler.mean_[0] == pytest.approx(450, abs=15)


def test_a_subsample_has_its_size_every_class_and_follows_its_seed():
    labels = np.where(FRAME["row"] == 200, "rare", y)
    lazy = divided(FRAME)[NUMBERS]
    a, b, c = (Subsample(GaussianNB(), 0.1, seed).fit(lazy, labels) for seed in (0, 0, 1))
    assert a.n_samples_ == 36
    assert a.classes_.tolist() == ["maybe", "no", "rare", "yes"]
    np.testing.assert_array_equal(a.estimator_.theta_, b.estimator_.theta_)
    assert not np.array_equal(a.estimator_.theta_, c.estimator_.theta_)


@pytest.mark.parametrize(
    ("wrapper", "error", "message"),
    [
        (Incremental(LogisticRegression()), TypeError, "partial_fit.*Blockwise or Subsample"),
        (Incremental(SGDClassifier(), 0), ValueError, "max_iter"),
        (Blockwise(GaussianNB(), 0), ValueError, "max_estimators"),
        *((Subsample(GaussianNB(), size), ValueError, "max_samples") for size in (0, 1.5, "a")),
    ],
)
def test_bad_parameters_are_refused(wrapper, error, message):
    with pytest.raises(error, match=message):
        wrapper.fit(X, y)


@pytest.mark.parametrize("wanted", [True, False])
def test_incremental_gives_weights_to_a_model_unless_it_has_refused_them(wanted):
    X, y, weights = np.arange(8.0)[:, None], np.arange(8) % 2, np.arange(1.0, 9)
    with config_context(enable_metadata_routing=True):
        model = Incremental(GaussianNB().set_partial_fit_request(sample_weight=wanted))
        model.fit(X, y, weights)
    expected = GaussianNB().fit(X, y, weights if wanted else None)
    np.testing.assert_allclose(model.estimator_.theta_, expected.theta_)


@pytest.mark.parametrize("rows", [30, 10])
def test_max_estimators_bounds_blockwise_however_many_the_partitions(rows):
    lazy = divided(MIXED, range(0, 361, rows))
    model = Blockwise(Recall(), max_estimators=3).fit(lazy, lazy["value"])
    assert [each.batches_[0][0] for each in model.estimators_] == list(MIXED["row"].iloc[60::120])


def test_a_bounded_blockwise_warns_of_a_class_that_it_never_sees():
    lazy = divided(FRAME.assign(label=np.where(FRAME["row"] == 0, "first", y)))
    with pytest.warns(UserWarning, match="Raise max_estimators"):
        Blockwise(GaussianNB(), max_estimators=1).fit(lazy[NUMBERS], lazy["label"])
