import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from sklearn.base import clone

from dstack import load
from dstack.cli.report import write_report
from dstack.storage import read_manifest
from tests.cli.conftest import customers

MARKUP = "<b id=x>&amp;</b>"
# The page allows no script, so a second page looks at it through a frame.
PROBE = """<iframe src="report.html" width="400" height="600" onload="
  const page = this.contentDocument;
  document.body.textContent = 'FOUND' + encodeURIComponent(JSON.stringify({
    headings: [...page.querySelectorAll('h1, h2')].map(h => h.textContent),
    cells: [...page.querySelectorAll('td')].map(cell => cell.textContent),
    pictures: [...page.images].map(image => image.naturalWidth),
    sources: [...page.querySelectorAll('[src], [href]')].map(e => (e.src || e.href).slice(0, 5)),
    weights: [...page.querySelectorAll('meter')].map(meter => meter.value),
    injected: page.querySelectorAll('#x').length,
    verdict: page.querySelector('pre').textContent,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }))"></iframe>"""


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
        f"Predicting y{MARKUP}", "Verdict", "Leaderboard and weights", "Correlation", "Timeline",
        "Data",
    ]  # fmt: skip
    assert {MARKUP, "linear", "kernel"} <= set(page["cells"])
    assert len(page["weights"]) == 2
    assert page["injected"] == 0
    assert page["sources"] == ["data:"] * 3
    assert min(page["pictures"]) > 0
    assert "95% interval" in page["verdict"]
    assert page["overflow"] == 0


@pytest.mark.filterwarnings("ignore:n_components > n_samples")
def test_a_level_2_with_no_weights_is_reported_with_those_of_a_plain_blend(fit, tmp_path):
    frame = customers().assign(t=range(60))
    fit(frame, "--models", "extra-trees,kernel", "--time", "t", "--drop", "t")
    stack = load(fit.out)
    pool = clone(stack).set_params(final_estimator="pool")
    pool.fit(frame[stack.feature_names_in_], frame["churn"])
    write_report(stack, read_manifest(fit.out) | {"weights": None}, tmp_path / "r.html")
    shown = re.findall(r'<meter max="[^"]*" value="([^"]*)"', (tmp_path / "r.html").read_text())
    expected = [pool.weights_[name] for name in stack.leaderboard().index]
    assert list(map(float, shown)) == pytest.approx(expected)
