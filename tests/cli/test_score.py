import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from dstack import load, save
from tests.cli.conftest import QUICK, customers, dstack, refusal, scores, write


@pytest.fixture
def later(tmp_path):
    return write(customers(200, seed=1), tmp_path / "later.csv")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], lambda y, p: -metrics.log_loss(y, p)),
        (["--metric", "auc"], metrics.roc_auc_score),
        (["--metric", "accuracy"], lambda y, p: metrics.accuracy_score(y, p > 0.5)),
    ],
)
def test_the_stacks_score_is_scikit_learns_in_any_batches(
    model, later, monkeypatch, options, expected
):
    monkeypatch.setattr("dstack.cli.tables.table.BATCH_CELLS", 1500)
    frame = customers(200, seed=1)
    found = scores(model, later, *options)
    assert set(found) == {"linear", "stack"}
    truth = expected(frame["churn"] == "yes", load(model).predict_proba(frame)[:, 1])
    assert found["stack"] == pytest.approx(truth, rel=1e-5)


def test_the_models_own_metric_is_the_default_and_weights_count(regressor, tmp_path):
    frame = customers(200, seed=1).assign(w=np.arange(200) % 3)
    table, predicted = write(frame, tmp_path / "t.csv"), load(regressor).predictions(frame)
    assert "negative MAE on 200 rows" in dstack("score", regressor, table).stdout
    assert scores(regressor, table, "--weight", "w") == {
        name: pytest.approx(-np.average(abs(values - frame["income"]), weights=frame["w"]), 1e-5)
        for name, values in predicted.items()
    }


def test_the_positive_class_does_not_change_with_the_table(model, tmp_path):
    frame = customers(200, seed=1)
    rarer = customers()["churn"].value_counts().idxmin()
    frame = frame[(frame["churn"] == rarer) | (frame.index < 40)]
    table = write(frame, tmp_path / "t.csv")
    expected = metrics.f1_score(frame["churn"], load(model).predict(frame), pos_label=rarer)
    assert scores(model, table, "--metric", "f1")["stack"] == pytest.approx(expected, rel=1e-5)
    assert f"positive class is {rarer!r}" in dstack("score", model, table, "--metric", "f1").stdout


def test_a_messy_file_gets_the_score_of_the_clean_one(model, later, tmp_path):
    frame = customers(200, seed=1)
    frame = frame.assign(churn=frame["churn"].str.upper()).rename(columns=str.title)
    frame.loc[200] = ["Köln", 1.5, 1, ""]
    frame.to_csv(messy := tmp_path / "messy.csv", sep=";", decimal=",", index=False)
    result = dstack("score", model, messy)
    assert result.stdout == dstack("score", model, later).stdout
    assert "Left out 1 row with no target" in result.stderr


def test_a_column_at_half_its_scale_has_drifted_and_fresh_rows_have_not(regressor, later, tmp_path):
    assert "Warning" not in dstack("score", regressor, later).stderr
    frame = customers(200, seed=1)
    halved = write(frame.assign(visits=frame["visits"] / 2), tmp_path / "t.csv")
    said = dstack("score", regressor, halved).stderr
    assert said.count("Warning") == 1
    assert "'visits' has drifted: its values are about 0.49 times" in said


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.drop(columns="churn"), [], "no column 'churn'"),
        (lambda f: f.drop(columns="city"), [], "no column 'city'"),
        (lambda f: f.assign(churn=""), [], "nothing to score"),
        (lambda f: f.assign(churn=["no", "maybe"] * 30), [], "'maybe' in line 3"),
        (lambda f: f.assign(visits=["3+", *range(59)]), [], "'3+' in line 2"),
        (lambda f: f.assign(w=0), ["--weight", "w"], "is 0 in every row"),
        (lambda f: f, ["--metric", "rmse"], "a metric for regression"),
        (lambda f: f, ["--metric", "luck"], "not a valid --metric"),
    ],
)
def test_a_mistake_is_refused(model, tmp_path, change, options, message):
    table = write(change(customers()), tmp_path / "t.csv")
    assert message in refusal("score", model, table, *options)


def test_any_estimator_is_scored_against_the_column_that_is_no_input(later, tmp_path):
    frame = customers()[["visits", "churn"]]
    plain = LogisticRegression().fit(frame[["visits"]], frame["churn"])
    save(plain, saved := tmp_path / "m.dstack")
    expected = -metrics.log_loss(frame["churn"], plain.predict_proba(frame[["visits"]]))
    found = scores(saved, write(frame, tmp_path / "t.csv"))
    assert found == {"LogisticRegression": pytest.approx(expected, rel=1e-5)}
    assert "--target" in refusal("score", saved, later)


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (np.datetime64("2024-01-01") + np.arange(400), []),
        (1_700_000_000 + 3600 * np.arange(400), []),
        (np.arange(400) // 4, ["--time", "when"]),
    ],
)
def test_rows_that_are_only_later_get_no_warning(times, options, tmp_path):
    frame, out = customers(400).assign(when=times), tmp_path / "m.dstack"
    past, later = write(frame[:100], tmp_path / "a.csv"), write(frame[300:], tmp_path / "b.csv")
    dstack("fit", past, "--target", "income", "--out", out, *QUICK, *options)
    assert "when" in load(out).feature_names_in_
    assert "Warning" not in dstack("score", out, later).stderr
    assert "Warning" not in dstack("predict", out, later).stderr
