import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, mean_absolute_error

from dstack import load
from dstack.cli import quality
from dstack.cli.report import write_fit_report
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
    verdict: page.querySelector('pre').textContent,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }))"></iframe>"""


@pytest.mark.slow
def test_a_browser_shows_the_whole_report_and_the_users_text_as_text(fit, tmp_path):
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs chromium")
    frame = customers().replace({"Köln": MARKUP, "yes": MARKUP})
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
        f"Predicting y{MARKUP}", "How good is it?", "Which columns matter?", "Verdict",
        "Leaderboard and weights", "Correlation", "Timeline", "Data",
    ]  # fmt: skip
    assert {MARKUP, "linear", "kernel"} <= set(page["cells"])
    assert len(page["weights"]) == 2
    assert page["injected"] == 0
    assert page["sources"] == ["data:"] * 4
    assert min(page["pictures"]) > 0
    assert "95% interval" in page["verdict"]
    assert page["overflow"] == 0


def table_of(page, name):
    """Return the text of the cells in each row of the table with this id, without its header."""
    rows = re.search(rf'<table id="{name}">.*?</thead>(.*?)</table>', page, re.S)[1].split("<tr>")
    return [re.findall(r"<td[^>]*>([^<]+)</td>", row) for row in rows[1:]]


def tiles_of(page):
    return [float(figure) for figure in re.findall(r"<div><b>(.*?)</b>", page)]


def test_the_score_and_the_baseline_are_those_of_the_held_out_rows(regressor):
    y, held_out = customers(300)["income"], load(regressor).predictions()["stack"]
    expected = [-mean_absolute_error(y, held_out), -(y - y.median()).abs().mean()]
    page = regressor.with_name("report.html").read_text()
    assert tiles_of(page) == pytest.approx(expected, rel=1e-3)
    assert table_of(page, "importance")[0][0] == "churn"


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.slow
def test_a_column_that_a_model_has_memorised_does_not_matter(fit, tmp_path):
    rng = np.random.default_rng(0)
    frame = customers(400)[["income"]].assign(noise=rng.normal(size=400))
    frame["y"] = frame["income"] + rng.normal(0, 15_000, 400)
    fit(frame, "--models", "extra-trees", "--report", tmp_path / "r.html", target="y")
    falls = {r[0]: float(r[1]) for r in table_of((tmp_path / "r.html").read_text(), "importance")}
    assert falls["noise"] < 0.15 * falls["income"]


@pytest.mark.usefixtures("no_pictures")
def test_a_level_2_with_no_weights_is_reported_with_its_contributions(regressor, tmp_path):
    stack, manifest = load(regressor), read_manifest(regressor) | {"weights": None}
    write_fit_report(stack, manifest, quality.of_held_out_rows(stack), None, tmp_path / "r.html")
    shown = {row[0]: row[-1] for row in table_of((tmp_path / "r.html").read_text(), "models")}
    assert shown == {name: f"{share:.3f}" for name, share in stack.contributions_.items()}


@pytest.mark.usefixtures("no_pictures")
def test_the_report_of_score_has_the_tables_confusion_matrix_columns_and_drift(model, tmp_path):
    frame = customers(400, seed=1)
    frame["visits"] *= 10
    dstack("score", model, write(frame, tmp_path / "t.csv"), "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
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
