"""Calls that overlap on threads, as in a server, leave the process as they found it."""

import sys
import warnings
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dstack.engine import threads
from dstack.engine.job import Job, Settings
from dstack.engine.run import start
from tests.engine.support import follow, plan


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def process_state():
    return blas_threads(), sys.getswitchinterval(), list(warnings.filters), warnings.showwarning


@pytest.mark.parametrize("scheduler", [None, "threads"])
def test_the_run_that_began_first_may_end_first(scheduler):
    with threadpool_limits(2), ExitStack() as first, ExitStack() as second:
        before = process_state()
        for block in (first, second):
            live = block.enter_context(start(Settings(scheduler, 2)))
            live.add(plan(Job("a", int, (), "a"), Job("b", int, (), "b")))
            follow(live)
        first.close()
        assert blas_threads() == {1}
        second.close()
        assert process_state() == before


def test_the_newest_limit_holds_and_what_others_did_meanwhile_is_undone():
    with threadpool_limits(2):
        with threads.limit_blas(1), threads.limit_blas(3), threads.limit_blas(None):
            assert blas_threads() == {3}
        with threads.limit_blas(None):
            threadpool_limits(1)
        assert blas_threads() == {2}
