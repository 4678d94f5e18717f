import json
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dstack import StackingRegressor, load, save
from dstack.cli.tables import output, text
from dstack.explanation import explain
from tests.cli.conftest import customers, dstack, predictions, refusal, scores, write
from tests.stored.test_stored import skip_unless_its_libraries_read


def test_predictions_are_those_of_the_loaded_model_on_the_plain_frame(model, tmp_path):
    frame, stack = customers(), load(model)
    found = predictions(model, write(frame, tmp_path / "t.csv"), "--proba")
    X = frame[stack.feature_names_in_]
    assert list(found) == ["prediction", "proba_no", "proba_yes"]
    assert found["prediction"].tolist() == stack.predict(X).tolist()
    np.testing.assert_allclose(found.iloc[:, 1:].astype(float), stack.predict_proba(X))


def test_order_case_spaces_and_format_do_not_change_a_prediction(model, tmp_path):
    frame = customers()
    expected = predictions(model, write(frame, tmp_path / "t.csv"), "--proba")
    messy = frame.assign(city=" " + frame["city"].str.upper(), extra="x").iloc[:, ::-1]
    messy = messy.rename(columns=lambda name: name.title() + " ")
    messy.to_csv(tmp_path / "messy.csv", sep=";", decimal=",", index=False)
    frame.astype({"city": "category"}).to_parquet(tmp_path / "t.parquet")
    for name in ("messy.csv", "t.parquet"):
        assert predictions(model, tmp_path / name, "--proba").equals(expected)


def test_a_missing_column_is_named(model, tmp_path):
    table = write(customers().rename(columns={"income": "incomes"}), tmp_path / "t.csv")
    message = refusal("predict", model, table)
    assert "no column 'income'" in message
    assert "Did you mean 'incomes'" in message


def test_text_in_a_late_batch_is_named_and_the_earlier_output_survives(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr("dstack.cli.tables.table.BATCH_CELLS", 400)
    frame = customers().astype({"visits": str})
    frame.loc[50, "visits"] = "many"
    out = tmp_path / "out.csv"
    out.write_text("yesterday's")
    message = refusal("predict", model, write(frame, tmp_path / "t.csv"), "--out", out)
    assert "'visits' has 'many' in line 52" in message
    assert out.read_text("utf-8") == "yesterday's"
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", "out.csv"}


def test_rows_stream_in_order_and_unseen_categories_are_counted(model, tmp_path, monkeypatch):
    frame = customers().assign(id=[f"{n:04}" for n in range(60)])
    frame.loc[[1, 30, 59], "city"] = "Oslo"
    table = write(frame, tmp_path / "t.csv")
    whole = predictions(model, table, "--keep", "id")
    monkeypatch.setattr("dstack.cli.tables.table.BATCH_CELLS", 400)
    events, inert = [], output._guarded
    batches = text.TextTable.batches

    def reading(table, names):
        for batch in batches(table, names):
            events.append("read")
            yield batch

    monkeypatch.setattr(text.TextTable, "batches", reading)
    monkeypatch.setattr(output, "_guarded", lambda c: events.append(c.name) or inert(c))
    result = dstack("predict", model, table, "--keep", "id", "--out", tmp_path / "out.csv")
    assert [e for e in events if e in ("read", "prediction")] == [
"read", "read", "prediction", "read", "prediction", "prediction"]  # fmt: skip
    assert "in 3 rows, such as 'Oslo'" in result.stderr
    assert pd.read_csv(tmp_path / "out.csv", dtype=str).equals(whole)
    assert whole["id"].tolist() == frame["id"].tolist()


def test_kept_text_is_as_typed_and_formulas_stay_text_in_csv(model, tmp_path):
    harmless = ["007", "NA", ' a, "b" ', "-1.50", "a\r=1+1", ""]
    formulas = ["=1+1", "@SUM(A1)", "-2+3", " +A1", "\t=1"]
    frame = customers(11).assign(**{"=note": harmless + formulas})
    frame.to_csv(table := tmp_path / "t.csv", index=False, lineterminator="\r\n")
    kept = predictions(model, table, "--keep", "=note")["'=note"]
    assert kept.tolist() == harmless + ["'" + formula for formula in formulas]
    dstack("predict", model, table, "--keep", "=note", "--out", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["=note"].tolist() == harmless + formulas


def test_kept_parquet_integers_are_not_rounded_by_a_gap(model, tmp_path):
    ids = pd.array([2**62 + 1, None, 3], dtype="Int64")
    customers(3).assign(id=ids).to_parquet(tmp_path / "t.parquet")
    kept = predictions(model, tmp_path / "t.parquet", "--keep", "id")["id"]
    assert kept.tolist() == [str(2**62 + 1), "", "3"]


def test_an_empty_column_and_a_row_of_units_are_warned_of(model, tmp_path):
    (tmp_path / "t.csv").write_text("city,income,visits\n,-,-\n,10,2\n")
    said = dstack("predict", model, tmp_path / "t.csv").stderr
    assert "can use in 'city'." in said
    assert "nothing to predict from in 1 row, the first in line 2" in said


def test_a_column_in_another_unit_is_warned_of(model, tmp_path):
    frame = customers()
    assert dstack("predict", model, write(frame, tmp_path / "t.csv")).stderr == ""
    cents = write(frame.assign(income=frame["income"] * 100), tmp_path / "t.csv")
    assert "Column 'income' ranged from" in dstack("predict", model, cents).stderr


def test_a_table_with_no_rows_gives_a_header_and_a_warning(model, tmp_path):
    result = dstack("predict", model, write(customers(0), tmp_path / "t.csv"))
    assert result.stdout == "prediction\n"
    assert "no rows" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "t.csv"], "would overwrite"),
        (["--out", "nowhere/out.csv"], "no folder"),
        (["--out", "out.xls"], "cannot write .xls"),
        (["--out", "out.json"], "cannot write .json"),
        (["--interval", "0.9"], "no intervals"),
        (["--interval", "90"], "0<x<1"),
        (["--keep", "prediction"], "clash"),
        (["--keep", "id"], "no column 'id'"),
    ],
)
def test_a_bad_option_is_refused(model, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write(customers().assign(prediction=1), "t.csv")
    assert message in refusal("predict", model, "t.csv", *options)


def test_a_model_saved_from_python_predicts_by_its_column_names(tmp_path):
    frame = customers()
    ridge = Ridge().fit(frame[["visits"]], frame["income"])
    save(ridge, tmp_path / "ridge.dstack")
    table = write(frame, tmp_path / "t.csv")
    found = predictions(tmp_path / "ridge.dstack", table)["prediction"].astype(float)
    np.testing.assert_allclose(found, ridge.predict(frame[["visits"]]))
    assert "Leave out --proba" in refusal("predict", tmp_path / "ridge.dstack", table, "--proba")


@pytest.mark.parametrize("options", [[], ["--proba"]])
def test_rows_that_a_model_from_python_refuses_are_a_mistake(tmp_path, options):
    frame = customers()
    save(LogisticRegression().fit(frame[["visits"]], frame["churn"]), tmp_path / "m.dstack")
    table = write(frame.assign(visits=frame["city"]), tmp_path / "t.csv")
    assert "cannot predict" in refusal("predict", tmp_path / "m.dstack", table, *options)


@pytest.mark.parametrize("cells", [400, 500_000])
@pytest.mark.parametrize("label", ["Total", ""])
def test_a_last_row_of_totals_is_answered_and_warned_of_but_not_scored(
    model, tmp_path, monkeypatch, label, cells
):
    monkeypatch.setattr("dstack.cli.tables.table.BATCH_CELLS", cells)
    frame = customers()
    frame.insert(0, "id", range(60))
    frame = frame.astype(object)
    frame.loc[60] = [label, "", 5 if label else frame["income"].sum(), "", ""]
    result = dstack("predict", model, write(frame, tmp_path / "t.csv"))
    assert "Line 62 looks like a row of totals" in result.stderr
    assert len(result.stdout.splitlines()) == 1 + 61
    assert "Left out line 62" in dstack("score", model, tmp_path / "t.csv").stderr


@pytest.mark.parametrize("seed", range(12))
def test_each_row_of_any_table_gets_its_own_prediction_in_order(model, tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("dstack.cli.tables.table.BATCH_CELLS", int(rng.choice([200, 500_000])))
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", int(rng.choice([30, 1 << 20])))
    X = customers(int(rng.integers(14, 40)), seed).drop(columns="churn")
    X["income"] *= rng.choice([1, 1e-15])
    X = X.mask(rng.random(X.shape) < 0.1)
    X.loc[rng.random(len(X)) < 0.2] = np.nan
    X.loc[len(X)] = [rng.choice(["Total", "Köln"]), X["income"].sum(), 1]
    path = tmp_path / ["t.csv", "t.xlsx", "t.parquet"][seed % 3]
    if path.suffix == ".csv":
        lines = [line + rng.choice(["", "", "\n"]) for line in X.to_csv(index=False).splitlines()]
        path.write_text("\n".join(["Customers, 2024", *lines, ",,", ",,", ""]))
    elif path.suffix == ".xlsx":
        X.to_excel(path, startrow=2, index=False)
    else:
        X.to_parquet(path, row_group_size=9)
    found = predictions(model, path, "--proba")["proba_yes"].astype(float)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(found, load(model).predict_proba(X)[:, 1])


def test_a_label_of_totals_among_numbers_does_not_stop_the_other_rows(model, tmp_path):
    frame = customers().astype(object)
    frame.loc[60] = ["", 5, "Total", ""]
    assert len(predictions(model, write(frame, tmp_path / "t.csv"))) == 61


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_a_class_that_looks_like_a_formula_is_read_back(fit, tmp_path, name):
    fit(customers().replace({"yes": "+ve", "no": "-ve"}))
    keep = [part for name in ("city", "income", "visits") for part in ("--keep", name)]
    dstack("predict", fit.out, tmp_path / "table.csv", *keep, "--out", out := tmp_path / name)
    options = ["--target", "prediction", "--metric", "accuracy"]
    assert scores(fit.out, out, *options)["stack"] == 1
    fit(out, target="prediction")
    assert load(fit.out).classes_.tolist() == ["+ve", "-ve"]


def test_a_sheet_gets_typed_cells_and_no_more_rows_than_it_holds(model, tmp_path, monkeypatch):
    when = pd.Timestamp("2024-02-01 09:30")
    kept = {"id": 2**62 + 1, "n": 7, "when": when, "zoned": when.tz_localize("UTC"), "code": "007"}
    customers(3).assign(**kept).to_parquet(table := tmp_path / "t.parquet")
    options = [*(f"--keep={name}" for name in kept), "--proba", "--out", tmp_path / "out.xlsx"]
    dstack("predict", model, table, *options)
    row = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1]
    assert row[:5] == (str(2**62 + 1), 7, when, "2024-02-01 09:30:00+00:00", "007")
    assert row[-1] == pytest.approx(load(model).predict_proba(customers(3))[0, 1])
    monkeypatch.setattr("dstack.cli.tables.workbook.MAX_ROWS", 2)
    monkeypatch.setattr("dstack.cli.inputs.Inputs.ask", None)  # No row may be predicted first.
    assert "at most 2 rows" in refusal("predict", model, table, *options)
    text = write(customers(3), tmp_path / "t.csv")
    assert "at most 2 rows" in refusal("predict", model, text, *options[-2:])


@pytest.mark.parametrize("source", ["parts", "parts/*.parquet", "parts/**/*"])
def test_no_output_replaces_or_joins_the_parts_that_are_read(model, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    customers().to_parquet("parts/a.parquet")
    Path("link.parquet").symlink_to("parts/a.parquet")
    for out in ("parts/a.parquet", "link.parquet"):
        assert "would overwrite" in refusal("predict", model, source, "--out", out)
    assert "become a part" in refusal("predict", model, source, "--out", "parts/b.parquet")
    assert "would overwrite" in refusal("fit", source, "--target=churn", "--out=parts/a.parquet")
    assert pd.read_parquet("parts").equals(customers())
    dstack("predict", model, source, "--out", "parts/b.csv")


def test_a_model_keeps_its_types_in_python_and_when_it_is_saved_again(model, tmp_path):
    frame = customers()
    shouted = frame.assign(city=frame["city"].str.upper())
    expected = predictions(model, write(frame, tmp_path / "t.csv"), "--proba")
    save(load(model), tmp_path / "again.dstack")
    table = write(shouted, tmp_path / "upper.csv")
    assert predictions(tmp_path / "again.dstack", table, "--proba").equals(expected)
    np.testing.assert_allclose(
        load(model).predict_proba(shouted), expected.iloc[:, 1:].astype(float)
    )


def test_a_plain_estimator_gets_booleans_and_its_text_as_it_is_spelled(tmp_path):
    X = pd.DataFrame({"on": [True, False] * 4, "code": ["a  b", "a  b", "1.0", "1.0"] * 2})
    y = X["on"] * 100 + (X["code"] == "1.0")
    model = make_pipeline(OneHotEncoder(), LinearRegression()).fit(X, y)
    save(model, tmp_path / "m.dstack")
    found = predictions(tmp_path / "m.dstack", write(X, tmp_path / "t.csv"))["prediction"]
    np.testing.assert_allclose(found.astype(float), y, atol=1e-9)


def test_a_stack_from_python_gets_its_own_dtypes_from_a_file_and_from_json(tmp_path):
    X = pd.DataFrame({
        "on": [True, False] * 12,
        "code": ["a  b", "a  b", "1.0", "1.0"] * 6,
        "floor": pd.Categorical([3] * 12 + [1] * 12),
    })  # fmt: skip
    y = X["on"] * 100 + (X["code"] == "1.0") + (X["floor"] == 3) * 10
    kinds = (["bool"], ["object", "string"], ["category"])
    by_dtype = [(OneHotEncoder(), make_column_selector(dtype_exclude=k)) for k in kinds]
    model = make_pipeline(make_column_transformer(*by_dtype), LinearRegression())
    stack = StackingRegressor([("m", model)], "pool", cv=KFold(2, shuffle=True, random_state=0))
    save(stack.set_params(n_jobs=1).fit(X, y), tmp_path / "m.dstack")
    for table in (write(X, tmp_path / "t.csv"), tmp_path / "t.parquet"):
        X.to_parquet(tmp_path / "t.parquet")
        found = predictions(tmp_path / "m.dstack", table)["prediction"]
        np.testing.assert_allclose(found.astype(float), y, atol=1e-6)
    row = pd.DataFrame(json.loads(X.iloc[[2]].to_json(orient="records")))
    assert stack.predict(row) == pytest.approx([111])


@pytest.mark.filterwarnings("ignore:.*other library versions")
def test_a_released_file_keeps_its_types_when_it_is_saved_again(tmp_path):
    released = Path(__file__).parent.parent / "stored" / "0.1.0" / "command.dstack"
    skip_unless_its_libraries_read(released)
    frame = pd.read_csv(released.with_suffix(".csv"))
    frame["side"] = frame["side"].str.upper()
    expected = pd.read_csv(released.with_name("command-answers.csv")).iloc[:, 1:]
    save(load(released), again := tmp_path / "again.dstack")
    found = predictions(again, write(frame, tmp_path / "t.csv"), "--proba")
    np.testing.assert_allclose(found.iloc[:, 1:].astype(float), expected)
    np.testing.assert_allclose(load(again).predict_proba(frame), expected)
    assert "classification of 'y'" in dstack("show", again).stdout
    assert "drift is not checked" in dstack("score", again, tmp_path / "t.csv").stderr


@pytest.mark.slow
def test_intervals_are_those_of_the_loaded_model(regressor, tmp_path):
    frame = customers(seed=1)
    found = predictions(regressor, write(frame, tmp_path / "t.csv"), "--interval", "0.8")
    assert list(found) == ["prediction", "low", "high"]
    expected = load(regressor).predict_interval(frame, 0.8)
    np.testing.assert_allclose(found[["low", "high"]].astype(float), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "name"), [("churn", "out.csv"), ("income", "out.parquet")])
def test_reasons_are_the_largest_shares_of_the_answer_with_the_files_own_values(
    fit, tmp_path, target, name
):
    fit(customers(200).assign(same=1), "--slim", target=target)
    frame = customers(6, seed=1).rename(columns=str.upper)
    frame.loc[0, "VISITS"] = np.nan
    table, out = write(frame, tmp_path / "t.csv"), tmp_path / name
    dstack("predict", fit.out, table, "--reasons", "9", "--keep", "CITY", "--out", out)
    found = pd.read_csv(out, dtype=str) if target == "churn" else pd.read_parquet(out)
    assert list(found)[:5] == ["CITY", "prediction", "reason_1", "reason_1_value", "reason_1_share"]
    assert list(found)[-1] == "reason_3_share"
    stack, typed = load(fit.out), pd.read_csv(table, dtype=str).fillna("")
    expected = explain(stack, frame)
    for i, row in found.fillna("").iterrows():
        shares = expected.values[i]
        shares = shares[:, int(row["prediction"] == "yes")] if target == "churn" else shares
        shares = pd.Series(shares, expected.feature_names).sort_values(key=abs, ascending=False)
        for n, (column, share) in enumerate(shares[:3].items(), 1):
            assert row[f"reason_{n}"] == column
            assert row[f"reason_{n}_value"] == typed[column.upper()][i]
            assert float(row[f"reason_{n}_share"]) == pytest.approx(share)
