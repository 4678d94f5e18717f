"""Imitations of what Windows and macOS do differently. They need Linux, which reports in /proc."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import click
import psutil
import pytest

from dstack import storage
from dstack.cache.folder import Cache
from dstack.cli.commands import main
from dstack.engine.local import process, shared_memory
from dstack.partitioned.boosters import workers
from tests.cli.conftest import QUICK, customers
from tests.cluster_support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates the others on Linux")


def test_the_command_takes_arguments_as_typed_and_prints_any_label_in_cp1252(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("price", "9")
    table = customers().rename(columns={"churn": "$price"}).replace({"yes": "是", "no": "нет"})
    Path("parts").mkdir()
    for number in (0, 1):
        table[number::2].to_parquet(f"parts/{number}.parquet")
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))

    def printed(*arguments):
        monkeypatch.setattr(sys, "argv", ["dstack", *arguments])
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as out:
            main(standalone_mode=False)
        return out.buffer.getvalue()

    text = printed("fit", "parts/*.parquet", "--target", "$price", "--out", "m", *QUICK)
    assert "Köln".encode("cp1252") in text and rb"\u662f" in text
    header, *labels = printed("predict", "m", "parts/*.parquet").decode().split("\n")[:-1]
    assert (header, len(labels), set(labels)) == ("prediction", 60, {"是", "нет"})


def test_a_boosters_connections_are_found_without_so_acceptconn(monkeypatch):
    monkeypatch.delattr(socket, "SO_ACCEPTCONN")
    before = workers._connections()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as link,
    ):
        found = {descriptor for descriptor, _ in workers._connections() - before}
        assert link.fileno() in found and server.fileno() not in found


def test_a_cache_entry_that_another_process_is_reading_is_no_failure(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    cache = Cache(tmp_path)
    cache.put("read", 1, None)
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.warns(UserWarning, match="could not be stored") as caught:
        cache.put("read", 1, None)
        assert not caught
        cache.put("new", 2, None)
    assert (cache.get("read", None), cache.get("new", None)) == (1, None)


def test_a_file_that_excel_has_open_is_refused_and_left_whole(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "The file is being used by another process")

    (out := tmp_path / "out.csv").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(PermissionError, match="Close it"), storage.replacing(out) as file:
        file.write(b"new")
    assert (out.read_bytes(), os.listdir(tmp_path)) == (b"old", ["out.csv"])
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError, match="Close it"):
        storage.check_writable(out)


def test_on_windows_an_open_file_tells_a_live_runs_folder_from_an_orphan(tmp_path, monkeypatch):
    def remove(path, remove=os.remove):
        if path in {file.path for file in psutil.Process().open_files()}:
            raise PermissionError(13, "The file is being used by another process")
        remove(path)

    monkeypatch.setattr(shared_memory, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(shared_memory, "_RAM_DISK", str(tmp_path / "none"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "remove", remove)
    live = shared_memory.Folder()
    (tmp_path / "dstack-shared-dead").mkdir()
    (tmp_path / "dstack-shared-dead/lock").touch()
    shared_memory._remove_orphans.__wrapped__(str(tmp_path))
    assert [*map(str, tmp_path.iterdir())] == live.places
    live.remove()
    assert not os.listdir(tmp_path)


def test_the_status_of_a_crash_on_windows_is_given_as_windows_documents_it():
    assert process._describe_end(3221225477).endswith("0xc0000005")


# Runs at the start of the caller and of each worker. Other libraries keep the real modules.
AS_ON_WINDOWS = """
import os, signal, subprocess, sys, types

def without(module, names, **more):
    kept = {name: value for name, value in vars(module).items() if name not in names.split()}
    return types.SimpleNamespace(**kept | more)

class System:
    platform = "win32"
    __getattr__, __setattr__ = sys.__getattribute__, sys.__setattr__

def start(command, creationflags, **options):
    assert creationflags == 512
    return subprocess.Popen(["sh", "-c", '"$@"; exit $?', "launcher", *command], **options)

windows = {
    "os": without(os, "fork killpg getuid register_at_fork sched_getaffinity O_DIRECTORY"),
    "signal": without(signal, "SIGKILL SIGHUP SIGCHLD"),
    "sys": System(),
    "subprocess": without(subprocess, "", CREATE_NEW_PROCESS_GROUP=512, Popen=start),
    "FORKS": False,
    "_RAM_DISK": "/no/such/folder",
}
from dstack.engine.local import process, shared_memory, worker
for module in (process, shared_memory, worker):
    vars(module).update(windows)
"""
PROGRAM = """
import os, subprocess, sys, tempfile, numpy as np, psutil
from benchmarks.loopback import is_alive, wait_until
from dstack.engine.job import Job, Plan, Settings
from dstack.engine.local import process
from dstack.engine.run import run

def body(X):
    print("\\u662f")
    helper = subprocess.Popen(["sleep", "60"])
    return X.sum(), os.getcwd(), os.getpid(), helper.pid

plan = Plan((Job("a", body, ("X",), "a"),), {"X": np.ones(100_000)})
*_, done = run(plan, Settings("processes", n_jobs=1))
total, cwd, *pids = done.value
worker, helper = map(psutil.Process, pids)
assert (total, cwd) == (100_000, os.getcwd())
assert process._idle[0].pid == worker.pid and worker.ppid() != os.getpid()
assert worker.cwd() != cwd
assert not [each for each in worker.memory_maps() if "dstack-shared" in each.path]
assert not os.listdir(tempfile.gettempdir())
process._KILL_SECONDS = 0.2  # Linux keeps ended processes until their parents ask for them.
process._idle[0].end()
wait_until(lambda: not (is_alive(worker) or is_alive(helper)))
"""


@pytest.mark.slow
def test_a_worker_on_windows_holds_no_file_or_folder_and_ends_with_its_children(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS)
    (tmp_path / "temp").mkdir()
    variables = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]),
        "PYTHONIOENCODING": "cp1252",
        "TMPDIR": str(tmp_path / "temp"),
    }
    command = [sys.executable, "-c", PROGRAM]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, timeout=50)
