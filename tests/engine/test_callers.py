"""Scripts, standard input, notebooks and Ctrl-C: real programs in real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from tests.cluster_support import is_alive, wait_until

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from dstack import StackingRegressor

FACTOR = 2

class Mine(Ridge):
    def predict(self, X):
        return FACTOR * X[:, 0]

X = np.arange(60.0).reshape(30, 2)
shift = FunctionTransformer(lambda X: X + 1)
models = [(name, make_pipeline(shift, Mine())) for name in "ab"]
stack = StackingRegressor(models, scheduler="processes", n_jobs=2, verbose=1).fit(X, X[:, 1])
assert type(stack.estimators_[0][-1]) is Mine
assert np.allclose(stack.oof_[:, 0], 2 * (X[:, 0] + 1))
FACTOR = 3
assert np.allclose(stack.transform(X)[:, 0], 3 * (X[:, 0] + 1))
assert np.allclose(stack.fit(X, X[:, 1]).oof_[:, 1], 3 * (X[:, 0] + 1))
print("the script ran once")
"""


@pytest.mark.parametrize("source", ["script", "standard input"])
def test_a_program_needs_no_main_guard_and_may_define_its_own_models(tmp_path, source):
    (tmp_path / "script.py").write_text(PROGRAM)
    command = [sys.executable, "script.py" if source == "script" else "-"]
    ran = subprocess.run(command, input=PROGRAM, cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "the script ran once\n", ran.stderr
    assert "12/12 fits 100%" in ran.stderr
    assert "00:00 left" in ran.stderr


def test_a_notebook_may_define_its_own_models_and_shows_a_progress_widget(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PROGRAM)])
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = notebook.cells[0].outputs
    assert outputs[-1].text == "the script ran once\n"
    assert "application/vnd.jupyter.widget-view+json" in outputs[0].data
    assert "12/12" in str(notebook.metadata.widgets)


ENDLESS = """
import os, pathlib, signal, sys, time, uuid
import numpy as np
from sklearn.linear_model import Ridge
from dstack import StackingRegressor

signal.signal(signal.SIGINT, signal.default_int_handler)

class Endless(Ridge):
    def fit(self, X, y):
        pathlib.Path(f"started-{os.getpid()}-{uuid.uuid4().hex}").touch()
        while not os.path.exists("go"):
            time.sleep(0.01)
        return super().fit(X, y)

try:
    StackingRegressor([("a", Endless())], n_jobs=2).fit(np.eye(200), range(200))
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.readline()
    time.sleep(0.5)
"""


@pytest.fixture
def endless(tmp_path):
    """A program with one fit running in its own process and one in a worker."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], cwd=tmp_path, **pipes) as program:
        try:
            wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
            pids = {int(path.name.split("-")[1]) for path in tmp_path.glob("started-*")}
            worker = psutil.Process(max(pids - {program.pid}))
            yield program, worker
        finally:
            program.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_returns_ends_the_workers_fit_and_starts_no_other(tmp_path, endless):
    program, worker = endless
    os.kill(program.pid, signal.SIGINT)
    assert program.stdout.readline() == "interrupted\n"
    wait_until(lambda: not is_alive(worker))
    (tmp_path / "go").touch()
    program.communicate("\n", timeout=60)
    assert program.returncode == 0
    assert len(list(tmp_path.glob("started-*"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads the worker's memory maps")
@pytest.mark.parametrize("everyone", [False, True], ids=["SIGKILL to it", "SIGTERM to all"])
def test_a_killed_caller_leaves_no_process_and_no_file(endless, everyone):
    program, worker = endless
    assert not psutil.Process(program.pid).net_connections("inet")
    folder = next(Path(m.path).parent for m in worker.memory_maps() if "/dstack-" in m.path)
    if everyone:
        worker.terminate()
        program.terminate()
    else:
        program.kill()
    wait_until(lambda: not is_alive(worker))
    assert not folder.exists()
