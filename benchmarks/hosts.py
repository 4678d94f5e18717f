"""Hosts on one machine: Linux namespaces, each with its own network and temporary folder."""

import contextlib
import os
import shutil
import subprocess

import psutil

from benchmarks.loopback import ROOT, kill


class NoNamespaces(RuntimeError):
    """This machine cannot make a host."""


class Host:
    """A machine that can reach nothing but the hosts that it is linked to."""

    def __init__(self, cleanup, parent=None):
        self._cleanup = cleanup
        outer = ["unshare", "--map-root-user"] if parent is None else [*parent._enter, "unshare"]
        script = "ip link set lo up && mount -t tmpfs none /dev/shm && echo up && exec cat"
        keeper = self._popen(
            [*outer, "--net", "--mount", "sh", "-c", script], stdin=subprocess.PIPE
        )
        if keeper.stdout.readline() != "up\n":
            raise NoNamespaces("namespaces cannot be made here")
        self.pid = keeper.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--mount"]
        self._enter += ["--preserve-credentials", f"--wd={ROOT}"]

    def start(self, *command, env=None, **options):
        """Start a command, whose output is the process's `stdout`."""
        variables = {"TMPDIR": "/dev/shm", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        variables = os.environ | variables | (env or {})
        return self._popen([*self._enter, *map(str, command)], env=variables, **options)

    def run(self, *command, env=None, check=True):
        """Run a command, and return its status and its output."""
        child = self.start(*command, env=env)
        output = child.communicate()[0]
        assert not (check and child.returncode), output
        return child.returncode, output

    def neighbour(self):
        """Make another host, with no link yet."""
        return Host(self._cleanup, self)

    def _popen(self, command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
        child = self._cleanup.enter_context(subprocess.Popen(command, text=True, **options))
        self._cleanup.callback(kill, psutil.Process(child.pid))
        return child


@contextlib.contextmanager
def isolated_host():
    """Yield a host. On leaving, all that ran on it and on its neighbours is killed."""
    for program in ("unshare", "nsenter", "ip"):
        if shutil.which(program) is None:
            raise NoNamespaces(f"needs {program}")
    with contextlib.ExitStack() as cleanup:
        yield Host(cleanup)
