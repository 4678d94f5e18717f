import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_textbook_example_prints_errors_like_the_books_and_draws_its_figures(tmp_path):
    command = [sys.executable, EXAMPLES / "textbook.py", "--seeds", "1", "--out", tmp_path]
    lines = subprocess.check_output(command, text=True).splitlines()
    errors = [float(line.split("|")[2]) for line in lines[2:6]]
    assert all(0.02 < error < 0.1 for error in errors)
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_the_demo_scores_as_scikit_learn_does():
    lines = subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], text=True).splitlines()
    (score,) = {line.split()[-5] for line in lines[-3:]}
    assert float(score) > 0.95
