import os
import signal

import pytest

# Tests run side by side, and native threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Idle Dask processes would take a tenth of a core to sample and time themselves.
os.environ.setdefault("DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED", "False")
os.environ.setdefault("DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL", "500ms")
os.environ.setdefault("DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL", "5s")
# Compiling shap's functions takes each process seven seconds, far more than it saves here.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
# A shell starts background jobs with Ctrl-C ignored, which their children inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


# Any test that uses one of these waits for processes to start.
_SLOW_FIXTURES = {"cluster"}
_SLOW_PLACES = {"processes", "cluster"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow the tests that run on a cluster or on worker processes."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        places = {str(parameters.get(name)) for name in ("where", "scheduler")}
        if places & _SLOW_PLACES or _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def cluster():
    """Two one-thread workers, shared by all tests: kill none of them, and leave no task."""
    from tests.cluster_support import Cluster

    with Cluster(workers=2, forked=True) as running:
        yield running


@pytest.fixture(scope="session")
def cluster_address(cluster):
    return cluster.address


@pytest.fixture(params=["caller", "threads", "processes", "cluster"])
def where(request):
    """The parameters that send a fit to each scheduler in turn."""
    if request.param == "caller":
        return {"n_jobs": 1}
    if request.param == "cluster":
        return {"scheduler": request.getfixturevalue("cluster_address")}
    return {"scheduler": request.param, "n_jobs": 2}
