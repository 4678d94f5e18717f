"""The benchmarks' real clusters, with workers that have imported the tests' jobs and models."""

import sys

from benchmarks import loopback
from benchmarks.loopback import ROOT, free_port, is_alive, kill, wait_until

__all__ = ["ROOT", "Cluster", "free_port", "is_alive", "kill", "wait_until"]


class Cluster(loopback.Cluster):
    imports = ("pytest", "tests.faulty_models", "tests.engine.support", "tests.engine.models")

    def __init__(self, *args, forked=False, **options):
        super().__init__(*args, forked=forked and sys.platform == "linux", **options)
