import pytest


@pytest.fixture(scope="session")
def cluster():
    """Two one-thread workers, shared by all tests: kill none of them, and leave no task."""
    from tests.cluster_support import Cluster

    with Cluster(workers=2) as running:
        yield running


@pytest.fixture(scope="session")
def cluster_address(cluster):
    return cluster.address
