import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix, mean_absolute_error

from dstack import load
from dstack.cli import quality
from dstack.cli.report.page import write_fit_report
from dstack.cli.show import leaderboard_table
from dstack.storage import read_manifest
from tests.cli.conftest import customers, dstack, write

MARKUP = "<b id=x>&amp;</b>"
# The page allows no script, so a second page looks at it through a frame.
PROBE = """<iframe src="report.html" width="400" height="600" onload="
  const page = this.contentDocument;
  document.body.textContent = 'FOUND' + encodeURIComponent(JSON.stringify({
    headings: [...page.querySelectorAll('h1, h2')].map(h => h.textContent),
    cells: [...page.querySelectorAll('td')].map(cell => cell.textContent),
    pictures: [...page.images].map(image => image.naturalWidth),
    sources: [...page.querySelectorAll('[src], [href]')].map(e => (e.src || e.href).slice(0, 5)),
    weights: [...page.querySelectorAll('#models meter')].map(meter => meter.value),
    injected: page.querySelectorAll('#x').length,
    verdict: page.querySelector('#verdict').textContent,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }))"></iframe>"""


@pytest.mark.slow
def test_a_browser_shows_the_whole_report_and_the_users_text_as_text(fit, tmp_path):
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs chromium")
    frame = customers().replace({"Köln": MARKUP, "yes": MARKUP})
    frame[f"same{MARKUP}"] = 1  # for a note
    frame = frame.rename(columns={"churn": f"y{MARKUP}", "income": MARKUP})
    options = ["--models", "linear,kernel", "--folds", "3", "--evaluate"]
    fit(frame, *options, "--report", tmp_path / "report.html", target=f"y{MARKUP}")
    (tmp_path / "probe.html").write_text(PROBE)
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        chromium, "--headless", *as_root, "--disable-gpu", "--allow-file-access-from-files",
        "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", (tmp_path / "probe.html").as_uri(),
    ]  # fmt: skip
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page = json.loads(unquote(re.search(r"FOUND(%7B[^<\s]*)", dom)[1]))

    assert page["headings"] == [
        f"Predicting y{MARKUP}", "How good is it?", "Notes", "Where is it right, and where wrong?",
        "Which columns matter?", "The data", "For the data scientist",
    ]  # fmt: skip
    assert {MARKUP, "linear", "kernel"} <= set(page["cells"])
    assert len(page["weights"]) == 2
    assert page["injected"] == 0
    assert page["sources"] == ["data:"] * 5
    assert min(page["pictures"]) > 0
    assert "95% interval" in page["verdict"]
    assert page["overflow"] == 0


def table_of(page, name):
    """Return the text of the cells in each row of the table with this id, without its header."""
    rows = re.search(rf'<table id="{name}">.*?</thead>(.*?)</table>', page, re.S)[1].split("<tr>")
    return [re.findall(r"<td[^>]*>([^<]+)</td>", row) for row in rows[1:]]


def tiles_of(page):
    return [float(figure.replace(",", "")) for figure in re.findall(r"<div><b>(.*?)</b>", page)]


def test_the_report_opens_with_positive_errors_of_the_held_out_rows_and_the_notes(regressor):
    y, held_out = customers(300)["income"], load(regressor).predictions()
    errors = {name: mean_absolute_error(y, values) for name, values in held_out.items()}
    expected = [errors.pop("stack"), min(errors.values()), (y - y.median()).abs().mean()]
    page = regressor.with_name("report.html").read_text("utf-8")
    assert tiles_of(page) == pytest.approx(expected, rel=1e-3)
    assert f"was off by <b>{expected[0]:,.0f}</b> on average" in page
    assert (
        page.index("(MAE): lower is better") < page.index("folds are shuffled") < page.index("<img")
    )
    assert not re.search(r"[ >]-\d|\de-\d|minus", page[page.index("<h1>") : page.index("The data")])
    assert all(float(row[1]) > 0 for row in table_of(page, "models"))
    assert re.search(r"validation its mean absolute error \(MAE\) is \d.* model is \d", page)
    assert table_of(page, "importance")[0][0] == "churn"


@pytest.fixture
def drawn(monkeypatch):
    """Collect the axes of the report's charts by name, without rendering them."""
    axes = {}

    def picture(draw, *subject, size=None):
        if size is None:
            draw(*subject, ax=axes.setdefault(draw.__name__, Figure().subplots()))
        return "data:,"

    monkeypatch.setattr("dstack.cli.report.charts.picture", picture)
    return axes


@pytest.mark.slow
def test_the_curves_mark_the_threshold_of_the_positive_class(fit, tmp_path, drawn):
    frame = customers(300)
    gone = (frame["churn"] == "yes") & (frame["visits"] < 4)
    frame["churn"] = np.where(gone, "gone", "stays")
    fit(frame, "--metric", "f1", "--keep-rows", "--report", tmp_path / "r.html")
    stack = load(fit.out)
    said = stack.predictions()["stack"] < stack.threshold_
    on_roc, on_precision = drawn["roc"].lines[-1], drawn["precision_recall"].lines[-1]
    assert on_roc.get_xydata()[0] == pytest.approx([said[~gone].mean(), said[gone].mean()])
    assert on_precision.get_xydata()[0] == pytest.approx([said[gone].mean(), gone[said].mean()])
    assert on_roc.get_label() == f"threshold {100 * (1 - stack.threshold_):.3g}%"
    assert "error_over_time" not in drawn


@pytest.mark.slow
def test_folds_in_time_order_show_when_the_errors_grew(fit, tmp_path, drawn):
    rng = np.random.default_rng(0)
    frame, days = customers(300), rng.permutation(300)
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    frame["y"] = frame["visits"] + rng.normal(size=300) * np.where(days < 250, 0.1, 10)
    fit(frame, "--time", "when", "--report", tmp_path / "r.html", target="y")
    when, errors = drawn["error_over_time"].lines[0].get_data()
    late = np.array(when) >= date2num(pd.Timestamp("2024-01-01") + pd.Timedelta(days=250))
    assert np.array(errors)[late].min() > 3 * np.array(errors)[~late].max()


@pytest.mark.usefixtures("no_pictures")
def test_a_model_that_is_no_better_than_a_constant_is_called_so(regressor, tmp_path):
    frame, alert = customers(100, seed=1), "no better than predicting the same value"
    assert alert not in regressor.with_name("report.html").read_text("utf-8")
    table = write(frame.assign(income=frame["income"].to_numpy()[::-1]), tmp_path / "t.csv")
    dstack("score", regressor, table, "--metric", "r2", "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert alert in page
    assert tiles_of(page)[-1] == 0


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.slow
def test_a_column_that_a_model_has_memorised_does_not_matter(fit, tmp_path):
    rng = np.random.default_rng(0)
    frame = customers(400)[["income"]].assign(noise=rng.normal(size=400))
    frame["y"] = frame["income"] + rng.normal(0, 15_000, 400)
    fit(frame, "--models", "extra-trees", "--report", tmp_path / "r.html", target="y")
    falls = {
        r[0]: float(r[1].replace(",", ""))
        for r in table_of((tmp_path / "r.html").read_text("utf-8"), "importance")
    }
    assert falls["noise"] < 0.15 * falls["income"]


@pytest.mark.usefixtures("no_pictures")
def test_a_level_2_with_no_weights_is_reported_with_its_contributions(regressor, tmp_path):
    stack, manifest = load(regressor), read_manifest(regressor) | {"weights": None}
    write_fit_report(
        stack, manifest, quality.of_held_out_rows(stack), None, None, tmp_path / "r.html"
    )
    shown = {
        row[0]: row[-1] for row in table_of((tmp_path / "r.html").read_text("utf-8"), "models")
    }
    assert shown == {name: f"{share:.3f}" for name, share in stack.contributions_.items()}


@pytest.mark.usefixtures("no_pictures")
def test_the_report_of_score_has_the_tables_confusion_matrix_columns_and_drift(model, tmp_path):
    frame = customers(400, seed=1)
    frame["visits"] *= 10
    dstack("score", model, write(frame, tmp_path / "t.csv"), "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    expected = confusion_matrix(frame["churn"], load(model).predict(frame))
    assert table_of(page, "confusion") == expected.astype(str).tolist()
    assert table_of(page, "importance")[0][0] == "income"
    assert [row[0] for row in table_of(page, "drift")] == ["visits"]


def test_a_retired_model_is_marked_in_the_leaderboard(regressor):
    manifest = read_manifest(regressor)
    for row, folds in zip(manifest["leaderboard"], (2, 1), strict=True):
        row.update(folds=folds, retired=folds == 1)
    header, rows = leaderboard_table(manifest)
    assert [row[header.index("retired after")] for row in rows] == ["", "1 fold"]
