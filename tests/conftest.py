import os
import signal

import pytest

# Tests run side by side, and native threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# A shell starts background jobs with Ctrl-C ignored, which their children inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cluster():
    """Two one-thread workers, shared by all tests: kill none of them, and leave no task."""
    from tests.cluster_support import Cluster

    with Cluster(workers=2) as running:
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
