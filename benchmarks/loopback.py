"""Real `dask scheduler` and `dask worker` processes on the loopback interface."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
_HOST = "127.0.0.1"
_WORKER_IMPORTS = ("dstack.engine.cluster.tasks", "dstack.plan.fit", "sklearn.linear_model")


def free_port():
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=200, pause=0.02):
    """Return the first true value of `condition()`. The bound only turns a hang into a failure."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(pause)
    return value


def _run_dask(arguments, log):
    from distributed.cli import dask_scheduler, dask_worker

    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    {"scheduler": dask_scheduler, "worker": dask_worker}[arguments[0]].main.main(arguments[1:])


class Cluster:
    """A scheduler and its workers, which can import from `ROOT`. Use it in a `with` statement.

    `client` is connected, but is not the default client. With `forked`, the processes are forks
    of one that has done the imports, and so start at once; a script then needs a `__main__` guard.
    """

    imports = ()
    """More modules that forked processes have already imported."""

    def __init__(self, workers=2, threads=1, *, forked=False, options=(), scheduler_env=None):
        self._forked, self._wanted = forked, (workers, threads, options)
        self._scheduler_env = scheduler_env
        self._cleanup = contextlib.ExitStack()
        self.workers = {}
        self.address = f"tcp://{_HOST}:{free_port()}"

    def __enter__(self):
        from distributed import Client

        with self._cleanup as cleanup:
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            self.folder = Path(cleanup.enter_context(folder))
            self.log = self.folder / "log"
            port = self.address.rpartition(":")[2]
            self.scheduler = self.dask(
                "scheduler", "--host", _HOST, "--port", port, env=self._scheduler_env
            )
            workers, threads, options = self._wanted
            for _ in range(workers):
                self.add_worker(*options, threads=threads)
            self.client = Client(self.address, set_as_default=False, timeout=120)
            cleanup.callback(self._close_client)
            self.wait_for_workers(workers)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def dask(self, *arguments, env=None, prefix=()):
        """Start a `dask` command, which is killed on leaving. `prefix` is a command to run it."""
        arguments = [*arguments, "--no-dashboard", "--dashboard-address", f"{_HOST}:0"]
        if self._forked and not env and not prefix:
            context = multiprocessing.get_context("forkserver")
            modules = ["distributed.cli.dask_scheduler", "distributed.cli.dask_worker"]
            context.set_forkserver_preload([*modules, *_WORKER_IMPORTS, *self.imports, __name__])
            child = context.Process(target=_run_dask, args=(arguments, self.log))
            child.start()
            self._cleanup.callback(child.join)
        else:
            variables = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **(env or {})}
            with open(self.log, "ab") as log:
                command = [*prefix, sys.executable, "-m", "dask", *arguments]
                child = subprocess.Popen(
                    command, env=os.environ | variables, stdout=log, stderr=log
                )
            self._cleanup.callback(child.wait)
        process = psutil.Process(child.pid)
        self._cleanup.callback(kill, process)
        return process

    def add_worker(self, *options, threads=1, nanny=False, env=None):
        """Start a worker and return its name, without waiting for it to join."""
        name = f"worker-{len(self.workers)}"
        self.workers[name] = self.dask(
            *("worker", self.address, "--host", _HOST, "--name", name),
            *("--nthreads", str(threads), "--memory-limit", "0"),
            *("--local-directory", str(self.folder), "--nanny" if nanny else "--no-nanny"),
            *options,
            env=env,
        )
        return name

    def wait_for_workers(self, count):
        wait_until(lambda: len(self.client.nthreads()) == count)

    def kill_worker(self, name):
        kill(self.workers[name])

    def tasks(self):
        """Return the keys of all tasks that the scheduler knows."""
        return self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))

    def _close_client(self):
        with contextlib.suppress(TimeoutError):
            self.client.close(timeout=1)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(process):
    """Kill a process and its children, as a power cut would."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
