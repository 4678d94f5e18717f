import re
import runpy
import sys
from pathlib import Path

import joblib
import matplotlib.pyplot as plt
import pytest
from sklearn import datasets, ensemble

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_textbook_example_prints_errors_like_the_books_and_draws_its_figures(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["textbook.py", "--seeds", "1", "--out", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "textbook.py"), run_name="__main__")
    plt.close("all")
    errors = [float(line.split("|")[2]) for line in capsys.readouterr().out.splitlines()[2:6]]
    assert len(errors) == 4
    assert all(0.02 < error < 0.1 for error in errors)
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_the_demo_scores_as_scikit_learn_does(monkeypatch, capsys):
    # With small forests, on a part of the digits, since it fits six stacks.
    for name in ("RandomForestClassifier", "ExtraTreesClassifier"):
        small = getattr(ensemble, name)(5, random_state=0)
        monkeypatch.setattr(ensemble, name, lambda *_, small=small, **__: small)
    X, y = datasets.load_digits(n_class=3, return_X_y=True)
    monkeypatch.setattr(datasets, "load_digits", lambda **_: (X[:200], y[:200]))
    with joblib.parallel_config(backend="threading"):
        runpy.run_path(str(EXAMPLES / "demo.py"))
    scores = re.findall(r"(\d\.\d{4}) +[\d.]+ s", capsys.readouterr().out)
    assert len(scores) == 3
    assert len(set(scores)) == 1
    assert float(scores[0]) > 0.95
