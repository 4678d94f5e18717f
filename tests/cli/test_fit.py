import functools
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_info, threadpool_limits

from dstack import AutoStackClassifier, load
from dstack.cli import training
from dstack.cli.tables import table as tables
from dstack.storage import read_manifest
from tests.cli.conftest import customers, dstack, predictions, scores, write

RELEASED_MODELS = (
    "lightgbm", "lightgbm-extra", "lightgbm-shallow", "extra-trees", "forest", "linear", "kernel",
)  # fmt: skip


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "dstack", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target COL" in done.stdout
    assert not [name for name in ("numpy", "pandas", "dask", "pyarrow") if name in done.stderr]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["churn", "price"])
def test_every_model_takes_every_type_of_column_with_missing_values_and_weights(
    fit, tmp_path, target
):
    frame, rng = customers(120), np.random.default_rng(1)
    words = ["late", "fine", "broken", "kind", "slow", "cheap", "great", "again"]
    frame = frame.assign(
        **{
            "since (UTC)": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(900, size=120), "D")
        },
        remark=[" ".join(rng.choice(words, 4)) for _ in range(120)],
    )
    truth = frame.pop("churn") if target == "churn" else np.exp(frame["income"] / 15_000)
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    frame = frame.assign(shop=np.arange(120) // 4, w=rng.integers(0, 4, 120), **{target: truth})
    options = [
        "--models",
        ",".join(RELEASED_MODELS),
        "--group",
        "shop",
        "--weight",
        "w",
        "--keep-rows",
    ]
    result = fit(frame, *options, target=target)

    manifest = read_manifest(fit.out)
    types = {column["name"]: column["type"] for column in manifest["columns"]}
    assert types.items() >= {"city": "category", "income": "number"}.items()
    assert types.items() >= {"since (UTC)": "date", "remark": "text"}.items()
    assert not {"shop", "w"} & set(types)
    assert {row["model"] for row in manifest["leaderboard"]} == set(RELEASED_MODELS)
    assert [
        x for x in result.stderr.splitlines() if "Warning" in x and "target away" not in x
    ] == []
    for rows in load(fit.out).fitted_.held_out.tests:
        assert set(np.bincount(rows // 4)) <= {0, 4}

    found = predictions(fit.out, tmp_path / "table.csv")["prediction"]
    if target == "churn":
        assert (found == truth).mean() > 0.65
    else:
        assert found.astype(float).corr(truth, method="spearman") > 0.6
    blank = frame.iloc[:1].assign(**dict.fromkeys(types, ""))
    assert predictions(fit.out, write(blank, tmp_path / "blank.csv"))["prediction"][0] != ""


def test_fit_and_show_tell_the_columns_the_task_the_leaderboard_and_the_verdict(fit):
    frame = customers()
    frame.loc[:2, "churn"] = ["", "NA", " "]
    frame.loc[3, "churn"] = frame.loc[3, "churn"].upper()
    printed = fit(frame, "--evaluate", "--folds", "3", "--models", "linear,kernel").stdout
    for text in (printed, dstack("show", fit.out).stdout):
        assert "classification of 'churn', from 57 rows" in text
        assert "Left out 3 rows with no target" in text
        assert text.index("category") < text.index("Leaderboard") < text.index("95% interval")
        assert "- The 3 folds are shuffled." in text
        held_out = re.findall(r"^(?:stack|best .*?) +(\S+)$", text, re.MULTILINE)
        assert [*map(float, held_out)] == pytest.approx(load(fit.out).cv_scores().tolist(), 1e-4)
    assert list(load(fit.out).classes_) == ["no", "yes"]


def test_a_messy_file_gives_the_same_model_as_the_clean_one(fit, tmp_path):
    frame = customers()
    fit(frame)
    clean = load(fit.out).predict_proba(frame)
    body = frame.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    path = tmp_path / "messy.csv"
    path.write_bytes(f"Kunden;;;\r\n{body};;;\r\nTotal;1.234,5;9;\r\n".encode("cp1252"))
    assert "row of totals" in fit(path, "--encoding", "cp1252").stderr
    np.testing.assert_array_equal(load(fit.out).predict_proba(frame), clean)


@pytest.mark.parametrize(("label", "share"), [("Total", 0.5), ("", 1)])
def test_a_row_of_totals_is_known_by_its_label_or_its_sum(fit, label, share):
    frame = customers()
    frame.loc[60] = [label, frame["income"].sum() * share, 1, ""]
    result = fit(frame, target="income")
    assert "line 62, which looks like a row of totals" in result.stderr
    assert "from 60 rows" in result.stdout


@pytest.mark.parametrize(
    ("label", "rows", "warned"),
    [("Total", 1, True), ("Köln Total", 3, True), ("Average", 9, False)],
)
def test_rows_that_sum_up_others_are_warned_of_and_a_common_label_is_not(fit, label, rows, warned):
    frame = customers()
    frame.loc[20 : 19 + rows, ["city", "churn"]] = [label, "" if warned else "no"]
    assert (f"{label!r} in line 22" in fit(frame, target="income").stderr) == warned


@pytest.mark.parametrize("pattern", ["about {}cm", "{}.50 per hour", "{}. Mär 2024"])
def test_amounts_and_dates_that_are_read_as_labels_are_warned_of(fit, pattern):
    frame = customers().assign(x=[pattern.format(n % 20) for n in range(60)])
    assert f"{pattern.format(0)!r} in line 2, and is read as labels" in fit(frame).stderr
    assert "Warning" not in fit(frame, "--category", "x").stderr


def test_one_job_is_one_thread(fit, monkeypatch):
    pools, solve = [], LogisticRegression.fit

    @functools.wraps(solve)
    def watched(*arguments, **keywords):
        pools.extend(threadpool_info())
        return solve(*arguments, **keywords)

    monkeypatch.setattr(LogisticRegression, "fit", watched)
    with threadpool_limits(2):
        fit(customers())
    assert {pool["num_threads"] for pool in pools} == {1}


def test_a_spreadsheets_day_numbers_are_warned_of(fit):
    days = np.arange(60) % 9 * 10
    frame = customers().assign(order_date=days + 25_000, joined=days + 45_000, pay=days + 25_001)
    warned = [line.split()[2] for line in fit(frame).stderr.splitlines() if "day numbers" in line]
    assert warned == ["'order_date'", "'joined'"]


def test_ids_and_leaks_are_warned_of_and_honest_columns_are_not(fit):
    frame = customers(200)
    frame = frame.assign(
        row=range(200), token=[f"c{n}x" for n in range(200)], same=1,
        refund=np.where(frame["churn"] == "yes", frame["visits"] + 1, 0),
    )  # fmt: skip
    said = fit(frame).stderr
    assert "'refund' may give the target away" in said
    assert [name for name in frame if repr(name) in said] == ["row", "token", "same", "refund"]
    fit(frame, "--drop", "row", "--drop", "Refund", "--category", "visits")
    columns = read_manifest(fit.out)["columns"]
    assert [(c["name"], c["type"]) for c in columns] == [
        ("city", "category"), ("income", "number"), ("visits", "category"),
    ]  # fmt: skip


def dated(order):
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(order, "D")
    return customers().assign(when=when.strftime("%d/%m/%Y"), day=order + 0.5)


def first_of_each_fold(path):
    held = load(path).fitted_.held_out
    return [held.y[rows].min() for rows in held.tests]


@pytest.mark.parametrize("more", [[], ["--drop", "when"]])
def test_with_time_the_folds_follow_the_dates_and_not_the_file(fit, more):
    frame = dated(np.random.default_rng(0).permutation(60))
    fit(frame, "--time", "WHEN", "--keep-rows", *more, target="day")
    assert first_of_each_fold(fit.out) == [20.5, 40.5]
    assert ("when" in load(fit.out).feature_names_in_) != bool(more)


def test_rows_in_date_order_get_folds_in_time_order_unless_that_is_turned_off(fit):
    assert "pass --no-time" in fit(dated(np.arange(60)), "--keep-rows", target="day").stderr
    assert first_of_each_fold(fit.out) == [20.5, 40.5]
    fit(dated(np.arange(60)), "--keep-rows", "--no-time", target="day")
    assert max(first_of_each_fold(fit.out)) < 10


def test_a_model_from_time_and_types_is_cloned_and_fitted_again(fit):
    frame = dated(np.random.default_rng(0).permutation(60))
    fit(frame, "--time", "when", "--type", "Visits=category", target="day")
    saved = load(fit.out)
    assert (saved.time, saved.types, saved.cv) == ("when", {"visits": "category"}, 2)
    with pytest.warns(UserWarning, match="Reading dates"):
        again = clone(saved).fit(frame.drop(columns="day"), frame["day"])
    np.testing.assert_allclose(again.predict(frame), saved.predict(frame), rtol=1e-4)
    assert b"dstack.cli" not in pickle.dumps(saved)


def test_a_model_from_a_dropped_time_is_cloned_and_takes_the_time_from_the_index(fit):
    frame = customers().assign(week=np.random.default_rng(0).permutation(60))
    fit(frame, "--time", "week", "--drop", "week")
    saved = load(fit.out)
    again = clone(saved).fit(frame.set_index("week").drop(columns="churn"), frame["churn"])
    np.testing.assert_allclose(again.predict_proba(frame), saved.predict_proba(frame), rtol=1e-4)


def test_with_time_the_rows_of_one_time_stay_on_one_side_of_a_fold(fit):
    months = np.repeat([1, 2, 3, 4], [14, 16, 4, 26])
    result = fit(customers().assign(month=months), "--time", "month", "--folds", "4", "--keep-rows")
    assert "2 folds in the order of 'month'" in result.stdout
    assert [set(months[rows]) for rows in load(fit.out).fitted_.held_out.tests] == [{2, 3}, {4}]


def test_the_notes_have_all_that_was_said_of_the_file_and_each_is_printed_once(fit, tmp_path):
    frame = pd.concat([customers().assign(same=1)] * 2)
    (path := tmp_path / "t.csv").write_text(f"Customers\n{frame.to_csv(index=False)}Total,9,,,\n")
    printed, notes = fit(path, "--evaluate").output, load(fit.out).notes_
    for said in ("as the header", "row of totals", "Left out 'same'", "repeat another row"):
        [note] = [note for note in notes if said in note]
        assert printed.count(note) == 1
        assert note in dstack("show", fit.out).stdout


@pytest.mark.slow
def test_a_large_table_knows_the_categories_of_every_partition(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 100)
    monkeypatch.setattr("dstack.auto.dask_sample.SAMPLE_CELLS", 100)
    shops = [f"shop {n // 2 % 50}" for n in range(300)]
    customers(300).assign(shop=shops).to_parquet(tmp_path / "t.parquet", row_group_size=100)
    fit(tmp_path / "t.parquet", "--category", "shop")
    assert set(read_manifest(fit.out)["columns"][-1]["categories"]) == set(shops)


@pytest.mark.slow
def test_a_table_gives_one_model_in_every_format(fit, tmp_path):
    rng = np.random.default_rng(0)
    frame = customers().assign(
        member=rng.choice([True, False], 60),
        share=rng.integers(1000, 9999, 60) / 1000,
        joined=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=60), "D"),
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_csv(tmp_path / "t.tsv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=1)
    frame.to_parquet(tmp_path / "t.parquet")
    files, answers = sorted(tmp_path.iterdir()), []
    for path in files:
        fit(path)
        answers += [predictions(fit.out, each, "--proba")["proba_yes"] for each in files]
    assert np.ptp(np.array(answers, float), axis=0).max() < 1e-6


@pytest.mark.parametrize(
    ("values", "options", "task"),
    [
        ([1, 2, 3], [], "classification"),
        ([1, 2, 3], ["--task", "regression"], "regression"),
        ([0.5, 1, 3], [], "regression"),
        (range(12), [], "regression"),
        (range(12), ["--task", "classification"], "classification"),
    ],
)
def test_the_task_follows_the_target(fit, values, options, task):
    frame = customers().assign(churn=np.resize(list(values), 60))
    assert f"Task: {task}" in fit(frame, *options).stdout


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.assign(churn="yes"), [], "single class"),
        (lambda f: f.iloc[:0], [], "no rows"),
        (lambda f: f.iloc[:5], [], "at least 10"),
        (lambda f: f.assign(churn=["no", "?"] * 30), [], "single class"),
        (lambda f: f.assign(churn=""), [], "has 0 rows"),
        (lambda f: f[["churn"]], [], "no column left"),
        (lambda f: f.assign(churn=["yse", *f["churn"][1:]]), [], "'yse' in line 2"),
        (lambda f: f.assign(churn=["inf", *range(59)]), [], "finite"),
        (lambda f: f.assign(visits=["3+", *range(59)]), [], "--category 'visits'"),
        (lambda f: f, ["--task", "regression"], "--task classification"),
        (lambda f: f, ["--weight", "income"], "0 or more"),
        (lambda f: f, ["--group", "city"], "3 groups"),
        (lambda f: f, ["--time", "city"], "a date or a number"),
        (lambda f: f.assign(t=1), ["--time", "t", "--drop", "t"], "too few distinct times"),
        (lambda f: f, ["--time", "visits", "--no-time"], "contradict each other"),
        (lambda f: f, ["--slim", "--keep-rows"], "Leave one out"),
        (lambda f: f, ["--type", "visits"], "not COL=TYPE"),
        (lambda f: f, ["--type", "visit=text"], "Did you mean 'visits'"),
        (lambda f: f, ["--type", "visits=text", "--category", "visits"], "two types"),
        (lambda f: f, ["--type", "churn=text"], "--task"),
        (lambda f: f, ["--type", "city=number"], "in line 2"),
        (lambda f: f.assign(churn=[f"1:{n:02}:35" for n in range(60)]), [], "holds durations"),
        (lambda f: f, ["--group", "churn"], "both name"),
        (lambda f: f, ["--models", "magic"], "Choose from"),
        (lambda f: f, ["--metric", "acu"], "Did you mean 'auc'"),
        (lambda f: f, ["--metric", "mae"], "--metric 'mae' is a metric for regression"),
        (lambda f: f.assign(churn=range(-9, 51)), ["--metric", "rmsle"], "not suit the target"),
        (lambda f: f, ["--report", "nowhere/r.html"], "no folder"),
        (lambda f: f, ["--report", "r.pdf"], "cannot write .pdf"),
        (lambda f: f, ["--out", "."], "is a folder"),
    ],
)
def test_a_mistake_is_refused_before_any_fit(fit, change, options, message):
    said = fit(change(customers()), *options, status=2).stderr
    assert message in said
    assert "Fitting" not in said
    assert not fit.out.exists()


@pytest.mark.parametrize("limit", ["MAX_CELLS", "MAX_TEXT_BYTES", "MAX_COLUMNS"])
def test_a_table_past_a_limit_is_refused(fit, monkeypatch, limit):
    monkeypatch.setattr(training if limit == "MAX_COLUMNS" else tables, limit, 3)
    assert "limit" in fit(customers(), status=2).stderr


def test_a_small_file_that_unpacks_past_the_limit_is_refused_unread(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 50_000)
    monkeypatch.setattr("dstack.cli.tables.text.TextTable.batches", None)
    pd.concat([customers()] * 100).to_csv(path := tmp_path / "t.csv.gz", index=False)
    assert path.stat().st_size < 5_000
    assert "over the limit" in fit(path, status=2).stderr


def test_a_parquet_column_of_lists_is_refused_unless_it_is_dropped(fit, tmp_path):
    customers().assign(tags=[[1]] * 60, churn=[-1, 1] * 30).to_parquet(tmp_path / "t.parquet")
    assert "'tags' holds list" in fit(tmp_path / "t.parquet", status=2).stderr
    fit(tmp_path / "t.parquet", "--drop", "tags")
    assert load(fit.out).classes_.tolist() == [-1, 1]


@pytest.mark.usefixtures("no_pictures")
def test_a_cache_spares_the_second_fit_and_the_report_says_so(fit, tmp_path):
    fit(customers(), "--cache", tmp_path / "cache")
    fit(customers(), "--cache", tmp_path / "cache", "--report", tmp_path / "r.html")
    assert {record.cached for record in load(fit.out).fits_} == {True}
    assert "Every fit came from the cache" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.slow
def test_a_cluster_gives_the_same_model_and_is_not_remembered(fit, cluster_address):
    fit(customers())
    local = load(fit.out)
    fit(customers(), "--scheduler", cluster_address)
    remote = load(fit.out)
    np.testing.assert_allclose(remote.predict_proba(customers()), local.predict_proba(customers()))
    assert not {r.worker for r in remote.fits_} & {r.worker for r in local.fits_}
    assert remote.scheduler is None


@pytest.mark.slow
def test_parquet_past_the_limit_is_fitted_out_of_core(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 100)
    frame, folder = customers(400).assign(shop=np.arange(400) % 50, w=2.0), tmp_path / "parts"
    folder.mkdir()
    gaps = frame.assign(churn=frame["churn"].mask(frame.index % 40 == 0, "NA"))
    for n in range(4):
        gaps.iloc[n * 100 : n * 100 + 100].to_parquet(folder / f"part.{n}.parquet")
    result = fit(
        folder, "--group", "shop", "--weight", "w", "--models", "linear,lightgbm", "--keep-rows"
    )
    assert "stay on disk" in result.stderr
    assert "'churn' has 'NA' in 10 rows; treated as missing" in result.stderr
    assert "Left out 10 rows" in result.stdout
    assert load(fit.out).oof_.shape == (390, 2)
    assert "rows learnt from" in result.stdout
    assert (predictions(fit.out, folder)["prediction"] == frame["churn"]).mean() > 0.7


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("more", [["--evaluate"], ["--drop", "when"]])
def test_large_parquet_takes_time_in_any_order_and_a_report(fit, tmp_path, monkeypatch, more):
    monkeypatch.setattr(tables, "MAX_CELLS", 100)
    days = np.random.default_rng(0).permutation(240)
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    frame = customers(240).assign(when=when, day=days + 0.5)
    frame.to_parquet(table := tmp_path / "t.parquet", row_group_size=120)
    options = ["--time", "when", "--folds", "3", "--keep-rows", *more]
    result = fit(table, *options, "--report", tmp_path / "r.html", target="day")
    assert "stay on disk" in result.stderr
    assert ("95% interval" in result.stdout) == ("--evaluate" in more)
    held = load(fit.out).fitted_.held_out
    assert [held.y[rows].min() for rows in held.tests] == [60.5, 120.5, 180.5]
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "worse by" in page and "The error over time" in page


def test_classes_that_are_dropped_or_merged_are_named_and_a_mark_can_be_a_class(fit):
    frame = customers(120).assign(churn=["NA", "o", "O", "ab"] * 30)
    frame.loc[3, "churn"] = "Ab"
    said = fit(frame).stderr
    assert "'churn' has 'NA' in 30 rows; treated as missing" in said
    assert "--not-missing 'NA'" in said
    assert "'ab', 'Ab' are read as one label" in said
    fit(frame, "--not-missing", "NA")
    assert list(load(fit.out).classes_) == ["NA", "O", "ab", "o"]


def test_a_mark_added_in_fit_is_missing_wherever_the_model_predicts(fit, tmp_path):
    frame = customers()
    gaps = frame.assign(visits=frame["visits"].mask(frame.index % 5 == 0))
    marked = gaps.fillna(-200)
    fit(gaps)
    expected = load(fit.out).predict_proba(gaps)
    fit(marked, "--missing", "-200")
    np.testing.assert_allclose(load(fit.out).predict_proba(marked), expected)
    found = predictions(fit.out, tmp_path / "table.csv", "--proba")
    np.testing.assert_allclose(found.iloc[:, 1:].astype(float), expected)


def test_fit_is_autostack_on_the_file(model):
    frame = customers()
    stack = AutoStackClassifier(models=["linear"], cv=2, n_jobs=1, random_state=0)
    stack.fit(frame.drop(columns="churn"), frame["churn"])
    np.testing.assert_allclose(load(model).predict_proba(frame), stack.predict_proba(frame))


def test_a_budget_reaches_the_stack(fit):
    fit(customers(), "--budget", "60", "--models", "linear,kernel")
    assert load(fit.out).budget == 60


@pytest.mark.slow
def test_a_metric_of_labels_names_the_positive_class_and_its_threshold_is_applied(fit, tmp_path):
    frame = customers(300)
    frame["churn"] = np.where((frame["churn"] == "yes") & (frame["visits"] < 4), "gone", "stays")
    printed = fit(frame, "--metric", "f1").stdout
    threshold = load(fit.out).threshold_
    assert threshold > 0.55
    for text in (printed, dstack("show", fit.out).stdout):
        assert "Leaderboard (f1 " in text
        assert "The positive class is 'gone', the rarer" in text
        assert f"The threshold is {threshold:.3g}" in text
    found = predictions(fit.out, tmp_path / "table.csv", "--proba")
    assert found["prediction"].eq("stays").equals(found["proba_stays"].astype(float) >= threshold)
    assert predictions(fit.out, tmp_path / "table.csv")["prediction"].equals(found["prediction"])


@pytest.mark.slow
def test_a_file_without_rows_is_smaller_and_serves_every_command(fit, tmp_path):
    table, sizes, said = write(customers(300), tmp_path / "t.csv"), [], []
    for options in (["--keep-rows"], [], ["--slim"]):
        fit(table, "--refit", *options, target="income")
        sizes.append(fit.out.stat().st_size)
        said.append(dstack("predict", fit.out, table, "--interval", "0.9").stdout)
        said.append(dstack("score", fit.out, table).stdout)
        assert "Leaderboard" in dstack("show", fit.out).stdout
        assert (load(fit.out).fitted_.held_out is None) != ("--keep-rows" in options)
    assert sizes == sorted(sizes, reverse=True)
    assert said[:2] == said[2:4] == said[4:]


def test_a_target_of_durations_is_predicted_and_scored_in_seconds_on_request(fit, tmp_path):
    frame = customers()
    fit(frame.assign(t=[f"1:0{n}:30" for n in frame["visits"]]), "--task=regression", target="t")
    found = predictions(fit.out, tmp_path / "table.csv")["prediction"].astype(float)
    np.testing.assert_allclose(found, 3630 + 60 * frame["visits"], atol=30)
    assert -30 < scores(fit.out, tmp_path / "table.csv")["stack"] < 0


def test_counts_get_no_negative_prediction(fit, tmp_path):
    frame = customers(200)
    frame["claims"] = ((frame["income"] - 25_000) / 1000).clip(0).round()
    fit(frame, target="claims")
    found = predictions(fit.out, tmp_path / "table.csv", "--interval", "0.9").astype(float)
    assert found.min().min() == 0


def test_times_of_day_with_dots_are_no_dates(fit):
    fit(customers().assign(time=[f"{n % 24:02}.00.00" for n in range(60)]))
    assert read_manifest(fit.out)["columns"][-1]["type"] != "date"


@pytest.mark.parametrize(
    ("written", "options", "later", "meant"),
    [
        (lambda n: f"{n + 1}.221,11", [], "1.234", "1234,00"),
        (lambda n: f"{n % 7 + 1}/{n % 11 + 1}/2024", ["--dates=mdy"], "02.11.2024", "2024-02-11"),
    ],
)
def test_a_later_file_is_read_as_the_training_table_was(
    fit, tmp_path, written, options, later, meant
):
    fit(customers().assign(income=0, x=[written(n) for n in np.arange(60) * 7 % 50]), *options)
    found = [
        predictions(
            fit.out, write(customers(1).assign(income=0, x=x), tmp_path / "t.csv"), "--proba"
        )
        for x in (later, meant)
    ]
    assert found[0].equals(found[1])
