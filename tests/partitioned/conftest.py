from tests.partitioned.support import one_core  # noqa: F401
