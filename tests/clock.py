"""Test deadlines on real workers, whatever the machine's speed.

The limit is so long that real time does not count. The clock jumps ahead only when every slot is
held by a job that never ends, and then to the moment at which the stack wants to look again.
"""

import sys
import time
from types import SimpleNamespace

from dstack.engine.base import Run

LIMIT = 1e6
# These count the seconds that Dask's workers and scheduler are waited for.
_REAL_TIME = {"dstack.engine.cluster.workers"}


def skip_waits(monkeypatch, is_endless, have_begun=lambda: True):
    """Let time pass for dstack while only jobs run whose keys are endless, once they have begun."""
    import dstack.engine.cluster.dispatch
    import dstack.stacking.train  # noqa: F401

    skipped, real_wait = 0.0, Run.wait

    def wait(run, timeout=None):
        nonlocal skipped
        while not (events := real_wait(run, 0.01)) and not run.finished:
            with run._lock:
                keys = [] if run._events else list(run._running)
            if len(keys) >= run.slots and all(map(is_endless, keys)) and have_begun():
                skipped += timeout
                break
        return events

    clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + skipped})
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("dstack.")
            and name not in _REAL_TIME
            and vars(module).get("time") is time
        ):
            monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Run, "wait", wait)
