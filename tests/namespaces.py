"""The benchmarks' isolated hosts, for tests, which are skipped where there can be none."""

import contextlib

import pytest

from benchmarks import hosts


@contextlib.contextmanager
def isolated_host():
    try:
        with hosts.isolated_host() as host:
            yield host
    except hosts.NoNamespaces as error:
        pytest.skip(str(error))
