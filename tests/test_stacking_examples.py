import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_textbook_example_prints_errors_like_the_books_and_draws_its_figures(tmp_path):
    command = [sys.executable, EXAMPLES / "textbook.py", "--seeds", "1", "--out", tmp_path]
    lines = subprocess.check_output(command, text=True).splitlines()
    errors = [float(line.split("|")[2]) for line in lines[2:6]]
    assert all(0.02 < error < 0.1 for error in errors)
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_the_demo_scores_as_scikit_learn_does():
    # With small forests, on a part of the digits, since it fits six stacks.
    program = f"""
import runpy, sklearn.datasets, sklearn.ensemble as e
forest, extra = e.RandomForestClassifier, e.ExtraTreesClassifier
e.RandomForestClassifier = lambda _, **more: forest(5, **more)
e.ExtraTreesClassifier = lambda _, **more: extra(5, **more)
X, y = sklearn.datasets.load_digits(return_X_y=True)
sklearn.datasets.load_digits = lambda **_: (X[y < 3][:200], y[y < 3][:200])
runpy.run_path({str(EXAMPLES / "demo.py")!r})
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    (score,) = {line.split()[-5] for line in lines[-3:]}
    assert float(score) > 0.95
